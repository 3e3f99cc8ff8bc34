"""Runs a model's function on made-up tensors, and watches what its choices depend on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ropekit.integrations._reads import NoEquivalent

Result = TypeVar("Result")

# The share of 16-bit results that a probe must see with the model's own bits. Another order of a
# sum changes a few in 10,000. A rounding in another place changes one in four.
SAME_BITS = 0.997
MAX_TOKENS = 1024


class Setting(NamedTuple):
    """Where a call runs. Autocast treats the operations of a norm differently on each device."""

    device: str
    autocast: torch.dtype | None
    tables_on_cpu: bool = False  # beside data on a GPU

    def entered(self) -> Any:
        if self.autocast is None:
            return contextlib.nullcontext()
        return torch.autocast(torch.device(self.device).type, self.autocast)


PLAIN = Setting("cpu", None)


def autocast_type(is_cuda: bool) -> torch.dtype | None:
    kind = "cuda" if is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def apart(probe: Callable[[], Result], setting: Setting) -> Result | str:
    """The probe's result, or else why there is none.

    A new thread is outside the caller's autocast, grad mode, fake tensors and checkpoint hooks.
    """
    if setting.device != "cpu" and not torch.cuda.is_available():
        return "there is no GPU to probe on"
    if setting.device != "cpu" and torch.cuda.is_current_stream_capturing():
        raise NoEquivalent("its first call came during the capture of a CUDA graph")
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(probe).result()
        except NoEquivalent as reason:
            return str(reason)


def token_count(numbers: Sequence[float]) -> int:
    """Any integer may be a count of tokens, so a probe has tokens on both sides of it."""
    largest = max((abs(int(n)) for n in numbers if abs(n) < 2**62 and n == int(n)), default=0)
    if largest > MAX_TOKENS:
        raise NoEquivalent(f"it may switch formula at a size of {largest}")
    return 7 + largest


def same_gradients(ours: Sequence[Tensor], theirs: Sequence[Tensor], leaves: list[Tensor]) -> bool:
    """Equal results can hide a `detach`."""
    generator = torch.Generator().manual_seed(1)
    grads = [torch.randn(each.shape, generator=generator).to(each.dtype) for each in ours]
    found = [
        torch.autograd.grad(results, leaves, grads, retain_graph=True, materialize_grads=True)
        for results in (ours, theirs)
    ]
    for got, expected in zip(*found, strict=True):
        bound = 1e-3 * expected.abs().amax(-1, keepdim=True)
        if not ((got - expected).abs() <= bound).all():
            return False
    return True


def share_of_equal(got: Tensor, expected: Tensor) -> float:
    return (got == expected).float().mean().item() if got.numel() else 1.0


class Watch(TorchFunctionMode):
    """Notes whether the code branches on values, or on sizes that other calls won't have."""

    def __init__(self, varying: set[int]) -> None:
        super().__init__()
        self._varying = varying
        self.obstacle: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy"):
            self.obstacle = "it branches on the values in a tensor"
        elif name == "arange" and any(isinstance(each, _Size) for each in args):
            self.obstacle = "it treats tokens by their index"
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Size):
            return torch.Size([_Size(n, self) if self._varies(n) else n for n in result])
        if name in ("numel", "nelement") or (name == "size" and self._varies(result)):
            return _Size(result, self)
        if name == "__len__" and self._varies(result):  # len() would return a plain int
            self.obstacle = "it may branch on the len() of a tensor"
        return result

    def _varies(self, size: int) -> bool:
        return size in self._varying


class _Size(int):
    """A batch size, head count or length, or a number that was computed from one."""

    watch: Watch

    def __new__(cls, value: int, watch: Watch) -> _Size:
        size = super().__new__(cls, value)
        size.watch = watch
        return size

    def note(self) -> None:
        self.watch.obstacle = "its formula may switch with the length, batch size or head count"


def _arithmetic(name: str) -> Callable[..., Any]:
    def method(self: _Size, *others: Any) -> Any:
        result = getattr(int, name)(self, *others)
        if isinstance(result, float):
            self.note()
        return _Size(result, self.watch) if type(result) is int else result

    return method


def _comparison(name: str) -> Callable[..., Any]:
    def method(self: _Size, *others: Any) -> Any:
        # A call's form says which sizes are 1, and a recipe that fits it which sizes are equal.
        other = others[0] if others else None
        is_same = isinstance(other, _Size) and int(other) == int(self)
        is_one = type(other) is int and other == 1 and int(self) in self.watch._varying
        if not is_same and not is_one:
            self.note()
        return getattr(int, name)(self, *others)

    return method


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow", "and", "rshift"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(_Size, _method, _arithmetic(_method))
_Size.__neg__ = _arithmetic("__neg__")  # type: ignore[method-assign]
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "bool", "hash"):
    setattr(_Size, f"__{_name}__", _comparison(f"__{_name}__"))
