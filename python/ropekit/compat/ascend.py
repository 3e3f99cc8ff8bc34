"""Ascend's ApplyRotaryPosEmb and Muls operators."""

from __future__ import annotations

from ropekit._arrays import Array, is_torch
from ropekit.compat._calls import run

__all__ = ["apply_rotary_pos_emb", "muls"]


def apply_rotary_pos_emb(
    q: Array, k: Array, cos: Array, sin: Array, layout: int = 1, rotary_mode: str = "half"
) -> tuple[Array, Array]:
    """Rotates q and k in place, and returns them.

    ``layout`` is 1 (bshd), 2 (sbhd), 3 (bhsd) or 4 (thd). The per-channel tables have the data's
    layout and type, with one head and a batch of B or 1. ``rotary_mode`` is "half", "interleave"
    or "quarter".
    """
    run("ascend_rotary_pos_emb", [q, k], [q, k], cos, sin, layout, rotary_mode)
    return q, k


def muls(x: Array, scalar: float | Array, *, out: Array | None = None) -> Array:
    """``x * scalar`` in float32, cast back to the type of x. ``out`` may be x.

    int16 goes toward zero and wraps, int32 goes toward zero and saturates, and int64 rounds ties
    away from zero and saturates. Complex values are scaled part by part.
    Beside a floating-point tensor, ``scalar`` may be a tensor with one value, and so be learned.
    """
    outputs = None if out is None else [out]
    if is_torch(scalar) and is_torch(x):  # the kernel takes its scalar from the host
        from ropekit.compat import _torch

        return _torch.run("ascend_muls", outputs, [x], [scalar], transposed=False)[0]
    return run("ascend_muls", outputs, [x], scalar)[0]
