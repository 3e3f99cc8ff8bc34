"""Runs an answer through the engine, and compares every value."""

from __future__ import annotations

import numpy as np

from ropekit._diagnosis.angles import MAX_CHI_SQUARE, float32_variance, max_mean_chi_square
from ropekit._diagnosis.fit import Fit
from ropekit._diagnosis.numbers import TINY, Array
from ropekit._diagnosis.sample import Tensors

_MAP_ROWS = 256
_FLOAT32_RANGE = 1e-6, 1e9  # of the largest value, for its squares and their errors to fit
_MIN_VARIANCE = 1e-36


class ErrorMap:
    """The largest error by token and channel. Neighbouring tokens share a row."""

    def __init__(self, tokens: int, channels: int) -> None:
        self.tokens, self.rows = tokens, np.zeros((min(tokens, _MAP_ROWS), channels))

    @np.errstate(invalid="ignore")
    def add(self, tokens: Array, errors: Array) -> None:
        np.maximum.at(self.rows, tokens * len(self.rows) // self.tokens, abs(errors).max(axis=1))


def predict(fit: Fit) -> Array:
    """What the fit makes of its sample's first tensor."""
    measured, angles = fit.measured, fit.measured.sign * fit.angles()
    cos, sin = measured.amplitude() * np.cos(angles), measured.amplitude() * np.sin(angles)
    tables = (sin, cos) if measured.swapped else (cos, sin)
    return measured.window.rotate(measured.sample.before, *tables)


def chi_square(fit: Fit, predicted: Array) -> Array:
    """Of each value, with a variance that follows its pair's length."""
    sample, window, noise = fit.measured.sample, fit.measured.window, fit.measured.noise
    gain = np.full((len(predicted), window.pairs), fit.measured.amplitude() ** 2)
    power = window.pair_sums(sample.before**2, gain, gain)
    angle_variances = np.zeros((len(power), 1, sample.head_dim), power.dtype)
    of_pairs = float32_variance(fit.angles(), fit.frequencies.inv_freq())
    angle_variances[:, 0, window.output_channels()] = of_pairs[:, None]
    if noise.level or noise.rounded_midway:
        variances = noise.variance(2 * power, power) + angle_variances * power + _MIN_VARIANCE
    else:  # the same in fewer passes, for large files
        floor = float(noise.rounding(np.zeros(()))) + _MIN_VARIANCE
        variances = (2 * noise.sigma**2 + angle_variances) * power + floor
    return np.asarray((sample.after - predicted) ** 2 / variances)


class Comparison:
    """A chi-square test on each value of the tensors, and on the mean of each row."""

    def __init__(self, tensors: Tensors, fit: Fit) -> None:
        _, tokens, heads, channels = tensors.before.shape
        self.wrong_rows = np.zeros((tokens, heads), bool)  # in sequence 0
        self.wrong_channels = np.zeros(channels, bool)
        self.unrotated = np.zeros((tokens, heads), bool)  # rows that should have changed
        self.at_origin = np.zeros(tokens, bool)  # tokens that have only angles of 0
        self.error_map = ErrorMap(tokens, channels)
        self.other_sequences: set[int] = set()  # that the answer does not fit
        self.non_finite_rows, self.squared_error, self.squared_size = 0, 0.0, TINY
        fits_float32 = _FLOAT32_RANGE[0] < abs(fit.measured.sample.after).max() < _FLOAT32_RANGE[1]
        for chunk in tensors.chunks(np.float32 if fits_float32 else np.float64):
            self._add(fit.for_tokens(chunk))

    @np.errstate(over="ignore", invalid="ignore")
    def _add(self, fit: Fit) -> None:
        chunk, predicted = fit.measured.sample, predict(fit)
        squares, errors = chi_square(fit, predicted), chunk.after - predicted
        wrong = ~(squares < MAX_CHI_SQUARE)
        wrong[squares.mean(axis=2) > max_mean_chi_square(chunk.head_dim // 2)] = True
        if wrong.any():
            unrotated = wrong.any(axis=2) & ~chunk.changed.any(axis=2)
            self.unrotated[chunk.tokens] |= unrotated
            wrong[unrotated] = errors[unrotated] = 0
        if chunk.sequence and (wrong.any() or chunk.non_finite_rows):
            self.other_sequences.add(chunk.sequence)
            return
        if wrong.any():
            self.wrong_rows[chunk.tokens] = wrong.any(axis=2)
            self.wrong_channels |= wrong.any(axis=(0, 1))
            self.error_map.add(chunk.tokens, errors)
        if fit.token_positions is not None:
            self.at_origin[chunk.tokens] |= ~chunk.changed.any(axis=(1, 2))
        self.non_finite_rows += chunk.non_finite_rows
        self.squared_error += float(np.vdot(errors, errors))
        self.squared_size += float(np.vdot(chunk.after, chunk.after))
