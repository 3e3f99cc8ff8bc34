"""Works out what a kernel can do to q or k in one pass, from shapes and types alone.

Every layer of a model asks the same questions at every step, so the answers are cached. Each
function here takes a value as a tensor, or as the `Plan` of one that is not computed yet.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ropekit import _core
from ropekit.integrations._form import split
from ropekit.integrations._norm import TYPES, Norm, is_ordinary, norm_of
from ropekit.integrations._reads import Reads
from ropekit.integrations._recipe import Recipe
from ropekit.integrations._rotation import Rotation

Result = TypeVar("Result")


def cached(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a function that reads no more of a tensor than its shape, type, device and autocast."""
    cache = _core.PlanCache(function)

    @functools.wraps(function)
    def lookup(*args: Any) -> Any:
        return function(*args) if is_dynamo_compiling() else cache.get(args)

    lookup.cache = cache  # type: ignore[attr-defined]
    return lookup


class Turn(NamedTuple):
    """One call of a rotation function."""

    recipe: Recipe
    dtype: torch.dtype  # of the data that it was given
    tokens: int
    name: str


class Piece(NamedTuple):
    """An input's shape and type, and the steps that are still to be done to it."""

    shape: Any
    dtype: torch.dtype
    norm: Norm | None = None
    span: tuple[int, ...] = ()  # the dimensions that the norm's weight covers
    turn: Turn | None = None
    first_row: int = 0  # in the turn's tables
    after: bool = False  # the norm follows the rotation
    round_between: bool = False


class Plan:
    """A value that is made of pieces, joined along the dimension ``along``. It never changes."""

    def __init__(
        self, pieces: Sequence[Piece], shape: Any, dtype: torch.dtype, device: Any, along: int = 0
    ) -> None:
        self.pieces, self.along = pieces, along
        self.shape, self.dtype, self.device = shape, dtype, device
        self.is_norm_alone = (
            len(pieces) == 1 and pieces[0].turn is None and pieces[0].norm is not None
        )


Value: TypeAlias = Tensor | Plan
# A step's result, and whether it takes over its input's pieces. If not, the input is computed.
Step: TypeAlias = tuple[Plan, bool]


class NormStep(NamedTuple):
    plan: Plan
    follows: bool
    weight: str | None  # the fields that hold them
    bias: str | None
    weight_offset: float  # to add to the weight first, in its own type
    needs_out: bool  # it rounds before the weight and returns a wider type, so only `out` holds it


def _is_usable(x: Any) -> bool:
    return isinstance(x, Plan) or (isinstance(x, Tensor) and is_ordinary(x))


def _pieces_along(x: Value, dim: int) -> Sequence[Piece]:
    return x.pieces if isinstance(x, Plan) and (len(x.pieces) == 1 or x.along == dim) else ()


def _resized(shape: Any, dim: int, size: int) -> Any:
    return torch.Size([*shape[:dim], size, *shape[dim + 1 :]])


@cached
def normed(
    name: str, reads: Reads, fields: dict[str, Any], x: Value, widens: bool
) -> NormStep | str:
    """A norm of ``x``, or of ``x.float()`` if it widens; or else why the module must run."""
    if not _is_usable(x) or x.dtype not in TYPES:
        return "its input is no ordinary tensor of float32, float16 or bfloat16"
    norm = norm_of(reads, fields, name, x, torch.float32 if widens else x.dtype)
    if isinstance(norm, str):
        return norm
    last = len(x.shape) - 1
    span = (last - 1, last) if norm.is_per_head else (last,)
    piece = Piece(x.shape, x.dtype, norm, span)
    if isinstance(x, Plan) and len(x.pieces) == 1 and not widens and not norm.is_per_head:
        shape, dtype, earlier, _, turn, row = x.pieces[0][:6]
        is_rotation_alone = earlier is None and turn is not None and dtype in TYPES
        if is_rotation_alone and x.dtype in (dtype, torch.float32):
            piece = Piece(shape, dtype, norm, span, turn, row, True, x.dtype == dtype)
    formula = norm.formula
    return NormStep(
        Plan((piece,), x.shape, formula.dtype, x.device),
        piece.after,
        formula.weight,
        formula.bias,
        formula.weight_offset if formula.round_weight else 0.0,
        formula.round_before_weight and formula.dtype != piece.dtype,
    )


@cached
def rotated(
    rotation: Rotation, is_exact: bool, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Step] | str:
    """A step for each of q and k that a call rotates, or else why the function must run."""
    arguments, tensors = split(args, kwargs, (Tensor, Plan))
    found = rotation.recipe_for(arguments, tensors)
    if isinstance(found, str):
        return found
    recipe, count = found
    # PyTorch's complex product may be contracted to an FMA, so it has no bits to keep.
    if is_exact and not recipe.is_exact and recipe.tables != "complex":
        return "ropekit would change its last bits"
    q, dim = tensors[0], recipe.geometry.data.index("s")
    turn = Turn(recipe, q.dtype, q.shape[dim], rotation.name)
    dtype = recipe.result_type(q.dtype, tensors[count:])
    return [_turned(x, turn, dim, dtype) for x in tensors[:count]]


def _turned(x: Value, turn: Turn, dim: int, dtype: torch.dtype) -> Step:
    pieces = _pieces_along(x, dim)
    follows = len(pieces) > 0 and all(_can_turn(piece, turn) for piece in pieces)
    turned, row = [], 0
    for piece in pieces if follows else [Piece(x.shape, x.dtype)]:
        rounds = piece.norm is not None and turn.dtype == piece.dtype
        turned.append(Piece(*piece[:4], turn, row, False, rounds))
        row += piece.shape[dim]
    return Plan(turned, x.shape, dtype, x.device, dim), follows


def _can_turn(piece: Piece, turn: Turn) -> bool:
    """Between the norm and the rotation, the kernel can round only to the type that it read."""
    if piece.norm is None:
        return piece.turn is None and piece.dtype == turn.dtype
    if piece.turn is not None or turn.dtype not in (piece.dtype, torch.float32):
        return False
    return len(piece.span) == 1 or piece.span[0] == turn.recipe.geometry.data.find("h")


@cached
def joined(values: Sequence[Any], dim: Any) -> tuple[Plan, list[bool]] | None:
    """``torch.cat(values, dim)``, and for each value whether its pieces are taken over."""
    if not isinstance(dim, int) or not all(_is_usable(each) for each in values):
        return None
    first = values[0]
    rank = len(first.shape)
    dim = dim + rank if dim < 0 else dim
    if rank not in (3, 4) or not 0 < dim < rank - 1:
        return None
    pieces: list[Piece] = []
    follows, size = [], 0
    for each in values:
        if len(each.shape) != rank or each.dtype != first.dtype or each.device != first.device:
            return None
        if any(each.shape[d] != first.shape[d] for d in range(rank) if d != dim):
            return None
        if not each.shape[dim]:
            return None
        own = _pieces_along(each, dim)
        pieces += own or [Piece(each.shape, each.dtype)]
        follows.append(len(own) > 0)
        size += each.shape[dim]
    return Plan(pieces, _resized(first.shape, dim, size), first.dtype, first.device, dim), follows


@cached
def sliced(plan: Plan, dim: int, start: int, stop: int) -> tuple[Plan, list[Any]] | None:
    """A slice, and for each of its pieces the index of the one that it is cut from, and the ends.

    It is None if it would cut a norm's group or a table's row.
    """
    if len(plan.pieces) > 1 and dim != plan.along:
        return None
    pieces, cuts, offset = [], [], 0
    for index, piece in enumerate(plan.pieces):
        turn, size = piece.turn, piece.shape[dim]
        if dim in piece.span or (turn is not None and dim != turn.recipe.geometry.data.index("s")):
            return None
        first, last = max(start - offset, 0), min(stop - offset, size)
        offset += size
        if first < last:
            row = 0 if turn is None else piece.first_row + first
            shape = _resized(piece.shape, dim, last - first)
            pieces.append(Piece(shape, *piece[1:5], row, *piece[6:]))
            cuts.append((index, first, last))
    return Plan(pieces, _resized(plan.shape, dim, stop - start), plan.dtype, plan.device, dim), cuts


@cached
def narrowed(plan: Plan, dtype: torch.dtype) -> Plan | None:
    """A cast of a float32 value. Nothing has been rounded yet, so the kernel's rounding is this."""
    if plan.dtype != torch.float32 or dtype not in (torch.float16, torch.bfloat16):
        return None
    return Plan(plan.pieces, plan.shape, dtype, plan.device, plan.along)


@cached
def viewed(plan: Plan, name: str, args: tuple[Any, ...], shape: Any) -> Plan | None:
    """A view of a norm's result as the norm of that view, if the norm's groups stay whole in it."""
    piece, rank = plan.pieces[0], len(shape)
    if name == "transpose":
        span = _transposed(piece.span, args, rank)
    elif name == "permute":
        span = _permuted(piece.span, args, rank)
    else:
        span = _regrouped(piece, shape)
    if not span or span[-1] != rank - 1 or (len(span) == 2 and span[0] == 0 and rank > 2):
        return None
    if rank != 4 and span[0] < rank - 2:
        return None
    return Plan((Piece(shape, piece.dtype, piece.norm, span),), shape, plan.dtype, plan.device)


def _transposed(span: tuple[int, ...], args: Any, rank: int) -> tuple[int, ...]:
    if len(args) != 2:  # it was given keywords
        return ()
    a, b = args[0] % rank, args[1] % rank
    return tuple([b if dim == a else a if dim == b else dim for dim in span])


def _permuted(span: tuple[int, ...], args: Any, rank: int) -> tuple[int, ...]:
    if not args:
        return ()
    order = [dim % rank for dim in (args if len(args) > 1 else args[0])]
    return tuple([order.index(dim) for dim in span])


def _regrouped(piece: Piece, shape: Any) -> tuple[int, ...]:
    """Where the norm's dimensions are in a new shape. A flat norm's may be cut into heads."""
    before, rank = piece.shape, len(shape)
    if rank < 2 or piece.span[0] != len(before) - len(piece.span):
        return ()
    row = before[piece.span[0] :]
    if piece.norm is not None and piece.norm.is_per_head:
        return (rank - 2, rank - 1) if shape[-2:] == row else ()
    width = row[0] if len(row) == 1 else row[0] * row[1]
    if shape[-1] == width:
        return (rank - 1,)
    return (rank - 2, rank - 1) if shape[-2] * shape[-1] == width else ()
