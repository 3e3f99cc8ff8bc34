"""Each pair's angle as a straight line in the position. Its slope is the pair's frequency."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ropekit._diagnosis.angles import Angles, float32_slack
from ropekit._diagnosis.numbers import TINY, TURN, Array, wrap

_SHORT_GAPS = 24
_MOST_TRIAL_SLOPES = 1 << 15
_SAFE_PHASE_ERROR = 0.6  # one standard deviation at which whole turns can still be counted


@dataclass(frozen=True)
class Lines:
    """One value per pair. ``phases`` hold at ``centres``, where they don't depend on the slopes."""

    slopes: Array
    slope_variances: Array
    phases: Array
    phase_variances: Array
    centres: Array
    straight: bool

    def _phase_error(self, start: int, frequencies: Array) -> tuple[Array, Array]:
        predicted = frequencies * (start + self.centres)
        variances = self.phase_variances + float32_slack(predicted, frequencies)
        return wrap(self.phases - predicted), variances

    def slope_squares(self, frequencies: Array) -> Array:
        return np.asarray((self.slopes - frequencies) ** 2 / self.slope_variances)

    def squares(self, start: int, frequencies: Array) -> Array:
        """The squared errors of all slopes and phases, in standard deviations."""
        error, variances = self._phase_error(start, frequencies)
        return np.concatenate([self.slope_squares(frequencies), error**2 / variances])

    def anchored(self, start: int, guess: Array, guess_variances: Array) -> tuple[Array, Array]:
        """Frequencies and their variances, given the first position.

        Every line passes through zero at position 0. That long lever sharpens a frequency, where
        the guess is good enough to count the whole turns in between.
        """
        lever = start + self.centres
        error, variances = self._phase_error(start, guess)
        countable = guess_variances * lever**2 < _SAFE_PHASE_ERROR**2
        weights = countable * lever / variances
        information = 1 / self.slope_variances + weights * lever
        pull = (self.slopes - guess) / self.slope_variances + weights * error
        return guess + pull / information, 1 / information


def acceptable(squares: Array) -> bool:
    return bool(squares.max() < 42 and squares.sum() < 1.5 * len(squares) + 16)


def fit_lines(angles: Angles) -> Lines:
    """Needs two different positions."""
    order = np.argsort(angles.steps, kind="stable")
    steps = angles.steps[order].astype(np.float64)
    values, weights = angles.values[order], 1 / angles.variances[order]

    slopes, origin = _rough_slopes(steps, values, weights)
    # Take in twice the tokens each round, so that the line so far unwraps their phases.
    nearest = np.argsort(np.abs(steps - origin), kind="stable")
    steps, values, weights = steps[nearest], values[nearest], weights[nearest]
    count = 4
    while True:
        count *= 2
        at, seen, weight = steps[:count, None], values[:count], weights[:count]
        total = weight.sum(axis=0)
        centres = (weight * at).sum(axis=0) / total
        levers = at - centres
        phases = np.angle((weight * np.exp(1j * (seen - slopes * levers))).sum(axis=0))
        errors = wrap(seen - slopes * levers - phases)
        leverage = (weight * levers**2).sum(axis=0) + TINY
        change = (weight * levers * errors).sum(axis=0) / leverage
        shift = (weight * errors).sum(axis=0) / total
        slopes, phases, errors = slopes + change, phases + shift, errors - change * levers - shift
        if count >= len(steps):
            break

    scatter = (weights * errors**2).sum(axis=0) / max(len(steps) - 2, 1)
    # A pair that hardly moves between tokens is rounded alike at each, and averaging gains nothing.
    travel = np.abs(slopes) * np.ptp(steps) / (2 * angles.noise.unit)
    repeats = 1 if angles.noise.level else len(steps) / np.clip(travel, 1, len(steps))
    inflation = np.maximum(scatter, repeats)
    # Float32 angles scatter by a fraction of one step, at the longest positions.
    bent = (scatter > 9) & (scatter * len(steps) / total > (0.2 * slopes) ** 2)
    straight = bool(bent.mean() < 0.2)
    # That scatter is a sawtooth, and a slow one passes for a slope.
    teeth = (np.sqrt(scatter * len(steps) / total) / (np.abs(slopes) + TINY))[scatter > 1.5]
    tilt = 3 * np.median(teeth) * slopes / np.ptp(steps) if len(teeth) > 1 and len(steps) > 8 else 0
    return Lines(
        slopes, inflation / leverage + tilt**2, phases, inflation / total, centres, straight
    )


def _rough_slopes(steps: Array, values: Array, weights: Array) -> tuple[Array, float]:
    """Slopes from the closest tokens alone, and a step at which tokens are that close."""
    gaps = np.diff(steps)
    short = np.argsort(np.where(gaps > 0, gaps, np.inf), kind="stable")[:_SHORT_GAPS]
    short = short[(gaps[short] > 0) & (gaps[short] <= 64 * gaps[short[0]])]
    trust = np.sqrt(np.minimum(np.minimum(weights[short], weights[short + 1]), 1e4))
    turns = trust * np.exp(1j * (values[short + 1] - values[short]))
    count = int(min(32 * gaps[short].max(), _MOST_TRIAL_SLOPES))
    trials = np.fft.fftfreq(count) * TURN
    agreement = (np.exp(-1j * trials[:, None] * gaps[short]) @ turns).real
    # Among slopes that the gaps can't tell apart, take the slowest.
    slopes = trials[(agreement * (1 - 1e-6 * np.abs(trials))[:, None]).argmax(axis=0)]
    lever = trust * gaps[short, None]
    errors = np.angle(turns * np.exp(-1j * slopes * gaps[short, None]))
    slopes = slopes + (lever * errors).sum(axis=0) / (lever * gaps[short, None]).sum(axis=0)
    return slopes, float(steps[short[0]])
