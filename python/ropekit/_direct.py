"""The direct route of a call: allocate the result, and run the extension on the arrays' memory."""

from __future__ import annotations

from typing import Any, TypeAlias

from ropekit import _core
from ropekit._arrays import (
    Array,
    empty_beside,
    empty_like,
    mark_pair_written,
    mark_written,
    namespace,
    type_name,
)
from ropekit._rope_settings import RopeSettings
from ropekit._stages import Norm, Store

# cos, sin, angles, pairing, rotary_dim, rotary_offset, blocks, rounding
Tables: TypeAlias = tuple[Array, Array, Array, str, int | None, int, int, str]
Source: TypeAlias = RopeSettings | Tables
# layout, positions, offsets, cu_seqlens, seq_len
Placement: TypeAlias = tuple[str | None, Array, Array, Array, int | None]


def given_outputs(k: Array | None, inplace: bool, out: Any) -> tuple[Array, Array | None]:
    """The arrays in an ``out`` argument."""
    if inplace:
        raise ValueError("inplace=True and out cannot be given together")
    is_pair = isinstance(out, (tuple, list))
    if k is None and not is_pair:
        return out, None
    if k is not None and is_pair and len(out) == 2 and out[0] is not None and out[1] is not None:
        return out[0], out[1]
    wanted = "one array, since k is omitted" if k is None else "a pair of arrays, for q and k"
    got = f"a {type(out).__name__} of {len(out)}" if is_pair else type(out).__name__
    raise TypeError(f"out must be {wanted}, but got {got}")


def check_stages(norm: object, store: object) -> None:
    if norm is not None and not isinstance(norm, Norm):
        raise TypeError(f"norm must be a ropekit.Norm, but got {type(norm).__name__}")
    if store is not None and not isinstance(store, Store):
        raise TypeError(f"store must be a ropekit.Store, but got {type(store).__name__}")


def rotate(
    source: Source,
    q: Array,
    k: Array | None,
    placement: Placement,
    adjoint: bool,
    inplace: bool,
    out: Any,
    norm: Norm | None,
    store: Store | None,
) -> Any:
    if norm is not None or store is not None:
        check_stages(norm, store)
    angles = source if isinstance(source, tuple) else source._native
    if out is not None:
        q_out, k_out = given_outputs(k, inplace, out)
    elif inplace:
        q_out = k_out = None
    else:
        q_out, k_out = empty_like(q, "q"), None if k is None else empty_like(k, "k")
    _core.rotate(angles, q, k, q_out, k_out, placement, bool(adjoint), norm, store)

    if inplace:
        q_out, k_out = q, k
    if inplace or out is not None:
        mark_pair_written(q_out, k_out)
    if store is not None:
        mark_pair_written(store.k_cache, store.v_cache)
    return q_out if k is None else (q_out, k_out)


def norm_backward(
    source: Source,
    q: Array,
    k: Array | None,
    placement: Placement,
    norm: Norm,
    q_out_grad: Array,
    k_out_grad: Array | None,
) -> tuple[Array, Array | None, Array, Array | None]:
    """The gradients of q, k, q_weight and k_weight, from those of a normed call's results."""
    q_grad, k_grad, q_weight_grad, k_weight_grad = (
        None if array is None else empty_like(array, "an input of the norm")
        for array in (q, k, norm.q_weight, norm.k_weight)
    )
    grads = (q_grad, k_grad, q_weight_grad, k_weight_grad)
    words = _core.norm_backward_workspace(q, k, placement) // 4
    workspace = empty_beside(q, "q", (words,), "float32")
    angles = source if isinstance(source, tuple) else source._native
    _core.norm_backward(angles, q, k, placement, norm, (q_out_grad, k_out_grad, *grads), workspace)
    return grads


def empty_tables(rope: RopeSettings, positions: Array, dtype: Any) -> tuple[Array, Array]:
    namespace(positions, "positions")
    tokens = positions.shape if rope.axes is None else positions.shape[1:]
    cos = empty_beside(positions, "positions", (*tokens, rope.rotary_dim // 2), type_name(dtype))
    return cos, empty_like(cos, "cos")


def tables(
    rope: RopeSettings, positions: Array, dtype: Any, seq_len: int | None
) -> tuple[Array, Array]:
    cos, sin = empty_tables(rope, positions, dtype)
    _core.tables(rope._native, positions, cos, sin, seq_len)
    return cos, sin


def shift(
    rope: RopeSettings, k_cache: Array, slots: Array, delta: Any, seq_len: int | None
) -> None:
    _core.shift(rope._native, k_cache, slots, delta, seq_len)
    mark_written(k_cache)
