"""Gradients of eager calls, and what autograd must notice or refuse."""

import functools

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint
from torch_cases import (
    CASES,
    IN_PLACE_CASES,
    STAGE_CASES,
    assert_same,
    randn,
    results_and_gradients,
    rotate_half,
)

import ropekit

ROPE = ropekit.Rope(8)


def steps(device, count=3):
    return torch.arange(count, device=device)


@pytest.mark.parametrize(
    ("name", "inplace"),
    [(name, False) for name in CASES] + [(name, True) for name in IN_PLACE_CASES],
)
def test_gradients_are_those_of_the_separate_steps(name, inplace, device):
    case = CASES[name]
    inputs = case.inputs(device)
    assert_same(
        results_and_gradients(case.function(device, inplace=inplace), inputs),
        results_and_gradients(case.reference, inputs),
    )


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "name", ["heads of two sizes", "rope, norm", "norm with padding", *STAGE_CASES[:2]]
)
def test_any_one_input_may_be_alone_in_needing_a_gradient(name, inplace, device):
    case = CASES[name]
    for chosen in case.inputs(device):
        inputs = {key: x.requires_grad_(key == chosen) for key, x in case.inputs(device).items()}
        function = case.function(device, inplace=inplace)
        assert_same(
            results_and_gradients(function, inputs), results_and_gradients(case.reference, inputs)
        )
        assert [y.requires_grad for y in function(**inputs)] == [
            y.requires_grad for y in case.reference(**inputs)
        ]


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(
    "name", ["heads of two sizes", "rope, norm", "norm across heads", "latent"]
)
def test_either_result_may_go_unused(name, side, device):
    case = CASES[name]
    inputs = case.inputs(device)
    assert_same(
        results_and_gradients(case.function(device), inputs, [side]),
        results_and_gradients(case.reference, inputs, [side]),
    )


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "adjoint in blocks",
        "rope",
        "rope, norm",
        "norm with padding",
        "joined heads, norm across",
        "heads first, weight per head",
    ],
)
def test_first_and_second_derivatives_match_finite_differences(name, inplace, device):
    inputs = CASES[name].inputs(device)
    call = CASES[name].function(device, inplace=inplace)

    def function(*tensors):
        return call(**dict(zip(inputs, tensors, strict=True)))

    # On a GPU, index_add sums a learned table's gradient in no fixed order.
    options = {"fast_mode": True, "nondet_tol": 1e-12}
    assert gradcheck(function, tuple(inputs.values()), check_forward_ad=True, **options)
    assert gradgradcheck(function, tuple(inputs.values()), check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_eager_rounding_gives_the_bits_of_pytorchs_backward_pass(dtype, device):
    x = randn(5, 2, 8, device=device, dtype=dtype, grad=True)
    cos, sin, grad = (randn(5, heads, 8, device=device, dtype=dtype) for heads in (1, 1, 2))
    expected = x * cos + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin
    actual = ropekit.apply(x, cos=cos[:, 0], sin=sin[:, 0], rounding="eager", layout="thd")
    assert torch.equal(
        torch.autograd.grad(actual, x, grad)[0], torch.autograd.grad(expected, x, grad)[0]
    )


def test_gradients_have_their_inputs_types_in_mixed_precision(device):
    case = CASES["norm across heads"]
    types = {"q": torch.bfloat16, "k": torch.bfloat16, "q_weight": torch.float16}
    inputs = {
        name: x.detach().to(types.get(name, torch.float32)).requires_grad_()
        for name, x in case.inputs(device).items()
    }
    exact = {name: x.detach().double().requires_grad_() for name, x in inputs.items()}
    grads = [torch.randn_like(inputs[name]) for name in "qk"]
    actual = torch.autograd.grad(case.function(device)(**inputs), list(inputs.values()), grads)
    expected = torch.autograd.grad(
        case.reference(**exact), list(exact.values()), [g.double() for g in grads]
    )
    for got, want, x in zip(actual, expected, inputs.values(), strict=True):
        assert got.dtype == x.dtype
        torch.testing.assert_close(got.double(), want, rtol=torch.finfo(x.dtype).eps, atol=1e-5)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_shared_zero_stride_gradient_is_left_alone_through_two_passes(reentrant, device):
    def loss(rotate, x):
        y = x.exp()
        return rotate(y).sum() + y.sum()

    rope = functools.partial(ROPE, layout="thd")

    x = randn(3, 2, 8, device=device, grad=True)
    (expected,) = torch.autograd.grad(loss(lambda y: rotate_half(y, steps(device)), x), x)
    total = (
        loss(rope, x) if reentrant is None else checkpoint(loss, rope, x, use_reentrant=reentrant)
    )
    one = torch.ones_like(total)
    total.backward(one, retain_graph=True)
    total.backward(one)
    assert_same(x.grad, 2 * expected)
    assert one == 1


def test_the_norms_backward_pass_takes_a_zero_stride_gradient(device):
    case = CASES["rope, norm"]
    inputs = case.inputs(device)
    actual, expected = (
        torch.autograd.grad(sum(y.sum() for y in function(**inputs)), list(inputs.values()))
        for function in (case.function(device), case.reference)
    )
    assert_same(actual, expected)


def test_gradients_without_memory_or_lazily_negated_are_understood(device):
    x = randn(3, 2, 8, device=device, grad=True)
    (
        torch.cat((x, ROPE(x, layout="thd"))).sgn().sum() + x.sum()
    ).backward()  # sgn's gradient has no memory
    assert_same(x.grad, torch.ones_like(x))
    negated = torch.complex(x, x).detach().conj().imag
    assert negated.is_neg()
    assert_same(
        torch.autograd.grad(ROPE(x, layout="thd"), x, negated)[0], rotate_half(-x, -steps(device))
    )


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function()
    return {x.data_ptr() for x in saved}


def test_a_rotation_saves_no_activations_and_a_norm_only_its_inputs(device):
    q, k = (randn(3, 2, 8, device=device, grad=True) * 1 for _ in "qk")
    cos, sin, weight, positions = (
        *randn(2, 3, 8, device=device),
        randn(8, device=device),
        steps(device),
    )
    assert saved_by(lambda: ROPE(q, k, layout="thd")) == set()
    assert saved_by(lambda: ROPE(q, k, positions=positions, inplace=True)) == {positions.data_ptr()}
    assert saved_by(lambda: ropekit.apply(q, k, cos=cos, sin=sin, layout="thd")) == {
        cos.data_ptr(),
        sin.data_ptr(),
    }
    norm = ropekit.Norm(weight, weight, eps=1e-6)
    assert saved_by(lambda: ROPE(q, k, norm=norm, layout="thd")) == {
        x.data_ptr() for x in (q, k, weight)
    }


def test_the_norms_backward_pass_is_one_fused_call(device, monkeypatch):
    calls = []
    fused = ropekit._core.norm_backward
    monkeypatch.setattr(ropekit._core, "norm_backward", lambda *a: calls.append(a) or fused(*a))
    case = CASES["rope, norm"]
    results_and_gradients(case.function(device), case.inputs(device))
    assert len(calls) == 1


def test_slices_of_packed_qkv_are_rotated_in_place_with_gradients(device):
    x = randn(3, 5, 8, device=device, grad=True)
    qkv = x * 2
    q, k = qkv[:, :2], qkv[:, 2:4]
    results = ROPE(q, k, inplace=True, layout="thd")
    assert results[0] is q
    assert results[1] is k
    expected = torch.cat((rotate_half(x[:, :4] * 2, steps(device)), x[:, 4:] * 2), 1)
    assert_same(qkv, expected)
    grad = torch.randn_like(x)
    assert_same(torch.autograd.grad(qkv, x, grad), torch.autograd.grad(expected, x, grad))


WRITES = {
    "in place": lambda x, slots: ROPE(x[0], inplace=True, layout="thd"),
    "in place, as k": lambda x, slots: ROPE(x[0].clone(), x[0], inplace=True, layout="thd"),
    "out": lambda x, slots: ROPE(x[0].clone(), out=x[0], layout="thd"),
    "store": lambda x, slots: ROPE(x[0].clone(), x[0].clone(), store=ropekit.Store(x, slots)),
    "shift": lambda x, slots: ROPE.shift(x, slots, 1),
}


@pytest.mark.parametrize("in_mode", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_autograd_notices_a_write_to_a_tensor_that_it_saved(write, in_mode, device):
    weight, x = randn(8, device=device, grad=True), randn(1, 3, 2, 8, device=device)
    loss = (weight * x).sum()
    with torch.device(device) if in_mode else torch.enable_grad():
        WRITES[write](x, steps(device))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autograd_notices_an_in_place_call_on_a_saved_result(device):
    y = randn(3, 2, 8, device=device, grad=True).exp()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ROPE(y, inplace=True, layout="thd").sum().backward()


def test_autograd_notices_positions_that_change_before_the_backward_pass(device):
    positions = steps(device)
    y = ROPE(randn(3, 2, 8, device=device, grad=True), positions=positions)
    positions += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_numpy_positions_may_change_before_the_backward_pass():
    x, positions = randn(3, 2, 8, grad=True), np.arange(3)
    y = ROPE(x, positions=positions[::-1], offsets=np.int64(1))
    positions += 5
    y.backward(torch.ones_like(y))
    assert_same(x.grad, rotate_half(torch.ones_like(x), -torch.tensor([3, 2, 1])))


def test_numpy_data_is_refused_beside_a_table_that_needs_a_gradient():
    with pytest.raises(TypeError, match="q must be a PyTorch tensor"):
        ropekit.apply(np.ones((3, 2, 8)), angles=randn(3, 8, grad=True), layout="thd")


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda x: x, "k is a leaf"),
        (lambda x: x[:, :1], "k is a leaf"),
        (lambda x: (x * 1).chunk(2, 1)[0], "take it by slicing"),
        (lambda x: (x * 1)[:, :1].expand(3, 2, 8), "overlap|stride"),
    ],
)
@pytest.mark.parametrize("in_mode", [False, True])
def test_a_refused_in_place_call_changes_neither_memory_nor_history(view, message, in_mode, device):
    x = randn(3, 2, 8, device=device, grad=True)
    q, k = x * 1, view(x)
    before, history = (q.clone(), k.clone()), q.grad_fn
    mode = torch.device(device) if in_mode else torch.enable_grad()
    with mode, pytest.raises(ValueError, match=message):
        ROPE(q, k, inplace=True, layout="thd")
    assert_same((q, k), before)
    assert q.grad_fn is history


def test_a_parameter_is_an_ordinary_leaf(device):
    parameter = torch.nn.Parameter(randn(3, 2, 8, device=device))
    expected = rotate_half(parameter, steps(device))
    assert type(ROPE(parameter, layout="thd")) is torch.Tensor
    assert ROPE(parameter, layout="thd").requires_grad
    with torch.no_grad():
        assert not ROPE(parameter, layout="thd").requires_grad
        ROPE(parameter, inplace=True, layout="thd")
    assert_same(parameter.data, expected)
    assert parameter._version == 1


def test_inference_tensors_work_but_are_never_saved(device):
    with torch.inference_mode():
        x, positions = randn(3, 2, 8, device=device), steps(device)
        expected = rotate_half(x, positions)
        assert_same(ROPE(x, positions=positions, inplace=True), expected)
    y = randn(3, 2, 8, device=device, grad=True) * 1
    before = y.clone()
    with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
        ROPE(y, positions=positions)
    with pytest.raises(ValueError, match="positions is an inference tensor"):
        ROPE(y, positions=positions, inplace=True)
    assert_same(y, before)


WITHOUT_DERIVATIVE = {
    "out": lambda x, at: ROPE(x[0], out=torch.empty_like(x[0]), layout="thd"),
    "store": lambda x, at: ROPE(x[0], x[0], store=ropekit.Store(torch.empty_like(x), at)),
    "shift": lambda x, at: ROPE.shift(x, at, 1),
    "positions": lambda x, at: ROPE(x[0].detach(), positions=x[0, :, 0, 0]),
    "tables": lambda x, at: ROPE.tables(x[0, :, 0, 0]),
}


@pytest.mark.parametrize("in_mode", [False, True])
@pytest.mark.parametrize("name", WITHOUT_DERIVATIVE)
def test_a_gradient_that_cannot_be_given_is_refused_and_not_dropped(name, in_mode, device):
    x = randn(1, 3, 2, 8, device=device, grad=True) * 1
    with torch.device(device) if in_mode else torch.enable_grad():
        with pytest.raises(ValueError, match=f"^{name}.*(derivative|gradient)"):
            WITHOUT_DERIVATIVE[name](x, steps(device))
        with torch.no_grad():
            WITHOUT_DERIVATIVE[name](x, steps(device))


def test_learned_frequencies_and_an_adjoint_norm_are_refused(device):
    with pytest.raises(ValueError, match=r"inv_freq.*gradient"):
        ropekit.Rope(8, inv_freq=randn(4, device=device, grad=True))
    norm = ropekit.Norm(randn(8, device=device, grad=True), eps=1e-6)
    with pytest.raises(ValueError, match="adjoint cannot be combined with norm"):
        ROPE(randn(3, 2, 8, device=device), norm=norm, adjoint=True, layout="thd")


def test_the_backward_pass_keeps_axes_and_the_sequence_length(device):
    scaling = {"rope_type": "dynamic", "factor": 2.0, "max_position_embeddings": 4}
    rope = ropekit.Rope(8, scaling=scaling, axes=[0, 1, 1, 0])
    positions = torch.tensor([[1.5, 2, 7], [9, 0, 3]], device=device)
    x = randn(3, 2, 8, device=device, grad=True)
    assert gradcheck(lambda x: rope(x, positions=positions, seq_len=64), x, fast_mode=True)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_length_in_a_tensor_may_change_before_the_backward_pass(inplace):
    scaling = {"rope_type": "dynamic", "factor": 2.0, "max_position_embeddings": 4}
    rope, x, length = ropekit.Rope(8, scaling=scaling), randn(3, 2, 8, grad=True), torch.tensor(16)
    y = rope(x.clone(), layout="thd", seq_len=length, inplace=inplace)
    length += 100
    # A rotation keeps lengths, so this is the gradient of |x|^2 / 2.
    y.backward(y.detach())
    assert_same(x.grad, x.detach())


def test_no_tokens_give_zero_gradients(device):
    x, weight, angles = (
        randn(*shape, device=device, grad=True) for shape in ((0, 2, 8), (8,), (3, 8))
    )
    ropekit.apply(
        x, angles=angles, norm=ropekit.Norm(weight, eps=1e-6), layout="thd"
    ).sum().backward()
    assert x.grad.shape == x.shape
    assert_same((weight.grad, angles.grad), (torch.zeros_like(weight), torch.zeros_like(angles)))


def test_numpy_tables_in_bfloat16_serve_a_tensor_that_requires_a_gradient():
    q = torch.ones(1, 1, 2, requires_grad=True)
    cos, sin = np.full((1, 1), 0.5, "bfloat16"), np.full((1, 1), 0.25, "bfloat16")
    result = ropekit.apply(q, cos=cos, sin=sin, rotary_dim=2, layout="thd")
    result.sum().backward()
    assert (result.tolist(), q.grad.tolist()) == ([[[0.25, 0.75]]], [[[0.75, 0.25]]])
