"""Measures each pair's angle at each token, and its variance.

A rounding error is proportional to the value. So a small value beside a large partner reveals an
angle far below the type's precision, and weighted least squares finds slow pairs even in bfloat16.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ropekit._diagnosis.noise import Noise, estimate_noise
from ropekit._diagnosis.numbers import ROUNDING_ERROR, TINY, Array, wrap
from ropekit._diagnosis.sample import Sample
from ropekit._diagnosis.windows import FAULTS, Window, as_complex, usual_windows

UNKNOWN_VARIANCE = 1e6  # of an angle that the data does not show
FLOAT32_SIGMA = 1e-7  # relative, of a value after one or two float32 operations
MAX_CHI_SQUARE = 8**2  # of one among millions of values
_MAX_ANGLE_SIGMA = 0.25  # radians. Beyond it, the error is no longer nearly Gaussian.
_MAX_LENGTH_ERROR = 0.15  # of a typical pair's length
_MAX_HEAD_SCATTER = 3**2  # mean chi-square of the heads about their common angle
_MIN_SEPARATION = 0.05  # the squared sine between the factors of cos and sin, to tell them apart
_UNEVEN_MARGIN = 16  # on the variance of noise that may be larger in some tokens
_TRIAL_TOKENS, _TRIAL_HEADS = 16, 4
_MAX_FAULT_MISFIT = 0.02  # mean, as a share of a pair's length


def float32_variance(angles: Array, inv_freq: Array) -> Array:
    """What float32 angles add. A power errs in proportion to its logarithm, so slow pairs more."""
    growth = 1 + abs(np.log(np.maximum(abs(inv_freq), 1e-12)))
    return np.asarray((FLOAT32_SIGMA * angles * growth) ** 2)


@dataclass(frozen=True)
class MeasuredAngles:
    sample: Sample
    window: Window
    relative_positions: Array  # [tokens], or [tokens, axes]
    values: Array  # [tokens, pairs]
    variances: Array
    amplitudes: Array  # [pairs]
    amplitude_variances: Array
    noise: Noise
    is_rotation: bool  # whether most pairs keep their lengths, and the heads agree on the angles
    sign: int = 1  # of sin. This and the next are the convention under which the values were read.
    swapped: bool = False  # whether cos and sin are, which gives pi/2 less the angle

    def under(self, sign: int, swapped: bool) -> MeasuredAngles:
        values = wrap(sign * (np.pi / 2 - self.values if swapped else self.values))
        return replace(self, values=values, sign=sign, swapped=swapped)

    def under_each_convention(self) -> list[MeasuredAngles]:
        return [self.under(sign, swapped) for swapped in (False, True) for sign in (1, -1)]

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


def max_mean_chi_square(count: int) -> float:
    """It is 1 in theory. This allows variances 2.5 times too small, and 5 sigma of chance."""
    return 2.5 + 5**2 / count


def is_plausible(squares: Array, axis: int) -> Array:
    """A chi-square test on each value along an axis, and on their mean."""
    on_average = squares.mean(axis=axis) < max_mean_chi_square(squares.shape[axis])
    return np.asarray(on_average & (squares.max(axis=axis) < MAX_CHI_SQUARE))


def measure(sample: Sample, window: Window) -> MeasuredAngles:
    """Fits ``y = amplitude * (cos * x + sin * partner)``. A rotation's partner is ``1j * x``."""
    x, y = as_complex(sample, window)
    partner = window.sin_factor(x, y)
    # A change in length can't come from the angle, so it shows the noise alone.
    if window.fault:
        amplitudes, angles, length_changes, separable = _fit_faulty(x, partner, y)
    else:
        energy = (np.abs(x) ** 2).sum(axis=(0, 1)) + TINY
        correlation = (x.conj() * y).sum(axis=1)
        amplitudes, angles = np.abs(correlation).sum(axis=0) / energy, np.angle(correlation)
        length_changes = np.abs(y) - np.abs(x * y).sum(axis=(0, 1)) / energy * np.abs(x)
        separable = np.ones(angles.shape, bool)
    shares = (length_changes**2).sum(axis=(0, 1)) / ((np.abs(y) ** 2).sum(axis=(0, 1)) + TINY)
    noise = estimate_noise(sample.precision, x, y, length_changes)
    if window.fault or sample.lenient:
        noise = replace(noise, level=_UNEVEN_MARGIN * noise.level, rounded_midway=True)

    scaled, partner = x * amplitudes, partner * amplitudes
    power = np.abs(scaled) ** 2
    for _ in range(2):  # Gauss-Newton, with each channel weighted by its own variance
        rotation = np.exp(1j * angles)[:, None]
        expected = rotation.real * scaled + rotation.imag * partner
        first, second = (noise.variance(terms, power) for terms in _terms(scaled, rotation))
        error, tangent = y - expected, rotation.real * partner - rotation.imag * scaled
        information = (tangent.real**2 / first + tangent.imag**2 / second).sum(axis=1)
        information += 1 / UNKNOWN_VARIANCE
        gradient = error.real * tangent.real / first + error.imag * tangent.imag / second
        angles = wrap(angles + gradient.sum(axis=1) / information)

    # A rounded table errs alike for all heads, so more heads don't average it out.
    table = (noise.sigma * np.sin(2 * angles) / 2) ** 2 + ROUNDING_ERROR["float32"] ** 2
    twice = sample.lenient * (noise.sigma * np.sin(angles)) ** 2  # two tables, for half the angle
    variances = 1 / information + table + twice
    amplitude_information = (power / np.maximum(first, second)).sum(axis=(0, 1))
    # Noise lengthens a pair on average.
    bias = (first + second).sum(axis=(0, 1)) / (power.sum(axis=(0, 1)) + TINY)
    amplitude_variances = 1 / (amplitude_information + 1 / UNKNOWN_VARIANCE)
    amplitude_variances += np.minimum(bias, UNKNOWN_VARIANCE) ** 2
    error = y - np.cos(angles)[:, None] * scaled - np.sin(angles)[:, None] * partner
    scatter = separable[:, None] * np.abs(error) ** 2 / (first + second)
    heads_agree = np.quantile(scatter.mean(axis=(0, 1)), 0.95) < _MAX_HEAD_SCATTER
    return MeasuredAngles(
        sample,
        window,
        sample.relative_positions,
        angles,
        np.where(separable & (variances < _MAX_ANGLE_SIGMA**2), variances, UNKNOWN_VARIANCE),
        amplitudes,
        np.maximum(amplitudes, 1) ** 2 * amplitude_variances,
        noise,
        bool(heads_agree and np.quantile(shares, 0.7) < _MAX_LENGTH_ERROR**2),
    )


def _fit_faulty(x: Array, partner: Array, y: Array) -> tuple[Array, Array, Array, Array]:
    """Least squares for cos and sin, whose factors are not orthogonal as in a rotation."""
    factors = (x, x), (x, partner), (partner, partner), (x, y), (partner, y)
    xx, xp, pp, xy, py = ((a.conj() * b).real.sum(axis=1) for a, b in factors)
    determinant = xx * pp - xp**2
    separable = determinant > _MIN_SEPARATION * xx * pp
    determinant = np.where(separable, determinant, np.inf)
    table = (pp * xy - xp * py + 1j * (xx * py - xp * xy)) / determinant  # cos + 1j * sin
    amplitude = np.median(abs(table[separable])) if separable.any() else 1.0
    rotation = amplitude * np.exp(1j * np.angle(table))[:, None]
    error = y - rotation.real * x - rotation.imag * partner
    tangent = np.exp(1j * np.angle(rotation.real * partner - rotation.imag * x))
    across = separable[:, None] * (error * tangent.conj()).imag  # what no angle can explain
    return np.full(x.shape[2], amplitude), np.angle(table), across, separable


def faulty_window(sample: Sample) -> list[Window]:
    """The usual window and the wrong formula that fit best, if any fit. They change lengths."""
    every = -(-len(sample.tokens) // _TRIAL_TOKENS)
    few = sample.part(slice(None, None, every), slice(_TRIAL_HEADS))
    changes = abs(few.after - few.before) / (abs(few.after) + abs(few.before) + TINY)
    changes = changes.mean(axis=(0, 1))

    def misfit(window: Window) -> float:
        x, y = as_complex(few, window)
        across = _fit_faulty(x, window.sin_factor(x, y), y)[2]
        inside = np.minimum(abs(across) / (abs(x) + TINY), 1).mean(axis=(0, 1)).sum()
        outside = changes[: window.offset].sum() + changes[window.end :].sum()
        return float(2 * inside + outside) / sample.head_dim

    windows = [replace(w, fault=fault) for w in usual_windows(sample.head_dim) for fault in FAULTS]
    return [w for w in sorted(windows, key=misfit)[:1] if misfit(w) < _MAX_FAULT_MISFIT]


def _terms(x: Array, rotation: Array) -> tuple[Array, Array]:
    """For each of a pair's outputs, the sum of the squares of all that was rounded."""
    y = x * rotation
    first, second, cos, sin = x.real**2, x.imag**2, rotation.real**2, rotation.imag**2
    return first * cos + second * sin + y.real**2, second * cos + first * sin + y.imag**2
