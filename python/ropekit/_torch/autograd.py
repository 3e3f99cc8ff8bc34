"""Records a call for autograd, with a function whose backward pass is `derivatives.gradients`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import compress
from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch import Tensor

from ropekit import _core
from ropekit._arrays import Array, index_of
from ropekit._call import FIELDS, Call, Pair, replace
from ropekit._torch import arguments, derivatives, internals, routes
from ropekit._torch.derivatives import DIFFERENTIABLE
from ropekit._torch.operands import OWN_FIELDS, narrowed, operands_of, table_of, without_tables
from ropekit._torch.schemas import INPUTS


def _getter(names: Iterable[str], among: tuple[str, ...] = FIELDS) -> Callable[[Any], Any]:
    return itemgetter(*map(among.index, names))


# A function keeps a call in pieces, since its tensors must go through save_for_backward.
_DATA, _FLAGS = ("q", "k"), ("adjoint", "inplace")
_PARAMETERS = tuple(name + ending for ending in OWN_FIELDS[1:] for name in _DATA)
_OF_ANGLES = tuple(name for name in INPUTS if name not in _DATA + _PARAMETERS)
_OTHER_TENSORS = _OF_ANGLES + _PARAMETERS
_SETTINGS = tuple(name for name in FIELDS if name not in INPUTS + _FLAGS)
_other_tensors_of, _settings_of = _getter(_OTHER_TENSORS), _getter(_SETTINGS)
_angle_tensors_of, _rest_of = _getter(_OF_ANGLES), _getter(_PARAMETERS + _FLAGS + _SETTINGS)
_in_field_order = _getter(FIELDS, among=_DATA + _OTHER_TENSORS + _FLAGS + _SETTINGS)
differentiable_of = _getter(DIFFERENTIABLE)


def refuse_gradient(name: str) -> NoReturn:
    raise ValueError(
        f"{name} has no derivative, but an argument requires one; detach it, or call under "
        "torch.no_grad()"
    )


def need_gradient(values: Iterable[Any]) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if value is not None and isinstance(value, Tensor) and value.requires_grad:
                return True
    return False


def refuse_writes_with_gradient(call: Call) -> None:
    if need_gradient(call):
        refuse_gradient("out" if call.k_cache is None else "store")


def refuse_learned_positions(call: Call) -> None:
    if isinstance(call.positions, Tensor) and call.positions.requires_grad:
        raise ValueError("positions must not require a gradient; detach them, or learn angles")


def requiring_gradient(call: Call) -> set[str]:
    pairs = zip(DIFFERENTIABLE, differentiable_of(call), strict=True)
    return {name for name, value in pairs if isinstance(value, Tensor) and value.requires_grad}


def _with_int_length(call: Call) -> Call:
    """A seq_len in a tensor could change before the backward pass, unnoticed by autograd."""
    if isinstance(call.seq_len, int):
        return call
    return replace(call, {"seq_len": arguments.length_of(call.seq_len)})


class RotateLinear(internals.SingleLevelFunction):  # type: ignore[misc]
    """Records the usual eager call, which the extension has run: no norm, and fixed angles."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Array, adjoint: Call, results: Pair) -> Pair:
        if adjoint.seq_len is not None:
            adjoint = _with_int_length(adjoint)
        ctx.save_for_backward(*_angle_tensors_of(adjoint))
        ctx.rest = _rest_of(adjoint)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Array) -> Any:
        call = tuple.__new__(Call, _in_field_order(grads + ctx.saved_tensors + ctx.rest))
        if call.q is not None:
            return (*routes.rotate(call), None, None)
        k_grad = None if call.k is None else routes.rotate(narrowed(call, ["k"]))[0]
        return None, k_grad, None, None


record_linear = RotateLinear.apply


def _save(ctx: Any, call: Call) -> None:
    ctx.needed = needed = set(compress(DIFFERENTIABLE, ctx.needs_input_grad))
    q = call.q if derivatives.reads_input(call, "q", needed) else None
    k = call.k if derivatives.reads_input(call, "k", needed) else None
    ctx.save_for_backward(q, k, *_other_tensors_of(call))
    ctx.rest = (call.adjoint, False, *_settings_of(call))


def _gradients(ctx: Any, q_grad: Array, k_grad: Array) -> tuple[Array, ...]:
    call = tuple.__new__(Call, _in_field_order(ctx.saved_tensors + ctx.rest))
    needed = ctx.needed
    found = derivatives.gradients(call, {"q": q_grad, "k": k_grad}, needed)
    return (*[found.get(name) if name in needed else None for name in DIFFERENTIABLE], None, None)


class Rotate(internals.SingleLevelFunction):  # type: ignore[misc]
    """Takes a call's differentiable fields, the call, and the function that runs it."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        call, run = inputs[-2:]
        results = run(call)
        _save(ctx, call)
        ctx.set_materialize_grads(False)
        for operand, result in (("q", results[0]), ("k", results[1])):
            if result is not None and not derivatives.depends(operand, ctx.needed):
                ctx.mark_non_differentiable(result)
        return results

    backward = staticmethod(_gradients)


class RotateInPlace(internals.SingleLevelFunction):  # type: ignore[misc]
    """Records a finished write to q. Autograd allows only one result when it is a view."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        call, before = inputs[-2:]
        _save(ctx, replace(call, {"q": before}))
        ctx.mark_dirty(call.q)
        return call.q

    @staticmethod
    def backward(ctx: Any, grad: Array) -> Any:
        return _gradients(ctx, grad, None)


class Interrupted(internals.SingleLevelFunction):  # type: ignore[misc]
    """Marks a tensor whose history may lack a write. It takes a call's differentiable fields."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, *others: Array) -> Tensor:
        ctx.mark_dirty(q)
        return q

    @staticmethod
    def backward(ctx: Any, grad: Array) -> NoReturn:
        raise RuntimeError(
            "a tensor was modified by an inplace operation of ropekit that was interrupted, so its "
            "gradient is unknown"
        )


def rotate(call: Call) -> Pair:
    """An eager call on ordinary tensors, of which some require a gradient."""
    has_width = call.rotary_dim is not None and table_of(call) is not None
    if has_width and index_of(call.rotary_dim, "rotary_dim") == 0:
        return _core.dispatch(without_tables(call))
    if call.q_out is not None or call.k_cache is not None:
        refuse_writes_with_gradient(call)
    if call.positions is not None:
        refuse_learned_positions(call)
    if call.offsets is not None and not isinstance(call.offsets, Tensor):
        offset = arguments.tensor_or_integer(call.offsets, "offsets")[1]
        call = replace(call, {"offsets": None, "offset": call.offset + offset})
    if call.seq_len is not None:
        call = _with_int_length(call)
    if call.inplace:
        return _rotate_in_place(call)
    results: Pair = Rotate.apply(*differentiable_of(call), call, _core.rotate)
    return results


def _operands_with_history(call: Call) -> list[str]:
    needed = requiring_gradient(call)
    return [name for name in operands_of(call) if derivatives.depends(name, needed)]


def check_writable(call: Call) -> None:
    """Autograd would refuse these too, but only after a write."""
    for name in INPUTS:
        tensor = getattr(call, name)
        if isinstance(tensor, Tensor) and tensor.is_inference():
            raise ValueError(f"{name} is an inference tensor, which autograd can't use; clone it")
    for name in _operands_with_history(call):
        tensor = arguments.require_tensor(getattr(call, name), name)
        base = internals.base_of(tensor)
        if tensor.requires_grad and (base.is_leaf or tensor.is_leaf):
            raise ValueError(
                f"{name} is a leaf that requires a gradient, or a view of one, so it can't be "
                "rotated in place"
            )
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        if any(isinstance(step, int) and step == 0 and size > 1 for size, step in steps):
            raise ValueError(f"{name} is written, but is expanded, with strides {tensor.stride()}")
        if base is not tensor and not internals.is_writable_view(tensor):
            raise ValueError(
                f"{name} is a view that autograd lets nothing write in place, such as one from "
                "split, chunk or unbind; take it by slicing"
            )


def _rotate_in_place(call: Call) -> Pair:
    check_writable(call)
    parts = [narrowed(call, [name]) for name in _operands_with_history(call)]
    needed = requiring_gradient(call)
    inputs = [
        part.q.clone() if derivatives.reads_input(part, "q", needed) else part.q for part in parts
    ]
    versions = [internals.version_of(part.q) for part in parts]
    try:
        results = _core.rotate(call)
        for part, before in zip(parts, inputs, strict=True):
            RotateInPlace.apply(*differentiable_of(part), part, before)
    except BaseException:
        # A refusal writes nothing, but Ctrl-C can come between the write and its record.
        for part, version in zip(parts, versions, strict=True):
            if internals.version_of(part.q) != version:
                Interrupted.apply(*differentiable_of(part))
        raise
    return results
