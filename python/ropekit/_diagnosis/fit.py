"""One explanation of the measured angles."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ropekit._diagnosis.angles import UNKNOWN_VARIANCE, MeasuredAngles, is_plausible, measure
from ropekit._diagnosis.frequencies import Frequencies
from ropekit._diagnosis.lines import Lines
from ropekit._diagnosis.numbers import ROUNDING_ERROR, Array, rounded, wrap
from ropekit._diagnosis.positions import token_positions
from ropekit._diagnosis.sample import Sample
from ropekit._diagnosis.windows import Window

_TIE_MARGIN = 1 / 32  # of a rounding error
_MEASURED_HEADS = 4  # enough to find a token's positions
_MIN_INFORMATION = 1e-6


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
    measured: MeasuredAngles
    frequencies: Frequencies
    starts: tuple[int, ...] = (0,)  # those that fit, best first
    rounding: Rounding = Rounding()
    axes: Array | None = None  # each pair's, where there are several
    token_positions: Array | None = None  # [tokens, axes or 1], where each was measured
    tie_breaks: Array | None = None  # relative changes to each token's frequencies
    lines: Lines | None = None
    alternative: Frequencies | None = None  # another kind of scaling that fits too

    def axis_positions(self) -> Array:
        """``[tokens, axes]``. Given axes are followed by one that stays at the start."""
        relative = self.measured.relative_positions
        if self.token_positions is not None:
            return np.nan_to_num(self.token_positions)
        columns = relative[:, None] if self.axes is None else np.pad(relative, ((0, 0), (0, 1)))
        return np.asarray(self.starts[0] + columns)

    def pair_positions(self) -> Array:
        return self.axis_positions() if self.axes is None else self.axis_positions()[:, self.axes]

    def angles(self) -> Array:
        change = 0 if self.tie_breaks is None else self.tie_breaks
        inv_freq = self.frequencies.inv_freq() * (1 + change)
        return self.rounding.angles(self.pair_positions(), inv_freq)

    def errors(self) -> Array:
        return wrap(self.measured.values - self.angles())

    def matches(self) -> bool:
        """Whether the errors are plausible for each pair, and for each token."""
        squares = self.measured.chi_square(self.angles(), self.frequencies.inv_freq())
        return all(is_plausible(squares, axis).all() for axis in (0, 1))

    def measured_frequencies(self, usable: Array | bool = True) -> tuple[Array, Array]:
        """Each pair's own frequency and its information: the slope of a line through zero."""
        positions, weights = self.pair_positions(), usable / self.measured.variances
        information = (weights * positions**2).sum(axis=0) + _MIN_INFORMATION
        gradient = (weights * positions * self.errors()).sum(axis=0)
        return self.frequencies.inv_freq() + gradient / information, information

    def located(self) -> Fit:
        """With each token's positions measured from its angles."""
        angles = self.measured
        axes = np.zeros(angles.window.pairs, int) if self.axes is None else self.axes
        inv_freq, variances = self.frequencies.inv_freq(), self.frequencies.variances()
        columns = [
            token_positions(angles.values[:, x], angles.variances[:, x], inv_freq[x], variances[x])
            for x in axes == np.arange(axes.max() + 1)[:, None]
        ]
        return replace(self, token_positions=np.stack(columns, axis=1))

    def with_ties_broken(self) -> Fit:
        """A value almost halfway between two 16-bit numbers may have gone to either."""
        if not {"angles", "frequencies"} & set(self.rounding.parts):
            return self
        tie = _TIE_MARGIN * ROUNDING_ERROR[self.rounding.dtype]
        above, below = (abs(replace(self, tie_breaks=np.array(x)).errors()) for x in (tie, -tie))
        return replace(self, tie_breaks=np.where(above < below, tie, -tie))

    def for_tokens(self, chunk: Sample) -> Fit:
        """The same fit on other tokens. What it holds for each token is measured anew."""
        old, heads = self.measured, self.measured.sample.heads[:_MEASURED_HEADS]
        angles = replace(old, sample=chunk, relative_positions=chunk.relative_positions)
        if self.token_positions is None and self.tie_breaks is None:
            return replace(self, measured=angles)
        part = replace(chunk, lenient=old.sample.lenient).part(slice(None), heads)
        part = replace(part, before=part.before.astype(float), after=part.after.astype(float))
        new = measure(part, old.window).under(old.sign, old.swapped)
        fit = replace(self, measured=replace(angles, values=new.values, variances=new.variances))
        return fit.with_ties_broken() if self.token_positions is None else fit.located()

    def widened(self, window: Window) -> Fit:
        """Carried on to a wider window, whose further pairs turn too little to measure."""
        more, old = window.pairs - self.measured.window.pairs, self.measured
        values = np.pad(old.values, ((0, 0), (0, more)))
        variances = np.pad(old.variances, ((0, 0), (0, more)), constant_values=UNKNOWN_VARIANCE)
        unseen = Lines.of_phases(np.zeros(more), np.full(more, UNKNOWN_VARIANCE))
        return replace(
            self,
            measured=replace(old, window=window, values=values, variances=variances),
            frequencies=self.frequencies.with_pairs(window.pairs),
            axes=None if self.axes is None else np.pad(self.axes, (0, more), "edge"),
            lines=self.lines and Lines(*map(np.hstack, zip(self.lines, unseen, strict=True))),
            alternative=self.alternative and self.alternative.with_pairs(window.pairs),
        ).with_ties_broken()
