"""The checks of ropekit/compat/detail.hpp, for tensors whose sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ropekit._torch.arguments import integer_of, real_of, tensor_of

__all__ = ["ANY", "columns_of", "integer_of", "present", "real_of", "require_one_type", "shaped"]

ANY = None


def present(array: Any, name: str) -> Tensor:
    """A table or an index array, as a tensor."""
    if array is None:
        raise ValueError(f"{name} must not be None")
    tensor: Tensor = tensor_of(array, name)
    return tensor


def shaped(array: Any, name: str, pattern: Sequence[int | None], rule: str) -> Tensor:
    tensor = present(array, name)
    if tensor.dim() != len(pattern) or any(
        wanted is not ANY and wanted != size
        for wanted, size in zip(pattern, tensor.shape, strict=True)
    ):
        raise ValueError(f"{name} must be {rule}, but has shape {list(tensor.shape)}")
    return tensor


def require_one_type(data: Tensor, table: Tensor, name: str) -> None:
    if data.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise TypeError(f"the data must be float32, float16 or bfloat16, but is {data.dtype}")
    if table.dtype != data.dtype:
        raise TypeError(f"{name} must have the data's type, {data.dtype}, but is {table.dtype}")


def columns_of(table: Tensor) -> int:
    """A rotary_dim of 0 would mean something else to `apply`."""
    if table.shape[-1] == 0:
        raise ValueError(f"a table must have columns, but has shape {list(table.shape)}")
    return table.shape[-1]
