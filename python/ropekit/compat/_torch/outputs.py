"""Writes results to given tensors so that autograd follows the write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ropekit._apply import apply
from ropekit._torch.internals import base_of, is_writable_view

Outputs: TypeAlias = Sequence[Tensor] | None


def need_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in values
    )


def require_writable(tensor: Any, name: str, remedy: str, *sources: Any) -> None:
    """Applies autograd's rules for writing what ``sources`` give. A compiler applies its own."""
    if torch.compiler.is_dynamo_compiling() or not need_gradient(tensor, *sources):
        return
    base = base_of(tensor)
    if tensor.requires_grad and (tensor.is_leaf or base.is_leaf):
        raise ValueError(
            f"{name} is a leaf that requires a gradient, or a view of one, so autograd can't "
            f"follow a write to it; {remedy}"
        )
    if base is not tensor and not is_writable_view(tensor):
        raise ValueError(
            f"{name} is a view that autograd lets nothing write to, such as one from split, chunk "
            f"or unbind; take it by indexing or slicing, or {remedy}"
        )


def write(outputs: Outputs, results: Sequence[Tensor]) -> Sequence[Tensor]:
    if outputs is None:
        return results
    for out, result in zip(outputs, results, strict=True):
        out.copy_(result)
    return outputs


def _apply(inputs: Sequence[Tensor], inplace: bool, options: dict[str, Any]) -> Sequence[Tensor]:
    results = apply(*inputs, inplace=inplace, **options)
    return [results] if len(inputs) == 1 else results


def rotate_before_write(
    inputs: Sequence[Tensor], overwritten: bool, **options: Any
) -> Sequence[Tensor]:
    """New results, whose backward pass survives a later write to the inputs' memory.

    A table's gradient reads the inputs, and `apply` keeps those of an in-place call. An output that
    is not an input may still be a view of one.
    """
    if overwritten or need_gradient(*options.values()):
        return _apply([x.clone() for x in inputs], True, options)
    return _apply(inputs, False, options)


def rotate(outputs: Outputs, inputs: Sequence[Tensor], **options: Any) -> Sequence[Tensor]:
    """`apply` with these options, into new tensors, in place, or into the outputs."""
    if outputs is None:
        return _apply(inputs, False, options)
    if all(out is x for out, x in zip(outputs, inputs, strict=True)):
        return _apply(inputs, True, options)
    return write(outputs, rotate_before_write(inputs, False, **options))
