"""The dump of one layer: six raw files, and ropekit.json with its settings if ropekit wrote it."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ropekit._cli import reading, writing
from ropekit._cli.choices import DTYPES, LAYOUTS, PAIRINGS
from ropekit._cli.inputs import axis_order
from ropekit._diagnosis.numbers import Array
from ropekit._diagnosis.windows import Window

_METADATA = "ropekit.json"
_DIGESTS = "sha256"  # the key that tells which files ropekit wrote
_HASHED_BYTES = 1 << 20  # at a time
FILES = (
    "q_normed.bin",
    "q_roped.bin",
    "k_normed.bin",
    "k_roped.bin",
    "cos.bin",
    "sin.bin",
    _METADATA,
)


@dataclass(frozen=True)
class Settings:
    head_dim: int = 128
    pairing: str = "half"
    rotary_dim: int | None = None
    rotary_offset: int = 0
    blocks: int = 1
    layout: str = "bshd"
    dtype: str = "bfloat16"

    @classmethod
    def of(cls, folder: Path, defaults: dict[str, Any], flags: dict[str, Any]) -> Settings:
        """Flags go before ropekit.json, and that before a config's defaults."""
        path = folder / _METADATA
        if not path.exists():
            return cls(**defaults | flags)
        try:
            saved = cls(**{key: x for key, x in _read_metadata(folder).items() if key != _DIGESTS})
        except TypeError as error:
            raise ValueError(f"{path} is not a dump's settings: {error}") from None
        choices = {"pairing": PAIRINGS, "layout": LAYOUTS, "dtype": DTYPES}
        for key, value in asdict(saved).items():
            whole = type(value) is int and (value > 0 or key == "rotary_offset")
            if not (
                value in choices[key]
                if key in choices
                else whole or (key, value) == ("rotary_dim", None)
            ):
                raise ValueError(f"{path}: {key} can't be {value!r}")
        return cls(**asdict(saved) | flags)

    @property
    def window(self) -> Window:
        return Window.of(asdict(self), self.head_dim)

    @property
    def heads_first(self) -> bool:
        _, token, head, _ = axis_order(self.layout)
        return head < token


@dataclass(frozen=True)
class Dump:
    """Tensors are ``[tokens, heads, head_dim]`` views, and tables ``[tokens, rotary_dim]``."""

    settings: Settings
    normed: dict[str, Array]  # "q" and "k"
    roped: dict[str, Array]
    cos: Array
    sin: Array

    @classmethod
    def read(cls, folder: Path, settings: Settings) -> Dump:
        if not folder.is_dir():
            raise ValueError(
                f"{folder} is not a folder; a dump is one, with {', '.join(FILES[:6])}"
            )
        dtype, size = settings.dtype, settings.head_dim
        cos, sin = _read_equal_sizes(
            folder / "cos.bin", folder / "sin.bin", (-1, settings.window.width), dtype
        )
        normed, roped = {}, {}
        for name in "qk":
            shape = (-1, len(cos), size) if settings.heads_first else (len(cos), -1, size)
            try:
                pair = _read_equal_sizes(
                    folder / f"{name}_normed.bin", folder / f"{name}_roped.bin", shape, dtype
                )
            except ValueError as error:
                raise ValueError(
                    f"{error} (cos.bin has {len(cos)} tokens, at --head-dim {size} --dtype {dtype})"
                ) from None
            normed[name], roped[name] = (
                x.swapaxes(0, 1) if settings.heads_first else x for x in pair
            )
        return cls(settings, normed, roped, cos, sin)

    def write(self, folder: Path) -> None:
        tensors = (
            self.normed["q"],
            self.roped["q"],
            self.normed["k"],
            self.roped["k"],
            self.cos,
            self.sin,
        )
        files = {
            folder / name: writing.encode(".bin", {name: tensor})
            for name, tensor in zip(FILES, tensors, strict=False)
        }
        digests = {path.name: _digest(contents) for path, contents in files.items()}
        metadata = json.dumps(asdict(self.settings) | {_DIGESTS: digests}, indent=2) + "\n"
        writing.write(files | {folder / _METADATA: [metadata.encode()]})


def _read_metadata(folder: Path) -> dict[str, Any]:
    try:
        metadata = json.loads((folder / _METADATA).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{folder / _METADATA} is not a dump's settings: {error}") from None
    if not isinstance(metadata, dict):
        raise ValueError(f"{folder / _METADATA} is not a dump's settings: it holds no JSON object")
    return metadata


def _digest(pieces: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def is_ropekits(path: Path) -> bool:
    """Whether a dump's file is still the one that `apply --dump` wrote.

    A right port may write the very same bytes. But ropekit.json is written last, so a later file
    is not ropekit's.
    """
    try:
        saved = _read_metadata(path.parent)[_DIGESTS]
        if path.name == _METADATA:
            return True
        if (
            path.stat().st_mtime_ns > path.with_name(_METADATA).stat().st_mtime_ns
            or not path.is_file()
        ):
            return False
        with path.open("rb") as stream:
            return bool(saved[path.name] == _digest(iter(lambda: stream.read(_HASHED_BYTES), b"")))
    except (OSError, ValueError, KeyError, TypeError):
        return False


def foreign_files(folder: Path) -> list[str]:
    """The files that a new dump would replace, and that ropekit is not known to have written."""
    paths = (Path(os.path.realpath(folder), name) for name in FILES)
    return [path.name for path in paths if os.path.lexists(path) and not is_ropekits(path)]


def _read_equal_sizes(
    first: Path, second: Path, shape: tuple[int, ...], dtype: str
) -> tuple[Array, Array]:
    """Two files of one size. If they differ, the shorter is taken to be the damaged one."""
    sizes = {path: path.stat().st_size if path.exists() else -1 for path in (first, second)}
    short, long = sorted(sizes, key=sizes.__getitem__)
    if sizes[long] < 0:
        raise ValueError(f"{first} is missing, and so is {second.name}")
    if sizes[short] != sizes[long]:
        state = "is missing" if sizes[short] < 0 else f"has {sizes[short]} bytes"
        raise ValueError(f"{short} {state}, but should have {sizes[long]} bytes like {long.name}")
    return reading.raw(first, shape, dtype).load(), reading.raw(second, shape, dtype).load()
