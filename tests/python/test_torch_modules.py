"""A Norm of torch.nn modules, which it reads at each call."""

import copy
import pickle

import pytest
import torch
from torch_cases import NormedAttention, assert_same, randn, rotate_half

import ropekit

ROPE = ropekit.Rope(8)


def assert_agrees_with_its_modules(model, function, x):
    found, wanted = function(x), model.reference(x)
    assert_same(found, wanted)
    parameters = list(model.parameters())
    assert_same(*(torch.autograd.grad(y, parameters, wanted) for y in (found, wanted)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shape": 16},
        {"shape": (2, 8)},
        {"eps": None},
        {"elementwise_affine": False},
        {"elementwise_affine": False, "shape": 16},
        {"module": torch.nn.LayerNorm},
        {"module": torch.nn.LayerNorm, "shape": (2, 8)},
        {"module": torch.nn.LayerNorm, "bias": False},
        {"module": torch.nn.LayerNorm, "elementwise_affine": False},
    ],
)
def test_a_module_means_what_it_computes(options, device):
    model = NormedAttention(**options).to(device)
    assert_agrees_with_its_modules(model, model, randn(3, 16, device=device))


@pytest.mark.parametrize("options", [{}, {"elementwise_affine": False, "shape": 16}])
def test_layer_norm_modules_are_compiled_and_exported(options, device):
    torch.compiler.reset()
    model = NormedAttention(module=torch.nn.LayerNorm, **options).to(device)
    x = randn(3, 16, device=device)
    function = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_agrees_with_its_modules(model, function, x)
    assert_same(torch.export.export(model, (x,), strict=False).module()(x), model.reference(x))


def test_modules_without_weights_may_span_different_values():
    modules = [torch.nn.LayerNorm(size, 0.01, elementwise_affine=False) for size in (16, 8)]
    x = randn(3, 2, 8)
    normed = modules[0](x.flatten(1)).view_as(x), modules[1](x)
    found = ROPE(x, x, layout="thd", norm=ropekit.Norm(*modules))
    assert_same(found, tuple(rotate_half(y, torch.arange(3)) for y in normed))
    with pytest.raises(ValueError, match=r"q_weight must have shape .* but has \[16\]"):
        ROPE(randn(3, 4, 8), layout="thd", norm=ropekit.Norm(modules[0]))


def test_modules_may_span_the_heads_where_k_has_only_one():
    modules = [torch.nn.RMSNorm(size, 0.01, dtype=torch.float64) for size in (16, 8)]
    q, k = randn(3, 2, 8), randn(3, 1, 8)
    found = ROPE(q, k, layout="thd", norm=ropekit.Norm(*modules, over="heads"))
    normed = modules[0](q.flatten(1)).view_as(q), modules[1](k)
    assert_same(found, tuple(rotate_half(y, torch.arange(3)) for y in normed))


def test_a_module_may_normalise_the_unrotated_channels_of_k_alone():
    module, q, k = NormedAttention(shape=12).k_norm, randn(3, 2, 10), randn(3, 1, 20)
    norm = ropekit.Norm(None, module, over="unrotated")
    found = ropekit.Rope(8, rotary_offset=-8)(q, k, layout="thd", norm=norm)
    ends = [rotate_half(x[..., -8:], torch.arange(3)) for x in (q, k)]
    assert_same(found[0], torch.cat((q[..., :2], ends[0]), -1))
    assert_same(found[1], torch.cat((module(k[..., :12]), ends[1]), -1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_default_eps_is_the_modules_own(dtype, device):
    module = torch.nn.RMSNorm(8, device=device, dtype=dtype)
    x = torch.full((1, 2, 8), 1e-2, device=device, dtype=dtype)
    found = ROPE(x, layout="thd", norm=ropekit.Norm(module))
    torch.testing.assert_close(found, module(x), rtol=4 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("compiles", [False, True])
def test_replaced_weights_and_eps_are_read(compiles, device):
    torch.compiler.reset()
    model, x = NormedAttention().to(device), randn(3, 16, device=device)
    function = torch.compile(model, fullgraph=True, backend="aot_eager") if compiles else model
    function(x)
    model.load_state_dict(NormedAttention().to(device).state_dict(), assign=True)
    model.q_norm.eps = model.k_norm.eps = 0.5
    if torch.__version__ < (2, 5):  # whose compiled code keeps any module's old parameters
        torch.compiler.reset()
    assert_agrees_with_its_modules(model, function, x)


def test_copies_and_exported_programs_use_their_own_weights():
    model, x = NormedAttention(), randn(3, 16)
    assert_same(torch.export.export(model, (x,), strict=False).module()(x), model.reference(x))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.nn.init.normal_(other.q_norm.weight)
        assert_agrees_with_its_modules(other, other, x)


def test_a_module_may_stand_beside_an_array_with_its_eps():
    module, x, weight = NormedAttention().q_norm, randn(3, 2, 8), randn(8)
    found = ROPE(x, x, layout="thd", norm=ropekit.Norm(module, weight, eps=0.01, over="head"))
    normed = module(x), torch.nn.functional.rms_norm(x, (8,), weight, eps=0.01)
    assert_same(found, tuple(rotate_half(y, torch.arange(3)) for y in normed))


class Gemma(torch.nn.RMSNorm):
    pass


RMS, LAYER = torch.nn.RMSNorm(8, 0.01), torch.nn.LayerNorm(8, 0.01)


@pytest.mark.parametrize(
    ("error", "words", "weights", "options"),
    [
        (TypeError, "exactly a torch.nn.RMSNorm.* got Gemma", (RMS, Gemma(8, 0.01)), {}),
        (ValueError, "one kind, 'layer', but .*k_weight has 'rms'", (LAYER, RMS), {}),
        (ValueError, "one kind, 'layer', but .*q_weight has 'rms'", (RMS, RMS), {"kind": "layer"}),
        (ValueError, "one kind, 'rms', but .*q_weight has 'layer'", (LAYER, 1), {"eps": 0.01}),
        (ValueError, "k_bias must not be given", (LAYER, LAYER), {"k_bias": torch.ones(8)}),
        (ValueError, "must normalise the 0 unrotated", (None, RMS), {"over": "unrotated"}),
        (TypeError, "needs eps, since k_weight", (RMS, torch.ones(8)), {}),
        (ValueError, "one eps, 0.01, but .*k_weight has 0.1", (RMS, torch.nn.RMSNorm(8, 0.1)), {}),
        (ValueError, "one eps, 0.5, but .*q_weight has 0.01", (RMS, RMS), {"eps": 0.5}),
        (ValueError, "weight_offset must be 0", (RMS, RMS), {"weight_offset": 1.0}),
        (ValueError, "over must be 'head'", (RMS, RMS), {"over": "heads"}),
        (ValueError, "k_weight must be given", (RMS,), {}),
    ],
)
def test_a_norm_that_its_modules_would_not_compute_is_refused(error, words, weights, options):
    with pytest.raises(error, match=words):
        ROPE(*torch.ones(2, 3, 2, 8), layout="thd", norm=ropekit.Norm(*weights, **options))
