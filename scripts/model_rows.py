"""Derives each model type's row of the table, from its config class and its running model.

A row is a JSON object. A text model's row has `pairing`, and any of:

    defaults                 what transformers assumes for a key that the file lacks
    keys                     the spellings in which the model reads a key, if not just the usual one
    needs                    keys that must have these values, or the model has no RoPE
    implied                  keys of released configs, with the value that says what the code does
    latent                   DeepSeek's attention: qk_rope_head_dim channels turn, at the head's end
    window_at_end, reversed  the last channels turn; they turn the other way
    head_dim_multiple        of hidden_size / num_attention_heads
    counts_rotary_channels   the width is rotary_dim, and not a fraction
    axes                     the scheme that shares pairs among position axes
    no_scaling, yarn_means_longrope
    by_layer_type            `keys` and `defaults` of each layer type, where the types differ
    rope_scaling_applies_to  the layer types that a flat rope_scaling scales
    labels                   each layer type's key in rope_parameters, if not its own name
    pattern                  the layer types of a file that lists none; `marks_key` names a list
                             that has 0 for the layers that stand out
    irregular_layers         the file's other keys decide which layers attend
    no_rope                  the layer type that has no RoPE, as full_attention then has none...
    no_rope_unless_null      ...unless this key is null
    dense_layers_rotate, layer_rope_theta_only_switches

A model that holds a text model has `text`, the key of that config, and any of `text_type` (its
default type), `fixed_text_type` (its own model_type is not read), `flat` (its keys may stand at the
top level), `has_own_rope` (its own RoPE keys are not the text model's) and `defaults`. Any other
row has `refused`, the reason.
"""

from __future__ import annotations

import inspect
import re
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from scripts import model_facts as facts
from scripts import model_probe as probe
from scripts.model_defaults import (
    PLAIN_KEYS,
    Row,
    class_defaults,
    default_layer_types,
    dict_defaults,
    layer_pattern,
    load,
    rope_dicts,
    scaling_facts,
)

TEXT_KEYS = ("text_config", "llm_config", "language_config", "thinker_config", "vlm_config")


def merged(first: Row, second: Row) -> Row:
    """Both, with the second winning, and without None and empty dicts."""
    result = dict(first)
    for key, value in second.items():
        result[key] = merged(result.get(key, {}), value) if isinstance(value, dict) else value
    return {key: value for key, value in result.items() if value not in (None, {})}


# ---- What the model does -------------------------------------------------------------------------


def axis_facts(rotation: probe.Rotation) -> Row:
    firsts = rotation.partner > np.arange(len(rotation.partner))
    axes = rotation.axis[firsts].tolist()
    t, h, w = (axes.count(axis) for axis in range(3))
    if h == 0:
        return {}
    if axes == [0, 1] * h:
        return {"axes": "alternate"}
    cycles = [i % 3 if i < 3 * (t, h, w)[i % 3] else 0 for i in range(len(axes))]
    schemes = {
        "runs": ([0] * t + [1] * h + [2] * w, [t, h, w]),
        "cycles": (cycles, [t, h, w]),
        "time_last": ([1, 2] * h + [0] * t, [h, w, t]),
    }
    (name,) = (name for name, (expected, _) in schemes.items() if axes == expected)
    return {"axes": name, "defaults": {"mrope_section": schemes[name][1]}}


def rotation_facts(config: Any, rotation: probe.Rotation) -> Row:
    start = int(np.flatnonzero(rotation.partner >= 0)[0])
    row: Row = {"pairing": "interleaved" if rotation.partner[start] == start + 1 else "half"}
    if start > 0:
        row["latent" if "qk_nope_head_dim" in config.to_dict() else "window_at_end"] = True
    if rotation.angle[start] < 0:
        row["reversed"] = True
    return merged(row, axis_facts(rotation))


def layer_facts(model_type: str, config: Any, seen: dict[int, probe.Rotation]) -> Row:
    row: Row = {}
    types = default_layer_types(model_type, 24)
    if pattern := layer_pattern(model_type):
        row["pattern"] = pattern
    elif len(set(types)) == 1 and "" not in rope_dicts(config):
        row["pattern"] = {"else": types[0]}
    if hasattr(config, "no_rope_layers"):
        return row

    own_types = getattr(config, "layer_types", None) or []
    silent = set(own_types) - {own_types[layer] for layer in seen if own_types}
    without = silent & {"full_attention", "indexed_attention"}
    if without and (pattern or "" in rope_dicts(config)):  # else a null in the dict silenced it
        (row["no_rope"],) = without
        if not pattern:
            row["irregular_layers"] = True
        fields = {"sliding_window": None, "layer_types": ["full_attention"] * 6}
        windowless = load(**{**probe.runnable(model_type), **fields})
        if windowless and _rotates_everywhere(windowless):
            row["no_rope_unless_null"] = "sliding_window"
    elif not own_types and len(seen) < 6:
        row["irregular_layers"] = True
    return row


def _rotates_everywhere(config: Any) -> bool:
    try:
        return bool(len(probe.observe(config)) == config.num_hidden_layers)
    except ValueError:  # the model insists on a window
        return False


def fixed_rope_facts(model_type: str, rotation: probe.Rotation) -> Row:
    """For the models from before rope_parameters."""
    config_type = probe.config_class(model_type)
    row: Row = {"no_scaling": True, "keys": {"partial_rotary_factor": []}, "defaults": {}}
    angles = np.unique(rotation.angle[rotation.angle > 0])
    theta = angles[0] ** (-len(angles) / (len(angles) - 1))
    row["defaults"]["rope_theta"] = float(f"{theta:.4g}")
    if not hasattr(config_type, "rope_theta"):
        row["keys"]["rope_theta"] = []
    if hasattr(config_type, "rotary_dim"):
        row["counts_rotary_channels"] = True
        row["defaults"]["rotary_dim"] = config_type.rotary_dim
    return row


def head_facts(model_type: str, config: Any, seen: dict[int, probe.Rotation], row: Row) -> Row:
    sizes = {len(rotation.partner) for rotation in seen.values()}
    if len(sizes) > 1 and "latent" not in row:  # Gemma 4
        assert (
            load(model_type, global_head_dim=64).per_layer_config["full_attention"].head_dim == 64
        )
        full = {"keys": {"head_dim": ["global_head_dim"]}, "defaults": {"head_dim": max(sizes)}}
        return {"by_layer_type": {"full_attention": full}}
    if "head_dim" in row["defaults"] | probe.runnable(model_type) or "latent" in row:
        return {}
    multiple = sizes.pop() // (config.hidden_size // config.num_attention_heads)
    return {"head_dim_multiple": multiple} if multiple > 1 else {}


def text_model_row(model_type: str) -> Row:
    config = probe.load_config(probe.runnable(model_type))
    seen = probe.observe(config)
    if not seen:
        return {"refused": facts.NO_ROPE}
    rotation = next(iter(seen.values()))
    known = facts.FACTS.get(model_type, {})
    row = merged(
        rotation_facts(config, rotation), class_defaults(model_type, [*known.get("needs", ())])
    )
    if hasattr(type(config), "rope_parameters") or hasattr(config, "rope_parameters"):
        row = merged(row, dict_defaults(model_type))
        row = merged(row, scaling_facts(model_type, int((rotation.partner >= 0).sum())))
    else:
        row = merged(row, fixed_rope_facts(model_type, rotation))
    row = merged(row, layer_facts(model_type, config, seen))
    row = merged(row, head_facts(model_type, config, seen, row))
    return merged(row, known)


# ---- Models that hold a text model ---------------------------------------------------------------


def holder_row(model_type: str, key: str) -> Row:
    def inner(**fields: Any) -> Any:
        return getattr(load(model_type, **fields), key, None)

    row: Row = {"text": key}
    default = inner(**{key: {"vocab_size": 300000}}) or inner()
    if default is None:
        return row
    text_type = row["text_type"] = type(default).model_type
    other = inner(**{key: {"model_type": "gemma2"}})
    takes_any = probe.config_class(model_type).sub_configs[key] is transformers.AutoConfig
    if not (isinstance(other, transformers.Gemma2Config) if other else takes_any):
        row["fixed_text_type"] = True
    flat = getattr(inner(rope_theta=12345.0), "rope_parameters", None) or {}
    if flat.get("rope_theta") == 12345.0:
        row["flat"] = True

    def values(config: Any) -> Row:
        plain = {name: vars(config).get(name) for name in PLAIN_KEYS[:5]}
        return {**plain, "rope_theta": rope_dicts(config).get("", {}).get("rope_theta")}

    held, alone = inner(**{key: {"model_type": text_type}}), load(text_type)
    if held and alone:
        row["defaults"] = dict(
            item for item in values(held).items() if item not in values(alone).items()
        )
        wider = inner(**{key: {"model_type": text_type, "hidden_size": 7680}})
        head_dim = vars(held).get("head_dim")
        if (
            wider
            and "qk_rope_head_dim" not in vars(held)
            and vars(wider).get("head_dim") == head_dim != getattr(type(held), "head_dim", None)
        ):
            row["defaults"]["head_dim"] = head_dim
    return merged(row, {})


# ---- The whole table -----------------------------------------------------------------------------


def config_classes() -> dict[str, Any]:
    classes = dict(transformers.CONFIG_MAPPING.items())
    parts = [part for parent in classes.values() for part in parent.sub_configs.values()]
    return {**{p.model_type: p for p in parts if getattr(p, "model_type", "")}, **classes}


def mentions_rope(config_type: Any) -> bool:
    sources = Path(inspect.getfile(config_type)).parent.glob("modeling_*.py")
    return any(re.search(r"rotary|_rope\b|\brope_", path.read_text(), re.I) for path in sources)


def derive_row(model_type: str, config_type: Any) -> Row | None:
    """None for a type whose code never speaks of RoPE, and that holds no text model."""
    if model_type in facts.REFUSED:
        return {"refused": facts.REFUSED[model_type]}
    for key in TEXT_KEYS:
        if key in config_type.sub_configs:
            return merged(holder_row(model_type, key), facts.FACTS.get(model_type, {}))
    if not mentions_rope(config_type):
        return None
    if probe.text_model_class(config_type) is None or model_type == "esmfold2":
        return {"refused": facts.NOT_TEXT}
    return text_model_row(model_type)


def derive_table() -> tuple[dict[str, Row], list[str]]:
    classes = config_classes()
    derived = {name: derive_row(name, config_type) for name, config_type in classes.items()}
    rows = {name: row for name, row in derived.items() if row}
    # A type that wraps a backbone of any type may have a RoPE after all.
    without_rope = {
        name
        for name in derived.keys() - rows.keys()
        if transformers.AutoConfig not in classes[name].sub_configs.values()
    }
    for name, row in list(rows.items()):
        if row.get("fixed_text_type") and row["text_type"] in without_rope:
            without_rope.add(name)
            del rows[name]
    rows |= {name: rows[other] for name, other in facts.SAME_AS.items()}
    return dict(sorted((rows | facts.OUTSIDE_TRANSFORMERS).items())), sorted(without_rope)
