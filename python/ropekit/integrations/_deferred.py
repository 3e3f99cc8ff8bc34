"""A value of q or k that is not computed yet, so that later steps can join the same kernel.

It lives only in the local variables of a rewritten method. It follows the tensor methods below,
and the method computes it before any other use.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ropekit.integrations._launch import Piece, can_share_a_call, compute, compute_both, version_of

VIEWS = ("transpose", "permute", "view", "reshape", "unflatten", "flatten", "unsqueeze", "squeeze")
CASTS = ("to", "type_as", "float")
PROPERTIES = ("shape", "dtype", "device", "ndim", "size", "dim")


class Deferred:
    """Pieces that are joined along the dimension ``along``."""

    value: Tensor | None = None
    narrow: Tensor | None = None  # the value in autocast's type
    # A view is computed as that view of its base, so that the two share their memory.
    base: Deferred | None = None
    step: Any = None
    halves: Any = None  # the last split of a piece

    def __init__(
        self, pieces: Sequence[Piece], shape: Any, dtype: torch.dtype, along: int = 0
    ) -> None:
        self.pieces, self.shape, self.dtype, self.along = pieces, shape, dtype, along

    @property
    def device(self) -> torch.device:
        return self.pieces[0].raw.device if self.value is None else self.value.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def root(self) -> Deferred:
        return self if self.base is None else self.base.root()

    def is_pending(self) -> bool:
        return self.value is None and (self.base is None or self.base.is_pending())

    def get(self) -> Tensor:
        if self.value is not None:
            return self.value
        if self.base is None:
            return self.set(compute(self.pieces, self.along, self.shape, self.dtype))
        return self.set(_apply(self.base.get(), *self.step))

    def set(self, value: Tensor) -> Tensor:
        self.value, self.pieces, self.base, self.halves = value, (), None, None
        return value

    def __iter__(self) -> Any:
        return iter(self.get())

    def __getitem__(self, index: Any) -> Any:
        where = slice_in(index, self.shape) if self.is_pending() else None
        pieces = None if where is None else self.between(*where)
        if where is None or not pieces:
            return self.get()[index]
        dim, start, stop = where
        shape = torch.Size([*self.shape[:dim], stop - start, *self.shape[dim + 1 :]])
        return self._view(pieces, shape, dim, ("narrow", (dim, start, stop - start), {}))

    def between(self, dim: int, start: int, stop: int) -> list[Piece] | None:
        """The pieces of a slice, or None if it would cut a norm's group or a table's row."""
        if len(self.pieces) > 1 and dim != self.along:
            return None
        found, offset = [], 0
        for piece in self.pieces:
            raw, turn = piece.raw, piece.turn
            if dim in piece.span or (turn and dim != turn.recipe.geometry.data.index("s")):
                return None
            first, last = max(start - offset, 0), min(stop - offset, raw.shape[dim])
            offset += raw.shape[dim]
            if last - first == raw.shape[dim]:
                found.append(piece)
            elif first < last:
                row = piece.first_row + first if turn else 0
                found.append(piece._replace(raw=self._slice(raw, dim, first, last), first_row=row))
        return found

    def _slice(self, raw: Tensor, dim: int, start: int, stop: int) -> Tensor:
        """Text and image tokens come from one split, whose backward pass is a single copy."""
        size = raw.shape[dim]
        if is_compiling() or not raw.requires_grad or (start > 0 and stop < size):
            return raw.narrow(dim, start, stop - start)
        cut = start or stop
        if self.halves is None or self.halves[0] is not raw or self.halves[1] != (dim, cut):
            self.halves = raw, (dim, cut), raw.split_with_sizes([cut, size - cut], dim)
        half: Tensor = self.halves[2][start > 0]
        return half

    def _view(self, pieces: Sequence[Piece], shape: Any, along: int, step: Any) -> Deferred:
        view = Deferred(pieces, shape, self.dtype, along)
        view.base, view.step = self, step
        return view

    def _follow(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Takes the view of the norm's input instead, if the norm's groups stay whole in it."""
        is_moving = name in ("transpose", "permute")
        can_follow = self.is_pending() and len(self.pieces) == 1 and self.pieces[0].turn is None
        if can_follow and not (is_moving and kwargs) and not _is_cast(args, kwargs):
            piece = self.pieces[0]
            raw = _apply(piece.raw, name, args, kwargs)
            if is_moving:
                span = _moved(piece.span, name, args, len(self.shape))
            else:
                span = _regrouped(piece, raw.shape)
            if span and span[-1] == raw.ndim - 1 and (raw.ndim == 4 or span[0] >= raw.ndim - 2):
                viewed = Piece(
                    raw, piece.version if is_moving else version_of(raw), piece.norm, span
                )
                return self._view((viewed,), raw.shape, 0, (name, args, kwargs))
        return _apply(self.get(), name, args, kwargs)

    def transpose(self, *args: Any, **kwargs: Any) -> Any:
        # Most models swap heads and tokens here, in every layer, so that case is spelled out.
        if args == (1, 2) and self.value is None and self.base is None and len(self.pieces) == 1:
            raw, version, norm, span, turn = self.pieces[0][:5]
            if span == (3,) and turn is None:
                raw = raw.transpose(1, 2)
                piece = Piece(raw, version, norm, span)
                return self._view((piece,), raw.shape, 0, ("transpose", args, kwargs))
        return self._follow("transpose", args, kwargs)

    def permute(self, *args: Any, **kwargs: Any) -> Any:
        return self._follow("permute", args, kwargs)

    def view(self, *args: Any, **kwargs: Any) -> Any:
        return self._follow("view", args, kwargs)

    def reshape(self, *args: Any, **kwargs: Any) -> Any:
        return self._follow("reshape", args, kwargs)

    def unflatten(self, *args: Any, **kwargs: Any) -> Any:
        return self._follow("unflatten", args, kwargs)

    def flatten(self, *args: Any, **kwargs: Any) -> Any:
        return self._follow("flatten", args, kwargs)

    def unsqueeze(self, *args: Any, **kwargs: Any) -> Any:
        return self._follow("unsqueeze", args, kwargs)

    def squeeze(self, *args: Any, **kwargs: Any) -> Any:
        return self._follow("squeeze", args, kwargs)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_pending() and len(args) + len(kwargs) == 1 and _is_cast(args, kwargs):
            dtype = args[0] if args else kwargs["dtype"]
            if dtype == self.dtype:
                return self
            # Nothing has been rounded yet, so the kernel's one rounding can be this one.
            if self.dtype == torch.float32 and dtype in (torch.float16, torch.bfloat16):
                return Deferred(self.pieces, self.shape, dtype, self.along)
        return self.get().to(*args, **kwargs)

    def type_as(self, other: Tensor) -> Any:
        return self.to(other.dtype) if other.device == self.device else self.get().type_as(other)

    def float(self) -> Any:
        return self.to(torch.float32)


def force(value: Any) -> Any:
    """The tensor that a deferred value stands for. Anything else stays as it is."""
    if isinstance(value, Deferred):
        return value.get()
    if type(value) is tuple and value and isinstance(value[0], Deferred):  # a rotation's q and k
        return settle(*value)
    return value


def settle(*values: Any) -> tuple[Any, ...]:
    """`force` for several values, of which q and k then share one launch."""
    for value in values:
        if type(value) is not Tensor:
            break
    else:
        return values
    waiting = None
    for value in values:
        if not isinstance(value, Deferred) or value is waiting or len(value.pieces) != 1:
            continue
        piece = value.pieces[0]
        if value.base is not None or piece.turn is None or piece.raw.dtype != value.dtype:
            continue
        if waiting is not None and can_share_a_call(waiting.pieces[0], piece):
            q, k = compute_both(waiting.pieces[0], piece)
            waiting.set(q)
            value.set(k)
            waiting = None
        else:
            waiting = value
    return tuple([force(value) for value in values])


def pieces_of(value: Any, along: int | None = None) -> Sequence[Piece]:
    """A value's pieces, if they are joined along this dimension; or else its tensor as one."""
    if isinstance(value, Deferred):
        if value.is_pending() and (len(value.pieces) == 1 or value.along == along):
            return value.pieces
        value = value.get()
    return (Piece(value, version_of(value)),)


def slice_in(index: Any, shape: Any) -> tuple[int, int, int] | None:
    """The dimension, start and stop of an index that is a plain slice of one dimension."""
    found = None
    for dim, part in enumerate(index if isinstance(index, tuple) else (index,)):
        if not isinstance(part, slice) or part.step is not None or dim >= len(shape) - 1:
            is_whole = isinstance(part, slice) and part.step is None and dim < len(shape)
            if not is_whole or part.start is not None or part.stop is not None:
                return None
        elif part.start is not None or part.stop is not None:
            ends = [0 if part.start is None else part.start]
            ends += [shape[dim] if part.stop is None else part.stop]
            if found is not None or not (isinstance(ends[0], int) and isinstance(ends[1], int)):
                return None
            start, stop = [end + shape[dim] if end < 0 else end for end in ends]
            if not 0 <= start < stop <= shape[dim]:
                return None
            found = dim, start, stop
    return found


def view(x: Any, *args: Any, **kwargs: Any) -> Any:
    """``x.view``, though ropekit's results may lie in memory in another order than the model's."""
    if isinstance(x, Tensor) and not kwargs and not _is_cast(args, kwargs):
        return x.reshape(*args)
    return x.view(*args, **kwargs)


def _apply(x: Tensor, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return view(x, *args, **kwargs) if name == "view" else getattr(x, name)(*args, **kwargs)


def _is_cast(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return isinstance(args[0] if args else kwargs.get("dtype"), torch.dtype)


def _moved(span: tuple[int, ...], name: str, args: Any, rank: int) -> tuple[int, ...]:
    if name == "transpose":
        a, b = args[0] % rank, args[1] % rank
        moved = tuple([b if dim == a else a if dim == b else dim for dim in span])
    else:
        order = [dim % rank for dim in (args if len(args) > 1 else args[0])]
        moved = tuple([order.index(dim) for dim in span])
    return () if len(moved) == 2 and moved[0] == 0 and rank > 2 else moved


def _regrouped(piece: Piece, shape: Any) -> tuple[int, ...]:
    """Where the norm's dimensions are in a new shape. A flat norm's may be cut into heads."""
    before, rank = piece.raw.shape, len(shape)
    if rank < 2 or piece.span[0] != len(before) - len(piece.span):
        return ()
    row = before[piece.span[0] :]
    weight = None if piece.norm is None else piece.norm.weight
    if weight is not None and weight.ndim == 2:
        return (rank - 2, rank - 1) if shape[-2:] == row else ()
    width = row[0] if len(row) == 1 else row[0] * row[1]
    if shape[-1] == width:
        return (rank - 1,)
    return (rank - 2, rank - 1) if shape[-2] * shape[-1] == width else ()
