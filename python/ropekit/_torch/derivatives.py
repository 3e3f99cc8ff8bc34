"""The derivatives of a rotation, given a way to run more rotations."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from ropekit._torch import composed, ops
from ropekit._torch.rotation import (
    DIFFERENTIABLE,
    TENSORS,
    MaybeTensor,
    Pair,
    Rotation,
    narrowed,
    run_norm_backward,
)
from ropekit._torch.state import OPS, may_have_tangents, need_dispatcher, route_of

_Q, _WEIGHT, _TABLES = 0, 2, 4  # where a Rotation has these; k's follow q's


def depends(side: int, fields: Sequence[bool]) -> bool:
    """Whether the result for q (0) or k (1) depends on any of the flagged fields."""
    return fields[_Q + side] or fields[_WEIGHT + side] or any(fields[_TABLES:DIFFERENTIABLE])


def reads_inputs(call: Rotation, needed: Sequence[bool]) -> bool:
    """Whether the backward pass needs q and k. A rotation alone is linear, and needs neither."""
    return call.q_weight is not None or any(needed[_TABLES:DIFFERENTIABLE])


def _bare(call: Rotation, q: Tensor, k: MaybeTensor = None, *, adjoint: bool) -> Rotation:
    """The call's rotation of other data, without its norm."""
    return call._replace(q=q, k=k, q_weight=None, k_weight=None, adjoint=adjoint)


def gradients(
    call: Rotation,
    grads: Sequence[MaybeTensor],
    needed: Sequence[bool],
    rotate: Callable[[Rotation], Pair],
) -> list[MaybeTensor]:
    """Those of the call's differentiable fields. ``grads`` is None for a result that was unused."""
    result: list[MaybeTensor] = [None] * DIFFERENTIABLE
    used = [side for side in (0, 1) if grads[side] is not None]

    sides = [side for side in used if needed[_Q + side] or needed[_WEIGHT + side]]
    incoming = [grads[side] for side in sides]
    if sides and call.q_weight is None:
        outgoing = rotate(_bare(call, *incoming, adjoint=not call.adjoint))
        for index, side in enumerate(sides):
            result[_Q + side] = outgoing[index]
    elif sides:
        flat = _through_norm(narrowed(call, sides), incoming, rotate)
        for index, side in enumerate(sides):
            result[_Q + side], result[_WEIGHT + side] = flat[2 * index : 2 * index + 2]

    if any(needed[_TABLES:]):
        parts = [composed.table_gradients(narrowed(call, [side]), grads[side]) for side in used]
        for field, terms in enumerate(zip(*parts, strict=True), start=_TABLES):
            if needed[field]:
                table: MaybeTensor = call[field]
                result[field] = sum(terms[1:], terms[0]).to(table.dtype)
    return [grad if wanted else None for grad, wanted in zip(result, needed, strict=True)]


def _through_norm(
    call: Rotation, grads: list[Tensor], rotate: Callable[[Rotation], Pair]
) -> list[Tensor]:
    if torch.is_grad_enabled() or may_have_tangents() or is_legacy_batchedtensor(grads[0]):
        flat = []
        for side, grad in enumerate(grads):
            norm = composed.RmsNorm(narrowed(call, [side]))
            turned, _ = rotate(_bare(call, grad.to(norm.input.dtype), adjoint=True))
            flat += norm.gradients(turned)
        return flat
    q_grad, k_grad = grads[0], None if call.k is None else grads[1]
    tensors = (*grads, *call[:TENSORS])
    if route_of(tensors) == OPS or need_dispatcher(tensors):
        return list(ops.norm_backward(q_grad, k_grad, *call))
    return run_norm_backward(call, q_grad, k_grad)


def tangent(call: Rotation, tangents: Rotation) -> Tensor:
    """That of q's result. ``tangents`` holds each field's tangent, or None, in its place."""
    x, x_tangent = call.q, tangents.q
    if call.q_weight is not None:
        norm = composed.RmsNorm(call)
        x, x_tangent = norm.result(), norm.tangent(tangents.q, tangents.q_weight)

    terms = []
    if x_tangent is not None:
        terms.append(ops.rotate(_bare(call, x_tangent.to(x.dtype), adjoint=call.adjoint))[0])
    if any(table is not None for table in tangents[_TABLES:DIFFERENTIABLE]):
        linear = _bare(call, x, adjoint=call.adjoint)._replace(angles=None, rounding="once")
        cos, sin = composed.table_tangents(call, tangents)
        zeros = torch.zeros_like(cos)
        # Tables of zeros leave just what passes through, which doesn't depend on the tables.
        passed, _ = ops.rotate(linear._replace(cos=zeros, sin=zeros))
        terms.append(ops.rotate(linear._replace(cos=cos, sin=sin))[0] - passed)
    return sum(terms[1:], terms[0]).to(call.q.dtype)
