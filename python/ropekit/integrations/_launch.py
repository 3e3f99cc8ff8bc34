"""Computes pieces of q and k, each with one call of the engine, and joins them without a copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ropekit import _core
from ropekit._call import Call, replace
from ropekit._torch import derivatives, routes
from ropekit._torch.autograd import differentiable_of, need_gradient
from ropekit._torch.derivatives import DIFFERENTIABLE
from ropekit.integrations._norm import Norm
from ropekit.integrations._recipe import Recipe, cos_and_sin, cut_into_heads, head_size_of
from ropekit.integrations._report import note


class Turn(NamedTuple):
    """One call of a rotation function."""

    recipe: Recipe
    tables: Sequence[Tensor]
    dtype: torch.dtype  # of the data that it was given
    tokens: int
    name: str


class Piece(NamedTuple):
    """A tensor, and the steps that are still to be done to it."""

    raw: Tensor
    version: int | None
    norm: Norm | None = None
    span: tuple[int, ...] = ()  # the dimensions of `raw` that the norm's weight covers
    turn: Turn | None = None
    first_row: int = 0  # in the turn's tables
    after: bool = False  # the norm follows the rotation
    round_between: bool = False


def version_of(tensor: Tensor) -> int | None:
    return None if is_compiling() or tensor.is_inference() else tensor._version


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether PyTorch must see the call, which then can't write into a given tensor."""
    return is_compiling() or routes.route_of(tensors) == _core.OPS


def compute(pieces: Sequence[Piece], dim: int, shape: Any, dtype: torch.dtype) -> Tensor:
    """The pieces' results, joined along a dimension."""
    first = pieces[0]
    if len(pieces) == 1 and first.raw.dtype == dtype:
        return _shaped(routes.rotate(call_of(first))[0], first)
    calls = [call_of(piece) if piece.norm or piece.turn else Call(piece.raw) for piece in pieces]
    if is_compiling() or any(is_traced(*differentiable_of(call)) for call in calls):
        parts = [_traced(c, piece, dtype) for c, piece in zip(calls, pieces, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim)

    def fill() -> Tensor:
        if len(pieces) == 1:
            result = torch.empty_like(first.raw, dtype=dtype)
        else:
            result = first.raw.new_empty(shape, dtype=dtype)
        for call, part in zip(calls, _parts(result, pieces, dim), strict=True):
            if call.layout is None:
                part.copy_(call.q)
            else:
                _core.rotate(replace(call, {"q_out": part.view(call.q.shape)}))
        return result

    inputs = [each for call in calls for each in differentiable_of(call)]
    if not need_gradient(inputs):
        return fill()
    sizes = [piece.raw.shape[dim] for piece in pieces]
    result: Tensor = _Filled.apply(fill, calls, dim, sizes, *inputs)  # type: ignore[no-untyped-call,unused-ignore]
    return result


def can_share_a_call(q: Piece, k: Piece) -> bool:
    """Whether two rotated pieces differ only in their data, weights and count of heads."""
    a, b = q.turn, k.turn
    if a is None or b is None or q.raw.dtype != k.raw.dtype or q[5:] != k[5:]:
        return False
    if a is not b:
        if a.recipe != b.recipe or a.dtype != b.dtype or a.tokens != b.tokens:
            return False
        if a.tables[0] is not b.tables[0] or a.tables[-1] is not b.tables[-1]:
            return False
        if q.raw.shape[0] != k.raw.shape[0] or q.raw.shape[-1] != k.raw.shape[-1]:
            return False
    if q.norm is None or k.norm is None:
        return q.norm is None and k.norm is None
    return q.norm.formula == k.norm.formula and q.span == k.span


def compute_both(q: Piece, k: Piece) -> tuple[Tensor, Tensor]:
    results = routes.rotate(call_of(q, k))
    return _shaped(results[0], q), _shaped(results[1], k)


def _shaped(result: Tensor, piece: Piece) -> Tensor:
    turn = piece.turn
    if turn is not None and turn.recipe.geometry.data != "bs":
        return result
    return result.reshape(piece.raw.shape)


def _parts(joint: Tensor, pieces: Sequence[Piece], dim: int) -> Sequence[Tensor]:
    if len(pieces) == 1:
        return (joint,)
    return joint.split_with_sizes([piece.raw.shape[dim] for piece in pieces], dim)


def check_version(piece: Piece) -> None:
    """The rewritten method can't see a write that a projection, or a hook on one, makes."""
    if piece.version is not None and piece.raw._version != piece.version:
        raise RuntimeError(
            "q or k was overwritten by a hook or a submodule before ropekit read it; "
            "patch this model with norm=False"
        )


def _record(piece: Piece) -> None:
    check_version(piece)
    norm = "" if piece.norm is None else piece.norm.name
    turn = "" if piece.turn is None else piece.turn.name
    note(*((turn, norm) if piece.after else (norm, turn)))


def call_of(q: Piece, k: Piece | None = None) -> Call:
    _record(q)
    x, y, turn = q.raw, None, q.turn
    if k is not None:
        _record(k)
        y = k.raw
    fields: dict[str, Any]
    is_flat = False
    if turn is None:
        x, layout, is_flat = _arranged_for_norm(q)
        fields = {"layout": layout, "rotary_dim": 0}
    else:
        recipe = turn.recipe
        cos, sin, width = cos_and_sin(recipe, turn.tables, turn.dtype, turn.tokens)
        tokens = x.shape[recipe.geometry.data.index("s")]
        if tokens != turn.tokens:
            rows = 1 if recipe.geometry.per_head else -2
            cos, sin = cos.narrow(rows, q.first_row, tokens), sin.narrow(rows, q.first_row, tokens)
        if recipe.geometry.data == "bs":
            size, cos, sin = cut_into_heads(recipe, x.shape[-1], cos, sin)
            x, y = (
                torch.unflatten(x, -1, (-1, size)),
                None if y is None else torch.unflatten(y, -1, (-1, size)),
            )
            width, is_flat = min(width, size), True
        fields = {
            "layout": recipe.layout,
            "cos": cos,
            "sin": sin,
            "pairing": recipe.pairing,
            "rotary_dim": width,
            "rotary_offset": recipe.rotary_offset,
            "rounding": recipe.rounding if turn.dtype == x.dtype else "once",
        }
    if q.norm is None:
        return Call(x, y, **fields)

    formula, weight, bias, _ = q.norm
    is_per_head = weight is not None and weight.ndim == 2
    if k is not None and k.norm is not None:
        fields["k_weight"], fields["k_bias"] = k.norm.weight, k.norm.bias
        fields["k_without_weight"] = weight is None
    return Call(
        x,
        y,
        q_weight=weight,
        q_bias=bias,
        q_without_weight=weight is None,
        kind=formula.kind,
        eps=formula.eps,
        weight_offset=formula.weight_offset,
        over=formula.over if is_per_head else "heads" if is_flat or len(q.span) > 1 else "head",
        after=q.after,
        round_before_weight=formula.round_before_weight,
        round_between=q.round_between,
        **fields,
    )


def _arranged_for_norm(piece: Piece) -> tuple[Tensor, str, bool]:
    """The data in four dimensions, their layout, and whether a row was cut into heads."""
    x, span = piece.raw, piece.span
    size = x.shape[-1]
    if x.ndim == 4:
        heads_first = span[0] == 1 if len(span) == 2 else x.stride(1) < x.stride(2)
        return x, "bhsd" if heads_first else "bshd", False
    if x.ndim == 3 and len(span) == 1:
        return torch.unflatten(x, -1, (-1, head_size_of(size))), "bshd", True
    if x.ndim == 2 and len(span) == 1:
        return x[None, :, None], "bshd", False
    return x.reshape(1, x.shape[:-2].numel(), x.shape[-2], size), "bshd", False


def _traced(call: Call, piece: Piece, dtype: torch.dtype) -> Tensor:
    """A piece's result from calls that allocate their own, which have the type of their input."""
    if call.layout is None:
        return piece.raw.to(dtype)
    if dtype.itemsize > call.q.dtype.itemsize:
        if call.round_between:
            rotation = Call(
                call.q,
                layout=call.layout,
                cos=call.cos,
                sin=call.sin,
                pairing=call.pairing,
                rotary_dim=call.rotary_dim,
                rotary_offset=call.rotary_offset,
                rounding=call.rounding,
            )
            unturned = {"cos": None, "sin": None, "rotary_dim": 0, "rotary_offset": 0}
            norm = replace(call, {**unturned, "rounding": "once", "after": False})
            first, second = (rotation, norm) if call.after else (norm, rotation)
            call = replace(second, {"q": routes.rotate(first)[0]})
        call = replace(call, {"q": call.q.to(dtype)})
    return _shaped(routes.rotate(call)[0], piece).to(dtype)


class _Filled(torch.autograd.Function):
    """Autograd's record of calls that wrote into the slices of one tensor."""

    @staticmethod
    def forward(ctx: Any, fill: Any, calls: Any, dim: int, sizes: Any, *inputs: Any) -> Any:
        ctx.dim, ctx.sizes, ctx.calls = dim, sizes, []
        saved: list[Tensor | None] = []
        for index, call in enumerate(calls):
            needed = _needed(ctx, index)
            keeps_data = call.layout is not None and derivatives.reads_input(call, "q", needed)
            saved += differentiable_of(call if keeps_data else replace(call, {"q": None}))
            bare = replace(call, dict.fromkeys(DIFFERENTIABLE))
            ctx.calls.append((bare, call.q.shape, call.q.dtype))
        ctx.save_for_backward(*saved)
        return fill()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        parts = grad.split_with_sizes(ctx.sizes, ctx.dim)
        saved = iter(ctx.saved_tensors)
        grads: list[Tensor | None] = []
        for index, ((bare, shape, dtype), part) in enumerate(zip(ctx.calls, parts, strict=True)):
            call = replace(bare, {name: next(saved) for name in DIFFERENTIABLE})
            needed, incoming = _needed(ctx, index), part.to(dtype).reshape(shape)
            found = {"q": incoming}
            if needed and call.layout is not None:
                found = derivatives.gradients(call, {"q": incoming, "k": None}, needed)
            grads += [found.get(name) if name in needed else None for name in DIFFERENTIABLE]
        return None, None, None, None, *grads


def _needed(ctx: Any, index: int) -> set[str]:
    needs = ctx.needs_input_grad[4 + index * len(DIFFERENTIABLE) :]
    return {name for name, is_needed in zip(DIFFERENTIABLE, needs, strict=False) if is_needed}
