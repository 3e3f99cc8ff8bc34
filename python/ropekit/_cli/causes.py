"""Why a dump fails: first the usual misuses of its own tables, then a diagnosis without them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace

import numpy as np

import ropekit
from ropekit._cli.choices import PAIRINGS
from ropekit._cli.dump import Dump
from ropekit._cli.misreading import misreading
from ropekit._cli.report import Report
from ropekit._cli.settings_table import settings_table
from ropekit._diagnosis.numbers import Array, format_ranges, relative_error
from ropekit._diagnosis.result import REVERSED, Diagnosis, Finding, differences, format_setting
from ropekit._diagnosis.sample import Tensors
from ropekit._diagnosis.search import diagnose

_Trial = tuple[float, str, str]  # error, kind, message
_TRIED_TOKENS = 256
_MAX_JOINED_VALUES = 1 << 18  # a diagnosis reads every head of this many
_NOT_CAUSES = (
    "open",
    "assumed_width",
    "per_pair_frequencies",
    "nothing_fits",
    "unexplained_angles",
    "reversed",
)


def add_causes(report: Report, dump: Dump, failed: dict[str, Array], tolerance: float) -> None:
    if misread := misreading(dump, failed, tolerance):
        _list_causes(report, {misread: list(failed)})
        return
    names_by_cause: dict[Finding, list[str]] = {}
    shown: tuple[str, Diagnosis] | None = None
    for name, ours in failed.items():
        found = _diagnose(dump.normed[name], dump.roped[name])
        if shown and (found.open or not found.explained):
            found = _diagnose_together(dump, name, shown[0]) or found
        report.data[name]["diagnosis"] = asdict(found)
        if found.explained and found.pairing and not shown:
            shown = name, found
        causes = (
            _not_finite(dump, name)
            or _misused_tables(dump, name, tolerance)
            or _against_tables(found, _diagnose(dump.normed[name], ours))
            or [_unexplained(ours, dump.roped[name], tolerance)]
        )
        for cause in causes:
            names_by_cause.setdefault(cause, []).append(name)

    _list_causes(report, names_by_cause)
    if shown:
        report.say()
        report.say(f"What turned {shown[0]}_normed into {shown[0]}_roped", "bold")
        settings_table(report, shown[1])


def _list_causes(report: Report, names_by_cause: dict[Finding, list[str]]) -> None:
    report.say()
    report.say("Cause", "bold")
    for cause, names in names_by_cause.items():
        report.data["causes"].append(asdict(cause) | {"tensors": names})
        report.bullet(f"{' and '.join(names)}: {cause.message}")


def _diagnose(before: Array, after: Array) -> Diagnosis:
    return diagnose(Tensors(before[None], after[None]))


def _diagnose_together(dump: Dump, name: str, explained: str) -> Diagnosis | None:
    """A few tokens of k's few heads may settle nothing, and yet agree with what q shows."""
    if dump.normed[explained].size > _MAX_JOINED_VALUES:
        return None
    before, after = (np.hstack([t[name], t[explained]]) for t in (dump.normed, dump.roped))
    found = _diagnose(before, after)
    return found if found.explained else None


def _not_finite(dump: Dump, name: str) -> list[Finding]:
    files = {
        f"{name}_normed": dump.normed[name],
        "cos": dump.cos,
        "sin": dump.sin,
        f"{name}_roped": dump.roped[name],
    }
    with np.errstate(invalid="ignore"):
        broken = {file: np.argwhere(~np.isfinite(values)) for file, values in files.items()}
    return [
        Finding(
            "not_finite",
            f"{file}.bin has NaN or infinity in {len(places)} of its values, "
            f"first at token {places[0, 0]}.",
        )
        for file, places in broken.items()
        if len(places)
    ]


def _misused_tables(dump: Dump, name: str, tolerance: float) -> list[Finding]:
    trials = _Trials(dump, name)
    error, kind, message = min([*trials.of_tables(), *trials.of_pairings(), *trials.of_layouts()])
    return [Finding(kind, message)] if error < tolerance else []


class _Trials:
    """Repeats each usual mistake on some tokens, and gives the error that is then left."""

    def __init__(self, dump: Dump, name: str) -> None:
        self.settings, self.window = dump.settings, dump.settings.window
        self.normed, self.roped = dump.normed[name], dump.roped[name]
        self.tokens = slice(None, None, -(-len(self.normed) // _TRIED_TOKENS))
        self.cos, self.sin = dump.cos[self.tokens], dump.sin[self.tokens]

    def _error(
        self,
        cos: Array,
        sin: Array,
        pairing: str | None = None,
        pair: tuple[Array, Array] | None = None,
    ) -> float:
        x, y = (tensor[self.tokens] for tensor in pair or (self.normed, self.roped))
        keywords = replace(self.window, pairing=pairing or self.window.pairing).keywords()
        return relative_error(ropekit.apply(x, cos=cos, sin=sin, layout="thd", **keywords), y)

    def of_tables(self) -> Iterator[_Trial]:
        unchanged = relative_error(self.normed[self.tokens], self.roped[self.tokens])
        yield unchanged, "no_rotation", "No rotation at all: roped equals normed."
        yield self._error(self.cos, -self.sin), "reversed", REVERSED
        yield self._error(self.sin, self.cos), "cos_sin_swapped", "cos and sin are swapped."

    def of_pairings(self) -> Iterator[_Trial]:
        cos, sin, given = self.cos, self.sin, self.window.pairing
        firsts, _ = self.window.moved(0).output_channels()
        for pairing in (other for other in PAIRINGS if other != given):
            said = f"The pairing is {pairing}, not {given}"
            own, partners = replace(self.window, pairing=pairing, offset=0).output_channels()
            as_laid_out = self._error(cos, sin, pairing)
            if np.array_equal(cos[:, own], cos[:, partners]):
                yield as_laid_out, "pairing", f"{said}. If that is meant, pass --pairing {pairing}."
            else:
                yield as_laid_out, "pairing", f"{said}, with tables still laid out for {given}."
                yield self._error(cos[:, firsts], sin[:, firsts], pairing), "pairing", f"{said}."
                message = f"cos.bin and sin.bin are laid out for {pairing} pairing, not {given}."
                yield self._error(cos[:, own], sin[:, own]), "table_layout", message

    def of_layouts(self) -> Iterator[_Trial]:
        tokens, heads, size = self.normed.shape
        if self.settings.heads_first:
            x, y = (
                t.swapaxes(0, 1).reshape(tokens, heads, size) for t in (self.normed, self.roped)
            )
        else:
            x, y = (
                t.reshape(heads, tokens, size).swapaxes(0, 1) for t in (self.normed, self.roped)
            )
        layouts = f"{'bshd' if self.settings.heads_first else 'bhsd'}, not {self.settings.layout}"
        for what, pair in (
            ("the files were rotated as", (x, y)),
            ("the roped file alone is", (self.normed, y)),
            ("the normed file alone is", (x, self.roped)),
        ):
            message = f"Token and head axes are swapped: {what} {layouts}."
            yield self._error(self.cos, self.sin, pair=pair), "axes_swapped", message


def _against_tables(found: Diagnosis, tables: Diagnosis) -> list[Finding]:
    """``tables`` is the diagnosis of a right rotation by the dump's tables."""
    if not found.explained:
        return []
    causes = [f for f in found.findings if f.kind not in _NOT_CAUSES and not tables.has(f.kind)]
    if not tables.explained:
        return causes
    causes += [
        Finding(f.kind, f"In the tables alone: {f.message}")
        for f in tables.findings
        if f.kind not in _NOT_CAUSES and not found.has(f.kind)
    ]
    return causes + [
        Finding(
            d.setting,
            f"{d.name} is {format_setting(d.found)}, "
            f"but the tables have {format_setting(d.expected)}.",
        )
        for d in differences(found, tables)
    ]


def _unexplained(ours: Array, theirs: Array, tolerance: float) -> Finding:
    """At least where the error lies."""
    reference = theirs.astype(np.float64)
    squares, sizes = (ours.astype(np.float64) - reference) ** 2, reference**2
    places = []
    for axis, others in (("tokens", (1, 2)), ("heads", (0, 2)), ("channels", (0, 1))):
        wrong = squares.sum(axis=others) > tolerance**2 * sizes.sum(axis=others)
        if 0 < wrong.sum() < len(wrong):
            places.append(f"{axis} {format_ranges(np.flatnonzero(wrong))}")
    where = f"The error lies in {' and '.join(places)}." if places else "The error is everywhere."
    return Finding("unexplained", f"No known mistake fits. {where}")
