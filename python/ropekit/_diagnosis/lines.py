"""Fits a straight line to each pair's angle against the position. Its slope is the frequency."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ropekit._diagnosis.angles import UNKNOWN_VARIANCE, MeasuredAngles, float32_variance
from ropekit._diagnosis.numbers import TINY, TWO_PI, Array, wrap

MAX_UNWRAP_SIGMA = 0.6  # radians. A prediction this good misses by half a revolution at 5 sigma.
_SHORT_GAPS = 24  # how many of the gaps between tokens give the first guess of a slope
_MAX_GAP_RATIO = 64  # between the longest of those and the shortest
_TRIALS_PER_POSITION, _MAX_TRIAL_SLOPES = 32, 1 << 15
_MAX_TRIAL_WEIGHT = 1e4  # so that one precise token can't outvote the rest
_MAX_POSITION_SCATTER = 0.2  # what float32 angles amount to, at the longest positions


class Lines(NamedTuple):
    """One value per pair. ``phases`` hold at ``centres``, where they don't depend on the slopes."""

    slopes: Array
    slope_variances: Array
    phases: Array
    phase_variances: Array
    centres: Array
    bent: Array  # whether the angles stray from the line

    @classmethod
    def of_phases(cls, phases: Array, variances: Array, position: float = 0) -> Lines:
        """For tokens at one position, which show no slope."""
        zeros = np.zeros_like(phases)
        return cls(zeros, zeros + 1 / TINY, phases, variances, zeros + position, zeros > 0)

    def _phase_error(self, start: int, inv_freq: Array) -> tuple[Array, Array]:
        predicted = inv_freq * (start + self.centres)
        variances = self.phase_variances + float32_variance(predicted, inv_freq)
        return wrap(self.phases - predicted), variances

    def slope_chi_square(self, inv_freq: Array) -> Array:
        return np.asarray((self.slopes - inv_freq) ** 2 / self.slope_variances)

    def chi_square(self, start: int, inv_freq: Array) -> Array:
        """Of all slopes and phases."""
        error, variances = self._phase_error(start, inv_freq)
        return np.concatenate([self.slope_chi_square(inv_freq), error**2 / variances])

    def through_origin(
        self, start: int, guess: Array, guess_variances: Array
    ) -> tuple[Array, Array]:
        """Frequencies and their variances, given the start.

        Every angle is 0 at position 0. That distant point makes a slope far more precise, if the
        guess is good enough to count the revolutions in between.
        """
        positions = start + self.centres
        error, variances = self._phase_error(start, guess)
        unwrapped = guess_variances * positions**2 < MAX_UNWRAP_SIGMA**2
        weights = unwrapped * positions / variances
        information = 1 / self.slope_variances + weights * positions
        gradient = (self.slopes - guess) / self.slope_variances + weights * error
        return guess + gradient / information, 1 / information


def passes_chi_square(squares: Array) -> bool:
    """A chi-square test: no residual above 6.5 sigma, and the sum near its degrees of freedom."""
    max_residual, variance_margin, chance_margin = 6.5, 1.5, 16
    max_sum = variance_margin * len(squares) + chance_margin
    return bool(squares.max() < max_residual**2 and squares.sum() < max_sum)


def fit_lines(angles: MeasuredAngles) -> Lines:
    """Weighted least squares."""
    order = np.argsort(angles.relative_positions, kind="stable")
    shows_angle = angles.variances.min(axis=1) < UNKNOWN_VARIANCE
    order = order[shows_angle[order] | ~shows_angle.any()]
    positions = angles.relative_positions[order].astype(np.float64)
    values, weights = angles.values[order], 1 / angles.variances[order]
    tokens, span = len(positions), np.ptp(positions)
    if span == 0:
        phases = np.angle((weights * np.exp(1j * values)).sum(axis=0))
        return Lines.of_phases(phases, tokens / weights.sum(axis=0), positions[0])

    slopes, origin = _rough_slopes(positions, values, weights)
    # Take in twice the tokens each round, so that the line so far unwraps their phases.
    nearest = np.argsort(np.abs(positions - origin), kind="stable")
    positions, values, weights = positions[nearest], values[nearest], weights[nearest]
    count = max(4, int((positions == origin).sum()))
    while True:
        count *= 2
        at, seen, weight = positions[:count, None], values[:count], weights[:count]
        total = weight.sum(axis=0)
        centres = (weight * at).sum(axis=0) / total
        centred = at - centres
        phases = np.angle((weight * np.exp(1j * (seen - slopes * centred))).sum(axis=0))
        errors = wrap(seen - slopes * centred - phases)
        information = (weight * centred**2).sum(axis=0) + TINY
        change = (weight * centred * errors).sum(axis=0) / information
        shift = (weight * errors).sum(axis=0) / total
        slopes, phases, errors = slopes + change, phases + shift, errors - change * centred - shift
        if count >= tokens:
            break

    mean_chi_square = (weights * errors**2).sum(axis=0) / max(tokens - 2, 1)
    # A pair that hardly moves between tokens is rounded alike at each, and averaging gains nothing.
    distinct_angles = np.clip(abs(slopes) * span / (2 * angles.noise.sigma), 1, len(set(positions)))
    inflation = np.maximum(mean_chi_square, 1 if angles.noise.level else tokens / distinct_angles)
    position_scatter = np.sqrt(mean_chi_square * tokens / total) / (np.abs(slopes) + TINY)
    bent = (mean_chi_square > 3**2) & (position_scatter > _MAX_POSITION_SCATTER)
    # The rounding error of float32 angles is a sawtooth in the position. A slow one tilts the line.
    sawtooth = position_scatter[mean_chi_square > 1.5]
    is_one_sequence = len(set(positions)) == tokens > 8  # on a grid, other axes make the scatter
    tilt = 3 * np.median(sawtooth) * slopes / span if len(sawtooth) > 1 and is_one_sequence else 0
    slope_variances = inflation / information + tilt**2
    return Lines(slopes, slope_variances, phases, inflation / total, centres, bent)


def _rough_slopes(positions: Array, values: Array, weights: Array) -> tuple[Array, float]:
    """A periodogram over the closest tokens alone, and a position at which they are that close."""
    gaps = np.diff(positions)
    short = np.argsort(np.where(gaps > 0, gaps, np.inf), kind="stable")[:_SHORT_GAPS]
    short = short[(gaps[short] > 0) & (gaps[short] <= _MAX_GAP_RATIO * gaps[short[0]])]
    gaps = gaps[short]
    weight = np.sqrt(np.minimum(np.minimum(weights[short], weights[short + 1]), _MAX_TRIAL_WEIGHT))
    increments = weight * np.exp(1j * (values[short + 1] - values[short]))
    count = int(min(_TRIALS_PER_POSITION * max(gaps.max(), 1), _MAX_TRIAL_SLOPES))
    trials = TWO_PI * np.fft.fftfreq(count)
    if np.allclose(gaps, gaps[0]):  # faster slopes are then aliases
        trials = trials[abs(trials) * gaps[0] <= np.pi + 1e-9]
    agreement = (np.exp(-1j * trials[:, None] * gaps) @ increments).real
    # Among aliases, take the slowest.
    slopes = trials[(agreement * (1 - 1e-6 * np.abs(trials))[:, None]).argmax(axis=0)]
    weighted_gaps = weight * gaps[:, None]
    errors = np.angle(increments * np.exp(-1j * slopes * gaps[:, None]))
    slopes += (weighted_gaps * errors).sum(axis=0) / (weighted_gaps * gaps[:, None]).sum(axis=0)
    return slopes, float(positions[short[0]])
