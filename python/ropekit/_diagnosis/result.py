"""What a diagnosis reports, and how two sets of settings differ."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np

import ropekit
from ropekit._diagnosis.numbers import format_ranges
from ropekit._diagnosis.windows import Window

_TOLERANCE, _SCALING_TOLERANCE = 0.005, 0.05  # relative: closer values are not told apart
_AXIS_MISTAKES = ("one_axis", "wrong_sections", "position_axes_swapped")
LONG_CONTEXT = 1 << 40  # a seq_len
REVERSED = "The pairs turn backwards: sin has the opposite sign."


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str


@dataclass
class Settings:
    """None stands for a value that was not found."""

    pairing: str | None = None
    rotary_dim: int | None = None
    rotary_offset: int | None = None
    blocks: int | None = None
    theta: float | None = None
    scaling: dict[str, Any] | None = None
    amplitude: float | None = None
    sign: int | None = None
    first_position: int | None = None


SETTINGS = [setting.name for setting in fields(Settings)]


@dataclass
class Diagnosis(Settings):
    explained: bool = False
    axes: list[int | None] | None = None  # each pair's position axis, where there are several
    widths: list[int] | None = None  # of the runs of channels in which the frequencies restart
    open: list[str] = field(default_factory=list)  # the settings that the data can't settle
    findings: list[Finding] = field(default_factory=list)
    error: float | None = None  # relative, in L2, of the engine's run of the answer
    precision: str | None = None
    call: str | None = None
    frequencies: list[float] | None = None  # the answer's
    measured_frequencies: list[float | None] | None = None
    error_map: Any = None  # this and the next are of an answer that fits only a part
    first_wrong_token: int | None = None

    def to_json(self) -> dict[str, Any]:
        private = "error_map", "first_wrong_token"
        return {key: value for key, value in asdict(self).items() if key not in private}

    def note(self, kind: str, message: str) -> None:
        self.findings.append(Finding(kind, message))

    def note_non_finite(self, rows: int) -> None:
        if rows and not self.has("not_finite"):
            self.explained = False
            self.note("not_finite", f"NaN or infinity in at least {rows} rows.")

    def has(self, kind: str) -> bool:
        return any(finding.kind == kind for finding in self.findings)


@dataclass(frozen=True)
class Difference:
    setting: str
    found: Any
    expected: Any
    pair: int | None = None  # whose frequency it is

    @property
    def name(self) -> str:
        return self.setting if self.pair is None else f"{self.setting} of pair {self.pair}"


def format_setting(value: Any) -> str:
    """A setting as people write it."""
    if isinstance(value, float):
        return f"{value:.7g}" if abs(value) < 1e6 else f"{value:.0f}"
    if isinstance(value, list):  # of axes
        groups = {x: [pair for pair, axis in enumerate(value) if axis == x] for x in value}
        names = {x: "open" if x is None else f"axis {x}" for x in groups}
        return "; ".join(f"{names[x]}: pairs {format_ranges(groups[x], 4)}" for x in groups)
    if not isinstance(value, dict):
        return json.dumps(value) if isinstance(value, bool) else str(value)
    names = {"default": "none", "per_pair": "a factor for each pair"}
    kind = names.get(value["rope_type"], value["rope_type"])
    keys = [
        f"{key} {'open' if item is None else item if type(item) is list else format_setting(item)}"
        for key, item in value.items()
        if key != "rope_type" and not key.endswith(("short_factor", "long_factor"))
    ]
    return f"{kind} ({', '.join(keys)})" if keys else str(kind)


def scaling_of(keywords: Mapping[str, Any]) -> dict[str, Any]:
    plain = {"rope_type": "listed" if "inv_freq" in keywords else "default"}
    return dict(keywords.get("scaling", plain))


def amplitude_of(rope: ropekit.Rope, seq_len: int) -> float:
    zero = np.zeros((1, 1) if rope.axes else 1, np.int64)
    return float(rope.tables(zero, dtype="float64", seq_len=seq_len)[0][0, 0])


def settings_of(rope: ropekit.Rope, head_dim: int, seq_len: int) -> Diagnosis:
    """What a diagnosis of this rope's output should say."""
    theta, scaling = rope._keywords.get("theta"), scaling_of(rope._keywords)
    frequencies = rope.frequencies(seq_len)
    if scaling["rope_type"] == "dynamic":  # it only ever changes theta
        theta = float(f"{frequencies[1] ** -len(frequencies):.9g}")
        scaling = {"rope_type": "default"}
    return Diagnosis(
        **Window.of(rope._keywords, head_dim).keywords(),
        theta=theta,
        scaling=scaling,
        amplitude=amplitude_of(rope, seq_len),
        sign=1,
        axes=list(rope.axes) if rope.axes else None,
        frequencies=frequencies.tolist(),
    )


def differences(found: Diagnosis, expected: Diagnosis) -> list[Difference]:
    """The settings that both know, and that differ."""
    # A permutation makes either pairing the other one.
    compared = [x for x in SETTINGS if x != "pairing" or not found.has("permuted")]
    result = [Difference(x, getattr(found, x), getattr(expected, x)) for x in compared]
    result = [x for x in result if _differ(x.found, x.expected, _TOLERANCE)]
    axes = zip(found.axes or (), expected.axes or (), strict=False)
    if any(map(found.has, _AXIS_MISTAKES)) and any(None not in x and x[0] != x[1] for x in axes):
        result.append(Difference("axes", found.axes, expected.axes))
    elif found.axes and expected.frequencies and not expected.axes:
        result.append(Difference("axes", found.axes, "one position per token"))
    if result or found.frequencies is None or expected.frequencies is None:
        return result
    # Small differences show too, at long positions, once nothing else is to blame.
    if len(found.frequencies) == len(expected.frequencies) and not set(found.open) - {"axes"}:
        ratios = np.divide(np.add(found.frequencies, 1e-30), np.add(expected.frequencies, 1e-30))
        pair = int(np.abs(ratios - 1).argmax())
        if abs(ratios[pair] - 1) > _TOLERANCE:
            ours, theirs = found.frequencies[pair], expected.frequencies[pair]
            return [Difference("frequency", ours, theirs, pair)]
    return []


def _differ(ours: Any, theirs: Any, tolerance: float) -> bool:
    if ours is None or theirs is None:
        return False
    if isinstance(ours, dict):
        kinds = {ours["rope_type"], theirs["rope_type"]}
        if kinds == {"per_pair", "longrope"} or "listed" in kinds:  # the frequencies will tell
            return False
        return any(_differ(ours[key], theirs.get(key), _SCALING_TOLERANCE) for key in ours)
    if isinstance(ours, float):
        return bool(abs(ours - theirs) > tolerance * abs(theirs))
    return bool(ours != theirs)
