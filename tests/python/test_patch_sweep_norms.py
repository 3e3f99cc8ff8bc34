"""Each small model's own q/k norms and rotation no longer run, and it computes what it did."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

transformers = pytest.importorskip("transformers")
pytest.importorskip("diffusers")

from small_diffusers import CLASSES, small_transformer  # noqa: E402
from small_models import (  # noqa: E402
    QK_NORM,
    inputs_for,
    own_code_run,
    sharpen,
    small_config,
    small_model,
)

from ropekit.integrations.transformers import patch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:ropekit has no equivalent")
PAGE = Path(__file__).parents[2] / "docs" / "integrations.md"


def sweep(quick, everything):
    quick = quick.split()
    others = [name for name in everything if name not in quick]
    return [*quick, *(pytest.param(name, marks=pytest.mark.slow) for name in others)]


TYPES = """
    afmoe apertus axk2 deepseek_v32 doge dots1 esmc exaone4 exaone_moe flex_olmo gemma3n_text
    gemma4_text gemma4_unified_text gemma4_vision glm4_moe glm_moe_dsa hunyuan_v1_moe hy_v3 hy_v4
    laguna lfm2 lfm2_moe llama4_text mellum minimax_m2 minimax_m3_vl_text muse_glimmer_text
    nanochat neomme olmo3 olmo_hybrid olmoe persimmon phi qwen3_5_moe_text qwen3_5_text qwen3_moe
    qwen3_next qwen3_vl_moe_text qwen3_vl_text qwen4_exp_text
"""
# These came after transformers 5.17.
TYPES += """
    apertus1p5_text beam dots3_note_text embedding_gemma2_text flint hy_v4_vl_text kolibri1
    kolibri1_1 lara_mini mistral_large4_text molmo2_text molmo3_text muse_spark_text qwen4_moe_text
    qwen4_text
"""
QUICK_TYPES = "qwen3 gemma3_text olmo2 cohere hunyuan_v1_dense"
WITH_NORM = {"cohere": "use_qk_norm", "glm4_moe": "use_qk_norm", "phi": "qk_layernorm"}
# These need inputs of their own kind, so their attention layer runs alone.
LAYERS = {
    "chameleon": "chameleon.ChameleonAttention",
    "diffusion_gemma_text": "diffusion_gemma.DiffusionGemmaEncoderTextAttention",
    "ergo": "ergo.ErgoAttention",
    "exaone4": "exaone4_5.Exaone4_5_Attention",
    "glm5_next_vision": "glm5_next.Glm5NextVisionAttention",
    "glm_ocr_vision": "glm_ocr.GlmOcrVisionAttention",
    "hunyuan_vl_text": "hunyuan_vl.HunYuanVLDenseV1Attention",
    "lfm3": "lfm3.Lfm3Attention",
    "lfm3_vl_vision": "lfm3_vl.Lfm3VlVisionAttention",
    "liquid_codec_decoder": "liquid_codec.LiquidCodecAttention",
    "nemotron3_5_transcribe_asr_audio": "nemotron3_5_transcribe.Nemotron3_5TranscribeAttention",
    "pe_audio_encoder": "pe_audio.PeAudioEncoderAttention",
    "pe_audio_video_encoder": "pe_audio_video.PeAudioVideoEncoderAttention",
    "pe_video_encoder": "pe_video.PeVideoEncoderAttention",
    "qwen3_omni_moe_text": "qwen3_omni_moe.Qwen3OmniMoeThinkerTextAttention",
    "sapiens2": "sapiens2.Sapiens2Attention",
    "step3p5": "step3p7.Step3p7Attention",
    "t5gemma2_text": "t5gemma2.T5Gemma2SelfAttention",
    "timesfm2_5": "timesfm2_5.TimesFm2_5Attention",
}
QUICK_CLASSES = """
    FluxTransformer2DModel WanTransformer3DModel QwenImageTransformer2DModel
    HunyuanVideoTransformer3DModel CogVideoXTransformer3DModel ZImageTransformer2DModel
    LTXVideoTransformer3DModel LTX2VideoTransformer3DModel-split MochiTransformer3DModel
    CosmosTransformer3DModel CogView4Transformer2DModel
"""
# These classes' cross-attention has q/k norms, in a method that rotates nothing.
NO_ROTATION = re.compile(r"attn2\.|cross_attn\.")


def require_type(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")


def output_of(result):
    first = result[0]
    return torch.stack(list(first)) if isinstance(first, (list, tuple)) else first


def assert_fused_and_unchanged(model, run, stays=None):
    weights = [weight for weight in model.parameters() if weight.requires_grad and weight.numel()]

    def step():
        output = output_of(run())
        torch.manual_seed(0)
        loss = (output * torch.randn(output.shape).to(output.device)).sum()
        return output, torch.autograd.grad(loss, weights, materialize_grads=True)

    with own_code_run(model) as before:
        expected, gradients = step()
    handle = patch(model)
    step()  # later calls take shortcuts
    got, got_gradients = step()
    with own_code_run(model) as after, torch.no_grad():
        without_autograd = output_of(run())
    assert before and expected.isfinite().all()
    assert not {name for name in after if not (stays and stays.search(name))}, handle.summary()
    assert not any(report.fell_back for report in handle.report.values()), handle.summary()

    is_narrow = next(model.parameters()).dtype == torch.bfloat16
    for output in (got, without_autograd):
        assert (output - expected).abs().max() <= (
            2**-6 if is_narrow else 2e-5
        ) * expected.abs().max()
    # A gradient that is zero but for rounding, as that of k's bias, has no scale of its own.
    floor = max(each.float().norm() for each in gradients) / 100
    for ours, theirs in zip(got_gradients, gradients, strict=True):
        scale = theirs.float().norm().clamp(min=floor)
        assert (ours - theirs).float().norm() <= (2**-3 if is_narrow else 2e-4) * scale
    return before


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def dtype(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    # With cuDNN's attention, PyTorch 2.11 gives stock Flux and Qwen-Image wrong gradients.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield request.param


@pytest.mark.parametrize("model_type", sweep(QUICK_TYPES, TYPES.split()))
def test_transformers(model_type, dtype, device):
    require_type(model_type)
    settings = {WITH_NORM[model_type]: True} if model_type in WITH_NORM else {}
    model = small_model(model_type, device, dtype, **settings)
    inputs = inputs_for(model)
    stays = re.compile("apply_multidimensional_rope")  # it only cuts heads up
    before = assert_fused_and_unchanged(model, lambda: model(*inputs), stays)
    assert any("norm" in name for name in before)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", LAYERS)
def test_a_transformers_attention_layer(model_type):
    require_type(model_type)
    folder, name = LAYERS[model_type].split(".")
    cls = getattr(importlib.import_module(f"transformers.models.{folder}.modeling_{folder}"), name)
    if model_type.startswith("pe_"):  # the others' configs need timm
        model_type = "pe_audio_encoder"
    config = small_config(model_type, **({"num_heads": 2} if "vision" in model_type else {}))
    config._attn_implementation = "sdpa"
    torch.manual_seed(0)
    # The package kernels hides the signature.
    takes_index = re.search(r"def __init__\([^)]*layer_idx", inspect.getsource(cls))
    layer = (cls(config, 0) if takes_index else cls(config)).eval()
    sharpen(layer)
    taken = inspect.signature(cls.forward).parameters
    x, angles = torch.randn(1, 9, config.hidden_size), torch.randn(1, 9, layer.head_dim)
    given = {"attention_mask": None, "cu_seqlens": torch.tensor([0, 9])}
    if "cu_seqlens" in taken or model_type == "sapiens2":
        x, angles = x[0] if "cu_seqlens" in taken else x, angles[0]
    given["position_embeddings"] = angles.cos(), angles.sin()
    given = {key: value for key, value in given.items() if key in taken}
    before = assert_fused_and_unchanged(layer, lambda: layer(x, **given))
    assert any("norm" in name for name in before)


@pytest.mark.parametrize("name", sweep(QUICK_CLASSES, CLASSES))
def test_diffusers(name, dtype, device):
    model, inputs = small_transformer(name, device, dtype)
    stays = NO_ROTATION if name.startswith(("SanaVideo", "StableAudio3")) else None
    assert_fused_and_unchanged(model, lambda: model(**inputs), stays)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "FluxTransformer2DModel"])
def test_inductor_compiles_it_whole_and_trains(name, device):
    if name in CLASSES:
        model, inputs = small_transformer(name, device)
    else:
        model = small_model(name, device, num_hidden_layers=1)
        inputs = {"input_ids": inputs_for(model)[0], "use_cache": False}

    def step(run):
        output = output_of(run(**inputs))
        loss = output.square().mean()
        return output, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    expected = step(model)
    handle = patch(model)
    torch.compiler.reset()
    torch.testing.assert_close(
        step(torch.compile(model, fullgraph=True)), expected, rtol=1e-3, atol=1e-4
    )
    assert all(report.fused and not report.fell_back for report in handle.report.values())


@pytest.mark.slow
def test_the_sweep_has_nine_in_ten_transformers_models_and_the_docs_list_the_rest():
    from transformers.models.auto.configuration_auto import model_type_to_module_name

    defines_norm = re.compile(rf"self\.\w*({QK_NORM.pattern})\w* = ")
    names = {
        path.parent.name
        for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
        for cls in re.split(r"\n(?:class|def) ", path.read_text())
        if defines_norm.search(cls) and re.search(r"rotary|rope\b|position_embeddings", cls)
    }
    covered = set(map(model_type_to_module_name, (TYPES + QUICK_TYPES).split()))
    covered |= {layer.partition(".")[0] for layer in LAYERS.values()}
    assert len(names & covered) >= max(0.9 * len(names), 50)
    assert not {name for name in names - covered if f"`{name}`" not in PAGE.read_text()}


@pytest.mark.slow
def test_the_docs_list_each_diffusers_class_that_the_sweep_leaves_out():
    import diffusers

    folder = Path(diffusers.__file__).parent / "models" / "transformers"
    sources = [path.read_text() for path in folder.glob("*.py")]
    rotating = "\n".join(source for source in sources if re.search(r"rotary|\brope\b", source))
    names = set(re.findall(r"^class (\w+)\(\s*ModelMixin", rotating, re.MULTILINE))
    assert len(names & set(CLASSES)) >= 50
    assert not {name for name in names - set(CLASSES) if f"`{name}`" not in PAGE.read_text()}
