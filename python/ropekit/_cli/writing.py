"""Writes files whole or not at all, and never over an input."""

from __future__ import annotations

import io
import json
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import numpy as np

from ropekit._cli.reading import SAFETENSORS_TYPES
from ropekit._diagnosis.numbers import Array

Contents: TypeAlias = Sequence[bytes | memoryview]  # a file's bytes, in pieces

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_STDOUT = 1


def check_outputs(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    existing = [path for path in inputs if os.path.exists(path)]
    for output in outputs:
        target = Path(os.path.realpath(output))  # which also sees through "missing/.."
        if target.is_dir():
            raise ValueError(f"{output} is a folder, but a file is to be written there")
        if target.exists() and any(target.samefile(path) for path in existing):
            raise ValueError(
                f"{output} is an input, and won't be overwritten; choose another output"
            )
        if target.exists() and not os.access(target, os.W_OK):
            raise ValueError(f"{output} is read-only, and won't be overwritten")
        if output.exists() and not output.is_char_device() and _is_stdout(output):
            raise ValueError(f"{output} is standard output, where the report goes; name a file")


def _is_stdout(path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(_STDOUT))
    except OSError:  # it is closed
        return False


def encode(suffix: str, tensors: Mapping[str, Array]) -> Contents:
    """The suffix chooses the format. Any unknown one means raw bytes."""
    dense = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    values = [tensor.reshape(-1).view(np.uint8).data for tensor in dense.values()]
    buffer = io.BytesIO()
    if suffix.lower() == ".npz":
        np.savez(buffer, **dense)  # type: ignore[arg-type]
        return [buffer.getbuffer()]
    if suffix.lower() == ".npy":
        (tensor,) = dense.values()
        np.lib.format.write_array_header_1_0(
            buffer, np.lib.format.header_data_from_array_1_0(tensor)
        )
    elif suffix.lower() == ".safetensors":
        buffer.write(_safetensors_header(dense))
    return [buffer.getvalue(), *values]


def _safetensors_header(tensors: Mapping[str, Array]) -> bytes:
    """The library's own writer copies the values, and aborts the process if memory runs out."""
    codes = {name: code for code, name in SAFETENSORS_TYPES.items()}
    entries, end = {}, 0
    for name, x in tensors.items():
        start, end = end, end + x.nbytes
        entries[name] = {"dtype": codes[x.dtype.name], "shape": x.shape}
        entries[name]["data_offsets"] = (start, end)
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header


def write(files: Mapping[Path, Contents]) -> None:
    """Writes each file under a temporary name, and then renames them all.

    The contents are ready beforehand, so memory can't run out while a temporary file exists.
    A symbolic link is followed, and a pipe or a device is written into.
    """
    streams = [path for path in files if path.exists() and not path.is_file()]
    for path in streams:
        with _errors_named(path), path.open("wb") as stream:
            stream.writelines(files[path])

    targets: dict[Path, Path] = {}  # by temporary file
    with _stop_signals_deferred() as received:
        try:
            for path in (path for path in files if path not in streams):
                target = Path(os.path.realpath(path))
                folder = next(parent for parent in target.parents if parent.exists())
                temporary = folder / f".ropekit-{secrets.token_hex(8)}"
                with _errors_named(path), temporary.open("xb") as stream:
                    targets[temporary] = target
                    if target.exists():
                        shutil.copymode(target, temporary)
                    stream.writelines(files[path])
            for temporary, target in () if received else targets.items():
                with _errors_named(target):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    temporary.replace(target)
        finally:
            for temporary in targets:
                temporary.unlink(missing_ok=True)


@contextmanager
def _errors_named(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


@contextmanager
def _stop_signals_deferred() -> Iterator[list[int]]:
    """Yields the list of the signals that have come so far, and delivers them at the end."""
    received: list[int] = []
    may_handle = threading.current_thread() is threading.main_thread()
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in _STOP_SIGNALS
        if may_handle and signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending in received:
            signal.raise_signal(pending)
