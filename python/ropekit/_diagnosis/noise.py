"""What may separate a value from the exact rotation: rounding, and perhaps something more."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ropekit._diagnosis.numbers import ROUNDING_ERROR, TINY, Array

_SIGMA_PER_ROUNDING_ERROR = 0.6  # allows for rounded inputs, tables and products
_NOISE_SHAPES = ("even", "by value", "by pair", "by channel")
_NOISE_VALUES = 1 << 14  # enough to estimate the noise from
_NOISE_MARGIN = 1.5  # on its estimated variance
_FP8_MANTISSA_BITS = {"e5m2": 2, "e4m3": 3}
_FP8_ROWS, _MIN_FP8_CHANNELS = 64, 16  # a value is on the grid by chance one time in five


@dataclass(frozen=True)
class Noise:
    precision: str
    shape: str = "even"  # what the variance beyond rounding is proportional to
    level: float = 0.0  # the factor of that proportion
    floor: float = 1e-30  # the spacing of the smallest values
    rounded_midway: bool = False  # then a value also errs in proportion to its partner

    @property
    def sigma(self) -> float:
        """Relative. A precision finer than float16's would settle nothing more."""
        error = max(ROUNDING_ERROR[self.precision], ROUNDING_ERROR["float16"])
        return _SIGMA_PER_ROUNDING_ERROR * error

    def rounding(self, terms: Array) -> Array:
        subnormal = 2.0**-24 if self.precision == "float16" else 0
        return np.asarray(self.sigma**2 * terms + max(subnormal, self.floor) ** 2)

    def profile(self, terms: Array, power: Array) -> Array:
        by_channel = np.broadcast_to(power.mean(axis=(0, 1)), power.shape)
        return (np.ones_like(terms), terms, power, by_channel)[_NOISE_SHAPES.index(self.shape)]

    def variance(self, terms: Array, power: Array) -> Array:
        """``terms`` sums the squares of a value and its two products; ``power`` is its pair's."""
        extra = self.level * self.profile(terms, power) if self.level else 0
        return np.asarray(self.rounding(terms + power if self.rounded_midway else terms) + extra)


def estimate_noise(precision: str, x: Array, y: Array, length_changes: Array) -> Noise:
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

    # FP8 has few small values. Finer types have one so small that this changes nothing.
    floor = float(abs(y.real)[y.real != 0].min(initial=np.sqrt(power.mean())))

    def fitted(shape: str) -> tuple[float, Noise]:
        noise, seen = Noise(precision, shape, floor=floor), squares[nonzero]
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


def fp8_format(values: Array) -> str | None:
    """The FP8 format on whose grid every row lies, at its own scale, to bfloat16's precision."""
    rows = abs(values[values.any(axis=2)])
    rows = rows[:: max(len(rows) // _FP8_ROWS, 1)]
    if values.shape[2] < _MIN_FP8_CHANNELS or len(np.unique(rows)) < _MIN_FP8_CHANNELS:
        return None
    for name, bits in _FP8_MANTISSA_BITS.items():
        largest = np.arange(1 << bits, 2 << bits)[:, None, None]  # each mantissa that it may have
        mantissas = np.frexp(largest * rows / rows.max(axis=1, keepdims=True))[0] * (2 << bits)
        on_grid = abs(mantissas - mantissas.round()) <= 2 * ROUNDING_ERROR["bfloat16"] * mantissas
        if on_grid.all(axis=2).any(axis=0).all():
            return name
    return None
