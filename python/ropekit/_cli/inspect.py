"""`ropekit inspect`: a model's RoPE in words."""

from __future__ import annotations

import json
import math
from argparse import Namespace
from collections import Counter
from typing import Any

from ropekit._cli import plots, writing
from ropekit._cli.inputs import files_named, given
from ropekit._cli.report import Report
from ropekit._diagnosis.numbers import format_ranges
from ropekit._diagnosis.result import format_setting
from ropekit._diagnosis.windows import Window
from ropekit._rope_settings import describe_config


def run(arguments: Namespace) -> Report:
    overrides = given(arguments, "pairing")
    model = describe_config(arguments.config, **overrides)
    report = Report(model)
    report.say(
        f"{model['model_type'] or 'A model of no stated type'}, from {arguments.config}", "bold"
    )
    wavelengths = _describe(report, model, arguments.config, overrides, None)
    if model["ignored_keys"]:
        report.say()
        report.say(f"Keys that this model type does not read: {', '.join(model['ignored_keys'])}")
    if "vision" in model:
        wavelengths |= _describe(report, model["vision"], arguments.config, {}, "vision")
    if arguments.plot:
        writing.check_outputs(files_named(arguments), [arguments.plot])
        plots.wavelengths(arguments.plot, wavelengths)
    return report


def _describe(
    report: Report, model: dict[str, Any], path: str, overrides: dict[str, Any], tower: str | None
) -> dict[str, list[float]]:
    """Adds a table for each layer type, and gives the wavelengths of each."""
    wavelengths = {}
    for layer in model["layer_types"]:
        title = tower or layer["layer_type"] or "all layers"
        report.say()
        report.say(title if layer["settings"] else f"{title}: no RoPE", "bold")
        rows = [
            [label, format_ranges(layer[key], limit=12)]
            for key, label in (("layers", "layers"), ("layers_without_rope", "without RoPE"))
            if layer[key]
        ]
        if layer["settings"]:
            settings = json.loads(layer.pop("spec"))  # which keeps an axial RoPE's theta and widths
            keywords = {"layer_type": title} if tower or model["needs_layer_type"] else {}
            listed = "".join(f", {key}={value!r}" for key, value in (keywords | overrides).items())
            layer["call"] = f"ropekit.Rope.from_config({path!r}{listed})"
            inv_freq = map(abs, layer["frequencies"])
            layer["wavelengths"] = [math.tau / value if value else math.inf for value in inv_freq]
            wavelengths[title] = layer["wavelengths"]
            rows += _rows(layer, settings)
        report.table(rows + ([["positions", model["positions"]]] if "positions" in model else []))
    return wavelengths


def _rows(layer: dict[str, Any], settings: dict[str, Any]) -> list[list[str]]:
    size, width = settings["head_dim"], settings["rotary_dim"]
    offset = Window.of(settings, size).offset
    half = width // settings["blocks"] // 2
    pairing = {
        "half": f"channel j turns with j + {half}",
        "interleaved": "channel 2j turns with 2j + 1",
        "interleaved_to_half": f"reads channels 2j and 2j + 1, writes j and j + {half}",
    }[settings["pairing"]]
    blocks = f", in each of {settings['blocks']} blocks" if settings["blocks"] > 1 else ""
    window = (
        "the whole head" if width == size else f"{width} channels, {offset}..{offset + width - 1}"
    )
    finite = [length for length in layer["wavelengths"] if length < math.inf] or [math.inf]
    unrotated = layer["wavelengths"].count(math.inf)
    lengths = f"{min(finite):.3g} to {max(finite):,.0f} positions" + (
        f"; {unrotated} pairs stand still" if unrotated else ""
    )
    if min(layer["frequencies"]) < 0:
        lengths += "; the pairs turn backwards"

    rows = [
        ("head size", str(size), ["head_dim"]),
        ("pairing", f"{settings['pairing']}: {pairing}{blocks}", ["pairing"]),
        ("window", window, ["rotary_dim", "rotary_offset"]),
        (
            "theta",
            format_setting(settings.get("theta", "none: the frequencies are listed")),
            ["theta", "inv_freq"],
        ),
        ("scaling", format_setting(settings.get("scaling", "none")), ["scaling"]),
        ("amplitude", f"{layer['attention_factor']:.6g} on cos and sin", []),
        ("axes", _axes(settings), ["axes"]),
        ("wavelengths", lengths + (", at short context" if layer["needs_seq_len"] else ""), []),
    ]
    if layer["softmax_factor"] != 1:
        rows.append(("softmax", f"multiply its scale by {layer['softmax_factor']:.6g}", []))
    rows.append(("in ropekit", layer["call"], []))
    if layer["needs_seq_len"]:
        rows.append(("", "pass seq_len, the whole sequence's length, in each call", []))
    return [
        [label, f"{text} (default)" if set(keys) & set(layer["from_defaults"]) else text]
        for label, text, keys in rows
    ]


def _axes(settings: dict[str, Any]) -> str:
    if widths := settings.get("widths"):
        pairs = ", ".join(str(width // 2) for width in widths)
        return (
            f"{len(widths)} position axes drive {pairs} pairs, in runs that restart the frequencies"
        )
    if not (axes := settings.get("axes")):
        return "one position per token"
    counts = [str(count) for _, count in sorted(Counter(axes).items())]
    order = "in runs" if axes == sorted(axes) else "taking turns"
    return f"{len(counts)} position axes drive {', '.join(counts)} pairs, {order}"
