"""Finds the recipes that do what a function does, by running both on random numbers.

The tables are random too, rather than cosines and sines, so a recipe matches only if it reads the
very same columns. Nothing is assumed about the model's real tables.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ropekit.integrations._form import Form, call, data_count
from ropekit.integrations._reads import NoEquivalent
from ropekit.integrations._recipe import Geometry, Recipe, run, structures
from ropekit.integrations._trial import (
    PLAIN,
    SAME_BITS,
    Setting,
    Watch,
    apart,
    same_gradients,
    share_of_equal,
    token_count,
)

Function = Callable[..., Any]

_REAL_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_DATA_DIMENSIONS = {2: ("sh", "bs"), 3: ("bhs", "bsh")}
_TABLE_DIMENSIONS = {1: ("s",), 2: ("bs", "sh"), 3: ("bhs", "bsh")}
# Two roundings can agree by chance on a few elements, but not on this many.
_ELEMENTS_TO_TELL_ROUNDINGS_APART = 4096
_MAX_TRIALS = 16


class Trial(NamedTuple):
    data: list[Tensor]
    tables: list[Tensor]
    expected: tuple[Tensor, ...]
    obstacle: str | None


def recipes_for(
    function: Function, numbers: Sequence[float], form: Form, setting: Setting
) -> tuple[Recipe, ...] | str:
    """A recipe for each geometry in which such a call is a rotation, or else why there is none."""

    def probe() -> tuple[Recipe, ...]:
        given = [value for _, _, value in form[0] if isinstance(value, int)]
        tokens = token_count([*numbers, sum(map(abs, given))])
        recipes: list[Recipe] = []
        reason = "it is no rotation that ropekit has"
        for recipe, sharp in _structures(function, form, tokens):
            if sharp.obstacle:
                raise NoEquivalent(sharp.obstacle)
            trials = list(_trials(function, form, recipe.geometry, tokens, setting))
            recipes += _best_rounding(recipe._replace(moves_tables=setting.tables_on_cpu), trials)
            reason = "it rounds in a way that ropekit does not"
        if not recipes:
            raise NoEquivalent(reason)
        return tuple(recipes)

    return apart(probe, setting)


def is_rotation(function: Function, constants: dict[str, Any]) -> bool:
    """Whether the function rotates in any of the forms in which models call one."""

    def probe() -> bool:
        return any(any(_structures(function, form, 7)) for form in _usual_forms(constants))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # most of these calls are wrong for any one function
        return apart(probe, PLAIN) is True


def _usual_forms(constants: dict[str, Any]) -> Iterator[Form]:
    real, tensor, pair = torch.float32, "tensor", "pair"
    signatures: list[Any] = [
        ((tensor,) * 4, 2, (real, real)),
        ((tensor,) * 3, 1, (real, real)),
        ((tensor, pair), 1, (real, real)),
        ((tensor, tensor, pair), 2, (real, real)),
    ]
    for count, dtype in product((1, 2), (torch.complex64, real)):
        signatures.append(((tensor,) * (count + 1), count, (dtype,)))
    # The count of the data's leading dimensions, and which of the table's have size 1.
    shapes = [(3, (False, False)), (2, (False,)), (3, (False,)), (3, (True, False, True))]
    shapes += [(3, (False, True)), (3, (True, True, False)), (2, (False, False))]
    shapes += [(2, (False, False, False)), (2, (False, True))]
    rows = [(16,), (8,), (32,), (4,), (8, 2, 2)]
    keywords = [(name, "constant", value) for name, value in constants.items()]
    for row, (rank, ones), (kinds, count, types) in product(rows, shapes, signatures):
        data = [(real, (False,) * rank, (16,))] * count
        arguments = [(position, kind, None) for position, kind in enumerate(kinds)]
        yield (*arguments, *keywords), (*data, *((dtype, ones, row) for dtype in types))


def _structures(function: Function, form: Form, tokens: int) -> Iterator[tuple[Recipe, Trial]]:
    """Float32 on the CPU settles what is computed. The call's own types settle the rounding."""
    for geometry in _geometries(form):
        sharp = next(_trials(function, _in_float32(form), geometry, tokens, PLAIN), None)
        if sharp is None:
            continue
        for recipe in structures(geometry, sharp.data[0].shape[-1], sharp.tables):
            got = _run(recipe, sharp)
            leaves = [*sharp.data, *sharp.tables]
            if _agrees(got, sharp) and same_gradients(got, sharp.expected, leaves):
                is_exact = all(map(torch.equal, got, sharp.expected))
                yield recipe._replace(is_exact=is_exact), sharp
                break


@torch.no_grad()
def _best_rounding(recipe: Recipe, trials: list[Trial]) -> list[Recipe]:
    """The variant that has the most of the function's bits, if it has nearly all of them."""
    if not trials:
        return []
    data, table = trials[0].data[0].dtype, trials[0].tables[0].dtype
    variants = [recipe]
    if data == table and recipe.tables != "angles":
        variants.append(recipe._replace(rounding="eager"))
    elif not table.is_complex:
        variants.append(recipe._replace(promote=True))
        variants += [recipe._replace(narrow_tables=True, rounding=r) for r in ("once", "eager")]
    best: list[Recipe] = []
    best_share = 0.0
    for variant in variants:
        results = [(_run(variant, trial), trial) for trial in trials]
        if all(_agrees(got, trial) for got, trial in results):
            shares = [share_of_equal(got[0], trial.expected[0]) for got, trial in results]
            share = sum(shares) / len(shares)
            is_narrow = trials[0].expected[0].element_size() == 2
            if (share >= SAME_BITS or not is_narrow) and (not best or share > best_share):
                is_exact = share == 1 and recipe.is_exact
                best, best_share = [variant._replace(is_exact=is_exact)], share
    return best


def _in_float32(form: Form) -> Form:
    return form[0], tuple(
        (torch.complex64 if dtype.is_complex else torch.float32, ones, row)
        for dtype, ones, row in form[1]
    )


def _geometries(form: Form) -> Iterator[Geometry]:
    """The meanings of the dimensions under which `ropekit.apply` could take these tensors."""
    count = data_count(form)
    if count not in (1, 2):
        return
    (q_type, q_ones, q_row), (k_type, k_ones, k_row) = form[1][0], form[1][count - 1]
    table_type, table_ones, table_row = form[1][-1]
    if (k_type, len(k_ones), k_row) != (q_type, len(q_ones), q_row) or len(q_row) != 1:
        return
    if q_type not in _REAL_TYPES or table_type.to_real() not in _REAL_TYPES or 0 in table_row:
        return
    if len(table_row) > 1 and (table_type.is_complex or len(form[1]) - count > 1):
        return
    for per_head, data, rows, prefix in product(
        (False, True),
        _DATA_DIMENSIONS.get(len(q_ones), ()),
        _TABLE_DIMENSIONS.get(len(table_ones), ()),
        (False, True),
    ):
        varying = {letter for letter, one in zip(rows, table_ones, strict=True) if not one}
        if per_head != ("h" in varying) or (per_head and (prefix or data == "sh")):
            continue
        if per_head and data == "bs" and q_row[0] % (2 * table_row[-1]):
            continue
        if varying <= {*data, "h"}:
            yield Geometry(data, rows, prefix, per_head)


def _trials(
    function: Function, form: Form, geometry: Geometry, tokens: int, setting: Setting
) -> Iterator[Trial]:
    """Random calls with the function's results. There are none if it can't be a rotation."""
    generator = torch.Generator().manual_seed(0)
    count, elements = data_count(form), 0
    # Odd sizes, which differ from the rows' widths, so that the watch can tell them from those.
    tokens = (tokens | 1) + 4
    heads = [5, 5] if geometry.per_head else [7, 5]
    if geometry.per_head and geometry.data == "bs":
        heads = [form[1][0][2][0] // (2 * form[1][-1][2][-1])] * 2
    for _ in range(_MAX_TRIALS):
        tensors = []
        for index, (dtype, ones, row) in enumerate(form[1]):
            is_data = index < count
            sizes = {"b": 3, "h": heads[index > 0], "s": tokens}
            sizes["s"] -= 2 if geometry.prefix and not is_data else 0
            letters = geometry.data if is_data else geometry.table
            shape = [1 if one else sizes[letter] for letter, one in zip(letters, ones, strict=True)]
            values = _random([*shape, *row], dtype, is_data, generator)
            device = "cpu" if setting.tables_on_cpu and not is_data else setting.device
            tensors.append(values.to(device).requires_grad_())
        data, tables = tensors[:count], tensors[count:]
        if not geometry.fits(data[0].shape, data[-1].shape, tables[0].shape):
            return
        watch = Watch({3, 5, 7, tokens, tokens - 2})
        expected = _results(function, form, tensors, setting, watch)
        if expected is None:
            return
        yield Trial(data, tables, expected, watch.obstacle)
        elements += data[0].numel()
        if elements >= _ELEMENTS_TO_TELL_ROUNDINGS_APART:
            return


def _random(
    shape: list[int], dtype: torch.dtype, is_data: bool, generator: torch.Generator
) -> Tensor:
    values = torch.randn(
        shape, dtype=torch.promote_types(dtype, torch.float32), generator=generator
    )
    if is_data:  # heads of very different sizes expose clipping
        values *= 2.0 ** torch.randint(-4, 10, (*shape[:-1], 1), generator=generator)
    return values.to(dtype)


def _results(
    function: Function, form: Form, tensors: Sequence[Tensor], setting: Setting, watch: Watch
) -> Any:
    """One tensor for each of q and k, or None if the function fails or does anything else."""
    count = data_count(form)
    inputs = [tensor.clone() for tensor in tensors]
    try:
        with setting.entered(), watch:
            result = call(function, form, inputs)
    except Exception:  # any failure just means that the function is not called this way
        return None
    if not all(map(torch.equal, inputs, tensors)):
        return None
    results = (result,) if count == 1 else result
    if not isinstance(results, tuple) or len(results) != count:
        return None
    for each, x in zip(results, tensors, strict=False):
        if not isinstance(each, Tensor) or not each.requires_grad or each.shape != x.shape:
            return None
    return results


def _run(recipe: Recipe, trial: Trial) -> list[Tensor]:
    return [run(recipe, x, trial.tables) for x in trial.data]


@torch.no_grad()
def _agrees(results: list[Tensor], trial: Trial) -> bool:
    """Whether they are within four roundings of the function's."""
    epsilon = max(torch.finfo(each.dtype).eps for each in (*trial.data, *trial.tables))
    for got, expected in zip(results, trial.expected, strict=True):
        bound = 4 * epsilon * got.abs().amax(-1, keepdim=True)
        if got.dtype != expected.dtype or not ((got - expected).abs() <= bound).all():
            return False
    return True
