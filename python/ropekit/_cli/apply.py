"""`ropekit apply`: rotate tensors in files."""

from __future__ import annotations

import json
import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

import ropekit
from ropekit._cli import dump, inputs, reading, writing
from ropekit._cli.report import Report, working
from ropekit._diagnosis.numbers import Array
from ropekit._diagnosis.windows import Window


def run(arguments: Namespace) -> Report:
    names = inputs.given(arguments, "q", "k")
    found = reading.find_all_floats(list(names.values()), arguments.shape, arguments.dtype)
    files = dict(zip(names, found, strict=True))
    outputs = _outputs(arguments, files)
    keywords = _rope_keywords(arguments)
    model = inputs.model_of(arguments, **keywords)
    tensors = {name: file.load() for name, file in files.items()}

    def as_bshd(name: str, tensor: Array) -> Array:
        head_dim = inputs.head_dim_of(files[name], arguments, model)
        inputs.refuse_ambiguous_shape(files[name], arguments, head_dim)
        return inputs.as_bshd(tensor, files[name].path, arguments.layout, head_dim)

    views = {name: as_bshd(name, tensor) for name, tensor in tensors.items()}
    if views["q"].shape[:2] != views.get("k", views["q"]).shape[:2]:
        raise ValueError(
            f"{files['k'].path} has the shape {list(files['k'].shape)}, but needs the "
            f"{views['q'].shape[1]} tokens and the batch of {files['q'].path}"
        )
    rope = model or ropekit.Rope(keywords.pop("head_dim", views["q"].shape[3]), **keywords)
    source, shape = arguments.positions or "0", views["q"].shape[:2]
    positions = inputs.positions_for(rope, source, arguments.layout, shape)
    positions = positions if rope.axes else positions[0]
    seq_len = arguments.seq_len or max(math.ceil(positions.max()) + 1, 1)

    with working("Rotating"):
        # A file's header may leave its values at an address that the engine refuses.
        views = {name: np.require(x, requirements="A") for name, x in views.items()}
        if arguments.dump:
            _make_dump(rope, views, positions, seq_len).write(arguments.dump)
        else:
            results = {name: np.empty(x.shape, x.dtype) for name, x in tensors.items()}
            for name, x in views.items():
                out = as_bshd(name, results[name])
                rope(x, layout="bshd", positions=positions, seq_len=seq_len, out=out)
            writing.write({arguments.output: writing.encode(arguments.output.suffix, results)})

    span = positions.min().item(), positions.max().item()
    report = Report(
        {"written": list(map(str, outputs)), "rope": repr(rope), "position_range": span}
    )
    report.say(f"Wrote {arguments.dump or arguments.output}", "bold green")
    rows = [[name, f"{x.dtype.name} {list(x.shape)}"] for name, x in tensors.items()]
    report.table([*rows, ["positions", f"{span[0]} to {span[1]}"], ["rope", repr(rope)]])
    return report


def _outputs(arguments: Namespace, files: dict[str, reading.TensorFile]) -> list[Path]:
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
    writing.check_outputs(inputs.files_named(arguments), outputs)
    if arguments.dump and not arguments.force and (kept := dump.foreign_files(arguments.dump)):
        raise ValueError(
            f"{arguments.dump} holds {', '.join(kept)}, which may be a port's and would be lost; "
            "choose another folder, or give --force"
        )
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


def _make_dump(
    rope: ropekit.Rope, tensors: dict[str, Array], positions: Array, seq_len: int
) -> dump.Dump:
    q, k = tensors["q"], tensors["k"]
    if len(q) > 1 or q.shape[3] != k.shape[3]:
        raise ValueError(
            f"a dump holds one sequence and one head size, "
            f"but got {list(q.shape)} and {list(k.shape)} as bshd"
        )
    window = Window.of(rope._keywords, q.shape[3])
    settings = dump.Settings(head_dim=q.shape[3], **window.keywords())
    tables = rope.tables(positions[..., 0, :], dtype=settings.dtype, seq_len=seq_len)
    cos, sin = (window.per_channel(table) for table in tables)
    normed = {name: x[0].astype(settings.dtype) for name, x in tensors.items()}
    roped = {
        name: ropekit.apply(x, cos=cos, sin=sin, layout="thd", **window.keywords())
        for name, x in normed.items()
    }
    return dump.Dump(settings, normed, roped, cos, sin)
