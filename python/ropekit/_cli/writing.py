"""Files that appear whole or not at all."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ropekit._diagnosis.numbers import Array


def refuse_to_replace(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    existing = [path for path in inputs if path.exists()]
    for output in outputs:
        if output.is_dir():
            raise ValueError(f"{output} is a folder, but a file is to be written there")
        if output.exists() and any(output.samefile(path) for path in existing):
            raise ValueError(
                f"{output} is an input, and won't be overwritten; choose another output"
            )


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into ``folder`` if nothing fails."""
    home = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    try:
        with tempfile.TemporaryDirectory(prefix=".ropekit-", dir=home) as scratch:
            yield Path(scratch)
            folder.mkdir(parents=True, exist_ok=True)
            for file in Path(scratch).iterdir():
                file.replace(folder / file.name)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(folder)) from None


def save(path: Path, tensors: Mapping[str, Array]) -> None:
    """The suffix chooses the format. Any unknown one means raw bytes."""
    dense = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    suffix = path.suffix.lower()
    with path.open("wb") as stream:
        if suffix == ".safetensors":
            import safetensors.numpy

            stream.write(safetensors.numpy.save(dense))
        elif suffix == ".npz":
            np.savez(stream, **dense)  # type: ignore[arg-type]
        else:
            (tensor,) = dense.values()
            if suffix == ".npy":
                np.save(stream, tensor)
            else:
                stream.write(tensor.view(np.uint8).data)
