"""Several position axes: which axis drives each pair, and at what frequency.

A pair's angle is a straight line against its own axis's positions, and against no other's. Slow
pairs fit several, so the fast ones give a formula first, and that formula then places the rest.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np

from ropekit._diagnosis.angles import (
    MAX_CHI_SQUARE,
    UNKNOWN_VARIANCE,
    MeasuredAngles,
    max_mean_chi_square,
)
from ropekit._diagnosis.fit import CONVENTIONS, Fit
from ropekit._diagnosis.frequencies import Formula, Frequencies, FrequencyList, fit_formula
from ropekit._diagnosis.irregular import fit_token_positions
from ropekit._diagnosis.lines import Lines, fit_lines, passes_chi_square
from ropekit._diagnosis.numbers import TINY, Array, wrap
from ropekit._diagnosis.positions import token_positions
from ropekit._diagnosis.regular import refine

_EXCLUDED_COST = 5**2  # an axis that fits a pair this much worse than the best is ruled out
_RESTART_TOLERANCE = 0.02  # of a frequency of 1, with which each run of an axial RoPE starts
_MAX_AXES = 8
_MOVE_SIGMAS = 7  # an angle that changes by this much has moved


def fit_axes(
    angles: MeasuredAngles, start: int | None, kind: str, known: FrequencyList | None = None
) -> Fit | None:
    """``kind`` is a formula's, "axial" or "listed". Without a start, only slopes are trusted."""
    positions = np.pad(angles.relative_positions, ((0, 0), (0, 1)))  # for pairs that never move
    for convention in CONVENTIONS:
        standard = convention.to_standard(angles)
        by_axis = [fit_lines(replace(standard, relative_positions=x)) for x in positions.T]
        squares = np.array(
            [_line_chi_square(standard, *x) for x in zip(by_axis, positions.T, strict=True)]
        )
        costs, stray = squares.sum(axis=1), ~_is_line(squares).any(axis=0)
        lines = _selected(by_axis, costs.argmin(axis=0))
        is_late = (stray.cumsum() > 0) & (start is None)
        unclear = UNKNOWN_VARIANCE * (~_has_one_best(costs) | is_late)
        variances = lines.slope_variances + unclear, lines.phase_variances + unclear
        clear = replace(lines, slope_variances=variances[0], phase_variances=variances[1])
        if not (clear.slopes > _MOVE_SIGMAS * np.sqrt(clear.slope_variances)).any():
            continue
        for frequencies in [known] if known else _formulas(kind, clear, lines):
            if not passes_chi_square(clear.slope_chi_square(frequencies.inv_freq())):
                continue
            if start is None:
                inv_freq = frequencies.inv_freq()
                slope_costs = np.array([each.slope_chi_square(inv_freq) for each in by_axis])
                axes = _by_run(costs + slope_costs, frequencies).argmin(axis=0)
                # An axis of slow pairs alone, such as Qwen2-VL's last, shows no single steps.
                is_late |= (np.choose(axes, slope_costs) > _EXCLUDED_COST).cumsum() > 0
                axes[is_late] = len(by_axis)
                numbers = list(dict.fromkeys(axes))
                axes = np.array([numbers.index(axis) for axis in axes])
                fit = fit_token_positions(standard, frequencies, axes)
            else:
                frequencies = refine(frequencies, lines if kind == "listed" else clear, start)
                fit = Fit(frequencies, CONVENTIONS[0], (start,), axes=costs.argmin(axis=0))
                axes = _axis_costs(fit, standard).argmin(axis=0)
                fit = replace(fit, axes=axes, lines=_selected(by_axis, axes))
            if fit and fit.matches(standard):
                return replace(fit, convention=convention)
    return None


def sure_axes(fit: Fit, angles: MeasuredAngles) -> list[int | None]:
    """Each pair's axis, or None where several fit."""
    costs = _axis_costs(fit, fit.convention.to_standard(angles))
    has_one = np.ones(costs.shape[1], bool)
    if fit.token_positions is None:  # the last axis is then the one that fit_axes added
        has_one, costs = costs[:-1].min(axis=0) < costs[-1] + _EXCLUDED_COST, costs[:-1]
    sure = has_one & _has_one_best(costs)
    return [int(axis) if x else None for axis, x in zip(costs.argmin(axis=0), sure, strict=True)]


def _axis_costs(fit: Fit, angles: MeasuredAngles) -> Array:
    """``[axes, pairs]``: the cost of each pair's angles, if each axis drove it."""
    inv_freq = fit.frequencies.inv_freq()[: angles.window.pairs]
    columns = fit.positions(angles.relative_positions).T[..., None]
    return _by_run(angles.chi_square(columns * inv_freq, inv_freq).sum(axis=1), fit.frequencies)


def _by_run(costs: Array, frequencies: Frequencies) -> Array:
    """The pairs of an axial run share one axis, and so their costs."""
    if not frequencies.runs:
        return costs
    firsts = np.cumsum([0, *frequencies.runs[:-1]])
    return np.repeat(np.add.reduceat(costs, firsts, axis=1), frequencies.runs, axis=1)


def _has_one_best(costs: Array) -> Array:
    return np.asarray((costs < costs.min(axis=0) + _EXCLUDED_COST).sum(axis=0) == 1)


def _line_chi_square(angles: MeasuredAngles, lines: Lines, positions: Array) -> Array:
    predicted = lines.phases + lines.slopes * (positions[:, None] - lines.centres)
    return np.asarray(wrap(angles.values - predicted) ** 2 / angles.variances)


def _is_line(squares: Array) -> Array:
    """A chi-square test on each token, and on their mean. The tokens are the second-last axis."""
    on_average = squares.mean(axis=-2) < max_mean_chi_square(squares.shape[-2])
    return np.asarray(on_average & (squares.max(axis=-2) < MAX_CHI_SQUARE))


def _selected(by_axis: list[Lines], axes: Array) -> Lines:
    columns: list[Any] = [[getattr(x, field.name) for x in by_axis] for field in fields(Lines)]
    return Lines(*(np.choose(axes, column) for column in columns))


def _formulas(kind: str, clear: Lines, lines: Lines) -> Iterator[Frequencies]:
    slopes, variances = clear.slopes, clear.slope_variances
    if kind == "listed":
        yield FrequencyList(lines.slopes, lines.slope_variances)
    elif kind != "axial":
        yield fit_formula(kind, slopes, variances)
    else:
        restarts = (abs(slopes - 1) < _RESTART_TOLERANCE) & (variances < _RESTART_TOLERANCE**2)
        firsts = np.flatnonzero(restarts[:-1])
        decays = -np.log(np.clip(slopes[firsts + 1], TINY, 1 - _RESTART_TOLERANCE))
        # A run that the next one follows gives theta, and theta gives the length of every run.
        for log_theta in dict.fromkeys(decays[:-1] * np.diff(firsts)):
            ends = np.minimum(firsts + np.rint(log_theta / decays).astype(int), len(slopes))
            runs = tuple(np.diff(np.unique([0, *firsts, *ends, len(slopes)])).tolist())
            guess = replace(Formula.plain(len(slopes), np.exp(log_theta)), runs=runs)
            yield guess.fitted(slopes, variances)


def find_grid(angles: MeasuredAngles) -> Array:
    """``[tokens, axes]`` relative positions, from the angles of consecutive tokens.

    From one token to the next, most moves along an axis are by one position. So the typical change
    of a pair's angle is its frequency, and the pairs that change together share an axis.
    """
    changes = wrap(np.diff(angles.values, axis=0))
    variances = angles.variances[1:] + angles.variances[:-1]
    moved = changes**2 > _MOVE_SIGMAS**2 * variances
    unexplained, axes = moved.any(axis=0), [np.zeros(len(angles.values))]
    while unexplained.any() and len(axes) <= _MAX_AXES:
        fastest = int(unexplained.argmax())
        change = changes[:, fastest]
        unit = np.quantile(abs(change[moved[:, fastest]]), 0.5, method="lower")
        is_near = (abs(change) - unit) ** 2 < MAX_CHI_SQUARE * np.median(variances[:, fastest])
        steps = np.sign(change) * (is_near & moved[:, fastest])
        simple = (is_near | ~moved[:, fastest])[:, None]  # the tokens that moved by -1, 0 or 1
        information = (steps[:, None] ** 2 / variances).sum(axis=0) + TINY
        inv_freq = (steps[:, None] * changes / variances).sum(axis=0) / information
        shared = _is_line(simple * (changes - steps[:, None] * inv_freq) ** 2 / variances)
        shared &= unexplained & (inv_freq**2 * information > _MOVE_SIGMAS**2)
        own = changes[:, shared], variances[:, shared], inv_freq[shared], 1 / information[shared]
        steps = np.rint(np.nan_to_num(token_positions(*own)))
        positions = np.cumsum([0, *steps]) * (1 if np.sign(steps).sum() >= 0 else -1)
        lines = fit_lines(replace(angles, relative_positions=positions))
        explained = _is_line(_line_chi_square(angles, lines, positions))
        if not explained[fastest]:
            break
        unexplained &= ~explained
        axes.append(positions)
    return np.stack(axes, axis=1)[:, 1:]
