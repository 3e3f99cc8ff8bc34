"""One account of the measured angles."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ropekit._diagnosis.angles import Angles
from ropekit._diagnosis.lines import Lines
from ropekit._diagnosis.numbers import ROUNDING_ERROR, Array, rounded, wrap
from ropekit._diagnosis.spectra import Spectrum


@dataclass(frozen=True)
class Convention:
    """Swapping cos and sin turns by a right angle less the true angle."""

    sign: int = 1
    swapped: bool = False

    def undo(self, angles: Angles) -> Angles:
        values = np.pi / 2 - angles.values if self.swapped else angles.values
        return replace(angles, values=wrap(self.sign * values))


CONVENTIONS = [Convention(sign, swapped) for swapped in (False, True) for sign in (1, -1)]


@dataclass(frozen=True)
class Rounding:
    """Which of "positions", "frequencies" and "angles" went through a narrow type."""

    dtype: str = "float64"
    parts: tuple[str, ...] = ()

    def angles(self, positions: Array, frequencies: Array) -> Array:
        def kept(part: str, values: Array) -> Array:
            if part not in self.parts:
                return values
            return np.nan_to_num(rounded(values, self.dtype), posinf=0, neginf=0)

        return kept("angles", kept("positions", positions) * kept("frequencies", frequencies))


@dataclass(frozen=True)
class Fit:
    spectrum: Spectrum
    convention: Convention
    starts: tuple[int, ...]  # the first positions that fit, best first
    rounding: Rounding = Rounding()
    strays: Array | None = None  # what each token's position is off by, where they are irregular
    nudges: Array | None = None  # relative, of each token's frequencies before the rounding
    lines: Lines | None = None
    rival: Spectrum | None = None  # another kind of scaling that fits too

    def positions(self, steps: Array) -> Array:
        return np.asarray(self.starts[0] + steps + (0 if self.strays is None else self.strays))

    def angles(self, steps: Array) -> Array:
        frequencies = self.spectrum.frequencies()
        if self.nudges is not None:
            missing = len(frequencies) - self.nudges.shape[1]
            frequencies = frequencies * (1 + np.pad(self.nudges, ((0, 0), (0, missing))))
        return self.rounding.angles(self.positions(steps)[:, None], frequencies)

    def with_ties_broken(self, angles: Angles) -> Fit:
        """A value almost halfway between two 16-bit numbers may have gone to either."""
        if not {"angles", "frequencies"} & set(self.rounding.parts):
            return self
        tie = ROUNDING_ERROR[self.rounding.dtype] / 32
        up, down = (replace(self, nudges=np.full_like(angles.values, x)) for x in (tie, -tie))
        above, below = (abs(wrap(angles.values - fit.angles(angles.steps))) for fit in (up, down))
        return replace(self, nudges=np.where(above < below, tie, -tie))

    def matches(self, angles: Angles) -> bool:
        predicted = self.angles(angles.steps)
        return self.convention.undo(angles).match(predicted, self.spectrum.frequencies())

    def with_pairs(self, pairs: int) -> Fit:
        rival = self.rival and self.rival.with_pairs(pairs)
        return replace(self, spectrum=self.spectrum.with_pairs(pairs), rival=rival)
