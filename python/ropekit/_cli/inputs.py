"""What the shared flags say: a tensor's axes, the tokens' positions, and the model."""

from __future__ import annotations

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

import ropekit
from ropekit._cli import reading
from ropekit._diagnosis.numbers import Array
from ropekit._diagnosis.sample import View

_NUMBER = r"[-+]?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?"
_LIST = r"\s*[\[(]?\s*-?[0-9]+([\s,]+-?[0-9]+)*[\s,]*[\])]?\s*"


def axis_order(layout: str) -> list[int]:
    """Where batch, token, head and channel stand, once a missing batch is put in front."""
    names = layout.replace("t", "s")
    return [(names if "b" in names else f"b{names}").index(name) for name in "bshd"]


def view_of(stored: reading.Stored, layout: str | None, head_dim: int | None) -> View:
    shape, strides = stored.shape, stored.strides
    described = f"{stored.path} has the shape {list(stored.shape)}"
    if len(shape) == 2 or (len(shape) == 3 and head_dim and shape[2] != head_dim):
        size = head_dim or shape[-1]
        if shape[-1] % size == 0:  # the heads may lie side by side
            if len(shape) == 3 and layout not in ("bshd", "sbhd"):
                raise ValueError(
                    f"{described}, but the head size must be {size}. If the axes are "
                    "[batch, tokens, heads * head size], give --layout bshd"
                )
            if layout in ("htd", "bhsd"):
                raise ValueError(f"{described}, but the layout {layout} has an axis for the heads")
            shape = (*shape[:-1], shape[-1] // size, size)
            strides = (*strides[:-1], strides[-1] * size, strides[-1])
    layout = layout or ("bshd" if len(shape) == 4 else "thd")
    if len(shape) not in (3, 4) or (len(shape) == 4 and "b" not in layout and shape[0] > 1):
        raise ValueError(f"{described}, but the layout {layout} has {len(layout)} axes")
    if shape[-1] != (head_dim or shape[-1]) or not 2 <= shape[-1] <= 2048:
        wanted = head_dim or "from 2 to 2048; give --head-dim to split it into heads"
        raise ValueError(f"{described}, but the head size must be {wanted}")
    if len(shape) == 3:
        at = max(layout.find("b"), 0)
        shape, strides = (*shape[:at], 1, *shape[at:]), (*strides[:at], 0, *strides[at:])
    order = axis_order(layout)
    return View(stored.take, tuple(shape[a] for a in order), tuple(strides[a] for a in order))


def positions_of(argument: str, tokens: int) -> Array:
    """As they were saved. A single number is the first of consecutive positions."""
    is_list = re.fullmatch(_LIST, argument) is not None
    if is_list:
        values = _numbers_in(argument, "--positions")
    elif reading.split_name(argument)[0].suffix.lower() in reading.FORMATS:
        values = reading.find(argument, None, None).load()
    else:
        values = _numbers_in(Path(argument).read_text("utf-8-sig", errors="replace"), argument)
    if values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        raise ValueError(
            f"{argument} must hold finite integers or floats, but holds {values.dtype}"
        )
    if (largest := np.abs(values.astype(np.float64)).max(initial=0)) >= 2**53:
        raise ValueError(f"positions must lie within +-2^53, but reach {largest:.0f}")
    values = values.astype(np.float64 if (values % 1).any() else np.int64)
    return values + np.arange(tokens) if is_list and len(values) == 1 else values


def _numbers_in(text: str, source: str) -> Array:
    words = re.findall(r'[^\s,;"\[\]()]+', text)
    for count, word in enumerate(words, 1):
        if not re.fullmatch(_NUMBER, word):
            raise ValueError(
                f"{source} must be UTF-8 text that holds only numbers, "
                f"but its word {count} is {word[:20]!r}"
            )
    return np.array(words, np.float64)


def spread_positions(
    values: Array, source: str, layout: str | None, shape: tuple[int, ...]
) -> Array:
    """The positions as ``shape``, which ends in ``[sequences, tokens]``."""
    given = values.swapaxes(-1, -2) if layout == "sbhd" and values.ndim > 1 else values
    if len(shape) == 3 and given.ndim == 2 and shape[1] == 1:  # [axes, tokens]
        given = given[:, None]
    fits = 0 < given.ndim <= len(shape) and given.shape[-1] == shape[-1]
    if not fits or any(
        n not in (1, m) for n, m in zip(given.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(
            f"the positions in {source} have the shape {list(values.shape)}, but "
            f"{shape[-1]} tokens need [{shape[-1]}] or {list(shape)}"
        )
    return np.broadcast_to(given, shape)


def given(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def model_of(arguments: Namespace, **overrides: Any) -> ropekit.Rope | None:
    if arguments.config is None:
        if arguments.layer_type is not None:
            raise ValueError("--layer-type needs --config")
        return None
    return ropekit.Rope.from_config(arguments.config, layer_type=arguments.layer_type, **overrides)


def head_dim_of(
    stored: reading.Stored, arguments: Namespace, model: ropekit.Rope | None
) -> int | None:
    """The flag's, else the model's. A window at the head's end fits heads of any size."""
    if arguments.head_dim or model is None or (model.rotary_offset < 0 and len(stored.shape) > 2):
        return arguments.head_dim or None
    return model.head_dim
