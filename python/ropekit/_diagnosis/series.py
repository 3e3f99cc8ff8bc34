"""Theta and the position from one token's angles, which form a geometric series over the pairs.

The slowest pairs have made few revolutions. Each pair then predicts how many the next faster one
has made, so the phases can be unwrapped from slow to fast.
"""

from __future__ import annotations

import numpy as np

from ropekit._diagnosis.frequencies import Formula
from ropekit._diagnosis.lines import MAX_UNWRAP_SIGMA, passes_chi_square
from ropekit._diagnosis.numbers import TWO_PI, Array, wrap
from ropekit._diagnosis.positions import neg_log_likelihood

_LOG_THETAS, _GRID_STEP = np.linspace(np.log(10), np.log(1e10), 400, retstep=True)
_MAX_REVOLUTIONS = 8  # of the slowest pair
_MIN_PAIRS = 4
_CLEAR_SIGMAS = 20  # an angle this far from 0 is known to 5%
_MAX_LOG_THETA, _MAX_LOG_POSITION = 30, 17


def fit_series(angles: Array, variances: Array, error: float) -> tuple[Formula, float] | None:
    """``error`` is the relative error that each angle may have besides its variance."""
    pairs = len(angles)
    clear = np.flatnonzero(angles**2 > _CLEAR_SIGMAS**2 * variances)
    if len(clear) < _MIN_PAIRS:
        return None
    slowest_pair = clear[-1]
    exponents = np.arange(pairs) / pairs
    exponent_gap = exponents[slowest_pair] - exponents

    # A grid search over theta and the slowest pair's revolutions.
    slowest = angles[slowest_pair] % TWO_PI + TWO_PI * np.arange(_MAX_REVOLUTIONS)[:, None, None]
    trials = slowest * np.exp(_LOG_THETAS[:, None] * exponent_gap)
    relative_variance = variances[slowest_pair] / slowest**2 + 2 * error**2
    relative_variance = relative_variance + (_GRID_STEP * exponent_gap / 2) ** 2
    costs = neg_log_likelihood(wrap(angles - trials), variances + relative_variance * trials**2)
    revolutions, index = np.unravel_index(costs.argmin(), costs.shape)
    predicted, relative_variance = trials[revolutions, index], relative_variance[revolutions, 0]

    # Weighted least squares for log position and log theta. Each round unwraps more pairs.
    basis = np.stack([np.ones(pairs), -exponents], axis=1)
    for _ in range(8):
        noise = variances + (error * predicted) ** 2
        unwrapped = noise + relative_variance * predicted**2 < MAX_UNWRAP_SIGMA**2
        if unwrapped.sum() < _MIN_PAIRS:
            return None
        weights = unwrapped * predicted**2 / noise
        covariance = np.linalg.pinv(basis.T @ (weights[:, None] * basis), rcond=1e-15)
        logs = np.log(predicted) + wrap(angles - predicted) / predicted
        log_position, log_theta = solution = covariance @ (basis.T @ (weights * logs))
        if not (0 < log_theta < _MAX_LOG_THETA and -1 < log_position < _MAX_LOG_POSITION):
            return None
        predicted = np.exp(basis @ solution)
        relative_variance = np.einsum("pa,ab,pb->p", basis, covariance, basis)
    if not passes_chi_square((wrap(angles - predicted) ** 2 / noise)[unwrapped]):
        return None
    return Formula.plain(pairs, np.exp(log_theta), np.sqrt(covariance[1, 1])), np.exp(log_position)
