"""What a rewritten method calls in place of its norms, rotations and joins.

A decode step is bound by the host, so src/bindings/patch_steps.cpp has a fast path for the steps
in `HAVE_FAST_PATHS`. It calls the function here for whatever is unusual.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ropekit import _core
from ropekit._torch import routes
from ropekit.integrations._deferred import Deferred, force, join, settle, slice_in, states_of, view
from ropekit.integrations._modules import fields_of, why_it_may_write
from ropekit.integrations._plan import normed, rotated
from ropekit.integrations._reads import origin_of
from ropekit.integrations._report import note
from ropekit.integrations._rotation import Rotation, step_aside
from ropekit.integrations._trial import autocast_type

__all__ = ["assign", "cat", "followed", "force", "like", "note", "slice_of", "steps"]
HAVE_FAST_PATHS = ("norm", "projection", "view", "rotate", "settle", "for_attention")

slice_of = slice
# These give q and k to an operation that autocast rounds them for, and do nothing else with them.
_ATTENTION = {
    "torch._C._nn.scaled_dot_product_attention",
    "transformers.integrations.sdpa_attention.sdpa_attention_forward",
    "transformers.integrations.flash_attention.flash_attention_forward",
    "diffusers.models.attention_dispatch.dispatch_attention_fn",
}


def norm(name: str, module: Any, x: Any, widens: bool, others: tuple[Any, ...]) -> Any:
    """``module(x)``, or ``module(x.float())`` if it widens. The others are deferred values."""
    found: Any = fields_of(module)
    if type(found) is not str:
        reads, fields = found
        found = normed(name, reads, fields, x.state if type(x) is Deferred else x, widens)
    if type(found) is not str:
        data, _, _, tables = x.operands[0] if found.follows else (force(x), None, None, ())
        weight, bias = fields.get(found.weight), fields.get(found.bias)
        if found.weight_offset:
            weight = weight + found.weight_offset
        if not found.needs_out or routes.route_of((data, weight, bias)) != _core.OPS:
            return Deferred(found.plan, [(data, weight, bias, tables)])
        found = "a traced call can't round before the weight and then return a wider type"
    if not isinstance(module, torch.nn.Identity):
        note(name, "", found)
    x = settle(x, *others)[0]  # the module may do anything
    return module(x.float() if widens else x)


def projection(name: str, module: Any, others: tuple[Any, ...]) -> Any:
    """The module, to be called next. If it might overwrite their inputs, the others run first."""
    reason = why_it_may_write(module)
    if reason is not None and any(type(x) is Deferred and x.is_pending() for x in others):
        note(name, "", reason + ", so the steps before it ran by themselves")
        settle(*others)
    return module


def rotate(
    rotation: Rotation,
    is_exact: bool,
    others: tuple[Any, ...],
    function: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """``function(*args, **kwargs)``. If ``is_exact``, ropekit must give its very bits."""
    steps = rotation.obstacle(function) or rotated(rotation, is_exact, states_of(args), kwargs)
    if isinstance(steps, str):
        step_aside(rotation.name, steps)
        return function(*settle(*args, *others)[: len(args)], **kwargs)
    tensors: list[Any] = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, (Deferred, Tensor)):
            tensors.append(value)
        elif isinstance(value, (tuple, list)):
            tensors += value
    tables = tuple([force(table) for table in tensors[len(steps) :]])
    results = []
    for x, (plan, follows) in zip(tensors, steps, strict=False):
        if follows:
            operands = [(data, weight, bias, tables) for data, weight, bias, _ in x.operands]
            results.append(Deferred(plan, operands))
        else:
            results.append(Deferred(plan, [(force(x), None, None, tables)]))
    return results[0] if len(results) == 1 else tuple(results)


def cat(function: Any, values: Sequence[Any], dim: Any = 0) -> Any:
    """``torch.cat(values, dim)``."""
    joint = join(values, dim) if function is torch.cat else None
    return function(settle(*values), dim) if joint is None else joint


def assign(value: Any, x: Any, index: Any, others: tuple[Any, ...]) -> Any:
    """``x[index] = value``, for an x that is then bound to the result.

    While x is deferred, and no other variable holds it or a view of it, that is a join.
    """
    if type(x) is Deferred and type(value) is Deferred and x.root().is_pending():
        where = slice_in(index, x.shape)
        is_shared = any(type(each) is Deferred and each.root() is x.root() for each in others)
        if where is not None and not is_shared and value.dtype == x.dtype:
            dim, start, stop = where
            before = [x.between(dim, 0, start)] if start > 0 else []
            after = [x.between(dim, stop, x.shape[dim])] if stop < x.shape[dim] else []
            joint = join([*before, value, *after], dim)
            if joint is not None and joint.shape == x.shape:
                return joint
    value, x = settle(value, x, *others)[:2]
    x[index] = value
    return x


def for_attention(function: Any, q: Any, k: Any) -> tuple[Any, ...]:
    """The q and k to give an attention function: in autocast's type, if it would cast them."""
    if type(q) is Tensor and type(k) is Tensor:
        return q, k
    values = (q, k)
    is_wide = all(
        type(x) is Deferred and x.dtype == torch.float32 and x.is_pending() for x in values
    )
    dtype = autocast_type(q.device.type == "cuda") if is_wide else None
    if dtype is None or torch.compiler.is_compiling() or origin_of(function) not in _ATTENTION:
        return settle(q, k)
    q.narrow, k.narrow = settle(*[x.to(dtype) if x.narrow is None else x.narrow for x in values])
    return q.narrow, k.narrow


def like(x: Any) -> Any:
    """A tensor of the value's type and device, for `type_as`."""
    if isinstance(x, Deferred) and x.is_pending():
        return torch.empty(0, dtype=x.dtype, device=x.device)
    return force(x)


def followed(function: Any, helper: Any) -> Any:
    """The rewritten copy of a helper, as long as the model still calls that helper."""
    original, code, copy = helper
    if function is original and (torch.compiler.is_compiling() or original.__code__ is code):
        return copy
    note(original.__name__, "", "it was replaced after the patch")
    return function


def steps() -> tuple[Any, ...]:
    """Those that have fast paths. torch.compile can't look into the extension."""
    if is_dynamo_compiling():
        return norm, projection, view, rotate, settle, for_attention
    return _core.PATCH_STEPS
