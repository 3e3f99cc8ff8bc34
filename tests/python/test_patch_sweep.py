"""Patches small models of many types, and compares each with itself before the patch."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

from small_models import functions_run, inputs_for, small_model  # noqa: E402

from ropekit.integrations._variant import variant_of  # noqa: E402
from ropekit.integrations.transformers import patch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:ropekit has no equivalent")

# One type for each way of writing the rotation.
QUICK = """
    cohere deepseek_v3 deepseek_v4 dinov3_vit gemma4_text gemma4_vision glm4 gpt_neox gpt_oss
    gptj llama llama4_text nanochat olmo2 qwen3_vl_vision
"""
OTHERS = """
    afmoe apertus arcee aria_text axk1 axk2 bamba bitnet codegen cohere2 cohere2_moe cwm
    deepseek_v2 deepseek_v32 diffllama doge dots1 ernie4_5 ernie4_5_moe esm esmc eurobert
    exaone4 exaone_moe falcon falcon_h1 flex_olmo gemma gemma2 gemma3_text gemma3n_text
    gemma4_unified_text glm glm4_moe glm4_moe_lite glm4v_text glm4v_vision glm_image_text
    glm_moe_dsa glm_ocr_text gpt_neox_japanese granite granite_swa granitemoe granitemoe_swa
    granitemoehybrid granitemoeshared helium higgs_audio_v2 hrm_text hunyuan_v1_dense
    hunyuan_v1_moe hy_v3 hy_v4 hyperclovax jais2 jetmoe jina_embeddings_v3 laguna lfm2 lfm2_moe
    longcat_flash mellum mimo_v2_flash minicpm3 minimax minimax_m2 minimax_m3_vl_text ministral
    ministral3 mistral mistral4 mixtral mlcd mlcd_vision_model modernbert modernbert-decoder
    muse_glimmer_text nemotron neomme nomic_bert olmo olmo3 olmo_hybrid olmoe
    openai_privacy_filter persimmon phi phi3 phimoe pixtral qwen2 qwen2_5_vl_text qwen2_moe
    qwen2_vl_text qwen3 qwen3_5_moe_text qwen3_5_text qwen3_5_vision qwen3_moe qwen3_next
    qwen3_vl_moe_text qwen3_vl_text recurrent_gemma sam3_vit_model seed_oss smollm3 solar_open
    stablelm starcoder2 vaultgemma youtu
"""
SWEEP = [*QUICK.split(), *(pytest.param(t, marks=pytest.mark.slow) for t in OTHERS.split())]
# PyTorch's complex product may be contracted to an FMA, so its last bit can't be promised.
COMPLEX = {"deepseek_v2", "llama4_text"}


@torch.no_grad()
def before_and_after(model, norm):
    inputs = inputs_for(model)
    with functions_run() as before:
        expected = model(*inputs)[0]
    handle = patch(model, norm=norm)
    with functions_run() as after:
        got = model(*inputs)[0]
    replaced = set().union(*handle.replaced.values())
    assert replaced & before
    assert not (replaced | {"rotate_half"}) & after
    return got, expected


@pytest.mark.parametrize("model_type", SWEEP)
def test_float32_logits_do_not_move(model_type, device):
    got, expected = before_and_after(small_model(model_type, device), norm=True)
    torch.testing.assert_close(got, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("model_type", SWEEP)
def test_bfloat16_logits_keep_their_bits(model_type):
    got, expected = before_and_after(small_model(model_type, dtype=torch.bfloat16), norm=False)
    tolerance = 2**-7 * expected.abs().max().item() if model_type in COMPLEX else 0
    torch.testing.assert_close(got, expected, rtol=0, atol=tolerance)


def test_the_sweep_would_notice_a_wrong_rotation(monkeypatch):
    model = small_model("llama")
    with torch.no_grad():
        expected = model(*inputs_for(model)).logits
        monkeypatch.setattr(
            "transformers.models.llama.modeling_llama.rotate_half", lambda x: x.roll(16, -1)
        )
        assert (model(*inputs_for(model)).logits - expected).abs().max() > 1e-2


@pytest.mark.slow
def test_the_docs_list_each_model_with_a_rotation_that_stays():
    calls_rotation = re.compile(r"(?<!def )\b\w*(apply\w*_ro(t|pe)|rotate_)\w*\(")
    staying = set()
    for path in Path(transformers.models.__file__).parent.glob("*/modeling_*.py"):
        if not calls_rotation.search(path.read_text()):
            continue
        module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
        for cls in list(vars(module).values()):
            if not isinstance(cls, type) or cls.__module__ != module.__name__:
                continue
            methods = filter(inspect.isfunction, vars(cls).values())
            names = [name for each in methods for name in inspect.unwrap(each).__code__.co_names]
            if calls_rotation.search("( ".join([*names, ""])) and variant_of(cls, True).cls is cls:
                staying.add(path.parent.name)
    page = (Path(__file__).parents[2] / "docs" / "integrations.md").read_text()
    assert staying
    unlisted = sorted(name for name in staying if f"`{name}`" not in page)
    assert not unlisted, " ".join(unlisted)
