"""The part of the table of model types that is read from source code, and not found by probing.

tests/python/test_model_types.py checks these rows against the running models, like all others.
"""

from typing import Any

NO_ROPE = "it has no RoPE"
NOT_TEXT = "it is no text model; build its RoPE with Rope or Rope.axial"
SEVERAL_PARTS = "it holds several transformers; pass the config of one of them"
_SPEECH = "it is a speech or byte-level model whose attention has not been checked"

REFUSED = {
    "hunyuan_vl_text": "the two channels of a pair follow different position axes, which needs "
    "per-channel tables and apply",
    **dict.fromkeys(["blt", "dia", "pi05", "t5gemma", "t5gemma2"], SEVERAL_PARTS),
    **dict.fromkeys(["clvp", "clvp_decoder", "clvp_encoder", "seamless_m4t"], NOT_TEXT),
    **dict.fromkeys(["moonshine", "moonshine_streaming"], _SPEECH),
    **dict.fromkeys(["blt_global_transformer", "blt_local_decoder", "blt_local_encoder"], _SPEECH),
    **dict.fromkeys(["dia_decoder", "dia_encoder"], _SPEECH),
    **dict.fromkeys(["kimi_linear", "moshi_depth", "pp_formulanet", "zamba"], NO_ROPE),
    "mistral_large4_text": "its frequencies are learned, and stand in the weights; give them to "
    "Rope as inv_freq",
    "muse_glimmer_assistant": "it is a draft model whose attention has not been checked",
}

# Branches in a model's code, which a probe would find only if it knew what to look for, and keys
# of released configs that only the code that came with the weights reads. None removes a value.
FACTS: dict[str, dict[str, Any]] = {
    "bamba": {"irregular_layers": True},
    "cohere2_moe": {"dense_layers_rotate": True},
    "deepseek_v4": {
        "irregular_layers": True,
        "labels": {
            "sliding_attention": "main",
            "compressed_sparse_attention": "compress",
            "heavily_compressed_attention": "compress",
        },
        "counts_rotary_channels": True,
        "keys": {"rotary_dim": ["qk_rope_head_dim"]},
        "defaults": {"attention_factor": 1.0},
    },
    "dots3_note_text": {
        "by_layer_type": {
            "full_attention": {
                "keys": {"rope_theta": ["rope_theta"]},
                "defaults": {"rope_theta": 8e7},
            },
            "indexed_attention": {"keys": {"rope_theta": ["rope_theta"]}},
            "sliding_attention": {
                "keys": {
                    "qk_nope_head_dim": ["swa_qk_nope_head_dim"],
                    "qk_rope_head_dim": ["swa_qk_rope_head_dim"],
                },
                "defaults": {"qk_nope_head_dim": 192, "qk_rope_head_dim": 64},
            },
        },
        "defaults": {"rope_parameters": None},
        "irregular_layers": True,
        "rope_scaling_applies_to": None,
    },
    "esm": {"needs": {"position_embedding_type": "rotary"}},
    "falcon": {"needs": {"alibi": False}},
    **{
        name: {"flat": True}
        for name in ("ernie4_5_vl_moe", "glm4v", "glm4v_moe", "glm_image", "glm_ocr")
    },
    "granitemoehybrid": {"needs": {"position_embedding_type": "rope"}},
    "hrm_text": {"irregular_layers": True},
    "lfm2": {"irregular_layers": True},
    "lfm2_moe": {"irregular_layers": True},
    "llama4_text": {"implied": {"nope_layer_interval": 4}},
    "longcat_flash": {"irregular_layers": True},
    "mimo_v2_flash": {
        "by_layer_type": {
            "full_attention": {
                "keys": {"rope_theta": ["rope_theta"]},
                "defaults": {"rope_theta": 5e6},
            },
            "sliding_attention": {
                "keys": {
                    "rope_theta": ["swa_rope_theta"],
                    "head_dim": ["swa_head_dim", "head_dim"],
                },
                "defaults": {"rope_theta": 1e4},
            },
        },
        "defaults": {"partial_rotary_factor": 0.334, "rope_parameters": None},
        "pattern": {"marks_key": "hybrid_layer_pattern"},
    },
    "minimax_m2": {"counts_rotary_channels": True},
    "molmo2_text": {"keys": {"rope_scaling_layers": ["rope_scaling_layers"]}},
    "molmo3": {"has_own_rope": True},
    "muse_glimmer_text": {"layer_rope_theta_only_switches": True},
    "muse_spark_text": {"layer_rope_theta_only_switches": True},
    "musicflamingo": {"has_own_rope": True},
    "nomic_bert": {
        "keys": {
            "rope_interleave": ["rotary_emb_interleaved", "rope_interleave"],
            "dynamic_ntk_factor": ["rotary_scaling_factor"],
        },
        "defaults": {"max_trained_positions": 2048},
    },
    "recurrent_gemma": {"irregular_layers": True},
    "roformer": {"needs": {"rotary_value": False}},
    "step3p5": {
        "implied": {"yarn_only_types": ["full_attention"]},
        "keys": {"partial_rotary_factor": ["partial_rotary_factors"]},
        "defaults": {"rope_theta": 10000.0},
        "by_layer_type": {
            "full_attention": {"keys": {"rope_theta": ["rope_theta"]}},
            "sliding_attention": {"keys": {"rope_theta": ["rope_theta"]}},
        },
    },
    "zamba2": {"needs": {"use_mem_rope": True}, "irregular_layers": True},
}

# Types that transformers reads as another type.
SAME_AS = {"exaone4_5_text": "exaone4", "kimi_k2": "deepseek_v3"}

_PHI3 = {
    "pairing": "half",
    "yarn_means_longrope": True,
    "defaults": {"rope_theta": 10000.0, "original_max_position_embeddings": 4096},
}

# Types whose code comes with the weights, and not with transformers.
OUTSIDE_TRANSFORMERS: dict[str, dict[str, Any]] = {
    "chatglm": {
        "pairing": "interleaved",
        "no_scaling": True,
        "needs": {"position_encoding_2d": False},  # ChatGLM-6B has two position axes
        "keys": {
            "head_dim": ["kv_channels"],
            "num_hidden_layers": ["num_layers"],
            "rope_theta": [],
            "partial_rotary_factor": [],
        },
        "defaults": {
            "head_dim": 128,
            "rope_theta": 10000.0,
            "rope_ratio": 1,
            "partial_rotary_factor": 0.5,
            "position_encoding_2d": False,
        },
    },
    "internlm2": {"pairing": "half", "defaults": {"rope_theta": 10000.0}},
    "internvl_chat": {"text": "llm_config"},
    "phi3_v": _PHI3,
    "phi4mm": _PHI3,
}
