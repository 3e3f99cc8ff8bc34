"""A call of `apply` or of a `Rope` as one flat record, in the order of the ops' arguments."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ropekit import _direct
from ropekit._arrays import index_of, namespace
from ropekit._direct import Placement, Source
from ropekit._rope_settings import RopeSettings
from ropekit._stages import Norm, Store

# Which of these are None follows from rules that the extension checks, and no type can state.
MaybeTensor: TypeAlias = Any
Pair: TypeAlias = tuple[Tensor, MaybeTensor]

DIFFERENTIABLE = 7  # the leading fields that can have a gradient
TENSORS = 10  # the leading fields that are tensors


class Rotation(NamedTuple):
    q: Tensor
    k: MaybeTensor
    q_weight: MaybeTensor
    k_weight: MaybeTensor
    cos: MaybeTensor
    sin: MaybeTensor
    angles: MaybeTensor
    positions: MaybeTensor
    offsets: MaybeTensor
    cu_seqlens: MaybeTensor
    offset: int
    seq_len: int | None
    layout: str | None
    adjoint: bool
    eps: float
    weight_offset: float
    rope: str | None  # a Rope's stored form, in place of the tables and of the fields below
    pairing: str
    rotary_dim: int | None
    rotary_offset: int
    blocks: int
    rounding: str


@functools.lru_cache(maxsize=256)
def rope_of(spec: str) -> RopeSettings:
    return RopeSettings._from_spec(spec)


def tensor_of(array: Any, name: str) -> MaybeTensor:
    """An argument that is only read. Other kinds are copied: autograd cannot see them change."""
    if array is None or isinstance(array, Tensor):
        return array
    namespace(array, name)
    if not is_dynamo_compiling() and array.dtype.name == "bfloat16":  # PyTorch can't import it
        return torch.as_tensor(array.copy().view("int16")).view(torch.bfloat16)
    return torch.as_tensor(array.copy())


def require_tensor(array: Any, name: str) -> None:
    if not isinstance(array, Tensor):
        raise TypeError(
            f"{name} must be a PyTorch tensor in a call that PyTorch differentiates or traces, "
            f"but got {type(array).__name__}"
        )


# An op's schema would take True for an int, and would answer other mistakes with a RuntimeError.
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
    if isinstance(value, (bool, Tensor)) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number on the host, but got {type(value).__name__}")
    return float(value)


def text_of(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, but got {type(value).__name__}")
    return value


def length_of(seq_len: Any) -> Any:
    return None if seq_len is None else integer_of(seq_len, "seq_len")


def tensor_or_integer(value: Any, name: str) -> tuple[MaybeTensor, int]:
    if isinstance(value, (int, torch.SymInt)):
        return None, integer_of(value, name)
    if isinstance(value, Tensor) or hasattr(value, "__len__"):
        return tensor_of(value, name), 0
    return None, integer_of(value, name)


def describe(
    source: Source, q: Any, k: Any, placement: Placement, adjoint: bool, norm: Norm | None
) -> Rotation:
    require_tensor(q, "q")
    if k is not None:
        require_tensor(k, "k")
    spec = None
    if not isinstance(source, tuple):
        spec, source = source._spec, (None, None, None, "half", None, 0, 1, "once")
    cos, sin, angles, pairing, rotary_dim, rotary_offset, blocks, rounding = source
    layout, positions, offsets, cu_seqlens, seq_len = placement
    offsets, offset = (None, 0) if offsets is None else tensor_or_integer(offsets, "offsets")
    if norm is not None and norm.q_weight is None:
        raise TypeError("q_weight must be an array, but got None")
    return Rotation(
        q,
        k,
        None if norm is None else tensor_of(norm.q_weight, "q_weight"),
        None if norm is None else tensor_of(norm.k_weight, "k_weight"),
        tensor_of(cos, "cos"),
        tensor_of(sin, "sin"),
        tensor_of(angles, "angles"),
        tensor_of(positions, "positions"),
        offsets,
        tensor_of(cu_seqlens, "cu_seqlens"),
        offset,
        length_of(seq_len),
        None if layout is None else text_of(layout, "layout"),
        bool(adjoint),
        0.0 if norm is None else real_of(norm.eps, "eps"),
        0.0 if norm is None else real_of(norm.weight_offset, "weight_offset"),
        spec,
        text_of(pairing, "pairing"),
        None if rotary_dim is None else integer_of(rotary_dim, "rotary_dim"),
        integer_of(rotary_offset, "rotary_offset"),
        integer_of(blocks, "blocks"),
        text_of(rounding, "rounding"),
    )


def engine_arguments(call: Rotation) -> tuple[Source, Placement, Norm | None]:
    """The inverse of `describe`."""
    window = (call.pairing, call.rotary_dim, call.rotary_offset, call.blocks, call.rounding)
    source = (call.cos, call.sin, call.angles, *window) if call.rope is None else rope_of(call.rope)
    offsets: Any = call.offset
    if call.offsets is not None:
        offsets = call.offsets.long() + call.offset if call.offset else call.offsets
    norm = None
    if call.q_weight is not None:
        norm = Norm(call.q_weight, call.k_weight, eps=call.eps, weight_offset=call.weight_offset)
    return source, (call.layout, call.positions, offsets, call.cu_seqlens, call.seq_len), norm


def run(call: Rotation, out: Pair | None = None, store: Store | None = None) -> Pair:
    """Runs the kernel on the tensors' memory."""
    source, placement, norm = engine_arguments(call)
    given = out if out is None or call.k is not None else out[0]
    result = _direct.rotate(
        source, call.q, call.k, placement, call.adjoint, False, given, norm, store
    )
    return (result, None) if call.k is None else result


def run_norm_backward(call: Rotation, q_grad: Tensor, k_grad: MaybeTensor) -> list[Tensor]:
    """The gradients of q and its weight, and then those of k and its weight if k is given."""
    source, placement, norm = engine_arguments(call)
    assert norm is not None
    grads = _direct.norm_backward(source, call.q, call.k, placement, norm, q_grad, k_grad)
    return [grad for grad in (*grads[::2], *grads[1::2]) if grad is not None]


def heads_dim(call: Rotation) -> int:
    return -3 if call.layout == "bhsd" else -2


def narrowed(call: Rotation, sides: list[int]) -> Rotation:
    """The same call on only these of q (0) and k (1)."""
    if sides == [0]:
        return call if call.k is None else call._replace(k=None, k_weight=None)
    if sides == [1]:
        # Under a negative rotary_offset, k's head size is not the default for rotary_dim.
        width = call.q.shape[-1] if call.rotary_dim is None else call.rotary_dim
        return call._replace(
            q=call.k, k=None, q_weight=call.k_weight, k_weight=None, rotary_dim=width
        )
    return call
