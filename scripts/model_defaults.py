"""Finds what a transformers config class assumes, and which spellings of a key it reads."""

from __future__ import annotations

import itertools
from typing import Any

from scripts import model_probe as probe

Row = dict[str, Any]

PLAIN_KEYS = (
    "hidden_size",
    "num_attention_heads",
    "num_hidden_layers",
    "max_position_embeddings",
    "original_max_position_embeddings",
    "head_dim",
    "qk_rope_head_dim",
    "qk_nope_head_dim",
    "no_rope_layer_interval",
    "layer_types",
)
# For each key of the RoPE dict: a value that no default has, and its top-level spellings.
DICT_KEYS = {
    "rope_theta": (
        12345.0,
        "rope_theta rotary_emb_base rope_local_base_freq global_rope_theta local_rope_theta "
        "compress_rope_theta swa_rope_theta",
    ),
    "partial_rotary_factor": (0.75, "partial_rotary_factor rotary_pct"),
}
PERIOD_KEYS = (
    "sliding_window_pattern",
    "global_attn_every_n_layers",
    "full_attention_interval",
    "layer_group_size",
    "no_rope_layer_interval",
)


def load(model_type: str, **fields: Any) -> Any:
    """The config, or None if transformers refuses these fields."""
    try:
        return probe.load_config({"model_type": model_type, **fields})
    except Exception:  # its validation raises many types
        return None


def class_defaults(model_type: str, extra_keys: list[str]) -> Row:
    config_type = probe.config_class(model_type)
    row: Row = {"keys": {}, "defaults": {}}
    for key in (*PLAIN_KEYS, *extra_keys):
        name = config_type.attribute_map.get(key, key)
        if name != key and not name.startswith("qk_"):
            row["keys"][key] = [name, key]
        if isinstance(default := getattr(config_type, name, None), int | str):
            row["defaults"][key] = default
    return row


def rope_dicts(config: Any) -> dict[str, Row]:
    """By layer type, or under "" where all layers share one."""
    parameters = getattr(config, "rope_parameters", None) or {}
    nested = {key: value for key, value in parameters.items() if isinstance(value, dict)}
    return nested or {"": parameters}


def dict_defaults(model_type: str) -> Row:
    """Where the RoPE dict's values come from when the file gives no dict, or a bare one."""
    whole = rope_dicts(load(model_type))
    bare_dict: Row = {
        label: {"rope_type": "default", **{k: v for k, v in given.items() if k == "mrope_section"}}
        for label, given in whole.items()
    }
    bare_dict = bare_dict.get("", bare_dict)
    bare = rope_dicts(load(model_type, rope_parameters=bare_dict))
    rows: dict[str, Row] = {label: {"keys": {}, "defaults": {}} for label in whole}

    for (key, (_, names)), label in itertools.product(DICT_KEYS.items(), whole):

        def arrives(name: str, key: str = key, label: str = label, **fields: Any) -> bool:
            config = load(model_type, **{name: DICT_KEYS[key][0]}, **fields)
            return bool(rope_dicts(config).get(label, {}).get(key) == DICT_KEYS[key][0])

        without_dict = [name for name in names.split() if arrives(name)]
        read = without_dict or [n for n in names.split() if arrives(n, rope_parameters=bare_dict)]
        if (read != [key] and not label) or (label and key == "rope_theta"):
            rows[label]["keys"][key] = read
        fallback = whole[label].get(key) if without_dict else bare.get(label, {}).get(key)
        if fallback is not None and (key, fallback) != ("partial_rotary_factor", 1):
            rows[label]["defaults"][key] = fallback
        if without_dict:
            whole[label].pop(key, None)

    row = rows.get("", {"by_layer_type": rows, "defaults": {}})
    if any(left not in ({}, {"rope_type": "default"}) for left in whole.values()):
        row["defaults"]["rope_parameters"] = whole.get("", whole)
    return row


def scaling_facts(model_type: str, rotary_dim: int) -> Row:
    config = load(model_type, rope_scaling={"rope_type": "linear", "factor": 2.0})
    scaled = [key for key, left in rope_dicts(config).items() if left.get("rope_type") == "linear"]
    if "" not in rope_dicts(load(model_type)):
        return {"rope_scaling_applies_to": scaled} if scaled not in ([], [""]) else {}
    factors = [1.0] * (rotary_dim // 2)
    yarn = {"type": "yarn", "short_factor": factors, "long_factor": factors}
    renamed = rope_dicts(load(model_type, rope_scaling=yarn))[""].get("rope_type") == "longrope"
    return {"yarn_means_longrope": True} if renamed else {}


def default_layer_types(model_type: str, count: int, **fields: Any) -> list[str]:
    config = load(model_type, num_hidden_layers=count, **fields)
    return list(getattr(config, "layer_types", None) or [])


def layers_of(pattern: Row, count: int) -> list[str]:
    def stands_out(layer: int) -> bool:
        step = {"first": layer, "last": count - 1 - layer, "period": layer + 1}[pattern["anchor"]]
        at_an_end = {0: "and_first", count - 1: "and_last"}.get(layer) in pattern
        return bool(step % pattern["period"] == 0 or at_an_end)

    return [pattern["every" if stands_out(layer) else "else"] for layer in range(count)]


def layer_pattern(model_type: str) -> Row | None:
    """The simplest rule that gives the default layer types, where there are two."""
    samples = {count: default_layer_types(model_type, count) for count in (23, 24)}
    for ends, anchor, period, (every, other) in itertools.product(
        ({}, {"and_first": True}, {"and_last": True}),
        ("period", "first", "last"),
        range(2, 9),
        itertools.permutations(sorted(set(samples[24])), 2),
    ):
        pattern = {"every": every, "else": other, "period": period, "anchor": anchor, **ends}
        if all(layers_of(pattern, count) == types for count, types in samples.items()):
            longer = layers_of({**pattern, "period": 9}, 24)
            keys = [
                k for k in PERIOD_KEYS if default_layer_types(model_type, 24, **{k: 9}) == longer
            ]
            return {**pattern, "period_key": keys[0]} if keys else pattern
    return None
