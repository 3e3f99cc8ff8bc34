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
# A tensor's type, which of its leading dimensions have size 1, and the shape of one row: its last
# dimension, or its last three in a table of 2 x 2 matrices.
Outline: TypeAlias = tuple[torch.dtype, tuple[bool, ...], tuple[int, ...]]
Form: TypeAlias = tuple[tuple[Argument, ...], tuple[Outline, ...]]


def split(
    args: Sequence[Any], kwargs: dict[str, Any], kinds: tuple[type, ...]
) -> tuple[tuple[Argument, ...] | None, list[Any]]:
    """A call's arguments, or None if no probe can reproduce them, and its tensors in order."""
    arguments: list[Argument] = []
    tensors: list[Any] = []
    given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    for key, value in given:
        if isinstance(value, Tensor) and value.layout != torch.strided:
            return None, tensors
        if isinstance(value, kinds):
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
    return tuple(arguments), tensors


def _is_pair_of_tensors(value: Any) -> bool:
    is_pair = isinstance(value, (tuple, list)) and len(value) == 2
    return is_pair and isinstance(value[0], Tensor) and isinstance(value[1], Tensor)


def outline_of(tensor: Any) -> Outline:
    shape = tuple(tensor.shape)
    rank = 3 if len(shape) > 4 and shape[-1] == 2 and shape[-2] == 2 else 1
    # `bool(size == 1)` would stay symbolic under torch.compile; a branch does not.
    ones = tuple([True if size == 1 else False for size in shape[:-rank]])  # noqa: SIM210
    return tensor.dtype, ones, tuple([operator.index(size) for size in shape[-rank:]])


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
    """How many tensors come before the tables, which are two that look alike, or else one."""
    outlines = form[1]
    return len(outlines) - (2 if len(outlines) > 2 and outlines[-1] == outlines[-2] else 1)
