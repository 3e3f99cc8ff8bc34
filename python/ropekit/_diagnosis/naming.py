"""States a fitted formula in a config's words: round numbers where they fit, None where open."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import ropekit
from ropekit._diagnosis.angles import MeasuredAngles
from ropekit._diagnosis.fit import Fit
from ropekit._diagnosis.frequencies import RAMPS, Formula, FrequencyList
from ropekit._diagnosis.numbers import TWO_PI, round_numbers
from ropekit._diagnosis.regular import DECISIVE_COST, refine
from ropekit._diagnosis.result import scaling_of

_TRAINED_LENGTHS = [1 << power for power in range(7, 21)]
_THETA_TOLERANCE = 0.02  # a value is stated only if 4 or 5 sigma lie within its tolerance
_FACTOR_TOLERANCE = 0.05
_MIN_TOKENS_FOR_PER_PAIR = 16
_PRIOR_COST = 1.5 * DECISIVE_COST  # in favour of a usual ramp, and of YaRN if there is an amplitude
_SLOW = 1e-3  # about where models' ramps end, in radians per position
_TRAINED = "original_max_position_embeddings"


@dataclass(frozen=True)
class Named:
    fit: Fit  # with the engine's own frequencies, where the words say enough for it
    theta: float | None
    scaling: dict[str, Any] | None
    complete: bool = True  # whether the words are all that a Rope needs


def name(fit: Fit, angles: MeasuredAngles, pairs: int) -> Named:
    """``pairs`` is the whole window's count, of which ``angles`` may cover only the first."""
    if isinstance(fit.frequencies, FrequencyList):
        if keywords := fit.frequencies.keywords:
            return Named(fit, keywords.get("theta"), scaling_of(keywords), "theta" in keywords)
        # With too few tokens to fix the position, a formula may have been missed.
        sure = len(fit.starts) == 1 and len(angles.relative_positions) >= _MIN_TOKENS_FOR_PER_PAIR
        return Named(fit, None, {"rope_type": "per_pair"} if sure else None, complete=False)

    namer = _Namer(fit, angles, pairs)
    formulas = [
        formula for formula in (fit.frequencies, fit.alternative) if isinstance(formula, Formula)
    ]
    (cost, best), *others = sorted(map(namer.describe, formulas), key=lambda option: option[0])
    if others and others[0][0] < cost + DECISIVE_COST:
        thetas = best.theta, others[0][1].theta
        agree = thetas[0] and thetas[1] and abs(thetas[0] / thetas[1] - 1) < _THETA_TOLERANCE / 2
        return Named(best.fit, best.theta if agree else None, None, complete=False)
    return best


class _Namer:
    def __init__(self, fit: Fit, angles: MeasuredAngles, pairs: int) -> None:
        self.fit, self.angles, self.pairs = fit, angles, pairs

    def describe(self, formula: Formula) -> tuple[float, Named]:
        """The words, and their cost: usual settings are likelier than arbitrary ones."""
        theta_sigma = formula.with_pairs(self.pairs).sigma("theta")
        formula = self._with_round(formula, "theta", theta_sigma)
        scaling: dict[str, Any] = {"rope_type": formula.kind}
        bonus = 0.0
        if formula.kind in RAMPS:
            usual = list(self._usual_ramps(formula))
            if usual:
                formula, bonus = usual[0][0], _PRIOR_COST
            lengths = {keys[_TRAINED] for _, keys in usual}
            ramp = [round(formula.value(end), 1) for end in ("ramp_start", "ramp_end")]
            keys = usual[0][1] if len(lengths) == 1 else {_TRAINED: None, "ramp_pairs": ramp}
            if formula.kind == "yarn" and self.angles.amplitude() != 1:
                bonus += _PRIOR_COST
        if formula.kind in ("linear", *RAMPS):
            sigma = formula.sigma("factor")
            formula = self._with_round(formula, "factor", sigma)
            scaling["factor"] = formula.value("factor") if 4 * sigma < _FACTOR_TOLERANCE else None
        if formula.kind in RAMPS:
            scaling |= keys
        if formula.rotated_pairs is not None:
            scaling["partial_rotary_factor"] = formula.rotated_pairs / self.pairs

        if abs((scaling.get("factor") or 0) - 1) < 1e-3:
            scaling = {"rope_type": "default"}

        whole = formula.with_pairs(self.pairs)
        theta = whole.theta if 5 * theta_sigma < _THETA_TOLERANCE else None
        sees_ramp = formula.kind in RAMPS and scaling.get("factor") is not None
        hidden = self._could_hide_ramp(formula) or (theta is None and not sees_ramp)
        complete = theta is not None and None not in scaling.values()
        fit = replace(self.fit, frequencies=whole)
        if complete and not formula.runs:
            rope = ropekit.Rope(2 * self.pairs, theta=whole.theta, scaling=scaling)
            fit = replace(fit, frequencies=FrequencyList(rope.frequencies()))
        return self._cost(formula) - bonus, Named(fit, theta, None if hidden else scaling, complete)

    def _could_hide_ramp(self, formula: Formula) -> bool:
        """Whether the data would look the same if the slow pairs were slowed by half."""
        if self.fit.lines is None or formula.runs or formula.kind not in ("default", "linear"):
            return self.fit.axes is not None and not formula.runs  # measured positions absorb it
        inv_freq = formula.inv_freq()
        slowed = np.where(inv_freq < _SLOW * inv_freq[0], inv_freq / 2, inv_freq)
        has_slow = formula.with_pairs(self.pairs).inv_freq()[-1] < _SLOW * inv_freq[0]
        cost = self.fit.lines.chi_square(self.fit.starts[0], slowed).sum()
        return bool(has_slow and cost < self._cost(formula) + DECISIVE_COST / 2)

    def _cost(self, formula: Formula) -> float:
        if self.fit.lines is None:
            return 0.0
        return float(self.fit.lines.chi_square(self.fit.starts[0], formula.inv_freq()).sum())

    def _fixed(self, formula: Formula, **values: float) -> Formula | None:
        """The formula with those values, if it fits about as well as before."""
        trial: Any = formula.fixed(**values)
        if self.fit.lines is not None:
            trial = refine(trial, self.fit.lines, self.fit.starts[0])
        close = self._cost(trial) < self._cost(formula) + DECISIVE_COST
        return (
            trial if close and replace(self.fit, frequencies=trial).matches(self.angles) else None
        )

    def _with_round(self, formula: Formula, name: str, sigma: float) -> Formula:
        power = self.pairs / formula.pairs if name == "theta" else 1
        value = formula.value(name) ** power
        for number in round_numbers(value, min(3 * sigma, 0.5) + 1e-12, digits=9):
            if fixed := self._fixed(formula, **{name: number ** (1 / power)}):
                return fixed
        return formula

    def _usual_ramps(self, formula: Formula) -> Iterator[tuple[Formula, dict[str, Any]]]:
        """The ramps that fit, among those of a power-of-two length and the usual other keys."""
        decay = np.log(formula.theta) / formula.pairs
        for length in _TRAINED_LENGTHS:
            for start, end, keys in _ramps_of(formula.kind, length, decay, self.pairs):
                near = abs(start - formula.value("ramp_start")) < 2 + 4 * formula.sigma(
                    "ramp_start"
                )
                if (
                    near
                    and start < formula.pairs - 1
                    and (fixed := self._fixed(formula, ramp_start=start, ramp_end=end))
                ):
                    yield fixed, {_TRAINED: length, **keys}


def _ramps_of(
    kind: str, length: int, decay: float, pairs: int
) -> list[tuple[float, float, dict[str, Any]]]:
    def pair_at(revolutions: float) -> float:
        return float(np.log(length / (TWO_PI * revolutions)) / decay)

    if kind == "llama3":
        return [
            (pair_at(high), pair_at(1), {"low_freq_factor": 1.0, "high_freq_factor": high})
            for high in (4.0, 1.0)
        ]
    start, end = max(pair_at(32), 0), min(pair_at(1), 2 * pairs - 1)
    return [(np.floor(start), np.ceil(end), {}), (start, end, {"truncate": False})]
