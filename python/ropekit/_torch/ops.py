"""The registered ops, and their real and fake kernels.

Exported programs hold these names and schemas. So they never change, except that an argument with
a default may be added at the end.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ropekit import _direct
from ropekit._stages import Store
from ropekit._torch.rotation import (
    TENSORS,
    MaybeTensor,
    Pair,
    Rotation,
    rope_of,
    run,
    run_norm_backward,
)

LIBRARY: Any = torch.library.Library("ropekit", "DEF")  # type: ignore[no-untyped-call]

# The fields of a Rotation that follow q.
_REST = (
    "Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor? cos, Tensor? sin, Tensor? angles, "
    "Tensor? positions, Tensor? offsets, Tensor? cu_seqlens, SymInt offset, SymInt? seq_len, "
    "str? layout, bool adjoint, float eps, float weight_offset, str? rope, str pairing, "
    "SymInt? rotary_dim, SymInt rotary_offset, int blocks, str rounding"
)


def _define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    op = getattr(torch.ops.ropekit, name).default
    names = [argument.name for argument in op._schema.arguments]

    # One meta tensor brings a whole eager call here. The extension checks all else when it runs.
    def checked_fake(*arguments: Any) -> Any:
        device = arguments[0].device
        for argument_name, argument in zip(names, arguments, strict=True):
            if isinstance(argument, Tensor) and argument.device != device:
                raise ValueError(
                    f"{argument_name} must be on the device of {names[0]}, {device}, "
                    f"but is on {argument.device}"
                )
        return fake(*arguments)

    torch.library.register_fake(op, checked_fake, lib=LIBRARY)
    return op


def empty_results(call: Rotation) -> Pair:
    return torch.empty_like(call.q), None if call.k is None else torch.empty_like(call.k)


def padded(results: Pair) -> tuple[Tensor, Tensor]:
    """An op always returns the same count of tensors, so an empty one stands for a missing k."""
    q, k = results
    return q, torch.empty(0, dtype=q.dtype, device=q.device) if k is None else k


rotate_op = _define(
    f"rotate(Tensor q, {_REST}) -> (Tensor, Tensor)",
    lambda *call: padded(run(Rotation(*call))),
    lambda *call: padded(empty_results(Rotation(*call))),
)


def rotate(call: Rotation) -> Pair:
    q, k = rotate_op(*call)
    return q, None if call.k is None else k


def unpack_write(
    q_out: Tensor,
    k_out: MaybeTensor,
    k_cache: MaybeTensor,
    v_cache: MaybeTensor,
    slots: MaybeTensor,
    v: MaybeTensor,
    k_scale: float | None,
    v_scale: float | None,
    q: MaybeTensor,
    k: MaybeTensor,
    *rest: Any,
) -> tuple[Rotation, Pair, Store | None]:
    """The arguments of ``rotate_``, as those of `run`. Without q, the call is in place."""
    call = Rotation(q_out, k_out, *rest) if q is None else Rotation(q, k, *rest)
    store = None
    if k_cache is not None:
        store = Store(k_cache, slots, v=v, v_cache=v_cache, k_scale=k_scale, v_scale=v_scale)
    return call, (q_out, k_out), store


def _write(*arguments: Any) -> None:
    run(*unpack_write(*arguments))


rotate_ = _define(
    "rotate_(Tensor(a!) q_out, Tensor(b!)? k_out, Tensor(c!)? k_cache, Tensor(d!)? v_cache, "
    f"Tensor? slots, Tensor? v, float? k_scale, float? v_scale, Tensor? q, {_REST}) -> ()",
    _write,
    lambda *arguments: None,
)


# PyTorch's own rule for these fails on optional outputs. The extension refuses them by name.
LIBRARY.impl(rotate_, torch.library.fallthrough_kernel, "Negative")


# Inductor drops a clone and saves the original, even if that is a graph input and is overwritten.
snapshot = _define("snapshot(Tensor x) -> Tensor", torch.clone, torch.empty_like)


def _norm_backward(q_grad: Tensor, k_grad: MaybeTensor, *call: Any) -> list[Tensor]:
    return run_norm_backward(Rotation(*call), q_grad, k_grad)


def _fake_norm_backward(q_grad: Tensor, k_grad: MaybeTensor, *call: Any) -> list[Tensor]:
    q, k, q_weight, k_weight, *_ = call[:TENSORS]
    return [torch.empty_like(tensor) for tensor in (q, q_weight, k, k_weight) if tensor is not None]


norm_backward = _define(
    f"norm_backward(Tensor q_out_grad, Tensor? k_out_grad, Tensor q, {_REST}) -> Tensor[]",
    _norm_backward,
    _fake_norm_backward,
)

tables = _define(
    "tables(Tensor positions, SymInt? seq_len, str rope, ScalarType dtype) -> (Tensor, Tensor)",
    lambda at, seq_len, rope, dtype: _direct.tables(rope_of(rope), at, dtype, seq_len),
    lambda at, seq_len, rope, dtype: _direct.empty_tables(rope_of(rope), at, dtype),
)


def _shift(
    k_cache: Tensor, slots: Tensor, deltas: MaybeTensor, delta: int, seq_len: int | None, rope: str
) -> None:
    _direct.shift(rope_of(rope), k_cache, slots, delta if deltas is None else deltas, seq_len)


shift_ = _define(
    "shift_(Tensor(a!) k_cache, Tensor slots, Tensor? deltas, SymInt delta, SymInt? seq_len, "
    "str rope) -> ()",
    _shift,
    lambda *arguments: None,
)
