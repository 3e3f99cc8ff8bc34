"""The order in which explanations are tried: what else lies between the tensors, then the RoPE."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

import ropekit
from ropekit._diagnosis.angles import faulty_window, measure
from ropekit._diagnosis.answer import answer
from ropekit._diagnosis.candidates import Candidates
from ropekit._diagnosis.findings import APPLIED_TWICE, no_rotation, partial_answer
from ropekit._diagnosis.noise import fp8_format
from ropekit._diagnosis.norms import find_norm
from ropekit._diagnosis.numbers import TINY, Array, format_ranges
from ropekit._diagnosis.result import Diagnosis, Finding
from ropekit._diagnosis.sample import LEADING_TOKENS, MAX_HEADS, Sample, Tensors
from ropekit._diagnosis.window_bounds import narrowest_windows
from ropekit._diagnosis.windows import likely_windows

_CONTEXT_TOKENS = 16  # that a sample takes in, before the token of interest
_DOUBLE_TOLERANCE = 0.02


def diagnose(tensors: Tensors, model: ropekit.Rope | None = None) -> Diagnosis:
    """``model`` is tried first. It can settle values that the data alone leaves open."""
    if (by_axis := tensors.axis_positions) is not None:
        tensors = _sampled_from(tensors, int((np.ptp(by_axis, axis=1) > 0).argmax()))
    best = _best_variant(tensors, model)
    if by_axis is not None and not best.explained:
        unaided = _best_variant(replace(tensors, positions=None), model)
        if unaided.explained:
            best = unaided
            best.findings = [finding for finding in best.findings if finding.kind != "one_axis"]
            if best.axes is None:
                best.note("one_axis", "All pairs follow one position, and not the given axes.")
            else:
                best.note("irregular_positions", "The positions are not the given ones.")
    if not best.explained and best.pairing is None:
        best.note("nothing_fits", "No RoPE was found that turns the first tensor into the second.")
    before, after = (Tensors(x, x).wide_sample().before for x in (tensors.before, tensors.after))
    if (dtype := fp8_format(after)) and not fp8_format(before):
        best.findings = [x for x in best.findings if x.kind not in ("noise", "zeros")]
        best.note("fp8", f"The second tensor was rounded through FP8 ({dtype}), as in a key cache.")
    return best


def _best_variant(tensors: Tensors, model: ropekit.Rope | None) -> Diagnosis:
    results = []
    for variant, finding in _variants(tensors):
        result = _if_applied_twice(variant, model, _diagnose_variant(variant, model))
        if finding and (result.explained or result.pairing or finding.kind == "norm"):
            result.findings.insert(0, _about_permutation(finding, result))
        results.append(result)
        if _rank(result)[0] or (result.has("unconfirmed") and not result.has("axes_swapped")):
            break
    return max(results, key=_rank)


def _rank(result: Diagnosis) -> tuple[bool, ...]:
    is_even = not result.has("irregular_positions")
    return result.explained and is_even, result.explained, result.has("norm"), bool(result.pairing)


def _sampled_from(tensors: Tensors, token: int) -> Tensors:
    """So that the sample's leading run holds that token and many after it."""
    first = min(token - _CONTEXT_TOKENS, tensors.before.shape[1] - LEADING_TOKENS)
    return replace(tensors, first_sampled=first) if first > _CONTEXT_TOKENS else tensors


def _variants(tensors: Tensors) -> Iterator[tuple[Tensors, Finding | None]]:
    """The tensors as they were described, and then with each usual difference undone."""
    seen = set()
    for before, after, swap in _layouts(tensors.before, tensors.after):
        # The stride of an axis of length 1 means nothing.
        strides = (tuple(np.multiply(x.strides, np.greater(x.shape, 1))) for x in (before, after))
        key = (before.shape, *strides)
        has_positions = tensors.positions is None or tensors.positions.shape[:2] == before.shape[:2]
        if before.shape == after.shape and has_positions and key not in seen:
            seen.add(key)
            finding = Finding("axes_swapped", f"Token and head axes are swapped: {swap}.")
            yield replace(tensors, before=before, after=after), finding if swap else None
    _, _, heads, channels = tensors.before.shape
    if tensors.before.shape != tensors.after.shape or channels % 2:
        return
    to_adjacent = np.arange(channels).reshape(2, -1).T.ravel()
    for order, name in ((to_adjacent, "interleaved"), (to_adjacent.argsort(), "half")):
        yield replace(tensors, undo=partial(_permuted, order)), Finding("permuted", name)
    if heads <= MAX_HEADS and (found := find_norm(tensors.wide_sample())):
        yield replace(tensors, undo=found[0].undo, has_norm=True), Finding("norm", found[1])


def _permuted(order: Array, before: Array, after: Array) -> tuple[Array, Array]:
    return before.take(order, axis=2), after


def _layouts(before: Array, after: Array) -> list[tuple[Array, Array, str | None]]:
    def reordered(x: Array) -> Array:
        """The same bytes and counts, with the other of tokens and heads outermost in memory."""
        (b, s, h, d), (_, token, head, _) = x.shape, x.strides
        if token == head * h:
            return x.reshape(b, h, s, d).swapaxes(1, 2)
        return x.swapaxes(1, 2).reshape(x.shape) if head == token * s else x

    return [
        (before, after, None),
        (before.swapaxes(1, 2), after.swapaxes(1, 2), "the angle follows the axis given as heads"),
        (before, after.swapaxes(1, 2), "the second tensor is the first one's transpose"),
        (before.swapaxes(1, 2), after, "the first tensor is the second one's transpose"),
        (reordered(before), reordered(after), "in memory, the other one is the outer axis"),
        (before, reordered(after), "the second tensor lies in memory in the other order"),
        (reordered(before), after, "the first tensor lies in memory in the other order"),
    ]


def _about_permutation(finding: Finding, result: Diagnosis) -> Finding:
    """Completes a finding that names only the second tensor's order. Others pass through."""
    if finding.kind != "permuted":
        return finding
    order, other = finding.message, "half" if finding.message == "interleaved" else "interleaved"
    said = (
        f"Each head's channels are permuted between the tensors, from {other} to {order} order, "
        "as between a model's weights and llama.cpp's."
    )
    if result.pairing in (None, order):
        same = f" This equals {other} pairing on the first tensor, and gives the same scores."
        return Finding("permuted", said + same * bool(result.pairing))
    return Finding("permuted_and_mispaired", f"{said} Weights in that order need {order} pairing.")


def _if_applied_twice(tensors: Tensors, model: ropekit.Rope | None, result: Diagnosis) -> Diagnosis:
    """Two rotations are one at twice the position, and so look like twice the frequencies."""
    fastest = abs(model.frequencies()).max() + TINY if model else 1

    def is_multiple(found: Diagnosis, times: int) -> bool:
        return bool(abs(max(found.frequencies or [0]) / fastest - times) < _DOUBLE_TOLERANCE)

    if not is_multiple(result, 2) and not result.has("unexplained_angles"):
        return result
    counted = np.broadcast_to(np.arange(tensors.before.shape[1]), tensors.before.shape[:2])
    positions = counted if tensors.positions is None else tensors.positions
    doubled = _diagnose_variant(replace(tensors, positions=2 * positions), model)
    if not _rank(doubled)[0] or not is_multiple(doubled, 1) or (doubled.first_position or 0) % 2:
        return result
    doubled.first_position = doubled.first_position and doubled.first_position // 2
    doubled.findings = [f for f in doubled.findings if f.kind != "shifted_positions"]
    doubled.note("applied_twice", APPLIED_TWICE)
    return doubled


def _diagnose_variant(tensors: Tensors, model: ropekit.Rope | None) -> Diagnosis:
    unrotated, first_changed = no_rotation(tensors)
    if unrotated:
        return unrotated
    tensors = tensors if tensors.first_sampled else _sampled_from(tensors, first_changed)
    sample = tensors.sample()
    result = _explain(tensors, sample, model)
    # Underrated noise rejects the right formula, which leaves no fit, or a frequency for each pair.
    is_close = (result.pairing or result.first_wrong_token in (0, 1)) and not sample.lenient
    if is_close and (not result.explained or result.has("per_pair_frequencies")):
        second = _explain(tensors, replace(sample, lenient=True), model)
        result = second if second.explained else result
    # The sample may have missed a part, such as one image in a long text.
    if (later := _sampled_from(tensors, result.first_wrong_token or 0)) is not tensors:
        second = _explain(later, later.sample(), model)
        result = second if second.explained else result
    result.precision = sample.precision
    result.note_non_finite(sample.non_finite_rows)
    cleared = np.flatnonzero(sample.before.any(axis=(0, 1)) & ~sample.after.any(axis=(0, 1)))
    if len(cleared) and not result.explained:
        result.note("zeros", f"Channels {format_ranges(cleared)} became zero. Never written?")
    return result


def _explain(tensors: Tensors, sample: Sample, model: ropekit.Rope | None) -> Diagnosis:
    fallback = Diagnosis()
    windows = (window for find in (likely_windows, faulty_window) for window in find(sample))
    for window in windows if sample.before.any() else ():
        if not (widest := measure(sample, window)).is_rotation:
            continue
        options = [widest if w == window else measure(sample, w) for w in narrowest_windows(widest)]
        options = [x for x in options if not x.amplitude_outliers(x.amplitude()).any()]
        if not (options := [x for x in options if x.is_rotation]):
            continue
        # Only the first fit is confirmed. The angles fit, so others would fail on the same values.
        if fit := next(filter(None, Candidates(tensors, widest, options, model)), None):
            if (result := answer(tensors, fit, model)).explained:
                return result
            fallback = fallback if fallback.findings else result
        if not fallback.findings:
            fallback = partial_answer(tensors, options[0])
    return fallback
