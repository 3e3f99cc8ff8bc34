"""Theta and the position from a single token, whose angles form a geometric series.

The slowest pairs have made few whole turns, and each rung tells how many the next has made.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ropekit._diagnosis.lines import acceptable
from ropekit._diagnosis.numbers import TURN, Array, wrap
from ropekit._diagnosis.starts import surprise

_LOG_THETAS, _GRID_STEP = np.linspace(np.log(10), np.log(1e10), 400, retstep=True)
_WHOLE_TURNS = 8


@dataclass(frozen=True)
class Ladder:
    theta: float
    theta_spread: float  # relative
    position: float


def climb(angles: Array, variances: Array, tolerance: float) -> Ladder | None:
    """``tolerance`` is the relative error that each angle may have besides its variance."""
    pairs = len(angles)
    clear = np.flatnonzero(angles**2 > 400 * variances)
    if len(clear) < 4:
        return None
    foot = clear[-1]
    depth = np.arange(pairs) / pairs
    rise = depth[foot] - depth

    feet = angles[foot] % TURN + TURN * np.arange(_WHOLE_TURNS)[:, None, None]
    trials = feet * np.exp(_LOG_THETAS[:, None] * rise)
    blur = variances[foot] / feet**2 + 2 * tolerance**2 + (_GRID_STEP * rise / 2) ** 2
    costs = surprise(wrap(angles - trials), variances + blur * trials**2)
    turns, index = np.unravel_index(costs.argmin(), costs.shape)
    predicted, vagueness = trials[turns, index], blur[turns, 0]

    basis = np.stack([np.ones(pairs), -depth], axis=1)  # of log position and log theta
    for _ in range(8):
        noise = variances + (tolerance * predicted) ** 2
        countable = noise + vagueness * predicted**2 < 0.5**2
        if countable.sum() < 4:
            return None
        weights = countable * predicted**2 / noise
        covariance = np.linalg.pinv(basis.T @ (weights[:, None] * basis), rcond=1e-15)
        logs = np.log(predicted) + wrap(angles - predicted) / predicted
        log_position, log_theta = solution = covariance @ (basis.T @ (weights * logs))
        if not (0 < log_theta < 30 and -1 < log_position < 17):
            return None
        predicted = np.exp(basis @ solution)
        vagueness = np.einsum("pa,ab,pb->p", basis, covariance, basis)
    if not acceptable((wrap(angles - predicted) ** 2 / noise)[countable]):
        return None
    return Ladder(np.exp(log_theta), np.sqrt(covariance[1, 1]), np.exp(log_position))
