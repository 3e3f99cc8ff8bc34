"""The registered ops, and their real and fake kernels.

Exported programs hold these names and schemas. So they never change, except that an argument with
a default may be added at the end.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ropekit import _core, _direct
from ropekit._arrays import Array
from ropekit._call import Call, Pair, replace
from ropekit._torch import internals
from ropekit._torch.operands import OWN_FIELDS
from ropekit._torch.schemas import ROTATE, WRITE, Signature, rope_of

LIBRARY: Any = torch.library.Library("ropekit", "DEF")  # type: ignore[no-untyped-call]


def define(
    name: str, parameters: str, results: str, kernel: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    LIBRARY.define(f"{name}({parameters}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    op = getattr(torch.ops.ropekit, name).default
    names = Signature(parameters).names

    # One meta tensor brings a whole eager call here. The extension checks all else when it runs.
    def checked_fake(*values: Any) -> Any:
        device = values[0].device
        for argument, value in zip(names, values, strict=False):
            if not isinstance(value, Tensor) or value.device == device:
                continue
            if value.dim() > 0 or value.device.type != "cpu":  # which counts as a number
                raise ValueError(
                    f"{argument} must be on the device of {names[0]}, {device}, "
                    f"but is on {value.device}"
                )
        if results == "()" and any(map(_has_symbolic_offset, values)):  # an op that writes
            internals.teach_inductor_storage_offsets()
        return fake(*values)

    torch.library.register_fake(op, checked_fake, lib=LIBRARY)
    return op


def _has_symbolic_offset(value: Any) -> bool:
    return isinstance(value, Tensor) and isinstance(value.storage_offset(), torch.SymInt)


def has_dtensor(arguments: tuple[Any, ...]) -> bool:
    # Importing the class would cost programs that never use it most of a second.
    return "DTensor" in [type(value).__name__ for value in arguments if isinstance(value, Tensor)]


def _empty_like(tensor: Array) -> Array:
    return None if tensor is None else torch.empty_like(tensor)


def padded(q: Tensor, k: Array) -> tuple[Tensor, Tensor]:
    """An op always returns the same count of tensors, so an empty one stands for a missing k."""
    return q, torch.empty(0, dtype=q.dtype, device=q.device) if k is None else k


rotate_op = define(
    "rotate",
    ROTATE.text,
    "(Tensor, Tensor)",
    lambda *values: padded(*_core.rotate(ROTATE.call_of(values))),
    lambda q, k, *rest: padded(_empty_like(q), _empty_like(k)),
)


def _write(*values: Any) -> None:
    _core.rotate(WRITE.call_of(values))


write_op = define("rotate_", WRITE.text, "()", _write, lambda *values: None)
# PyTorch's own rule for these fails on optional outputs. The extension refuses them by name.
LIBRARY.impl(write_op, torch.library.fallthrough_kernel, "Negative")


def rotate(call: Call) -> Pair:
    """Runs a call that `schemas.checked` returned."""
    if not call.inplace and call.q_out is None:
        if call.k_cache is None:
            q, k = rotate_op(*ROTATE.arguments_of(call))
            return q, None if call.k is None else k
        call = replace(call, {"q_out": _empty_like(call.q), "k_out": _empty_like(call.k)})
    write_op(*WRITE.arguments_of(call))
    return (call.q, call.k) if call.inplace else (call.q_out, call.k_out)


# Inductor drops a clone and saves the original, even if that is a graph input and is overwritten.
snapshot = define("snapshot", "Tensor x", "Tensor", torch.clone, torch.empty_like)


def _with_gradients(values: Sequence[Any]) -> list[Tensor]:
    """The arguments whose gradients norm_backward returns, in their order."""
    given = ROTATE.by_name(values)
    tensors = [given[operand + ending] for operand in "qk" for ending in OWN_FIELDS]
    return [tensor for tensor in tensors if tensor is not None]


def _norm_backward(q_grad: Tensor, k_grad: Array, *values: Any) -> list[Tensor]:
    grads = _core.norm_backward(ROTATE.call_of(values), q_grad, k_grad)
    pairs = zip([grad for grad in grads if grad is not None], _with_gradients(values), strict=True)
    # A stored call's weights may have been flattened.
    return [grad if grad.dim() == x.dim() else grad.reshape(x.shape) for grad, x in pairs]


norm_backward = define(
    "norm_backward",
    f"Tensor q_out_grad, Tensor? k_out_grad, {ROTATE.text}",
    "Tensor[]",
    _norm_backward,
    lambda q_grad, k_grad, *values: [torch.empty_like(x) for x in _with_gradients(values)],
)

tables = define(
    "tables",
    "Tensor positions, SymInt? seq_len, str rope, ScalarType dtype",
    "(Tensor, Tensor)",
    lambda at, seq_len, rope, dtype: _direct.tables(rope_of(rope), at, dtype, seq_len),
    lambda at, seq_len, rope, dtype: _direct.empty_tables(rope_of(rope), at, dtype),
)


def _shift(
    k_cache: Tensor, slots: Tensor, deltas: Array, delta: int, seq_len: int | None, rope: str
) -> None:
    _direct.shift(rope_of(rope), k_cache, slots, delta if deltas is None else deltas, seq_len)


shift_ = define(
    "shift_",
    "Tensor(a!) k_cache, Tensor slots, Tensor? deltas, SymInt delta, SymInt? seq_len, str rope",
    "()",
    _shift,
    lambda *values: None,
)
