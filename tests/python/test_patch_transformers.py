"""The life of a patched transformers model."""

import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils import parametrize

transformers = pytest.importorskip("transformers")

from small_models import functions_run, small_model, tokens  # noqa: E402
from test_examples import SMOLLM2, load_example  # noqa: E402

from ropekit.integrations.transformers import patch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:ropekit has no equivalent")


def rotates_itself(model):
    with functions_run() as names, torch.no_grad():
        model(tokens(model.device))
    return "rotate_half" in names


def gradients(model):
    model.zero_grad()
    batch = tokens(next(model.parameters()).device)
    model(batch, labels=batch, use_cache=False).loss.backward()
    return [weight.grad for weight in model.parameters()]


def classes(model):
    return [type(module) for module in model.modules()]


def test_the_handle_reports_each_module_and_function():
    handle = patch(small_model("llama"))
    assert handle.replaced == {
        "model.layers.0.self_attn": ("apply_rotary_pos_emb",),
        "model.layers.1.self_attn": ("apply_rotary_pos_emb",),
    }
    assert repr(handle) == "<ropekit patch of apply_rotary_pos_emb in 2 modules>"


def test_undo_gives_back_the_model_as_it_was():
    model = small_model("llama")
    before, text = classes(model), repr(model)
    handle = patch(model)
    assert not rotates_itself(model)
    assert repr(model) == text
    handle.undo()
    assert rotates_itself(model)
    assert classes(model) == before


def test_a_spent_handle_leaves_a_later_patch_alone():
    model = small_model("llama")
    first = patch(model)
    first.undo()
    patch(model)
    first.undo()
    assert not rotates_itself(model)


def test_patching_twice_is_patching_once():
    model = small_model("llama")
    first, once = patch(model), classes(model)
    second = patch(model)
    assert (second.replaced, classes(model)) == (first.replaced, once)
    second.undo()
    assert rotates_itself(model)


def test_blocks_nest_and_end_on_an_exception():
    model = small_model("llama")
    with pytest.raises(KeyError), patch(model):
        with patch(model):
            pass
        assert not rotates_itself(model)
        raise KeyError
    assert rotates_itself(model)


def test_other_models_of_the_same_class_are_not_affected():
    patched, earlier = small_model("llama"), small_model("llama")
    patch(patched)
    models = [patched, earlier, small_model("llama")] * 4
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(rotates_itself, models)) == [False, True, True] * 4


def test_a_model_without_a_rotation_is_refused_unchanged():
    model = small_model("gpt2")
    before = classes(model)
    with pytest.raises(ValueError, match="GPT2LMHeadModel has none"):
        patch(model)
    assert classes(model) == before
    with pytest.raises(TypeError, match="Module, but got str"):
        patch("gpt2")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(clone):
    model = small_model("llama")
    handle = patch(model)
    twin = clone(model)
    handle.undo()
    expected = model(tokens()).logits
    model.model.layers[0].self_attn.q_proj.weight.data.zero_()
    assert not rotates_itself(twin)
    assert torch.equal(twin(tokens()).logits, expected)
    patch(twin).undo()
    assert classes(twin) == classes(model)


def test_a_saved_model_and_its_attention_outputs_are_the_usual_ones(tmp_path):
    model = small_model("llama")
    model.set_attn_implementation("eager")
    patch(model)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="eager"
    )
    assert rotates_itself(loaded)
    got, expected = (m(tokens(), output_attentions=True).attentions for m in (model, loaded))
    assert len(got) == 2
    torch.testing.assert_close(got, expected)


def add_hook(module, calls):
    """Wraps `forward` on the instance, in the way that accelerate's device hooks do."""

    def hooked(module, *args, **kwargs):
        calls.append(module)
        return module._old_forward(*args, **kwargs)

    module._old_forward = module.forward
    module.forward = functools.update_wrapper(functools.partial(hooked, module), module.forward)


@pytest.mark.parametrize("hook_first", [True, False])
def test_hooks_that_wrap_forward_survive_patch_and_undo(hook_first):
    model, calls = small_model("llama"), []
    handle = None if hook_first else patch(model)
    for layer in model.model.layers:
        add_hook(layer.self_attn, calls)
    handle = handle or patch(model)
    assert not rotates_itself(model)
    handle.undo()
    assert rotates_itself(model)
    assert len(calls) == 4


def test_a_module_whose_forward_is_out_of_reach_is_not_reported():
    model = small_model("llama")
    attention = model.model.layers[0].self_attn
    attention.forward = functools.partial(attention.forward)
    assert list(patch(model).replaced) == ["model.layers.1.self_attn"]


def test_undo_keeps_a_class_that_was_derived_from_the_patched_one():
    model = small_model("llama")
    handle = patch(model)
    attention = model.model.layers[0].self_attn
    attention.gain = torch.nn.Parameter(torch.zeros(1))
    parametrize.register_parametrization(attention, "gain", torch.nn.Sigmoid())
    handle.undo()
    assert attention.gain == 0.5
    del model.model.layers[1]
    assert rotates_itself(model)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients_are_the_same_with_and_without_checkpointing(device, reentrant):
    model = small_model("llama", device).train()
    expected = gradients(model)
    patch(model)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with functions_run() as names:
        torch.testing.assert_close(gradients(model), expected)
    assert "rotate_half" not in names


def test_autocast_gives_the_same_bits(device):
    model = small_model("llama", device)
    with torch.autocast(device, torch.bfloat16):
        expected = model(tokens(device)).logits
        patch(model)
        assert torch.equal(model(tokens(device)).logits, expected)


def test_the_model_can_be_cast_and_moved_after_the_patch(device):
    model, other = small_model("llama"), small_model("llama").to(device, torch.bfloat16)
    patch(model)
    model(tokens())
    model.to(device, torch.bfloat16)
    assert torch.equal(model(tokens(device)).logits, other(tokens(device)).logits)


def test_generation_with_padding_and_a_cache_gives_the_same_tokens(device):
    model, prompts = small_model("llama", device), tokens(device)
    prompts[0, :4] = 0
    options = {"attention_mask": (prompts != 0).long(), "max_new_tokens": 8, "min_new_tokens": 8}
    expected = model.generate(prompts, **options)
    with patch(model), torch.inference_mode():
        assert torch.equal(model.generate(prompts, **options), expected)


def compile_counting(model, graphs, **options):
    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        graphs.append(graph.print_readable(print_output=False))  # not before: tracing may restart
        return compiled

    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=True, **options)


def test_a_patched_model_compiles_whole_and_trains(device):
    # No other test uses this head size, so its probe runs during the compilation.
    model = small_model("llama", device, head_dim=24, num_hidden_layers=1).train()
    expected, graphs = gradients(model), []
    patch(model)
    torch.testing.assert_close(gradients(compile_counting(model, graphs)), expected)
    (graph,) = graphs
    assert "ops.ropekit" in graph


@pytest.mark.parametrize("model_type", ["llama", pytest.param("glm4", marks=pytest.mark.slow)])
@torch.no_grad()
def test_one_compiled_graph_serves_every_length(device, model_type):
    model = small_model(model_type, device).model
    attention, graphs = model.layers[0].self_attn, []
    reference = copy.deepcopy(attention)
    patch(model)
    compiled = compile_counting(attention, graphs, dynamic=True)
    for length in (11, 5, 2, 40):
        x = torch.randn(3, length, 64, device=device)
        tables = model.rotary_emb(x, torch.arange(length, device=device)[None])
        torch.testing.assert_close(compiled(x, tables, None)[0], reference(x, tables, None)[0])
    (graph,) = graphs
    assert "ops.ropekit" in graph


def test_export_traces_the_patched_model():
    model = small_model("llama", head_dim=40, num_hidden_layers=1)
    expected = model(tokens()).logits
    patch(model)
    program = torch.export.export(model, (tokens(),), {"use_cache": False})
    assert "ops.ropekit" in program.graph_module.code
    torch.testing.assert_close(program.module()(tokens(), use_cache=False).logits, expected)


@pytest.fixture(scope="module")
def smollm2():
    if not load_example("smollm2").is_available(SMOLLM2):
        pytest.skip(f"{SMOLLM2} can't be downloaded")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(SMOLLM2)


def test_smollm2_generates_the_same_tokens(smollm2, device):
    model, tokenizer = smollm2
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    generate = functools.partial(
        model.to(device).generate, **prompt.to(device), max_new_tokens=8, do_sample=False
    )
    expected = generate()
    with patch(model) as handle:
        assert torch.equal(generate(), expected)
    assert len(handle.replaced) == 30
    assert "Paris" in tokenizer.decode(expected[0])


def test_smollm2_fine_tunes_to_the_same_losses(smollm2, device):
    model, tokenizer = smollm2
    batch = tokenizer("Ropekit turns pairs of channels.", return_tensors="pt").input_ids.to(device)
    # These weights learn only through the rotation's backward pass.
    for name, weight in model.to(device).named_parameters():
        weight.requires_grad_("q_proj" in name or "k_proj" in name)
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def fine_tune():
        start, losses = [weight.detach().clone() for weight in weights], []
        optimizer = torch.optim.SGD(weights, lr=0.05)
        for _ in range(3):
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        for weight, value in zip(weights, start, strict=True):
            weight.data.copy_(value)
        return losses

    expected = fine_tune()
    with patch(model):
        assert fine_tune() == pytest.approx(expected, rel=1e-5)
    assert expected[-1] < expected[0] - 0.1
