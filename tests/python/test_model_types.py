"""The table of model types against transformers: its config classes, and its running models."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version

from ropekit import Rope
from ropekit._rope_settings import describe_config

transformers = pytest.importorskip("transformers")

from scripts import derive_model_types as derive  # noqa: E402
from scripts import model_defaults, model_facts, model_probe, model_rows  # noqa: E402  # noqa: E402

TABLE = derive.read_table()
OWN = model_facts.OUTSIDE_TRANSFORMERS.keys() | model_facts.SAME_AS.keys()
# The table is from the newest transformers. An older one has fewer types, and some of them differ.
IS_OLDER = Version(derive.release()) < Version(derive.release(derive.TABLE.read_text()))
CORRECTED_SINCE = {"cohere_compass_text", "hy_v4"} if IS_OLDER else set()
RESPELLED_SINCE = {
    *("colmodernvbert", "colpali", "colqwen2", "fuyu", "granite4_vision", "longcat_flash"),
    *("modernvbert", "pe_audio_video", "pe_video", "qwen4_exp_text", "recurrent_gemma"),
    "vision-text-dual-encoder",
}
INSTALLED = model_rows.config_classes() if IS_OLDER else TABLE
CHECKED = {n: row for n, row in TABLE.items() if n in INSTALLED and n not in OWN | CORRECTED_SINCE}
TEXT_MODELS = [name for name, row in CHECKED.items() if "pairing" in row]
HOLDERS = [name for name, row in CHECKED.items() if "text_type" in row]
# One for each kind of row.
QUICK = {
    *("llama", "cohere2", "deepseek_v3", "ernie4_5_vl_moe_text", "gemma3_text", "gemma4_text"),
    *("glm4v_text", "gpt_neox", "gpt_oss", "gptj", "llama4_text", "modernbert", "nanochat"),
    *("qwen2_vl_text", "qwen3_5_text", "smollm3", "ministral3", "longcat_flash"),
}
EVERY_TEXT_MODEL = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in TEXT_MODELS
]

YARN = {"factor": 8.0, "original_max_position_embeddings": 512, "mscale": 0.5, "mscale_all_dim": 2}
EDITS = {
    "theta": {"rope_theta": 777.0},
    "older theta": {"rotary_emb_base": 777.0},
    "scaling": {"rope_theta": 777.0, "rope_scaling": {"rope_type": "yarn", **YARN}},
    "new dict": {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "wider": {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 16},
}
# Here transformers drops what the file says, and ropekit follows the file.
DIFFERENCES = {("cohere2_moe", "scaling"), ("mimo_v2_flash", "theta")}


def rotation_of(rope):
    """A Rope in the form in which the probe sees a layer."""
    pair = np.arange(rope.rotary_dim // 2)
    first, second = (pair, pair + len(pair)) if rope.pairing == "half" else (2 * pair, 2 * pair + 1)
    start = rope.rotary_offset % rope.head_dim
    turns = rope.frequencies() != 0
    first, second = start + first[turns], start + second[turns]

    def over_head(of_first, of_second, fill):
        values = np.full(rope.head_dim, fill)
        values[first], values[second] = of_first, of_second
        return values

    angles, axes = rope.frequencies()[turns], np.array(rope.axes or 0 * pair)[turns]
    return model_probe.Rotation(
        partner=over_head(second, first, -1),
        angle=over_head(angles, -angles, 0.0),
        axis=over_head(axes, axes, 0),
        amplitude=rope.attention_factor,
        softmax_factor=rope.softmax_factor,
    )


def assert_rotates_like(config, seen):
    groups = describe_config(config)["layer_types"]
    numbered = groups[0]["layers"] is not None
    if numbered:
        assert sorted(layer for group in groups for layer in group["layers"]) == sorted(seen)
    types = model_probe.load_config(config).to_dict().get("layer_types")
    for layer, expected in seen.items():
        (group,) = (
            group
            for group in groups
            if len(groups) == 1
            or (layer in group["layers"] if numbered else group["layer_type"] == types[layer])
        )
        actual = rotation_of(Rope.from_config(config, layer_type=group["layer_type"]))
        np.testing.assert_array_equal(actual.partner, expected.partner)
        np.testing.assert_array_equal(actual.axis, expected.axis)
        np.testing.assert_allclose(actual.angle, expected.angle, rtol=5e-6)
        assert actual.amplitude == pytest.approx(expected.amplitude, rel=1e-6)
        assert actual.softmax_factor == pytest.approx(expected.softmax_factor, rel=1e-6)


def saved(config):
    return json.loads(config.to_json_string())


def ropes_of(config):
    """Each distinct RoPE of a config, or None if it is refused."""
    try:
        return {group.get("spec") for group in describe_config(config)["layer_types"]}
    except ValueError:
        return None


def test_the_table_has_well_over_80_text_models():
    assert len(TEXT_MODELS) >= 140


@pytest.mark.parametrize("model_type", EVERY_TEXT_MODEL)
def test_each_layer_rotates_as_in_the_running_model(model_type):
    shortest = model_probe.runnable(model_type)
    config = model_probe.load_config(shortest)
    as_saved = saved(config)
    seen = model_probe.observe(config)
    assert seen
    assert_rotates_like(shortest, seen)
    if model_type == "minimax_m3_vl_text":  # it saves a width that its code does not use
        with pytest.raises(ValueError, match="rotary_dim is 64"):
            Rope.from_config(as_saved)
    elif model_type == "dory":  # it saves each layer as two, of which the second is the MLP
        assert_rotates_like(as_saved, {2 * layer: rotation for layer, rotation in seen.items()})
    else:
        assert_rotates_like(as_saved, seen)


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("model_type", TEXT_MODELS)
def test_an_edited_config_is_read_as_the_model_reads_it_or_refused(model_type, edit):
    if (model_type, edit) in DIFFERENCES:
        pytest.skip("transformers drops this key, and ropekit follows the file")
    fields = model_probe.runnable(model_type) | EDITS[edit]
    try:
        seen = model_probe.observe(model_probe.load_config(fields))
    except Exception:
        pytest.skip("transformers can't run this config")
    try:
        describe_config(fields)
    except ValueError as error:
        pytest.skip(f"refused: {error}")
    assert_rotates_like(fields, seen)


@pytest.mark.parametrize("model_type", TEXT_MODELS)
def test_defaults_are_those_of_the_config_class(model_type):
    shortest = {"model_type": model_type, **model_probe.COMPLETIONS.get(model_type, {})}
    if any(isinstance(value, list) for value in shortest.values()):
        shortest = model_probe.runnable(model_type)
    filled_in = model_probe.load_config(shortest).to_dict()
    if model_type == "minimax_m3_vl_text":
        del filled_in["rotary_dim"]
    assert ropes_of(shortest) == ropes_of(filled_in) is not None


@pytest.mark.parametrize("model_type", HOLDERS)
def test_a_nested_text_config_gets_its_holders_defaults(model_type):
    row = TABLE[model_type]
    inner = {"model_type": row["text_type"], "vocab_size": 300000}
    if TABLE.get(row["text_type"], {}).get("text"):
        inner["text_config"] = {"head_dim": 128}
    config = model_defaults.load(model_type, **{row["text"]: inner})
    if config is None:
        pytest.skip("transformers needs more than this")
    text = config
    while key := TABLE.get(type(text).model_type, {}).get("text"):
        text = getattr(text, key)
    filled_in = text.to_dict()
    if text.model_type == "minimax_m3_vl_text":
        del filled_in["rotary_dim"]
    assert ropes_of({"model_type": model_type, row["text"]: inner}) == ropes_of(filled_in)


@pytest.mark.parametrize("model_type", HOLDERS)
def test_a_holders_own_keys_do_not_disturb_its_text_model(model_type):
    config = model_defaults.load(model_type)
    text = getattr(config, TABLE[model_type]["text"], None)
    if text is None:
        pytest.skip("transformers has no default text model for it")
    if IS_OLDER and model_type == "fuyu":
        with pytest.raises(ValueError, match="rope_theta is 25000"):  # and its text model's 10000
            Rope.from_config(saved(config))
    else:
        assert ropes_of(saved(config)) == ropes_of(text)


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "exaone4", "sliding_window": None, "layer_types": ["full_attention"] * 6},
        {"model_type": "cohere2_moe", "mlp_layer_types": ["dense", "sparse"] * 3,
         "layer_types": ["full_attention"] * 4 + ["sliding_attention"] * 2},
        {"model_type": "granite_swa", "layer_rope_theta": [0, 500.0, 500.0, 500.0, 0, 500.0]},
        {"model_type": "llama4_text", "no_rope_layers": [0, 1, 1, 0, 1, 1]},
        {"model_type": "gemma4_text", "global_head_dim": 128, "head_dim": 64},
        {"model_type": "deepseek_v3", "rope_interleave": False},
        {"model_type": "hunyuan_v1_dense", "head_dim": 64,
         "rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0, "beta_fast": 32}},
        {"model_type": "deepseek_v4", "qk_rope_head_dim": 32, "compress_rope_theta": 4e4,
         "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 4096}},
        {"model_type": "step3p5", "sliding_window": 8, "rope_theta": [5e6, 1e4] * 3,
         "layer_types": ["full_attention", "sliding_attention"] * 3,
         "partial_rotary_factors": [0.5, 1.0] * 3},
        {"model_type": "mimo_v2_flash",
         "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 300.0},
                             "sliding_attention": {"rope_type": "default", "rope_theta": 40.0}}},
        {"model_type": "molmo2_text", "rope_scaling_layers": [2, 5],
         "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0}},
        {"model_type": "ergo", "rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
        {"model_type": "beam",
         "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 300.0},
                             "sliding_attention": {"rope_type": "default", "rope_theta": 40.0}}},
        {"model_type": "muse_spark_text", "layer_rope_theta": [0, 500.0, 500.0, 500.0, 0, 500.0]},
        {"model_type": "dots3_note_text", "rope_theta": 700.0, "swa_rope_theta": 300.0,
         "swa_qk_rope_head_dim": 32, "swa_head_dim": 224,
         "layer_types": ["indexed_attention", "sliding_attention"] * 3},
    ],
    ids=lambda fields: fields["model_type"],
)  # fmt: skip
def test_a_models_own_switches_are_followed(fields):
    if fields["model_type"] not in TEXT_MODELS:
        pytest.skip("this transformers is older than the model")
    fields = {"num_hidden_layers": 6, **fields}
    assert_rotates_like(fields, model_probe.observe(model_probe.load_config(fields)))


@pytest.mark.skipif(
    "ROPEKIT_TEST_CONFIGS" not in os.environ, reason="needs a folder of real configs"
)
def test_real_configs_rotate_as_in_the_running_model():
    checked = 0
    for path in sorted(Path(os.environ["ROPEKIT_TEST_CONFIGS"]).glob("*.json")):
        fields = json.loads(path.read_text())
        assert ropes_of(path), path
        if fields["model_type"] in OWN:
            continue
        if model_facts.FACTS.get(fields["model_type"], {}).get("flat"):
            # The newest transformers drops a flat config's keys unless it is told whose they are.
            text_type = TABLE[fields["model_type"]]["text_type"]
            fields = fields.get("text_config", fields) | {"model_type": text_type}
        text = model_probe.load_config(fields).get_text_config()
        assert ropes_of(path) == ropes_of(text), path
        assert_rotates_like(text.to_dict(), model_probe.observe(text))
        checked += 1
    assert checked


def test_the_docs_list_the_table():
    assert derive.DOCS.read_text().endswith(derive.docs_lists(TABLE))


@pytest.mark.slow
def test_the_script_writes_the_table_that_is_checked_in():
    if IS_OLDER:
        same = CHECKED.keys() - RESPELLED_SINCE
        assert [n for n in sorted(same) if model_rows.derive_row(n, INSTALLED[n]) != TABLE[n]] == []
    else:
        assert derive.table_source(*model_rows.derive_table()) == derive.TABLE.read_text()
