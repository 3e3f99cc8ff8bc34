"""Computes plans: one call of the engine for each piece, which writes its slice of the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ropekit import _core
from ropekit._call import INDEX, Call, Pair, replace
from ropekit._torch import derivatives, internals, routes
from ropekit._torch.autograd import differentiable_of
from ropekit._torch.derivatives import DIFFERENTIABLE
from ropekit.integrations._plan import Piece, Plan, cached
from ropekit.integrations._recipe import cos_and_sin, cut_into_heads, head_size_of
from ropekit.integrations._report import Log, note, running

# A piece's input, its norm's weight and bias, and its rotation's tables.
Operands: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None, tuple[Tensor, ...]]

_Q, _Q_WEIGHT, _Q_BIAS = INDEX["q"], INDEX["q_weight"], INDEX["q_bias"]
_K, _K_WEIGHT, _K_BIAS = INDEX["k"], INDEX["k_weight"], INDEX["k_bias"]
_COS, _SIN, _LAYOUT, _WIDTH = INDEX["cos"], INDEX["sin"], INDEX["layout"], INDEX["rotary_dim"]
_NO_DATA, _NO_TENSORS = dict.fromkeys(("q", "k")), dict.fromkeys(DIFFERENTIABLE)
_NO_NORM = {
    **dict.fromkeys(("q_weight", "k_weight", "q_bias", "k_bias", "over")),
    **dict.fromkeys(("q_without_weight", "k_without_weight", "after"), False),
}


class Template(NamedTuple):
    """A piece's call, without its tensors."""

    call: Call
    piece: Piece
    takes_operands_as_given: bool


class Launch(NamedTuple):
    """The calls that compute q, or q and k together."""

    plans: Sequence[Plan]
    templates: Sequence[Template]
    steps: Log
    is_one_call: bool  # whose own results are the plans' values
    ready_call: Call | None  # that one call, if it lacks nothing but the operands as they are


@cached
def launch_of(q: Plan, k: Plan | None) -> Any:
    """The `Launch`, or None if q and k can't share their calls even when they share tables."""
    if k is not None and not _can_share(q, k):
        return None
    plans = (q,) if k is None else (q, k)
    steps: Log = {}
    for plan in plans:
        for piece in plan.pieces:
            norm = "" if piece.norm is None else piece.norm.name
            turn = "" if piece.turn is None else piece.turn.name
            if norm or turn:
                steps[(turn, norm, None) if piece.after else (norm, turn, None)] = None
    first = q.pieces[0]
    is_one_call = len(q.pieces) == 1 and first.dtype == q.dtype and _keeps_shape(first)
    is_one_call = is_one_call and not _has_strided_tables(first)
    templates = [_template(each, k is not None) for each in q.pieces]
    is_ready = is_one_call and templates[0].takes_operands_as_given
    return Launch(plans, templates, steps, is_one_call, templates[0].call if is_ready else None)


def _can_share(q: Plan, k: Plan) -> bool:
    if q.dtype != k.dtype or q.device != k.device or len(q.pieces) != len(k.pieces):
        return False
    if len(q.pieces) > 1 and q.along != k.along:
        return False
    return all(_are_alike(a, b) for a, b in zip(q.pieces, k.pieces, strict=True))


def _are_alike(q: Piece, k: Piece) -> bool:
    """Whether two pieces differ only in their norms' names and their count of heads."""
    a, b, heads = q.turn, k.turn, -1
    if a is not None and b is not None:
        if a.recipe != b.recipe or a.dtype != b.dtype or a.tokens != b.tokens:
            return False
        heads = a.recipe.geometry.data.find("h")
    elif a is not None or b is not None:
        return False
    if q.dtype != k.dtype or q.span != k.span or q.first_row != k.first_row or q[6:] != k[6:]:
        return False
    if len(q.shape) != len(k.shape):
        return False
    if any(q.shape[dim] != k.shape[dim] for dim in range(len(q.shape)) if dim != heads):
        return False
    if q.norm is None or k.norm is None:
        return q.norm is None and k.norm is None
    return q.norm[1:] == k.norm[1:]


def _keeps_shape(piece: Piece) -> bool:
    """Whether there is a call, and it takes the input in the shape that the model gave it."""
    if piece.turn is None:
        return piece.norm is not None and len(piece.shape) == 4
    return piece.turn.recipe.geometry.data != "bs"


def _has_strided_tables(piece: Piece) -> bool:
    return piece.turn is not None and piece.turn.recipe.has_strided_tables()


def _template(piece: Piece, has_k: bool) -> Template:
    turn, norm = piece.turn, piece.norm
    fields: dict[str, Any] = {"rotary_dim": 0}
    is_flat, as_given = len(piece.shape) == 3, norm is None
    if turn is not None:
        recipe = turn.recipe
        is_flat = recipe.geometry.data == "bs"
        is_whole = piece.shape[recipe.geometry.data.index("s")] == turn.tokens
        as_given = recipe.takes_tables_as_given() and not is_flat and is_whole
        fields = {
            "layout": recipe.layout,
            "pairing": recipe.pairing,
            "rotary_dim": recipe.rotary_dim,
            "rotary_offset": recipe.rotary_offset,
            "rounding": recipe.rounding if turn.dtype == piece.dtype else "once",
        }
    if norm is not None:
        formula = norm.formula
        over = "heads" if is_flat or len(piece.span) > 1 else "head"
        fields.update(
            q_without_weight=formula.weight is None,
            k_without_weight=has_k and formula.weight is None,
            kind=formula.kind,
            eps=formula.eps,
            weight_offset=0.0 if formula.round_weight else formula.weight_offset,
            over=formula.over if norm.is_per_head else over,
            after=piece.after,
            round_before_weight=formula.round_before_weight,
            round_between=piece.round_between,
        )
    return Template(Call(None, **fields), piece, as_given)


def _call_of(template: Template, q: Operands, k: Operands | None) -> Call:
    """That of a piece that is only copied has no layout."""
    blank, piece, as_given = template
    fields: list[Any] = list(blank)
    fields[_Q], fields[_Q_WEIGHT], fields[_Q_BIAS], tables = q
    if k is not None:
        fields[_K], fields[_K_WEIGHT], fields[_K_BIAS], _ = k
    if not as_given:
        _arrange(fields, piece, tables)
    elif tables:
        fields[_COS], fields[_SIN] = tables
    return Call(*fields) if is_dynamo_compiling() else tuple.__new__(Call, fields)


def _arrange(fields: list[Any], piece: Piece, tables: Sequence[Tensor]) -> None:
    """Brings a call's data and tables into a form that the engine takes."""
    turn, shape = piece.turn, piece.shape
    if turn is None:
        x = fields[_Q]
        fields[_LAYOUT] = "bshd"
        if len(shape) == 4:
            heads_first = piece.span[0] == 1 if len(piece.span) == 2 else x.stride(1) < x.stride(2)
            fields[_LAYOUT] = "bhsd" if heads_first else "bshd"
        elif len(shape) == 3 and len(piece.span) == 1:
            size = head_size_of(shape[-1])
            shape = (*shape[:2], shape[2] // size, size)
        elif len(shape) == 2 and len(piece.span) == 1:
            shape = (1, shape[0], 1, shape[1])
        else:
            shape = (1, shape[:-2].numel(), *shape[-2:])
    else:
        recipe = turn.recipe
        cos, sin = cos_and_sin(recipe, tables, turn.dtype, fields[_Q].device, turn.tokens)
        tokens = shape[recipe.geometry.data.index("s")]
        if tokens != turn.tokens:
            rows = 1 if recipe.geometry.per_head else -2
            cos, sin = [table.narrow(rows, piece.first_row, tokens) for table in (cos, sin)]
        if recipe.geometry.data == "bs":
            size, cos, sin = cut_into_heads(recipe, shape[-1], cos, sin)
            shape = (*shape[:2], shape[2] // size, size)
            fields[_WIDTH] = min(recipe.rotary_dim, size)
        fields[_COS], fields[_SIN] = cos, sin
    if not _keeps_shape(piece):
        fields[_Q], fields[_K] = _each((fields[_Q], fields[_K]), "reshape", shape)


def _each(pair: Pair, method: str, *args: Any) -> Pair:
    q, k = [None if x is None else getattr(x, method)(*args) for x in pair]
    return q, k


def _with_dense_tables(call: Call, piece: Piece) -> Call:
    """The fast kernels read dense rows. The copies are made anew for the backward pass."""
    if not _has_strided_tables(piece):
        return call
    return replace(call, {"cos": call.cos.contiguous(), "sin": call.sin.contiguous()})


def compute(launch: Launch, q: list[Operands], k: list[Operands] | None) -> Sequence[Any]:
    """The value of each of the launch's plans."""
    _, templates, steps, is_one_call, _ = launch
    if is_dynamo_compiling():
        for step in steps:
            note(*step)
    else:
        running.log.update(steps)
    if is_one_call:
        return routes.rotate(_call_of(templates[0], q[0], None if k is None else k[0]))

    calls = [_call_of(each, q[i], None if k is None else k[i]) for i, each in enumerate(templates)]
    if is_dynamo_compiling():
        return _traced(launch, calls)
    inputs = tuple([each for call in calls for each in differentiable_of(call)])
    route = routes.route_of(inputs)
    if route == _core.OPS:
        return _traced(launch, calls)
    results: Sequence[Tensor] = (
        _filled(launch, calls) if route == _core.DIRECT else _Filled.apply(launch, calls, *inputs)
    )
    return results


def _slices(x: Tensor, plan: Plan) -> Sequence[Tensor]:
    if len(plan.pieces) == 1:
        return (x,)
    return x.split_with_sizes([piece.shape[plan.along] for piece in plan.pieces], plan.along)


def _filled(launch: Launch, calls: list[Call]) -> tuple[Tensor, ...]:
    """New tensors, into whose slices the calls have written."""
    results, slices = [], []
    for plan, x in zip(launch.plans, (calls[0].q, calls[0].k), strict=False):
        if len(calls) == 1 and _keeps_shape(plan.pieces[0]):
            results.append(torch.empty_like(x, dtype=plan.dtype))
        else:
            results.append(x.new_empty(plan.shape, dtype=plan.dtype))
        slices.append(_slices(results[-1], plan))
    for call, (_, piece, _), *outs in zip(calls, launch.templates, *slices, strict=True):
        if call.layout is None:
            for out, x in zip(outs, (call.q, call.k), strict=False):
                out.copy_(x)
            continue
        if not _keeps_shape(piece):
            outs = [out.view(call.q.shape) for out in outs]
        changes = dict(zip(("q_out", "k_out"), outs, strict=False))
        _core.rotate(replace(_with_dense_tables(call, piece), changes))
    return tuple(results)


class _Filled(internals.SingleLevelFunction):  # type: ignore[misc]
    """Autograd's record of `_filled`. It also takes each call's differentiable fields."""

    @staticmethod
    def forward(ctx: Any, launch: Launch, calls: list[Call], *inputs: Any) -> Any:
        ctx.launch, ctx.calls = launch, []
        saved: list[Tensor | None] = []
        needs = iter(ctx.needs_input_grad[2:])
        for call in calls:
            needed = {name for name in DIFFERENTIABLE if next(needs)}
            keeps_data = derivatives.reads_input(call, "q", needed)
            saved += differentiable_of(call if keeps_data else replace(call, _NO_DATA))
            shapes = call.q.shape, None if call.k is None else call.k.shape
            ctx.calls.append((replace(call, _NO_TENSORS), needed, shapes))
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        results = _filled(launch, calls)
        for name, result in zip("qk", results, strict=False):
            if not any(derivatives.depends(name, needed) for _, needed, _ in ctx.calls):
                ctx.mark_non_differentiable(result)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        plans, templates = ctx.launch[:2]
        slices = [g if g is None else _slices(g, p) for g, p in zip(grads, plans, strict=True)]
        saved = iter(ctx.saved_tensors)
        results: list[Tensor | None] = []
        for index, (bare, needed, shapes) in enumerate(ctx.calls):
            call = replace(bare, {name: next(saved) for name in DIFFERENTIABLE})
            piece = templates[index].piece
            found: dict[str, Any] = {"q": None, "k": None}
            for name, parts, shape in zip("qk", slices, shapes, strict=False):
                if parts is not None:
                    part = parts[index].to(piece.dtype)
                    found[name] = part if _keeps_shape(piece) else part.reshape(shape)
            if needed and call.layout is not None:
                found = derivatives.gradients(_with_dense_tables(call, piece), found, needed)
            results += [found.get(name) if name in needed else None for name in DIFFERENTIABLE]
        return None, None, *results


def _traced(launch: Launch, calls: list[Call]) -> list[Tensor]:
    """The same values from calls that allocate their results, where PyTorch must see each call."""
    dtype, pairs = launch.plans[0].dtype, []
    for call, (_, piece, _) in zip(calls, launch.templates, strict=True):
        if call.layout is None:
            pairs.append((call.q, call.k))
            continue
        call = _with_dense_tables(call, piece)
        if dtype != piece.dtype and piece.dtype.itemsize < 8:
            call = _widened(call, torch.promote_types(dtype, torch.float32))
        pair = routes.rotate(call)
        pairs.append(pair if _keeps_shape(piece) else _each(pair, "reshape", piece.shape))
    results = []
    for index, plan in enumerate(launch.plans):
        parts = [pair[index].to(dtype) for pair in pairs]
        results.append(parts[0] if len(parts) == 1 else torch.cat(parts, plan.along))
    return results


def _widened(call: Call, dtype: torch.dtype) -> Call:
    """Such a call's result has its input's type. A step that rounds to the narrow one runs now."""
    data = call.q, call.k
    if call.round_between and call.q.dtype != dtype:
        rotation = replace(call, _NO_NORM)
        unturned = {"cos": None, "sin": None, "rotary_dim": 0, "rotary_offset": 0}
        norm = replace(call, {**unturned, "rounding": "once", "after": False})
        first, call = (rotation, norm) if call.after else (norm, rotation)
        data = routes.rotate(first)
    q, k = _each(data, "to", dtype)
    return replace(call, {"q": q, "k": k})
