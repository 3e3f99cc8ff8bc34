"""A key that bears on RoPE is read or refused, and an override means what the file would."""

import math

import numpy as np
import pytest

from ropekit import Rope
from ropekit._rope_settings import describe_config

LLAMA = {"model_type": "llama", "head_dim": 64, "rope_theta": 5e5}
UNKNOWN = LLAMA | {"model_type": "brand_new"}
PLAIN = Rope(64, theta=5e5)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
YARN_GAIN = 1 + 0.1 * math.log(4)
QWEN3_VL = {"model_type": "qwen3_vl_text"}
MIMO = {
    "model_type": "mimo_v2_flash",
    "head_dim": 192,
    "swa_head_dim": 192,
    "partial_rotary_factor": 0.334,
    "rope_theta": 5e6,
    "swa_rope_theta": 1e4,
}

either_model = pytest.mark.parametrize("config", [LLAMA, UNKNOWN], ids=["known", "unknown"])


def read(config, **overrides):
    needed = {"pairing": "half"} if config.get("model_type") in ("brand_new", None) else {}
    return Rope.from_config(config, **needed | overrides)


def specs(config, **overrides):
    groups = describe_config(config, **overrides)["layer_types"]
    return {group["layer_type"]: group.get("spec") for group in groups}


@either_model
@pytest.mark.parametrize(
    ("key", "value", "settled_by"),
    [
        ("use_scaled_rope", True, {"scaling": None}),
        ("use_dynamic_ntk", True, {"scaling": None}),
        ("useYarn", True, {"scaling": None}),
        ("yarn", True, {"scaling": None}),
        ("ntk_alpha", 2, {"scaling": None}),
        ("rope_factor", 40, {"scaling": None}),
        ("rotary_scaling_factor", 2, {"scaling": None}),
        ("rotary_emb_scale_base", 512, {"scaling": None}),
        ("compress_pos_emb", 4, {"scaling": None}),
        ("use_mrope", True, {"axes": None}),
        ("rope_3d", True, {"axes": None}),
        ("mrope_section", [8, 12, 12], {"axes": None}),
        ("mrope_interleaved", True, {"axes": None}),
        ("xdrope_section", [8, 8, 8, 8], {"axes": None}),
        ("rope_head_dim", 32, {"rotary_dim": 64}),
        ("rope_interleaved", True, None),
        ("rope_is_neox_style", False, None),
        ("rope_freq_base", 1e6, None),
        ("rotary_emb_base", 1e6, None),
        ("rope_local_base_freq", 1e4, None),
        ("nope", "rope,nope", None),
        ("use_rope_layers", [1, 0], None),
        ("lerope", True, None),
        ("use_rotary_embedding", False, None),
        ("alibi", True, None),
    ],
)
def test_a_key_that_is_not_read_is_refused_by_name(config, key, value, settled_by):
    with pytest.raises(ValueError, match=key):
        read(config | {key: value})
    if settled_by:
        assert read(config | {key: value}, **settled_by) == PLAIN


@either_model
def test_one_theta_does_not_settle_a_second(config):
    with pytest.raises(ValueError, match="compress_rope_theta"):
        read(config | {"compress_rope_theta": 1e4}, theta=5e5)


@either_model
@pytest.mark.parametrize(
    "keys",
    [
        {"use_scaled_rope": False, "yarn": None, "use_rope_layers": [], "rope_type": "default"},
        {"rotary_scaling_factor": 1.0, "rope_interleaved": False, "rotary_emb_base": 5e5},
        {"rotary": True, "use_rotary_pos_emb": True, "fuse_rope": True, "vision_rope_theta": 100},
        {"properties": True, "label2id": {"rope": 1}, "vision_config": {"rope_theta": 100}},
        {"rope_scaling": {"rope_type": "default", "factor": 1, "extrapolation_factor": 1.0}},
    ],
)
def test_a_key_that_changes_nothing_is_accepted(config, keys):
    assert read(config | keys) == PLAIN


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA | {"attn_config": {"rope_theta": 1e4}}, "attn_config.rope_theta is 10000"),
        (LLAMA | {"per_layer_config": {"1": {"use_yarn": True}}}, "1.use_yarn"),
        ({"model_type": "llava", "text_config": {}, "rope_theta": 5e5}, "only text_config"),
        ({"model_type": "llava", "text_config": LLAMA, "use_dynamic_ntk": True}, "dynamic_ntk"),
        ({"model_type": "llava", "text_config": LLAMA | {"rope_scaling": YARN},
          "rope_scaling": YARN | {"factor": 8}}, "rope_scaling.factor is 8"),
        ({"model_type": "qwen3_vl", "text_config": {}, "mrope_section": [32, 16, 16]},
         "mrope_section"),
        (QWEN3_VL | {"mrope_section": [32, 16, 16]}, r"would use \[24,20,20\]"),
        (QWEN3_VL | {"mrope_interleaved": False}, "come in cycles"),
        (QWEN3_VL | {"axes_dims": [32, 48, 48]}, "axes_dims"),
        ({"model_type": "qwen2_vl", "rope_scaling": {"mrope_interleaved": True}}, "come in runs"),
        (LLAMA | {"rope_scaling": {"type": "mrope"}}, "give axes"),
        (LLAMA | {"rope_scaling": YARN | {"type": "linear"}}, "must agree with rope_type"),
        (LLAMA | {"rope_scaling": {"type": "linear", "factor": 2, "attention_factor": 1.2}},
         'attention_factor is 1.2, but rope_type is "linear"'),
        (LLAMA | {"rope_scaling": YARN | {"apply_yarn_scaling": False}}, "apply_yarn_scaling"),
        (LLAMA | {"rope_parameters": {"full_attention": {"rope_theta": 5e5}, **YARN}},
         "rope_parameters.factor is 4"),
        ({"model_type": "modernbert", "rope_theta": 5e5}, "rope_theta is 500000"),
        ({"model_type": "lfm3", "rope_theta": 5e5}, "rope_theta is 500000"),
        ({"model_type": "deepseek_v3", "rotary_dim": 32}, "rotary_dim is 32"),
        ({"model_type": "deepseek_v3", "partial_rotary_factor": 0.5}, "factor is 0.5"),
        ({"model_type": "gptj", "rotary_pct": 0.5}, "rotary_pct is 0.5"),
        ({"model_type": "chatglm", "original_rope": False}, "original_rope is false"),
        ({"model_type": "mistral_large4_text"}, "learned"),
        (UNKNOWN | {"position_embedding_type": "yarn"}, "give scaling"),
    ],
)  # fmt: skip
def test_a_value_in_a_place_that_is_not_read_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        read(config)


def test_a_copy_of_the_language_models_keys_may_stand_beside_it():
    scaling = {"type": "mrope", "mrope_section": [16, 24, 24]}
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 7e5} | scaling}
    config = {"model_type": "qwen2_vl", "text_config": text, "rope_scaling": scaling}
    expected = Rope(128, theta=7e5, axes=[0] * 16 + [1] * 24 + [2] * 24)
    assert read(config | {"rope_theta": 7e5}) == expected


def test_metas_flag_may_stand_beside_the_scaling_that_it_means():
    scaling = YARN | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
    config = LLAMA | {"use_scaled_rope": True, "rope_scaling": scaling}
    assert read(config) == Rope(64, theta=5e5, scaling=scaling)


def test_mistrals_params_json():
    yarn = {"factor": 4, "original_max_position_embeddings": 4096, "beta": 16, "alpha": 2}
    params = {"dim": 512, "n_heads": 8, "rope_theta": 1e6, "yarn": yarn}
    scaling = YARN | {"beta_fast": 16, "beta_slow": 2}
    rope = read(params, pairing="interleaved")
    assert rope == Rope(64, theta=1e6, scaling=scaling, pairing="interleaved")
    assert rope.attention_factor == pytest.approx(YARN_GAIN)

    latent = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    assert read(params | latent).softmax_factor == pytest.approx(YARN_GAIN**2)
    for keys in ({}, latent):
        rope = read(params | keys | {"yarn": yarn | {"apply_scale": False}})
        assert (rope.attention_factor, rope.softmax_factor) == (1, 1)
    with pytest.raises(ValueError, match=r"yarn\.gamma"):
        read(params | {"yarn": yarn | {"gamma": 2}})
    with pytest.raises(ValueError, match="beside that of rope_scaling"):
        read(params | {"rope_scaling": YARN})


def test_top_level_sections_are_read_where_nothing_contradicts_them():
    config = UNKNOWN | {"mrope_section": [12, 10, 10], "mrope_interleaved": True}
    assert read(config).axes == (0, 1, 2) * 10 + (0, 0)
    assert read(QWEN3_VL | {"mrope_section": [24, 20, 20]}).axes == (0, 1, 2) * 20 + (0,) * 4


@pytest.mark.parametrize("key", ["axes_dims", "axes_dims_rope", "rope_axes_dim"])
def test_a_diffusion_models_widths_give_an_axial_rope(key):
    config = {"_class_name": "Flux", "attention_head_dim": 128, "rope_theta": 256}
    assert read(config | {key: [16, 56, 56]}, pairing="interleaved") == Rope.axial(
        (16, 56, 56), theta=256
    )
    (group,) = describe_config(config | {key: [64, 64]}, pairing="half")["layer_types"]
    assert Rope(**group["settings"]).axes == (0,) * 32 + (1,) * 32
    with pytest.raises(ValueError, match="does not add up to the 128 channels"):
        read(config | {key: [8, 28, 28]})
    with pytest.raises(ValueError, match=r"_class_name .* Rope\.axial"):
        read(config)


def test_the_files_pairing_wins():
    assert read(LLAMA | {"rope_interleave": True}).pairing == "interleaved"
    assert read({"model_type": "cohere", "rope_interleave": False}).pairing == "half"
    assert read(LLAMA | {"rope_interleave": True}, pairing="half") == PLAIN


def test_nomic_berts_own_keys():
    config = {"model_type": "nomic_bert", "n_embd": 768, "n_head": 12, "rotary_emb_base": 1000}
    keys = {"rotary_scaling_factor": None, "rotary_emb_interleaved": False, "n_positions": 8192}
    assert read(config | keys) == Rope(64, theta=1000)
    rope = read(config | keys | {"rotary_scaling_factor": 2, "rotary_emb_interleaved": True})
    theta = 1000 * (2 * 8192 / 2048 - 1) ** (64 / 62)
    np.testing.assert_allclose(rope.frequencies(8192), theta ** (-np.arange(32) / 32), rtol=1e-14)
    assert rope.pairing == "interleaved"


@pytest.mark.parametrize("name", ["THUDM/chatglm2-6b-32k", "/models/ChatGLM2-32K", "out", None])
def test_chatglm2s_ratio_is_not_taken_for_its_successors(name):
    config = {"model_type": "chatglm", "_name_or_path": name, "rope_ratio": 16}
    for overrides in ({}, {"theta": 5e4}):
        with pytest.raises(ValueError, match="10000 for ChatGLM2 or else 160000"):
            read(config, **overrides)
    pairs = np.arange(32) / 32
    np.testing.assert_allclose(read(config, theta=1e4).frequencies(), 1e4**-pairs / 16, rtol=1e-14)
    np.testing.assert_allclose(read(config, theta=16e4).frequencies(), 16e4**-pairs, rtol=1e-14)


@pytest.mark.parametrize(("full", "sliding"), [(5e6, 1e4), (1e7, 3e4)])
def test_mimo_has_a_theta_for_each_layer_type(full, sliding):
    config = MIMO | {"rope_theta": full, "swa_rope_theta": sliding}
    assert read(config, layer_type="full_attention") == Rope(192, theta=full, rotary_dim=64)
    assert read(config, layer_type="sliding_attention") == Rope(192, theta=sliding, rotary_dim=64)
    marked = describe_config(
        config | {"num_hidden_layers": 4, "hybrid_layer_pattern": [1, 0, 1, 1]}
    )
    assert [group["layers"] for group in marked["layer_types"]] == [[0, 2, 3], [1]]


@pytest.mark.parametrize("config", [MIMO, {"model_type": "gemma3_text"}])
def test_one_theta_does_not_merge_layer_types_that_have_their_own(config):
    with pytest.raises(ValueError, match="layer_type is required"):
        read(config, theta=5e6)


def test_minimax_m2_counts_the_channels_that_turn():
    config = {"model_type": "minimax_m2", "head_dim": 128, "rotary_dim": 64}
    assert read(config) == Rope(128, theta=5e6, rotary_dim=64)
    with pytest.raises(ValueError, match="rotary_dim is 64"):
        read(config | {"partial_rotary_factor": 0.25})


def test_attn_factor_multiplies_yarns_amplitude():
    scaling = YARN | {"attn_factor": 0.5}
    rope = read(LLAMA | {"rope_scaling": scaling})
    assert rope.attention_factor == pytest.approx(0.5 * YARN_GAIN)
    assert rope == Rope(64, theta=5e5, scaling=scaling)
    assert (rope.frequencies() == Rope(64, theta=5e5, scaling=YARN).frequencies()).all()
    with pytest.raises(ValueError, match="attn_factor multiplies"):
        read(LLAMA | {"rope_scaling": scaling | {"attention_factor": 1.5}})
    neutral = YARN | {"attn_factor": 1, "extrapolation_factor": 1}
    assert read(LLAMA | {"rope_scaling": neutral}) == Rope(64, theta=5e5, scaling=neutral)
    assert Rope(64, scaling=neutral) == Rope(64, scaling=YARN)


def test_the_newest_conventions_of_two_corrected_models():
    assert read({"model_type": "hy_v4"}).pairing == "interleaved"
    config = {"model_type": "cohere_compass_text", "rope_parameters": {"rope_theta": 5e4}}
    assert read(config) == Rope(128, theta=5e4, axes=(0, 1, 2) * 20 + (0,) * 4)


LONGROPE = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48, "factor": 32}
QWEN3_5 = {"mrope_interleaved": True, "mrope_section": [12, 10, 10], "partial_rotary_factor": 0.25}


@pytest.mark.parametrize(
    ("model_type", "scaling"),
    [
        ("deepseek_v4", YARN | {"factor": 16}),
        ("deepseek_v3", YARN | {"mscale": 1, "mscale_all_dim": 1, "partial_rotary_factor": 1.0}),
        ("qwen3_5_text", YARN | QWEN3_5 | {"rope_theta": 1e7}),
        ("qwen2_vl", {"type": "mrope", "mrope_section": [32, 16, 16]}),
        ("gemma3_text", {"rope_type": "linear", "factor": 8}),
        ("gemma3_text", {"full_attention": YARN, "sliding_attention": {"rope_theta": 50}}),
        ("phi3", LONGROPE | {"type": "su"}),
        ("phi3", LONGROPE | {"type": "yarn"}),
        ("hunyuan_v1_dense", {"type": "dynamic", "alpha": 1000, "beta_fast": 32, "mscale": 1}),
        ("llama", YARN | {"attn_factor": 0.9, "finetuned": True, "llama_4_scaling_beta": 0.1}),
    ],
)
def test_a_dict_means_the_same_as_an_override_and_in_the_file(model_type, scaling):
    bare = {"model_type": model_type}
    in_file = bare | {"rope_scaling": scaling}
    assert specs(bare, scaling=scaling) == specs(in_file) == specs(in_file, scaling=scaling)
    assert specs(in_file) != specs(bare)


def test_deepseek_v4s_yarn_has_no_amplitude():
    rope = read(
        {"model_type": "deepseek_v4"}, layer_type="compressed_sparse_attention", scaling=YARN
    )
    assert rope.attention_factor == 1
    assert rope.frequencies()[-1] == pytest.approx(16e4 ** (-31 / 32) / 4)


def test_a_layer_types_whole_dict_serves_the_type_that_was_asked_for():
    scaling = {"rope_type": "linear", "factor": 2, "rope_theta": 50}
    rope = read({"model_type": "gemma3_text"}, layer_type="sliding_attention", scaling=scaling)
    assert rope == Rope(256, scaling=scaling)
