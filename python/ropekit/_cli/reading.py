"""Tensors in files. All four formats hold plain values behind a header, so one reader serves.

It seeks and reads where a memory map would be usual: mapped pages count as used memory, and an
archive's member can't be mapped.
"""

from __future__ import annotations

import json
import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from ropekit._cli.choices import DTYPES
from ropekit._diagnosis.numbers import Array

_BLOCK_VALUES = 1 << 14
_LONGEST_HEADER = 100_000_000  # the limit of the safetensors format
_SAFETENSORS_TYPES = {
    "BF16": "bfloat16",
    **{
        f"{kind[0].upper()}{bits}": f"{kind}{bits}"
        for kind in ("float", "int", "uint")
        for bits in (16, 32, 64)
    },
}
FORMATS = (".npy", ".npz", ".safetensors")
PICKLES = (".pt", ".pth", ".pkl")


@dataclass(frozen=True)
class Stored:
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    start: int = 0  # the byte at which the values begin
    fortran_order: bool = False
    member: str | None = None  # of an archive

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        """In values."""
        axes = range(len(self.shape))
        return tuple(
            math.prod(self.shape[:a] if self.fortran_order else self.shape[a + 1 :]) for a in axes
        )

    def load(self) -> Array:
        with _opened(self.path, self.member) as stream:
            stream.seek(self.start)
            values = np.frombuffer(stream.read(self.size * self.dtype.itemsize), self.dtype)
        values = values.astype(self.dtype.name, copy=False)  # the native byte order
        return values.reshape(self.shape, order="F" if self.fortran_order else "C")

    def take(self, indices: Array) -> Array:
        """The values at flat indices, in float64, from one forward pass over the file."""
        order = np.argsort(indices, axis=None, kind="stable")
        wanted, values = indices.ravel()[order], np.empty(indices.size)
        cuts = np.flatnonzero(np.diff(wanted // _BLOCK_VALUES)) + 1
        with _opened(self.path, self.member) as stream, np.errstate(invalid="ignore"):
            for places, group in zip(np.split(order, cuts), np.split(wanted, cuts), strict=True):
                first, count = int(group[0]), int(group[-1] - group[0]) + 1
                stream.seek(self.start + first * self.dtype.itemsize)
                block = np.frombuffer(stream.read(count * self.dtype.itemsize), self.dtype)
                values[places] = block[group - first]
        return values.reshape(indices.shape)


@contextmanager
def _opened(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    if member is None:
        with path.open("rb") as stream:
            yield stream
    else:
        with _archive(path) as archive, archive.open(member) as stream:
            yield stream


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is cut short or is no .npz archive ({error})") from None


def split_name(argument: str) -> tuple[Path, str | None]:
    """FILE:NAME, where both may hold colons."""
    match = re.fullmatch(r"(.*?\.(?:npz|safetensors)):(.*)", argument, re.IGNORECASE | re.DOTALL)
    if match and not Path(argument).exists():
        return Path(match[1]), match[2]
    return Path(argument), None


def find(argument: str, shape: tuple[int, ...] | None, dtype: str | None) -> Stored:
    """``shape`` and ``dtype`` describe a raw file."""
    path, name = split_name(argument)
    size, suffix = path.stat().st_size, path.suffix.lower()
    if path.is_dir():
        raise ValueError(f"{path} is a folder, but a tensor file is needed")
    if suffix in PICKLES:
        raise ValueError(
            f"{path} is a pickle, which is never opened; save it as .safetensors or .npy"
        )
    if suffix not in FORMATS:
        if shape is None:
            raise ValueError(
                f"{path} is not .npy, .npz or .safetensors; for raw bytes give --shape"
            )
        return raw(path, shape, dtype or "bfloat16")
    if size == 0:
        raise ValueError(
            f"{path} is empty, but needs a header of at least 8 bytes and then its values"
        )
    if suffix == ".safetensors":
        stored = _in_safetensors(path, name, size)
    elif suffix == ".npy":
        stored = _in_npy(path, None)
    else:
        with _archive(path) as archive:
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        info = members[_choose(path, name, members)]
        stored, size = _in_npy(path, info.filename), info.file_size
    if stored.size <= 0:
        raise ValueError(f"{path} holds no values: its shape is {list(stored.shape)}")
    _require_size(
        path,
        size,
        stored.start + stored.size * stored.dtype.itemsize,
        f"{list(stored.shape)} values",
    )
    return stored


def find_floats(argument: str, shape: tuple[int, ...] | None, dtype: str | None) -> Stored:
    stored = find(argument, shape, dtype)
    if stored.dtype.name in DTYPES:
        return stored
    # NumPy saves bfloat16 as two nameless bytes, and people save its bits as integers.
    dtype = dtype or ("bfloat16" if stored.dtype.str[1:] == "V2" else None)
    if dtype and stored.dtype.kind in "iuV" and stored.dtype.itemsize == np.dtype(dtype).itemsize:
        return replace(stored, dtype=np.dtype(dtype))
    raise ValueError(
        f"{stored.path} holds {stored.dtype.name}, but floating-point values are needed; "
        "if these are their bits, name their type with --dtype"
    )


def raw(path: Path, shape: tuple[int, ...], dtype: str) -> Stored:
    """The file's size settles a length of -1."""
    size, unit = path.stat().st_size, abs(math.prod(shape)) * np.dtype(dtype).itemsize
    what = f"{dtype} [{', '.join('n' if length < 0 else str(length) for length in shape)}]"
    if size == 0 or size % unit or (-1 not in shape and size != unit):
        rule = f"a positive multiple of {unit}" if -1 in shape else unit
        raise ValueError(f"{path} has {size} bytes, but {what} needs {rule}")
    return Stored(path, tuple(size // unit if n < 0 else n for n in shape), np.dtype(dtype))


def _require_size(path: Path, size: int, needed: int, what: str) -> None:
    if size < needed:
        raise ValueError(f"{path} is cut short: it has {size} bytes, but needs {needed} for {what}")


def _choose(path: Path, name: str | None, names: Collection[str]) -> str:
    if name is None and len(names) == 1:
        return next(iter(names))
    if name is not None and name in names:
        return name
    listed = ", ".join(sorted(names)[:12]) + (", ..." if len(names) > 12 else "")
    problem = f"holds {len(names)} tensors" if name is None else f"has no tensor {name!r}"
    raise ValueError(f"{path} {problem}; write {path}:NAME with one of: {listed}")


def _in_npy(path: Path, member: str | None) -> Stored:
    npy = np.lib.format
    with _opened(path, member) as stream:
        try:
            read = (
                npy.read_array_header_1_0
                if npy.read_magic(stream)[0] == 1
                else npy.read_array_header_2_0
            )
            shape, fortran_order, dtype = read(stream)
        except (ValueError, SyntaxError, tokenize.TokenError) as error:
            raise ValueError(f"{path} is cut short or is no .npy file ({error})") from None
        if dtype.hasobject:
            raise ValueError(f"{path} holds pickled objects, which are never opened")
        return Stored(path, shape, dtype, stream.tell(), fortran_order, member)


def _in_safetensors(path: Path, name: str | None, size: int) -> Stored:
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > _LONGEST_HEADER:
            raise ValueError(
                f"{path} is no .safetensors file: its header would have {length} bytes"
            )
        _require_size(path, size, 8 + length, "its header")
        try:
            entries = {
                key: (
                    tuple(map(int, entry["shape"])),
                    str(entry["dtype"]),
                    int(entry["data_offsets"][0]),
                )
                for key, entry in json.loads(stream.read(length)).items()
                if key != "__metadata__"
            }
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise ValueError(f"{path} is no .safetensors file: its header is damaged") from None
    shape, dtype, offset = entries[_choose(path, name, entries)]
    if dtype not in _SAFETENSORS_TYPES:
        raise ValueError(
            f"{path} holds {dtype}, but one of {', '.join(_SAFETENSORS_TYPES)} is needed"
        )
    return Stored(path, shape, np.dtype(_SAFETENSORS_TYPES[dtype]), 8 + length + offset)
