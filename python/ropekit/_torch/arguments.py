"""Converts values for the ops, and refuses bad ones in the extension's words.

An op's schema would take True for an int, and would answer other mistakes with a RuntimeError.
torch.compile traces this file.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ropekit._arrays import Array, has_attribute, index_of, namespace


def refuse_nested(tensor: Tensor, name: str) -> None:
    if tensor.is_nested:
        raise TypeError(
            f"{name} is a jagged or nested tensor; pass its values(), with its offsets() as "
            "cu_seqlens"
        )


def tensor_of(array: Any, name: str) -> Array:
    """An argument that is only read. Other kinds are copied: autograd cannot see them change."""
    if isinstance(array, Tensor):
        refuse_nested(array, name)
        return array
    if is_dynamo_compiling():
        return torch.as_tensor(array.copy())
    namespace(array, name)
    if array.dtype.name == "bfloat16":  # PyTorch can't import it
        return torch.as_tensor(array.copy().view("int16")).view(torch.bfloat16)
    return torch.as_tensor(array.copy())


def require_tensor(array: Any, name: str) -> Tensor:
    if not isinstance(array, Tensor):
        raise TypeError(
            f"{name} must be a PyTorch tensor in a call that PyTorch differentiates or traces, "
            f"but got {type(array).__name__}"
        )
    refuse_nested(array, name)
    return array


def integer_of(value: Any, name: str) -> Any:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        value = index_of(value, name)
    # Comparing a symbolic size would add a guard, and torch.compile passes one off as an int.
    if isinstance(value, int) and not is_dynamo_compiling() and not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, but got {value}")
    return value


def real_of(value: Any, name: str) -> float:
    if isinstance(value, float):
        return value
    if isinstance(value, (bool, Tensor)) or not has_attribute(value, "__float__"):
        raise TypeError(f"{name} must be a number on the host, but got {type(value).__name__}")
    return float(value)


def scale_of(value: Any, name: str) -> Any:
    is_array = isinstance(value, Tensor) or has_attribute(value, "__len__")
    return tensor_of(value, name) if is_array else real_of(value, name)


def text_of(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, but got {type(value).__name__}")
    return value


def flag_of(value: Any, name: str) -> bool:
    # PyTorch 2.5 can't trace bool() of a symbolic int.
    return True if value else False  # noqa: SIM210


def length_of(seq_len: Any) -> Any:
    return None if seq_len is None else integer_of(seq_len, "seq_len")


def tensor_or_integer(value: Any, name: str) -> tuple[Array, int]:
    if isinstance(value, (int, torch.SymInt)):
        return None, integer_of(value, name)
    if isinstance(value, Tensor) or has_attribute(value, "__len__"):
        return tensor_of(value, name), 0
    return None, integer_of(value, name)
