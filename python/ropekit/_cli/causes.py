"""Why a dump fails: first the usual misuses of its own tables, then a diagnosis without them."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property

import numpy as np

import ropekit
from ropekit._cli.choices import PAIRINGS
from ropekit._cli.comparison import Comparison, Tables, agrees, chunks, columns
from ropekit._cli.devices import Device
from ropekit._cli.dump import Dump
from ropekit._cli.misreading import misreading
from ropekit._cli.report import Report
from ropekit._cli.settings_table import settings_table
from ropekit._diagnosis.numbers import Array
from ropekit._diagnosis.result import (
    REVERSED,
    Diagnosis,
    Difference,
    Finding,
    differences,
    format_setting,
    settings_of,
)
from ropekit._diagnosis.sample import Tensors, load, token_chunks
from ropekit._diagnosis.search import diagnose
from ropekit._diagnosis.windows import Window

_Trial = tuple[str, str, Dump, Tables | None]  # kind, message, and how to repeat the mistake
_MAX_JOINED_VALUES = 1 << 18  # a diagnosis fits to every head of this many
_TABLE_HEADS = 8  # enough to diagnose the tables with
_NOT_CAUSES = (
    "open",
    "assumed_width",
    "per_pair_frequencies",
    "nothing_fits",
    "unexplained_angles",
    "several_axes",
    "at_origin",
)


@dataclass
class Causes:
    dump: Dump
    tolerance: float
    model: ropekit.Rope | None
    positions: Array | None  # [axes, tokens]
    found: dict[Finding, list[str]] = field(default_factory=dict)  # with the tensors of each
    diagnoses: dict[str, Diagnosis] = field(default_factory=dict)

    @property
    def is_misread(self) -> bool:
        return any(cause.kind in ("misread", "table_layout") for cause in self.found)

    def add_for_tensors(self, failed: dict[str, Comparison]) -> None:
        differing = {name: x for name, x in failed.items() if not x.agrees}
        if differing and (misread := misreading(self.dump, differing, self.tolerance)):
            self.found[misread] = list(differing)
            return
        for name, comparison in failed.items():
            if name in differing:
                self.diagnoses[name] = self._diagnose_port(name)
            causes = (
                _zeros(name, comparison)
                or _not_finite(self.dump, name)
                or _misused_tables(self.dump, name, self.tolerance)
                or self._diagnosed(name)
                or [_unexplained(comparison)]
            )
            for cause in causes:
                self.found.setdefault(cause, []).append(name)

    def add_for_window(self, model: ropekit.Rope) -> bool:
        """Whether the dump's own settings pair the channels as the model does."""
        ours, theirs = (
            self.dump.settings.window,
            Window.of(model._keywords, self.dump.settings.head_dim),
        )
        for key, value in theirs.keywords().items():
            if ours.keywords()[key] != value:
                difference = Difference(key, ours.keywords()[key], value)
                self.found[_in_words(difference, "the config has")] = ["ropekit.json"]
        return ours == theirs

    def add_for_tables(self, model: ropekit.Rope, difference: str | None, seq_len: int) -> None:
        """Without a difference, only swapped axes are looked for."""
        found = self._tables_diagnosis
        causes = [f for f in found.findings if f.kind == "position_axes_swapped"]
        if difference and found.explained:
            expected = settings_of(model, self.dump.settings.head_dim, seq_len)
            causes = _mistakes(found) + [
                _in_words(d, "the config has") for d in differences(found, expected)
            ]
        if difference and (not causes or found.has("irregular_positions")):
            hint = " If the positions are meant, give --positions." * (self.positions is None)
            causes.append(Finding("tables", f"The tables are not the config's. {difference}{hint}"))
        for cause in causes:
            self.found.setdefault(cause, []).extend(["cos", "sin"])

    def add_to(self, report: Report) -> None:
        if self.found:
            report.say()
            report.say("Cause", "bold")
        for cause, names in self.found.items():
            report.data["causes"].append(asdict(cause) | {"tensors": names})
            report.bullet(f"{' and '.join(names)}: {cause.message}")
        for name, found in self.diagnoses.items():
            report.data[name]["diagnosis"] = found.to_json()
        if name := self._first_explained():
            report.say()
            report.say(f"What turned {name}_normed into {name}_roped", "bold")
            settings_table(report, self.diagnoses[name])

    def _first_explained(self) -> str:
        return next((name for name, x in self.diagnoses.items() if x.explained and x.pairing), "")

    def _diagnosed(self, name: str) -> list[Finding]:
        if (found := self.diagnoses[name]).explained:
            return _against_tables(found, self._tables_diagnosis)
        return [finding for finding in found.findings if finding.kind in ("norm", "fp8", "zeros")]

    def _diagnose(self, before: Array, after: Array) -> Diagnosis:
        positions = None if self.positions is None else self.positions[:, None]
        return diagnose(Tensors.of(before[None], after[None], positions), self.model)

    def _diagnose_port(self, name: str) -> Diagnosis:
        """A few tokens of k's few heads may settle nothing, and yet agree with what q shows."""
        tensors, other = (self.dump.normed, self.dump.roped), self._first_explained()
        found = self._diagnose(*(x[name] for x in tensors))
        if (
            other
            and (found.open or not found.explained)
            and tensors[0][other].size <= _MAX_JOINED_VALUES
        ):
            joined = self._diagnose(*(np.hstack([x[name], x[other]]) for x in tensors))
            return joined if joined.explained and not joined.has("partly_rotated") else found
        return found

    @cached_property
    def _tables_diagnosis(self) -> Diagnosis:
        """Of a right rotation by the dump's tables. It grows with the dump, so is a file."""
        name, normed = "q", self.dump.normed["q"][:, :_TABLE_HEADS]
        few = replace(self.dump, normed={name: normed}, roped={name: normed})
        with tempfile.TemporaryFile() as stream:
            stream.writelines(chunk.ours.tobytes() for chunk in chunks(few, name, Device("cpu")))
            stream.flush()
            ours = np.memmap(stream, normed.dtype, "r", shape=normed.shape)
        return self._diagnose(normed, np.asarray(ours))


def _zeros(name: str, comparison: Comparison) -> list[Finding]:
    if not comparison.has_input:
        return [Finding("zeros", f"{name}_normed.bin holds only zeros. Was it never written?")]
    if (token := comparison.zero_table_token) is not None:
        return [
            Finding("zeros", f"cos.bin and sin.bin both hold only zeros, first at token {token}.")
        ]
    return []


def _not_finite(dump: Dump, name: str) -> list[Finding]:
    files = {f"{name}_normed": dump.normed[name], "cos": dump.cos, "sin": dump.sin}
    causes = []
    for file, values in (files | {f"{name}_roped": dump.roped[name]}).items():
        parts = (load(values[x]) for x in token_chunks(len(values), values[0].size))
        counts = np.concatenate([(~np.isfinite(x)).reshape(len(x), -1).sum(axis=1) for x in parts])
        if counts.any():
            where = f"in {counts.sum()} of its values, first at token {(counts > 0).argmax()}"
            causes.append(Finding("not_finite", f"{file}.bin has NaN or infinity {where}."))
    return causes


def _misused_tables(dump: Dump, name: str, tolerance: float) -> list[Finding]:
    for kind, message, changed, tables in (*_table_trials(dump), *_layout_trials(dump, name)):
        if agrees(changed, name, tolerance, tables):
            return [Finding(kind, message)]
    return []


def _table_trials(dump: Dump) -> Iterator[_Trial]:
    def paired(pairing: str) -> Dump:
        return replace(dump, settings=replace(dump.settings, pairing=pairing))

    unrotated = "No rotation at all: roped equals normed."
    yield "no_rotation", unrotated, paired("half"), lambda c, s: (np.ones_like(c), np.zeros_like(s))
    yield "reversed", REVERSED, dump, lambda cos, sin: (cos, -sin)
    yield "cos_sin_swapped", "cos and sin are swapped.", dump, lambda cos, sin: (sin, cos)

    window, last = dump.settings.window.moved(0), dump.cos[-1]
    for pairing in (other for other in PAIRINGS if other != window.pairing):
        said = f"The pairing is {pairing}, not {window.pairing}"
        own, partners = replace(window, pairing=pairing).output_channels()
        if np.array_equal(last[own], last[partners]):
            yield (
                "pairing",
                f"{said}. If that is meant, pass --pairing {pairing}.",
                paired(pairing),
                None,
            )
            continue
        yield (
            "pairing",
            f"{said}, with tables still laid out for {window.pairing}.",
            paired(pairing),
            None,
        )
        yield "pairing", f"{said}.", paired(pairing), columns(window.output_channels()[0])


def _layout_trials(dump: Dump, name: str) -> Iterator[_Trial]:
    normed, roped, settings = dump.normed[name], dump.roped[name], dump.settings
    tokens, heads, size = normed.shape
    if settings.heads_first:
        x, y = (t.swapaxes(0, 1).reshape(tokens, heads, size) for t in (normed, roped))
    else:
        x, y = (t.reshape(heads, tokens, size).swapaxes(0, 1) for t in (normed, roped))
    layouts = f"{'bshd' if settings.heads_first else 'bhsd'}, not {settings.layout}"
    for what, before, after in (
        ("the files were rotated as", x, y),
        ("the roped file alone is", normed, y),
        ("the normed file alone is", x, roped),
    ):
        changed = replace(dump, normed={name: before}, roped={name: after})
        yield "axes_swapped", f"Token and head axes are swapped: {what} {layouts}.", changed, None


def _mistakes(found: Diagnosis) -> list[Finding]:
    return [f for f in found.findings if f.kind not in (*_NOT_CAUSES, "reversed")]


def _in_words(difference: Difference, other: str) -> Finding:
    found, expected = format_setting(difference.found), format_setting(difference.expected)
    return Finding(difference.setting, f"{difference.name} is {found}, but {other} {expected}.")


def _against_tables(found: Diagnosis, tables: Diagnosis) -> list[Finding]:
    """``tables`` is the diagnosis of a right rotation by the dump's tables."""
    causes = [f for f in _mistakes(found) if f not in tables.findings]
    if not tables.explained:
        return causes
    causes += [
        Finding(f.kind, f"In the tables alone: {f.message}")
        for f in _mistakes(tables)
        if not found.has(f.kind)
    ]
    if tables.axes and not found.axes and not found.has("one_axis"):
        causes.append(
            Finding("one_axis", "All pairs follow one position, and the tables have several.")
        )
    causes += [_in_words(d, "the tables have") for d in differences(found, tables)]
    if not causes and found.axes and tables.axes:
        both = zip(found.axes, tables.axes, strict=False)
        if any(None not in axes and axes[0] != axes[1] for axes in both):
            return [_in_words(Difference("axes", found.axes, tables.axes), "the tables have")]
    return causes


def _unexplained(comparison: Comparison) -> Finding:
    where = comparison.where()
    said = f"The error lies in {where}." if where else "The error is everywhere."
    return Finding("unexplained", f"No known mistake fits. {said}")
