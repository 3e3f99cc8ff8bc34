"""Cambricon's rotary embedding operators. Sine comes before cosine.

Both take ``[batch, seq, heads, d]`` or packed ``[total, heads, d]`` input, and per-channel tables
of its type. They work in place unless ``output`` is given, and return the result.
"""

from __future__ import annotations

from ropekit._arrays import Array
from ropekit.compat._calls import run

__all__ = ["apply_glm6b_rotary", "apply_rotary"]


def apply_rotary(
    input: Array,
    sin_cache: Array,
    cos_cache: Array,
    position_ids: Array | None,
    cu_seqlens: Array | None,
    interleaved: bool,
    discrete: bool,
    dynamic_ntk: bool,
    max_seqlen: int,
    output: Array | None = None,
) -> Array:
    """Rotates as many leading channels as the tables are wide.

    ``position_ids`` holds each token's position if ``discrete``, and else each sequence's first
    position, or is None. The tables are ``[rows, rotary_dim]``, or with ``dynamic_ntk``
    ``[batch, rows, rotary_dim]``. Packed input needs ``cu_seqlens``.
    """
    result = input if output is None else output
    arrays = sin_cache, cos_cache, position_ids, cu_seqlens
    flags = bool(interleaved), bool(discrete), bool(dynamic_ntk)
    run("cambricon_rotary", [result], [input], *arrays, *flags, max_seqlen)
    return result


def apply_glm6b_rotary(
    input: Array,
    sin_cache: Array,
    cos_cache: Array,
    position_ids: Array,
    interleaved: bool,
    output: Array | None = None,
) -> Array:
    """Rotates each half of the head by its own row of ``position_ids``.

    ``position_ids`` is ``[2, total]`` or ``[2, batch, seq]``, and the tables are ``[rows, d / 2]``.
    """
    result = input if output is None else output
    arrays = sin_cache, cos_cache, position_ids
    run("cambricon_glm6b_rotary", [result], [input], *arrays, bool(interleaved))
    return result
