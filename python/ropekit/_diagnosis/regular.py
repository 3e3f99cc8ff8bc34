"""Frequencies and a first position, for angles that are linear in the position.

The simplest formula that fits is the answer. The slopes suggest the formula and a few
starts; the phases then test each start, and refine the formula.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from ropekit._diagnosis.angles import MeasuredAngles
from ropekit._diagnosis.fit import Fit
from ropekit._diagnosis.frequencies import RAMPS, Frequencies, FrequencyList, fit_formula
from ropekit._diagnosis.lines import Lines, fit_lines, passes_chi_square
from ropekit._diagnosis.positions import likely_starts, neg_log_prior

_STARTS_TRIED = 24
_RAMP_GUESSES = 4
DECISIVE_COST = 12  # a likelihood ratio of 400, which settles a choice
_SIGN_PAIRS, _SIGN_SIGMAS = 8, 8  # the first pairs' slopes, in sigmas, must add up to this
_PLAIN_SIGMAS = 300  # a pair this far from angle 0 would leave its slower neighbour visible
_MAX_BENT_SHARE = 0.2  # of the pairs
_MIN_TOKENS_FOR_LIST = 4
_MAX_REFINEMENTS = 6
_HOPELESS_CHI_SQUARE = 100  # a mean


class RegularSearch:
    def __init__(self, angles: MeasuredAngles) -> None:
        self.angles, self.lines = angles, fit_lines(angles)

    @classmethod
    def under_likely_conventions(cls, angles: MeasuredAngles) -> list[RegularSearch]:
        lines = fit_lines(angles)
        evidence = (lines.slopes / np.sqrt(lines.slope_variances))[:_SIGN_PAIRS].sum()
        if lines.bent.mean() >= _MAX_BENT_SHARE or abs(evidence) < _SIGN_SIGMAS:
            return []
        sign = 1 if evidence > 0 else -1
        return [cls(angles.under(sign, swapped=False)), cls(angles.under(-sign, swapped=True))]

    @cached_property
    def _starts_by_slopes(self) -> dict[int, float]:
        return likely_starts(self.lines, self.lines.slopes, self.lines.slope_variances)

    def given(self, frequencies: Frequencies) -> Fit | None:
        """The fit of frequencies that are known, or that the slopes have suggested."""
        if not passes_chi_square(self.lines.slope_chi_square(frequencies.inv_freq())):
            return None
        starts = likely_starts(self.lines, frequencies.inv_freq(), frequencies.variances())
        tried = _close_to_best(starts, 2 * DECISIVE_COST)[:_STARTS_TRIED]
        return self._best(dict.fromkeys(tried, frequencies))

    def formula(self, kind: str, rotated_pairs: int | None = None) -> Fit | None:
        guess = fit_formula(kind, self.lines.slopes, self.lines.slope_variances, rotated_pairs)
        # The phases show only position / factor, so an exact position needs an exact factor. The
        # nearest half is tried first, if it is within 3 sigma and its neighbours ten times as far.
        factor, sigma = guess.value("factor"), guess.sigma("factor")
        nearest = round(2 * factor) / 2
        is_round = kind == "linear" and abs(nearest / factor - 1) < 3 * sigma < 0.05 / factor
        return (self.given(guess.fixed(factor=nearest)) if is_round else None) or self.given(guess)

    def proportional(self) -> Fit | None:
        """The pairs stop all at once. So might a steep ramp seem to, if they were slow already."""
        angles, moving = self.angles, np.flatnonzero(self.angles.rotated_pairs())
        count = int(moving[-1]) + 1 if len(moving) else 0
        if not 0 < count < angles.window.pairs:
            return None
        is_still = not angles.sample.changed[..., angles.window.output_channels()[:, count:]].any()
        is_plain = (angles.values**2 / angles.variances)[:, count - 1].sum() > _PLAIN_SIGMAS**2
        return self.formula("proportional", count) if is_still or is_plain else None

    def ramp(self) -> Fit | None:
        """Slow pairs' slopes may be too uncertain to show a ramp, so each start guesses its own."""
        lines, fits = self.lines, []
        starts = _close_to_best(self._starts_by_slopes)[:_RAMP_GUESSES]
        slopes = {x: lines.through_origin(x, lines.slopes, lines.slope_variances) for x in starts}
        for kind in RAMPS:
            guesses = {start: fit_formula(kind, *slopes[start]) for start in starts}
            guessed = self._best(guesses)
            fit = (guessed if len(starts) == 1 else None) or self.formula(kind) or guessed
            # At late positions, a free ramp may be too uncertain to unwrap the pairs inside it.
            usual = (dict.fromkeys(starts, x) for x, _ in guesses[starts[0]].usual_ramps())
            if fit := fit or next(filter(None, map(self._best, usual)), None):
                fits.append(fit)
        if len(fits) < 2:
            return fits[0] if fits else None
        either = tuple(dict.fromkeys(fits[0].starts + fits[1].starts))
        alternative = fits[1].frequencies if fits[0].starts[0] == fits[1].starts[0] else None
        return replace(fits[0], starts=either, alternative=alternative)

    def listed(self) -> Fit | None:
        """A frequency of its own for each pair. Any two tokens would fit that, so it needs more."""
        gaps, lines = np.diff(np.unique(self.angles.relative_positions)), self.lines
        starts = _close_to_best(self._starts_by_slopes)
        beats_chance = self._starts_by_slopes[starts[0]] < -2 * DECISIVE_COST
        if len(gaps) + 1 < _MIN_TOKENS_FOR_LIST or np.gcd.reduce(gaps) > 1 or not beats_chance:
            return None
        inv_freq, _ = lines.through_origin(starts[0], lines.slopes, 0 * lines.slope_variances)
        fit = Fit(self.angles, FrequencyList(inv_freq, lines.slope_variances), tuple(starts))
        return fit if fit.matches() else None

    def _best(self, guesses: Mapping[int, Frequencies]) -> Fit | None:
        """Of a guess for each start."""
        fits, costs = {}, {}
        for start, guess in guesses.items():
            fit = Fit(self.angles, refine(guess, self.lines, start), (start,), lines=self.lines)
            squares = self.lines.chi_square(start, fit.frequencies.inv_freq())
            if passes_chi_square(squares) and fit.matches():
                fits[start], costs[start] = fit, float(squares.sum() + neg_log_prior(start))
        starts = _close_to_best(costs)
        return replace(fits[starts[0]], starts=tuple(starts)) if starts else None


def refine(frequencies: Frequencies, lines: Lines, start: int) -> Frequencies:
    """Refits to the phases. Each round's better fit unwraps more pairs."""
    known = np.full_like(lines.slopes, np.inf)
    for _ in range(_MAX_REFINEMENTS):
        guess = frequencies.inv_freq(), frequencies.variances()
        measured, variances = lines.through_origin(start, *guess)
        if (variances > 0.9 * known).all():  # no pair gained much
            break
        frequencies, known = frequencies.fitted(measured, variances), variances
        if ((frequencies.inv_freq() - measured) ** 2 / variances).mean() > _HOPELESS_CHI_SQUARE:
            break
    return frequencies


def _close_to_best(costs: dict[int, float], margin: float = DECISIVE_COST) -> list[int]:
    ranked = sorted(costs, key=costs.__getitem__)
    return [start for start in ranked if costs[start] < costs[ranked[0]] + margin]
