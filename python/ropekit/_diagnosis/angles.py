"""Measures each pair's angle at each token, and its variance.

A rounding error is proportional to the value. So a small value beside a large partner reveals an
angle far below the type's precision, and weighted least squares finds slow pairs even in bfloat16.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ropekit._diagnosis.numbers import ROUNDING_ERROR, TINY, Array, wrap
from ropekit._diagnosis.sample import Sample
from ropekit._diagnosis.windows import Window, as_complex

UNKNOWN_VARIANCE = 1e6  # of an angle that the data does not show
FLOAT32_SIGMA = 1e-7  # relative, of a value after one or two float32 operations
MAX_CHI_SQUARE = 8**2  # of one among millions of values
_MAX_ANGLE_SIGMA = 0.25  # radians. Beyond it, the error is no longer nearly Gaussian.
_SIGMA_PER_ROUNDING_ERROR = 0.6  # allows for rounded inputs, tables and products
_NOISE_SHAPES = ("even", "by value", "by pair", "by channel")
_NOISE_VALUES = 1 << 14  # enough to estimate the noise from
_NOISE_MARGIN = 1.5  # on its estimated variance
_MAX_HEAD_SCATTER = 3**2  # mean chi-square of the heads about their common angle


def float32_variance(angles: Array, inv_freq: Array) -> Array:
    """What float32 angles add. A power errs in proportion to its logarithm, so slow pairs more."""
    return np.asarray((FLOAT32_SIGMA * angles * (1 - np.log(np.clip(inv_freq, 1e-12, 1)))) ** 2)


@dataclass(frozen=True)
class Noise:
    """What may separate a value from the exact rotation: rounding, and perhaps something more."""

    precision: str
    shape: str = "even"  # what the variance beyond rounding is proportional to
    level: float = 0.0  # the factor of that proportion

    @property
    def sigma(self) -> float:
        """Relative. A precision finer than float16's would settle nothing more."""
        error = max(ROUNDING_ERROR[self.precision], ROUNDING_ERROR["float16"])
        return _SIGMA_PER_ROUNDING_ERROR * error

    def rounding(self, terms: Array) -> Array:
        subnormal = 2.0**-24 if self.precision == "float16" else 1e-30
        return np.asarray(self.sigma**2 * terms + subnormal**2)

    def profile(self, terms: Array, power: Array) -> Array:
        if self.shape == "by channel":
            return np.broadcast_to(power.mean(axis=(0, 1)), power.shape)
        return {"even": np.ones_like(terms), "by value": terms, "by pair": power}[self.shape]

    def variance(self, terms: Array, power: Array) -> Array:
        """``terms`` sums the squares of a value and its two products; ``power`` is its pair's."""
        extra = self.level * self.profile(terms, power) if self.level else 0
        return np.asarray(self.rounding(terms) + extra)


@dataclass(frozen=True)
class MeasuredAngles:
    window: Window
    relative_positions: Array  # [tokens]
    values: Array  # [tokens, pairs]
    variances: Array
    amplitudes: Array  # [pairs]
    amplitude_variances: Array
    noise: Noise
    length_error: float  # a typical pair's change in length, as a share of its length
    heads_agree: bool

    def rotated_pairs(self) -> Array:
        """A chi-square test against an angle of 0: on the mean, or 7 sigma at one token."""
        squares = self.values**2 / self.variances
        on_average = squares.mean(axis=0) > 3 + 30 / len(squares)
        return np.asarray(on_average | (squares > 7**2).any(axis=0))

    def amplitude_outliers(self, amplitude: float) -> Array:
        """The pairs that miss an amplitude by 6 sigma, plus what rounded tables can explain."""
        allowed = 3 * self.noise.sigma * amplitude + 6 * np.sqrt(self.amplitude_variances)
        return np.asarray(np.abs(self.amplitudes - amplitude) > allowed)

    def amplitude(self) -> float:
        """The weighted mean, or exactly 1 if that is within 4 sigma."""
        weights = 1 / (self.amplitude_variances + self.noise.sigma**2)
        value = float(np.average(self.amplitudes, weights=weights))
        sigma = float(np.sum(1 / (self.amplitude_variances + TINY))) ** -0.5
        truncation = 1.5 * self.noise.sigma  # cutting to 16 bits, not rounding, shrinks values
        return 1.0 if abs(value - 1) < truncation + 4 * sigma else value

    def chi_square(self, predicted: Array, inv_freq: Array) -> Array:
        variances = self.variances + float32_variance(predicted, inv_freq)
        return np.asarray(wrap(self.values - predicted) ** 2 / variances)

    def match(self, predicted: Array, inv_freq: Array) -> bool:
        """A chi-square test on each angle, and on the mean of each pair and of each token."""
        squares = self.chi_square(predicted, inv_freq)
        means = (squares.mean(axis=a).max() < max_mean_chi_square(squares.shape[a]) for a in (0, 1))
        return bool(squares.max() < MAX_CHI_SQUARE and all(means))


def max_mean_chi_square(count: int) -> float:
    """It is 1 in theory. This allows variances 2.5 times too small, and 5 sigma of chance."""
    return 2.5 + 5**2 / count


def measure(sample: Sample, window: Window) -> MeasuredAngles:
    x, y = as_complex(sample, window)
    energy = (np.abs(x) ** 2).sum(axis=(0, 1)) + TINY
    correlation = (x.conj() * y).sum(axis=1)
    amplitudes, angles = np.abs(correlation).sum(axis=0) / energy, np.angle(correlation)

    # A change in length can't come from the angle, so it shows the noise alone.
    length_changes = np.abs(y) - np.abs(x * y).sum(axis=(0, 1)) / energy * np.abs(x)
    shares = (length_changes**2).sum(axis=(0, 1)) / ((np.abs(y) ** 2).sum(axis=(0, 1)) + TINY)
    noise = _estimate_noise(sample.precision, x, y, length_changes)

    scaled = x * amplitudes
    power = np.abs(scaled) ** 2
    for _ in range(2):  # Gauss-Newton, with each channel weighted by its own variance
        rotation = np.exp(1j * angles)[:, None]
        expected = scaled * rotation
        first, second = (noise.variance(terms, power) for terms in _terms(scaled, rotation))
        error, tangent = y - expected, 1j * expected
        information = (tangent.real**2 / first + tangent.imag**2 / second).sum(axis=1)
        information += 1 / UNKNOWN_VARIANCE
        gradient = error.real * tangent.real / first + error.imag * tangent.imag / second
        angles = wrap(angles + gradient.sum(axis=1) / information)

    # A rounded table errs alike for all heads, so more heads don't average it out.
    table = (noise.sigma * np.sin(2 * angles) / 2) ** 2 + ROUNDING_ERROR["float32"] ** 2
    variances = 1 / information + table
    amplitude_information = (power / np.maximum(first, second)).sum(axis=(0, 1))
    # Noise lengthens a pair on average.
    bias = (first + second).sum(axis=(0, 1)) / (power.sum(axis=(0, 1)) + TINY)
    amplitude_variances = 1 / (amplitude_information + 1 / UNKNOWN_VARIANCE)
    amplitude_variances += np.minimum(bias, UNKNOWN_VARIANCE) ** 2
    scatter = np.abs(y - scaled * np.exp(1j * angles)[:, None]) ** 2 / (first + second)
    return MeasuredAngles(
        window,
        sample.relative_positions,
        angles,
        np.where(variances < _MAX_ANGLE_SIGMA**2, variances, UNKNOWN_VARIANCE),
        amplitudes,
        np.maximum(amplitudes, 1) ** 2 * amplitude_variances,
        noise,
        length_error=float(np.sqrt(np.quantile(shares, 0.7))),
        heads_agree=bool(np.quantile(scatter.mean(axis=(0, 1)), 0.95) < _MAX_HEAD_SCATTER),
    )


def _terms(x: Array, rotation: Array) -> tuple[Array, Array]:
    """For each of a pair's outputs, the sum of the squares of all that was rounded."""
    y = x * rotation
    first, second, cos, sin = x.real**2, x.imag**2, rotation.real**2, rotation.imag**2
    return first * cos + second * sin + y.real**2, second * cos + first * sin + y.imag**2


def _estimate_noise(precision: str, x: Array, y: Array, length_changes: Array) -> Noise:
    """Rounding alone if that explains the changes in length, else the likeliest noise on top."""
    every = max(1, y.size // _NOISE_VALUES)
    x, y, squares = x[::every], y[::every], length_changes[::every] ** 2
    power = np.abs(y) ** 2
    nonzero = power + np.abs(x) ** 2 > 0
    if not nonzero.any():
        return Noise(precision)
    terms = 2 * (y.real**4 + y.imag**4) / (power + TINY)  # both channels', along the radius
    # Float32 data is often rotated by bfloat16 tables.
    for noise in (Noise(precision), Noise("bfloat16")):
        chi_square = (squares / noise.rounding(terms))[nonzero]
        if chi_square.mean() < 1 and chi_square.max() < 6**2:
            return noise

    def fitted(shape: str) -> tuple[float, Noise]:
        noise, seen = Noise(precision, shape), squares[nonzero]
        profile, base = noise.profile(terms, power)[nonzero], noise.rounding(terms)[nonzero]
        level = max(float(seen.mean() / (profile.mean() + TINY)), 1e-30)
        for _ in range(8):  # a fixed-point iteration for the maximum likelihood
            variance = base + level * profile
            weights = level * profile / variance
            level *= float((weights * seen / variance).sum() / (weights.sum() + TINY))
            level = min(level, 1e60)
        variance = base + level * profile
        cost = float((seen / variance + np.log(variance)).sum())
        return cost, replace(noise, level=_NOISE_MARGIN * level)

    return min(map(fitted, _NOISE_SHAPES), key=lambda option: option[0])[1]
