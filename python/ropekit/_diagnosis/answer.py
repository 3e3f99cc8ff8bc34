"""From a fit to a report: settle the window, confirm with the engine, and say what is open."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ropekit._diagnosis import window_bounds
from ropekit._diagnosis.angles import MeasuredAngles
from ropekit._diagnosis.confirm import chi_square, rotate, wrong_values
from ropekit._diagnosis.fit import Fit
from ropekit._diagnosis.frequencies import FrequencyList
from ropekit._diagnosis.naming import name
from ropekit._diagnosis.numbers import ROUNDING_ERROR, TINY, format_ranges, relative_error, wrap
from ropekit._diagnosis.result import REVERSED, SETTINGS, Diagnosis, format_setting
from ropekit._diagnosis.sample import Sample, Tensors
from ropekit._diagnosis.windows import Window, as_complex

_MAX_EQUAL_NOISE = 0.05  # relative, between tensors that count as equal
_PROOF_RATIO = 50  # of a pair's squared movement to its squared change in length
_MIN_PROOFS = 16  # pairs times rows
_MEASURED_SIGMAS = 5


def no_rotation(tensors: Tensors) -> Diagnosis | None:
    """The report for tensors that are equal, apart from one factor and a little noise."""
    scale, error = None, 0.0
    for sample in tensors.samples():
        x, y = sample.before, sample.after
        if scale is None:
            scale = float((x * y).sum() / ((x * x).sum() + TINY))
            scale = 1.0 if abs(scale - 1) < ROUNDING_ERROR["bfloat16"] else scale
        squares, sizes = (y - scale * x) ** 2, y**2
        for axes in ((0, 1), (1, 2), (0, 2)):
            shares = np.sqrt(squares.sum(axis=axes) / (sizes.sum(axis=axes) + TINY))
            # Noise is spread evenly, where the least rotation shows in the first pairs.
            limit = max(
                2 * ROUNDING_ERROR[sample.precision],
                min(3 * float(np.median(shares)), _MAX_EQUAL_NOISE),
            )
            if shares.max() > limit or scale <= 0:
                return None
        error = max(error, relative_error(scale * x, y))
    result = Diagnosis(explained=True, amplitude=float(f"{scale:.4g}"), error=error)
    change = "equal" if scale == 1 else f"equal but for a factor of {scale:.4g}"
    result.note(
        "no_rotation",
        f"No rotation at all: the tensors are {change}. "
        "RoPE was skipped, both were dumped after an in-place call, or every position is 0.",
    )
    return result


def partial_answer(sample: Sample, options: list[MeasuredAngles]) -> Diagnosis:
    """For pairs that plainly rotated, by angles that no formula gives."""
    angles = options[0]
    window = angles.window
    x, y = as_complex(sample, window)
    # The pairing is proved only by many pairs that moved far more than their lengths changed.
    moved = np.abs(y - angles.amplitudes * x) ** 2
    length_changes = (np.abs(y) - angles.amplitudes * np.abs(x)) ** 2
    proofs = (
        moved.sum(axis=(0, 1)) > _PROOF_RATIO * length_changes.sum(axis=(0, 1))
    ) & angles.rotated_pairs()
    if proofs.sum() < 2 or proofs.sum() * (x.shape[0] * x.shape[1] - 1) < _MIN_PROOFS:
        return Diagnosis()
    result = Diagnosis(pairing=window.pairing, amplitude=float(f"{angles.amplitude():.4g}"))
    if window.width == sample.head_dim:
        result = replace(result, **window.keywords())
    result.note(
        "unexplained_angles",
        f"Pairs in channels {window.offset}..{window.end - 1} turn and keep their lengths, but no "
        "frequencies and positions were found that give their angles. There may be several "
        "position axes, or too few tokens. Known positions, a config or more tokens may help.",
    )
    return result


def answer(
    tensors: Tensors, sample: Sample, angles: MeasuredAngles, fit: Fit, offset_is_sure: bool
) -> Diagnosis:
    from_config = (
        isinstance(fit.frequencies, FrequencyList) and fit.frequencies.keywords is not None
    )
    windows = (
        [angles.window] if from_config else window_bounds.possible_windows(sample, angles, fit)
    )
    chosen = window_bounds.likeliest_window(windows, fit, sample.head_dim)
    window = chosen or windows[0]
    named = name(fit, angles, window.pairs)
    fit, amplitude = named.fit, angles.amplitude()

    result = Diagnosis(
        explained=True,
        **window.keywords(),
        theta=named.theta,
        scaling=named.scaling,
        amplitude=float(f"{amplitude:.4g}"),
        sign=fit.convention.sign,
        first_position=fit.starts[0],
        frequencies=fit.frequencies.inv_freq().tolist(),
        measured_frequencies=_measured_frequencies(angles, fit),
    )
    _note_mistakes(result, tensors, sample, fit)
    if len(windows) > 1:
        _note_open_width(result, windows, chosen, noisy=angles.noise.level > 0)
    if not offset_is_sure:
        result.rotary_offset = result.rotary_dim = result.theta = result.scaling = None
        result.note(
            "open", "The channels before the window are too faint to show whether they turn."
        )
    _note_open_start(result, tensors, sample, fit, from_config)
    result.open = [setting for setting in SETTINGS if getattr(result, setting) is None]
    if result.open and not (result.has("open") or result.has("per_pair_frequencies")):
        result.note("open", f"The data can't settle {' or '.join(result.open)}. More tokens may.")
    if named.complete and not set(result.open) - {"first_position"}:
        result.call = _call(result, sample.head_dim)
    return _confirmed(result, tensors, window, angles, fit)


def _measured_frequencies(angles: MeasuredAngles, fit: Fit) -> list[float | None]:
    """Each pair's own frequency, or None where it is not known to a fifth."""
    guess = fit.frequencies.inv_freq()
    pairs = angles.window.pairs
    standard, positions = (
        fit.convention.to_standard(angles),
        fit.positions(angles.relative_positions)[:, None],
    )
    weights = 1 / angles.variances
    errors = wrap(standard.values - fit.angles(angles.relative_positions)[:, :pairs])
    information = (weights * positions**2).sum(axis=0) + TINY
    values = guess[:pairs] + (weights * positions * errors).sum(axis=0) / information
    known = values * np.sqrt(information) > _MEASURED_SIGMAS
    measured = [float(value) if sure else None for value, sure in zip(values, known, strict=True)]
    return measured + [None] * (len(guess) - pairs)


def _note_mistakes(result: Diagnosis, tensors: Tensors, sample: Sample, fit: Fit) -> None:
    if fit.convention.swapped:
        result.note("cos_sin_swapped", "cos and sin are swapped.")
    if fit.convention.sign < 0:
        result.note("reversed", REVERSED)
    if parts := fit.rounding.parts:
        what = " and ".join(parts).replace(" and ", ", ", len(parts) - 2)
        result.note(
            f"rounded_{parts[0]}",
            f"The {what} were rounded to {fit.rounding.dtype}. Keep them in float32 or wider.",
        )
    if fit.position_errors is not None:
        leading = sample.tokens == np.arange(len(sample.tokens))
        odd = sample.tokens[np.flatnonzero(fit.position_errors)[0]]
        rule = "consecutive" if tensors.positions is None else "the given ones"
        result.note(
            "irregular_positions",
            f"The positions are not {rule}, by token {odd} at the latest. "
            f"They begin {format_ranges(fit.positions(sample.relative_positions)[leading])}.",
        )
    elif tensors.positions is not None and int(tensors.positions[0, 0]) not in fit.starts:
        shift = fit.starts[0] - int(tensors.positions[0, 0])
        amount = f"{shift:+d}" if len(fit.starts) == 1 else "one amount"
        result.note("shifted_positions", f"Every position is off by {amount} from the given one.")
    if result.scaling == {"rope_type": "per_pair"}:
        result.note(
            "per_pair_frequencies",
            "No formula fits the frequencies. LongRoPE's are like that, and they hide theta.",
        )


def _note_open_width(
    result: Diagnosis, windows: list[Window], chosen: Window | None, noisy: bool
) -> None:
    widths = f"{windows[0].width} to {windows[-1].width}"
    if chosen:
        result.note(
            "assumed_width",
            f"The last pairs turn too little to see. Of the widths from {widths}, "
            f"only {chosen.width} is like a model's.",
        )
        return
    example = (
        f" At {windows[0].width} it would be {format_setting(result.theta)}."
        if result.theta
        else ""
    )
    result.note(
        "open",
        f"The last pairs turn too little to see, so the window may be {widths} channels wide, and "
        f"theta depends on that.{example} Later positions would settle it.",
    )
    result.rotary_dim = result.theta = None
    if noisy:
        result.scaling = None
    if windows[0].pairing == "half":
        result.blocks = None


def _note_open_start(
    result: Diagnosis, tensors: Tensors, sample: Sample, fit: Fit, from_config: bool
) -> None:
    given = None if tensors.positions is None else int(tensors.positions[0, 0])
    if len(fit.starts) > 1:
        result.first_position = given if given in fit.starts else None
        if result.first_position is None:
            result.note(
                "open", f"Several first positions fit, such as {format_ranges(sorted(fit.starts))}."
            )
    elif np.ptp(sample.relative_positions) == 0 and given != fit.starts[0] and not from_config:
        result.first_position = result.scaling = None
        result.note(
            "open",
            f"One position can't show linear scaling. Without any, it is {fit.starts[0]}.",
        )


def _call(result: Diagnosis, head_dim: int) -> str:
    defaults = {
        "scaling": {"rope_type": "default"},
        "rotary_dim": head_dim,
        "rotary_offset": 0,
        "blocks": 1,
    }
    values = {key: getattr(result, key) for key in ("theta", "pairing", *defaults)}
    keywords = [f"{key}={value!r}" for key, value in values.items() if value != defaults.get(key)]
    return f"ropekit.Rope({head_dim}, {', '.join(keywords)})"


def _confirmed(
    result: Diagnosis, tensors: Tensors, window: Window, angles: MeasuredAngles, fit: Fit
) -> Diagnosis:
    """The result with its error, or a report of where the engine disagrees with it."""
    amplitude = angles.amplitude()
    errors: list[float] = []
    other_sequences = []
    for sample in tensors.samples():
        predicted = rotate(sample, window, fit, amplitude)
        wrong = wrong_values(chi_square(sample, window, fit, angles.noise, predicted, amplitude))
        if sample.sequence and (wrong.any() or sample.non_finite_rows):
            other_sequences.append(sample.sequence)
        elif wrong.any() or (errors and sample.non_finite_rows):
            tokens, heads, channels = (np.unique(index) for index in np.nonzero(wrong))
            where = "has NaN or infinity"
            if wrong.any():
                where = (
                    f"differs in tokens {format_ranges(sample.tokens[tokens])}, "
                    f"heads {format_ranges(sample.heads[heads])}, "
                    f"channels {format_ranges(channels)}"
                )
            failed = Diagnosis()
            failed.note(
                "unconfirmed",
                f"A RoPE with {window.pairing} pairing fits a part of the data. The rest {where}.",
            )
            return failed
        else:
            errors.append(relative_error(predicted, sample.after))
    result.error = float(np.sqrt(np.mean(np.square(errors))))
    if other_sequences:
        result.note(
            "sequences_differ",
            f"This describes sequence 0. "
            f"It does not fit sequences {format_ranges(other_sequences)}, "
            "whose positions may differ.",
        )
    if angles.noise.level and result.error > ROUNDING_ERROR[angles.noise.precision]:
        result.note(
            "noise",
            f"The data also has noise that rounding does not explain, "
            f"about {result.error:.1e} of its size.",
        )
    return result
