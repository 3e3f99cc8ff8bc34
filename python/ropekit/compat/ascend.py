"""Ascend's ApplyRotaryPosEmb and Muls operators. Neither records a gradient."""

from __future__ import annotations

from ropekit import _core
from ropekit._arrays import Array, empty_like, mark_written, refuse_unrecorded_writes

__all__ = ["apply_rotary_pos_emb", "muls"]


def apply_rotary_pos_emb(
    q: Array, k: Array, cos: Array, sin: Array, layout: int = 1, rotary_mode: str = "half"
) -> tuple[Array, Array]:
    """Rotates q and k in place, and returns them.

    ``layout`` is 1 (bshd), 2 (sbhd), 3 (bhsd) or 4 (thd). The per-channel tables have the data's
    layout and type, with one head and a batch of B or 1. ``rotary_mode`` is "half", "interleave"
    or "quarter".
    """
    refuse_unrecorded_writes(q, k)
    _core.ascend_rotary_pos_emb(q, k, cos, sin, layout, rotary_mode)
    mark_written(q, k)
    return q, k


def muls(x: Array, scalar: float, *, out: Array | None = None) -> Array:
    """``x * scalar`` in float32, cast back to the type of x. ``out`` may be x.

    int16 goes toward zero and wraps, int32 goes toward zero and saturates, and int64 rounds ties
    away from zero and saturates. Complex values are scaled part by part.
    """
    refuse_unrecorded_writes(out)
    result = empty_like(x, "x") if out is None else out
    _core.ascend_muls(x, scalar, result)
    if out is not None:
        mark_written(out)
    return result
