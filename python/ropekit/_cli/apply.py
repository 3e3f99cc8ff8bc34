"""`ropekit apply`: rotate tensors in files."""

from __future__ import annotations

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

import ropekit
from ropekit._cli import dump, inputs, reading, writing
from ropekit._cli.report import Report, working
from ropekit._diagnosis.numbers import Array
from ropekit._diagnosis.result import window_of
from ropekit._diagnosis.sample import View


def run(arguments: Namespace) -> Report:
    names = inputs.given(arguments, "q", "k")
    files = {
        name: reading.find_floats(x, arguments.shape, arguments.dtype) for name, x in names.items()
    }
    outputs = _outputs(arguments, files)
    keywords = _rope_keywords(arguments)
    model = inputs.model_of(arguments, **keywords)
    views = {name: _view(file, arguments, model) for name, file in files.items()}
    if views["q"].shape[:2] != views.get("k", views["q"]).shape[:2]:
        raise ValueError(
            f"{files['k'].path} has the shape {list(files['k'].shape)}, but needs the "
            f"{views['q'].shape[1]} tokens and the batch of {files['q'].path}"
        )
    rope = model or ropekit.Rope(keywords.pop("head_dim", views["q"].shape[3]), **keywords)
    positions = _positions(arguments, rope, views["q"])
    seq_len = arguments.seq_len or max(int(positions.max()) + 1, 1)

    with working("Rotating"):
        tensors = {name: file.load() for name, file in files.items()}
        inputs_bshd = {name: _as_bshd(tensors[name], views[name]) for name in files}
        if arguments.dump:
            _make_dump(rope, inputs_bshd, positions, seq_len).write(arguments.dump)
        else:
            results = {name: np.empty_like(tensor) for name, tensor in tensors.items()}
            for name, x in inputs_bshd.items():
                out = _as_bshd(results[name], views[name])
                rope(x, layout="bshd", positions=positions, seq_len=seq_len, out=out)
            with writing.staged(arguments.output.parent) as scratch:
                writing.save(scratch / arguments.output.name, results)

    span = positions.min().item(), positions.max().item()
    report = Report(
        {"written": list(map(str, outputs)), "rope": repr(rope), "position_range": span}
    )
    report.say(f"Wrote {arguments.dump or arguments.output}", "bold green")
    rows = [[name, f"{file.dtype.name} {list(file.shape)}"] for name, file in files.items()]
    report.table([*rows, ["positions", f"{span[0]} to {span[1]}"], ["rope", repr(rope)]])
    return report


def _outputs(arguments: Namespace, files: dict[str, reading.Stored]) -> list[Path]:
    if arguments.dump and "k" not in files:
        raise ValueError("--dump needs both Q and K")
    outputs = (
        [arguments.dump / name for name in dump.FILES] if arguments.dump else [arguments.output]
    )
    if (
        not arguments.dump
        and "k" in files
        and outputs[0].suffix.lower() not in (".npz", ".safetensors")
    ):
        raise ValueError(
            f"{outputs[0]} can hold only one tensor; q and k need .npz or .safetensors"
        )
    if outputs[0].suffix.lower() in reading.PICKLES:
        raise ValueError(f"{outputs[0]} names a pickle, which is never written; use .safetensors")
    others = [
        reading.split_name(x)[0]
        for x in (arguments.config, arguments.positions)
        if x and len(x) < 256
    ]
    writing.refuse_to_replace([*(file.path for file in files.values()), *others], outputs)
    return outputs


def _rope_keywords(arguments: Namespace) -> dict[str, Any]:
    keywords = inputs.given(
        arguments, "head_dim", "theta", "pairing", "rotary_dim", "rotary_offset", "blocks"
    )
    if arguments.scaling is not None:
        try:
            keywords["scaling"] = json.loads(arguments.scaling)
        except ValueError as error:
            raise ValueError(
                f"--scaling must be JSON, but got {arguments.scaling!r}: {error}"
            ) from None
    return keywords


def _view(file: reading.Stored, arguments: Namespace, model: ropekit.Rope | None) -> View:
    if len(file.shape) == 4 and arguments.layout is None:
        raise ValueError(
            f"{file.path} has four axes, so give --layout: a wrong guess would be silent"
        )
    return inputs.view_of(file, arguments.layout, inputs.head_dim_of(file, arguments, model))


def _as_bshd(tensor: Array, view: View) -> Array:
    strides = [stride * tensor.itemsize for stride in view.strides]
    return np.ndarray(
        view.shape, tensor.dtype, tensor.ravel(order="K").view(np.uint8), strides=strides
    )


def _positions(arguments: Namespace, rope: ropekit.Rope, view: View) -> Array:
    source = arguments.positions or "0"
    axes = (max(rope.axes) + 1,) if rope.axes else ()
    values = inputs.positions_of(source, view.shape[1])
    return inputs.spread_positions(values, source, arguments.layout, (*axes, *view.shape[:2]))


def _make_dump(
    rope: ropekit.Rope, tensors: dict[str, Array], positions: Array, seq_len: int
) -> dump.Dump:
    q, k = tensors["q"], tensors["k"]
    if len(q) > 1 or q.shape[3] != k.shape[3]:
        raise ValueError(
            f"a dump holds one sequence and one head size, "
            f"but got {list(q.shape)} and {list(k.shape)} as bshd"
        )
    window = window_of(rope, q.shape[3])
    settings = dump.Settings(head_dim=q.shape[3], **window.keywords())
    tables = rope.tables(positions[..., 0, :], dtype=settings.dtype, seq_len=seq_len)
    cos, sin = (dump.per_channel(table, window) for table in tables)
    normed = {name: x[0].astype(settings.dtype) for name, x in tensors.items()}
    roped = {
        name: ropekit.apply(x, cos=cos, sin=sin, **window.keywords()) for name, x in normed.items()
    }
    return dump.Dump(settings, normed, roped, cos, sin)
