"""From a fit to a report: settle the window, confirm with the engine, and say what is open."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ropekit._diagnosis import extent
from ropekit._diagnosis.angles import Angles
from ropekit._diagnosis.confirm import rotate, squared_errors, wrong_values
from ropekit._diagnosis.fit import Fit
from ropekit._diagnosis.naming import name
from ropekit._diagnosis.numbers import ROUNDING_ERROR, TINY, relative_error, runs
from ropekit._diagnosis.result import REVERSED, SETTINGS, Diagnosis, spell
from ropekit._diagnosis.sample import Sample, Source
from ropekit._diagnosis.spectra import Listed
from ropekit._diagnosis.windows import Window, paired


def no_rotation(source: Source) -> Diagnosis | None:
    """The report for tensors that are equal, apart from one factor and a little noise."""
    scale, error = None, 0.0
    for sample in source.samples():
        x, y = sample.before, sample.after
        if scale is None:
            scale = float((x * y).sum() / ((x * x).sum() + TINY))
            scale = 1.0 if abs(scale - 1) < ROUNDING_ERROR["bfloat16"] else scale
        squares, sizes = (y - scale * x) ** 2, y**2
        for axes in ((0, 1), (1, 2), (0, 2)):
            shares = np.sqrt(squares.sum(axis=axes) / (sizes.sum(axis=axes) + TINY))
            # Noise is spread evenly, where the least rotation shows in the first pairs.
            limit = max(
                2 * ROUNDING_ERROR[sample.precision], min(3 * float(np.median(shares)), 0.05)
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


def partial_answer(sample: Sample, options: list[Angles]) -> Diagnosis:
    """For pairs that plainly turned, by angles that no formula gives."""
    angles = options[0]
    window = angles.window
    x, y = paired(sample, window)
    # The pairing is proved only by many pairs that turned far more than their lengths changed.
    moved = np.abs(y - angles.amplitudes * x) ** 2
    stretched = (np.abs(y) - angles.amplitudes * np.abs(x)) ** 2
    proofs = (moved.sum(axis=(0, 1)) > 50 * stretched.sum(axis=(0, 1))) & angles.turned()
    if proofs.sum() < 2 or proofs.sum() * (x.shape[0] * x.shape[1] - 1) < 16:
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
    source: Source, sample: Sample, angles: Angles, fit: Fit, offset_is_sure: bool
) -> Diagnosis:
    from_config = isinstance(fit.spectrum, Listed) and fit.spectrum.keywords is not None
    windows = [angles.window] if from_config else extent.possible_windows(sample, angles, fit)
    chosen = extent.likeliest_window(windows, fit, sample.head_dim)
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
        frequencies=fit.spectrum.frequencies().tolist(),
        measured_frequencies=_measured_frequencies(angles, fit),
    )
    _note_mistakes(result, source, sample, fit)
    if len(windows) > 1:
        _note_open_width(result, windows, chosen, noisy=angles.noise.level > 0)
    if not offset_is_sure:
        result.rotary_offset = result.rotary_dim = result.theta = result.scaling = None
        result.note(
            "open", "The channels before the window are too faint to show whether they turn."
        )
    _note_open_start(result, source, sample, fit, from_config)
    result.open = [setting for setting in SETTINGS if getattr(result, setting) is None]
    if result.open and not (result.has("open") or result.has("per_pair_frequencies")):
        result.note("open", f"The data can't settle {' or '.join(result.open)}. More tokens may.")
    if named.complete and not set(result.open) - {"first_position"}:
        result.call = _call(result, sample.head_dim)
    return _confirmed(result, source, window, angles, fit)


def _measured_frequencies(angles: Angles, fit: Fit) -> list[float | None]:
    """Each pair's own frequency, or None where it is not known to a fifth."""
    guess = fit.spectrum.frequencies()
    pairs = angles.window.pairs
    upright, lever = fit.convention.undo(angles), fit.positions(angles.steps)[:, None]
    weights = 1 / angles.variances
    errors = np.angle(np.exp(1j * (upright.values - fit.angles(angles.steps)[:, :pairs])))
    information = (weights * lever**2).sum(axis=0) + TINY
    values = guess[:pairs] + (weights * lever * errors).sum(axis=0) / information
    known = values * np.sqrt(information) > 5
    measured = [float(value) if sure else None for value, sure in zip(values, known, strict=True)]
    return measured + [None] * (len(guess) - pairs)


def _note_mistakes(result: Diagnosis, source: Source, sample: Sample, fit: Fit) -> None:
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
    if fit.strays is not None:
        leading = sample.tokens == np.arange(len(sample.tokens))
        odd = sample.tokens[np.flatnonzero(fit.strays)[0]]
        rule = "consecutive" if source.positions is None else "the given ones"
        result.note(
            "irregular_positions",
            f"The positions are not {rule}, by token {odd} at the latest. "
            f"They begin {runs(fit.positions(sample.steps)[leading])}.",
        )
    elif source.positions is not None and int(source.positions[0, 0]) not in fit.starts:
        shift = fit.starts[0] - int(source.positions[0, 0])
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
    example = f" At {windows[0].width} it would be {spell(result.theta)}." if result.theta else ""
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
    result: Diagnosis, source: Source, sample: Sample, fit: Fit, from_config: bool
) -> None:
    given = None if source.positions is None else int(source.positions[0, 0])
    if len(fit.starts) > 1:
        result.first_position = given if given in fit.starts else None
        if result.first_position is None:
            result.note("open", f"Several first positions fit, such as {runs(sorted(fit.starts))}.")
    elif np.ptp(sample.steps) == 0 and given != fit.starts[0] and not from_config:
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
    result: Diagnosis, source: Source, window: Window, angles: Angles, fit: Fit
) -> Diagnosis:
    """The result with its error, or a report of where the engine disagrees with it."""
    amplitude = angles.amplitude()
    errors: list[float] = []
    unlike = []
    for sample in source.samples():
        predicted = rotate(sample, window, fit, amplitude)
        wrong = wrong_values(
            squared_errors(sample, window, fit, angles.noise, predicted, amplitude)
        )
        if sample.sequence and (wrong.any() or sample.broken_rows):
            unlike.append(sample.sequence)
        elif wrong.any() or (errors and sample.broken_rows):
            tokens, heads, channels = (np.unique(index) for index in np.nonzero(wrong))
            where = "has NaN or infinity"
            if wrong.any():
                where = (
                    f"differs in tokens {runs(sample.tokens[tokens])}, "
                    f"heads {runs(sample.heads[heads])}, channels {runs(channels)}"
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
    if unlike:
        result.note(
            "sequences_differ",
            f"This describes sequence 0. It does not fit sequences {runs(unlike)}, "
            "whose positions may differ.",
        )
    if angles.noise.level and result.error > ROUNDING_ERROR[angles.noise.precision]:
        result.note(
            "noise",
            f"The data also has noise that rounding does not explain, "
            f"about {result.error:.1e} of its size.",
        )
    return result
