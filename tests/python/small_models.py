"""Small transformers models with random weights, and a watch on which functions run."""

import contextlib
import copy
import re
import sys

import torch
import transformers

VOCABULARY = 128
QK_NORM = re.compile(r"(\b|_)(q|k|qk|q_b|query|key)_(rms_|layer)?norm|norm_(added_)?[qk]\b")

# Applied to whichever of these settings a model type has. The head size is 32.
SMALL = {
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size": 64,
    "hidden_size_per_layer_input": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "global_head_dim": 32,
    "rotary_dim": 16,
    "max_position_embeddings": 256,
    "image_size": 32,
    "patch_size": 8,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "intermediate_size_mlp"], 32),
    **dict.fromkeys(["shared_expert_intermediate_size", "shared_intermediate_size"], 32),
    **dict.fromkeys(["ffn_hidden_size", "expert_ffn_hidden_size", "dense_intermediate_size"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["moe_num_experts", "zero_expert_num"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "v_head_dim", "qk_rope_head_dim"], 32),
    "qk_nope_head_dim": 16,
    "num_kv_shared_layers": 0,
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 8}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
INDEXED = {
    **HYBRID,
    **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32},
    **{"indexer_budget": 16, "indexer_compress_ratio": 2},
}
TOWER = {"depth": 2, "num_heads": 2, "embed_dim": 64, "out_hidden_size": 32}
SPECIAL = {
    **dict.fromkeys(["glm4v_text", "glm_image_text", "glm_ocr_text"], MROPE),
    **dict.fromkeys(["qwen2_vl_text", "qwen2_5_vl_text"], MROPE),
    **dict.fromkeys(["glm4v_vision", "qwen3_5_vision", "qwen3_vl_vision"], TOWER),
    **dict.fromkeys(["qwen4_text", "qwen4_moe_text", "qwen4_exp_text"], INDEXED),
    "hy_v4_vl_text": MROPE,
    "kolibri1_1": {"index_num_heads": 1},
    "dots1": {"n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_attention_heads": 4, "head_dim": 48},
    "mistral4": {"head_dim": 48},
    "bamba": {**MAMBA, "attn_layer_indices": [1]},
    "codegen": {"num_attention_heads": 4},
    "esm": {"position_embedding_type": "rotary"},
    "falcon_h1": {**MAMBA, "mamba_d_ssm": 128},
    "granitemoehybrid": {**MAMBA, **HYBRID, "position_embedding_type": "rope"},
    "llama": {"num_key_value_heads": 1},
    "olmo_hybrid": HYBRID,
    "qwen3_5_moe_text": HYBRID,
    "qwen3_5_text": HYBRID,
    "qwen3_next": HYBRID,
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 64},
}


def small_config(model_type, **settings):
    config_class = transformers.CONFIG_MAPPING[model_type]
    known = config_class().to_dict()
    names = {config_class.attribute_map.get(key, key): value for key, value in SMALL.items()}
    small = {key: value for key, value in names.items() if key in known}
    return config_class(**copy.deepcopy({**small, **SPECIAL.get(model_type, {}), **settings}))


def small_model(model_type, device="cpu", dtype=torch.float32, **settings):
    config = small_config(model_type, **settings)
    has_head = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=dtype).eval()
    sharpen(model)
    return model.to(device)


@torch.no_grad()
def sharpen(model):
    """With the usual weights a wrong rotation would hardly show, and a wrong norm not at all."""
    for name, weight in model.named_parameters():
        if QK_NORM.search(name):
            weight.normal_(mean=float(name.endswith("weight")), std=0.3)
        elif weight.ndim == 2 and any(part in name for part in ("att", "qkv")):
            weight.normal_(std=weight.shape[1] ** -0.5)


def tokens(device="cpu", batch=2, length=11):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(3, VOCABULARY, (batch, length), generator=generator).to(device)


def inputs_for(model):
    config, device = model.config, model.device
    torch.manual_seed(0)
    if config.model_type == "gemma4_vision":
        grid = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(2, -1, -1)
        return torch.rand(2, 36, 3 * 8 * 8).to(device), grid.to(device)
    if hasattr(config, "temporal_patch_size"):
        patches = torch.randn(24, 3 * config.temporal_patch_size * 8 * 8)
        return patches.to(device), torch.tensor([[1, 4, 4], [1, 2, 4]], device=device)
    if model.main_input_name == "pixel_values":
        return (torch.randn(2, 3, 32, 32).to(device, model.dtype),)
    return (tokens(device),)


@contextlib.contextmanager
def functions_run():
    """Collects the names of the Python functions that this thread enters."""
    names = set()
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and names.add(frame.f_code.co_name))
    try:
        yield names
    finally:
        sys.setprofile(before)


@contextlib.contextmanager
def own_code_run(model):
    """Collects the names of the q/k norms whose `forward` runs, and of functions that rotate."""
    norms = {id(module): name for name, module in model.named_modules() if QK_NORM.search(name)}
    found = set()

    def watch(frame, event, _):
        if event != "call":
            return
        name = frame.f_code.co_name
        if name == "forward" and id(module := frame.f_locals.get("self")) in norms:
            if not isinstance(module, torch.nn.Identity):
                found.add(norms[id(module)])
        elif re.search(r"apply\w*_ro(t|pe)|rotate_half", name):
            found.add(name)

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield found
    finally:
        sys.setprofile(before)
