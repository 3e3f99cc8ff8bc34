"""From a fit to a report: settle the window, confirm with the engine, and say what is open."""

from __future__ import annotations

import numpy as np

import ropekit
from ropekit._diagnosis import findings, window_bounds
from ropekit._diagnosis.angles import MeasuredAngles
from ropekit._diagnosis.axes import sure_axes
from ropekit._diagnosis.confirm import compare, for_tokens
from ropekit._diagnosis.fit import Fit
from ropekit._diagnosis.frequencies import FrequencyList
from ropekit._diagnosis.naming import name
from ropekit._diagnosis.numbers import ROUNDING_ERROR, TINY, format_ranges, wrap
from ropekit._diagnosis.result import SETTINGS, Diagnosis, format_setting
from ropekit._diagnosis.sample import Sample, Tensors
from ropekit._diagnosis.windows import Window

_MEASURED_SIGMAS = 5
_SHOWN_TOKENS = 256


def answer(
    tensors: Tensors, sample: Sample, angles: MeasuredAngles, fit: Fit, model: ropekit.Rope | None
) -> Diagnosis:
    is_known = isinstance(fit.frequencies, FrequencyList) and fit.frequencies.keywords is not None
    windows = [angles.window]
    if not is_known and not fit.frequencies.runs:
        windows = window_bounds.possible_windows(sample, angles, fit)
    chosen = window_bounds.likeliest_window(windows, fit, sample.head_dim)
    window = chosen or windows[0]
    named = name(fit, angles, window.pairs)
    result = Diagnosis(
        explained=True,
        **window.keywords(),
        theta=named.theta,
        scaling=named.scaling,
        amplitude=float(f"{angles.amplitude():.4g}"),
        sign=fit.convention.sign,
        first_position=named.fit.starts[0],
        widths=[2 * run for run in fit.frequencies.runs] or None,
    )
    if fit.axes is not None:
        result.axes = sure_axes(fit, angles) + [None] * (window.pairs - angles.window.pairs)
    leading = fit = named.fit.with_pairs(window.pairs)
    result.frequencies = fit.frequencies.inv_freq().tolist()
    result.measured_frequencies = _measured_frequencies(angles, fit)

    findings.note_mistakes(result, fit, window.fault)
    if fit.token_positions is not None:
        shown = np.r_[0, tensors.first_sampled + 1 : tensors.before.shape[1]][:_SHOWN_TOKENS]
        leading = for_tokens(fit, tensors.read(0, shown), sample, window)
    findings.note_positions(result, leading, tensors)
    findings.note_axes(result, tensors, model.axes if model else None)
    if len(windows) > 1:
        _note_open_width(result, windows, chosen, noisy=angles.noise.level > 0)
    if not is_known:
        _note_open_offset(result, sample, window, fit)
    _note_open_start(result, tensors.given_start, sample, fit, is_known)
    result.open = [setting for setting in SETTINGS if getattr(result, setting) is None]
    result.open = [x for x in result.open if x != "theta" or not is_known]  # a list has none
    if result.open and not (result.has("open") or result.has("per_pair_frequencies")):
        result.note("open", f"The data can't settle {' or '.join(result.open)}. More tokens may.")
    result.open += ["axes"] * (None in (result.axes or []))
    if named.complete and not set(result.open) - {"first_position"}:
        result.call = _call(result, sample.head_dim)

    result = findings.note_comparison(result, compare(tensors, sample, window, angles, fit))
    if angles.noise.level and (result.error or 0) > ROUNDING_ERROR[angles.noise.precision]:
        size = f"about {result.error:.1e} of its size"
        result.note("noise", f"The data also has noise that rounding does not explain, {size}.")
    return result


def _measured_frequencies(angles: MeasuredAngles, fit: Fit) -> list[float | None]:
    """Each pair's own frequency, or None where it is not known to a fifth."""
    guess, pairs = fit.frequencies.inv_freq(), angles.window.pairs
    predicted = fit.angles(angles.relative_positions)[:, :pairs]
    positions = fit.positions(angles.relative_positions)
    positions = positions if fit.axes is None else positions[:, fit.axes[:pairs]]
    errors = wrap(fit.convention.to_standard(angles).values - predicted)
    information = (positions**2 / angles.variances).sum(axis=0) + TINY
    values = guess[:pairs] + (positions * errors / angles.variances).sum(axis=0) / information
    known = values * np.sqrt(information) > _MEASURED_SIGMAS
    measured = [float(value) if sure else None for value, sure in zip(values, known, strict=True)]
    return measured + [None] * (len(guess) - pairs)


def _note_open_offset(result: Diagnosis, sample: Sample, window: Window, fit: Fit) -> None:
    # Hidden first pairs look like linear scaling, unless a formula starts at frequency 1.
    if fit.frequencies.inv_freq()[0] != 1 and window_bounds.may_start_earlier(sample, window):
        result.rotary_offset = result.rotary_dim = result.theta = result.scaling = None
        result.note("open", "The channels before the window are too faint to show if they turn.")
    unmoved = ~fit.angles(sample.relative_positions).any(axis=0)
    if fit.token_positions is None:  # a given axis that stays at 0 accounts for its pairs
        unmoved &= fit.axes == sample.relative_positions.shape[-1]
    if result.axes and unmoved.any() and window.pairing == "interleaved":
        result.rotary_offset = result.rotary_dim = None
        pairs = format_ranges(np.flatnonzero(unmoved))
        result.note("open", f"Pairs {pairs} lie outside the window, or on an axis that stays at 0.")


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
    result: Diagnosis, given: int | None, sample: Sample, fit: Fit, is_known: bool
) -> None:
    if len(fit.starts) > 1:
        result.first_position = given if given in fit.starts else None
        if result.first_position is None:
            result.note(
                "open", f"Several first positions fit, such as {format_ranges(sorted(fit.starts))}."
            )
    elif np.ptp(sample.relative_positions) == 0 and given != fit.starts[0] and not is_known:
        result.first_position = result.scaling = None
        result.note(
            "open", f"One position can't show linear scaling. Without any, it is {fit.starts[0]}."
        )


def _call(result: Diagnosis, head_dim: int) -> str | None:
    values = {key: getattr(result, key) for key in ("theta", "pairing")}
    defaults = {"scaling": {"rope_type": "default"}, "rotary_dim": head_dim, "rotary_offset": 0}
    defaults |= {"blocks": 1} if result.widths else {"blocks": 1, "axes": None}
    values |= {key: x for key in defaults if (x := getattr(result, key)) != defaults[key]}
    keywords = ", ".join(f"{key}={value!r}" for key, value in values.items())
    if not result.widths:
        return f"ropekit.Rope({head_dim}, {keywords})"
    in_order = result.axes == [a for a, x in enumerate(result.widths) for _ in range(x // 2)]
    is_axial = in_order and sum(result.widths) == head_dim
    return f"ropekit.Rope.axial({tuple(result.widths)}, {keywords})" if is_axial else None
