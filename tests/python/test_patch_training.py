"""A patched model with a q/k norm, among the tools that people train and serve with."""

import copy
import pickle
import types

import pytest
import torch

transformers = pytest.importorskip("transformers")

from small_models import functions_run, own_code_run, small_model, tokens  # noqa: E402
from test_patch_transformers import compile_counting, gradients  # noqa: E402

from ropekit.integrations._steps import HAVE_FAST_PATHS  # noqa: E402
from ropekit.integrations.transformers import patch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:ropekit has no equivalent")
FUSED = {"q_norm + apply_rotary_pos_emb", "k_norm + apply_rotary_pos_emb"}


def assert_all_fused(handle):
    for report in handle.report.values():
        assert (set(report.fused), report.fell_back) == (FUSED, {})


def own_code(model):
    with own_code_run(model) as names, torch.no_grad():
        model(tokens())
    return names


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant):
    model = small_model("qwen3", device).train()
    expected = gradients(model)
    handle = patch(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients(model), expected)
    assert_all_fused(handle)


@pytest.mark.parametrize("autocast", [False, True])
def test_training_keeps_less_for_the_backward_pass(device, autocast):
    model = small_model("qwen3", device, torch.float32 if autocast else torch.bfloat16).train()

    def saved_bytes():
        storages = {}

        def pack(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
        with hooks, torch.autocast(device, torch.bfloat16, enabled=autocast):
            logits = model(tokens(device), use_cache=False).logits
        return sum(storage.nbytes() for storage in storages.values()), logits

    stock, expected = saved_bytes()
    handle = patch(model)
    patched, got = saved_bytes()
    assert patched < stock
    torch.testing.assert_close(got, expected, rtol=0, atol=2**-6 * expected.abs().max().item())
    assert_all_fused(handle)


def test_lora_with_the_trainer(tmp_path):
    peft = pytest.importorskip("peft")
    pytest.importorskip("accelerate")
    rows = [{"input_ids": row, "labels": row} for row in tokens(batch=4)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=3, learning_rate=0.5, optim="sgd", use_cpu=True, save_strategy="no"
    )

    def trained(patches):
        model = small_model("qwen3")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
        handle = patch(model) if patches else None
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        return handle, [w for name, w in model.named_parameters() if "lora_B" in name]

    (_, expected), (handle, got) = trained(False), trained(True)
    assert all(weight.abs().max() > 1e-3 for weight in expected)
    torch.testing.assert_close(got, expected)
    assert_all_fused(handle)


@pytest.mark.parametrize("patch_first", [True, False])
def test_weights_that_accelerate_offloads(patch_first):
    accelerate = pytest.importorskip("accelerate")
    model = small_model("qwen3")
    expected = model(tokens()).logits
    handle = patch(model) if patch_first else None
    accelerate.cpu_offload(model, execution_device=torch.device("cpu"))
    handle = handle or patch(model)
    assert model.model.layers[0].self_attn.q_norm.weight.is_meta
    torch.testing.assert_close(model(tokens()).logits, expected)
    report = handle.report["model.layers.0.self_attn"]
    assert report.fused == ("apply_rotary_pos_emb",)
    assert "accelerate" in report.fell_back["q_norm"]


def test_generation_with_a_static_cache(device):
    model, prompts = small_model("qwen3", device), tokens(device)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "cache_implementation": "static"}
    expected = model.generate(prompts, **options, disable_compile=True)
    with patch(model) as handle:
        assert torch.equal(model.generate(prompts, **options, disable_compile=True), expected)
    assert_all_fused(handle)


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text", "olmo2", "llama"])
@torch.no_grad()
def test_a_repeated_step_takes_the_fast_paths(model_type, device):
    model = small_model(model_type, device, torch.bfloat16)
    patch(model)
    first = model(tokens(device, length=1)).logits
    with functions_run() as names:
        again = model(tokens(device, length=1)).logits
    assert torch.equal(again, first)
    assert names.isdisjoint([*HAVE_FAST_PATHS, "normed", "viewed", "rotated", "launch_of"])


@pytest.mark.parametrize("norm", [True, False])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_its_choice_of_norm_and_its_own_weights(clone, norm):
    model = small_model("qwen3", num_hidden_layers=1)
    expected, stock = model(tokens()).logits, own_code(model)
    handle = patch(model, norm=norm)
    twin = clone(model)
    handle.undo()
    assert own_code(model) == stock
    model.model.layers[0].self_attn.q_norm.weight.data.zero_()
    torch.testing.assert_close(twin(tokens()).logits, expected)
    assert own_code(twin) == (set() if norm else {name for name in stock if "norm" in name})
    patch(twin).undo()
    assert own_code(twin) == stock


def test_a_pickle_that_names_no_choice_keeps_its_own_norms():
    module = "transformers.models.qwen3.modeling_qwen3"
    blank = f"cropekit.integrations._variant\n_blank\n(c{module}\nQwen3Attention\ntR."
    model = small_model("qwen3")
    patch(model, norm=False)
    assert type(pickle.loads(blank.encode())) is type(model.model.layers[0].self_attn)


def test_it_compiles_whole_and_trains(device):
    model = small_model("qwen3", device, num_hidden_layers=1).train()
    expected, graphs = gradients(model), []
    handle = patch(model)
    torch.testing.assert_close(gradients(compile_counting(model, graphs)), expected)
    assert len(graphs) == 1
    assert_all_fused(handle)


@torch.no_grad()
def test_a_model_that_has_run_compiled_takes_up_the_patch():
    model, graphs = small_model("qwen3", num_hidden_layers=1), []
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g.code) or g, fullgraph=True)
    for _ in range(2):
        compiled(tokens(), use_cache=False)
    patch(model)
    compiled(tokens(), use_cache=False)
    assert ["ops.ropekit" in graph for graph in graphs] == [False, True]


def test_a_rotation_that_kernels_swaps_in_is_followed():
    model = small_model("qwen3", num_hidden_layers=1)
    wrappers = getattr(model.model.layers[0].self_attn, "_kernel_funcs", None)
    if not wrappers:
        pytest.skip("needs the package kernels")
    handle = patch(model)
    rotated = model(tokens()).logits
    for wrapper in wrappers.values():
        wrapper.forward = types.MethodType(lambda self, q, k, cos, sin: (q, k), wrapper)
    got = model(tokens()).logits
    assert "kernels" in handle.summary()
    handle.undo()
    assert torch.equal(got, model(tokens()).logits) and not torch.allclose(got, rotated)


def _shard_and_compare(rank, store):
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    expected = gradients(small_model("qwen3").train())
    for patch_first in (True, False):
        model = small_model("qwen3").train()
        handle = patch(model) if patch_first else None
        first, second = model.model.layers
        for module in (first, second.self_attn.k_norm, second.self_attn, second, model):
            fully_shard(module, mesh=mesh)
        handle = handle or patch(model)
        torch.testing.assert_close([grad.full_tensor() for grad in gradients(model)], expected)
        assert set(handle.report["model.layers.0.self_attn"].fused) == FUSED
        assert handle.report["model.layers.1.self_attn"].fell_back == {"k_norm": "it has hooks"}
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(torch.__version__ < (2, 8), reason="needs FSDP2 on the CPU")
def test_fsdp2_on_two_processes(tmp_path):
    torch.multiprocessing.spawn(_shard_and_compare, (tmp_path / "store",), nprocs=2)
