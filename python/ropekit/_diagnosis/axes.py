"""Several position axes: which axis drives each pair, and at what frequency.

A pair's angle is a straight line against its own axis's positions, and against no other's. Slow
pairs fit several, so the fast ones give a formula first, and that formula then places the rest.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ropekit._diagnosis.angles import MAX_CHI_SQUARE, UNKNOWN_VARIANCE, MeasuredAngles, is_plausible
from ropekit._diagnosis.fit import Fit
from ropekit._diagnosis.frequencies import Formula, Frequencies, FrequencyList, fit_formula
from ropekit._diagnosis.irregular import fit_token_positions
from ropekit._diagnosis.lines import Lines, fit_lines, passes_chi_square
from ropekit._diagnosis.numbers import TINY, Array, wrap
from ropekit._diagnosis.positions import token_positions
from ropekit._diagnosis.regular import refine

_EXCLUDED_COST = 5**2  # an axis that fits a pair this much worse than the best is ruled out
_RESTART_TOLERANCE = 0.02  # of a frequency of 1, with which each run of an axial RoPE starts
_MAX_AXES = 8
_MOVE_SIGMAS, _STEP_SIGMAS = 7, 1.5  # to see a change at one token, and on average over all


def fit_axes(angles: MeasuredAngles, start: int | None, kind: str | FrequencyList) -> Fit | None:
    """``kind`` is a formula's, "axial", "listed", or a model's frequencies.

    Without a start, the positions are a guess, and only the slopes are trusted.
    """
    positions = np.pad(angles.relative_positions, ((0, 0), (0, 1))).T  # for pairs that never move
    by_axis, squares = zip(*(_lines_along(angles, x) for x in positions), strict=True)
    costs, stray = np.sum(squares, axis=1), ~is_plausible(np.array(squares), axis=1).any(axis=0)
    lines = _selected(by_axis, costs.argmin(axis=0))
    is_late = (stray.cumsum() > 0) & (start is None)
    unclear = UNKNOWN_VARIANCE * (~_has_one_best(costs) | is_late)
    variances = lines.slope_variances + unclear, lines.phase_variances + unclear
    clear = lines._replace(slope_variances=variances[0], phase_variances=variances[1])
    if not (clear.slopes > _MOVE_SIGMAS * np.sqrt(clear.slope_variances)).any():
        return None
    for frequencies in _guesses(kind, clear, lines):
        if not passes_chi_square(clear.slope_chi_square(frequencies.inv_freq())):
            continue
        if start is None:
            slope_costs = np.array([x.slope_chi_square(frequencies.inv_freq()) for x in by_axis])
            axes = _by_run(costs + slope_costs, frequencies).argmin(axis=0)
            # An axis of slow pairs alone, such as Qwen2-VL's last, shows no single steps.
            is_late |= (np.choose(axes, slope_costs) > _EXCLUDED_COST).cumsum() > 0
            axes[is_late] = len(by_axis)
            axes = np.array([list(dict.fromkeys(axes)).index(axis) for axis in axes])
            fit = fit_token_positions(Fit(angles, frequencies, axes=axes))
        else:
            frequencies = refine(frequencies, lines if kind == "listed" else clear, start)
            fit = Fit(angles, frequencies, (start,), axes=costs.argmin(axis=0))
            axes = _axis_costs(fit).argmin(axis=0)
            fit = replace(fit, axes=axes, lines=_selected(by_axis, axes))
        if fit and fit.matches():
            return fit
    return None


def sure_axes(fit: Fit) -> list[int | None]:
    """Each pair's axis, or None where several fit."""
    costs = _axis_costs(fit)
    if fit.token_positions is None:  # the last axis is then the one that fit_axes added
        has_one, costs = costs[:-1].min(axis=0) < costs[-1] + _EXCLUDED_COST, costs[:-1]
    else:  # a pair that is too slow to show single steps may follow an axis that went unseen
        one_step = (fit.frequencies.inv_freq() ** 2 / fit.measured.variances).mean(axis=0)
        has_one = (one_step > _STEP_SIGMAS**2) | bool(fit.frequencies.runs)
    sure = has_one & _has_one_best(costs)
    return [int(axis) if x else None for axis, x in zip(costs.argmin(axis=0), sure, strict=True)]


def _axis_costs(fit: Fit) -> Array:
    """``[axes, pairs]``: the cost of each pair's angles, if each axis drove it."""
    inv_freq = fit.frequencies.inv_freq()
    squares = fit.measured.chi_square(fit.axis_positions().T[..., None] * inv_freq, inv_freq)
    return _by_run(squares.sum(axis=1), fit.frequencies)


def _by_run(costs: Array, frequencies: Frequencies) -> Array:
    """The pairs of an axial run share one axis, and so their costs."""
    if not frequencies.runs:
        return costs
    firsts = np.cumsum([0, *frequencies.runs[:-1]])
    return np.repeat(np.add.reduceat(costs, firsts, axis=1), frequencies.runs, axis=1)


def _has_one_best(costs: Array) -> Array:
    return np.asarray((costs < costs.min(axis=0) + _EXCLUDED_COST).sum(axis=0) == 1)


def _lines_along(angles: MeasuredAngles, positions: Array) -> tuple[Lines, Array]:
    """The lines against one axis's positions, and each angle's chi-square about its line."""
    lines = fit_lines(replace(angles, relative_positions=positions))
    predicted = lines.phases + lines.slopes * (positions[:, None] - lines.centres)
    return lines, wrap(angles.values - predicted) ** 2 / angles.variances


def _selected(by_axis: tuple[Lines, ...], axes: Array) -> Lines:
    return Lines(*(np.choose(axes, column) for column in zip(*by_axis, strict=True)))


def _guesses(kind: str | FrequencyList, clear: Lines, lines: Lines) -> Iterator[Frequencies]:
    slopes, variances = clear.slopes, clear.slope_variances
    if not isinstance(kind, str):
        yield kind
    elif kind == "listed":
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
        shared = is_plausible(simple * (changes - steps[:, None] * inv_freq) ** 2 / variances, 0)
        shared &= unexplained & (inv_freq**2 * information > _MOVE_SIGMAS**2)
        own = changes[:, shared], variances[:, shared], inv_freq[shared], 1 / information[shared]
        steps = np.rint(np.nan_to_num(token_positions(*own)))
        positions = np.cumsum([0, *steps]) * (1 if np.sign(steps).sum() >= 0 else -1)
        explained = is_plausible(_lines_along(angles, positions)[1], axis=0)
        if not explained[fastest]:
            break
        unexplained &= ~explained
        axes.append(positions)
    return np.stack(axes, axis=1)[:, 1:]
