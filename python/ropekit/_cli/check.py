"""`ropekit check`: rotate a dump's inputs by its tables, and compare with its outputs."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict, fields

import ropekit
from ropekit._cli import inputs, plots, tables, writing
from ropekit._cli.causes import Causes
from ropekit._cli.comparison import Comparison, chunks
from ropekit._cli.devices import Device
from ropekit._cli.dump import FILES, Dump, Settings, is_ropekits
from ropekit._cli.report import MISMATCH, PASSED, Report, working
from ropekit._diagnosis.numbers import Array, format_ranges
from ropekit._diagnosis.result import Finding

_WINDOW = ("head_dim", "pairing", "rotary_dim", "rotary_offset", "blocks")


def run(arguments: Namespace) -> Report:
    folder, tolerance = arguments.folder, arguments.tolerance
    if arguments.config is None and (arguments.positions or arguments.seq_len):
        raise ValueError("--positions and --seq-len need --config, whose tables they choose")
    model = inputs.model_of(arguments, **inputs.given(arguments, *_WINDOW))
    defaults = {key: model._keywords[key] for key in _WINDOW} if model else {}
    flags = inputs.given(arguments, *(field.name for field in fields(Settings)))
    settings, device = Settings.of(folder, defaults, flags), Device(arguments.device)
    dump = Dump.read(folder, settings)
    given = _given_positions(arguments, dump, model)
    causes = Causes(dump, tolerance, model, given)

    results = {name: Comparison(dump, name, tolerance) for name in "qk"}
    with working("Checking the dump"):
        for name, comparison in results.items():
            for chunk in chunks(dump, name, device):
                comparison.add(chunk)
        notes = tables.early_positions(dump)
    failed = {name: result for name, result in results.items() if not result.passed}
    with working("Looking for the cause"):
        causes.add_for_tensors(failed)
        if model and not causes.is_misread:
            notes += _check_tables(causes, model, arguments.seq_len)
    if own := [f"{name}_roped.bin" for name in "qk" if is_ropekits(folder / f"{name}_roped.bin")]:
        message = (
            f"`apply --dump` wrote {' and '.join(own)}, so that is ropekit's output, not a port's."
        )
        notes.append(Finding("own_output", message))

    passed = not causes.found
    data = {"passed": passed, "tolerance": tolerance, "tokens": len(dump.cos), **asdict(settings)}
    data |= {name: result.to_json() for name, result in results.items()}
    report = Report(data | {"causes": [], "notes": []}, PASSED if passed else MISMATCH)
    report.say(_verdict(failed, passed, tolerance), "bold green" if passed else "bold red")
    report.say(
        f"{len(dump.cos)} tokens, {results['q'].shape[1]} q and {results['k'].shape[1]} k heads of "
        f"{settings.head_dim}, {settings.dtype}, {settings.layout}, {settings.pairing} pairing, "
        f"on {arguments.device}"
    )
    _tabulate(report, results)
    causes.add_to(report)
    if passed and notes:
        report.say()
        report.data["notes"] = [asdict(note) for note in notes]
        for note in notes:
            report.bullet(note.message)
    if arguments.plot:
        read = [*inputs.files_named(arguments), *(folder / name for name in FILES)]
        writing.check_outputs(read, [arguments.plot])
        plots.errors(arguments.plot, {name: x.error_map for name, x in results.items()})
    return report


def _given_positions(arguments: Namespace, dump: Dump, model: ropekit.Rope | None) -> Array | None:
    if model is None or arguments.positions is None:
        return None
    return inputs.positions_for(model, arguments.positions, None, (1, len(dump.cos)))[:, 0]


def _check_tables(causes: Causes, model: ropekit.Rope, seq_len: int | None) -> list[Finding]:
    """Adds a cause if the tables are not the model's. Gives notes on what could not be checked."""
    dump, given = causes.dump, causes.positions
    if not causes.add_for_window(model):
        return []
    difference, positions = tables.against_config(dump, model, given, seq_len, causes.tolerance)
    if difference or (model.axes and given is None):
        causes.add_for_tables(model, difference, seq_len or max(int(positions.max()) + 1, 1))
    if given is not None:
        return []
    read = format_ranges(positions[0].astype(int).tolist())
    if model.axes:
        same = (abs(positions - positions[0])[:-1] < 0.5).all() and len(positions) > 2
        read = f"{len(positions)} axes" + ", all alike, as only for text" * bool(same)
    message = f"The positions ({read}) were read from the tables. Give --positions to check them."
    return [Finding("assumed_positions", message)]


def _verdict(failed: dict[str, Comparison], passed: bool, tolerance: float) -> str:
    names = " and ".join(failed)
    if passed:
        return f"PASS: q and k within {tolerance:g}"
    if not failed:
        return "FAIL: q and k follow the dump's tables, but the dump does not follow the config"
    if all(result.agrees for result in failed.values()):
        return f"FAIL: zeros leave nothing to check in {names}"
    if any(result.relative_error < tolerance for result in failed.values()):
        return f"FAIL: {names} off by more than rounding"
    return f"FAIL: {names} not within {tolerance:g}"


def _tabulate(report: Report, results: dict[str, Comparison]) -> None:
    errors, firsts = [["", "relative error", "largest error", "at"]], []
    for name, result in results.items():
        place = "token {}, head {}, channel {}".format(*result.worst)
        errors.append([name, f"{result.relative_error:.2e}", f"{result.largest_error:.3g}", place])
        for source, values in zip(("ropekit", "the dump"), result.first_values, strict=True):
            firsts.append([f"first of {name} in {source}", " ".join(f"{x:8.4f}" for x in values)])
    report.say()
    report.table(errors, header=True)
    report.say()
    report.table(firsts)
