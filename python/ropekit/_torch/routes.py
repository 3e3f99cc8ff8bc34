"""Chooses each call's route.

Plain eager tensors go straight to the extension, and those that need a gradient go through an
autograd function. Whatever PyTorch must see goes through the registered ops. torch.compile traces
this file and `rotation.describe`, so they keep to simple Python.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from ropekit import _direct
from ropekit._arrays import type_name
from ropekit._direct import Placement, Source
from ropekit._rope_settings import RopeSettings
from ropekit._stages import Norm, Store
from ropekit._torch import autograd, ops
from ropekit._torch.rotation import (
    Pair,
    Rotation,
    describe,
    length_of,
    real_of,
    require_tensor,
    tensor_of,
    tensor_or_integer,
)
from ropekit._torch.state import DIRECT, OPS, need_dispatcher, need_gradient, route_of


def rotate(
    source: Source,
    q: Any,
    k: Any,
    placement: Placement,
    adjoint: bool,
    inplace: bool,
    out: Any,
    norm: Norm | None,
    store: Store | None,
) -> Any:
    _, positions, offsets, cu_seqlens, _ = placement
    arrays: tuple[Any, ...]
    if isinstance(source, tuple):
        arrays = (q, k, positions, offsets, cu_seqlens, source[0], source[1], source[2])
    else:
        arrays = (q, k, positions, offsets, cu_seqlens)
    if type(out) is tuple and norm is None and store is None and k is not None and not inplace:
        arrays += out  # each route checks its form
    elif out is not None or norm is not None or store is not None:
        arrays += _other_arrays(k, inplace, out, norm, store)

    route = route_of(arrays)
    if route == DIRECT or not _has_tensor(arrays):
        try:
            return _direct.rotate(source, q, k, placement, adjoint, inplace, out, norm, store)
        except (TypeError, ValueError, RuntimeError):
            if not need_dispatcher(arrays):
                raise
        route = OPS

    call = describe(source, q, k, placement, adjoint, norm)
    if route == OPS and _has_dtensor(arrays):
        if out is not None or store is not None:
            _refuse_dtensor("out" if store is None else "store")
        from ropekit._torch import sharding

        result = sharding.rotate(call, inplace)
    elif (out is not None or store is not None) and need_gradient(arrays):
        autograd.refuse_gradient("out" if store is None else "store")
    elif route == OPS or (inplace and need_dispatcher(arrays)):
        result = _rotate_by_op(call, inplace, out, store)
    else:
        result = autograd.rotate_in_place(call) if inplace else autograd.rotate(call)
    return result[0] if k is None else result


def tables(rope: RopeSettings, positions: Any, dtype: Any, seq_len: int | None) -> Any:
    if not isinstance(positions, Tensor) or _is_direct((positions,)):
        return _direct.tables(rope, positions, dtype, seq_len)
    if _has_dtensor((positions,)):
        _refuse_dtensor("tables")
    if not isinstance(dtype, torch.dtype):
        dtype = getattr(torch, type_name(dtype))
    return ops.tables(positions, length_of(seq_len), rope._spec, dtype)


def shift(rope: RopeSettings, k_cache: Any, slots: Any, delta: Any, seq_len: int | None) -> None:
    arrays = (k_cache, slots, delta)
    if not _has_tensor(arrays) or _is_direct(arrays):
        _direct.shift(rope, k_cache, slots, delta, seq_len)
        return
    if _has_dtensor(arrays):
        _refuse_dtensor("shift")
    require_tensor(k_cache, "k_cache")
    slots = tensor_of(slots, "slots")
    require_tensor(slots, "slots")
    deltas, delta = tensor_or_integer(delta, "delta")
    ops.shift_(k_cache, slots, deltas, delta, length_of(seq_len), rope._spec)


def _is_direct(arrays: tuple[Any, ...]) -> bool:
    return route_of(arrays) == DIRECT and not need_dispatcher(arrays)


def _has_tensor(arrays: tuple[Any, ...]) -> bool:
    return isinstance(arrays[0], Tensor) or any(isinstance(array, Tensor) for array in arrays)


def _has_dtensor(arrays: tuple[Any, ...]) -> bool:
    # Importing the class would cost programs that never use it most of a second.
    return "DTensor" in [type(array).__name__ for array in arrays if isinstance(array, Tensor)]


def _refuse_dtensor(name: str) -> NoReturn:
    raise TypeError(f"{name} does not take a DTensor; call it on the shards from to_local()")


def _other_arrays(
    k: Any, inplace: bool, out: Any, norm: Norm | None, store: Store | None
) -> tuple[Any, ...]:
    _direct.check_stages(norm, store)
    arrays: tuple[Any, ...] = () if out is None else _direct.given_outputs(k, inplace, out)
    if norm is not None:
        arrays += (norm.q_weight, norm.k_weight)
    if store is not None:
        arrays += (store.k_cache, store.v_cache, store.slots, store.v)
    return arrays


def _rotate_by_op(call: Rotation, inplace: bool, out: Any, store: Store | None) -> Pair:
    stored = _store_arguments(store)
    if inplace:
        ops.rotate_(call.q, call.k, *stored, None, None, *call[2:])
        return call.q, call.k
    if out is not None:
        q_out, k_out = _direct.given_outputs(call.k, False, out)
        require_tensor(q_out, "out")
        if k_out is not None:
            require_tensor(k_out, "out")
    elif store is not None:
        q_out, k_out = ops.empty_results(call)
    else:
        return ops.rotate(call)
    ops.rotate_(q_out, k_out, *stored, *call)
    return q_out, k_out


def _store_arguments(store: Store | None) -> tuple[Any, ...]:
    if store is None:
        return (None, None, None, None, None, None)
    require_tensor(store.k_cache, "k_cache")
    if store.v_cache is not None:
        require_tensor(store.v_cache, "v_cache")
    return (
        store.k_cache,
        store.v_cache,
        tensor_of(store.slots, "slots"),
        tensor_of(store.v, "v"),
        None if store.k_scale is None else real_of(store.k_scale, "k_scale"),
        None if store.v_scale is None else real_of(store.v_scale, "v_scale"),
    )
