"""The direct route of a call: run the extension on the arrays' memory."""

from __future__ import annotations

from typing import Any

from ropekit import _core
from ropekit._arrays import Array, empty_beside, empty_like, namespace, type_name
from ropekit._call import Pair
from ropekit._rope_settings import RopeSettings


def empty_tables(rope: RopeSettings, positions: Array, dtype: Any) -> Pair:
    namespace(positions, "positions")
    tokens = positions.shape if rope.axes is None else positions.shape[1:]
    cos = empty_beside(positions, "positions", (*tokens, rope.rotary_dim // 2), type_name(dtype))
    return cos, empty_like(cos, "cos")


def tables(rope: RopeSettings, positions: Array, dtype: Any, seq_len: int | None) -> Pair:
    cos, sin = empty_tables(rope, positions, dtype)
    _core.tables(rope._native, positions, cos, sin, seq_len)
    return cos, sin


def shift(
    rope: RopeSettings, k_cache: Array, slots: Array, delta: Any, seq_len: int | None
) -> None:
    _core.shift(rope._native, k_cache, slots, delta, seq_len)
