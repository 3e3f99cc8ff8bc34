"""Finds the positions at which given frequencies reach the measured phases."""

from __future__ import annotations

import numpy as np

from ropekit._diagnosis.angles import FLOAT32_SIGMA, MAX_CHI_SQUARE, float32_variance
from ropekit._diagnosis.lines import Lines
from ropekit._diagnosis.numbers import TWO_PI, Array, wrap

MAX_START = 1 << 23
_FIRST_RANGES, _BRANCHES = 512, 8
_BEAM_WIDTH, _BEAM_COST = 192, 100  # the ranges that are kept, and how much worse they may be
_MAX_PAIR_COST = 12  # so that one odd pair can't veto a position
_UNIFORM_VARIANCE = 2  # a phase that is known no better than this says nothing
_NEGATIVE_START_COST = 6
_MAX_FAILED_SEARCHES = 2
_WHOLE_SIGMAS = 5  # a position this near to a whole number is taken for it


def neg_log_likelihood(errors: Array, variances: Array) -> Array:
    """The cost of phase errors, less that of uniform ones, summed over the pairs."""
    each = np.minimum(errors**2 / variances + np.log(variances / TWO_PI), _MAX_PAIR_COST)
    return np.asarray(np.where(variances < _UNIFORM_VARIANCE, each, 0).sum(axis=-1))


def neg_log_prior(start: Array | int) -> Array:
    """The cost of a start, if each doubling from 16 on is as likely as the last."""
    return np.asarray(2 * np.log(np.abs(start) + 16.0) + _NEGATIVE_START_COST * np.less(start, 0))


def likely_starts(
    lines: Lines, inv_freq: Array, variances: Array, last: int = MAX_START
) -> dict[int, float]:
    """The best starts with their costs, best first.

    Slow pairs tell wide ranges of positions apart, and faster pairs narrower ones. So a beam search
    keeps the best ranges and splits them, down to single positions.
    """
    width = 1
    while last > _FIRST_RANGES * width:
        width *= _BRANCHES
    firsts = np.arange(-width, last, width)
    variances = variances + (2 * FLOAT32_SIGMA * inv_freq) ** 2
    while True:
        middles = firsts[:, None] + (width - 1) / 2 + lines.centres
        half_range = np.abs(inv_freq) * (width - 1) / 2  # of a pair's angle within one range
        errors = np.maximum(np.abs(wrap(lines.phases - inv_freq * middles)) - half_range, 0)
        total_variances = lines.phase_variances + variances * middles**2 + half_range**2 / 3
        costs = neg_log_likelihood(errors, total_variances) + neg_log_prior(firsts)
        best = np.argsort(costs)[:_BEAM_WIDTH]
        best = best[costs[best] < costs[best[0]] + _BEAM_COST]
        if width == 1:
            return {int(firsts[i]): float(costs[i]) for i in best}
        width //= _BRANCHES
        firsts = (firsts[best, None] + width * np.arange(_BRANCHES)).ravel()


def token_positions(
    angles: Array, variances: Array, inv_freq: Array, inv_freq_variances: Array
) -> Array:
    """Each token's position on one axis, or NaN if it shows none. They need not fit.

    The phases are unwrapped from the slowest pair to the fastest, which finds the positions within
    half a wavelength of an origin. For the other tokens, a beam search gives the next origin.
    """
    positions = np.full(len(angles), np.nan)
    moving = np.flatnonzero(inv_freq)
    pending = np.flatnonzero((variances[:, moving] < _UNIFORM_VARIANCE).any(axis=1))
    origin, failures = 0, -1  # the first origin comes from no search
    while len(pending) and failures < _MAX_FAILED_SEARCHES:
        estimate = np.full(len(pending), float(origin))
        information = np.full(len(pending), (inv_freq[moving] ** 2).min())
        for pair in moving[np.argsort(abs(inv_freq[moving]))]:
            variance = variances[pending, pair] + inv_freq_variances[pair] * estimate**2
            information += inv_freq[pair] ** 2 / variance
            error = wrap(angles[pending, pair] - estimate * inv_freq[pair])
            estimate += error * inv_freq[pair] / variance / information
        sigma = np.sqrt(1 / information + (FLOAT32_SIGMA * estimate) ** 2)
        is_whole = abs(estimate - estimate.round()) < _WHOLE_SIGMAS * sigma
        is_whole &= _WHOLE_SIGMAS * sigma < 1
        positions[pending] = np.where(is_whole, estimate.round(), estimate)
        predicted = positions[pending, None] * inv_freq
        allowed = variances[pending] + inv_freq_variances * estimate[:, None] ** 2
        allowed += float32_variance(predicted, inv_freq)
        misfits = (wrap(angles[pending] - predicted) ** 2 > MAX_CHI_SQUARE * allowed).any(axis=1)
        if failures < 0 or misfits[0]:
            misfits[0] &= failures < 0  # give up on a token that its own search did not explain
            failures += 1
        if len(pending := pending[misfits]):
            lines = Lines.of_phases(angles[pending[0]], variances[pending[0]])
            origin = next(iter(likely_starts(lines, inv_freq, inv_freq_variances)))
    return positions
