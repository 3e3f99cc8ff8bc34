"""Tensors in files. All four formats hold plain values behind a header, so one reader serves."""

from __future__ import annotations

import json
import math
import mmap
import os
import re
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors

from ropekit._cli.choices import DTYPES
from ropekit._diagnosis.numbers import Array

_MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format
SAFETENSORS_TYPES = {
    "BF16": "bfloat16",
    **{
        f"{kind[0].upper()}{bits}": f"{kind}{bits}"
        for kind in ("float", "int", "uint")
        for bits in (16, 32, 64)
    },
}
FORMATS = (".npy", ".npz", ".safetensors")
PICKLES = (".pt", ".pth", ".pkl")
# The middle half of real values spans 2 to 4 powers of two. float16 has three more bits of mantissa
# than bfloat16, so read as bfloat16 it spans eight times as many.
_MAX_BFLOAT16_OCTAVES = 9
_PROBED_VALUES = 4096


@dataclass(frozen=True)
class TensorFile:
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    start: int = 0  # the byte at which the values begin
    fortran_order: bool = False
    member: str | None = None  # of an archive
    bits_of: str | None = None  # the floating-point type whose bits the stored integers are

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def load(self) -> Array:
        """The values, mapped into memory and read-only."""
        with _opened(self.path, self.member) as stream:
            if self.member is None:
                data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            else:
                with tempfile.TemporaryFile() as copy:  # a member may be compressed
                    shutil.copyfileobj(stream, copy)
                    copy.flush()
                    data = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
        order: Any = "F" if self.fortran_order else "C"
        values: Array = np.ndarray(self.shape, self.dtype, data, self.start, order=order)
        if not self.dtype.isnative:
            values = values.astype(self.dtype.newbyteorder("="))
        return values.view(self.bits_of) if self.bits_of else values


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
    if match and not os.path.exists(argument):
        return Path(match[1]), match[2]
    return Path(argument), None


def find(argument: str, shape: tuple[int, ...] | None, dtype: str | None) -> TensorFile:
    """``shape`` and ``dtype`` describe a raw file."""
    path, name = split_name(argument)
    size, suffix = path.stat().st_size, path.suffix.lower()
    if not path.is_file():
        kind = "a folder" if path.is_dir() else "a pipe or a device"
        raise ValueError(f"{path} is {kind}, but a tensor file is needed")
    if suffix in PICKLES:
        raise ValueError(
            f"{path} is a pickle, which is never opened; save it as .safetensors or .npy"
        )
    if suffix not in FORMATS:
        return _find_raw(path, shape, dtype)
    if size == 0:
        raise ValueError(
            f"{path} is empty, but needs a header of at least 8 bytes and then its values"
        )
    if suffix == ".safetensors":
        file = _in_safetensors(path, name, size)
    elif suffix == ".npy":
        file = _in_npy(path, None)
    else:
        with _archive(path) as archive:
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        info = members[_choose(path, name, members)]
        file, size = _in_npy(path, info.filename), info.file_size
    if min(file.shape, default=1) <= 0:
        raise ValueError(f"{path} holds no values: its shape is {list(file.shape)}")
    _require_size(
        path,
        size,
        file.start + file.size * file.dtype.itemsize,
        f"{list(file.shape)} values",
    )
    if suffix == ".safetensors":
        _check_offsets(path)
    return file


def find_floats(argument: str, shape: tuple[int, ...] | None, dtype: str | None) -> TensorFile:
    file = find(argument, shape, dtype)
    if file.dtype.name in DTYPES:
        return file
    # NumPy saves bfloat16 as two nameless bytes, and people save its bits as integers.
    dtype = dtype or ("bfloat16" if file.dtype.str[1:] == "V2" else None)
    if dtype and file.dtype.kind in "iuV" and file.dtype.itemsize == np.dtype(dtype).itemsize:
        return replace(file, bits_of=dtype)
    raise ValueError(
        f"{file.path} holds {file.dtype.name}, but floating-point values are needed; "
        "if these are their bits, name their type with --dtype"
    )


def find_all_floats(
    arguments: Sequence[str], shape: tuple[int, ...] | None, dtype: str | None
) -> list[TensorFile]:
    """Refuses a ``shape`` that would be ignored: no file is raw, and none has that shape."""
    files = [find_floats(argument, shape, dtype) for argument in arguments]

    def has_shape(file: TensorFile, wanted: tuple[int, ...]) -> bool:
        lengths = zip(wanted, file.shape, strict=False)
        return len(wanted) == len(file.shape) and all(x in (-1, y) for x, y in lengths)

    if shape and not any(has_shape(file, shape) for file in files):
        raise ValueError(
            f"--shape {list(shape)} is for raw files, and {files[0].path} has its own, "
            f"{list(files[0].shape)}; remove the flag, or save the tensor in that shape"
        )
    return files


def _find_raw(path: Path, shape: tuple[int, ...] | None, dtype: str | None) -> TensorFile:
    with path.open("rb") as stream:
        if stream.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
            raise ValueError(f"{path} starts with NumPy's header, so its name must end in .npy")
    if shape is None:
        raise ValueError(f"{path} is not .npy, .npz or .safetensors; for raw bytes give --shape")
    if dtype is None and -1 in shape:
        raise ValueError(f"{path} is raw bytes, so the -1 in --shape depends on --dtype; give it")
    found = raw(path, shape, dtype or "bfloat16")
    if dtype is None and _octaves_spanned(found.load().reshape(-1)) > _MAX_BFLOAT16_OCTAVES:
        raise ValueError(
            f"{path} looks like float16, but raw files are bfloat16 by default; give --dtype"
        )
    return found


def _octaves_spanned(values: Array) -> float:
    """The interquartile range of the exponents of some nonzero values."""
    with np.errstate(all="ignore"):
        exponents = np.log2(np.abs(values[-_PROBED_VALUES:].astype(np.float64)))
    exponents = exponents[np.isfinite(exponents)]
    return float(np.ptp(np.quantile(exponents, [0.25, 0.75]))) if len(exponents) else 0


def raw(path: Path, shape: tuple[int, ...], dtype: str) -> TensorFile:
    """The file's size settles a length of -1."""
    size, unit = path.stat().st_size, abs(math.prod(shape)) * np.dtype(dtype).itemsize
    what = f"{dtype} [{', '.join('n' if length < 0 else str(length) for length in shape)}]"
    if size == 0 or size % unit or (-1 not in shape and size != unit):
        rule = f"a positive multiple of {unit}" if -1 in shape else unit
        raise ValueError(f"{path} has {size} bytes, but {what} needs {rule}")
    return TensorFile(path, tuple(size // unit if n < 0 else n for n in shape), np.dtype(dtype))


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


def _in_npy(path: Path, member: str | None) -> TensorFile:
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
        return TensorFile(path, shape, dtype, stream.tell(), fortran_order, member)


def _in_safetensors(path: Path, name: str | None, size: int) -> TensorFile:
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > _MAX_HEADER_BYTES:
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
    if dtype not in SAFETENSORS_TYPES:
        raise ValueError(
            f"{path} holds {dtype}, but one of {', '.join(SAFETENSORS_TYPES)} is needed"
        )
    return TensorFile(path, shape, np.dtype(SAFETENSORS_TYPES[dtype]), 8 + length + offset)


def _check_offsets(path: Path) -> None:
    """The library checks that each tensor's bytes suit its shape, and overlap no other's."""
    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged: its offsets and shapes disagree ({error})") from None
