"""The derivatives of a call. They are mostly more calls, which take whatever route suits them."""

from __future__ import annotations

from collections.abc import Set

import torch
from torch import Tensor

from ropekit import _core
from ropekit._arrays import Array
from ropekit._call import Call, replace
from ropekit._torch import composed, internals, ops, routes
from ropekit._torch.operands import OWN_FIELDS, narrowed
from ropekit._torch.schemas import ROTATE

_TABLES = ("cos", "sin", "angles")
_OWN = {name: [name + ending for ending in OWN_FIELDS] for name in ("q", "k")}
DIFFERENTIABLE = (*[name + ending for ending in OWN_FIELDS for name in _OWN], *_TABLES)


def depends(operand: str, fields: Set[str]) -> bool:
    """Whether the result for "q" or "k" depends on any of the fields."""
    return not fields.isdisjoint(_OWN[operand]) or not fields.isdisjoint(_TABLES)


def reads_inputs(call: Call, needed: Set[str]) -> bool:
    """Whether the backward pass needs q and k. A rotation alone is linear, and needs neither."""
    return call.q_weight is not None or not needed.isdisjoint(_TABLES)


def _bare(call: Call, q: Tensor, k: Array = None, *, adjoint: bool) -> Call:
    """The call's rotation of other data, without its norm."""
    return replace(call, {"q": q, "k": k, "q_weight": None, "k_weight": None, "adjoint": adjoint})


def gradients(call: Call, grads: dict[str, Array], needed: Set[str]) -> dict[str, Tensor]:
    """Those of the needed fields, by name. ``grads`` holds None for a result that was unused."""
    found: dict[str, Tensor] = {}
    used = [name for name, grad in grads.items() if grad is not None]

    operands = [name for name in used if not needed.isdisjoint(_OWN[name])]
    if operands:
        part, incoming = narrowed(call, operands), [grads[name] for name in operands]
        if call.q_weight is None:
            outgoing = routes.rotate(_bare(part, *incoming, adjoint=not call.adjoint))
            found.update(zip(operands, outgoing, strict=False))
        else:
            fields = [field for name in operands for field in _OWN[name]]
            found.update(zip(fields, _through_norm(part, incoming), strict=True))

    if not needed.isdisjoint(_TABLES):
        parts = [composed.table_gradients(narrowed(call, [name]), grads[name]) for name in used]
        for name, terms in zip(_TABLES, zip(*parts, strict=True), strict=False):
            if name in needed:
                found[name] = sum(terms[1:], terms[0]).to(getattr(call, name).dtype)
    return found


def _through_norm(call: Call, grads: list[Tensor]) -> list[Tensor]:
    """The gradients of q and its weight, and then those of k and its weight if k is given."""
    q_grad, k_grad = grads[0], None if call.k is None else grads[1]
    if not torch.is_grad_enabled():
        if routes.route_of((q_grad, k_grad, *call)) == _core.DIRECT:
            return ops.per_operand(*_core.norm_backward(call, q_grad, k_grad))
        if not internals.may_have_tangents() and not internals.is_legacy_batched(q_grad):
            return list(ops.norm_backward(q_grad, k_grad, *ROTATE.arguments_of(call)))
    found = []
    for name, grad in zip(_OWN, grads, strict=False):
        part = narrowed(call, [name])
        norm = composed.RmsNorm(part)
        rotated, _ = routes.rotate(_bare(part, grad.to(norm.input.dtype), adjoint=True))
        found += norm.gradients(rotated)
    return found


def tangent(call: Call, tangents: Call) -> Tensor:
    """That of q's result. ``tangents`` holds each field's tangent, or None, in its place."""
    x, x_tangent = call.q, tangents.q
    if call.q_weight is not None:
        norm = composed.RmsNorm(call)
        x, x_tangent = norm.result(), norm.tangent(tangents.q, tangents.q_weight)

    terms: list[Tensor] = []
    if x_tangent is not None:
        terms.append(ops.rotate(_bare(call, x_tangent.to(x.dtype), adjoint=call.adjoint))[0])
    if any(getattr(tangents, name) is not None for name in _TABLES):
        linear = replace(_bare(call, x, adjoint=call.adjoint), {"angles": None, "rounding": "once"})
        cos, sin = composed.table_tangents(call, tangents)
        zeros = torch.zeros_like(cos)
        # Tables of zeros leave just what passes through, which doesn't depend on the tables.
        passed, _ = ops.rotate(replace(linear, {"cos": zeros, "sin": zeros}))
        terms.append(ops.rotate(replace(linear, {"cos": cos, "sin": sin}))[0] - passed)
    return sum(terms[1:], terms[0]).to(call.q.dtype)
