"""Every function in ropekit.compat has its derivatives, and shows up in every trace."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from vendor_cases import CALLS, FUNCTIONS
from vendor_reference import random, rotate

from ropekit.compat import aiter, ascend, cambricon

ON_THE_CPU = pytest.mark.parametrize("device", ["cpu"])  # tracing is the same on any device


@pytest.fixture(params=FUNCTIONS)
def call(request, device):
    torch.manual_seed(0)
    return CALLS[request.param](device)


def exact(tensors):
    return [tensor.detach().cpu().double() for tensor in tensors]


def others(tensors):
    return [random(*tensor.shape, device=tensor.device) for tensor in tensors]


def assert_close(got, expected):
    """Within float32's rounding of sums of up to some hundred terms."""
    assert len(got) == len(expected)
    for value, wanted in zip(exact(got), exact(expected), strict=True):
        torch.testing.assert_close(
            value, wanted, rtol=0, atol=1e-5 * (1 + wanted.abs().max().item())
        )


def loss_of(function):
    return lambda *floats: sum(y.sin().sum() for y in function(*floats))


def gradients(function, floats, learned=None):
    floats = [x.detach().requires_grad_(learned in (None, i)) for i, x in enumerate(floats)]
    return torch.autograd.grad(loss_of(function)(*floats), [x for x in floats if x.requires_grad])


def assert_agrees(measure, call, *extra):
    """`measure` takes a function, and lists of tensors that are shaped like its arguments."""
    lists = call.floats, *extra
    assert_close(measure(call.run, *lists), measure(call.reference, *map(exact, lists)))


def test_the_gradient_of_each_argument_alone(call):
    expected = gradients(call.reference, exact(call.floats))
    for index, wanted in enumerate(expected):
        assert_close(gradients(call.run, call.floats, learned=index), [wanted])


def test_double_backward(call):
    def second(function, floats, directions):
        floats = [x.detach().requires_grad_() for x in floats]
        first = torch.autograd.grad(loss_of(function)(*floats), floats, create_graph=True)
        return torch.autograd.grad(first, floats, directions)

    assert_agrees(second, call, others(call.floats))


def test_forward_mode(call):
    directions = others(call.floats)
    with torch.no_grad(), forward_ad.dual_level():
        results = call.run(*map(forward_ad.make_dual, call.floats, directions))
        tangents = [forward_ad.unpack_dual(y).tangent for y in results]
    wanted = torch.func.jvp(call.reference, tuple(exact(call.floats)), tuple(exact(directions)))[1]
    assert_close(tangents, wanted)


def test_torch_func(call):
    def transformed(function, floats, directions):
        gradient = torch.func.grad(loss_of(function), tuple(range(len(floats))))
        first, second = torch.func.jvp(gradient, tuple(floats), tuple(directions))
        samples = [torch.stack(pair) for pair in zip(floats, directions, strict=True)]
        return [*first, *second, *torch.func.vmap(function)(*samples)]

    assert_agrees(transformed, call, others(call.floats))


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *floats):
        return tuple(self.function(*floats))


TRACERS = {
    "make_fx": lambda model, floats: make_fx(model)(*floats),
    "jit": lambda model, floats: torch.jit.trace(model, floats, check_trace=False),
    "export": lambda model, floats: torch.export.export(model, floats).module(),
    "compile": lambda model, floats: torch.compile(model, backend="aot_eager", fullgraph=True),
}


@pytest.mark.filterwarnings("ignore:Converting a tensor to a Python", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", TRACERS)
@ON_THE_CPU
def test_a_trace_computes_the_gradients_of_other_values(call, tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    torch.compiler.reset()
    traced = TRACERS[tracer](Model(call.run), tuple(call.floats))
    floats = others(call.floats)
    if tracer == "export" and torch.__version__ < (2, 6):
        # It turns every write into aten::copy, which has no derivative.
        return assert_close(list(traced(*floats)), list(call.reference(*exact(floats))))
    assert_close(gradients(traced, floats), gradients(call.reference, exact(floats)))


@ON_THE_CPU
def test_meta_tensors_give_shapes(call, request):
    on_meta = CALLS[request.node.callspec.params["call"]]("meta")
    results = on_meta.run(*on_meta.floats)
    assert [(y.shape, y.is_meta) for y in results] == [
        (y.shape, True) for y in call.run(*call.floats)
    ]


@ON_THE_CPU
def test_a_compiled_write_has_dynamic_lengths_and_keeps_the_old_values_for_its_gradients(device):
    """Inductor overwrites a graph's input, and drops copies that it takes for needless."""

    def step(x, y, cos, sin, scalar, ids):
        cambricon.apply_glm6b_rotary(x, sin, cos, ids, False)
        ascend.muls(y, scalar, out=y)
        return x, y

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for tokens in (5, 7):
        floats = [
            random(*s, device=device) for s in [(tokens, 3, 8), (tokens,), (9, 4), (9, 4), ()]
        ]
        ids = torch.randint(9, (2, tokens), device=device)

        def through(function, ids=ids):
            return lambda x, y, *rest: function(x.clone(), y.clone(), *rest, ids)

        with torch._dynamo.config.patch(error_on_recompile=tokens == 7):
            assert_close(gradients(through(compiled), floats), gradients(through(step), floats))
    # A write to a tensor that needs no gradient stays in the graph, unseen by the version check.
    assert_close(gradients(through(compiled), floats, 4), gradients(through(step), floats, 4))


def test_an_output_may_be_another_view_of_its_input_beside_learned_tables(device):
    def run(qkv, cos, sin):
        qkv = qkv.clone()
        aiter.rope_cached_fwd_impl(qkv[:, :, :2], qkv[:, :, :2], cos, sin, 0, False, False)
        return [qkv]

    def reference(qkv, cos, sin):
        return [torch.cat([rotate(qkv[:, :, :2], cos, sin, False), qkv[:, :, 2:]], 2)]

    floats = [random(*shape, device=device) for shape in [(3, 2, 4, 8), (3, 1, 1, 8), (3, 1, 1, 8)]]
    assert_close(gradients(run, floats), gradients(reference, exact(floats)))


def test_a_compiled_muls_takes_a_changing_scalar():
    compiled = torch.compile(ascend.muls, backend="aot_eager", fullgraph=True)
    x = torch.arange(5.0)
    for scalar in (0.5, 0.25, 2, 3):
        assert compiled(x, scalar).tolist() == [value * scalar for value in range(5)]


def test_a_slice_of_freed_storage_and_a_jagged_tensor_are_refused(device):
    x, freqs = random(3, 2, 1, 8, device=device), random(3, 1, 1, 8, device=device)
    jagged = torch.nested.nested_tensor([x[0], x[1, :1]], layout=torch.jagged)
    with pytest.raises(TypeError, match="input is a jagged"):
        aiter.rope_fwd(jagged, freqs, 0, False, False)
    part = x[1:]
    x.untyped_storage().resize_(0)
    with pytest.raises((TypeError, ValueError), match="storage"):
        aiter.rope_fwd_inplace(part, freqs, 0, False, False)


def test_a_complex_muls_has_a_gradient(device):
    x = torch.tensor([3 + 4j], device=device, requires_grad=True)
    scalar = torch.nn.Parameter(torch.tensor([2.0], device=device))
    ascend.muls(x, scalar).abs().sum().backward()
    torch.testing.assert_close([x.grad.item(), scalar.grad.item()], [1.2 + 1.6j, 5.0])


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda leaf: leaf, "leaf .* pass a clone"),
        (lambda leaf: leaf[:], "leaf .* pass a clone"),
        (lambda leaf: torch.stack([leaf, leaf]).unbind()[0], "take it by indexing or slicing"),
    ],
)
def test_a_write_that_autograd_forbids_is_refused_before_any_write(make, message, in_place, device):
    x, y = torch.ones(1, 1, 1, 4, device=device), torch.ones(1, 1, 1, 4, device=device)
    y = make(y.requires_grad_())
    inputs = (x, y) if in_place else (x.clone(), y.clone())
    freqs = torch.ones(1, 1, 1, 4, device=device)
    with pytest.raises(ValueError, match=message):
        aiter.rope_2c_fwd_impl(x, y, *inputs, freqs, 0, False, False)
    assert (x == 1).all() and (y == 1).all()
    with torch.no_grad():
        aiter.rope_2c_fwd_impl(x, y, *inputs, freqs, 0, False, False)
    assert not (y == 1).any()


def test_numpy_tables_serve_a_gradient_but_numpy_results_cannot():
    x, freqs = random(3, 2, 1, 8), random(3, 1, 1, 8)
    got = gradients(lambda x: [aiter.rope_fwd(x, freqs.numpy(), 0, False, False)], [x])
    assert_close(got, gradients(lambda x: [rotate(x, freqs.cos(), freqs.sin(), False)], [x]))
    with pytest.raises(ValueError, match=r"output must be a PyTorch tensor .* ndarray"):
        aiter.rope_fwd_impl(np.empty(x.shape, "f"), x.requires_grad_(), freqs, 0, False, False)
