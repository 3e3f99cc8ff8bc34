"""The first positions at which given frequencies reach the measured phases."""

from __future__ import annotations

import numpy as np

from ropekit._diagnosis.lines import Lines
from ropekit._diagnosis.numbers import TURN, Array, wrap

LAST_START = 1 << 23
_BRANCHES = 8
_BEAM = 192
_WORST_PAIR = 12  # so that one odd pair can't veto a position


def surprise(errors: Array, variances: Array) -> Array:
    """-2 log likelihood of phase errors against pure chance, summed over the pairs."""
    each = np.minimum(errors**2 / variances + np.log(variances / TURN), _WORST_PAIR)
    return np.asarray(np.where(variances < 2, each, 0).sum(axis=-1))


def rarity(start: Array | int) -> Array:
    """-2 log of the prior: each doubling of the position is as likely as the last."""
    return np.asarray(2 * np.log(np.abs(start) + 16.0) + 6 * np.less(start, 0))


def likely_starts(
    lines: Lines, frequencies: Array, variances: Array, last: int = LAST_START
) -> dict[int, float]:
    """The best positions with their costs, best first.

    Slow pairs tell wide ranges of positions apart, and faster pairs narrower ones. So the search
    keeps the best ranges and splits them, down to single positions.
    """
    width = 1
    while last > 512 * width:
        width *= _BRANCHES
    firsts = np.arange(-width, last, width)
    while True:
        lever = firsts[:, None] + (width - 1) / 2 + lines.centres
        blur = np.abs(frequencies) * (width - 1) / 2
        errors = np.maximum(np.abs(wrap(lines.phases - frequencies * lever)) - blur, 0)
        spread = lines.phase_variances + (variances + (2e-7 * frequencies) ** 2) * lever**2
        costs = surprise(errors, spread + blur**2 / 3) + rarity(firsts)
        best = np.argsort(costs)[:_BEAM]
        best = best[costs[best] < costs[best[0]] + 100]
        if width == 1:
            return {int(firsts[i]): float(costs[i]) for i in best}
        width //= _BRANCHES
        firsts = (firsts[best, None] + width * np.arange(_BRANCHES)).ravel()
