"""The RMS norm before the rotation, and its backward pass."""

import numpy as np
import pytest
import reference
from kits import noise
from reference import DTYPES, ORDERS, PAIRINGS, assert_right, assert_same_bits, normalise, rotate_at

import ropekit
from ropekit import _core
from ropekit._call import Call

# The norm's own rounding comes on top of the rotation's.
SHARE = {"float32": 2e-6, "float16": 2e-6, "bfloat16": 2e-6, "float64": 2e-12}


def weight_for(x, across_heads, dtype="float32"):
    return (1 + noise((x.shape[-1] * (x.shape[-2] if across_heads else 1),)) / 4).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("across_heads", [False, True])
@pytest.mark.parametrize(
    ("heads", "head_dim", "rotary_dim"), [(4, 128, 128), (40, 128, 128), (3, 22, 6), (2, 2500, 64)]
)
def test_a_norm_matches_the_separate_steps(kit, dtype, across_heads, heads, head_dim, rotary_dim):
    q, k = noise((5, heads, head_dim), dtype), noise((5, 2, head_dim), dtype, seed=1)
    weights = [weight_for(x, across_heads, dtype) for x in (q, k)]
    norm = ropekit.Norm(*map(kit.put, weights), eps=1e-6)
    rope = ropekit.Rope(head_dim, rotary_dim=rotary_dim)
    found = rope(kit.put(q), kit.put(k), offsets=3, norm=norm, inplace=across_heads, layout="thd")
    for x, weight, y in zip((q, k), weights, found, strict=True):
        exact = rotate_at(normalise(x, weight, eps=1e-6), np.arange(5) + 3, rotary_dim=rotary_dim)
        assert_right(kit.get(y), exact, share=SHARE[dtype])


@pytest.mark.parametrize("layout", ORDERS)
@pytest.mark.parametrize("pairing", PAIRINGS)
def test_a_norm_combines_with_tables_an_offset_weight_and_a_large_eps(kit, layout, pairing):
    x, weight, (cos, sin) = noise((2, 5, 3, 32), "bfloat16"), noise((32,)), noise((2, 5, 32))
    settings, order = {"eps": 0.5, "weight_offset": 1.0}, ORDERS[layout]
    found = ropekit.apply(
        kit.put(x.transpose(order)),
        cos=kit.put(cos),
        sin=kit.put(sin),
        layout=layout,
        pairing=pairing,
        norm=ropekit.Norm(kit.put(weight), **settings),
    )
    exact = reference.rotate(normalise(x, weight, **settings), cos, sin, pairing=pairing)
    assert_right(kit.get(found).transpose(order), exact, share=2e-6)


@pytest.mark.parametrize("over", ["head", "heads"])
@pytest.mark.parametrize("shape", [(3, 16), (48,), (16,)])
def test_over_says_what_a_norm_spans_whatever_the_weights_shape(any_kit, over, shape):
    x, weight = noise((5, 3, 16)), noise(shape)
    norm = ropekit.Norm(any_kit.put(weight), eps=0.1, over=over)
    found = ropekit.Rope(16)(any_kit.put(x), layout="thd", norm=norm)
    squares = np.mean(reference.wide(x) ** 2, -1 if over == "head" else (1, 2), keepdims=True)
    normed = x / np.sqrt(squares + 0.1) * weight.reshape(-1, 16)
    exact = rotate_at(reference.Exact(normed, np.abs(normed)), np.arange(5))
    assert_right(any_kit.get(found), exact, share=2e-6)


def test_a_norm_of_arrays_needs_eps():
    with pytest.raises(TypeError, match="Norm needs eps"):
        ropekit.Norm(np.ones(8))


def test_squares_neither_overflow_float16_nor_divide_zero_by_zero(kit):
    x = np.stack([np.full((2, 64), 60000), np.zeros((2, 64))]).astype("float16")
    weight = np.ones(64, "float16")
    found = ropekit.Rope(64)(
        kit.put(x), offsets=1, norm=ropekit.Norm(kit.put(weight), eps=1e-6), layout="thd"
    )
    assert_right(kit.get(found), rotate_at(normalise(x, weight, eps=1e-6), [1, 2]), share=2e-6)


def autograd_of_separate_steps(torch, x, weight, out_grad, window):
    x, weight, out_grad = (torch.tensor(reference.wide(a)) for a in (x, weight, out_grad))
    x.requires_grad_(), weight.requires_grad_()
    dims = (-1,) if len(weight) == x.shape[-1] else (-2, -1)
    y = x * torch.rsqrt(x.square().mean(dims, keepdim=True) + 1e-2)
    y = y * (weight.view(-1, x.shape[-1]) + 0.5)
    # Each token's rotation is the matrix that the reference makes of the identity.
    basis = np.broadcast_to(np.eye(x.shape[-1]), (len(x), x.shape[-1], x.shape[-1]))
    y = y @ torch.tensor(rotate_at(basis, np.arange(len(x)) + 3, **window).value)
    return [grad.numpy() for grad in torch.autograd.grad(y, (x, weight), out_grad)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("across_heads", [False, True])
@pytest.mark.parametrize("pairing", PAIRINGS)
def test_the_backward_pass_matches_autograd_and_repeats_its_bits(kit, dtype, across_heads, pairing):
    window = {"pairing": pairing, "rotary_dim": 32, "rotary_offset": 8}
    inputs = [noise((90, heads, 48), dtype) for heads in (5, 2)]
    out_grads = [noise(x.shape, dtype, seed=1) for x in inputs]
    weights = [weight_for(x, across_heads, dtype) for x in inputs]
    q_weight, k_weight = map(kit.put, weights)
    norm = {"q_weight": q_weight, "k_weight": k_weight, "eps": 1e-2, "weight_offset": 0.5}
    call = Call(*map(kit.put, inputs), offsets=3, rope=ropekit.Rope(48, **window), **norm)
    arguments = (call, *map(kit.put, out_grads))
    found, repeated = (
        [kit.get(grad) for grad in _core.norm_backward(*arguments) if grad is not None]
        for _ in range(2)
    )
    for grad, again in zip(found, repeated, strict=True):
        assert_same_bits(again, grad)
    for i in (0, 1):
        wanted = autograd_of_separate_steps(kit.module, inputs[i], weights[i], out_grads[i], window)
        for grad, exact in zip(found[2 * i : 2 * i + 2], wanted, strict=True):
            assert_right(grad, reference.Exact(exact, np.abs(exact).max()))


@pytest.mark.parametrize(("heads", "size"), [(1, 2536), (838, 16), (4096, 8)])
def test_rounding_errors_do_not_pile_up_under_a_long_root(kit, heads, size):
    """Equal terms round the same way, which is the worst case for a running sum."""
    values = np.linspace(1, 2, 64, dtype="float32")
    x = np.ascontiguousarray(np.broadcast_to(values[:, None, None], (64, heads, size)))
    norm = ropekit.Norm(kit.put(np.ones(heads * size, "float32")), eps=1e-30)
    at_zero = kit.put(np.zeros(64, "int64"))
    found = ropekit.Rope(size, rotary_dim=8)(kit.put(x), positions=at_zero, norm=norm)
    assert np.max(np.abs(kit.get(found) - 1)) <= 1e-6
