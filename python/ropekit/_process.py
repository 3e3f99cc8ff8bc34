"""Settings and state of the whole process."""

from __future__ import annotations

import re
from typing import Any

from ropekit import _core

_EVERY_DEVICE = -1


def _cuda_index(device: object) -> int | None:
    """None stands for the CPU, which has nothing to wait for and records no faults."""
    if device is None:
        return _EVERY_DEVICE
    name = str(getattr(device, "id", device))  # CuPy's Device has an id
    if re.fullmatch(r"cpu(:\d+)?", name):
        return None
    if name == "cuda":
        return _EVERY_DEVICE
    if index := re.fullmatch(r"(?:cuda:)?(\d{1,4})", name):
        return int(index[1])
    raise ValueError(
        f"device must be None, an index, 'cpu', 'cuda' or 'cuda:N', but got {device!r}"
    )


def check(device: object = None) -> None:
    """Raises and clears the fault that a GPU kernel has recorded, if any, without waiting.

    ``device`` is an index, a name such as ``"cuda:0"``, or a PyTorch or CuPy device. By default
    every device that ropekit has used is checked.
    """
    if (index := _cuda_index(device)) is not None:
        _core.check(index)


def synchronize(device: object = None) -> None:
    """Waits for the GPU, and then does what `check` does."""
    if (index := _cuda_index(device)) is not None:
        _core.synchronize(index)


def preload(device: object = None) -> None:
    """Loads the GPU kernels now, since CUDA may wait for running work when it loads one later.

    ``device`` is as for `check`, but the default is the current GPU, if there is one.
    """
    index = _cuda_index(device)
    if index is not None and (device is not None or _core.info()["cuda_devices"] > 0):
        _core.preload(index)


def set_num_threads(n: int) -> None:
    """Sets how many threads a large CPU call uses. The default is OpenMP's own."""
    _core.set_num_threads(n)


def info() -> dict[str, Any]:
    """What was compiled, and what will run here.

    The keys are ``version``, ``cpu_isa`` (in use), ``cpu_isas`` and ``cuda_architectures``
    (compiled), ``cuda_devices``, ``num_threads``, and ``cutlass``: its version, or None in a build
    whose `Rope.project` always runs as two steps.
    """
    return _core.info()
