"""Runs an answer through the engine, and compares every value."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ropekit._diagnosis.angles import (
    MAX_CHI_SQUARE,
    MeasuredAngles,
    float32_variance,
    max_mean_chi_square,
    measure,
)
from ropekit._diagnosis.fit import Fit
from ropekit._diagnosis.noise import Noise
from ropekit._diagnosis.numbers import TINY, Array
from ropekit._diagnosis.sample import Sample, Tensors
from ropekit._diagnosis.windows import Window

_MAP_ROWS = 256
_MEASURED_HEADS = 4
_FLOAT32_RANGE = 1e-6, 1e9  # of the largest value, for its squares and their errors to fit
_MIN_VARIANCE = 1e-36


class ErrorMap:
    """The largest error by token and channel. Neighbouring tokens share a row."""

    def __init__(self, tokens: int, channels: int) -> None:
        self.tokens, self.rows = tokens, np.zeros((min(tokens, _MAP_ROWS), channels))

    def add(self, tokens: Array, errors: Array) -> None:
        with np.errstate(invalid="ignore"):
            np.maximum.at(
                self.rows, tokens * len(self.rows) // self.tokens, abs(errors).max(axis=1)
            )


@dataclass
class Comparison:
    wrong: list[Array]  # masks of the tokens, the heads and the channels, in sequence 0
    unrotated: Array  # [tokens, heads]: rows that should have changed, and did not
    at_origin: Array  # [tokens]: those that have only angles of 0
    error_map: ErrorMap
    other_sequences: set[int]  # that the answer does not fit
    non_finite_rows: int = 0
    error: float = 0.0  # relative, in L2, over the rows that fit


def rotate(sample: Sample, window: Window, fit: Fit, amplitude: float) -> Array:
    angles = fit.convention.sign * fit.angles(sample.relative_positions)
    cos, sin = amplitude * np.cos(angles), amplitude * np.sin(angles)
    return window.rotate(sample.before, *((sin, cos) if fit.convention.swapped else (cos, sin)))


def chi_square(
    sample: Sample, window: Window, fit: Fit, noise: Noise, predicted: Array, amplitude: float
) -> Array:
    """Of each value, with a variance that follows its pair's length."""
    gain = np.full((len(predicted), window.pairs), amplitude**2)
    power = window.pair_sums(sample.before**2, gain, gain)
    angle_variances = np.zeros((len(power), 1, sample.head_dim), power.dtype)
    angles, inv_freq = fit.angles(sample.relative_positions), fit.frequencies.inv_freq()
    angle_variances[:, 0, window.output_channels()] = float32_variance(angles, inv_freq)[:, None]
    if noise.level or noise.rounded_midway:
        variances = noise.variance(2 * power, power) + angle_variances * power + _MIN_VARIANCE
    else:  # the same in fewer passes, for large files
        floor = float(noise.rounding(np.zeros(()))) + _MIN_VARIANCE
        variances = (2 * noise.sigma**2 + angle_variances) * power + floor
    return np.asarray((sample.after - predicted) ** 2 / variances)


def for_tokens(fit: Fit, chunk: Sample, sample: Sample, window: Window) -> Fit:
    """The fit, with what it holds for each token of the sample measured anew for the chunk's."""
    if fit.token_positions is None and fit.tie_breaks is None:
        return fit
    part = chunk.part(slice(None), sample.heads[:_MEASURED_HEADS])
    part = replace(part, before=part.before.astype(float), after=part.after.astype(float))
    angles = fit.convention.to_standard(measure(part, window))
    return fit.with_ties_broken(angles) if fit.token_positions is None else fit.located(angles)


def compare(
    tensors: Tensors, sample: Sample, window: Window, angles: MeasuredAngles, fit: Fit
) -> Comparison:
    """A chi-square test on each value, and on the mean of each row."""
    _, tokens, heads, channels = tensors.before.shape
    masks = [np.zeros(shape, bool) for shape in (tokens, heads, channels, (tokens, heads), tokens)]
    found = Comparison(masks[:3], masks[3], masks[4], ErrorMap(tokens, channels), set())
    amplitude, squares, sizes = angles.amplitude(), 0.0, TINY
    fits_float32 = _FLOAT32_RANGE[0] < abs(sample.after).max() < _FLOAT32_RANGE[1]
    for chunk in tensors.chunks(np.float32 if fits_float32 else np.float64):
        own = for_tokens(fit, chunk, sample, window)
        predicted = rotate(chunk, window, own, amplitude)
        with np.errstate(over="ignore", invalid="ignore"):
            chi = chi_square(chunk, window, own, angles.noise, predicted, amplitude)
            wrong = ~(chi < MAX_CHI_SQUARE)
            wrong[chi.mean(axis=2) > max_mean_chi_square(channels // 2)] = True
        errors = chunk.after - predicted
        if wrong.any():
            unrotated = wrong.any(axis=2) & ~chunk.changed.any(axis=2)
            found.unrotated[chunk.tokens] |= unrotated
            wrong[unrotated] = errors[unrotated] = 0
        if chunk.sequence and (wrong.any() or chunk.non_finite_rows):
            found.other_sequences.add(chunk.sequence)
            continue
        if wrong.any():
            found.wrong[0][chunk.tokens] = wrong.any(axis=(1, 2))
            found.wrong[1] |= wrong.any(axis=(0, 2))
            found.wrong[2] |= wrong.any(axis=(0, 1))
            found.error_map.add(chunk.tokens, errors)
        if own.token_positions is not None:
            found.at_origin[chunk.tokens] |= ~chunk.changed.any(axis=(1, 2))
        found.non_finite_rows += chunk.non_finite_rows
        squares += float(np.vdot(errors, errors))
        sizes += float(np.vdot(chunk.after, chunk.after))
    found.error = (squares / sizes) ** 0.5
    return found
