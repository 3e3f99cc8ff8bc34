"""The form of a call: all that a probe must reproduce for its verdict to hold for that call.

A form keeps every argument that is not a tensor, and each tensor's type, width and dimensions of
size 1. It leaves out the other sizes, so one probe serves all batch sizes and lengths.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

# An argument's position or keyword, its kind ("tensor", "pair" or "constant") and constant value.
Argument: TypeAlias = tuple[int | str, str, Any]
# A tensor's type, which of its leading dimensions have size 1, and its last dimension.
Outline: TypeAlias = tuple[torch.dtype, tuple[bool, ...], int]
Form: TypeAlias = tuple[tuple[Argument, ...], tuple[Outline, ...]]


def form_of(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Form | None, list[Tensor]]:
    """A call's form, or None if no probe can reproduce it, and its tensors in order."""
    arguments: list[Argument] = []
    tensors: list[Tensor] = []
    given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    for key, value in given:
        if isinstance(value, Tensor):
            arguments.append((key, "tensor", None))
            tensors.append(value)
        elif value is None or isinstance(value, (bool, str)):
            arguments.append((key, "constant", value))
        elif isinstance(value, int):
            # Here and below, `index` makes torch.compile specialise on a symbolic number.
            arguments.append((key, "constant", operator.index(value)))
        elif _is_pair_of_tensors(value):
            arguments.append((key, "pair", None))
            tensors.extend(value)
        else:
            return None, tensors

    outlines: list[Outline] = []
    for tensor in tensors:
        if tensor.device != tensors[0].device or not (tensor.is_cuda or tensor.is_cpu):
            return None, tensors
        if tensor.ndim < 2 or tensor.layout != torch.strided:
            return None, tensors
        *leading, width = tensor.shape
        # `bool(size == 1)` would stay symbolic under torch.compile; a branch does not.
        ones = tuple([True if size == 1 else False for size in leading])  # noqa: SIM210
        outlines.append((tensor.dtype, ones, operator.index(width)))
    return (tuple(arguments), tuple(outlines)), tensors


def _is_pair_of_tensors(value: Any) -> bool:
    is_pair = isinstance(value, (tuple, list)) and len(value) == 2
    return is_pair and isinstance(value[0], Tensor) and isinstance(value[1], Tensor)


def call(function: Callable[..., Any], form: Form, tensors: Sequence[Tensor]) -> Any:
    """Makes a call of this form with other tensors."""
    supply = iter(tensors)
    values: dict[int | str, Any] = {}
    for key, kind, constant in form[0]:
        if kind == "constant":
            values[key] = constant
        else:
            values[key] = next(supply) if kind == "tensor" else (next(supply), next(supply))
    args = [value for key, value in values.items() if isinstance(key, int)]
    return function(*args, **{key: value for key, value in values.items() if isinstance(key, str)})


def data_count(form: Form) -> int:
    """How many tensors come before the tables, which are one complex tensor or two real ones."""
    outlines = form[1]
    return len(outlines) - (1 if outlines and outlines[-1][0].is_complex else 2)
