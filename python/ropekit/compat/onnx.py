"""ONNX's RotaryEmbedding operator, opset 23."""

from __future__ import annotations

from ropekit._apply import apply
from ropekit._arrays import Array
from ropekit.compat._serving import require_arrays, split_heads

__all__ = ["rotary_embedding"]


def rotary_embedding(
    x: Array,
    cos_cache: Array,
    sin_cache: Array,
    position_ids: Array | None = None,
    *,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
    num_heads: int = 0,
) -> Array:
    """The operator's output, in the shape of x.

    Args:
        x: ``[batch, heads, sequence, head_size]``, or ``[batch, sequence, hidden]``, which needs
            ``num_heads``.
        cos_cache, sin_cache: One value per pair. ``[rows, pairs]`` beside ``position_ids``, and
            otherwise ``[batch, sequence, pairs]``.
        position_ids: ``[batch, sequence]``.
        rotary_embedding_dim: How many channels turn. 0 means the whole head.
    """
    require_arrays(x=x, cos_cache=cos_cache)
    if x.ndim == 4:
        heads, layout, length = x, "bhsd", x.shape[2]
    elif x.ndim != 3:
        raise ValueError(f"x must have 3 or 4 dimensions, but has shape {list(x.shape)}")
    elif num_heads <= 0 or x.shape[2] % num_heads != 0:
        raise ValueError(
            f"num_heads must divide the hidden size of a 3-D x, {x.shape[2]}, but got {num_heads}"
        )
    else:
        heads, layout, length = split_heads(x, "x", 2, x.shape[2] // num_heads), "bshd", x.shape[1]

    # `apply` would also take a longer or a per-channel table, which this operator doesn't define.
    rotary_dim = rotary_embedding_dim or heads.shape[3]
    if position_ids is None:
        fits = cos_cache.ndim == 3 and cos_cache.shape[1] == length
    else:
        fits = cos_cache.ndim == 2
    if not fits or cos_cache.shape[-1] != rotary_dim // 2:
        rows = f"batch, {length}" if position_ids is None else "rows"
        raise ValueError(
            f"cos_cache must have shape [{rows}, {rotary_dim // 2}] "
            f"{'without' if position_ids is None else 'beside'} position_ids, "
            f"but has {list(cos_cache.shape)}"
        )
    return apply(
        heads,
        cos=cos_cache,
        sin=sin_cache,
        pairing="interleaved" if interleaved else "half",
        rotary_dim=rotary_dim,
        layout=layout,
        positions=position_ids,
    ).reshape(x.shape)
