"""flash-attention's rotary embedding function."""

from __future__ import annotations

from ropekit._apply import apply
from ropekit._arrays import Array, is_torch
from ropekit.compat._serving import require_arrays

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Array,
    cos: Array,
    sin: Array,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Array = 0,
    cu_seqlens: Array | None = None,
    max_seqlen: int | None = None,
) -> Array:
    """Rotates x as ``flash_attn.layers.rotary.apply_rotary_emb`` does, gradient included.

    Args:
        x: ``[batch, sequence, heads, head_size]``, or ``[tokens, heads, head_size]`` beside
            ``cu_seqlens``.
        cos, sin: ``[rows, rotary_dim / 2]``. The first ``rotary_dim`` channels turn.
        inplace: Unlike the original, this shows the write to autograd, and so follows its rules.
        seqlen_offsets: The position of each sequence's first token: an int, or ``[batch]``.
        max_seqlen: Not used. It sizes flash-attention's grid.
    """
    require_arrays(cos=cos)
    if cos.ndim != 2 or cos.shape[1] == 0:
        raise ValueError(f"cos must have shape [rows, rotary_dim / 2], but has {list(cos.shape)}")
    if inplace and is_torch(x):
        from ropekit.compat._torch.outputs import require_writable

        require_writable(x, "x", "pass inplace=False and use the result", cos, sin)
    return apply(
        x,
        cos=cos,
        sin=sin,
        pairing="interleaved" if interleaved else "half",
        rotary_dim=2 * cos.shape[1],
        layout="bshd" if cu_seqlens is None else "thd",
        offsets=seqlen_offsets,
        cu_seqlens=cu_seqlens,
        inplace=inplace,
    )


apply_rotary_emb_func = apply_rotary_emb
