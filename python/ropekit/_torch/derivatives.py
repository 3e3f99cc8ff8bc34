"""The derivatives of a call. They are mostly more calls, which take whatever route suits them."""

from __future__ import annotations

from collections.abc import Sequence, Set
from operator import attrgetter

import torch
from torch import Tensor

from ropekit import _core
from ropekit._arrays import Array
from ropekit._call import Call, replace
from ropekit._torch import composed, internals, ops, routes
from ropekit._torch.operands import OWN_FIELDS, has_norm, narrowed
from ropekit._torch.schemas import INPUTS, ROTATE

_TABLES = ("cos", "sin", "angles")
_OWN = {name: [name + ending for ending in OWN_FIELDS] for name in ("q", "k")}
DIFFERENTIABLE = (*[name + ending for ending in OWN_FIELDS for name in _OWN], *_TABLES)
_inputs_of = attrgetter(*INPUTS)


def depends(operand: str, fields: Set[str]) -> bool:
    """Whether the result for "q" or "k" depends on any of the fields."""
    return not fields.isdisjoint(_OWN[operand]) or not fields.isdisjoint(_TABLES)


def reads_input(call: Call, operand: str, needed: Set[str]) -> bool:
    """Whether the backward pass needs "q" or "k". A rotation alone is linear, and doesn't."""
    return has_norm(call, operand) or not needed.isdisjoint(_TABLES)


_NO_NORM = {
    **{name: None for own in _OWN.values() for name in own[1:]},
    "q_without_weight": False,
    "k_without_weight": False,
}


def _bare(call: Call, q: Tensor, k: Array = None, *, adjoint: bool) -> Call:
    """The call's rotation of other data. What goes to or from a norm is never rounded."""
    changes = {"q": q, "k": k, "adjoint": adjoint}
    return replace(call, {**changes, **_NO_NORM, "rounding": "once"} if has_norm(call) else changes)


def _rotated(call: Call, x: Tensor, *, adjoint: bool = False) -> Array:
    """In the norm's working type."""
    return routes.rotate(_bare(call, x.to(composed.working_type(x.dtype)), adjoint=adjoint))[0]


def _normalization(call: Call) -> composed.Normalization:
    return composed.Normalization(call, _rotated(call, call.q) if call.after else call.q)


def gradients(call: Call, grads: dict[str, Array], needed: Set[str]) -> dict[str, Tensor]:
    """Those of the needed fields, by name. ``grads`` holds None for a result that was unused."""
    found: dict[str, Tensor] = {}
    used = [name for name, grad in grads.items() if grad is not None]

    plain: list[str] = []
    normed: list[str] = []
    for name in used:
        if not needed.isdisjoint(_OWN[name]):
            (normed if has_norm(call, name) else plain).append(name)
    if plain:
        incoming = [grads[name] for name in plain]
        outgoing = routes.rotate(_bare(narrowed(call, plain), *incoming, adjoint=not call.adjoint))
        found.update(zip(plain, outgoing, strict=False))
    if normed:
        fields = [field for name in normed for field in _OWN[name]]
        of_fields = _through_norm(narrowed(call, normed), [grads[name] for name in normed])
        found.update(zip(fields, of_fields, strict=False))

    if not needed.isdisjoint(_TABLES):
        parts = [_table_gradients(narrowed(call, [name]), grads[name]) for name in used]
        for name, terms in zip(_TABLES, zip(*parts, strict=True), strict=False):
            if name in needed:
                found[name] = sum(terms[1:], terms[0]).to(getattr(call, name).dtype)
    return found


def _through_norm(call: Call, grads: list[Tensor]) -> Sequence[Array]:
    """The gradients of q's own fields, and then those of k's. A missing field gets None."""
    q_grad, k_grad = grads[0], None if call.k is None else grads[1]
    if not torch.is_grad_enabled():
        tensors = (q_grad, k_grad, *_inputs_of(call))
        if not routes.is_dynamo_compiling() and (views := _core.direct_views(tensors)):
            return _core.norm_backward(call, q_grad, k_grad, views)
        if not internals.may_have_tangents() and not internals.is_legacy_batched(q_grad):
            given = iter(ops.norm_backward(q_grad, k_grad, *ROTATE.arguments_of(call)))
            fields = [getattr(call, name) for own in _OWN.values() for name in own]
            return [None if field is None else next(given) for field in fields]
    found: list[Array] = []
    for name, grad in zip(_OWN, grads, strict=False):
        part = narrowed(call, [name])
        incoming = grad if part.after else _rotated(part, grad, adjoint=True)
        of_input, *of_parameters = _normalization(part).gradients(incoming)
        if part.after:
            of_input = _rotated(part, of_input, adjoint=True)
        found += [of_input.to(part.q.dtype), *of_parameters]
    return found


def _table_gradients(call: Call, grad: Tensor) -> tuple[Array, Array, Array]:
    if not has_norm(call):
        return composed.table_gradients(call, call.q, grad)
    if call.after:
        return composed.table_gradients(call, call.q, _normalization(call).gradients(grad)[0])
    return composed.table_gradients(call, _normalization(call).result(), grad)


def tangent(call: Call, tangents: Call) -> Tensor:
    """That of q's result. ``tangents`` holds each field's tangent, or None, in its place."""
    if not has_norm(call):
        found = _rotation_tangent(call, tangents, call.q, tangents.q)
    elif call.after:
        x = call.q.to(composed.working_type(call.q.dtype))
        norm = composed.Normalization(call, ops.rotate(_bare(call, x, adjoint=False))[0])
        found = norm.tangent(_rotation_tangent(call, tangents, x, tangents.q), tangents)
    else:
        norm = composed.Normalization(call, call.q)
        found = _rotation_tangent(call, tangents, norm.result(), norm.tangent(tangents.q, tangents))
    result: Tensor = found.to(call.q.dtype)
    return result


def _rotation_tangent(call: Call, tangents: Call, x: Tensor, x_tangent: Array) -> Array:
    """None if neither x nor the tables have one."""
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
    return sum(terms[1:], terms[0]) if terms else None
