"""How far each pair turned at each token, and how sure that is.

Rounding errs in proportion to each value, so a small value beside a large partner shows a turn far
below the type's precision. Weighting by that lets bfloat16 data show pairs that barely move.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ropekit._diagnosis.numbers import ROUNDING_ERROR, TINY, Array, wrap
from ropekit._diagnosis.sample import Sample
from ropekit._diagnosis.windows import Window, paired

BLIND = 1e6  # the variance of an angle that the data does not show
_WIDEST_USEFUL_VARIANCE = 0.25**2


def float32_slack(angles: Array, frequencies: Array) -> Array:
    """The variance that float32 frequencies and products add, as most frameworks use them."""
    return np.asarray((1e-7 * angles * (1 - np.log(np.clip(frequencies, 1e-12, 1)))) ** 2)


@dataclass(frozen=True)
class Noise:
    """What may separate a value from the exact rotation: rounding, and perhaps something more."""

    precision: str
    shape: str = "even"
    level: float = 0.0

    @property
    def unit(self) -> float:
        """Allows for rounded inputs, tables and products. Finer than float16 settles no more."""
        return 0.6 * max(ROUNDING_ERROR[self.precision], ROUNDING_ERROR["float16"])

    def rounding(self, terms: Array) -> Array:
        subnormal = 2.0**-24 if self.precision == "float16" else 1e-30
        return np.asarray(self.unit**2 * terms + subnormal**2)

    def profile(self, terms: Array, power: Array) -> Array:
        if self.shape == "by channel":
            return np.broadcast_to(power.mean(axis=(0, 1)), power.shape)
        return {"even": np.ones_like(terms), "by value": terms, "by pair": power}[self.shape]

    def variance(self, terms: Array, power: Array) -> Array:
        """``terms`` sums the squares of a value and its two products; ``power`` is its pair's."""
        extra = self.level * self.profile(terms, power) if self.level else 0
        return np.asarray(self.rounding(terms) + extra)


@dataclass(frozen=True)
class Angles:
    window: Window
    steps: Array  # [tokens]
    values: Array  # [tokens, pairs]
    variances: Array
    amplitudes: Array  # [pairs]
    amplitude_variances: Array
    noise: Noise
    unexplained: float  # the typical pair's change in length, as a share of its length
    heads_agree: bool

    def turned(self) -> Array:
        """Which pairs surely turned."""
        squares = self.values**2 / self.variances
        return np.asarray(
            (squares.mean(axis=0) > 3 + 30 / len(squares)) | (squares > 49).any(axis=0)
        )

    def scaled_unlike(self, amplitude: float) -> Array:
        """Which pairs surely have another amplitude."""
        allowed = 3 * self.noise.unit * amplitude + 6 * np.sqrt(self.amplitude_variances)
        return np.asarray(np.abs(self.amplitudes - amplitude) > allowed)

    def amplitude(self) -> float:
        weights = 1 / (self.amplitude_variances + self.noise.unit**2)
        value = float(np.average(self.amplitudes, weights=weights))
        spread = float(np.sum(1 / (self.amplitude_variances + TINY))) ** -0.5
        # Truncating to 16 bits, where rounding was due, shrinks values by about this much.
        return 1.0 if abs(value - 1) < 1.5 * self.noise.unit + 4 * spread else value

    def squares(self, predicted: Array, frequencies: Array) -> Array:
        """Squared errors, in standard deviations, of predicted angles."""
        variances = self.variances + float32_slack(predicted, frequencies)
        return np.asarray(wrap(self.values - predicted) ** 2 / variances)

    def match(self, predicted: Array, frequencies: Array) -> bool:
        squares = self.squares(predicted, frequencies)
        by_pair, by_token = squares.mean(axis=0), squares.mean(axis=1)
        return bool(
            squares.max() < 64
            and by_pair.max() < 2.5 + 25 / len(by_token)
            and by_token.max() < 2.5 + 25 / len(by_pair)
        )


def measure(sample: Sample, window: Window) -> Angles:
    x, y = paired(sample, window)
    energy = (np.abs(x) ** 2).sum(axis=1)
    overlap = (x.conj() * y).sum(axis=1)
    amplitudes = np.abs(overlap).sum(axis=0) / (energy.sum(axis=0) + TINY)
    angles = np.angle(overlap)

    # A change in length can't come from the angle, so it shows the noise alone.
    lengths = np.abs(y)
    own_amplitudes = (lengths * np.abs(x)).sum(axis=(0, 1)) / (energy.sum(axis=0) + TINY)
    stretch = lengths - own_amplitudes * np.abs(x)
    shares = (stretch**2).sum(axis=(0, 1)) / ((lengths**2).sum(axis=(0, 1)) + TINY)
    noise = _estimate_noise(sample.precision, x, y, stretch)

    scaled = x * amplitudes
    power = np.abs(scaled) ** 2
    for _ in range(2):
        turn = np.exp(1j * angles)[:, None]
        expected = scaled * turn
        first, second = (noise.variance(terms, power) for terms in _terms(scaled, turn))
        error = y - expected
        information = (expected.imag**2 / first + expected.real**2 / second).sum(axis=1) + 1 / BLIND
        pull = error.imag * expected.real / second - error.real * expected.imag / first
        angles = wrap(angles + pull.sum(axis=1) / information)

    # A rounded table errs alike for all heads, so more heads don't average it out.
    table = (noise.unit * np.sin(2 * angles) / 2) ** 2 + 2.0**-48
    variances = 1 / information + table
    certainty = (power / np.maximum(first, second)).sum(axis=(0, 1)) + 1 / BLIND
    # Noise lengthens a pair on average.
    bias = (first + second).sum(axis=(0, 1)) / (power.sum(axis=(0, 1)) + TINY)
    scatter = (np.abs(y - scaled * np.exp(1j * angles)[:, None]) ** 2 / (first + second)).mean(
        axis=(0, 1)
    )
    return Angles(
        window,
        sample.steps,
        angles,
        np.where(variances < _WIDEST_USEFUL_VARIANCE, variances, BLIND),
        amplitudes,
        np.maximum(amplitudes, 1) ** 2 * (1 / certainty + np.minimum(bias, BLIND) ** 2),
        noise,
        float(np.sqrt(np.quantile(shares, 0.7))),
        bool(np.quantile(scatter, 0.95) < 9),
    )


def _terms(x: Array, turn: Array) -> tuple[Array, Array]:
    """For each of a pair's outputs, the sum of the squares of all that was rounded."""
    y = x * turn
    p, q, cos, sin = x.real**2, x.imag**2, turn.real**2, turn.imag**2
    return p * cos + q * sin + y.real**2, q * cos + p * sin + y.imag**2


def _estimate_noise(precision: str, x: Array, y: Array, stretch: Array) -> Noise:
    """Rounding alone if that explains the changes in length, else the likeliest noise on top."""
    every = max(1, y.size >> 14)
    x, y, squares = x[::every], y[::every], stretch[::every] ** 2
    power = np.abs(y) ** 2
    live = power + np.abs(x) ** 2 > 0
    if not live.any():
        return Noise(precision)
    terms = 2 * (y.real**4 + y.imag**4) / (power + TINY)
    # Float32 data is often turned by bfloat16 tables.
    for noise in (Noise(precision), Noise("bfloat16")):
        ratios = (squares / noise.rounding(terms))[live]
        if ratios.mean() < 1 and ratios.max() < 36:
            return noise

    def fitted(shape: str) -> tuple[float, Noise]:
        noise = Noise(precision, shape)
        profile, base = noise.profile(terms, power)[live], noise.rounding(terms)[live]
        level = max(float(squares[live].mean() / (profile.mean() + TINY)), 1e-30)
        for _ in range(8):  # the likelihood's fixed point
            variance = base + level * profile
            weights = level * profile / variance
            level *= float((weights * squares[live] / variance).sum() / (weights.sum() + TINY))
            level = min(level, 1e60)
        variance = base + level * profile
        cost = float((squares[live] / variance + np.log(variance)).sum())
        return cost, replace(noise, level=1.5 * level)

    return min(map(fitted, ("even", "by value", "by pair", "by channel")), key=lambda x: x[0])[1]
