"""Runs an answer through the engine, and compares every value."""

from __future__ import annotations

import numpy as np

import ropekit
from ropekit._diagnosis.angles import MAX_CHI_SQUARE, Noise, float32_variance, max_mean_chi_square
from ropekit._diagnosis.fit import Fit
from ropekit._diagnosis.numbers import Array
from ropekit._diagnosis.sample import Sample
from ropekit._diagnosis.windows import Window


def rotate(sample: Sample, window: Window, fit: Fit, amplitude: float) -> Array:
    angles = fit.convention.sign * fit.angles(sample.relative_positions)
    cos, sin = amplitude * np.cos(angles), amplitude * np.sin(angles)
    if fit.convention.swapped:
        cos, sin = sin, cos
    return np.asarray(
        ropekit.apply(sample.before, cos=cos, sin=sin, layout="thd", **window.keywords())
    )


def chi_square(
    sample: Sample, window: Window, fit: Fit, noise: Noise, predicted: Array, amplitude: float
) -> Array:
    """Of each value, with a variance that follows its pair's length."""
    inputs, outputs = np.array(window.input_channels()), np.array(window.output_channels())
    power = sample.before**2
    power[..., outputs] = amplitude**2 * power[..., inputs].sum(axis=-2, keepdims=True)
    angle_variances = np.zeros((len(power), 1, sample.head_dim))
    angles, inv_freq = fit.angles(sample.relative_positions), fit.frequencies.inv_freq()
    angle_variances[:, 0, outputs] = float32_variance(angles, inv_freq)[:, None]
    variances = noise.variance(2 * power, power) + angle_variances * power
    return np.asarray((sample.after - predicted) ** 2 / variances)


def wrong_values(squares: Array) -> Array:
    """Values that are far off, and those of a head's row that is a little off throughout."""
    row_limit = max_mean_chi_square(squares.shape[2] // 2)  # a pair's errors go together
    return np.asarray(
        (squares > MAX_CHI_SQUARE) | (squares.mean(axis=2, keepdims=True) > row_limit)
    )
