"""Writes the table of image and video models, by probing the installed diffusers and transformers.

    python -m scripts.derive_grid_models

It rewrites src/frequencies/config/grid_models.inc and the lists in docs/images.md. A row is a JSON
object, for a diffusers class or for the model_type of a vision tower:

    pairing, blocks
    split        how the pairs are shared among the axes; see `axes_and_frequencies`
    keys         for each setting, the keys that hold it
    defaults     each setting's value where the file has none of its keys
    needs        keys that must have these values, or the model has no RoPE
    harmless     other keys that speak of RoPE, and change nothing but the positions or their range
    positions    how the model makes them, as a sentence

A model that holds a tower has only `tower`, that tower's type. Any other row has `refused`. A
model whose RoPE was not probed has no row.
"""

from __future__ import annotations

import inspect
import itertools
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import transformers
from diffusers.configuration_utils import ConfigMixin

from scripts import grid_facts as facts
from scripts import grid_probe as probe
from scripts.derive_model_types import ROOT, release
from scripts.model_rows import config_classes

Row = dict[str, Any]

TABLE = ROOT / "src/frequencies/config/grid_models.inc"
DOCS = ROOT / "docs/images.md"
MARK = "<!-- written by derive_grid_models.py -->\n"
SPLITS = (
    "listed",
    "halves",
    "thirds",
    "equal_thirds",
    "quarter_for_time",
    "alternate_frequencies",
    "alternate_axes",
)
PAIRINGS = (("interleaved", 1), ("half", 1), ("half", 2))
TOLERANCE = 1e-2  # Kandinsky rounds its result to bfloat16
ROPE_WORDS = re.compile(r"rope|rotary|theta|axes|scaling", re.IGNORECASE)


def axes_and_frequencies(split: str, values: Row) -> tuple[Any, Any]:
    size = values.get("head_dim") or (
        values["hidden_size"] // values["heads"] if "heads" in values else sum(values["widths"])
    )
    third, eighth = size // 6 * 2, size // 8
    widths = {
        "listed": values.get("widths", []),
        "thirds": [size - 2 * third, third, third],
        "equal_thirds": [third] * 3,  # the rest of the head does not turn
        "quarter_for_time": [size // 4, 3 * eighth, 3 * eighth],
    }.get(split, [size // 2] * 2)
    scales = values.get("ntk_scales", [1] * len(widths))
    runs = [
        (values["theta"] * scale ** (width / (width - 2))) ** (-np.arange(0, width, 2) / width)
        for width, scale in zip(widths, scales, strict=True)
    ]
    if split == "alternate_frequencies":  # of one series for the whole head
        runs[1] = runs[1] * values["theta"] ** (-2 / size)
    if split == "alternate_axes":  # with the second axis first
        return np.tile([1, 0], len(runs[0])), runs[0].repeat(2)
    return np.repeat(range(len(runs)), list(map(len, runs))), np.concatenate(runs)


def explains(seen: probe.Seen, split: str, pairing: str, blocks: int, values: Row) -> bool:
    """Whether undoing this rotation makes all queries alike."""
    try:
        axes, frequencies = axes_and_frequencies(split, values)
        channels = np.arange(2 * len(axes))
        halves = channels.reshape(blocks, 2, -1).swapaxes(0, 1).reshape(2, -1)
        first, second = halves if pairing == "half" else channels.reshape(-1, 2).T
        pairs = seen.queries[:, first] + 1j * seen.queries[:, second]
        before = pairs * np.exp(-1j * seen.positions[axes].T * frequencies)
    except (ValueError, IndexError):  # the sizes don't fit
        return False
    before = np.hstack([before, seen.queries[:, len(channels) :]])
    return bool(abs(before - before[0]).max() < TOLERANCE * abs(before).max())


def with_geometry(row: Row, seen: probe.Seen, changes: Row) -> Row:
    for split, (pairing, blocks) in itertools.product(SPLITS, PAIRINGS):
        if explains(seen, split, pairing, blocks, row["defaults"] | changes):
            if split != "listed":  # CogView4's rope_axes_dim is a range of positions
                row["harmless"] += row["keys"].pop("widths", [])
                row["defaults"].pop("widths", None)
            return row | {"split": split, "pairing": pairing, "blocks": blocks}
    return {}


def diffusers_row(name: str, kind: Any) -> Row:
    if name not in facts.DIFFUSERS:
        has_rope = re.search(
            r"rotary|\brope|_rope|RoPE|Rope", Path(inspect.getfile(kind)).read_text()
        )
        return {"refused": facts.REFUSED.get(name, None if has_rope else facts.NO_ROPE)}
    config = {key: p.default for key, p in inspect.signature(kind.__init__).parameters.items()}
    keys = {x: [key] for x, names in facts.DIFFUSERS_KEYS.items() for key in names if key in config}
    needs = {key: value for key, value in facts.NEEDS.items() if key in config}
    read = [*needs, *(key for (key,) in keys.values())]
    row = {
        "keys": keys,
        "defaults": {"theta": 10000} | {x: config[key] for x, (key,) in keys.items()},
        "needs": needs,
        "harmless": [key for key in config if ROPE_WORDS.search(key) and key not in read],
        "positions": facts.DIFFUSERS[name].sentence,
    }
    model = probe.small_diffusers_model(name)
    changes = {x: model.config[key] for x, (key,) in keys.items()}
    return with_geometry(row, probe.observe_diffusers(model), changes)


def tower_row(model_type: str, kind: Any) -> Row:
    config = kind()

    def spellings(key: str) -> list[str]:
        return list(dict.fromkeys([config.attribute_map.get(key, key), key]))

    hidden = "embed_dim" if model_type == "qwen2_vl_vision" else "hidden_size"
    keys = {"hidden_size": spellings(hidden), "heads": spellings("num_attention_heads")}
    heads = next(
        getattr(config, key) for key in ("num_attention_heads", "num_heads") if hasattr(config, key)
    )
    theta = getattr(config, "rope_theta", None) or config.rope_parameters["rope_theta"]
    defaults = {"hidden_size": getattr(config, hidden), "heads": heads, "theta": theta}
    # A class that sets its own head_dim from the other two has no default for it.
    if getattr(kind, "head_dim", None):
        defaults["head_dim"] = kind.head_dim
    row = {
        "keys": keys | {"head_dim": ["head_dim"], "theta": ["rope_theta"]},
        "defaults": defaults,
        "needs": {},
        "harmless": [],
        "positions": facts.TOWERS.get(model_type, facts.TOWER).sentence,
    }
    return with_geometry(row, probe.observe_tower(config), {})


def derive_rows() -> dict[str, Row]:
    rows, classes = {}, config_classes()
    for name in dir(diffusers.models):
        kind = getattr(diffusers.models, name) if name[0].isupper() else None
        if inspect.isclass(kind) and issubclass(kind, ConfigMixin):
            rows[name] = diffusers_row(name, kind)
    for model_type, kind in classes.items():
        is_tower = model_type in facts.TOWERS or getattr(kind, "default_rope_type", "") == "axial"
        try:
            if is_tower and (row := tower_row(model_type, kind)):
                rows[model_type] = row
        except (AttributeError, StopIteration, RuntimeError) as error:
            print(f"{model_type} stays refused: {error!r:.200}")
    for model_type, kind in classes.items():
        if "vision_config" in kind.sub_configs:
            tower = getattr(kind.sub_configs["vision_config"], "model_type", None)
            if tower in rows and model_type not in rows:
                rows[model_type] = {"tower": tower}
    rows = {name: {k: v for k, v in row.items() if v} for name, row in sorted(rows.items())}
    return {name: row for name, row in rows.items() if row}


def write_docs(rows: dict[str, Row]) -> None:
    positions, refusals = defaultdict(list), defaultdict(list)
    for name, row in rows.items():
        if "positions" in row:
            positions[row["positions"]].append(name)
        elif row.get("refused") not in (None, facts.NO_ROPE):
            refusals[row["refused"]].append(name)
    lines = ["| models | positions |", "|---|---|"]
    lines += [
        f"| {', '.join(names)} | {text[0].upper()}{text[1:]}. |".replace("*", r"\*")
        for text, names in positions.items()
    ]
    lines += ["", "| refused because | models |", "|---|---|"]
    lines += [f"| {text} | {', '.join(names)} |" for text, names in refusals.items()]
    DOCS.write_text(DOCS.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n")


def main() -> None:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    rows = derive_rows()
    lines = [
        f'{{"{name}", R"json({json.dumps(row, sort_keys=True)})json"}},'
        for name, row in rows.items()
    ]
    TABLE.write_text(
        f"// Written by scripts/derive_grid_models.py from transformers {release()}. Do not edit.\n"
        "// clang-format off\n"
        f"constexpr std::array<Row, {len(rows)}> kRows{{{{\n" + "\n".join(lines) + "\n}};\n"
    )
    write_docs(rows)


if __name__ == "__main__":
    main()
