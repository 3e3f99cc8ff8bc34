"""Where the window starts and ends.

Its slowest pairs may rotate too little to change a value, so the data gives only a minimum width.
Each wider window has its own theta for the same frequencies, and stays possible until it predicts a
change that did not happen.
"""

from __future__ import annotations

import numpy as np

from ropekit._diagnosis.angles import MeasuredAngles, measure
from ropekit._diagnosis.confirm import chi_square, predict
from ropekit._diagnosis.fit import Fit
from ropekit._diagnosis.frequencies import Formula
from ropekit._diagnosis.numbers import round_numbers, rounded
from ropekit._diagnosis.sample import Sample
from ropekit._diagnosis.windows import Window, as_complex

_MAX_HIDDEN_PAIRS = 3  # at the window's start, too faint to show their angle
_FAINT_ANGLE_SIGMA = 0.1
_MIN_SIGN_AGREEMENT = 0.98
_MIN_CHANGED_SHARE = 0.2  # of a pair's values, for its rotation to be plain without a formula
_FREQUENCY_MARGIN = 0.7  # a true frequency is at least this share of the fitted one
_EXCLUDED_COST = 5**2  # a window that fits this much worse than the best is ruled out
_ROUND_THETA_SIGMA = 1e-3  # a theta that is known this well is unlikely to be round by chance
_MAX_THETA = {"interleaved": 1e10, "half": 1e8}  # a bound on what is worth ruling out


def narrowest_windows(widest: MeasuredAngles) -> list[Window]:
    """Those that just cover the changes, or else the widest. The first pairs may be hidden."""
    sample, window = widest.sample, widest.window
    if window.permutes:
        return [window]
    touched = np.flatnonzero(widest.rotated_pairs() | widest.amplitude_outliers(1))
    if len(touched) == 0:
        return []
    firsts, block = window.output_channels()[0].tolist(), window.block_width
    start, last = firsts[touched[0]], firsts[_last_touched(widest, int(touched[-1]))]

    windows = []
    for offset in range(start, -1, -2 if block == 2 else -1)[: 1 + _MAX_HIDDEN_PAIRS]:
        windows.append(window.resized(((last - offset) // block + 1) * block).moved(offset))
        if not may_start_earlier(sample, windows[-1]):
            break
    return [window for window in windows if window.end <= sample.head_dim] or [widest.window]


def may_start_earlier(sample: Sample, window: Window) -> bool:
    """Whether the pair before the window is too faint to show that it did not rotate."""
    offset = window.offset - (2 if window.pairing == "interleaved" else 1)
    earlier = window.resized(window.block_width).moved(offset)
    if offset < 0 or earlier.end > sample.head_dim or window.permutes:
        return offset >= 0 and not window.permutes
    return bool(np.median(measure(sample, earlier).variances[:, 0]) > _FAINT_ANGLE_SIGMA**2)


def _last_touched(widest: MeasuredAngles, last_sure: int) -> int:
    """A few changed bits prove that a slower pair rotated, if they all go the same way."""
    precision, pairs = widest.sample.precision, as_complex(widest.sample, widest.window)
    x, y = (rounded(z.real, precision) + 1j * rounded(z.imag, precision) for z in pairs)
    signs = np.sign((x.conj() * (y - x)).imag[..., last_sure + 1 :])
    if not signs.any() or abs(signs.sum()) < _MIN_SIGN_AGREEMENT * np.abs(signs).sum():
        return last_sure
    return last_sure + 1 + int(np.flatnonzero(signs.any(axis=(0, 1)))[-1])


def wider_windows(angles: MeasuredAngles) -> list[Window]:
    """The wider windows that neither the pairing nor an amplitude rules out."""
    window = angles.window
    if window.permutes or angles.amplitude() != 1:
        return []
    widths = range(window.width, angles.sample.head_dim - window.offset + 1, window.block_width)
    return [window.resized(width) for width in widths[1:]]


def possible_windows(fit: Fit) -> list[Window]:
    """The measured window and the wider ones, less those that the fit's own prediction refutes."""
    sample, window, theta = fit.measured.sample, fit.measured.window, fit.frequencies.theta
    wider = [] if fit.measured.swapped else wider_windows(fit.measured)
    untouched = not sample.changed[..., window.end :].any()
    if theta is None:
        # Without a formula there is no prediction, only a last pair that plainly changed.
        is_plain = sample.changed[..., window.end - 2 : window.end].mean() > _MIN_CHANGED_SHARE
        ends_here = (untouched and is_plain) or window.pairing == "half"
        return [window] if ends_here else [window, *wider]
    limit = np.log(_MAX_THETA.get(window.pairing, 1))
    wider = [w for w in wider if np.log(theta) * w.width / window.width < limit]
    if not wider:
        return [window]

    longer = fit.widened(wider[-1])
    before, predicted = sample.before, predict(longer)
    if untouched:
        stored, change = rounded(before, sample.precision), _FREQUENCY_MARGIN * (predicted - before)
        changes = (rounded(stored + change, sample.precision) != stored).any(axis=(0, 1))
        return [window, *(w for w in wider if not changes[window.end : w.end].any())]
    rotated, unrotated = (chi_square(longer, x).sum(axis=(0, 1)) for x in (predicted, before))
    costs = {w: float((rotated - unrotated)[window.end : w.end].sum()) for w in (window, *wider)}
    possible = [w for w, cost in costs.items() if cost < min(costs.values()) + _EXCLUDED_COST]
    # Under noise, a scaling that slows the last pairs looks like the window's end.
    if not any(_is_usual(w, sample.head_dim) for w in possible):
        return [w for w in costs if w.width >= possible[0].width]
    return possible


def _is_usual(window: Window, head_dim: int) -> bool:
    return window.width % 8 == 0 or window.end == head_dim or head_dim % window.width == 0


def likeliest_window(windows: list[Window], fit: Fit) -> Window | None:
    """The only window that a model would have, if the others are all odd sizes or odd thetas."""
    head_dim = fit.measured.sample.head_dim
    usual = [window for window in windows if _is_usual(window, head_dim)]
    if len(usual) == 1 and usual[0].end == head_dim and usual[0].width % 8 == 0:
        return usual[0]

    def has_round_theta(window: Window) -> bool:
        formula = fit.frequencies.with_pairs(window.pairs)
        if not isinstance(formula, Formula) or formula.sigma("theta") >= _ROUND_THETA_SIGMA:
            return False
        return bool(round_numbers(formula.theta, 3 * formula.sigma("theta"), digits=1))

    chosen = [window for window in usual if has_round_theta(window)]
    return chosen[0] if len(chosen) == 1 else None
