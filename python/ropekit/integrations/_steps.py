"""What a rewritten method calls in place of its norms, rotations and joins."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from ropekit.integrations import _shortcuts
from ropekit.integrations._deferred import Deferred, force, pieces_of, settle, slice_in, view
from ropekit.integrations._form import split
from ropekit.integrations._launch import Piece, Turn, is_traced, version_of
from ropekit.integrations._norm import Norm, is_ordinary, norm_of
from ropekit.integrations._reads import origin_of
from ropekit.integrations._report import note
from ropekit.integrations._rotation import Rotation, step_aside
from ropekit.integrations._trial import autocast_type

__all__ = ["assign", "cat", "followed", "for_attention", "force", "like", "norm", "note"]
__all__ += ["rotate", "rotate_last", "settle", "slice_of", "view"]

slice_of = slice
_DATA = (Tensor, Deferred)
# These give q and k to an operation that autocast rounds them for, and do nothing else with them.
_ATTENTION = {
    "torch._C._nn.scaled_dot_product_attention",
    "transformers.integrations.sdpa_attention.sdpa_attention_forward",
    "transformers.integrations.flash_attention.flash_attention_forward",
    "diffusers.models.attention_dispatch.dispatch_attention_fn",
}


def norm(name: str, module: Any, x: Any, widens: bool, others: tuple[Any, ...]) -> Any:
    """``module(x)``, or ``module(x.float())`` if it widens. The others are deferred values."""
    key = None
    if not is_dynamo_compiling() and type(x) is Tensor:
        known, key = _shortcuts.norm(name, module, x, widens)
        if known is not None:
            return known
    if isinstance(x, Deferred) and (widens or not _awaits_norm(x)):
        x = x.get()
    found: Norm | str = "its input is no ordinary tensor"
    if isinstance(x, Deferred) or (isinstance(x, Tensor) and is_ordinary(x)):
        found = norm_of(module, name, x, torch.float32 if widens else x.dtype)
    if isinstance(found, Norm):
        piece = x.pieces[0] if isinstance(x, Deferred) else Piece(x, version_of(x))
        formula, weight, raw = found.formula, found.weight, piece.raw
        if isinstance(x, Deferred) and not _can_follow_rotation(found, piece, x.dtype):
            x = raw = x.get()
            piece = Piece(raw, version_of(raw))
        if formula.round_before_weight and formula.dtype != raw.dtype and is_traced(raw, weight):
            found = "a traced call can't round before the weight and then return a wider type"
        elif raw.dtype == torch.float64:
            found = "ropekit has no norm for its input's type, shape or device"
        else:
            last, turn = len(x.shape) - 1, piece.turn
            span = (last - 1, last) if weight is not None and weight.ndim == 2 else (last,)
            after = turn is not None
            rounds = after and x.dtype == raw.dtype
            piece = Piece(raw, piece.version, found, span, turn, piece.first_row, after, rounds)
            if key is not None:
                _shortcuts.remember_norm(key, module, piece)
            return Deferred((piece,), x.shape, formula.dtype)
    if not isinstance(module, torch.nn.Identity):
        note(name, "", found)
    x = settle(x, *others)[0]  # the module may do anything
    return module(x.float() if widens else x)


def _awaits_norm(x: Deferred) -> bool:
    if not x.is_pending() or len(x.pieces) > 1:
        return False
    return x.pieces[0].norm is None and x.pieces[0].turn is not None


def _can_follow_rotation(found: Norm, piece: Piece, dtype: torch.dtype) -> bool:
    is_per_head = found.weight is not None and found.weight.ndim == 2
    return not is_per_head and dtype in (piece.raw.dtype, torch.float32)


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
    arguments, tensors = split(args, kwargs, _DATA)
    plan = rotation.plan(function, arguments, tensors)
    if not isinstance(plan, str):
        recipe, count = plan
        # PyTorch's complex product may be contracted to an FMA, so it has no bits to keep.
        if is_exact and not recipe.is_exact and recipe.tables != "complex":
            plan = "ropekit would change its last bits"
        else:
            q, tables = tensors[0], [force(table) for table in tensors[count:]]
            dim = recipe.geometry.data.index("s")
            turn = Turn(recipe, tables, q.dtype, q.shape[dim], rotation.name)
            dtype = recipe.result_type(q.dtype, tables)
            if count == 1:
                return _turned(q, turn, dim, dtype)
            return _turned(q, turn, dim, dtype), _turned(tensors[1], turn, dim, dtype)
    step_aside(rotation.name, plan)
    return function(*settle(*args, *others)[: len(args)], **kwargs)


def rotate_last(
    rotation: Rotation,
    is_exact: bool,
    others: tuple[Any, ...],
    function: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`rotate`, where no norm or join follows, so that the result need not wait."""
    key = None
    if not is_dynamo_compiling() and function is rotation.function:
        known, key = _shortcuts.rotate(rotation, is_exact, args, kwargs)
        if known is not None:
            return known
    result = rotate(rotation, is_exact, others, function, *args, **kwargs)
    if key is not None and isinstance(result[0] if type(result) is tuple else result, Deferred):
        _shortcuts.remember_rotation(key, args, result)
    return result


def _turned(x: Any, turn: Turn, dim: int, dtype: torch.dtype) -> Deferred:
    pieces = pieces_of(x, dim)
    if not all(_can_turn(piece, turn) for piece in pieces):
        pieces = pieces_of(force(x))
    turned, row = [], 0
    for raw, version, found, span, *_ in pieces:
        rounds = found is not None and turn.dtype == raw.dtype
        turned.append(Piece(raw, version, found, span, turn, row, False, rounds))
        row += raw.shape[dim]
    return Deferred(turned, x.shape, dtype, dim)


def _can_turn(piece: Piece, turn: Turn) -> bool:
    """Between the norm and the rotation, the kernel can round only to the type that it read."""
    if piece.norm is None:
        return piece.turn is None and piece.raw.dtype == turn.dtype
    if piece.turn is not None or turn.dtype not in (piece.raw.dtype, torch.float32):
        return False
    return len(piece.span) == 1 or piece.span[0] == turn.recipe.geometry.data.find("h")


def cat(function: Any, values: Sequence[Any], dim: Any = 0) -> Any:
    """``torch.cat(values, dim)``."""
    pending = [each for each in values if isinstance(each, Deferred) and each.is_pending()]
    if not pending or function is not torch.cat or not _can_join(values, dim):
        return function(settle(*values), dim)
    first = pending[0]
    dim %= len(first.shape)
    size = sum([each.shape[dim] for each in values])
    shape = torch.Size([*first.shape[:dim], size, *first.shape[dim + 1 :]])
    pieces = [piece for each in values if each.shape[dim] for piece in pieces_of(each, dim)]
    return Deferred(pieces, shape, first.dtype, dim)


def _can_join(values: Sequence[Any], dim: Any) -> bool:
    first = values[0]
    for each in values:
        if not (isinstance(each, Deferred) or (isinstance(each, Tensor) and is_ordinary(each))):
            return False
        rank = len(each.shape)
        if rank not in (3, 4) or rank != len(first.shape) or not isinstance(dim, int):
            return False
        if not 0 < (dim + rank if dim < 0 else dim) < rank - 1 or not each.shape[dim]:
            return False
        if each.dtype != first.dtype or each.device != first.device:
            return False
        if any(each.shape[d] != first.shape[d] for d in range(rank) if d != dim % rank):
            return False
    return True


def assign(value: Any, x: Any, index: Any, others: tuple[Any, ...]) -> Any:
    """``x[index] = value``, for an x that is then bound to the result.

    While x is deferred, and no other variable holds it or a view of it, that is a join.
    """
    if isinstance(x, Deferred) and isinstance(value, Deferred) and x.is_pending():
        where = slice_in(index, x.shape)
        is_shared = any(isinstance(each, Deferred) and each.root() is x.root() for each in others)
        if where is not None and not is_shared and value.dtype == x.dtype:
            dim, start, stop = where
            before, after = x.between(dim, 0, start), x.between(dim, stop, x.shape[dim])
            fits = value.shape == (*x.shape[:dim], stop - start, *x.shape[dim + 1 :])
            if before is not None and after is not None and fits and dim > 0:
                pieces = [*before, *pieces_of(value, dim), *after]
                return Deferred(pieces, x.shape, x.dtype, dim)
    value, x = settle(value, x, *others)[:2]
    x[index] = value
    return x


def for_attention(function: Any, q: Any, k: Any) -> tuple[Any, ...]:
    """The q and k to give an attention function: in autocast's type, if it would cast them."""
    values = (q, k)
    if not isinstance(q, Deferred) or not isinstance(k, Deferred) or is_compiling():
        return settle(q, k)
    is_wide = q.dtype == k.dtype == torch.float32 and q.is_pending() and k.is_pending()
    dtype = autocast_type(q.device.type == "cuda") if is_wide else None
    if dtype is None or origin_of(function) not in _ATTENTION:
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
    if function is original and (is_compiling() or original.__code__ is code):
        return copy
    note(original.__name__, "", "it was replaced after the patch")
    return function
