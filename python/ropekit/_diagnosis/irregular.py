"""Angles that don't grow evenly: something was rounded to 16 bits, or the positions jump."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from ropekit._diagnosis.angles import Angles
from ropekit._diagnosis.fit import CONVENTIONS, Convention, Fit, Rounding
from ropekit._diagnosis.ladder import climb
from ropekit._diagnosis.lines import Lines
from ropekit._diagnosis.numbers import ROUNDING_ERROR, Array, round_numbers, wrap
from ropekit._diagnosis.regular import DECISIVE
from ropekit._diagnosis.spectra import Formula, Listed, Spectrum
from ropekit._diagnosis.starts import likely_starts

_ROUNDINGS = [
    Rounding(dtype, parts)
    for count in (1, 2, 3)
    for parts in combinations(("positions", "angles", "frequencies"), count)
    for dtype in ("bfloat16", "float16")
]
_LAST_POSITION = 1 << 20
_MOST_STARTS = 512


def fit_irregular(angles: Angles, known: Listed | None) -> Fit | None:
    """Without known frequencies, this assumes that they are unscaled."""
    for search, tolerance in ((_fit_rounded, ROUNDING_ERROR["bfloat16"]), (_fit_strays, 3e-7)):
        for convention in CONVENTIONS:
            upright = convention.undo(angles)
            for spectrum, token, position in _footholds(upright, known, tolerance):
                if fit := search(upright, spectrum, token, position):
                    return replace(fit, convention=convention)
    return None


def _footholds(
    angles: Angles, known: Listed | None, tolerance: float
) -> Iterator[tuple[Spectrum, int, float]]:
    """A spectrum, a token, and that token's rough position."""
    slow = np.where(angles.variances < 0.01, np.abs(angles.values), 0)[
        :, -angles.window.pairs // 2 :
    ]
    for token in dict.fromkeys([int(slow.sum(axis=1).argmax()), len(slow) - 1]):
        if known:
            variances = (tolerance * known.values) ** 2
            starts = likely_starts(
                _one_token(angles, token), known.values, variances, _LAST_POSITION
            )
            yield known, token, next(iter(starts))
        elif ladder := climb(angles.values[token], angles.variances[token], tolerance):
            spectrum = Formula.plain(angles.window.pairs, ladder.theta, ladder.theta_spread)
            yield spectrum, token, ladder.position


def _one_token(angles: Angles, token: int) -> Lines:
    nothing = np.zeros(angles.window.pairs)
    return Lines(
        nothing, nothing + np.inf, angles.values[token], angles.variances[token], nothing, True
    )


def _fit_rounded(angles: Angles, guess: Spectrum, token: int, position: float) -> Fit | None:
    reach = int(0.03 * abs(position)) + 3
    if len(angles.steps) < 2 or position > _LAST_POSITION:
        return None
    starts = round(position) - angles.steps[token] + np.arange(-reach, reach + 1)
    for rounding in _ROUNDINGS:
        fitting = _starts_of_first_pair(angles, rounding, guess.frequencies()[0], starts)
        if not 0 < len(fitting) <= _MOST_STARTS:
            continue
        for spectrum, exact in _refinements(angles, rounding, guess, fitting):
            fits = [Fit(spectrum, Convention(), (int(start),), rounding) for start in fitting]
            fits = [fit.with_ties_broken(angles) for fit in fits]
            fits = [fit for fit in fits if fit.matches(angles)]
            if fits and not replace(fits[0], rounding=Rounding(), nudges=None).matches(angles):
                # A theta that was tuned to one start says nothing against the other starts.
                tuned = not exact and rounding.parts != ("frequencies",)
                tied = [fit.starts[0] for fit in fits] + (fitting.tolist() if tuned else [])
                return replace(fits[0], starts=tuple(dict.fromkeys(tied)))
    return None


def _starts_of_first_pair(
    angles: Angles, rounding: Rounding, frequency: float, starts: Array
) -> Array:
    """The first pair's frequency does not depend on theta."""
    for step, value, variance in zip(
        angles.steps, angles.values[:, 0], angles.variances[:, 0], strict=True
    ):
        predicted = rounding.angles(starts + step, np.array(frequency))
        starts = starts[wrap(value - predicted) ** 2 < 36 * (variance + (1e-7 * predicted) ** 2)]
        if len(starts) == 0:
            break
    return starts


def _refinements(
    angles: Angles, rounding: Rounding, guess: Spectrum, starts: Array
) -> Iterator[tuple[Spectrum, bool]]:
    """Spectra to try, and whether each is exact. Rounding magnifies the least error of theta."""
    if not isinstance(guess, Formula):
        yield guess, True
        return
    reach = 5 * guess.spread("theta") + 0.004
    for theta in round_numbers(guess.theta, reach):
        yield Formula.plain(guess.pairs, theta), True

    depth = np.arange(guess.pairs) / guess.pairs
    for start in starts if len(starts) <= 8 else starts[[len(starts) // 2]]:
        low, high = np.log(guess.theta) - reach, np.log(guess.theta) + reach
        for tokens, count in ((2, 129), (4, 33), (16, 17), (64, 17), (len(angles.steps), 17)):
            few = slice(None, None, -(-len(angles.steps) // tokens))
            trials, step = np.linspace(low, high, count, retstep=True)
            frequencies = np.exp(-trials[:, None, None] * depth)
            predicted = rounding.angles(start + angles.steps[few, None], frequencies)
            squares = wrap(angles.values[few] - predicted) ** 2 / angles.variances[few]
            costs = np.log1p(squares).sum(axis=(1, 2))
            best = trials[costs <= costs.min() + 1e-9]  # rounding makes flat stretches
            low, high = best[0] - 1.5 * step, best[-1] + 1.5 * step
        yield Formula.plain(guess.pairs, np.exp(best[len(best) // 2]), (high - low) / 2), False


def _fit_strays(angles: Angles, spectrum: Spectrum, token: int, position: float) -> Fit | None:
    """Finds each token's position by itself."""
    last = int(2 * abs(position) + np.ptp(angles.steps)) + 8192
    frequencies, variances = spectrum.frequencies(), spectrum.variances()
    positions = np.zeros_like(angles.steps)
    for index in range(len(positions)):
        if (angles.variances[index] > 1).all():  # a row of zeros
            positions[index] = positions[index - 1] + angles.steps[index] - angles.steps[index - 1]
            continue
        starts = likely_starts(_one_token(angles, index), frequencies, variances, last)
        (best, cost), *others = starts.items()
        if cost > -DECISIVE or (others and others[0][1] < cost + DECISIVE):
            return None
        positions[index] = best

    # The tokens together give each frequency, as the slope of a line through zero.
    lever = positions[:, None]
    information = (lever**2 / angles.variances).sum(axis=0) + 1e-6
    pull = (lever * wrap(angles.values - lever * frequencies) / angles.variances).sum(axis=0)
    floor = (2e-7 * frequencies) ** 2
    spectrum = spectrum.fitted(frequencies + pull / information, len(lever) / information + floor)
    strays = positions - positions[0] - angles.steps
    fit = Fit(spectrum, Convention(), (int(positions[0]),), strays=strays if strays.any() else None)
    return fit if fit.matches(angles) else None
