"""Finds the formula of a model's norm, by running a stand-alone copy of it on random numbers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx.experimental import symbolic_shapes
from torch.nn import Module, Parameter

from ropekit._call import Call
from ropekit._torch import routes
from ropekit.integrations._modules import known_reads
from ropekit.integrations._reads import NoEquivalent, Reads, is_plain
from ropekit.integrations._recipe import head_size_of
from ropekit.integrations._trial import (
    PLAIN,
    SAME_BITS,
    Setting,
    Watch,
    apart,
    autocast_type,
    same_gradients,
    share_of_equal,
    token_count,
)

TYPES = (torch.float32, torch.float16, torch.bfloat16)
_ELEMENTS = 1 << 15
_specialized = getattr(symbolic_shapes, "guard_scalar", float)


class Formula(NamedTuple):
    kind: str
    eps: float
    weight_offset: float
    over: str  # "heads" if it spans a weight of [heads, head_size], and else "head"
    weight: str | None  # the attributes that hold them
    bias: str | None
    round_before_weight: bool = False
    round_weight: bool = False  # the offset is added in the weight's own type
    dtype: torch.dtype = torch.float32  # of the result


class Norm(NamedTuple):
    """One call of a norm."""

    name: str
    formula: Formula
    is_per_head: bool  # its weight is [heads, head_size]
    types: tuple[torch.dtype, ...]  # of its weight and its bias


def norm_of(
    reads: Reads, fields: dict[str, Any], name: str, x: Any, dtype: torch.dtype
) -> Norm | str:
    """What a module with these fields would do to ``x`` in this type, or why it must do that."""
    shape, device = x.shape, x.device
    if len(shape) < 2 or device.type not in ("cpu", "cuda"):
        return "ropekit has no norm for its input's shape or device"
    state: list[Any] = []
    rank = 1
    for field, value in fields.items():
        if isinstance(value, Tensor):
            if not is_ordinary(value) or value.device != device:
                return f"its {field} is sharded, quantized or on another device"
            rank = max(rank, value.ndim)
            state.append((field, value.dtype, _constant(value.shape)))
        elif is_plain(value):
            state.append((field, None, _constant(value)))
        else:
            return f"it uses {field}, which is neither a tensor nor a constant"
    row = _constant(shape[-rank:])
    autocast = autocast_type(device.type == "cuda")
    formula = _formula_of(reads.subject, tuple(state), dtype, len(shape), row, device, autocast)
    if isinstance(formula, str):
        return formula
    return Norm(name, formula, rank == 2, tuple([kind for _, kind, _ in state if kind is not None]))


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is a plain tensor, or what a tracer puts in the place of one."""
    kind = type(tensor)
    return (
        kind is Tensor or kind is Parameter or kind.__name__ in ("FakeTensor", "FunctionalTensor")
    )


def _constant(value: Any) -> Any:
    """Makes a tracer specialise on a symbolic number."""
    if not is_compiling() or isinstance(value, bool):
        return value
    if isinstance(value, (tuple, torch.Size)):
        return tuple([_constant(each) for each in value])
    if isinstance(value, (int, torch.SymInt)):
        return operator.index(value)
    return _specialized(value) if isinstance(value, float) else value


# torch.compile runs this while it traces, and keeps only the answer.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _formula_of(cls: type, *form: Any) -> Any:
    try:
        return _probe(known_reads[cls], cls, *form)
    except NoEquivalent as reason:  # for this call alone
        return str(reason)
    except TypeError:
        if all(type(size) is int for size in form[3]):
            raise
        return "the width of its input is symbolic"


@functools.lru_cache(maxsize=1024)
def _probe(
    reads: Reads,
    cls: type,
    state: tuple[Any, ...],
    dtype: torch.dtype,
    rank: int,
    row: tuple[int, ...],
    device: torch.device,
    autocast: torch.dtype | None,
) -> Formula | str:
    setting = Setting(str(device), autocast)

    def probe() -> Formula:
        tensors = {name: kind for name, kind, _ in state if kind is not None}
        if any(tuple(shape) != tuple(row) for _, kind, shape in state if kind is not None):
            raise NoEquivalent("its weights don't have the shape of its input's last dimensions")
        if len(tensors) > 2 or len(row) > 2 or not set(tensors.values()) <= set(TYPES):
            raise NoEquivalent("it is no RMS norm or LayerNorm that ropekit has")
        settings = {name: value for name, kind, value in state if kind is None}
        tokens = token_count(list(reads.numbers)) | 1
        leading = [3, 5, 7][: rank - len(row) - 1] + [1] * (rank - len(row) - 4)
        shape = [*leading, tokens, *row][-rank:]

        in_float32 = dict.fromkeys(tensors, torch.float32)
        sharp = _Trial(cls, settings, in_float32, torch.float32, shape, len(row), PLAIN)
        numbers = [*settings.values(), *reads.numbers]
        formula = next(filter(sharp.matches, _formulas(numbers, list(tensors), len(row))), None)
        if formula is None:
            raise NoEquivalent("it is no RMS norm or LayerNorm that ropekit has")

        shape[0] *= 1 if rank == len(row) else _ELEMENTS // sharp.x.numel() + 1
        trial = _Trial(cls, settings, tensors, dtype, shape, len(row), setting)
        # Without an eps of its own, torch.nn.RMSNorm takes one that may depend on the type.
        formula = formula._replace(dtype=trial.expected.dtype)
        for eps, of_weight, before in product(
            (formula.eps, torch.finfo(dtype).eps),
            {False, formula.weight_offset != 0},
            (False, True),
        ):
            variant = formula._replace(eps=eps, round_weight=of_weight, round_before_weight=before)
            if trial.has_bits_of(variant):
                return variant
        raise NoEquivalent("it rounds in a way that ropekit does not")

    return apart(probe, setting)


def _formulas(numbers: list[Any], tensors: list[str], rank: int) -> Iterator[Formula]:
    small = [each for each in numbers if isinstance(each, float) and 0 < each < 1]
    # The others are the defaults of rms_norm and layer_norm.
    epsilons = dict.fromkeys([*small, torch.finfo(torch.float32).eps, 1e-5, 0.0])
    for kind, offset, over, names, eps in product(
        ("rms", "layer"),
        (0.0, 1.0)[: 2 if tensors else 1],
        ("head", "heads")[:rank],
        permutations(tensors),
        epsilons,
    ):
        weight, bias = (*names, None, None)[:2]
        yield Formula(kind, eps, offset, over, weight, bias)


class _Trial:
    """A new module of the class with random weights, and its result for a random input."""

    def __init__(
        self,
        cls: type,
        settings: dict[str, Any],
        tensors: dict[str, torch.dtype],
        dtype: torch.dtype,
        shape: list[int],
        rank: int,
        setting: Setting,
    ) -> None:
        generator = torch.Generator().manual_seed(0)
        self.row = shape[-rank:]
        # Rows of very different sizes expose eps and clipping, and their means a LayerNorm.
        rows = torch.Size(shape[:-1])
        lowest = -8 if dtype == torch.float16 else -22
        exponents = torch.linspace(lowest, 6, rows.numel()).view(*rows, 1)
        x = (torch.randn(shape, generator=generator) + 0.25) * 2.0**exponents
        self.x = x.to(setting.device, dtype).requires_grad_()
        self.tensors = {
            name: Parameter(torch.randn(self.row, generator=generator).to(setting.device, kind))
            for name, kind in tensors.items()
        }
        module: Any = object.__new__(cls)
        Module.__init__(module)
        vars(module).update(settings, **self.tensors)
        given, watch = self.x.clone(), Watch(set(shape[:-rank]) - {1, *self.row})
        try:
            with setting.entered(), watch:
                self.expected: Tensor = module.forward(given)
        except Exception as error:
            raise NoEquivalent(f"a copy of it failed on random numbers: {error}") from error
        if watch.obstacle:
            raise NoEquivalent(watch.obstacle)
        is_alike = isinstance(self.expected, Tensor) and self.expected.shape == x.shape
        if not is_alike or not self.expected.requires_grad or not torch.equal(given, self.x):
            raise NoEquivalent("it is no RMS norm or LayerNorm that ropekit has")

    def _result(self, formula: Formula) -> Tensor:
        is_flat = len(self.row) == 1
        size = head_size_of(self.row[0]) if is_flat else self.row[1]
        x = self.x.reshape(1, -1, self.row[0] // size if is_flat else self.row[0], size)
        weight: Tensor | None = self.tensors.get(formula.weight or "")
        if formula.round_weight and weight is not None:
            formula, weight = formula._replace(weight_offset=0.0), weight + formula.weight_offset
        call = Call(
            x,
            layout="bshd",
            rotary_dim=0,
            q_out=None if formula.dtype == x.dtype else torch.empty_like(x, dtype=formula.dtype),
            q_weight=weight,
            q_without_weight=weight is None,
            q_bias=self.tensors.get(formula.bias or ""),
            kind=formula.kind,
            eps=formula.eps,
            weight_offset=formula.weight_offset,
            over="heads" if is_flat else formula.over,
            round_before_weight=formula.round_before_weight,
        )
        result: Tensor = routes.rotate(call)[0]
        return result.reshape(self.x.shape)

    def _is_within(self, got: Tensor, bound: float) -> bool:
        scale = self.expected.abs().amax(-1, keepdim=True)
        return bool(((got - self.expected).abs() <= bound * scale).all())

    def matches(self, formula: Formula) -> bool:
        got = self._result(formula)
        if self.expected.dtype != got.dtype or not self._is_within(got, 4e-6):
            return False
        return same_gradients([got], [self.expected], [self.x, *self.tensors.values()])

    @torch.no_grad()
    def has_bits_of(self, formula: Formula) -> bool:
        """All but those that the order of a sum changes."""
        if formula.dtype not in (self.x.dtype, torch.float32):
            return False
        got, dtype = self._result(formula), self.x.dtype
        if dtype == torch.float32:
            return self._is_within(got, 4e-6)
        same = share_of_equal(got.to(dtype), self.expected.to(dtype))
        return same >= SAME_BITS and self._is_within(got, 4 * torch.finfo(dtype).eps)
