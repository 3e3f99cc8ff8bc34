"""`Rope.project` under autocast and in a compiled program. torch.compile traces this file.

Whether a projection is one kernel depends on addresses and sizes that a trace does not know. So a
trace holds an op that decides when it runs, or else the two steps, which every transform follows.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ropekit import _core
from ropekit._arrays import Array
from ropekit._call import replace
from ropekit._project import Product, Projection, Results
from ropekit._torch import autograd, internals, onnx, ops, schemas
from ropekit._torch.schemas import WRITE

_HAS_KERNEL = _core.info()["cutlass"] is not None
_OWN = "Tensor weight, Tensor? bias, int q_heads, int k_heads, Tensor(e!)? v_out"
WRITTEN = slice(4, 9)  # of the op's arguments


def autocast(*arrays: Array) -> list[Array]:
    """The arguments as autocast would hand them to the matrix product."""
    device = arrays[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return list(arrays)
    dtype = torch.get_autocast_dtype(device)
    return [array.to(dtype) if _follows_autocast(array) else array for array in arrays]


def _follows_autocast(array: Array) -> bool:
    return isinstance(array, Tensor) and array.is_floating_point() and array.dtype != torch.float64


def may_fuse(x: Tensor) -> bool:
    return _HAS_KERNEL and x.is_cuda and x.dtype in (torch.bfloat16, torch.float16)


def takes_op(projection: Projection) -> bool:
    if not torch.compiler.is_compiling() or not may_fuse(projection.product.x):
        return False
    if internals.transforms_active() or onnx.is_exporting():
        return False
    values = (*projection.product, *projection.record())
    return not autograd.need_gradient(values) and not ops.has_dtensor(values)


def project(projection: Projection) -> Results:
    q, k, v = projection.empty_results()
    call = schemas.checked(replace(projection.record(), {"q_out": q, "k_out": k}))
    _, *own = projection.product  # before 2.9, Dynamo can't slice a NamedTuple
    project_op(*own, v, *WRITE.arguments_of(call))
    return q, k, v


def _run(weight: Tensor, bias: Array, q_heads: int, k_heads: int, v_out: Array, *rest: Any) -> None:
    call = WRITE.call_of(rest)
    if _core.project(call, weight, bias, q_heads, k_heads, (call.q_out, call.k_out, v_out)):
        return
    q, k, v = Product(call.q, weight, bias, q_heads, k_heads).heads(call.rope.head_dim)
    if call.k_cache is None:
        _core.rotate(replace(call, {"q": q, "k": k}))
        v_out.copy_(v)
    else:
        _core.rotate(replace(call, {"q": q, "k": k, "v": v, "k_out": torch.empty_like(k)}))


project_op = ops.define("project_", f"{_OWN}, {WRITE.text}", "()", _run, lambda *values: None)
