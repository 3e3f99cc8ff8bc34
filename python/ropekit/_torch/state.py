"""Whether PyTorch has to see a call, or lets it go straight to the tensors' memory.

Every eager call runs these tests, so they take the cheapest form of each question.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _has_storage,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import has_torch_function_unary

DIRECT, AUTOGRAD, OPS = range(3)


def route_of(arrays: Iterable[Any]) -> int:
    if (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or has_torch_function_unary(None)  # true only in a function mode
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    ):
        return OPS
    route, records = DIRECT, is_grad_enabled()
    for array in arrays:
        if array is None:
            continue
        kind = type(array)
        if kind is Tensor or kind is Parameter:
            if records and array.requires_grad:
                route = AUTOGRAD
        elif kind is not int and isinstance(array, Tensor):
            return OPS
    return route


def need_dispatcher(arrays: Iterable[Any]) -> bool:
    """Whether some tensor of the ordinary class has a value that is not in its memory.

    The extension refuses these, so a call need only ask after a refusal.
    """
    return any(
        array.is_neg()
        or array.is_meta
        or array._is_zerotensor()
        or not (_has_storage(array) or array.is_sparse)
        for array in arrays
        if array is not None and isinstance(array, Tensor)
    )


def need_gradient(arrays: Iterable[Any]) -> bool:
    if is_grad_enabled():
        for array in arrays:
            if array is not None and isinstance(array, Tensor) and array.requires_grad:
                return True
    return False


def may_have_tangents() -> bool:
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()
