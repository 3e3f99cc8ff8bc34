"""Records rotations for autograd: in eager calls, and as the ops' autograd kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from ropekit._arrays import mark_written
from ropekit._torch import derivatives, ops
from ropekit._torch.rotation import (
    DIFFERENTIABLE,
    TENSORS,
    MaybeTensor,
    Pair,
    Rotation,
    narrowed,
    run,
)
from ropekit._torch.state import (
    AUTOGRAD,
    OPS,
    may_have_tangents,
    need_dispatcher,
    need_gradient,
    route_of,
)

# Looking for tangents is slow, so the ops do it only inside a dual level. But a compiled graph
# enters its level unseen by Python. Its first trace is seen, and after that the ops always look.
_met_dual_tensor = False


def refuse_gradient(name: str) -> NoReturn:
    raise ValueError(
        f"{name} has no derivative, but an argument requires one; detach it, or call under "
        "torch.no_grad()"
    )


def _refuse_learned_positions(call: Rotation) -> None:
    if call.positions is not None and call.positions.requires_grad:
        raise ValueError("positions must not require a gradient; detach them, or learn angles")


def _save(ctx: Any, call: Rotation, needed: Sequence[bool]) -> None:
    inputs = call[:2] if derivatives.reads_inputs(call, needed) else (None, None)
    ctx.save_for_backward(*inputs, *call[2:TENSORS])
    if call.rope is None and call.rotary_dim is None:
        call = call._replace(rotary_dim=call.q.shape[-1])  # for a backward pass of k alone
    ctx.settings = call[TENSORS:]


def _gradients(ctx: Any, grads: Sequence[MaybeTensor]) -> tuple[MaybeTensor, ...]:
    call = Rotation(*ctx.saved_tensors, *ctx.settings)
    # Some derivatives are zeros without memory, and a slice of those has a wild address.
    grads = [None if grad is None or grad._is_zerotensor() else grad for grad in grads]
    result = derivatives.gradients(
        call, grads, ctx.needs_input_grad[:DIFFERENTIABLE], rotate_by_any_route
    )
    return (*result, None, None)


class Rotate(torch.autograd.Function):
    """Takes a call's differentiable fields, the call, and what runs it."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        call, runner = arguments[DIFFERENTIABLE:]
        results = runner(call)
        needed = ctx.needs_input_grad
        _save(ctx, call, needed)
        ctx.set_materialize_grads(False)
        for side, result in enumerate(results):
            if result is not None and not derivatives.depends(side, needed):
                ctx.mark_non_differentiable(result)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: MaybeTensor) -> Any:
        return _gradients(ctx, grads)


class RotateInPlace(torch.autograd.Function):
    """Records a write that has been made. Autograd allows only one result when it is a view."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        call, before = arguments[DIFFERENTIABLE:]
        _save(ctx, call._replace(q=before), ctx.needs_input_grad)
        ctx.mark_dirty(call.q)
        return call.q

    @staticmethod
    def backward(ctx: Any, *grads: MaybeTensor) -> Any:
        return _gradients(ctx, (*grads, None))


def _record(call: Rotation, runner: Callable[[Rotation], Any]) -> Any:
    _refuse_learned_positions(call)
    # Function.apply only adds rules for functorch, whose levels reach the ops one at a time.
    single_level: Any = super(torch.autograd.Function, Rotate)
    return single_level.apply(*call[:DIFFERENTIABLE], call, runner)


def _run_eagerly(call: Rotation) -> Pair:
    try:
        return run(call)
    except (TypeError, ValueError, RuntimeError):
        if not need_dispatcher(call[:TENSORS]):
            raise
    return ops.rotate(call)


def rotate(call: Rotation) -> Pair:
    results: Pair = _record(call, _run_eagerly)
    return results


def rotate_by_any_route(call: Rotation) -> Pair:
    """The three routes again, for rotations that are part of another call."""
    route = route_of(call[:TENSORS])
    if route == OPS:
        return ops.rotate(call)
    return rotate(call) if route == AUTOGRAD else _run_eagerly(call)


def _requiring_gradient(call: Rotation) -> list[bool]:
    return [isinstance(field, Tensor) and field.requires_grad for field in call[:DIFFERENTIABLE]]


def _check_writable(call: Rotation) -> None:
    """Autograd would refuse these too, but only after the kernel has written."""
    _refuse_learned_positions(call)
    needed = _requiring_gradient(call)
    for name, tensor in zip(call._fields, call[:TENSORS], strict=False):
        if isinstance(tensor, Tensor) and tensor.is_inference():
            raise ValueError(f"{name} is an inference tensor, which autograd can't use; clone it")
    for side, (name, tensor) in enumerate((("q", call.q), ("k", call.k))):
        if tensor is None or not derivatives.depends(side, needed):
            continue
        base = tensor if tensor._base is None else tensor._base
        if tensor.requires_grad and (base.is_leaf or tensor.is_leaf):
            raise ValueError(
                f"{name} is a leaf that requires a gradient, or a view of one, so it can't be "
                "rotated in place"
            )
        creation = torch._C._autograd
        if base is not tensor and creation._get_creation_meta(tensor).name != "DEFAULT":
            raise ValueError(
                f"{name} is a view that autograd lets nothing write in place, such as one from "
                "split, chunk or unbind; take it by slicing"
            )


def rotate_in_place(call: Rotation) -> Pair:
    _check_writable(call)
    needed = _requiring_gradient(call)
    calls = [
        narrowed(call, [side])
        for side in (0, 1)
        if call[side] is not None and derivatives.depends(side, needed)
    ]
    keeps_inputs = derivatives.reads_inputs(call, needed)
    inputs = [part.q.clone() if keeps_inputs else part.q for part in calls]
    run(call, (call.q, call.k))
    for part, before in zip(calls, inputs, strict=True):
        RotateInPlace.apply(*part[:DIFFERENTIABLE], part, before)  # type: ignore[no-untyped-call]
    return call.q, call.k


def _below_autograd(op: Any, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


def _tangents(arguments: Sequence[Any]) -> list[MaybeTensor]:
    return [torch._unpack_dual(value, 0)[1] if _is_real(value) else None for value in arguments]


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _have_tangent(arguments: Sequence[Any]) -> bool:
    global _met_dual_tensor
    if not _met_dual_tensor and not may_have_tangents():
        return False
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    # Looking makes a view of each tensor. Inductor fails if those turn up in its graph.
    with disable_proxy_modes_tracing():
        found = any(tangent is not None for tangent in _tangents(arguments))
    if found and not torch._C._are_functorch_transforms_active():
        _met_dual_tensor = True
    return found


def _record_op(call: Rotation) -> Any:
    if not need_gradient(call[:TENSORS]):
        return _below_autograd(ops.rotate_op, *call)
    forward_mode = torch._C._is_fwd_grad_enabled()

    # A Function turns both modes off, but functorch's outer levels have yet to record this call.
    def runner(call: Rotation) -> Any:
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(forward_mode):
            return _below_autograd(ops.rotate_op, *call)

    with enable_single_level_autograd_function(), forward_ad._set_fwd_grad_enabled(False):
        return _record(call, runner)


def _rotate_kernel(*arguments: Any) -> Any:
    call = Rotation(*arguments)
    results = list(_record_op(call))
    if not _have_tangent(call[:TENSORS]):
        return tuple(results)

    # Function.jvp would run with forward mode off, and so give zeros for a jvp of a jvp.
    found = _tangents(call[:TENSORS])
    tangents = Rotation(*found, *call[TENSORS:])
    if tangents.positions is not None:
        raise ValueError("positions must not have a tangent; detach them, or pass angles")
    primals = Rotation._make(
        torch._unpack_dual(field, 0)[0] if _is_real(field) else field for field in arguments
    )
    moving = [tangent is not None for tangent in found]
    for side in (0, 1):
        if call[side] is not None and derivatives.depends(side, moving):
            part = narrowed(primals, [side])
            tangent = derivatives.tangent(part, narrowed(tangents._replace(rotary_dim=0), [side]))
            results[side] = torch._make_dual(results[side], tangent, 0)
    return tuple(results)


def with_own_inputs(call: Rotation) -> Rotation:
    """The call on copies of q and k, if its backward pass may read them after they are gone."""
    # Under functorch, requires_grad speaks only for the innermost transform.
    transformed = may_have_tangents()
    if not transformed and not derivatives.reads_inputs(call, _requiring_gradient(call)):
        return call
    copy = torch.clone if transformed or _have_tangent(call[:2]) else ops.snapshot
    return call._replace(q=copy(call.q), k=None if call.k is None else copy(call.k))


def write_by_copy(call: Rotation, out: Pair) -> None:
    """A write that every transform can follow."""
    for target, result in zip(out, ops.rotate(with_own_inputs(call)), strict=True):
        if target is not None:
            target.copy_(result)


def _write_kernel(*arguments: Any) -> None:
    if not need_gradient(arguments) and not _have_tangent(arguments):
        _below_autograd(ops.rotate_, *arguments)
        mark_written(*arguments[:4])
        return
    call, out, store = ops.unpack_write(*arguments)
    if store is not None:
        refuse_gradient("store")
    if call.q is not out[0]:
        refuse_gradient("out")
    write_by_copy(call, out)


def _without_derivative(op: Any, name: str, written: int = 0) -> Callable[..., Any]:
    def kernel(*arguments: Any) -> Any:
        if need_gradient(arguments) or _have_tangent(arguments):
            refuse_gradient(name)
        results = _below_autograd(op, *arguments)
        mark_written(*arguments[:written])
        return results

    return kernel


def register() -> None:
    torch.library.register_autograd(ops.snapshot, lambda ctx, grad: grad, lib=ops.LIBRARY)
    for op, kernel in (
        (ops.rotate_op, _rotate_kernel),
        (ops.rotate_, _write_kernel),
        (ops.norm_backward, _without_derivative(ops.norm_backward, "the norm's backward pass")),
        (ops.tables, _without_derivative(ops.tables, "tables(positions)")),
        (ops.shift_, _without_derivative(ops.shift_, "shift", written=1)),
    ):
        ops.LIBRARY.impl(op, kernel, "Autograd")
