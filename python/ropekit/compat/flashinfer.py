"""FlashInfer's rotations by a cache of cosines and sines."""

from __future__ import annotations

from ropekit._arrays import Array
from ropekit.compat._serving import require_arrays, rotate_by_cache

__all__ = ["apply_rope_with_cos_sin_cache", "apply_rope_with_cos_sin_cache_inplace"]


def apply_rope_with_cos_sin_cache(
    positions: Array,
    query: Array,
    key: Array,
    head_size: int,
    cos_sin_cache: Array,
    is_neox: bool = True,
) -> tuple[Array, Array]:
    """The rotated query and key, in their own shapes.

    Args:
        positions: ``[tokens]``.
        query, key: ``[tokens, heads * head_size]``, ``[tokens, 1, heads * head_size]`` or
            ``[tokens, heads, head_size]``.
        cos_sin_cache: ``[rows, rotary_dim]``. A row is each pair's cosine, then each pair's sine.
        is_neox: Pair the two halves of the window, rather than adjacent channels.
    """
    require_arrays(key=key)
    q, k = rotate_by_cache(positions, query, key, head_size, cos_sin_cache, is_neox, inplace=False)
    return q.reshape(query.shape), k.reshape(key.shape)


def apply_rope_with_cos_sin_cache_inplace(
    positions: Array,
    query: Array,
    key: Array,
    head_size: int,
    cos_sin_cache: Array,
    is_neox: bool = True,
) -> None:
    """As `apply_rope_with_cos_sin_cache`, but overwrites query and key."""
    rotate_by_cache(positions, query, key, head_size, cos_sin_cache, is_neox, inplace=True)
