"""The fits that are tried for measured angles, simplest first. None stands for one that failed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

import ropekit
from ropekit._diagnosis.angles import UNKNOWN_VARIANCE, MeasuredAngles, measure
from ropekit._diagnosis.axes import find_grid, fit_axes
from ropekit._diagnosis.fit import Fit
from ropekit._diagnosis.frequencies import FrequencyList
from ropekit._diagnosis.irregular import fit_irregular, fit_reciprocal, fit_token_positions
from ropekit._diagnosis.numbers import Array
from ropekit._diagnosis.regular import RegularSearch
from ropekit._diagnosis.result import LONG_CONTEXT, window_of
from ropekit._diagnosis.sample import Tensors, token_chunks
from ropekit._diagnosis.window_bounds import wider_windows

_Known = list[tuple[MeasuredAngles, FrequencyList]]

_GRID_TOKENS = 8192  # more than two frames of a 720p video
_GRID_ROWS = 1 << 13


def fits(
    tensors: Tensors,
    widest: MeasuredAngles,
    options: list[MeasuredAngles],
    model: ropekit.Rope | None,
) -> Iterator[Fit | None]:
    """``options`` are the narrowest windows."""
    known, start = _frequencies_of(model, widest, options) if model else [], tensors.given_start
    if tensors.axis_positions is not None:
        for angles, kind in _with_axes(widest, options, known, ("linear", "listed")):
            yield from (fit_axes(x, start, kind) for x in angles.under_each_convention())
        return
    yield from _with_one_axis(options, known)
    for angles, frequencies in known if model and model.axes else ():
        for x in angles.under_each_convention():
            yield fit_token_positions(Fit(x, frequencies, axes=np.array(model and model.axes)))
    if (grid := _grid(tensors, widest)).shape[1] < 2:
        return
    index = widest.sample.tokens - tensors.first_sampled
    beyond = UNKNOWN_VARIANCE * (index >= len(grid))[:, None]
    positions = grid[np.minimum(index, len(grid) - 1)]
    for angles, kind in _with_axes(widest, options, known, ()):
        for x in angles.under_each_convention():
            placed = replace(x, relative_positions=positions, variances=x.variances + beyond)
            if fit := fit_axes(placed, None, kind):
                yield replace(fit, measured=x).located()


def _with_one_axis(options: list[MeasuredAngles], known: _Known) -> Iterator[Fit | None]:
    for angles, frequencies in known:
        yield from (x.given(frequencies) for x in RegularSearch.under_likely_conventions(angles))
        yield from fit_irregular(angles, frequencies)
    searches = [x for angles in options for x in RegularSearch.under_likely_conventions(angles)]
    yield from (search.formula(kind) for kind in ("default", "linear") for search in searches)
    yield from (fit for angles in options for fit in fit_reciprocal(angles))
    yield from map(RegularSearch.proportional, searches)
    yield from map(RegularSearch.ramp, searches)
    yield from (fit for angles in options for fit in fit_irregular(angles, None))
    yield from map(RegularSearch.listed, searches)


def _with_axes(
    widest: MeasuredAngles, options: list[MeasuredAngles], known: _Known, scalings: tuple[str, ...]
) -> list[tuple[MeasuredAngles, str | FrequencyList]]:
    """The first pairs may be on an axis that does not move, so only the window's end is trimmed."""
    window, width = widest.window, options[0].window.end - widest.window.offset
    fits_blocks = not window.permutes and width % window.block_width == 0
    narrow = measure(widest.sample, window.resized(width)) if fits_blocks else widest
    return [*known, (narrow, "default"), (widest, "axial"), *((narrow, x) for x in scalings)]


def _grid(tensors: Tensors, widest: MeasuredAngles) -> Array:
    """Measures a long run of consecutive tokens, which the sample does not have."""
    first, (_, tokens, heads, channels) = tensors.first_sampled, tensors.before.shape
    count = min(tokens - first, _GRID_TOKENS)
    chosen = widest.sample.heads[: max(_GRID_ROWS // count, 2)]
    chunks = (slice(first + x.start, first + x.stop) for x in token_chunks(count, heads * channels))
    parts = [measure(tensors.read(0, x).part(slice(None), chosen), widest.window) for x in chunks]
    values, variances = np.concatenate([(x.values, x.variances) for x in parts], axis=1)
    return find_grid(replace(widest, values=values, variances=variances))


def _frequencies_of(
    model: ropekit.Rope, widest: MeasuredAngles, options: list[MeasuredAngles]
) -> _Known:
    """The model's frequencies, in whichever pairing the data has."""
    wanted, keywords = window_of(model, widest.sample.head_dim), model._keywords
    windows = [window for x in options for window in (x.window, *wider_windows(x))]
    if model.axes and not widest.window.permutes and wanted.width % widest.window.block_width == 0:
        covers = wanted.offset <= windows[0].offset and windows[0].end <= wanted.end
        windows = [widest.window.resized(wanted.width).moved(wanted.offset)] * covers
    windows = [window for window in windows if window.width == wanted.width]
    kind = keywords.get("scaling", {}).get("rope_type")
    if not windows or kind == "dynamic":
        return []
    angles = measure(widest.sample, windows[0])
    lengths = (None, LONG_CONTEXT) if kind == "longrope" else (None,)
    return [(angles, FrequencyList(model.frequencies(n), keywords=keywords)) for n in lengths]
