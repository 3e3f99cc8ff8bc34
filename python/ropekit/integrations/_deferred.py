"""A value of q or k that is not computed yet, so that later steps can join the same kernel.

It lives only in the local variables of a rewritten method. It follows the tensor methods below,
and the method computes it before any other use.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ropekit.integrations._launch import Operands, compute, launch_of
from ropekit.integrations._plan import Plan, joined, narrowed, sliced, viewed

VIEWS = ("transpose", "permute", "view", "reshape", "unflatten", "flatten", "unsqueeze", "squeeze")
CASTS = ("to", "type_as", "float")
PROPERTIES = ("shape", "dtype", "device", "ndim", "size", "dim")


class Deferred:
    """A plan, and the tensors of each of its pieces.

    Attributes:
        state: The plan, or the tensor once that is computed.
        view_of: For a view, its base and the method's name and arguments. It is computed as that
            view of its base, so that the two share their memory.
    """

    narrow: Tensor | None = None  # the value in autocast's type
    halves: Any = None  # the last split of a piece

    def __init__(self, plan: Plan, operands: list[Operands], view_of: Any = None) -> None:
        self.state: Any = plan
        self.operands, self.view_of = operands, view_of

    @property
    def shape(self) -> Any:
        return self.state.shape

    @property
    def dtype(self) -> Any:
        return self.state.dtype

    @property
    def device(self) -> Any:
        return self.state.device

    @property
    def ndim(self) -> int:
        return len(self.state.shape)

    def dim(self) -> int:
        return len(self.state.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.state.shape if dim is None else self.state.shape[dim]

    def root(self) -> Deferred:
        return self if self.view_of is None else self.view_of[0].root()

    def is_pending(self) -> bool:
        return type(self.state) is Plan

    def get(self) -> Any:
        if type(self.state) is not Plan:
            pass
        elif self.view_of is None:
            self.set(compute(launch_of(self.state, None), self.operands, None)[0])
        else:
            base, name, args, kwargs = self.view_of
            self.set(view(base.get(), name, *args, **kwargs))
        return self.state

    def set(self, value: Tensor) -> None:
        self.state, self.operands, self.view_of, self.halves = value, [], None, None

    def __iter__(self) -> Any:
        return iter(self.get())

    def __getitem__(self, index: Any) -> Any:
        where = slice_in(index, self.shape) if self.is_pending() else None
        part = None if where is None else self.between(*where)
        return self.get()[index] if part is None else part

    def between(self, dim: int, start: int, stop: int) -> Deferred | None:
        found = sliced(self.state, dim, start, stop)
        if found is None:
            return None
        operands = []
        for index, first, last in found[1]:
            x, weight, bias, tables = self.operands[index]
            operands.append((self._slice(x, dim, first, last), weight, bias, tables))
        return Deferred(found[0], operands, (self, "narrow", (dim, start, stop - start), {}))

    def _slice(self, x: Tensor, dim: int, start: int, stop: int) -> Tensor:
        """Text and image tokens come from one split, whose backward pass is a single copy."""
        size = x.shape[dim]
        if stop - start == size:
            return x
        if is_compiling() or not x.requires_grad or (start > 0 and stop < size):
            return x.narrow(dim, start, stop - start)
        cut = start or stop
        if self.halves is None or self.halves[0] is not x or self.halves[1] != (dim, cut):
            self.halves = x, (dim, cut), x.split_with_sizes([cut, size - cut], dim)
        half: Tensor = self.halves[2][start > 0]
        return half

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_pending() and len(args) + len(kwargs) == 1 and _is_cast(args, kwargs):
            dtype = args[0] if args else kwargs["dtype"]
            if dtype == self.dtype:
                return self
            plan = narrowed(self.state, dtype)
            if plan is not None:
                return Deferred(plan, self.operands)
        return self.get().to(*args, **kwargs)

    def type_as(self, other: Tensor) -> Any:
        return self.to(other.dtype) if other.device == self.device else self.get().type_as(other)

    def float(self) -> Any:
        return self.to(torch.float32)


def _view_method(name: str) -> Callable[..., Any]:
    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        """Takes the view of the norm's input instead, where that comes to the same."""
        plan = self.state
        if type(plan) is Plan and plan.is_norm_alone:
            x, weight, bias, _ = self.operands[0]
            if name != "view" or not _is_cast(args, kwargs):
                x = view(x, name, *args, **kwargs)
                found = viewed(plan, name, args, x.shape)
                if found is not None:
                    return Deferred(found, [(x, weight, bias, ())], (self, name, args, kwargs))
        return view(self.get(), name, *args, **kwargs)

    return method


for _name in VIEWS:
    setattr(Deferred, _name, _view_method(_name))


def force(value: Any) -> Any:
    """The tensor that a deferred value stands for. Anything else stays as it is."""
    if type(value) is Deferred:
        return value.get()
    if type(value) is tuple and value and type(value[0]) is Deferred:  # a rotation's q and k
        return settle(*value)
    return value


def settle(*values: Any) -> tuple[Any, ...]:
    """`force` for several values, of which q and k then share their launches."""
    q = None
    for k in values:
        if type(k) is Deferred and type(k.state) is Plan and k.view_of is None and k is not q:
            launch = None if q is None else launch_of(q.state, k.state)
            if q is not None and launch is not None and _have_same_tables(q, k):
                results = compute(launch, q.operands, k.operands)
                q.set(results[0])
                k.set(results[1])
                q = None
            else:
                q = k
    return tuple([force(value) for value in values])


def _have_same_tables(q: Deferred, k: Deferred) -> bool:
    for a, b in zip(q.operands, k.operands, strict=True):
        if a[3] and (a[3][0] is not b[3][0] or a[3][-1] is not b[3][-1]):
            return False
    return True


def states_of(values: Sequence[Any]) -> list[Any]:
    return [value.state if type(value) is Deferred else value for value in values]


def join(values: Sequence[Any], dim: Any) -> Deferred | None:
    """``torch.cat(values, dim)``, if kernels can write the values into its slices."""
    found = joined(states_of(values), dim)
    if found is None or not any(found[1]):
        return None
    operands: list[Operands] = []
    for value, follows in zip(values, found[1], strict=True):
        operands += value.operands if follows else [(force(value), None, None, ())]
    return Deferred(found[0], operands)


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


def view(x: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Calls one of the `VIEWS`. ropekit's results may lie in another order than the model's."""
    if name == "view" and isinstance(x, Tensor) and not kwargs and not _is_cast(args, kwargs):
        return x.reshape(*args)
    return getattr(x, name)(*args, **kwargs)


def _is_cast(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return isinstance(args[0] if args else kwargs.get("dtype"), torch.dtype)
