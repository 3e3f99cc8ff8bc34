"""States a fitted formula in a config's words: round numbers where they fit, None where open."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import ropekit
from ropekit._diagnosis.fit import Fit
from ropekit._diagnosis.frequencies import RAMPS, TRAINED, Formula, FrequencyList
from ropekit._diagnosis.numbers import Array, round_numbers
from ropekit._diagnosis.regular import DECISIVE_COST, refine
from ropekit._diagnosis.result import scaling_of

# The fit, theta and the scaling. The fit has the engine's frequencies, if the words suffice for it.
Named = tuple[Fit, float | None, dict[str, Any] | None]

_THETA_TOLERANCE = 0.02  # a value is stated only if 4 or 5 sigma lie within its tolerance
_FACTOR_TOLERANCE = 0.05
_MIN_TOKENS_FOR_PER_PAIR = 16
_PRIOR_COST = 1.5 * DECISIVE_COST  # in favour of a usual ramp, and of YaRN if there is an amplitude
_SLOW = 1e-3  # about where models' ramps end, in radians per position


def name(fit: Fit, has_norm: bool) -> Named:
    if keywords := fit.frequencies.keywords:
        return fit, keywords.get("theta"), scaling_of(keywords)
    if isinstance(fit.frequencies, FrequencyList):
        # A formula may have been missed with few tokens, or through a norm's fitted weights.
        sure = len(fit.starts) == 1 and len(fit.measured.values) >= _MIN_TOKENS_FOR_PER_PAIR
        return fit, None, {"rope_type": "per_pair"} if sure and not has_norm else None

    formulas = fit.frequencies, fit.alternative
    named = [_describe(fit, formula) for formula in formulas if isinstance(formula, Formula)]
    (cost, (best, theta, scaling)), *others = sorted(named, key=lambda option: option[0])
    if others and others[0][0] < cost + DECISIVE_COST:
        _, other, _ = others[0][1]
        agree = theta and other and abs(theta / other - 1) < _THETA_TOLERANCE / 2
        return best, theta if agree else None, None
    return best, theta, scaling


def _describe(fit: Fit, formula: Formula) -> tuple[float, Named]:
    """The words, and their cost: usual settings are likelier than arbitrary ones."""
    formula = _with_round(fit, formula, "theta")
    ramp: dict[str, Any] = {}
    bonus = _PRIOR_COST * (formula.kind == "yarn" and fit.measured.amplitude() != 1)
    if formula.kind in RAMPS:
        trials = ((_refitted(fit, formula, x), keys) for x, keys in formula.usual_ramps())
        if usual := [(trial, keys) for trial, keys in trials if trial]:
            (formula, ramp), bonus = usual[0], bonus + _PRIOR_COST
        if len({keys[TRAINED] for _, keys in usual}) != 1:
            ends = [round(formula.value(end), 1) for end in ("ramp_start", "ramp_end")]
            ramp = {TRAINED: None, "ramp_pairs": ends}
    scaling: dict[str, Any] = {"rope_type": formula.kind}
    if formula.kind in ("linear", *RAMPS):
        formula = _with_round(fit, formula, "factor")
        is_sure = 4 * formula.sigma("factor") < _FACTOR_TOLERANCE
        scaling |= {"factor": formula.value("factor") if is_sure else None, **ramp}
    if formula.rotated_pairs is not None:
        scaling["partial_rotary_factor"] = formula.rotated_pairs / formula.pairs
    if abs((scaling.get("factor") or 0) - 1) < 1e-3:
        scaling = {"rope_type": "default"}

    theta = formula.theta if 5 * formula.sigma("theta") < _THETA_TOLERANCE else None
    sees_ramp = formula.kind in RAMPS and scaling.get("factor") is not None
    hidden = _could_hide_ramp(fit, formula) or (theta is None and not sees_ramp)
    named = replace(fit, frequencies=formula)
    if theta and None not in scaling.values() and not formula.runs:
        rope = ropekit.Rope(2 * formula.pairs, theta=theta, scaling=scaling)
        named = replace(fit, frequencies=FrequencyList(rope.frequencies()))
    return _cost(fit, formula.inv_freq()) - bonus, (named, theta, None if hidden else scaling)


def _could_hide_ramp(fit: Fit, formula: Formula) -> bool:
    """Whether the data would look the same if the slow pairs were slowed by half."""
    if fit.lines is None or formula.runs or formula.kind not in ("default", "linear"):
        return fit.axes is not None and not formula.runs  # measured positions absorb it
    inv_freq = formula.inv_freq()
    is_slow = inv_freq < _SLOW * inv_freq[0]
    extra_cost = _cost(fit, inv_freq / (1 + is_slow)) - _cost(fit, inv_freq)
    return bool(is_slow.any() and extra_cost < DECISIVE_COST / 2)


def _cost(fit: Fit, inv_freq: Array) -> float:
    return float(fit.lines.chi_square(fit.starts[0], inv_freq).sum()) if fit.lines else 0.0


def _refitted(fit: Fit, formula: Formula, trial: Any) -> Formula | None:
    """The trial, which fixes some of the formula's values, if it fits about as well."""
    trial = refine(trial, fit.lines, fit.starts[0]) if fit.lines else trial
    close = _cost(fit, trial.inv_freq()) < _cost(fit, formula.inv_freq()) + DECISIVE_COST
    return trial if close and replace(fit, frequencies=trial).matches() else None


def _with_round(fit: Fit, formula: Formula, name: str) -> Formula:
    """With the roundest value within 3 sigma that fits."""
    tolerance = min(3 * formula.sigma(name), 0.5) + 1e-12
    numbers = round_numbers(formula.value(name), tolerance, digits=9)
    trials = (_refitted(fit, formula, formula.fixed(**{name: x})) for x in numbers)
    return next(filter(None, trials), formula)
