"""The fits that are tried for measured angles, simplest first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

import ropekit
from ropekit._diagnosis import window_bounds
from ropekit._diagnosis.angles import UNKNOWN_VARIANCE, MeasuredAngles, measure
from ropekit._diagnosis.axes import find_grid, fit_axes
from ropekit._diagnosis.fit import CONVENTIONS, Fit
from ropekit._diagnosis.frequencies import FrequencyList
from ropekit._diagnosis.irregular import fit_irregular, fit_reciprocal, fit_token_positions
from ropekit._diagnosis.numbers import Array
from ropekit._diagnosis.regular import RegularSearch
from ropekit._diagnosis.result import LONG_CONTEXT, keywords_of, window_of
from ropekit._diagnosis.sample import Sample, Tensors, token_chunks

Fits = Iterator[tuple[MeasuredAngles, Fit]]

_PLAIN_SIGMAS = 300  # a pair this far from angle 0 would leave its slower neighbour visible
_GRID_TOKENS = 8192  # more than two frames of a 720p video
_GRID_ROWS = 1 << 13


def fits(
    tensors: Tensors,
    sample: Sample,
    widest: MeasuredAngles,
    options: list[MeasuredAngles],
    model: ropekit.Rope | None,
) -> Fits:
    """``options`` are the narrowest windows. With several axes, the first pairs may not move."""
    known = list(_frequencies_of(model, sample, widest, options)) if model else []
    trimmed = widest.window
    if not trimmed.permutes and (options[0].window.end - trimmed.offset) % trimmed.block_width == 0:
        trimmed = trimmed.resized(options[0].window.end - trimmed.offset)

    def with_axes(placed: Callable[[MeasuredAngles], MeasuredAngles], start: int | None) -> Fits:
        narrow = measure(sample, trimmed)
        trials: list[tuple[MeasuredAngles, str, FrequencyList | None]]
        trials = [(angles, "listed", frequencies) for angles, frequencies in known]
        trials += [(narrow, "default", None), (widest, "axial", None)]
        trials += [(narrow, kind, None) for kind in ("linear", "listed") if start is not None]
        for angles, kind, frequencies in trials:
            if fit := fit_axes(placed(angles), start, kind, frequencies):
                yield angles, fit

    if sample.relative_positions.ndim == 2:
        yield from with_axes(lambda angles: angles, tensors.given_start)
        return
    yield from _with_one_axis(sample, options, known)
    for angles, frequencies in known if model and model.axes else ():
        for convention in CONVENTIONS:
            standard = convention.to_standard(angles)
            if fit := fit_token_positions(standard, frequencies, np.array(model and model.axes)):
                yield angles, replace(fit, convention=convention)
    grid = _grid(tensors, sample, widest)
    if grid.shape[1] > 1:
        index = sample.tokens - tensors.first_sampled
        beyond = UNKNOWN_VARIANCE * (index >= len(grid))[:, None]
        positions = grid[np.minimum(index, len(grid) - 1)]
        for angles, fit in with_axes(
            lambda x: replace(x, relative_positions=positions, variances=x.variances + beyond), None
        ):
            yield angles, fit.located(fit.convention.to_standard(angles))


def _grid(tensors: Tensors, sample: Sample, widest: MeasuredAngles) -> Array:
    """Measures a long run of consecutive tokens, which the sample does not have."""
    first, (_, tokens, heads, channels) = tensors.first_sampled, tensors.before.shape
    count = min(tokens - first, _GRID_TOKENS)
    chosen = sample.heads[: max(_GRID_ROWS // count, 2)]
    chunks = (slice(first + x.start, first + x.stop) for x in token_chunks(count, heads * channels))
    parts = [measure(tensors.read(0, x).part(slice(None), chosen), widest.window) for x in chunks]
    values, variances = np.concatenate([(x.values, x.variances) for x in parts], axis=1)
    return find_grid(replace(widest, values=values, variances=variances))


def _with_one_axis(
    sample: Sample, options: list[MeasuredAngles], known: list[tuple[MeasuredAngles, FrequencyList]]
) -> Fits:
    for angles, frequencies in known:
        found = (x.given(frequencies) for x in RegularSearch.under_likely_conventions(angles))
        if fit := next(filter(None, found), None) or fit_irregular(angles, frequencies):
            yield angles, fit
    searches = [x for angles in options for x in RegularSearch.under_likely_conventions(angles)]

    def each(attempt: Callable[[RegularSearch], Fit | None]) -> Fits:
        return ((search.angles, fit) for search in searches if (fit := attempt(search)))

    yield from each(lambda search: search.formula("default"))
    yield from each(lambda search: search.formula("linear"))
    yield from ((angles, fit) for angles in options if (fit := fit_reciprocal(angles)))
    yield from each(lambda search: _proportional(sample, search))
    yield from each(RegularSearch.ramp)
    yield from ((angles, fit) for angles in options if (fit := fit_irregular(angles, None)))
    yield from each(RegularSearch.listed)


def _proportional(sample: Sample, search: RegularSearch) -> Fit | None:
    """The pairs stop all at once. A steep ramp could look like that, if they were slow already."""
    angles = search.angles
    moving = np.flatnonzero(search.convention.to_standard(angles).rotated_pairs())
    count = int(moving[-1]) + 1 if len(moving) else 0
    if not 0 < count < angles.window.pairs:
        return None
    unrotated = np.concatenate([channels[count:] for channels in angles.window.output_channels()])
    is_plain = (angles.values**2 / angles.variances)[:, count - 1].sum() > _PLAIN_SIGMAS**2
    if sample.changed[..., unrotated].any() and not is_plain:
        return None
    return search.formula("proportional", count)


def _frequencies_of(
    model: ropekit.Rope, sample: Sample, widest: MeasuredAngles, options: list[MeasuredAngles]
) -> Iterator[tuple[MeasuredAngles, FrequencyList]]:
    """The model's frequencies, in whichever pairing the data has."""
    wanted, keywords = window_of(model, sample.head_dim), keywords_of(model)
    windows = [w for x in options for w in (x.window, *window_bounds.wider_windows(sample, x))]
    if model.axes and not widest.window.permutes and wanted.width % widest.window.block_width == 0:
        covering = widest.window.resized(wanted.width).moved(wanted.offset)
        covers = covering.offset <= windows[0].offset and windows[0].end <= covering.end
        windows = [covering] if covers else []
    windows = [window for window in windows if window.width == wanted.width]
    kind = keywords.get("scaling", {}).get("rope_type")
    if windows and kind != "dynamic":
        angles = measure(sample, windows[0])
        for seq_len in (None, LONG_CONTEXT) if kind == "longrope" else (None,):
            yield angles, FrequencyList(model.frequencies(seq_len), keywords=keywords)
