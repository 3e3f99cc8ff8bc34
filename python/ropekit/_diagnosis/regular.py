"""Frequencies and a first position, for angles that grow evenly from token to token.

The simplest formula that fits is the answer. The slopes suggest the formula and a few first
positions; the phases then test each of those positions, and sharpen the formula.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from ropekit._diagnosis.angles import Angles
from ropekit._diagnosis.fit import Convention, Fit
from ropekit._diagnosis.lines import Lines, acceptable, fit_lines
from ropekit._diagnosis.spectra import RAMPS, Formula, Listed, Spectrum, fit_formula
from ropekit._diagnosis.starts import likely_starts, rarity

_STARTS_TRIED = 24
_RAMP_GUESSES = 4
DECISIVE = 12  # the difference in -2 log likelihood that settles a choice


class Regular:
    """The search under one convention."""

    def __init__(self, angles: Angles, convention: Convention) -> None:
        self.angles, self.convention = angles, convention
        self.lines = fit_lines(convention.undo(angles))

    @classmethod
    def under_likely_conventions(cls, angles: Angles) -> list[Regular]:
        if np.ptp(angles.steps) == 0:
            return []
        lines = fit_lines(angles)
        evidence = (lines.slopes / np.sqrt(lines.slope_variances))[:8].sum()
        if not lines.straight or abs(evidence) < 8:
            return []
        sign = 1 if evidence > 0 else -1
        return [cls(angles, Convention(sign)), cls(angles, Convention(-sign, swapped=True))]

    @cached_property
    def _starts_by_slopes(self) -> dict[int, float]:
        return likely_starts(self.lines, self.lines.slopes, self.lines.slope_variances)

    def given(self, spectrum: Spectrum) -> Fit | None:
        """The fit of a spectrum that is known, or that the slopes have suggested."""
        if not acceptable(self.lines.slope_squares(spectrum.frequencies())):
            return None
        starts = likely_starts(self.lines, spectrum.frequencies(), spectrum.variances())
        tried = _close_to_best(starts, 2 * DECISIVE)[:_STARTS_TRIED]
        return self._best([(start, spectrum) for start in tried])

    def formula(self, kind: str, turning: int | None = None) -> Fit | None:
        spectrum = fit_formula(kind, self.lines.slopes, self.lines.slope_variances, turning)
        return next(filter(None, map(self.given, _with_round_factor_first(spectrum))), None)

    def ramp(self) -> Fit | None:
        """Slow pairs' slopes may be too vague to show a ramp, so each start guesses its own."""
        lines, fits = self.lines, []
        for kind in RAMPS:
            trials: list[tuple[int, Spectrum]] = [
                (
                    start,
                    fit_formula(kind, *lines.anchored(start, lines.slopes, lines.slope_variances)),
                )
                for start in _close_to_best(self._starts_by_slopes)[:_RAMP_GUESSES]
            ]
            guessed = self._best(trials)
            if fit := (guessed if len(trials) == 1 else None) or self.formula(kind) or guessed:
                fits.append(fit)
        if len(fits) == 2:
            starts = tuple(dict.fromkeys(fits[0].starts + fits[1].starts))
            rival = fits[1].spectrum if fits[0].starts[0] == fits[1].starts[0] else None
            return replace(fits[0], starts=starts, rival=rival)
        return fits[0] if fits else None

    def listed(self) -> Fit | None:
        """A frequency of its own for each pair. Any two tokens would fit that, so it needs more."""
        steps, lines = np.unique(self.angles.steps), self.lines
        starts = _close_to_best(self._starts_by_slopes)
        beats_chance = self._starts_by_slopes[starts[0]] < -2 * DECISIVE
        if len(steps) < 4 or np.gcd.reduce(np.diff(steps)) > 1 or not beats_chance:
            return None
        frequencies, _ = lines.anchored(starts[0], lines.slopes, 0 * lines.slope_variances)
        spectrum = Listed(frequencies, lines.slope_variances)
        fit = Fit(spectrum, self.convention, tuple(starts), lines=lines)
        return fit if fit.matches(self.angles) else None

    def _best(self, trials: list[tuple[int, Spectrum]]) -> Fit | None:
        fits, costs = {}, {}
        for start, guess in trials:
            spectrum = sharpen(guess, self.lines, start)
            squares = self.lines.squares(start, spectrum.frequencies())
            fit = Fit(spectrum, self.convention, (start,), lines=self.lines)
            if acceptable(squares) and fit.matches(self.angles):
                fits[start], costs[start] = fit, float(squares.sum() + rarity(start))
        if not fits:
            return None
        starts = _close_to_best(costs)
        return replace(fits[starts[0]], starts=tuple(starts))


def sharpen(spectrum: Spectrum, lines: Lines, start: int) -> Spectrum:
    """Refits to the phases. Each round's better fit counts the whole turns of more pairs."""
    known = np.full_like(lines.slopes, np.inf)
    for _ in range(6):
        measured, variances = lines.anchored(start, spectrum.frequencies(), spectrum.variances())
        if (variances > 0.9 * known).all():
            break
        spectrum, known = spectrum.fitted(measured, variances), variances
        if ((spectrum.frequencies() - measured) ** 2 / variances).mean() > 100:
            break
    return spectrum


def _close_to_best(costs: dict[int, float], margin: float = DECISIVE) -> list[int]:
    ranked = sorted(costs, key=costs.__getitem__)
    return [start for start in ranked if costs[start] < costs[ranked[0]] + margin]


def _with_round_factor_first(spectrum: Formula) -> Iterator[Formula]:
    """The phases show only position / factor, so an exact position needs an exact factor."""
    if spectrum.kind == "linear":
        factor, spread = spectrum.value("factor"), spectrum.spread("factor")
        nearest = round(2 * factor) / 2
        if abs(nearest / factor - 1) < 3 * spread < 0.05 / factor:
            yield spectrum.pinned(factor=nearest)
    yield spectrum
