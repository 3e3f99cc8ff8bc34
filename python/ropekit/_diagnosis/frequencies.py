"""Formulas for the pairs' frequencies, and their fit to measured ones.

YaRN and Llama 3 both keep the pairs up to `ramp_start` and divide those from `ramp_end` on by the
factor. Those two pair numbers are what the data shows, so they are the parameters here.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ropekit._diagnosis.numbers import TINY, TWO_PI, Array

_NAMES = ("theta", "factor", "ramp_start", "ramp_end")  # the first two are held as logarithms
_MIN_VALUES = np.array([0.1, -np.log(1e3), 0, 0])
_MAX_VALUES = np.array([np.log(1e16), np.log(1e3), 1e3, 1e3])
_PRIOR_SIGMAS = np.array([10.0, 3.0, 100.0, 100.0])
_PARAMETER_COUNTS = {"default": 1, "proportional": 1, "linear": 2, "yarn": 4, "llama3": 4}
RAMPS = ("yarn", "llama3")
TRAINED = "original_max_position_embeddings"
_TRAINED_LENGTHS = [1 << power for power in range(7, 21)]
_USUAL_RAMP_RATIO = {"llama3": 4, "yarn": 32}  # of the frequencies at a ramp's two ends
_MAX_ITERATIONS, _CONVERGED = 40, 1e-3  # of Gauss-Newton; the share of the cost that a step gains
_STEP_LENGTHS = 0.4 ** np.arange(8)
_DIFFERENCE_STEP = 1e-5
_CLEAR_SIGMAS = 4  # a frequency this far above 0 is fit for a first guess
_RAMP_GRID_POINTS, _RAMP_GRID_ERROR = 48, 0.01


@dataclass(frozen=True)
class FrequencyList:
    """Frequencies that follow no formula of ours: measured pair by pair, or a config's."""

    values: Array
    value_variances: Array | float = 0.0
    keywords: Mapping[str, Any] | None = None  # the config's Rope arguments
    runs: tuple[int, ...] = ()
    theta = None

    def inv_freq(self) -> Array:
        return self.values

    def variances(self) -> Array:
        return np.broadcast_to(self.value_variances, self.values.shape)

    def fitted(self, measured: Array, variances: Array) -> FrequencyList:
        return self if self.keywords else FrequencyList(measured, variances)

    def with_pairs(self, pairs: int) -> FrequencyList:
        """Further pairs turned too little to see."""
        more = (0, pairs - len(self.values))
        values, variances = np.pad(self.values, more), np.pad(self.variances(), more)
        return replace(self, values=values, value_variances=variances)


@dataclass(frozen=True)
class Formula:
    kind: str  # a rope_type
    pairs: int
    values: Array  # in the order of _NAMES
    free: tuple[int, ...]
    rotated_pairs: int | None = None  # proportional: the pairs from here on have frequency 0
    covariance: Array = field(default_factory=lambda: np.diag(_PRIOR_SIGMAS**2))
    runs: tuple[int, ...] = ()  # axial: the pairs of each axis, for which the frequencies restart
    keywords = None

    @classmethod
    def plain(cls, pairs: int, theta: float, sigma: float = 0.0) -> Formula:
        values, covariance = np.array([np.log(theta), 0, 0, 0]), np.diag([sigma**2, 0, 0, 0])
        return cls("default", pairs, values, (0,), covariance=covariance)

    @property
    def theta(self) -> float:
        return self.value("theta")

    def value(self, name: str) -> float:
        index = _NAMES.index(name)
        return float(f"{np.exp(self.values[index]):.13g}" if index < 2 else self.values[index])

    def sigma(self, name: str) -> float:
        """Relative for theta and the factor. Fixing a value does not change it."""
        index = _NAMES.index(name)
        return float(np.sqrt(self.covariance[index, index]))

    def fixed(self, **values: float) -> Formula:
        held = self.values.copy()
        for name, value in values.items():
            index = _NAMES.index(name)
            held[index] = np.log(value) if index < 2 else value
        free = tuple(index for index in self.free if _NAMES[index] not in values)
        return replace(self, values=held, free=free)

    def with_pairs(self, pairs: int) -> Formula:
        """The same frequencies, carried on to more pairs."""
        scale = np.array([pairs / self.pairs, 1, 1, 1])
        covariance = self.covariance * np.outer(scale, scale)
        return replace(self, pairs=pairs, values=self.values * scale, covariance=covariance)

    def inv_freq(self) -> Array:
        return self._evaluate(self.values)

    def variances(self) -> Array:
        gradients = self._gradients()
        covariance = self.covariance[np.ix_(self.free, self.free)]
        return np.asarray(np.einsum("ap,ab,bp->p", gradients, covariance, gradients))

    def fitted(self, measured: Array, variances: Array) -> Formula:
        """Gauss-Newton with a line search."""
        free, weights, best = list(self.free), variances**-0.5, self
        if not free:
            return self
        for _ in range(_MAX_ITERATIONS):
            errors = (measured - best.inv_freq()) * weights
            design = np.vstack([(best._gradients() * weights).T, np.diag(1 / _PRIOR_SIGMAS[free])])
            inverse = np.linalg.pinv(design, rcond=1e-15)
            trials = np.tile(best.values, (len(_STEP_LENGTHS), 1))
            trials[:, free] += np.outer(_STEP_LENGTHS, inverse[:, : self.pairs] @ errors)
            trials = np.clip(trials, _MIN_VALUES, _MAX_VALUES)
            costs = (((measured - best._evaluate(trials)) * weights) ** 2).sum(axis=1)
            gain = errors @ errors - costs.min()
            if gain > 0:
                best = replace(best, values=trials[costs.argmin()])
            if gain < _CONVERGED * (1 + costs.min()):
                break
        covariance = np.diag(np.diag(self.covariance))
        covariance[np.ix_(free, free)] = inverse @ inverse.T
        return replace(best, covariance=covariance)

    def usual_ramps(self) -> Iterator[tuple[Formula, dict[str, Any]]]:
        """The nearby ramps of a power-of-two length and the usual other keys, with those keys."""
        radius, decay = 2 + 4 * self.sigma("ramp_start"), np.log(self.theta) / self.pairs
        for length in _TRAINED_LENGTHS:
            at = {turns: np.log(length / TWO_PI / turns) / decay for turns in (1.0, 4.0, 32.0)}
            first, last = max(at[32], 0), min(at[1], 2 * self.pairs - 1)
            ramps: Any = (np.floor(first), np.ceil(last), {}), (first, last, {"truncate": False})
            if self.kind == "llama3":
                low = {"low_freq_factor": 1.0}
                ramps = [(at[x], at[1], low | {"high_freq_factor": x}) for x in (4.0, 1.0)]
            for start, end, keys in ramps:
                if abs(start - self.value("ramp_start")) < radius and start < self.pairs - 1:
                    yield self.fixed(ramp_start=start, ramp_end=end), {TRAINED: length, **keys}

    def _gradients(self) -> Array:
        step = _DIFFERENCE_STEP * np.eye(4)[list(self.free)]
        change = self._evaluate(self.values + step) - self._evaluate(self.values - step)
        return np.asarray(change / (2 * _DIFFERENCE_STEP))

    def _evaluate(self, values: Array) -> Array:
        log_theta, log_factor, start, end = values.T[..., None]
        pair = np.arange(self.pairs)
        divided = _divided_share(self.kind, pair, log_theta / self.pairs, start, end)
        exponents = np.concatenate([np.arange(run) / run for run in self.runs or [self.pairs]])
        result = np.exp(-log_theta * exponents) * (1 + divided * np.expm1(-log_factor))
        return np.asarray(result * (pair < (self.rotated_pairs or self.pairs)))


def _divided_share(kind: str, pair: Array, decay: Any, start: Array, end: Array) -> Any:
    """YaRN's ramp is linear in the pair's number, and Llama 3's in its frequency."""
    if kind not in RAMPS:
        return 1
    end = np.maximum(end, start + 1e-3)
    if kind == "llama3":
        pair, start, end = (-np.exp(-decay * at) for at in (pair, start, end))
    return np.clip((pair - start) / (end - start + TINY), 0, 1)


def fit_formula(
    kind: str, measured: Array, variances: Array, rotated_pairs: int | None = None
) -> Formula:
    """A formula of that kind, from a first guess in closed form."""
    pairs = len(measured)
    clear = np.flatnonzero(measured > _CLEAR_SIGMAS * np.sqrt(variances))
    values = np.array([np.log(1e4), 0, 0, 0])
    if len(clear) > 1:
        first, second = clear[:2]
        decay = max(float(np.log(measured[first] / measured[second]) / (second - first)), 1e-3)
        values[0] = decay * pairs
        if kind == "linear":
            values[1] = -np.log(measured[first]) - decay * first
        if kind in RAMPS:
            relative = variances[clear[:2]] / measured[clear[:2]] ** 2
            extrapolated = relative.sum() * (np.arange(pairs) * measured) ** 2
            values[1:] = _guess_ramp(kind, measured, variances + extrapolated, decay)
    values, free = np.clip(values, _MIN_VALUES, _MAX_VALUES), tuple(range(_PARAMETER_COUNTS[kind]))
    best = Formula(kind, pairs, values, free, rotated_pairs).fitted(measured, variances)

    def cost(formula: Formula) -> float:
        return float(((formula.inv_freq() - measured) ** 2 / variances).sum())

    # The cost has no gradient for a pair just outside the ramp, so try wider ramps too.
    usual_width = np.log(_USUAL_RAMP_RATIO.get(kind, 1)) * pairs / best.values[0]
    for before, after in ((0, None), (1, 0), (0, 1), (1, 1)) if kind in RAMPS else ():
        if cost(best) > pairs:
            width = best.values[3] - best.values[2]
            widening = np.array([0, 0, -before, usual_width - width if after is None else after])
            wider = replace(best, values=np.clip(best.values + widening, _MIN_VALUES, _MAX_VALUES))
            best = min(best, wider.fitted(measured, variances), key=cost)
    return best


def _guess_ramp(kind: str, measured: Array, variances: Array, decay: float) -> list[float]:
    """Tries a grid of ramps. Each one's best factor has a closed form."""
    pair = np.arange(len(measured))
    base = np.exp(-decay * pair)
    # Allow for the grid's coarseness, or the most precise pair alone would choose.
    weights = 1 / (variances + (_RAMP_GRID_ERROR * measured) ** 2)
    grid = np.linspace(0.1, len(pair) + 3, _RAMP_GRID_POINTS)
    start, end = (grid[index, None] for index in np.triu_indices(len(grid), 1))
    ramped = base * _divided_share(kind, pair, decay, start, end)
    share = (ramped * (base - measured)) @ weights / (ramped**2 @ weights + TINY)
    share = np.clip(share, -3, 0.999)  # 1 - 1 / factor, for factors from 1/4 to 1000
    best = ((base - share[:, None] * ramped - measured) ** 2 @ weights).argmin()
    return [-np.log1p(-share[best]), start[best, 0], end[best, 0]]


Frequencies = Formula | FrequencyList
