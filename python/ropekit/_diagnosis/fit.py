"""One explanation of the measured angles."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ropekit._diagnosis.angles import MeasuredAngles
from ropekit._diagnosis.frequencies import Frequencies
from ropekit._diagnosis.lines import Lines
from ropekit._diagnosis.numbers import ROUNDING_ERROR, Array, rounded, wrap
from ropekit._diagnosis.positions import token_positions

_TIE_MARGIN = 1 / 32  # of a rounding error


@dataclass(frozen=True)
class Convention:
    """The sign of sin, and whether cos and sin are swapped, which gives pi/2 less the angle."""

    sign: int = 1
    swapped: bool = False

    def to_standard(self, angles: MeasuredAngles) -> MeasuredAngles:
        values = np.pi / 2 - angles.values if self.swapped else angles.values
        return replace(angles, values=wrap(self.sign * values))


CONVENTIONS = [Convention(sign, swapped) for swapped in (False, True) for sign in (1, -1)]


@dataclass(frozen=True)
class Rounding:
    """Which of "positions", "frequencies" and "angles" went through a narrow type."""

    dtype: str = "float64"
    parts: tuple[str, ...] = ()

    def angles(self, positions: Array, inv_freq: Array) -> Array:
        def cast(part: str, values: Array) -> Array:
            if part not in self.parts:
                return values
            return np.nan_to_num(rounded(values, self.dtype), posinf=0, neginf=0)

        return cast("angles", cast("positions", positions) * cast("frequencies", inv_freq))


@dataclass(frozen=True)
class Fit:
    frequencies: Frequencies
    convention: Convention
    starts: tuple[int, ...]  # those that fit, best first
    rounding: Rounding = Rounding()
    axes: Array | None = None  # each pair's, where there are several
    token_positions: Array | None = None  # [tokens, axes or 1], where each was measured
    tie_breaks: Array | None = None  # relative changes to each token's frequencies
    lines: Lines | None = None
    alternative: Frequencies | None = None  # another kind of scaling that fits too

    def positions(self, relative_positions: Array) -> Array:
        """``[tokens, axes]``. Given axes are followed by one that stays at the start."""
        if self.token_positions is not None:
            return np.nan_to_num(self.token_positions)
        if self.axes is None:
            return np.asarray(self.starts[0] + relative_positions[:, None])
        return np.asarray(self.starts[0] + np.pad(relative_positions, ((0, 0), (0, 1))))

    def angles(self, relative_positions: Array) -> Array:
        inv_freq, positions = self.frequencies.inv_freq(), self.positions(relative_positions)
        if self.tie_breaks is not None:
            missing = len(inv_freq) - self.tie_breaks.shape[1]
            inv_freq = inv_freq * (1 + np.pad(self.tie_breaks, ((0, 0), (0, missing))))
        return self.rounding.angles(
            positions if self.axes is None else positions[:, self.axes], inv_freq
        )

    def located(self, angles: MeasuredAngles) -> Fit:
        """With each token's positions measured from its angles, in the standard convention."""
        axes = np.zeros(angles.window.pairs, int) if self.axes is None else self.axes
        inv_freq, variances = self.frequencies.inv_freq(), self.frequencies.variances()
        columns = [
            token_positions(angles.values[:, x], angles.variances[:, x], inv_freq[x], variances[x])
            for x in axes == np.arange(axes.max() + 1)[:, None]
        ]
        return replace(self, token_positions=np.stack(columns, axis=1))

    def with_ties_broken(self, angles: MeasuredAngles) -> Fit:
        """A value almost halfway between two 16-bit numbers may have gone to either."""
        if not {"angles", "frequencies"} & set(self.rounding.parts):
            return self
        tie = _TIE_MARGIN * ROUNDING_ERROR[self.rounding.dtype]
        up, down = (replace(self, tie_breaks=np.full_like(angles.values, x)) for x in (tie, -tie))
        above, below = (
            abs(wrap(angles.values - fit.angles(angles.relative_positions))) for fit in (up, down)
        )
        return replace(self, tie_breaks=np.where(above < below, tie, -tie))

    def matches(self, angles: MeasuredAngles) -> bool:
        predicted = self.angles(angles.relative_positions)
        return self.convention.to_standard(angles).match(predicted, self.frequencies.inv_freq())

    def with_pairs(self, pairs: int) -> Fit:
        alternative = self.alternative and self.alternative.with_pairs(pairs)
        axes = None if self.axes is None else np.pad(self.axes, (0, pairs - len(self.axes)), "edge")
        frequencies = self.frequencies.with_pairs(pairs)
        return replace(self, frequencies=frequencies, alternative=alternative, axes=axes)
