"""Angles that are not linear: something was rounded to 16 bits, or the positions jump."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from ropekit._diagnosis.angles import FLOAT32_SIGMA, MeasuredAngles
from ropekit._diagnosis.fit import CONVENTIONS, Convention, Fit, Rounding
from ropekit._diagnosis.frequencies import Formula, Frequencies, FrequencyList
from ropekit._diagnosis.lines import Lines
from ropekit._diagnosis.numbers import ROUNDING_ERROR, Array, round_numbers, wrap
from ropekit._diagnosis.positions import likely_starts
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
_POSITION_MARGIN = 8192


def fit_irregular(angles: MeasuredAngles, known: FrequencyList | None) -> Fit | None:
    """Without known frequencies, this assumes that they are unscaled."""
    for search, tolerance in (
        (_fit_rounded, ROUNDING_ERROR["bfloat16"]),
        (_fit_each_position, 3 * FLOAT32_SIGMA),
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
            starts = likely_starts(
                _one_token(angles, token), known.values, variances, _MAX_POSITION
            )
            yield known, token, next(iter(starts))
        elif found := fit_single_token(angles.values[token], angles.variances[token], tolerance):
            frequencies = Formula.plain(angles.window.pairs, found.theta, found.theta_sigma)
            yield frequencies, token, found.position


def _one_token(angles: MeasuredAngles, token: int) -> Lines:
    nothing = np.zeros(angles.window.pairs)
    return Lines(
        nothing, nothing + np.inf, angles.values[token], angles.variances[token], nothing, True
    )


def _fit_rounded(
    angles: MeasuredAngles, guess: Frequencies, token: int, position: float
) -> Fit | None:
    radius = int(_POSITION_ERROR * abs(position)) + 3
    if len(angles.relative_positions) < 2 or position > _MAX_POSITION:
        return None
    starts = round(position) - angles.relative_positions[token] + np.arange(-radius, radius + 1)
    for rounding in _ROUNDINGS:
        fitting = _starts_of_first_pair(angles, rounding, guess.inv_freq()[0], starts)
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


def _starts_of_first_pair(
    angles: MeasuredAngles, rounding: Rounding, frequency: float, starts: Array
) -> Array:
    """The first pair does not depend on theta. Its angles must fit to 6 sigma."""
    for relative, value, variance in zip(
        angles.relative_positions, angles.values[:, 0], angles.variances[:, 0], strict=True
    ):
        predicted = rounding.angles(starts + relative, np.array(frequency))
        starts = starts[
            wrap(value - predicted) ** 2 < 6**2 * (variance + (FLOAT32_SIGMA * predicted) ** 2)
        ]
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


def _fit_each_position(
    angles: MeasuredAngles, frequencies: Frequencies, token: int, position: float
) -> Fit | None:
    """Finds each token's position by itself."""
    last = int(2 * abs(position) + np.ptp(angles.relative_positions)) + _POSITION_MARGIN
    inv_freq, variances = frequencies.inv_freq(), frequencies.variances()
    positions = np.zeros_like(angles.relative_positions)
    for index in range(len(positions)):
        if (angles.variances[index] > 1).all():  # a row of zeros
            positions[index] = (
                positions[index - 1]
                + angles.relative_positions[index]
                - angles.relative_positions[index - 1]
            )
            continue
        starts = likely_starts(_one_token(angles, index), inv_freq, variances, last)
        (best, cost), *others = starts.items()
        if cost > -DECISIVE_COST or (others and others[0][1] < cost + DECISIVE_COST):
            return None
        positions[index] = best

    # The tokens together give each frequency, as the slope of a line through zero.
    column = positions[:, None]
    information = (column**2 / angles.variances).sum(axis=0) + 1e-6
    gradient = (column * wrap(angles.values - column * inv_freq) / angles.variances).sum(axis=0)
    floor = (2 * FLOAT32_SIGMA * inv_freq) ** 2
    frequencies = frequencies.fitted(
        inv_freq + gradient / information, len(column) / information + floor
    )
    position_errors = positions - positions[0] - angles.relative_positions
    fit = Fit(
        frequencies,
        Convention(),
        (int(positions[0]),),
        position_errors=position_errors if position_errors.any() else None,
    )
    return fit if fit.matches(angles) else None
