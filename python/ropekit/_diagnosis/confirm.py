"""Runs an answer through the engine, and compares every value."""

from __future__ import annotations

import numpy as np

import ropekit
from ropekit._diagnosis.angles import Noise, float32_slack
from ropekit._diagnosis.fit import Fit
from ropekit._diagnosis.numbers import Array
from ropekit._diagnosis.sample import Sample
from ropekit._diagnosis.windows import Window


def rotate(sample: Sample, window: Window, fit: Fit, amplitude: float) -> Array:
    angles = fit.convention.sign * fit.angles(sample.steps)
    cos, sin = amplitude * np.cos(angles), amplitude * np.sin(angles)
    if fit.convention.swapped:
        cos, sin = sin, cos
    return np.asarray(
        ropekit.apply(sample.before, cos=cos, sin=sin, layout="thd", **window.keywords())
    )


def squared_errors(
    sample: Sample, window: Window, fit: Fit, noise: Noise, predicted: Array, amplitude: float
) -> Array:
    """Each value's squared error, in standard deviations of its pair."""
    (p, q), (u, v) = window.read(), window.written()
    power = sample.before**2
    power[..., u] = power[..., v] = amplitude**2 * (power[..., p] + power[..., q])
    slack = np.zeros((len(power), 1, sample.head_dim))
    slack[:, 0, u] = slack[:, 0, v] = float32_slack(
        fit.angles(sample.steps), fit.spectrum.frequencies()
    )
    variances = noise.variance(2 * power, power) + slack * power
    return np.asarray((sample.after - predicted) ** 2 / variances)


def wrong_values(squares: Array) -> Array:
    """Values that are far off, and those of a head's row that is a little off throughout."""
    row_limit = 3 + 60 / squares.shape[2]
    return np.asarray((squares > 64) | (squares.mean(axis=2, keepdims=True) > row_limit))
