"""The fits that are tried for measured angles, simplest first. None stands for one that failed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

import ropekit
from ropekit._diagnosis.angles import UNKNOWN_VARIANCE, MeasuredAngles, measure
from ropekit._diagnosis.axes import find_grid, fit_axes
from ropekit._diagnosis.fit import Fit
from ropekit._diagnosis.frequencies import FrequencyList
from ropekit._diagnosis.irregular import fit_irregular, fit_reciprocal, fit_token_positions
from ropekit._diagnosis.regular import RegularSearch
from ropekit._diagnosis.result import LONG_CONTEXT
from ropekit._diagnosis.sample import Tensors
from ropekit._diagnosis.window_bounds import wider_windows
from ropekit._diagnosis.windows import Window

_Trial = tuple[MeasuredAngles, str | FrequencyList]
_GRID_TOKENS = 8192  # more than two frames of a 720p video
_GRID_ROWS = 1 << 13


@dataclass
class Candidates:
    tensors: Tensors
    widest: MeasuredAngles
    narrowest: list[MeasuredAngles]  # more than one, if the window's first pairs may be hidden
    model: ropekit.Rope | None

    def __iter__(self) -> Iterator[Fit | None]:
        if self.tensors.axis_positions is not None:
            for angles, kind in self._with_axes("linear", "listed"):
                yield fit_axes(angles, self.tensors.given_start, kind)
            return
        yield from self._with_one_axis()
        axes = self.model and self.model.axes
        for angles, frequencies in self._known() if axes else ():
            for standard in angles.under_each_convention():
                yield fit_token_positions(Fit(standard, frequencies, axes=np.array(axes)))
        yield from self._on_a_grid()

    def _with_one_axis(self) -> Iterator[Fit | None]:
        likely = RegularSearch.under_likely_conventions
        for angles, frequencies in self._known():
            yield from (search.given(frequencies) for search in likely(angles))
            yield from fit_irregular(angles, frequencies)
        searches = [search for angles in self.narrowest for search in likely(angles)]
        yield from (search.formula(kind) for kind in ("default", "linear") for search in searches)
        yield from (fit for angles in self.narrowest for fit in fit_reciprocal(angles))
        yield from map(RegularSearch.proportional, searches)
        yield from map(RegularSearch.ramp, searches)
        yield from (fit for angles in self.narrowest for fit in fit_irregular(angles, None))
        yield from map(RegularSearch.listed, searches)

    def _with_axes(self, *scalings: str) -> Iterator[_Trial]:
        """The first pairs may be on an axis that does not move, so only the end is trimmed."""
        widest, window = self.widest, self.widest.window
        width = self.narrowest[0].window.end - window.offset
        fits_blocks = not window.permutes and width % window.block_width == 0
        narrow = measure(widest.sample, window.resized(width)) if fits_blocks else widest
        trials: list[_Trial] = [*self._known(), (narrow, "default"), (widest, "axial")]
        for angles, kind in (*trials, *((narrow, scaling) for scaling in scalings)):
            yield from ((standard, kind) for standard in angles.under_each_convention())

    def _on_a_grid(self) -> Iterator[Fit]:
        """The grid is found in a long run of consecutive tokens, which the sample does not have."""
        first, sample, window = self.tensors.first_sampled, self.widest.sample, self.widest.window
        rows, tensors = np.s_[:1, first : first + _GRID_TOKENS], self.tensors
        run = replace(tensors, before=tensors.before[rows], after=tensors.after[rows])
        heads = sample.heads[: max(_GRID_ROWS // run.before.shape[1], 2)]
        parts = [measure(chunk.part(slice(None), heads), window) for chunk in run.chunks()]
        values, variances = np.concatenate([(x.values, x.variances) for x in parts], axis=1)
        grid = find_grid(replace(self.widest, values=values, variances=variances))
        beyond = UNKNOWN_VARIANCE * (sample.tokens - first >= len(grid))[:, None]
        positions = grid.take(sample.tokens - first, axis=0, mode="clip")
        for x, kind in self._with_axes() if grid.shape[1] > 1 else ():
            placed = replace(x, relative_positions=positions, variances=x.variances + beyond)
            if fit := fit_axes(placed, None, kind):
                yield replace(fit, measured=x).located()

    def _known(self) -> Iterator[tuple[MeasuredAngles, FrequencyList]]:
        """The model's frequencies, in whichever pairing the data has."""
        if self.model is None:
            return
        sample, widest, keywords = self.widest.sample, self.widest.window, self.model._keywords
        wanted = Window.of(keywords, sample.head_dim)
        windows = [window for x in self.narrowest for window in (x.window, *wider_windows(x))]
        if self.model.axes and not widest.permutes and wanted.width % widest.block_width == 0:
            covers = wanted.offset <= windows[0].offset and windows[0].end <= wanted.end
            windows = [widest.resized(wanted.width).moved(wanted.offset)] * covers
        windows = [window for window in windows if window.width == wanted.width]
        kind = keywords.get("scaling", {}).get("rope_type")
        runs = tuple(width // 2 for width in keywords.get("widths", ()))
        for length in {"dynamic": (), "longrope": (None, LONG_CONTEXT)}.get(kind, (None,)):
            frequencies = FrequencyList(self.model.frequencies(length), 0.0, keywords, runs)
            yield from ((measure(sample, window), frequencies) for window in windows[:1])
