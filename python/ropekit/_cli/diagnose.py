"""`ropekit diagnose`: find the RoPE between two tensors, and compare it with a model's."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict

import numpy as np

import ropekit
from ropekit._cli import inputs, plots, reading, writing
from ropekit._cli.report import MISMATCH, PASSED, Report, working
from ropekit._cli.settings_table import settings_table
from ropekit._diagnosis.confirm import ErrorMap
from ropekit._diagnosis.numbers import ROUNDING_ERROR
from ropekit._diagnosis.result import (
    Diagnosis,
    amplitude_of,
    differences,
    format_setting,
    settings_of,
)
from ropekit._diagnosis.sample import Tensors
from ropekit._diagnosis.search import diagnose
from ropekit._diagnosis.windows import Window

# Findings that a right port can have. After any other, the config gets no all-clear.
_HARMLESS = ("open", "assumed_width", "several_axes", "at_origin", "permuted", "norm")
_PERMUTED_WEIGHTS = (
    "The pairing alone may be no mistake. llama.cpp permutes the rows of the q and k weights and "
    "then pairs adjacent channels, which gives the same scores. A port that does the same is "
    "right, and changing its pairing would break it. To tell, diagnose the reference model's "
    "tensor before RoPE against the port's after it: a right port shows a permutation, and one "
    "that forgot it shows none."
)


def run(arguments: Namespace) -> Report:
    if arguments.pairing is not None and arguments.config is None:
        raise ValueError("--pairing needs --config: without one, the pairing is found in the data")
    model = inputs.model_of(arguments, **inputs.given(arguments, "pairing"))
    names = arguments.before, arguments.after
    files = reading.find_all_floats(names, arguments.shape, arguments.dtype)
    tensors = _tensors(files, arguments, model)
    with working("Measuring the angles"):
        found = diagnose(tensors, model)
    if arguments.head_dim is None and model is None and len(files[0].shape) == 2:
        _refuse_rows_of_several_heads(found, files[0])

    expected, differing = None, []
    if model is not None:
        expected = settings_of(model, tensors.before.shape[3], _seq_len(tensors, found))
        differing = differences(found, expected)
        if expected.pairing == "half" and any(d.setting == "pairing" for d in differing):
            found.note("permuted_weights", _PERMUTED_WEIGHTS)

    report = Report(found.to_json(), PASSED if found.explained else MISMATCH)
    harmless = (*_HARMLESS, "noise" if (found.error or 0) < ROUNDING_ERROR["bfloat16"] else "")
    is_plain = all(finding.kind in harmless for finding in found.findings)
    report.say(*_headline(found, is_plain))
    if found.pairing:
        settings_table(report, found)
    if found.findings:
        report.say()
    for finding in found.findings:
        report.bullet(finding.message)
    if model is not None:
        report.data["differences"] = [asdict(difference) for difference in differing]
    if differing:
        report.say()
        report.say("Differs from the config", "bold red")
        rows = [[d.name, format_setting(d.found), format_setting(d.expected)] for d in differing]
        report.table([["", "in the data", "in the config"], *rows], header=True)
    elif model is not None and found.explained and found.pairing and is_plain:
        report.say()
        report.say("No setting that was found differs from the config's.")

    if arguments.plot:
        writing.check_outputs(inputs.files_named(arguments), [arguments.plot])
        if found.explained or tensors.before.shape != tensors.after.shape:
            plots.frequencies(arguments.plot, found, expected)
        else:
            plots.errors(arguments.plot, _error_map(tensors, found, model))
    return report


def _tensors(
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
    positions = inputs.positions_for(model, arguments.positions, arguments.layout, before.shape[:2])
    if positions.dtype.kind == "f" and len(positions) == 1:
        raise ValueError(f"the positions in {arguments.positions} must be whole numbers")
    return Tensors.of(before, after, positions)


def _refuse_rows_of_several_heads(found: Diagnosis, file: reading.TensorFile) -> None:
    """Each row was taken for one head. Only one formula for all of its pairs bears that out."""
    is_one_head = found.explained and found.blocks == 1 and found.theta and not found.widths
    if not is_one_head and not found.has("no_rotation"):
        raise ValueError(
            f"{file.path} has the shape {list(file.shape)}, and a row may hold several heads; "
            "give --head-dim"
        )


def _seq_len(tensors: Tensors, found: Diagnosis) -> int:
    span = tensors.before.shape[1]
    if tensors.positions is not None:
        span = int(tensors.positions.max() - tensors.given_start) + 1
    return max((found.first_position or 0) + span, 1)


def _headline(found: Diagnosis, is_plain: bool) -> tuple[str, str]:
    if not found.explained:
        return "No explanation", "bold red"
    if found.pairing is None:
        return "No rotation", "bold yellow"
    if not is_plain:
        return "Found a RoPE, with the findings below", "bold yellow"
    return (
        "Found a RoPE, but some values are open" if found.open else "Found the RoPE",
        "bold green",
    )


def _error_map(
    tensors: Tensors, found: Diagnosis, model: ropekit.Rope | None
) -> dict[str, ErrorMap]:
    """Against the best thing at hand: an answer that fits a part, the config, or no rotation."""
    if found.error_map:
        return {"against the RoPE that fits a part": found.error_map}
    _, tokens, _, channels = tensors.before.shape
    errors, seq_len = ErrorMap(tokens, channels), _seq_len(tensors, found)
    for chunk in tensors.chunks():
        expected = chunk.before
        if model is not None:
            positions = (tensors.given_start or 0) + chunk.relative_positions.reshape(
                len(expected), -1
            )
            positions = (
                positions[:, list(model.axes)]
                if model.axes and positions.shape[1] > 1
                else positions
            )
            table = amplitude_of(model, seq_len) * np.exp(
                1j * positions * model.frequencies(seq_len)
            )
            expected = Window.of(model._keywords, channels).rotate(
                expected, table.real.copy(), table.imag.copy()
            )
        errors.add(chunk.tokens, chunk.after - expected)
    return {"against the config's RoPE" if model else "against the first tensor": errors}
