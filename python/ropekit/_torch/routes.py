"""Sends each call along one of three routes.

DIRECT    Ordinary eager tensors go straight to the extension.
AUTOGRAD  Those that need a gradient go through an autograd function.
OPS       Whatever PyTorch must see goes through the registered ops.

src/bindings/routes.cpp chooses, except under torch.compile, which traces this file.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ropekit import _core, _direct
from ropekit._arrays import type_name
from ropekit._call import Call, Pair, replace
from ropekit._core import DIRECT, OPS
from ropekit._rope_settings import RopeSettings
from ropekit._torch import autograd, internals, modules, onnx, ops, projection, schemas
from ropekit._torch.arguments import length_of, require_tensor, tensor_of, tensor_or_integer

__all__ = [
    "DIRECT",
    "is_dynamo_compiling",
    "modules",
    "projection",
    "rotate",
    "route_of",
    "shift",
    "tables",
]


def route_of(arguments: tuple[Any, ...]) -> int:
    if not is_dynamo_compiling():
        return _core.route_of(arguments)
    return OPS if [value for value in arguments if isinstance(value, Tensor)] else DIRECT


def rotate(call: Call) -> Pair:
    if is_dynamo_compiling() and route_of(call) == OPS:
        return rotate_by_ops(call)
    return _core.dispatch(call)


def rotate_by_ops(call: Call) -> Pair:
    seq_len, call = call.seq_len, schemas.checked(call)
    if ops.has_dtensor(call):
        if call.q_out is not None or call.k_cache is not None:
            _refuse_dtensor("out" if call.k_cache is None else "store")
        from ropekit._torch import sharding

        return sharding.rotate(call)
    if call.q_out is not None or call.k_cache is not None:
        autograd.refuse_writes_with_gradient(call)
    if onnx.is_exporting():
        # A traced length stays a tensor, so that the graph follows it.
        return onnx.rotate(replace(call, {"seq_len": seq_len}))
    # A compiler or a transform applies its own rules to a write.
    is_eager = not is_dynamo_compiling() and not internals.transforms_active()
    if call.inplace and is_eager and autograd.need_gradient(call):
        autograd.check_writable(call)
    return ops.rotate(call)


_rotate_without_compiler = internals.without_compiler(rotate_by_ops)


def rotate_eagerly_by_ops(call: Call) -> Any:
    """For the extension. Where torch.compile gave up on a call, it would go on to the kernels."""
    return (_rotate_without_compiler if internals.has_compiler() else rotate_by_ops)(call)


def tables(rope: RopeSettings, positions: Any, dtype: Any, seq_len: int | None) -> Any:
    if route_of((positions,)) == DIRECT:
        return _direct.tables(rope, positions, dtype, seq_len)
    if ops.has_dtensor((positions,)):
        _refuse_dtensor("tables")
    if not isinstance(dtype, torch.dtype):
        dtype = getattr(torch, type_name(dtype))
    if onnx.is_exporting():
        return onnx.tables(rope, positions, dtype, seq_len)
    return ops.tables(tensor_of(positions, "positions"), length_of(seq_len), rope._spec, dtype)


def shift(rope: RopeSettings, k_cache: Any, slots: Any, delta: Any, seq_len: int | None) -> None:
    arrays = (k_cache, slots, delta)
    if route_of(arrays) == DIRECT:
        _direct.shift(rope, k_cache, slots, delta, seq_len)
        return
    if ops.has_dtensor(arrays):
        _refuse_dtensor("shift")
    k_cache, slots = require_tensor(k_cache, "k_cache"), tensor_of(slots, "slots")
    deltas, delta = tensor_or_integer(delta, "delta")
    ops.shift_(k_cache, slots, deltas, delta, length_of(seq_len), rope._spec)


def _refuse_dtensor(name: str) -> NoReturn:
    raise TypeError(f"{name} does not take a DTensor; call it on the shards from to_local()")
