"""Ascend's Muls in PyTorch's operations, with the bits of the graphs in src/compat/graphs.hpp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ropekit._torch.internals import may_have_tangents
from ropekit.compat._torch.checks import real_of
from ropekit.compat._torch.outputs import Outputs, need_gradient, write

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.complex32, torch.complex64)
_INTEGERS = (torch.int16, torch.int32, torch.int64)


def _to_float32_ties_away(x: Tensor) -> Tensor:
    nearest = x.float()
    farther = torch.nextafter(nearest, 2 * nearest)
    midpoint = (nearest.double() + farther.double()) / 2
    # The first comparison is exact for small values, and the second for large ones.
    return torch.where((x.double() == midpoint) & (x == midpoint.long()), farther, nearest)


def _to_integer(y: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.iinfo(dtype)
    if dtype == torch.int16:
        return y.nan_to_num(0, limits.max, limits.min).fmod(2**16).int().short()
    wide = y.double().nan_to_num(0)
    if dtype == torch.int32:
        return wide.clamp(limits.min, limits.max).int()
    whole = (wide + wide.sign() / 2).trunc()
    # No float holds the largest int64.
    return torch.where(whole >= 2.0**63, limits.max, whole.clamp(min=-(2.0**63)).long())


def _factor(scalar: Any, x: Tensor) -> Any:
    if isinstance(scalar, (int, torch.SymInt, torch.SymFloat)) and not isinstance(scalar, bool):
        number: Any = scalar
        return number * 1.0  # float() would fix a symbolic value
    if not isinstance(scalar, Tensor):
        return real_of(scalar, "scalar")
    if scalar.numel() != 1 or scalar.is_complex() or x.dtype in _INTEGERS:
        raise TypeError(
            "scalar must be a number, or beside floating-point x a tensor with one real value, but "
            f"x is {x.dtype} and scalar is {scalar.dtype} with shape {list(scalar.shape)}"
        )
    return scalar.reshape(()).float()


def _copy_of(x: Tensor, factor: Tensor) -> Tensor:
    """Inductor would drop a clone, and save the original."""
    if torch.compiler.is_dynamo_compiling() and need_gradient(factor) and not may_have_tangents():
        kept: Tensor = torch.ops.ropekit.snapshot(x)
        return kept
    return x.clone()


def muls(outputs: Outputs, inputs: Sequence[Tensor], scalar: Any) -> Sequence[Tensor]:
    (x,) = inputs
    if x.dtype not in _FLOATS + _INTEGERS:
        raise TypeError(
            "x must be float32, float16, bfloat16, int16, int32, int64, complex32 or complex64, "
            f"but got {str(x.dtype).removeprefix('torch.')}"
        )
    factor = _factor(scalar, x)
    if x.dtype in _INTEGERS:
        return write(outputs, [_to_integer(_to_float32_ties_away(x) * factor, x.dtype)])
    if outputs is not None and isinstance(factor, Tensor):
        x = _copy_of(x, factor)  # the scalar's gradient reads x, which the output may overwrite
    parts = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    scaled = (parts.float() * factor).to(parts.dtype)
    return write(outputs, [torch.view_as_complex(scaled) if x.is_complex() else scaled])
