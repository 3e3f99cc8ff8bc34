"""vLLM's rotary embedding operator."""

from __future__ import annotations

from ropekit._arrays import Array
from ropekit.compat._serving import rotate_by_cache

__all__ = ["rotary_embedding"]


def rotary_embedding(
    positions: Array,
    query: Array,
    key: Array | None,
    head_size: int,
    cos_sin_cache: Array,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    """Rotates query and key in place, as ``vllm._custom_ops.rotary_embedding`` does.

    Args:
        positions: ``[tokens]`` or ``[batch, sequence]``.
        query, key: Those dimensions, then ``heads * head_size``, ``1, heads * head_size`` or
            ``heads, head_size``.
        cos_sin_cache: ``[rows, rotary_dim]``. A row is each pair's cosine, then each pair's sine.
        is_neox: Pair the two halves of the window, rather than adjacent channels.
        rope_dim_offset: The first channel that turns.
        inverse: Negate the sines, which turns the other way.
    """
    if rope_dim_offset < 0:  # `apply` would count from the head's end
        raise ValueError(f"rope_dim_offset must not be negative, but got {rope_dim_offset}")
    rotate_by_cache(
        positions,
        query,
        key,
        head_size,
        cos_sin_cache,
        is_neox,
        inplace=True,
        rotary_offset=rope_dim_offset,
        adjoint=inverse,
    )
