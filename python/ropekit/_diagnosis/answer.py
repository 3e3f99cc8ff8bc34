"""From a fit to a report: settle the window, confirm with the engine, and say what is open."""

from __future__ import annotations

import numpy as np

import ropekit
from ropekit._diagnosis import findings, window_bounds
from ropekit._diagnosis.axes import sure_axes
from ropekit._diagnosis.confirm import Comparison
from ropekit._diagnosis.fit import Fit
from ropekit._diagnosis.naming import name
from ropekit._diagnosis.numbers import ROUNDING_ERROR, format_ranges
from ropekit._diagnosis.result import SETTINGS, Diagnosis, format_setting
from ropekit._diagnosis.sample import Tensors
from ropekit._diagnosis.windows import Window

_MEASURED_SIGMAS = 5  # a pair's own frequency is reported if it is this far from 0


def answer(tensors: Tensors, fit: Fit, model: ropekit.Rope | None) -> Diagnosis:
    angles, runs, is_known = fit.measured, fit.frequencies.runs, bool(fit.frequencies.keywords)
    windows = [angles.window] if is_known or runs else window_bounds.possible_windows(fit)
    chosen = window_bounds.likeliest_window(windows, fit) if len(windows) > 1 else None
    fit, theta, scaling = name(fit.widened(chosen or windows[0]), tensors.has_norm)
    measured, information = fit.measured_frequencies()
    is_measured = measured * np.sqrt(information) > _MEASURED_SIGMAS
    result = Diagnosis(
        explained=True,
        **fit.measured.window.keywords(),
        theta=theta,
        scaling=scaling,
        amplitude=float(f"{angles.amplitude():.4g}"),
        sign=angles.sign,
        first_position=fit.starts[0],
        axes=None if fit.axes is None else sure_axes(fit),
        widths=[2 * run for run in runs] or None,
        frequencies=fit.frequencies.inv_freq().tolist(),
        measured_frequencies=np.where(is_measured, measured, np.array(None)).tolist(),
    )
    findings.note_mistakes(result, fit)
    findings.note_positions(result, fit, tensors)
    findings.note_axes(result, tensors, model.axes if model else None)
    if len(windows) > 1:
        _note_open_width(result, windows, chosen, noisy=angles.noise.level > 0)
    if not is_known:
        _note_open_offset(result, fit)
    _note_open_start(result, tensors.given_start, fit)
    expected = [x for x in SETTINGS if x != "theta" or not is_known]  # a model's list has no theta
    result.open = [setting for setting in expected if getattr(result, setting) is None]
    if result.open and not (result.has("open") or result.has("per_pair_frequencies")):
        result.note("open", f"The data can't settle {' or '.join(result.open)}. More tokens may.")
    result.open += ["axes"] * (None in (result.axes or []))
    if theta and None not in (scaling or {}).values() and set(result.open) <= {"first_position"}:
        result.call = _call(result, angles.sample.head_dim)

    result = findings.note_comparison(result, Comparison(tensors, fit))
    if angles.noise.level and (result.error or 0) > ROUNDING_ERROR[angles.noise.precision]:
        size = f"about {result.error:.1e} of its size"
        result.note("noise", f"The data also has noise that rounding does not explain, {size}.")
    return result


def _note_open_offset(result: Diagnosis, fit: Fit) -> None:
    sample, window = fit.measured.sample, fit.measured.window
    # Hidden first pairs look like linear scaling, unless a formula starts at frequency 1.
    if fit.frequencies.inv_freq()[0] != 1 and window_bounds.may_start_earlier(sample, window):
        result.rotary_offset = result.rotary_dim = result.theta = result.scaling = None
        result.note("open", "The channels before the window are too faint to show if they turn.")
    unmoved = ~fit.angles().any(axis=0)
    if fit.token_positions is None:  # a given axis that stays at 0 accounts for its pairs
        unmoved &= fit.axes == sample.relative_positions.shape[-1]
    if result.axes and unmoved.any() and window.pairing == "interleaved":
        result.rotary_offset = result.rotary_dim = None
        pairs = format_ranges(np.flatnonzero(unmoved))
        result.note("open", f"Pairs {pairs} lie outside the window, or on an axis that stays at 0.")


def _note_open_width(
    result: Diagnosis, windows: list[Window], chosen: Window | None, noisy: bool
) -> None:
    narrowest, widest = windows[0].width, windows[-1].width
    said = f"The last pairs turn too little to see, so the window may be {narrowest} to {widest}"
    if chosen:
        result.note("assumed_width", f"{said} channels wide. A model would have {chosen.width}.")
        return
    said += " channels wide, and theta depends on that."
    said += f" At {narrowest} it would be {format_setting(result.theta)}." * bool(result.theta)
    result.note("open", f"{said} Later positions would settle it.")
    result.rotary_dim = result.theta = None
    if noisy:
        result.scaling = None
    if windows[0].pairing == "half":
        result.blocks = None


def _note_open_start(result: Diagnosis, given: int | None, fit: Fit) -> None:
    is_one_position = np.ptp(fit.measured.relative_positions) == 0
    if len(fit.starts) > 1:
        result.first_position = given if given in fit.starts else None
        if result.first_position is None:
            starts = format_ranges(sorted(fit.starts))
            result.note("open", f"Several first positions fit, such as {starts}.")
    elif is_one_position and given != fit.starts[0] and not fit.frequencies.keywords:
        result.first_position = result.scaling = None
        said = f"One position can't show linear scaling. Without any, it is {fit.starts[0]}."
        result.note("open", said)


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
