"""The call that vLLM and FlashInfer share: flattened heads, and one cache for cos and sin."""

from __future__ import annotations

from typing import Any

from ropekit._apply import apply
from ropekit._arrays import Array, has_attribute, is_torch


def require_arrays(**arrays: Any) -> None:
    """For those whose shape is read before `apply` sees them."""
    for name, array in arrays.items():
        if not is_torch(array) and not has_attribute(array, "ndim"):
            raise TypeError(f"{name} must be an array, but got {type(array).__name__}")


def split_heads(x: Array, name: str, token_dims: int, head_size: int) -> Array:
    """A view of ``[tokens..., (1,) heads * head_size]`` as ``[tokens..., heads, head_size]``."""
    require_arrays(**{name: x})
    if x.ndim == token_dims + 2 and x.shape[-1] == head_size:
        return x
    is_flat = x.ndim == token_dims + 1 or (x.ndim == token_dims + 2 and x.shape[-2] == 1)
    if not is_flat or head_size <= 0 or x.shape[-1] % head_size != 0:
        tokens = "tokens" if token_dims == 1 else "batch, sequence"
        raise ValueError(
            f"{name} must have shape [{tokens}, heads * head_size] or [{tokens}, heads, head_size] "
            f"with head_size {head_size}, but has {list(x.shape)}"
        )
    # Cutting one dimension in two never copies, whatever the strides.
    return x.reshape(*x.shape[:token_dims], x.shape[-1] // head_size, head_size)


def rotate_by_cache(
    positions: Array,
    query: Array,
    key: Array | None,
    head_size: int,
    cos_sin_cache: Array,
    is_neox: bool,
    inplace: bool,
    rotary_offset: int = 0,
    adjoint: bool = False,
) -> Any:
    require_arrays(positions=positions, cos_sin_cache=cos_sin_cache)
    if positions.ndim not in (1, 2):
        raise ValueError(
            "positions must have shape [tokens] or [batch, sequence], "
            f"but has {list(positions.shape)}"
        )
    if cos_sin_cache.ndim != 2 or cos_sin_cache.shape[1] % 2 != 0 or cos_sin_cache.shape[1] == 0:
        raise ValueError(
            "cos_sin_cache must have shape [rows, rotary_dim] with a positive, even rotary_dim, "
            f"but has {list(cos_sin_cache.shape)}"
        )
    rotary_dim = cos_sin_cache.shape[1]
    return apply(
        split_heads(query, "query", positions.ndim, head_size),
        None if key is None else split_heads(key, "key", positions.ndim, head_size),
        cos=cos_sin_cache[:, : rotary_dim // 2],
        sin=cos_sin_cache[:, rotary_dim // 2 :],
        pairing="half" if is_neox else "interleaved",
        rotary_dim=rotary_dim,
        rotary_offset=rotary_offset,
        adjoint=adjoint,
        layout="thd" if positions.ndim == 1 else "bshd",
        positions=positions,
        inplace=inplace,
    )
