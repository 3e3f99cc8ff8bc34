"""`ropekit diagnose`: find the RoPE between two tensors, and compare it with a model's."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict

import ropekit
from ropekit._cli import inputs, plots, reading, writing
from ropekit._cli.report import MISMATCH, PASSED, Report, working
from ropekit._cli.settings_table import settings_table
from ropekit._diagnosis.result import Diagnosis, differences, format_setting, settings_of
from ropekit._diagnosis.sample import Tensors
from ropekit._diagnosis.search import diagnose


def run(arguments: Namespace) -> Report:
    if arguments.pairing is not None and arguments.config is None:
        raise ValueError("--pairing needs --config: without one, the pairing is found in the data")
    model = inputs.model_of(arguments, **inputs.given(arguments, "pairing"))
    files = [
        reading.find_floats(x, arguments.shape, arguments.dtype)
        for x in (arguments.before, arguments.after)
    ]
    source = _source(files, arguments, model)
    with working("Measuring the angles"):
        found = diagnose(source, model)
    if arguments.head_dim is None and model is None and len(files[0].shape) == 2:
        _refuse_rows_of_several_heads(found, files[0])

    report = Report(asdict(found), PASSED if found.explained else MISMATCH)
    if not found.explained:
        report.say("No explanation", "bold red")
    elif found.pairing is None:
        report.say("No rotation", "bold yellow")
    else:
        report.say(
            "Found a RoPE, but some values are open" if found.open else "Found the RoPE",
            "bold green",
        )
    if found.pairing:
        settings_table(report, found)
    if found.findings:
        report.say()
    for finding in found.findings:
        report.bullet(finding.message)

    expected = None
    if model is not None:
        _, tokens, _, head_dim = source.before.shape
        span = (
            tokens
            if source.positions is None
            else int(source.positions.max() - source.positions[0, 0]) + 1
        )
        expected = settings_of(model, head_dim, max((found.first_position or 0) + span, 1))
        _compare(report, found, expected)
    if arguments.plot:
        writing.check_outputs(inputs.files_named(arguments), [arguments.plot])
        plots.frequencies(arguments.plot, found, expected)
    return report


def _source(
    files: list[reading.TensorFile], arguments: Namespace, model: ropekit.Rope | None
) -> Tensors:
    before, after = (
        inputs.as_bshd(f.load(), f.path, arguments.layout, inputs.head_dim_of(f, arguments, model))
        for f in files
    )
    if before.shape not in (after.shape, after.swapaxes(1, 2).shape):
        raise ValueError(
            f"{files[1].path} has the shape {list(files[1].shape)}, "
            f"but should have {list(files[0].shape)} like {files[0].path}"
        )
    if arguments.positions is None:
        return Tensors(before, after)
    values = inputs.positions_of(arguments.positions, before.shape[1])
    if values.dtype.kind == "f":
        raise ValueError(f"the positions in {arguments.positions} must be whole numbers")
    return Tensors(
        before,
        after,
        inputs.spread_positions(values, arguments.positions, arguments.layout, before.shape[:2], 1)[
            0
        ],
    )


def _refuse_rows_of_several_heads(found: Diagnosis, file: reading.TensorFile) -> None:
    """Each row was taken for one head. Only one formula for all of its pairs bears that out."""
    is_one_head = found.explained and found.blocks == 1 and found.theta is not None
    if not is_one_head and not found.has("no_rotation"):
        raise ValueError(
            f"{file.path} has the shape {list(file.shape)}, and a row may hold several heads; "
            "give --head-dim"
        )


def _compare(report: Report, found: Diagnosis, expected: Diagnosis) -> None:
    differing = differences(found, expected)
    report.data["differences"] = [asdict(difference) for difference in differing]
    if differing:
        report.say()
        report.say("Differs from the config", "bold red")
        rows = [[d.name, format_setting(d.found), format_setting(d.expected)] for d in differing]
        report.table([["", "in the data", "in the config"], *rows], header=True)
    elif found.explained and found.pairing:
        report.say()
        report.say("No setting that was found differs from the config's.")
