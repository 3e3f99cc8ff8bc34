"""What the shared flags say: a tensor's axes, the tokens' positions, and the model."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

import ropekit
from ropekit._cli import reading
from ropekit._diagnosis.numbers import Array

_NUMBER = r"[-+]?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?"
_LIST = r"[-+0-9.,\s\[\]()]*[0-9][.,\s\[\]()]*"
_MAX_HEAD_DIM = 2048
_MAX_USUAL_HEAD_DIM = 256
_MAX_POSITION_AXES = 8


def axis_order(layout: str) -> list[int]:
    """Where batch, token, head and channel stand, once a missing batch is put in front."""
    names = layout.replace("t", "s")
    return [(names if "b" in names else f"b{names}").index(name) for name in "bshd"]


def as_bshd(tensor: Array, path: Path, layout: str | None, head_dim: int | None) -> Array:
    """A view of the tensor as ``[sequences, tokens, heads, channels]``."""
    shape = tensor.shape
    described = f"{path} has the shape {list(shape)}"
    if len(shape) == 3 and layout in ("bshd", "sbhd") and head_dim in (None, shape[2]):
        raise ValueError(
            f"{described}, but the layout {layout} has 4 axes. For [tokens, heads, head size] give "
            "--layout thd, and for [batch, tokens, hidden] --layout bsd with --head-dim"
        )
    if layout == "bsd" and (len(shape) != 3 or head_dim is None):
        raise ValueError(f"{described}, but the layout bsd needs 3 axes, and --head-dim")
    if len(shape) == 2 or (
        len(shape) == 3 and (layout == "bsd" or head_dim not in (None, shape[2]))
    ):
        size = head_dim or shape[-1]
        if shape[-1] % size == 0:  # the heads may lie side by side
            if len(shape) == 3 and layout not in ("bsd", "bshd", "sbhd"):
                raise ValueError(
                    f"{described}, but the head size must be {size}. If the axes are "
                    "[batch, tokens, heads * head size], give --layout bshd"
                )
            if layout in ("htd", "bhsd"):
                raise ValueError(f"{described}, but the layout {layout} has an axis for the heads")
            shape = (*shape[:-1], shape[-1] // size, size)
    layout = "bshd" if layout == "bsd" else layout or ("bshd" if len(shape) == 4 else "thd")
    if len(shape) not in (3, 4) or (len(shape) == 4 and "b" not in layout and shape[0] > 1):
        raise ValueError(f"{described}, but the layout {layout} has {len(layout)} axes")
    if shape[-1] != (head_dim or shape[-1]) or not 2 <= shape[-1] <= _MAX_HEAD_DIM:
        wanted = head_dim or f"from 2 to {_MAX_HEAD_DIM}; give --head-dim to split it into heads"
        raise ValueError(f"{described}, but the head size must be {wanted}")
    tensor = tensor.reshape(shape)  # splitting an axis never copies
    if len(shape) == 3:
        tensor = np.expand_dims(tensor, max(layout.find("b"), 0))
    return tensor.transpose(axis_order(layout))


def refuse_ambiguous_shape(
    file: reading.TensorFile, arguments: Namespace, head_dim: int | None
) -> None:
    """For `apply`, which has no second tensor that could expose a wrong guess."""
    shape, layout = file.shape, arguments.layout
    described = f"{file.path} has the shape {list(shape)}"
    if len(shape) == 4 and layout is None:
        raise ValueError(
            f"{file.path} has four axes, so give --layout: a wrong guess would be silent"
        )
    if len(shape) == 2 and head_dim is None:
        raise ValueError(f"{described}, and a row may hold several heads; give --head-dim")
    if len(shape) == 3 and layout is None:
        is_batch_of_one = shape[0] == 1 < shape[1] and arguments.positions is None
        if (is_batch_of_one and head_dim in (None, shape[2])) or (
            head_dim is None and shape[2] > _MAX_USUAL_HEAD_DIM
        ):
            raise ValueError(
                f"{described}. For [tokens, heads, head size] give --layout thd, and for "
                "[batch, tokens, hidden] --layout bsd with --head-dim"
            )


def _read_positions(argument: str, tokens: int) -> Array:
    """As they were saved. A single number is the first of consecutive positions."""
    is_list = re.fullmatch(_LIST, argument) is not None and not argument.startswith("./")
    if is_list:
        values = _numbers_in(argument, "--positions", tokens)
    elif reading.split_name(argument)[0].suffix.lower() in reading.FORMATS:
        values = reading.find(argument, None, None).load()
    else:
        text = Path(argument).read_text("utf-8-sig", errors="replace")
        values = _numbers_in(re.sub(r"(?m)^#.*", "", text), argument, tokens)  # savetxt's header
    if values.dtype.itemsize == 2 and values.dtype.kind not in "iu":
        raise ValueError(
            f"{argument} holds 16-bit floats, which can't hold positions; save them as integers"
        )
    if values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        raise ValueError(
            f"{argument} must hold finite integers or floats, but holds {values.dtype}"
        )
    exact_bits = 24 if values.dtype == np.float32 else 53
    if (largest := np.abs(values.astype(np.float64)).max(initial=0)) >= 2**exact_bits:
        raise ValueError(
            f"{values.dtype} positions must lie within +-2^{exact_bits}, but reach {largest:.0f}"
        )
    values = values.astype(np.float64 if (values % 1).any() else np.int64)
    return values + np.arange(tokens) if is_list and values.shape == (1,) else values


def _numbers_in(text: str, source: str, tokens: int) -> Array:
    """One number for each token, however they are laid out; or else a table, row by row."""
    lines = (re.findall(r'[^\s,;"\[(]+', line) for line in re.split(r"[\n\])]", text))
    rows = [words for words in lines if words]
    words = [word for row in rows for word in row]
    for count, word in enumerate(words, 1):
        if not re.fullmatch(_NUMBER, word):
            raise ValueError(
                f"{source} must be UTF-8 text that holds only numbers, "
                f"but its word {count} is {word[:20]!r}"
            )
    is_table = len(words) != tokens and len(set(map(len, rows))) == 1 and 1 < len(rows) < len(words)
    return np.array(rows if is_table else words, np.float64)


def _spread_positions(
    values: Array, source: str, layout: str | None, shape: tuple[int, ...], axes: int | None
) -> Array:
    """The positions as ``[axes or 1, sequences, tokens]``.

    ``shape`` is ``[sequences, tokens]``. ``axes`` is the model's count, or None if it is unknown.
    """
    sequences, tokens = shape
    described = f"the positions in {source} have the shape {list(values.shape)}"
    counts = range(2, _MAX_POSITION_AXES + 1) if axes is None else [axes] * (axes > 1)
    given = values
    if values.ndim == 2 and sequences in counts and axes and sequences in values.shape:
        raise ValueError(f"{described}, which may mean axes or sequences; save {[axes, *shape]}")
    if values.ndim == 2 and values.shape[1] == tokens and sequences != len(values) in counts:
        given = values[:, None]
    elif values.ndim == 2 and len(values) == tokens and sequences != values.shape[1] in counts:
        given = values.T[:, None]  # [tokens, axes], as diffusers keeps them
    elif values.ndim > 1 and layout == "sbhd":
        given = values.swapaxes(-1, -2)
    given = given[(None,) * (3 - given.ndim)]
    if (
        values.ndim not in (1, 2, 3)
        or len(given) not in (1, *counts)
        or given.shape[1:] not in ((1, tokens), shape)
    ):
        wanted = [axes, *shape] if axes and axes > 1 else list(shape)
        raise ValueError(f"{described}, but {tokens} tokens need [{tokens}] or {wanted}")
    return np.broadcast_to(given, (len(given), *shape))


def positions_for(
    rope: ropekit.Rope | None, source: str, layout: str | None, shape: tuple[int, ...]
) -> Array:
    """--positions as ``[axes or 1, sequences, tokens]``, where ``shape`` is the last two."""
    axes = max(rope.axes or [0]) + 1 if rope else None
    positions = _spread_positions(_read_positions(source, shape[1]), source, layout, shape, axes)
    if rope and rope.axes and len(positions) == 1 and _needs_positions(rope):
        raise ValueError(
            f"this RoPE is for a grid of tokens, so give --positions of [{axes}, {shape[1]}]"
        )
    return positions


def _needs_positions(rope: ropekit.Rope) -> bool:
    """The library refuses to count the tokens of a grid."""
    try:
        rope(np.zeros((1, 1, rope.head_dim), np.float32), layout="thd", seq_len=1)
    except ValueError:
        return True
    return False


def files_named(arguments: Namespace) -> list[Path]:
    """Every file that the command may read, apart from those of a dump."""
    names = ("q", "k", "before", "after", "positions", "config")
    texts = [text for name in names if (text := getattr(arguments, name, None))]
    paths = [reading.split_name(text)[0] for text in texts]
    return [path / "config.json" if os.path.isdir(path) else path for path in paths]


def given(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def model_of(arguments: Namespace, **overrides: Any) -> ropekit.Rope | None:
    if arguments.config is None:
        if arguments.layer_type is not None:
            raise ValueError("--layer-type needs --config")
        return None
    return ropekit.Rope.from_config(arguments.config, layer_type=arguments.layer_type, **overrides)


def head_dim_of(
    file: reading.TensorFile, arguments: Namespace, model: ropekit.Rope | None
) -> int | None:
    """The flag's, else the model's. A window at the head's end fits heads of any size."""
    if arguments.head_dim or model is None or (model.rotary_offset < 0 and len(file.shape) > 2):
        return arguments.head_dim or None
    return model.head_dim
