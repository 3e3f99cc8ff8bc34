"""Memory on the chosen device. On a GPU it is borrowed from PyTorch or CuPy."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

import numpy as np

import ropekit
from ropekit._diagnosis.numbers import Array


class Device:
    def __init__(self, name: str) -> None:
        self.name, self.index = name, int(name.partition(":")[2] or 0)
        self.library: Any = np if name == "cpu" else self._gpu_library()

    def _gpu_library(self) -> Any:
        facts = ropekit.info()
        if not facts["cuda_architectures"]:
            raise ValueError(f"--device {self.name} needs a build of ropekit with CUDA")
        if self.index >= facts["cuda_devices"]:
            raise ValueError(
                f"--device {self.name} is not among the {facts['cuda_devices']} GPUs here"
            )
        for name in ("torch", "cupy"):
            if (
                importlib.util.find_spec(name)
                and (library := importlib.import_module(name)).cuda.is_available()
            ):
                return library
        raise ValueError(f"--device {self.name} needs CuPy or PyTorch with CUDA, for its memory")

    def put(self, array: Array) -> Any:
        if self.library is np:
            return array
        if self.library.__name__ == "cupy":
            with self.library.cuda.Device(self.index):
                return self.library.asarray(array)
        data = self.library.from_numpy(np.array(array, order="C").view(np.uint8))
        return data.to(self.name).view(getattr(self.library, array.dtype.name))

    def get(self, array: Any) -> Array:
        self.wait()
        if self.library.__name__ == "torch":
            data = array.contiguous().view(self.library.uint8).cpu().numpy()
            return np.asarray(data.view(str(array.dtype).removeprefix("torch.")))
        return np.asarray(array if self.library is np else array.get())

    def wait(self) -> None:
        if self.library is not np:
            ropekit.synchronize(self.index)
