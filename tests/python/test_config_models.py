"""Configs in the spellings of well-known models, cut down to the keys that concern RoPE."""

import numpy as np
import pytest

from ropekit import Rope
from ropekit._rope_settings import describe_config


def model(model_type, hidden_size, heads, **keys):
    return {
        "model_type": model_type,
        "hidden_size": hidden_size,
        "num_attention_heads": heads,
    } | keys


def deepseek(model_type, mscale):
    yarn = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
    yarn |= {"mscale": mscale, "mscale_all_dim": mscale}
    return model(model_type, 2048, 16, qk_nope_head_dim=128, qk_rope_head_dim=64, rope_scaling=yarn)


def phi3(model_type="phi3", rope_type="longrope", heads=32, **keys):
    factors = {"short_factor": np.linspace(1, 3.05, 48), "long_factor": np.linspace(1, 64.76, 48)}
    lengths = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
    return model(
        model_type, 3072, heads, rope_scaling={"type": rope_type, **factors}, **lengths, **keys
    )


GEMMA3 = {
    "model_type": "gemma3",
    "text_config": model(
        "gemma3_text", 5376, 32, head_dim=128, num_hidden_layers=14,
        rope_scaling={"factor": 8.0, "rope_type": "linear"},
    ),
}  # fmt: skip
GEMMA4 = model(
    "gemma4_text", 2816, 16, head_dim=256, global_head_dim=512,
    layer_types=["sliding_attention", "full_attention"],
    rope_parameters={
        "full_attention": {
            "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
)  # fmt: skip
QWEN2 = model("qwen2", 3584, 28, rope_theta=1e6, max_position_embeddings=131072)
HAND_ADDED_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def six_digits(value):
    return pytest.approx(value, rel=3e-6)


def test_theta_may_stand_only_inside_rope_parameters():
    config = model("llama", 576, 9, rope_parameters={"rope_theta": 100000, "rope_type": "default"})
    assert Rope.from_config(config).frequencies()[1] == six_digits(0.697831)


def test_llama_3_2_has_its_own_factor():
    scaling = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope = Rope.from_config(model("llama", 2048, 32, rope_theta=5e5, rope_scaling=scaling))
    assert rope.frequencies()[-1] == six_digits(9.41831e-8)


def test_gpt_oss_does_not_truncate_and_needs_no_layer_type():
    yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    config = model("gpt_oss", 2880, 64, head_dim=64, rope_theta=150000)
    rope = Rope.from_config(config | {"rope_scaling": yarn | {"truncate": False}})
    assert rope.frequencies()[12] == six_digits(0.00679496)
    assert rope.attention_factor == six_digits(1.346574)


def test_yarn_added_by_hand_or_as_an_override():
    rope = Rope.from_config(QWEN2 | {"rope_scaling": HAND_ADDED_YARN})
    assert rope.attention_factor == six_digits(1.138629)
    assert rope == Rope.from_config(QWEN2, scaling=HAND_ADDED_YARN)


@pytest.mark.parametrize(
    ("config", "factor"),
    [(deepseek("deepseek_v3", 1.0), 1.873854), (deepseek("deepseek_v2", 0.707), 1.589626)],
)
def test_deepseek_turns_the_end_of_the_head_and_scales_the_softmax(config, factor):
    rope = Rope.from_config(config)
    assert (rope.head_dim, rope.rotary_dim, rope.rotary_offset) == (192, 64, -64)
    assert (rope.pairing, rope.attention_factor) == ("interleaved", 1)
    assert rope.softmax_factor == six_digits(factor)


def test_other_models_with_deepseeks_keys_leave_the_softmax_alone():
    rope = Rope.from_config(deepseek("llama", 1.0))
    assert (rope.rotary_dim, rope.attention_factor, rope.softmax_factor) == (128, 1, 1)


@pytest.mark.parametrize(
    "config",
    [
        phi3(),
        phi3(rope_type="yarn"),
        phi3("phi3_v", "su"),
        phi3("phi4mm", heads=24, partial_rotary_factor=0.75),
    ],
)
def test_phi_3_switches_factors_past_its_trained_length(config):
    rope = Rope.from_config(config)
    assert rope.frequencies(4096)[-1] == six_digits(3.97222e-5)
    assert rope.frequencies(4097)[-1] == six_digits(1.87080e-6)
    assert rope.attention_factor == six_digits(1.190238)


def test_gemma_3_scales_only_its_full_layers_and_has_two_default_thetas():
    full = Rope.from_config(GEMMA3, layer_type="full_attention")
    sliding = Rope.from_config(GEMMA3, layer_type="sliding_attention")
    assert (8 * full.frequencies()[0], 8 * sliding.frequencies()[0]) == (1, 8)
    assert full == Rope(128, theta=1e6, scaling={"rope_type": "linear", "factor": 8})
    assert sliding == Rope(128, theta=1e4)


def test_gemma_4_pairs_across_the_whole_head_and_turns_a_quarter():
    rope = Rope.from_config(GEMMA4, layer_type="full_attention")
    assert (rope.head_dim, rope.rotary_dim, rope.pairing) == (512, 512, "half")
    assert rope.frequencies()[1] == six_digits(0.947464)
    assert rope.frequencies()[:64].all() and not rope.frequencies()[64:].any()
    assert Rope.from_config(GEMMA4, layer_type="sliding_attention") == Rope(256)


def test_multimodal_models_share_pairs_among_axes_in_their_own_ways():
    def read(model_type, sections, **keys):
        scaling = {"type": "mrope", "mrope_section": sections}
        return Rope.from_config(model(model_type, 4096, 32, rope_scaling=scaling, **keys))

    qwen2 = read("qwen2_vl", [16, 24, 24])
    assert (qwen2.pairing, qwen2.axes) == ("half", (0,) * 16 + (1,) * 24 + (2,) * 24)
    qwen3 = read("qwen3_vl_text", [24, 20, 20])
    assert (qwen3.pairing, qwen3.axes) == ("half", (0, 1, 2) * 20 + (0,) * 4)
    glm = read("glm4v", [8, 12, 12], partial_rotary_factor=0.5)
    assert (glm.pairing, glm.axes) == ("interleaved", (0,) * 8 + (1,) * 12 + (2,) * 12)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (model("llama", 4096, 32, rope_scaling=None), Rope(128)),
        (model("qwen3", 1024, 16, head_dim=128, rope_theta=1e6), Rope(128, theta=1e6)),
        (model("phi", 2560, 32, partial_rotary_factor=0.4), Rope(80, rotary_dim=32)),
        (
            model("gpt_neox", 2048, 16, rotary_pct=0.5, rotary_emb_base=500),
            Rope(128, theta=500, rotary_dim=64),
        ),
        (
            {"model_type": "gptj", "n_embd": 2048, "n_head": 16, "rotary_dim": 32},
            Rope(128, pairing="interleaved", rotary_dim=32),
        ),
        (
            model("chatglm", 4096, 32, kv_channels=128, rope_ratio=500),
            Rope(128, theta=5e6, pairing="interleaved", rotary_dim=64),
        ),
        (
            {
                "model_type": "internvl_chat",
                "llm_config": model(
                    "internlm2",
                    2048,
                    16,
                    rope_theta=1e6,
                    max_position_embeddings=512,
                    rope_scaling={"type": "dynamic", "factor": 2.0},
                ),
            },
            Rope(
                128,
                theta=1e6,
                scaling={"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 512},
            ),
        ),
        ({"model_type": "llava", "text_config": {"rope_theta": 5e5}}, Rope(128, theta=5e5)),
    ],
)
def test_older_spellings(config, expected):
    assert Rope.from_config(config) == expected


def test_the_description_tells_each_layer_type_and_its_defaults():
    description = describe_config(GEMMA3)
    assert (description["model_type"], description["needs_layer_type"]) == ("gemma3_text", True)
    sliding, full = description["layer_types"]
    assert (full["layer_type"], full["layers"]) == ("full_attention", [5, 11])
    assert len(sliding["layers"]) == 12
    assert full["from_defaults"] == ["pairing", "theta"]
    assert Rope(**full["settings"]) == Rope.from_config(GEMMA3, layer_type="full_attention")


def test_the_description_lists_layers_without_rope_and_keys_left_unread():
    config = model(
        "smollm3", 2048, 16, num_hidden_layers=4, no_rope_layers=[1, 0, 1, 0], rope_hint=3
    )
    description = describe_config(config)
    (group,) = description["layer_types"]
    assert (group["layers"], group["layers_without_rope"]) == ([0, 2], [1, 3])
    assert description["ignored_keys"] == ["rope_hint"]
    assert Rope.from_config(config) == Rope(128, theta=2e6)
