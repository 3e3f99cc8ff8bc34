"""Angles that are not linear: something was rounded to 16 bits, or the positions jump."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from ropekit._diagnosis.angles import FLOAT32_SIGMA, MeasuredAngles, float32_variance
from ropekit._diagnosis.fit import CONVENTIONS, Convention, Fit, Rounding
from ropekit._diagnosis.frequencies import Formula, Frequencies, FrequencyList
from ropekit._diagnosis.lines import MAX_UNWRAP_SIGMA, Lines, fit_lines
from ropekit._diagnosis.numbers import ROUNDING_ERROR, Array, round_numbers, wrap
from ropekit._diagnosis.positions import likely_starts, neg_log_likelihood
from ropekit._diagnosis.regular import DECISIVE_COST
from ropekit._diagnosis.single_token import fit_single_token

_ROUNDINGS = [
    Rounding(dtype, parts)
    for count in (1, 2, 3)
    for parts in combinations(("positions", "angles", "frequencies"), count)
    for dtype in ("bfloat16", "float16")
]
_MAX_POSITION = 1 << 20
_MAX_STARTS = 512
_MAX_TUNED_STARTS = 8  # with more, theta is tuned to the middle one alone
_CLEAR_ANGLE_SIGMA = 0.1
_POSITION_ERROR, _THETA_ERROR = 0.03, 0.004  # relative, of a guess from one token's rounded angles
_THETA_GRIDS = ((2, 129), (4, 33), (16, 17), (64, 17))  # tokens and trial values, coarse to fine
_RECIPROCAL_STARTS = 1 << 17
_MIN_INFORMATION = 1e-6


def fit_irregular(angles: MeasuredAngles, known: FrequencyList | None) -> Fit | None:
    """Without known frequencies, this assumes that they are unscaled."""
    for search, tolerance in (
        (_fit_rounded, ROUNDING_ERROR["bfloat16"]),
        (_fit_uneven, 3 * FLOAT32_SIGMA),
    ):
        for convention in CONVENTIONS:
            standard = convention.to_standard(angles)
            for frequencies, token, position in _first_guesses(standard, known, tolerance):
                if fit := search(standard, frequencies, token, position):
                    return replace(fit, convention=convention)
    return None


def _first_guesses(
    angles: MeasuredAngles, known: FrequencyList | None, tolerance: float
) -> Iterator[tuple[Frequencies, int, float]]:
    """Frequencies, a token, and that token's rough position."""
    slow = np.where(angles.variances < _CLEAR_ANGLE_SIGMA**2, np.abs(angles.values), 0)[
        :, -angles.window.pairs // 2 :
    ]
    for token in dict.fromkeys([int(slow.sum(axis=1).argmax()), len(slow) - 1]):
        if known:
            variances = (tolerance * known.values) ** 2
            lines = Lines.of_phases(angles.values[token], angles.variances[token])
            starts = likely_starts(lines, known.values, variances, _MAX_POSITION)
            yield known, token, next(iter(starts))
        elif found := fit_single_token(angles.values[token], angles.variances[token], tolerance):
            frequencies = Formula.plain(angles.window.pairs, found.theta, found.theta_sigma)
            yield frequencies, token, found.position


def _fit_rounded(
    angles: MeasuredAngles, guess: Frequencies, token: int, position: float
) -> Fit | None:
    radius = int(_POSITION_ERROR * abs(position)) + 3
    if len(angles.relative_positions) < 2 or position > _MAX_POSITION:
        return None
    starts = round(position) - angles.relative_positions[token] + np.arange(-radius, radius + 1)
    for rounding in _ROUNDINGS:
        fitting = _starts_of_pair(angles, 0, rounding, guess.inv_freq()[0], starts)
        if not 0 < len(fitting) <= _MAX_STARTS:
            continue
        for frequencies, exact in _refinements(angles, rounding, guess, fitting):
            fits = [Fit(frequencies, Convention(), (int(start),), rounding) for start in fitting]
            fits = [fit.with_ties_broken(angles) for fit in fits]
            fits = [fit for fit in fits if fit.matches(angles)]
            if fits and not replace(fits[0], rounding=Rounding(), tie_breaks=None).matches(angles):
                # A theta that was tuned to one start says nothing against the other starts.
                tuned = not exact and rounding.parts != ("frequencies",)
                tied = [fit.starts[0] for fit in fits] + (fitting.tolist() if tuned else [])
                return replace(fits[0], starts=tuple(dict.fromkeys(tied)))
    return None


def _starts_of_pair(
    angles: MeasuredAngles, pair: int, rounding: Rounding, frequency: float, starts: Array
) -> Array:
    """Those at which one pair's angles fit to 6 sigma. The first pair needs no theta."""
    for relative, value, variance in zip(
        angles.relative_positions, angles.values[:, pair], angles.variances[:, pair], strict=True
    ):
        predicted = rounding.angles(starts + relative, np.array(frequency))
        variance += float32_variance(predicted, np.array(frequency))
        starts = starts[wrap(value - predicted) ** 2 < 6**2 * variance]
        if len(starts) == 0:
            break
    return starts


def _refinements(
    angles: MeasuredAngles, rounding: Rounding, guess: Frequencies, starts: Array
) -> Iterator[tuple[Frequencies, bool]]:
    """Frequencies to try, and whether each is exact. Rounding magnifies any error of theta."""
    if not isinstance(guess, Formula):
        yield guess, True
        return
    radius = 5 * guess.sigma("theta") + _THETA_ERROR
    for theta in round_numbers(guess.theta, radius):
        yield Formula.plain(guess.pairs, theta), True

    exponents = np.arange(guess.pairs) / guess.pairs
    for start in starts if len(starts) <= _MAX_TUNED_STARTS else starts[[len(starts) // 2]]:
        low, high = np.log(guess.theta) - radius, np.log(guess.theta) + radius
        for tokens, count in (*_THETA_GRIDS, (len(angles.relative_positions), 17)):
            few = slice(None, None, -(-len(angles.relative_positions) // tokens))
            trials, step = np.linspace(low, high, count, retstep=True)
            inv_freq = np.exp(-trials[:, None, None] * exponents)
            predicted = rounding.angles(start + angles.relative_positions[few, None], inv_freq)
            squares = wrap(angles.values[few] - predicted) ** 2 / angles.variances[few]
            costs = np.log1p(squares).sum(axis=(1, 2))
            best = trials[costs <= costs.min() + 1e-9]  # rounding makes flat stretches
            low, high = best[0] - 1.5 * step, best[-1] + 1.5 * step
        yield Formula.plain(guess.pairs, np.exp(best[len(best) // 2]), (high - low) / 2), False


def _fit_uneven(angles: MeasuredAngles, guess: Frequencies, *_: float) -> Fit | None:
    fit = fit_token_positions(angles, guess, None)
    if fit is None or fit.token_positions is None:
        return None
    shown = ~np.isnan(fit.token_positions[:, 0])
    positions, relative = fit.token_positions[shown, 0], angles.relative_positions[shown]
    if (positions % 1).any():
        return None
    if np.ptp(positions - relative) == 0:
        return Fit(fit.frequencies, fit.convention, (int(positions[0] - relative[0]),))
    # Positions that are evenly spaced, but not by one, mean other frequencies.
    is_scaled = np.diff(positions) * np.ptp(relative) == np.diff(relative) * np.ptp(positions)
    return None if len(positions) > 2 and np.ptp(positions) and is_scaled.all() else fit


def fit_token_positions(
    angles: MeasuredAngles, guess: Frequencies, axes: Array | None
) -> Fit | None:
    """Finds each token's positions by themselves, and refines the frequencies with them."""
    fit = Fit(guess, Convention(), (0,), axes=axes).located(angles)
    positions = fit.positions(angles.relative_positions)[:, [0] if axes is None else axes]
    # Each frequency is the slope of a line through zero. Only whole positions are exact enough.
    inv_freq, weights = guess.inv_freq(), (positions % 1 == 0) / angles.variances
    information = (weights * positions**2).sum(axis=0) + _MIN_INFORMATION
    gradient = (weights * positions * wrap(angles.values - positions * inv_freq)).sum(axis=0)
    variances = len(positions) / information + (2 * FLOAT32_SIGMA * inv_freq) ** 2
    refined = guess.fitted(inv_freq + gradient / information, variances)
    fit = fit if refined is guess else replace(fit, frequencies=refined).located(angles)
    errors = wrap(angles.values - fit.angles(angles.relative_positions))
    costs = neg_log_likelihood(errors, angles.variances)
    beats_chance = costs.any() and (costs[costs != 0] < -DECISIVE_COST).all()
    # Positions that run backwards stand for the opposite sign of sin.
    direction = positions if axes is None else np.sign(np.diff(positions.round(), axis=0))
    return fit if beats_chance and direction.sum() >= 0 and fit.matches(angles) else None


def fit_reciprocal(angles: MeasuredAngles) -> Fit | None:
    """Frequencies that grow from 1 to theta. A slope shows one only up to whole revolutions."""
    lines, pairs = fit_lines(angles), angles.window.pairs
    if pairs < 4 or not lines.slopes[1] > 1 + 10 * np.sqrt(lines.slope_variances[1]):
        return None
    # Least squares for the log of the ratio between pairs. Each pair unwraps the next.
    growth, information = np.log(lines.slopes[1]), lines.slopes[1] ** 2 / lines.slope_variances[1]
    for pair in range(2, pairs):
        predicted = np.exp(pair * growth)
        variance = lines.slope_variances[pair] + float32_variance(predicted, predicted)
        if lines.bent[pair] or (pair * predicted) ** 2 / information > MAX_UNWRAP_SIGMA**2:
            break
        information += (pair * predicted) ** 2 / variance
        growth += wrap(lines.slopes[pair] - predicted) * pair * predicted / variance / information
    theta = float(np.exp(growth * pairs))
    for number in (*round_numbers(theta, 5 * pairs / np.sqrt(information) + _THETA_ERROR), theta):
        inv_freq, starts = number ** (np.arange(pairs) / pairs), np.arange(_RECIPROCAL_STARTS)
        for pair in range(3):
            starts = _starts_of_pair(angles, pair, Rounding(), inv_freq[pair], starts)
        frequencies = FrequencyList(inv_freq, keywords={"theta": 1 / number})
        fits = (Fit(frequencies, Convention(), (int(x),)) for x in starts[:_MAX_STARTS])
        if fitting := tuple(fit.starts[0] for fit in fits if fit.matches(angles)):
            return Fit(frequencies, Convention(), fitting)
    return None
