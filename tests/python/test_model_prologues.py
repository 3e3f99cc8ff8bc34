"""One call, as docs/serving.md lists it, gives the q and k that a model hands to attention."""

import importlib

import pytest
import torch

from ropekit import Norm, Rope, Store, apply

BATCH, LENGTH, HIDDEN, HEADS, SIZE = 2, 5, 64, 4, 16
SIZES = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "num_key_value_heads": 2}


class Reached(Exception):
    """Stops a forward pass at its attention, and carries q, k and v."""


def stop(*tensors, **_):
    raise Reached(*[x for x in tensors if isinstance(x, torch.Tensor)][:3])


def inputs_of_attention(module, *arguments, **keywords):
    with pytest.raises(Reached) as reached:
        module(*arguments, **keywords)
    return reached.value.args


def randomised(module, device):
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=1 if parameter.shape[-1] != HIDDEN else 0.2)
    return module.to(device).requires_grad_(False)


def assert_close(found, wanted):
    """The models compute their angles in float32."""
    torch.testing.assert_close(tuple(found), tuple(wanted), rtol=1e-4, atol=1e-4)


@pytest.fixture
def x(device):
    return torch.randn(BATCH, LENGTH, HIDDEN, generator=torch.manual_seed(1)).to(device)


@pytest.fixture
def at(device):
    return torch.tensor([[0, 1, 2, 3, 4], [9, 3, 20, 7, 8]], device=device)


@pytest.fixture
def layer(monkeypatch, x, at):
    """Makes an attention layer of transformers, and runs it up to its attention."""

    def make(family, prefix, config_name=None, *, positions=at, rotary=None, **settings):
        transformers = pytest.importorskip("transformers")
        code = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        monkeypatch.setattr(code, "eager_attention_forward", stop)
        config = getattr(transformers, config_name or f"{prefix}Config")(**{**SIZES, **settings})
        config._attn_implementation = "eager"
        attention = randomised(getattr(code, f"{prefix}Attention")(config, 0), x.device)
        embedding = getattr(code, rotary or f"{prefix}RotaryEmbedding")(config).to(x.device)
        if family == "deepseek_v4":
            tables, mask = {"main": embedding(x, positions, "main")}, {"sliding_attention": None}
        else:
            tables, mask = embedding(x, positions), None
        call = {"position_embeddings": tables, "attention_mask": mask, "position_ids": positions}
        found = inputs_of_attention(attention, x, **call)
        return attention, [y.transpose(1, 2) for y in found]

    return make


def projected(attention, x):
    return [p(x).unflatten(-1, (-1, SIZE)) for p in (attention.q_proj, attention.k_proj)]


def rotated(attention, x, at, norm):
    rope = Rope.from_config(attention.config)
    return rope(*projected(attention, x), layout="bshd", positions=at, norm=norm)


def test_cohere(layer, x, at):
    a, wanted = layer("cohere", "Cohere", use_qk_norm=True)
    norm = Norm(a.q_norm.weight, a.k_norm.weight, eps=1e-5, kind="layer", over="head")
    assert_close(rotated(a, x, at, norm), wanted[:2])


def test_chameleon(layer, x, at):
    a, wanted = layer("chameleon", "Chameleon")
    biases = {"q_bias": a.q_norm.bias, "k_bias": a.k_norm.bias}
    norm = Norm(a.q_norm.weight, a.k_norm.weight, eps=1e-5, kind="layer", over="head", **biases)
    assert_close(rotated(a, x, at, norm), wanted[:2])


def test_persimmon(layer, x, at):
    a, wanted = layer("persimmon", "Persimmon", num_key_value_heads=HEADS)
    q, k, _ = a.query_key_value(x).unflatten(-1, (HEADS, 3, SIZE)).unbind(-2)
    norm = Norm(a.q_layernorm, a.k_layernorm)
    found = Rope.from_config(a.config)(q, k, layout="bshd", positions=at, norm=norm)
    assert_close(found, wanted[:2])


def test_hunyuan(layer, x, at):
    a, wanted = layer("hunyuan_v1_dense", "HunYuanDenseV1", head_dim=SIZE)
    weights = a.query_layernorm.weight, a.key_layernorm.weight
    norm = Norm(*weights, eps=a.config.rms_norm_eps, after=True)
    assert_close(rotated(a, x, at, norm), wanted[:2])


def test_llama4(layer, x, at):
    a, wanted = layer("llama4", "Llama4Text", head_dim=SIZE, use_qk_norm=True)
    rope = Rope(SIZE, theta=a.config.rope_parameters["rope_theta"], pairing="interleaved")
    norm = Norm(1, 1, eps=a.config.rms_norm_eps, after=True)
    assert_close(rope(*projected(a, x), layout="bshd", positions=at, norm=norm), wanted[:2])


@pytest.mark.parametrize(("family", "prefix"), [("llama4", "Llama4Text"), ("smollm3", "SmolLM3")])
def test_a_layer_without_rope(layer, x, at, family, prefix):
    """Llama 4 also scales q by position in these layers, by 1 before position 8,191."""
    a, wanted = layer(family, prefix, head_dim=SIZE, num_hidden_layers=2, no_rope_layers=[0, 1])
    k_cache, v_cache = x.new_zeros(2, BATCH, LENGTH, 2, SIZE)
    slots = torch.arange(BATCH * LENGTH, device=x.device).view(BATCH, LENGTH)
    store = Store(k_cache, slots, v=a.v_proj(x).unflatten(-1, (-1, SIZE)), v_cache=v_cache)
    q, _ = Rope(SIZE, rotary_dim=0)(*projected(a, x), layout="bshd", positions=at, store=store)
    assert_close((q, k_cache, v_cache), wanted)


def test_deepseek_v3(layer, x, at):
    sizes = {"kv_lora_rank": 24, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
    a, wanted = layer(
        "deepseek_v3", "DeepseekV3", q_lora_rank=None, num_key_value_heads=HEADS, **sizes
    )
    q, latent = a.q_proj(x).unflatten(-1, (HEADS, SIZE)), a.kv_a_proj_with_mqa(x)[:, :, None]
    cache = torch.zeros_like(latent)
    store = Store(cache, torch.arange(BATCH * LENGTH, device=x.device).view(BATCH, LENGTH))
    norm = Norm(None, a.kv_a_layernorm.weight, eps=1e-6, over="unrotated")
    rope = Rope(8, rotary_offset=-8, pairing="interleaved_to_half")
    q, _ = rope(q, latent, layout="bshd", positions=at, norm=norm, store=store)
    k_nope, v = a.kv_b_proj(cache[:, :, 0, :24]).unflatten(-1, (HEADS, 16)).chunk(2, -1)
    assert_close((q, torch.cat((k_nope, cache[..., 24:].expand_as(k_nope)), -1), v), wanted)


def test_deepseek_v4(layer, x, at):
    sizes = {"head_dim": 32, "q_lora_rank": HIDDEN, "o_groups": 2, "o_lora_rank": 8}
    layers = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
    a, wanted = layer("deepseek_v4", "DeepseekV4", num_key_value_heads=1, **sizes, **layers)
    q = a.q_b_proj(a.q_a_norm(a.q_a_proj(x))).unflatten(-1, (HEADS, 32))
    rope = Rope.from_config(a.config, layer_type="sliding_attention")
    norm = Norm(1, a.kv_norm.weight, eps=a.config.rms_norm_eps)
    found = rope(q, a.kv_proj(x)[:, :, None], layout="bshd", positions=at, norm=norm)
    assert_close(found, wanted[:2])


@pytest.mark.parametrize(
    ("family", "prefix", "rotary", "parameters"),
    [
        ("qwen2_vl", "Qwen2VL", None, {"mrope_section": [2, 3, 3]}),
        ("qwen3_vl", "Qwen3VLText", None, {"mrope_section": [4, 2, 2], "mrope_interleaved": True}),
        (
            "qwen3_5",
            "Qwen3_5",
            "Qwen3_5TextRotaryEmbedding",
            {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.5},
        ),
    ],
)
def test_a_shifted_cache_of_qwen_holds_the_keys_of_the_new_positions(
    layer, at, family, prefix, rotary, parameters
):
    def keys(positions):
        config_name = prefix.removesuffix("Text") + "TextConfig"
        settings = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, **parameters}}
        a, found = layer(
            family,
            prefix,
            config_name,
            positions=positions,
            rotary=rotary,
            head_dim=SIZE,
            **settings,
        )
        return Rope.from_config(a.config), found[1]

    grid = torch.stack((at, 2 * at, at.flip(1))) + 10
    rope, cache = keys(grid)
    rope.shift(cache, torch.arange(BATCH * LENGTH, device=at.device), -7)
    assert rope.axes is not None
    assert_close([cache], [keys(grid - 7)[1]])


def test_the_vision_tower_of_glm_ocr(monkeypatch, device):
    code = pytest.importorskip("transformers.models.glm_ocr.modeling_glm_ocr")
    sizes = {"depth": 1, "hidden_size": HIDDEN, "num_heads": HEADS, "patch_size": 2}
    config = code.GlmOcrConfig(
        vision_config={**sizes, "out_hidden_size": 8, "intermediate_size": 8}
    )
    config.vision_config._attn_implementation = "eager"
    tower = randomised(code.GlmOcrVisionModel(config.vision_config), device)
    a, seen = tower.blocks[0].attn, []
    a.qkv.register_forward_hook(lambda module, inputs, output: seen.append(output))
    monkeypatch.setattr(code, "eager_attention_forward", stop)
    patches = torch.randn(2 * 4, 3 * 2 * 2 * 2, device=device)
    wanted = inputs_of_attention(tower, patches, torch.tensor([[1, 2, 4]], device=device))
    # The patches come in merged blocks of 2 x 2.
    grid = torch.tensor([[0, 0, 1, 1, 0, 0, 1, 1], [0, 1, 0, 1, 2, 3, 2, 3]], device=device)
    q, k, _ = seen[0].unflatten(-1, (3, HEADS, SIZE)).unbind(1)
    norm = Norm(a.q_norm.weight, a.k_norm.weight, eps=config.vision_config.rms_norm_eps)
    found = Rope.from_config(config, layer_type="vision")(q, k, positions=grid, norm=norm)
    assert_close(found, [y[0].transpose(0, 1) for y in wanted[:2]])


def test_cogvideox(monkeypatch, x):
    """Its text tokens come first, and are normalised but not rotated: they lie at position 0."""
    pytest.importorskip("diffusers")
    from diffusers.models.embeddings import get_3d_rotary_pos_embed
    from diffusers.models.transformers.cogvideox_transformer_3d import CogVideoXBlock

    a = randomised(CogVideoXBlock(HIDDEN, HEADS, SIZE, 8).attn1, x.device)
    tables = get_3d_rotary_pos_embed(SIZE, ((0, 0), (2, 1)), (2, 1), 2, device=x.device)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", stop)
    wanted = inputs_of_attention(a, x[:, 1:], x[:, :1], image_rotary_emb=tables)
    grid = torch.tensor([[0, 0, 0, 1, 1], [0, 0, 1, 0, 1], [0] * 5], device=x.device)
    rope, norm = Rope.axial((4, 6, 6)), Norm(a.norm_q, a.norm_k)
    found = rope(a.to_q(x), a.to_k(x), layout="bsd", positions=grid[:, None], norm=norm)
    assert_close(found, [y.transpose(1, 2).flatten(2) for y in wanted[:2]])


@pytest.mark.parametrize("has_weights", [True, False])
def test_ltx2(monkeypatch, x, has_weights):
    code = pytest.importorskip("diffusers.models.transformers.transformer_ltx2")
    options = {"rope_type": "split", "norm_elementwise_affine": has_weights}
    a = randomised(code.LTX2Attention(HIDDEN, HEADS, HEADS, SIZE, **options), x.device)
    angles = torch.randn(BATCH, HEADS, LENGTH, SIZE // 2, device=x.device)
    monkeypatch.setattr(code, "dispatch_attention_fn", stop)
    wanted = inputs_of_attention(a, x, query_rotary_emb=(angles.cos(), angles.sin()))
    q, k = (p(x).unflatten(-1, (HEADS, SIZE)) for p in (a.to_q, a.to_k))
    tables = {"cos": angles.cos().transpose(1, 2), "sin": angles.sin().transpose(1, 2)}
    found = apply(q, k, **tables, rotary_dim=SIZE, layout="bshd", norm=Norm(a.norm_q, a.norm_k))
    assert_close(found, wanted[:2])
