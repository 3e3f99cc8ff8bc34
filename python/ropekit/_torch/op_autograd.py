"""The ops' autograd kernels, for reverse and for forward mode."""

# mypy: disable-error-code="no-untyped-call"

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ropekit._arrays import Array
from ropekit._call import Call, Pair, replace
from ropekit._torch import autograd, derivatives, internals, onnx, ops
from ropekit._torch.autograd import need_gradient, refuse_gradient
from ropekit._torch.internals import below_autograd
from ropekit._torch.operands import narrowed, operands_of
from ropekit._torch.projection import WRITTEN, project_op
from ropekit._torch.schemas import INPUTS, ROTATE, WRITE, rope_of

# Looking for tangents is slow, so the ops do it only inside a dual level. But a compiled graph
# enters its level unseen by Python. Its first trace is seen, and after that the ops always look.
_met_dual_tensor = False


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _unpack(value: Any) -> tuple[Any, Array]:
    return forward_ad.unpack_dual(value, level=0) if _is_real(value) else (value, None)


def _have_tangent(values: Sequence[Any]) -> bool:
    global _met_dual_tensor
    if not _met_dual_tensor and not internals.may_have_tangents():
        return False
    # Looking makes a view of each tensor. Inductor fails if those turn up in its graph.
    with internals.untraced():
        found = any(_unpack(value)[1] is not None for value in values)
    if found and not internals.transforms_active():
        _met_dual_tensor = True
    return found


def _run_below_autograd(call: Call) -> Any:
    return below_autograd(ops.rotate_op, *ROTATE.arguments_of(call))


def _record(call: Call) -> Any:
    autograd.refuse_learned_positions(call)
    inputs = autograd.differentiable_of(call)
    if not _met_dual_tensor and not internals.may_have_tangents():
        return autograd.Rotate.apply(*inputs, call, _run_below_autograd)
    with internals.single_level_function() as restored_forward_mode:
        # A function turns both modes off, but functorch's outer levels have yet to record the call.
        def run(call: Call) -> Any:
            with torch.enable_grad(), restored_forward_mode():
                return _run_below_autograd(call)

        return autograd.Rotate.apply(*inputs, call, run)


def _rotate_kernel(*values: Any) -> Any:
    if onnx.is_exporting():
        return ops.padded(*onnx.rotate(ROTATE.call_of(values), onnx.built_constant))
    # A compiled program comes here at each call, so that case builds no Call.
    if need_gradient(values):
        results = list(_record(ROTATE.call_of(values)))
    else:
        results = list(below_autograd(ops.rotate_op, *values))
    if not _have_tangent(values):
        return tuple(results)

    # Function.jvp would run with forward mode off, and so give zeros for a jvp of a jvp.
    call = ROTATE.call_of(values)
    duals = {name: _unpack(getattr(call, name)) for name in INPUTS}
    primals = replace(call, {name: dual[0] for name, dual in duals.items()})
    tangents = replace(call, {name: dual[1] for name, dual in duals.items()})
    if tangents.positions is not None:
        raise ValueError("positions must not have a tangent; detach them, or pass angles")
    moving = {name for name, dual in duals.items() if dual[1] is not None}
    for index, name in enumerate(operands_of(call)):
        if derivatives.depends(name, moving):
            tangent = derivatives.tangent(narrowed(primals, [name]), narrowed(tangents, [name]))
            results[index] = forward_ad.make_dual(results[index], tangent, level=0)
    return tuple(results)


def out_of_place(call: Call) -> Call:
    """The call with new results, on copies of q and k if its backward pass reads their values."""
    changes: dict[str, Any] = {"inplace": False, "q_out": None, "k_out": None}
    # Under functorch, requires_grad speaks only for the innermost transform.
    transformed = internals.may_have_tangents()
    needed = autograd.requiring_gradient(call)
    for name in operands_of(call):
        if transformed or derivatives.reads_input(call, name, needed):
            copy = torch.clone if transformed or _have_tangent((call.q, call.k)) else ops.snapshot
            changes[name] = copy(getattr(call, name))
    return replace(call, changes)


def write_by_copy(call: Call) -> None:
    """A write that every transform can follow."""
    targets: Pair = (call.q, call.k) if call.inplace else (call.q_out, call.k_out)
    for target, result in zip(targets, ops.rotate(out_of_place(call)), strict=True):
        if target is not None:
            target.copy_(result)


@contextlib.contextmanager
def writing(*tensors: Array) -> Iterator[None]:
    """Marks tensors as written unless the call is refused, so also after Ctrl-C.

    The extension marks the tensors that it sees, but not the subclasses that wrap them.
    """
    written = [tensor for tensor in tensors if tensor is not None]
    try:
        yield
    except (TypeError, ValueError, IndexError):
        written = []
        raise
    finally:
        internals.increment_versions(written)


def _write_below_autograd(op: Any, values: Sequence[Any], written: slice) -> Any:
    targets = values[written]
    copies = {id(x): (x, x.clone()) for x in targets if internals.would_misplace_write(x)}
    if copies:
        values = [copies[id(x)][1] if id(x) in copies else x for x in values]
    with writing(*targets):
        results = below_autograd(op, *values)
    for target, copy in copies.values():
        target.copy_(copy)
    return results


def _write_kernel(*values: Any) -> None:
    if onnx.is_exporting():
        onnx.rotate(WRITE.call_of(values), onnx.built_constant)
    elif not need_gradient(values) and not _have_tangent(values):
        _write_below_autograd(ops.write_op, values, slice(4))
    elif (call := WRITE.call_of(values)).k_cache is not None or not call.inplace:
        refuse_gradient("out" if call.k_cache is None else "store")
    else:
        write_by_copy(call)


def _without_derivative(op: Any, name: str, written: slice = slice(0)) -> Callable[..., Any]:
    def kernel(*values: Any) -> Any:
        if need_gradient(values) or _have_tangent(values):
            refuse_gradient(name)
        if op is ops.tables and onnx.is_exporting():
            positions, seq_len, spec, dtype = values
            return onnx.tables(rope_of(spec), positions, dtype, seq_len, onnx.built_constant)
        return _write_below_autograd(op, values, written)

    return kernel


def register() -> None:
    torch.library.register_autograd(ops.snapshot, lambda ctx, grad: grad, lib=ops.LIBRARY)
    for op, kernel in (
        (ops.rotate_op, _rotate_kernel),
        (ops.write_op, _write_kernel),
        (ops.norm_backward, _without_derivative(ops.norm_backward, "the norm's backward pass")),
        (ops.tables, _without_derivative(ops.tables, "tables(positions)")),
        (ops.shift_, _without_derivative(ops.shift_, "shift", slice(1))),
        (project_op, _without_derivative(project_op, "a compiled project", WRITTEN)),
    ):
        ops.LIBRARY.impl(op, kernel, "Autograd")
