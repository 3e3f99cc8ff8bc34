"""Whether PyTorch has to see a call, or lets it go straight to the tensors' memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter


def is_intercepted() -> bool:
    """Whether something is compiling, tracing or transforming this thread's operations."""
    return bool(
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def may_have_tangents() -> bool:
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def are_plain(arrays: Iterable[Any]) -> bool:
    """The quick test for the direct route: no subclass, and no gradient to record."""
    for array in arrays:
        if array is None:
            continue
        if type(array) is Tensor or type(array) is Parameter:
            if array.requires_grad and torch.is_grad_enabled():
                return False
        elif isinstance(array, Tensor):
            return False
    return True


def need_dispatcher(arrays: Iterable[Any]) -> bool:
    """Whether some tensor's value is not simply what its memory holds."""
    for array in arrays:
        if isinstance(array, Tensor) and (
            (type(array) is not Tensor and type(array) is not Parameter)
            or array.is_neg()
            or array.is_meta
            or array._is_zerotensor()
            or is_legacy_batchedtensor(array)
        ):
            return True
    return False


def need_gradient(arrays: Iterable[Any]) -> bool:
    if torch.is_grad_enabled():
        for array in arrays:
            if isinstance(array, Tensor) and array.requires_grad:
                return True
    return False
