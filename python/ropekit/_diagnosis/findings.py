"""Puts into words what was seen. Each sentence says only what was checked."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ropekit._diagnosis.angles import MeasuredAngles
from ropekit._diagnosis.confirm import Comparison
from ropekit._diagnosis.fit import Fit
from ropekit._diagnosis.noise import Noise
from ropekit._diagnosis.numbers import ROUNDING_ERROR, TINY, Array, format_ranges
from ropekit._diagnosis.result import REVERSED, Diagnosis, format_setting
from ropekit._diagnosis.sample import Tensors
from ropekit._diagnosis.windows import FAULTS, as_complex

_MAX_EQUAL_NOISE = 0.05  # relative, between tensors that count as equal
_PROOF_RATIO = 50  # of a pair's squared movement to its squared change in length
_MIN_PROOFS = 16  # pairs times rows. With fewer, and no formula, a pairing can fit by chance.
_SAME_LENGTH = 8 * ROUNDING_ERROR["bfloat16"]  # relative, of a squared length
APPLIED_TWICE = "The rotation was applied twice, or every position is doubled."
_MIN_DOUBLED_POSITIONS = 3
_MIN_IMAGE_TOKENS, _SHOWN_TOKENS = 8, 256
_ROW_MAJOR_SHARE = 0.6  # an axis that changes at more of an image's tokens than this is its last


def no_rotation(tensors: Tensors) -> tuple[Diagnosis | None, int]:
    """The report for tensors that differ only by a factor and noise, or else where they differ."""
    result, scale, squares, sizes = Diagnosis(explained=True), 0.0, 0.0, TINY
    for chunk in tensors.chunks():
        x, y = chunk.before, chunk.after
        if not scale and x.any():
            scale, result.precision = float(np.vdot(x, y) / np.vdot(x, x)), chunk.precision
            scale = 1.0 if abs(scale - 1) < ROUNDING_ERROR["bfloat16"] else max(scale, TINY)
        errors, rounding = (y - scale * x) ** 2, 4 * Noise(result.precision or "float64").sigma
        for axes in ((1, 2), (0, 1), (0, 2)):
            shares = np.sqrt(errors.sum(axis=axes) / ((y**2).sum(axis=axes) + TINY))
            # Noise is spread evenly, where the least rotation shows in the first pairs.
            noise = min(3 * float(np.median(shares)), _MAX_EQUAL_NOISE)
            if shares.max() > max(rounding, noise) or scale == TINY:
                first = int(chunk.tokens[chunk.changed.any(axis=(1, 2)).argmax()])
                return None, 0 if chunk.sequence else first
        result.note_non_finite(chunk.non_finite_rows)
        squares, sizes = squares + errors.sum(), sizes + np.vdot(y, y)
    if result.explained and not scale:
        result.explained = False
        result.note("zeros", "Both tensors hold only zeros.")
    elif result.explained:
        result.amplitude, result.error = float(f"{scale:.4g}"), float(np.sqrt(squares / sizes))
        change = "equal" if scale == 1 else f"equal but for a factor of {scale:.4g}"
        why = "RoPE was skipped, both were dumped after it ran, or every position is 0"
        result.note("no_rotation", f"No rotation at all: the tensors are {change}. {why}.")
    return result, 0


def partial_answer(tensors: Tensors, angles: MeasuredAngles) -> Diagnosis:
    """For pairs that plainly rotated, by angles that no formula gives."""
    sample, window, amplitude = angles.sample, angles.window, angles.amplitude()
    x, y = as_complex(sample, window)
    # The pairing is proved only by many pairs that moved far more than their lengths changed.
    moved = (np.abs(y - angles.amplitudes * x) ** 2).sum(axis=(0, 1))
    length_changes = ((np.abs(y) - angles.amplitudes * np.abs(x)) ** 2).sum(axis=(0, 1))
    proofs = ((moved > _PROOF_RATIO * length_changes) & angles.rotated_pairs()).sum()
    if proofs < 2 or x.shape[0] * x.shape[1] < _MIN_PROOFS or window.fault:
        return Diagnosis()
    sure = window.keywords() if window.width == sample.head_dim else {"pairing": window.pairing}
    result = Diagnosis(**sure, amplitude=float(f"{amplitude:.4g}"))
    changed = np.zeros(tensors.before.shape[1], bool)
    for chunk in tensors.chunks():
        x, y = (np.abs(pairs) ** 2 for pairs in as_complex(chunk, window))
        changed[chunk.tokens] |= (abs(amplitude**2 * x - y) > _SAME_LENGTH * y).any(axis=(1, 2))
    lengths = "keep their lengths" if amplitude == 1 else f"are scaled by {amplitude:.4g}"
    if changed.any():
        lengths = f"some change their lengths (in tokens {_where(changed)})"
    result.note(
        "unexplained_angles",
        f"Pairs in channels {window.offset}..{window.end - 1} turn and {lengths}, but no "
        "frequencies and positions were found that give their angles. Known positions, a config "
        "or more tokens may help.",
    )
    return result


def _where(mask: Array) -> str:
    return format_ranges(np.flatnonzero(mask))


def note_mistakes(result: Diagnosis, fit: Fit) -> None:
    if fault := fit.measured.window.fault:
        result.note(fault, FAULTS[fault])
    if fit.measured.swapped:
        result.note("cos_sin_swapped", "cos and sin are swapped.")
    if fit.measured.sign < 0:
        result.note("reversed", REVERSED)
    if parts := fit.rounding.parts:
        what = " and ".join(parts).replace(" and ", ", ", len(parts) - 2)
        said = f"The {what} were rounded to {fit.rounding.dtype}. Keep them in float32 or wider."
        result.note(f"rounded_{parts[0]}", said)
    if result.theta and result.theta < 1:
        theta = format_setting(1 / result.theta)
        said = f"The frequencies are reciprocal: {theta}^(2i/d), where they should be ^(-2i/d)."
        result.note("reciprocal_frequencies", said)
    if result.scaling == {"rope_type": "per_pair"}:
        said = "No formula was found for the frequencies. LongRoPE's have none, and hide theta."
        result.note("per_pair_frequencies", said)


def note_positions(result: Diagnosis, fit: Fit, tensors: Tensors) -> None:
    given_start = tensors.given_start
    if fit.token_positions is None:
        if given_start is not None and given_start not in fit.starts:
            amount = f"{fit.starts[0] - given_start:+d}" if len(fit.starts) == 1 else "one amount"
            result.note("shifted_positions", f"The positions are off by {amount} from the given.")
        return
    shown = np.r_[0, tensors.first_sampled + 1 : tensors.before.shape[1]][:_SHOWN_TOKENS]
    positions = np.asarray(fit.for_tokens(tensors.read(0, shown)).token_positions)
    result.first_position = None if positions[0, 0] % 1 else int(positions[0, 0])
    skip = bool(tensors.first_sampled)
    positions, at = positions[skip:], f" at token {tensors.first_sampled + 1} with" * skip
    positions = positions[~np.isnan(positions).any(axis=1)]  # rows of zeros have none
    begins = [
        format_ranges(x.astype(int))
        if not (x % 1).any()
        else f"near {x[0]:.1f}, and reaches about {x.max():.1f}"
        for x in positions.T
    ]
    if fit.axes is None:
        rule = "consecutive" if given_start is None else "the given ones"
        said = f"The positions are not {rule}. They begin{at} {begins[0]}."
        result.note("irregular_positions", said)
        return
    listed = " ".join(f"Axis {axis} begins{at} {text}." for axis, text in enumerate(begins))
    result.note("several_axes", f"These positions were read from the data, not checked. {listed}")
    if not (positions % 2).any() and len(np.unique(positions)) > _MIN_DOUBLED_POSITIONS:
        result.note("applied_twice", APPLIED_TWICE)
    changes = np.diff(positions.round(), axis=0) != 0
    in_image = changes[~changes[:, 0] & changes.any(axis=1)] if len(begins) == 3 else []
    if len(in_image) >= _MIN_IMAGE_TOKENS and np.mean(in_image, axis=0)[1] > _ROW_MAJOR_SHARE:
        said = "Axis 1 changes from token to token, where a grid stored row by row changes axis 2."
        result.note("position_axes_swapped", f"{said} Height and width seem to be swapped.")


def note_axes(result: Diagnosis, tensors: Tensors, expected: Sequence[int] | None) -> None:
    """Compares the axes that were found with a config's, or else with the usual order."""
    if result.axes is None:
        if expected:
            said = f"All pairs follow one position, and the config has {max(expected) + 1} axes."
            result.note("one_axis", f"{said} That is right only if every token is text.")
        return
    order = [axis for axis in dict.fromkeys(result.axes) if axis is not None]
    given = tensors.axis_positions
    varying = [] if given is None else np.flatnonzero(np.ptp(given, axis=0)).tolist()
    moving = [axis for axis in order if axis in varying]
    seen = {(a, b) for a, b in zip(expected or (), result.axes, strict=False) if b is not None}
    if len(order) == 1 and len(varying) > 1 and (not expected or len(seen) > 1):
        result.note("one_axis", f"Every pair that shows its axis follows axis {order[0]}.")
    elif len(seen) > min(len({a for a, _ in seen}), len({b for _, b in seen})):
        result.note("wrong_sections", "The pairs are not shared among the axes as the config says.")
    elif varying and (moves := [f"axis {a} follow axis {b}" for a, b in sorted(seen) if a != b]):
        said = f"Position axes are swapped: the config's pairs of {', and those of '.join(moves)}."
        result.note("position_axes_swapped", said)
    elif not expected and moving != varying[: len(moving)]:
        said = f"The pairs follow the axes in the order {moving}, and most models use {varying}."
        result.note("position_axes_swapped", f"{said} Position axes seem to be swapped.")


def note_comparison(result: Diagnosis, found: Comparison) -> Diagnosis:
    """The result with its error, or a report of where the engine disagrees with it."""
    tokens, heads = found.wrong_rows.max(axis=1), found.wrong_rows.max(axis=0)
    if tokens.any():
        failed = Diagnosis(error_map=found.error_map, first_wrong_token=int(tokens.argmax()))
        said = f"A RoPE with {result.pairing} pairing fits a part of the data. The rest differs in"
        rows = f"tokens {_where(tokens)}, heads {_where(heads)}"
        failed.note("unconfirmed", f"{said} {rows}, channels {_where(found.wrong_channels)}.")
        return failed
    result.error = (found.squared_error / found.squared_size) ** 0.5  # over the rows that fit
    result.note_non_finite(found.non_finite_rows)
    if found.unrotated.any():
        tokens, heads = found.unrotated.max(axis=1), found.unrotated.max(axis=0)
        parts = [f"heads {_where(heads)}"] * (not heads.all())
        parts += [f"tokens {_where(tokens)}"] * bool((~tokens).sum() > 1 or not parts)
        some = "The" if found.unrotated.sum() == tokens.sum() * heads.sum() else "Some"
        result.note("partly_rotated", f"{some} rows of {' and '.join(parts)} were not rotated.")
        if tokens[0] and (result.first_position or 0) < 0:  # the count starts after them
            result.first_position = 0
    if found.at_origin[1:].any() and result.axes:
        said = f"Tokens {_where(found.at_origin)} were not rotated, as at position 0 on every axis."
        result.note("at_origin", said)
    if found.other_sequences:
        others = format_ranges(sorted(found.other_sequences))
        said = f"It does not fit sequences {others}, whose positions may differ."
        result.note("sequences_differ", f"This describes sequence 0. {said}")
    return result
