"""Finds the recipes that do what a function does, by running both on random numbers.

The tables are random too, rather than cosines and sines, so a recipe matches only if it reads the
very same columns. Nothing is assumed about the model's real tables.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ropekit.integrations._form import Form, call, data_count
from ropekit.integrations._recipe import Geometry, Recipe, run, structures

Function = Callable[..., Any]

_REAL_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_DATA_DIMENSIONS = {2: ("sh",), 3: ("bhs", "bsh")}
_TABLE_DIMENSIONS = {1: ("s",), 2: ("bs", "sh"), 3: ("bhs", "bsh")}
_MAX_TOKENS = 1024
# Two roundings can agree by chance on a few elements, but not on this many.
_ELEMENTS_TO_TELL_ROUNDINGS_APART = 512


class Trial(NamedTuple):
    data: list[Tensor]
    tables: list[Tensor]
    expected: tuple[Tensor, ...]


def recipes_for(function: Function, form: Form) -> tuple[Recipe, ...]:
    """A recipe for each geometry in which the function is a rotation in calls of this form."""
    # A new thread is outside the caller's autocast, grad mode, fake tensors and checkpoint hooks.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: tuple(_recipes(function, form))).result()


def is_rotation(function: Function) -> bool:
    """Whether the function has a recipe for any of the forms in which models call one."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # most of these calls are wrong for any one function
        return any(recipes_for(function, form) for form in _usual_forms())


def _usual_forms() -> Iterator[Form]:
    real, tensor, pair = torch.float32, "tensor", "pair"
    signatures = [
        ((tensor,) * 4, 2, (real, real)),
        ((tensor,) * 3, 1, (real, real)),
        ((tensor,) * 3, 2, (torch.complex64,)),
        ((tensor, pair), 1, (real, real)),
    ]
    # The count of the data's leading dimensions, and which of the table's have size 1.
    shapes = [(3, (False, False)), (2, (False,)), (3, (False,)), (3, (True, False, True))]
    shapes += [(3, (False, True)), (3, (True, True, False))]
    for (rank, ones), width, (kinds, count, types) in product(shapes, (16, 8), signatures):
        data = [(real, (False,) * rank, 16)] * count
        arguments = tuple((position, kind, None) for position, kind in enumerate(kinds))
        yield arguments, (*data, *((dtype, ones, width) for dtype in types))


def _recipes(function: Function, form: Form) -> Iterator[Recipe]:
    for geometry in _geometries(form):
        # Float32 settles what is computed, and the call's own types how it is rounded.
        sharp = next(_trials(function, _in_float32(form), geometry), None)
        if sharp is None:
            continue
        candidates = structures(geometry, sharp.data[0].shape[-1], sharp.tables[0].shape[-1])
        recipe = next((each for each in candidates if _agrees(each, sharp, ulps=4)), None)
        if recipe is not None:
            yield from _best_rounding(recipe, list(_trials(function, form, geometry)))


def _best_rounding(recipe: Recipe, trials: list[Trial]) -> list[Recipe]:
    """The variant with the function's very bits, or else one within rounding of them."""
    if not trials:
        return []
    variants = [recipe, recipe._replace(promote=True)]
    if trials[0].data[0].dtype == trials[0].tables[0].dtype:
        variants[1] = recipe._replace(rounding="eager")
    for ulps, variant in product((0, 4), variants):
        if all(_agrees(variant, trial, ulps) for trial in trials):
            return [variant]
    return []


def _in_float32(form: Form) -> Form:
    return form[0], tuple(
        (torch.complex64 if dtype.is_complex else torch.float32, ones, width)
        for dtype, ones, width in form[1]
    )


def _geometries(form: Form) -> Iterator[Geometry]:
    """The meanings of the dimensions under which `ropekit.apply` could take these tensors."""
    count = data_count(form)
    if count not in (1, 2):
        return
    (q_type, q_ones, q_width), (k_type, k_ones, k_width) = form[1][0], form[1][count - 1]
    table_type, table_ones, table_width = table = form[1][count]
    if (k_type, len(k_ones), k_width) != (q_type, len(q_ones), q_width) or table != form[1][-1]:
        return
    if q_type not in _REAL_TYPES or table_type.to_real() not in _REAL_TYPES or table_width == 0:
        return
    for data, rows, prefix in product(
        _DATA_DIMENSIONS.get(len(q_ones), ()),
        _TABLE_DIMENSIONS.get(len(table_ones), ()),
        (False, True),
    ):
        if all(
            one or (letter != "h" and letter in data)
            for letter, one in zip(rows, table_ones, strict=True)
        ):
            yield Geometry(data, rows, prefix)


def _trials(function: Function, form: Form, geometry: Geometry) -> Iterator[Trial]:
    """Random calls with the function's results. There are none if it can't be a rotation."""
    # An integer argument may be a token count, so the probe has tokens on both sides of it.
    tokens = 7 + sum(abs(value) for _, _, value in form[0] if isinstance(value, int))
    if tokens > _MAX_TOKENS:
        return
    generator = torch.Generator().manual_seed(0)
    count, elements = data_count(form), 0
    while elements < _ELEMENTS_TO_TELL_ROUNDINGS_APART:
        tensors = []
        for index, (dtype, ones, width) in enumerate(form[1]):
            is_data = index < count
            sizes = {"b": 3, "h": 2 if index else 4, "s": tokens}
            sizes["s"] -= 2 if geometry.prefix and not is_data else 0
            letters = geometry.data if is_data else geometry.table
            shape = [1 if one else sizes[letter] for letter, one in zip(letters, ones, strict=True)]
            tensors.append(_random(shape, width, dtype, is_data, generator))
        data, tables = tensors[:count], tensors[count:]
        expected = _results(function, form, tensors) if geometry.fits(data, tables[0]) else None
        if expected is None:
            return
        yield Trial(data, tables, expected)
        elements += max(data[0].numel(), 1)


def _random(
    shape: list[int], width: int, dtype: torch.dtype, is_data: bool, generator: torch.Generator
) -> Tensor:
    wide = torch.complex128 if dtype.is_complex else torch.float64
    values = torch.randn(*shape, width, dtype=wide, generator=generator)
    if is_data:  # heads of very different sizes expose clipping
        values *= 2.0 ** torch.randint(-4, 10, (*shape, 1), generator=generator)
    return values.to(dtype)


def _results(function: Function, form: Form, tensors: Sequence[Tensor]) -> Any:
    """One tensor for each of q and k, or None if the function fails or does anything else."""
    count = data_count(form)
    inputs = [tensor.clone().requires_grad_().clone() for tensor in tensors]
    try:
        result = call(function, form, inputs)
    except Exception:  # any failure just means that the function is not called this way
        return None
    if not all(map(torch.equal, inputs, tensors)):
        return None
    results = (result,) if count == 1 else result
    if not isinstance(results, tuple) or len(results) != count:
        return None
    if not all(isinstance(each, Tensor) and each.requires_grad for each in results):
        return None
    return tuple(each.detach() for each in results)


def _agrees(recipe: Recipe, trial: Trial, ulps: int) -> bool:
    epsilon = max(torch.finfo(each.dtype).eps for each in (*trial.data, *trial.tables))
    for got, expected in zip(run(recipe, trial.data, trial.tables), trial.expected, strict=True):
        if got.shape != expected.shape or got.dtype != expected.dtype:
            return False
        bound = ulps * epsilon * got.abs().amax(-1, keepdim=True)
        if not ((got - expected).abs() <= bound).all():
            return False
    return True
