"""`ropekit check`: rotate a dump's inputs by its tables, and compare with its outputs."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict, fields
from typing import Any

import numpy as np

import ropekit
from ropekit._cli import plots, writing
from ropekit._cli.devices import Device
from ropekit._cli.dump import FILES, Dump, Settings
from ropekit._cli.inputs import given
from ropekit._cli.report import MISMATCH, PASSED, Report, working
from ropekit._diagnosis.numbers import Array, relative_error

_FIRST_VALUES = 4


def run(arguments: Namespace) -> Report:
    settings = Settings.of(arguments.folder, given(arguments, *(f.name for f in fields(Settings))))
    device, window = Device(arguments.device), settings.window
    with working("Checking the dump"):
        dump = Dump.read(arguments.folder, settings)
        q, k, cos, sin = map(device.put, (*dump.normed.values(), dump.cos, dump.sin))
        rotated = ropekit.apply(q, k, cos=cos, sin=sin, layout="thd", **window.keywords())
        ours = dict(zip("qk", map(device.get, rotated), strict=True))
        results = {
            name: _compare(ours[name], dump.roped[name], arguments.tolerance) for name in "qk"
        }

    failed = [name for name in "qk" if not results[name]["passed"]]
    tokens, heads = len(dump.cos), [dump.normed[name].shape[1] for name in "qk"]
    data = {
        "passed": not failed,
        "tolerance": arguments.tolerance,
        "tokens": tokens,
        **asdict(settings),
    }
    report = Report(data | results | {"causes": []}, MISMATCH if failed else PASSED)
    verdict = f"FAIL: {' and '.join(failed)} not within" if failed else "PASS: q and k within"
    report.say(f"{verdict} {arguments.tolerance:g}", "bold red" if failed else "bold green")
    report.say(
        f"{tokens} tokens, {heads[0]} q and {heads[1]} k heads of {settings.head_dim}, "
        f"{settings.dtype}, {settings.layout}, {settings.pairing} pairing, on {arguments.device}"
    )
    _tabulate(report, results)
    if failed:
        from ropekit._cli.causes import add_causes

        with working("Looking for the cause"):
            add_causes(report, dump, {name: ours[name] for name in failed}, arguments.tolerance)
    if arguments.plot:
        writing.check_outputs([arguments.folder / name for name in FILES], [arguments.plot])
        plots.errors(arguments.plot, {name: _errors(ours[name], dump.roped[name]) for name in "qk"})
    return report


def _errors(ours: Array, theirs: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.abs(np.subtract(ours, theirs, dtype=np.result_type(ours, np.float32))))


def _compare(ours: Array, theirs: Array, tolerance: float) -> dict[str, Any]:
    errors = _errors(ours, theirs)
    worst = np.unravel_index(errors.argmax(), errors.shape)  # a NaN is the largest
    error = relative_error(ours, theirs)
    return {
        "passed": error < tolerance,
        "heads": ours.shape[1],
        "relative_error": error,
        "max_abs_error": float(errors[worst]),
        "worst": dict(zip(("token", "head", "channel"), map(int, worst), strict=True)),
        "first_values": [float(value) for value in ours[0, 0, :_FIRST_VALUES]],
        "first_values_in_dump": [float(value) for value in theirs[0, 0, :_FIRST_VALUES]],
    }


def _tabulate(report: Report, results: dict[str, dict[str, Any]]) -> None:
    errors, firsts = [["", "relative error", "largest error", "at"]], []
    for name, result in results.items():
        place = ", ".join(f"{axis} {index}" for axis, index in result["worst"].items())
        errors.append(
            [name, f"{result['relative_error']:.2e}", f"{result['max_abs_error']:.3g}", place]
        )
        for source, key in (("ropekit", "first_values"), ("the dump", "first_values_in_dump")):
            firsts.append(
                [f"first of {name} in {source}", " ".join(f"{x:8.4f}" for x in result[key])]
            )
    report.say()
    report.table(errors, header=True)
    report.say()
    report.table(firsts)
