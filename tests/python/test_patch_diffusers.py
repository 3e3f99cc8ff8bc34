"""Patched Flux and Wan transformers, small and with random weights."""

import copy
import types

import pytest
import torch

diffusers = pytest.importorskip("diffusers")

from small_models import functions_run, small_model  # noqa: E402

from ropekit.integrations.diffusers import patch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:ropekit has no equivalent")


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    )
    return model, {
        "hidden_states": torch.randn(2, 12, 4),
        "encoder_hidden_states": torch.randn(2, 5, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2),
        "img_ids": torch.cartesian_prod(torch.ones(1), torch.arange(3.0), torch.arange(4.0)),
        "txt_ids": torch.zeros(5, 3),
    }


def wan():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=20,
        in_channels=4,
        out_channels=4,
        text_dim=8,
        freq_dim=8,
        ffn_dim=16,
        num_layers=2,
        rope_max_seq_len=8,
    )
    return model, {
        "hidden_states": torch.randn(2, 4, 3, 4, 6),
        "encoder_hidden_states": torch.randn(2, 5, 8),
        "timestep": torch.rand(2),
    }


@pytest.fixture(params=[flux, wan])
def case(request):
    torch.manual_seed(0)
    return request.param()


def run(model, inputs):
    """The output, and whether the model's own rotation ran."""
    inputs = {name: x.to(model.device, model.dtype) for name, x in inputs.items()}
    with functions_run() as names:
        output = model(**inputs).sample
    return output, "apply_rotary_emb" in names


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_without_the_norms_the_output_keeps_its_bits(case, device, dtype):
    model, inputs = case
    expected, own = run(model.to(device, dtype), inputs)
    assert own
    processors = model.attn_processors
    with patch(model, norm=False) as handle:
        got, own = run(model, inputs)
    assert not own
    assert torch.equal(got, expected)
    assert set(handle.replaced.values()) == {("apply_rotary_emb",)}
    assert model.attn_processors == processors


def test_gradients_are_the_same_under_checkpointing(case, device):
    model, inputs = case
    model.to(device).enable_gradient_checkpointing()

    def gradients():
        loss = run(model, inputs)[0].square().mean()
        return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    expected = gradients()
    patch(model)
    torch.testing.assert_close(gradients(), expected)


def test_a_model_that_shares_the_processor_is_not_affected(case):
    model, inputs = case
    other, processor = copy.deepcopy(model), next(iter(model.attn_processors.values()))
    model.set_attn_processor(processor)
    other.set_attn_processor(processor)
    patch(model)
    assert (run(model, inputs)[1], run(other, inputs)[1]) == (False, True)


def test_a_copy_is_patched_and_independent(case):
    model, inputs = case
    with patch(model):
        twin = copy.deepcopy(model)
    assert (run(model, inputs)[1], run(twin, inputs)[1]) == (True, False)
    patch(twin).undo()
    assert run(twin, inputs)[1]


def test_it_compiles_to_one_graph(case):
    model, inputs = case
    expected, graphs = model(**inputs).sample, []
    patch(model)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    torch.testing.assert_close(compiled(**inputs).sample, expected)
    assert "ops.ropekit" in graphs[0].print_readable(print_output=False)


def test_a_pipeline_has_its_transformers_and_its_text_encoder_patched():
    parts = {"transformer": wan()[0], "transformer_2": wan()[0], "scheduler": None}
    parts["text_encoder"] = small_model("qwen3")
    handle = patch(types.SimpleNamespace(components=parts))
    assert {"transformer.blocks.0.attn1", "transformer_2.blocks.1.attn1"} <= set(handle.replaced)
    assert "text_encoder.model.layers.0.self_attn" in handle.replaced


def test_other_things_are_refused():
    with pytest.raises(ValueError, match="Linear has none"):
        patch(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="or a pipeline, but got str"):
        patch("flux")
