"""The order in which explanations are tried."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

import ropekit
from ropekit._diagnosis import window_bounds
from ropekit._diagnosis.angles import MeasuredAngles, measure
from ropekit._diagnosis.answer import answer, no_rotation, partial_answer
from ropekit._diagnosis.fit import Fit
from ropekit._diagnosis.frequencies import FrequencyList
from ropekit._diagnosis.irregular import fit_irregular
from ropekit._diagnosis.numbers import Array, format_ranges
from ropekit._diagnosis.regular import RegularSearch
from ropekit._diagnosis.result import Diagnosis, Finding, window_of
from ropekit._diagnosis.sample import Sample, Tensors
from ropekit._diagnosis.windows import Window, likely_windows

_MAX_NOISE = 0.15  # of a typical pair's length
_PLAIN_SIGMAS = 300  # a pair this far from angle 0 would leave its slower neighbour visible
_LONG_CONTEXT = 1 << 40
_MIN_ROWS_FOR_A_PART = 16  # with fewer, and no formula to confirm it, a pairing can fit by chance


def diagnose(tensors: Tensors, model: ropekit.Rope | None = None) -> Diagnosis:
    """``model`` is tried first. It can settle values that the data alone leaves open."""
    best: Diagnosis | None = None
    for layout, swap in _layouts(tensors):
        result = _diagnose_layout(layout, model)
        if swap and (result.explained or result.pairing):
            result.findings.insert(
                0, Finding("axes_swapped", f"Token and head axes are swapped: {swap}.")
            )
        if result.explained and not result.has("irregular_positions"):
            return result
        if not swap and result.has("unconfirmed"):
            return result
        if best is None or (result.explained, bool(result.pairing)) > (
            best.explained,
            bool(best.pairing),
        ):
            best = result
    if best is None:
        best = Diagnosis()
    if not best.explained and best.pairing is None:
        best.note("nothing_fits", "No RoPE turns the first tensor into the second.")
    return best


def _layouts(tensors: Tensors) -> Iterator[tuple[Tensors, str | None]]:
    """The tensors as they were described, then with tokens and heads mixed up in each way."""
    before, after = tensors.before, tensors.after
    options = [
        (before, after, None),
        (before.swapaxes(1, 2), after.swapaxes(1, 2), "the angle follows the axis given as heads"),
        (before, after.swapaxes(1, 2), "the second tensor is the first one's transpose"),
        (before.swapaxes(1, 2), after, "the first tensor is the second one's transpose"),
        (_reordered(before), _reordered(after), "in memory, the other one is the outer axis"),
        (before, _reordered(after), "the second tensor lies in memory in the other order"),
        (_reordered(before), after, "the first tensor lies in memory in the other order"),
    ]
    seen = set()
    for first, second, swap in options:
        # The stride of an axis of length 1 means nothing.
        key = (
            first.shape,
            *(tuple(np.multiply(v.strides, np.greater(v.shape, 1))) for v in (first, second)),
        )
        has_positions = tensors.positions is None or tensors.positions.shape == first.shape[:2]
        if first.shape == second.shape and has_positions and key not in seen:
            seen.add(key)
            yield replace(tensors, before=first, after=second), swap


def _reordered(x: Array) -> Array:
    """The same bytes and counts, with the other of tokens and heads as the outer axis in memory."""
    (b, s, h, d), (_, token, head, _) = x.shape, x.strides
    if token == head * h:
        return x.reshape(b, h, s, d).swapaxes(1, 2)
    return x.swapaxes(1, 2).reshape(x.shape) if head == token * s else x


def _diagnose_layout(tensors: Tensors, model: ropekit.Rope | None) -> Diagnosis:
    sample = next(tensors.samples())
    result = _explain(tensors, sample, model)
    result.precision = sample.precision
    if sample.non_finite_rows:
        result.explained = False
        result.note(
            "not_finite", f"NaN or infinity in {sample.non_finite_rows} of the rows that were read."
        )
    cleared = np.flatnonzero(sample.before.any(axis=(0, 1)) & ~sample.after.any(axis=(0, 1)))
    if len(cleared) and not result.explained:
        result.note(
            "zeros", f"Channels {format_ranges(cleared)} became zero. Were they never written?"
        )
    return result


def _explain(tensors: Tensors, sample: Sample, model: ropekit.Rope | None) -> Diagnosis:
    if not sample.before.any():
        return Diagnosis(findings=[Finding("zeros", "The first tensor holds only zeros.")])
    if unrotated := no_rotation(tensors):
        return unrotated

    fallback = Diagnosis()
    for window in likely_windows(sample):
        widest = measure(sample, window)
        if widest.length_error > _MAX_NOISE or not widest.heads_agree:
            continue
        windows = window_bounds.narrowest_windows(sample, widest)
        options = [widest if w == window else measure(sample, w) for w in windows]
        options = [
            o for o in options if o.heads_agree and not o.amplitude_outliers(o.amplitude()).any()
        ]
        for angles, fit in _fits(sample, options, model):
            result = answer(
                tensors, sample, angles, fit, offset_is_sure=_offset_is_sure(fit, options)
            )
            if result.explained:
                return result
            fallback = fallback if fallback.findings else result
            break  # the angles fit, so other formulas would fail on the same values
        rows = sample.before.shape[0] * sample.before.shape[1]
        if options and not fallback.findings and rows >= _MIN_ROWS_FOR_A_PART:
            fallback = partial_answer(sample, options)
    return fallback


def _offset_is_sure(fit: Fit, options: list[MeasuredAngles]) -> bool:
    """Hidden first pairs look like linear scaling, unless a formula starts at frequency 1."""
    return len(options) == 1 or bool(fit.frequencies.inv_freq()[0] == 1)


def _fits(
    sample: Sample, options: list[MeasuredAngles], model: ropekit.Rope | None
) -> Iterator[tuple[MeasuredAngles, Fit]]:
    """Simplest first."""
    if model is not None and options:
        yield from _fits_of_model(sample, options, model)
    searches = [
        search for angles in options for search in RegularSearch.under_likely_conventions(angles)
    ]

    def each(
        attempt: Callable[[RegularSearch], Fit | None],
    ) -> Iterator[tuple[MeasuredAngles, Fit]]:
        return ((search.angles, fit) for search in searches if (fit := attempt(search)))

    yield from each(lambda search: search.formula("default"))
    yield from each(lambda search: search.formula("linear"))
    yield from each(lambda search: _proportional(sample, search))
    yield from each(RegularSearch.ramp)
    yield from ((angles, fit) for angles in options if (fit := fit_irregular(angles, None)))
    yield from each(RegularSearch.listed)


def _proportional(sample: Sample, search: RegularSearch) -> Fit | None:
    """The pairs stop all at once. A steep ramp could look like that, if they were slow already."""
    angles = search.angles
    moving = np.flatnonzero(search.convention.to_standard(angles).rotated_pairs())
    rotated_pairs = int(moving[-1]) + 1 if len(moving) else 0
    if not 0 < rotated_pairs < angles.window.pairs:
        return None
    unrotated = np.concatenate(
        [channels[rotated_pairs:] for channels in angles.window.output_channels()]
    )
    is_plain = (angles.values**2 / angles.variances)[:, rotated_pairs - 1].sum() > _PLAIN_SIGMAS**2
    if sample.changed[..., unrotated].any() and not is_plain:
        return None
    return search.formula("proportional", rotated_pairs)


def _fits_of_model(
    sample: Sample, options: list[MeasuredAngles], model: ropekit.Rope
) -> Iterator[tuple[MeasuredAngles, Fit]]:
    """The model's frequencies, in whichever pairing the data has."""
    wanted = window_of(model, sample.head_dim)
    windows: list[Window] = [
        window
        for angles in options
        for window in (angles.window, *window_bounds.wider_windows(sample, angles))
        if window.width == wanted.width
    ]
    kind = model._keywords.get("scaling", {}).get("rope_type")
    if not windows or kind == "dynamic":
        return
    angles = measure(sample, windows[0])
    for seq_len in (None, _LONG_CONTEXT) if kind == "longrope" else (None,):
        known = FrequencyList(model.frequencies(seq_len), keywords=model._keywords)
        fits = (search.given(known) for search in RegularSearch.under_likely_conventions(angles))
        if fit := next(filter(None, fits), None) or fit_irregular(angles, known):
            yield angles, fit
