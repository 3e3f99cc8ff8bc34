"""Angles that are not linear: something was rounded to 16 bits, or the positions jump."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from ropekit._diagnosis.angles import FLOAT32_SIGMA, MeasuredAngles, float32_variance
from ropekit._diagnosis.fit import Fit, Rounding
from ropekit._diagnosis.frequencies import Formula, Frequencies, FrequencyList
from ropekit._diagnosis.lines import Lines, fit_lines
from ropekit._diagnosis.numbers import ROUNDING_ERROR, Array, round_numbers, wrap
from ropekit._diagnosis.positions import likely_starts, neg_log_likelihood
from ropekit._diagnosis.regular import DECISIVE_COST
from ropekit._diagnosis.series import fit_series

_ROUNDINGS = [
    Rounding(dtype, parts)
    for count in (1, 2, 3)
    for parts in combinations(("positions", "angles", "frequencies"), count)
    for dtype in ("bfloat16", "float16")
]
_MAX_POSITION, _MAX_FLOAT16 = 1 << 20, 65504
_MAX_STARTS = 512
_MAX_TUNED_STARTS = 8  # with more, theta is tuned to the middle one alone
_CLEAR_ANGLE_SIGMA = 0.1
_POSITION_ERROR, _THETA_ERROR = 0.03, 0.004  # relative, of a guess from one token's rounded angles
_THETA_GRIDS = ((2, 129), (4, 33), (16, 17), (64, 17))  # tokens and trial values, coarse to fine
_RECIPROCAL_STARTS = 1 << 17


def fit_irregular(angles: MeasuredAngles, known: FrequencyList | None) -> Iterator[Fit | None]:
    """Without known frequencies, this assumes that they are unscaled."""
    for fit, error in (_fit_rounded, ROUNDING_ERROR["bfloat16"]), (_fit_uneven, 3 * FLOAT32_SIGMA):
        for standard in angles.under_each_convention():
            yield from map(fit, _guesses(standard, known, error))


def _guesses(angles: MeasuredAngles, known: FrequencyList | None, error: float) -> Iterator[Fit]:
    """Frequencies and a rough start, from one late token whose angles have this relative error."""
    clear = np.where(angles.variances < _CLEAR_ANGLE_SIGMA**2, abs(angles.values), 0)
    latest = int(clear[:, -angles.window.pairs // 2 :].sum(axis=1).argmax())  # by the slow pairs
    for token in dict.fromkeys([latest, len(clear) - 1]):
        phases = angles.values[token], angles.variances[token]
        if known:
            lines = Lines.of_phases(*phases, angles.relative_positions[token])
            starts = likely_starts(lines, known.values, (error * known.values) ** 2, _MAX_POSITION)
            yield Fit(angles, known, tuple(starts))
        elif found := fit_series(*phases, error):
            yield Fit(angles, found[0], (round(found[1] - angles.relative_positions[token]),))


def _fit_rounded(guess: Fit) -> Fit | None:
    latest = int(abs(guess.axis_positions()).max())
    if len(guess.measured.values) < 2 or latest > _MAX_POSITION:
        return None
    radius = int(_POSITION_ERROR * latest) + 3
    nearby = guess.starts[0] + np.arange(-radius, radius + 1)
    roundings = (x for x in _ROUNDINGS if x.dtype != "float16" or latest < _MAX_FLOAT16)
    for rough in (replace(guess, rounding=rounding) for rounding in roundings):
        starts = _starts_of_pair(rough, 0, nearby)
        for trial in _refinements(rough, starts) if 0 < len(starts) <= _MAX_STARTS else ():
            fit = _with_matching_starts(replace(rough, frequencies=trial), starts)
            if fit and not Fit(fit.measured, trial, fit.starts).matches():
                # A theta that was tuned to one start says nothing against the other starts.
                tuned = trial.variances().any() and rough.rounding.parts != ("frequencies",)
                tied = (*fit.starts, *starts.tolist()) if tuned else fit.starts
                return replace(fit, starts=tuple(dict.fromkeys(tied)))
    return None


def _starts_of_pair(fit: Fit, pair: int, starts: Array) -> Array:
    """Those at which one pair's angles fit to 6 sigma. The first pair needs no theta."""
    angles, frequency = fit.measured, fit.frequencies.inv_freq()[pair]
    for token, relative in enumerate(angles.relative_positions):
        predicted = fit.rounding.angles(starts + relative, frequency)
        variance = angles.variances[token, pair] + float32_variance(predicted, frequency)
        starts = starts[wrap(angles.values[token, pair] - predicted) ** 2 < 6**2 * variance]
        if len(starts) == 0:
            break
    return starts


def _with_matching_starts(fit: Fit, starts: Array) -> Fit | None:
    trials = (replace(fit, starts=(int(x),)).with_ties_broken() for x in starts[:_MAX_STARTS])
    fits = [trial for trial in trials if trial.matches()]
    return replace(fits[0], starts=tuple(x.starts[0] for x in fits)) if fits else None


def _refinements(rough: Fit, starts: Array) -> Iterator[Frequencies]:
    """Round thetas first, and then tuned ones. Rounding magnifies any error of theta."""
    angles, guess, positions = rough.measured, rough.frequencies, rough.measured.relative_positions
    if not isinstance(guess, Formula):
        yield guess
        return
    radius = 5 * guess.sigma("theta") + _THETA_ERROR
    yield from (Formula.plain(guess.pairs, x) for x in round_numbers(guess.theta, radius))

    exponents = np.arange(guess.pairs) / guess.pairs
    for start in starts if len(starts) <= _MAX_TUNED_STARTS else starts[[len(starts) // 2]]:
        low, high = np.log(guess.theta) - radius, np.log(guess.theta) + radius
        for tokens, count in (*_THETA_GRIDS, (len(positions), 17)):
            few = slice(None, None, -(-len(positions) // tokens))
            trials, step = np.linspace(low, high, count, retstep=True)
            inv_freq = np.exp(-trials[:, None, None] * exponents)
            predicted = rough.rounding.angles(start + positions[few, None], inv_freq)
            squares = wrap(angles.values[few] - predicted) ** 2 / angles.variances[few]
            costs = np.log1p(squares).sum(axis=(1, 2))
            best = trials[costs <= costs.min() + 1e-9]  # rounding makes flat stretches
            low, high = best[0] - 1.5 * step, best[-1] + 1.5 * step
        yield Formula.plain(guess.pairs, np.exp(best[len(best) // 2]), (high - low) / 2)


def _fit_uneven(guess: Fit) -> Fit | None:
    fit = fit_token_positions(replace(guess, starts=(0,)))
    if fit is None or fit.token_positions is None:
        return None
    shown = ~np.isnan(fit.token_positions[:, 0])
    positions, relative = fit.token_positions[shown, 0], fit.measured.relative_positions[shown]
    if (positions % 1).any():
        return None
    if np.ptp(positions - relative) == 0:
        return Fit(fit.measured, fit.frequencies, (int(positions[0] - relative[0]),))
    # Positions that are evenly spaced, but not by one, mean other frequencies.
    is_scaled = np.diff(positions) * np.ptp(relative) == np.diff(relative) * np.ptp(positions)
    return None if len(positions) > 2 and np.ptp(positions) and is_scaled.all() else fit


def fit_token_positions(guess: Fit) -> Fit | None:
    """Finds each token's positions by themselves, and refines the frequencies with them."""
    fit = guess.located()
    positions = fit.pair_positions()
    inv_freq, information = fit.measured_frequencies(positions % 1 == 0)  # others are not exact
    variances = len(positions) / information + (2 * FLOAT32_SIGMA * inv_freq) ** 2
    if (refined := fit.frequencies.fitted(inv_freq, variances)) is not fit.frequencies:
        fit = replace(fit, frequencies=refined).located()
    costs = neg_log_likelihood(fit.errors(), fit.measured.variances)
    beats_chance = costs.any() and (costs[costs != 0] < -DECISIVE_COST).all()
    # Positions that run backwards stand for the opposite sign of sin.
    direction = positions if fit.axes is None else np.sign(np.diff(positions.round(), axis=0))
    return fit if beats_chance and direction.sum() >= 0 and fit.matches() else None


def fit_reciprocal(angles: MeasuredAngles) -> Iterator[Fit | None]:
    """Frequencies that grow from 1 to theta. Backwards, the slopes are like one token's angles."""
    lines, pairs = fit_lines(angles), angles.window.pairs
    variances = np.where(lines.bent, np.pi**2, lines.slope_variances)
    if found := fit_series(lines.slopes[::-1], variances[::-1], 10 * FLOAT32_SIGMA):
        theta, radius = found[0].theta, 5 * found[0].sigma("theta") + _THETA_ERROR
        for number in (*round_numbers(theta, radius), theta):
            inv_freq, starts = number ** (np.arange(pairs) / pairs), np.arange(_RECIPROCAL_STARTS)
            fit = Fit(angles, FrequencyList(inv_freq, keywords={"theta": 1 / number}))
            for pair in range(3):
                starts = _starts_of_pair(fit, pair, starts)
            yield _with_matching_starts(fit, starts)
