"""Which functions a patch replaces, and what it does with calls that no probe covers."""

import types

import pytest
import torch
from small_models import functions_run

from ropekit.integrations.transformers import patch

pytestmark = pytest.mark.filterwarnings("error:ropekit has no equivalent")


def model_calling(function):
    """A module whose file has ``function`` as a global, as a model's file has its rotation."""

    def forward(self, *args, **kwargs):
        return apply_rotary(*args, **kwargs)  # noqa: F821

    forward = types.FunctionType(forward.__code__, {"apply_rotary": function})
    return type("Attention", (torch.nn.Module,), {"forward": forward})()


def turn(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def usual(q, k, cos, sin, unsqueeze_dim=1):
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return turn(q, cos, sin), turn(k, cos, sin)


def in_float32(q, k, cos, sin):
    return tuple(y.to(q.dtype) for y in usual(q.float(), k.float(), cos, sin))


def random(*shapes, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def same_bits(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def run_patched(function, *args, **kwargs):
    """Checks the bits, and returns whether the function itself had to run."""
    model = model_calling(function)
    patch(model)
    with functions_run() as names:
        got = model(*args, **kwargs)
    same_bits(got, function(*args, **kwargs))
    return function.__name__ in names


@pytest.mark.parametrize("function", [usual, in_float32])
@pytest.mark.parametrize("data", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("tables", [torch.bfloat16, torch.float32])
def test_each_mix_of_types_keeps_its_result_type_and_rounding(device, function, data, tables):
    if function is usual and (data, tables) == (torch.float16, torch.bfloat16):
        tables = torch.float16
    q, k = random((2, 4, 9, 32), (2, 2, 9, 32), device=device, dtype=data)
    cos, sin = random((2, 9, 32), (2, 9, 32), device=device, dtype=tables)
    assert not run_patched(function, q, k, cos, sin)


@pytest.mark.parametrize("unsqueeze_dim", [1, 2])
@pytest.mark.parametrize("size", [1, 4])
def test_equal_sizes_do_not_confuse_heads_with_tokens(device, unsqueeze_dim, size):
    inputs = random(*[(size, size, size, 8)] * 2, *[(size, size, 8)] * 2, device=device)
    assert not run_patched(usual, *inputs, unsqueeze_dim=unsqueeze_dim)


def test_keywords_may_come_in_any_order():
    q, k, cos, sin = random((2, 3, 5, 8), (2, 3, 5, 8), (1, 5, 8), (1, 5, 8))
    assert not run_patched(usual, q, k, sin=sin, cos=cos)
    with pytest.warns(RuntimeWarning):
        assert run_patched(usual, k=k, q=q, cos=cos, sin=sin)


def other_way_on_wide_heads(q, k, cos, sin):
    return usual(q, k, cos, -sin if q.shape[-1] > 16 else sin)


def test_each_head_size_is_probed_for_itself():
    for size in (16, 64):
        inputs = random(*[(2, 3, 5, size)] * 2, *[(2, 5, size)] * 2)
        assert not run_patched(other_way_on_wide_heads, *inputs)


def first_tokens_only(q, k, cos, sin, limit=None):
    turned = usual(q, k, cos, sin)
    if limit is None:
        return turned
    return tuple(
        torch.cat([y[:, :, :limit], x[:, :, limit:]], 2)
        for x, y in zip((q, k), turned, strict=True)
    )


def newest_rows_for_q(q, k, cos, sin):
    cos, sin, length = cos[:, None], sin[:, None], q.shape[2]
    return turn(q, cos[:, :, -length:], sin[:, :, -length:]), turn(k, cos, sin)


def looks_rows_up(q, k, cos, sin, ids=None):
    return usual(q, k, cos, sin) if ids is None else usual(q, k, cos[0, ids], sin[0, ids])


def halves_single_tokens(q, k, cos, sin):
    return usual(q, k, cos / 2 if q.shape[2] == 1 else cos, sin)


Q, TABLE = (2, 3, 40, 8), (2, 40, 8)


@pytest.mark.parametrize(
    ("function", "shapes", "extra"),
    [
        pytest.param(usual, (Q, Q, (2, 1, 8)), (), id="one row for all tokens"),
        pytest.param(usual, (Q, Q, (2, 40, 1)), (), id="one column for all channels"),
        pytest.param(usual, ((1, 3, 40, 8), Q, TABLE), (), id="one q for all sequences"),
        pytest.param(usual, ((2, *Q), (2, *Q), (1, 40, 8)), (), id="five dimensions"),
        pytest.param(newest_rows_for_q, ((2, 3, 6, 8), Q, TABLE), (), id="a shorter q"),
        pytest.param(first_tokens_only, (Q, Q, TABLE), (30,), id="a count of tokens"),
        pytest.param(looks_rows_up, (Q, Q, TABLE), (torch.arange(39, -1, -1)[None],), id="ids"),
        pytest.param(halves_single_tokens, (*[(2, 3, 1, 8)] * 2, (2, 1, 8)), (), id="decoding"),
    ],
)
def test_a_call_that_no_probe_covers_runs_the_models_own_code(function, shapes, extra):
    inputs = random(*shapes, shapes[-1])
    assert not run_patched(function, *random(Q, Q, TABLE, TABLE))
    with pytest.warns(RuntimeWarning, match="no equivalent for a call of apply_rotary"):
        assert run_patched(function, *inputs, *extra)


def test_a_table_that_the_model_refuses_is_still_refused():
    model = model_calling(usual)
    patch(model)
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="must match the size"):
        model(*random(Q, Q, (2, 50, 8), (2, 50, 8)))


def test_devices_without_kernels_keep_the_models_own_code():
    model = model_calling(usual)
    patch(model)
    with pytest.warns(RuntimeWarning):
        assert model(*random(Q, Q, TABLE, TABLE, device="meta"))[0].is_meta


@pytest.mark.parametrize(
    "more",
    [
        pytest.param(lambda x, y: (y[0] * 1.0001, y[1]), id="scales"),
        pytest.param(lambda x, y: (y[0], y[1].clamp(-100, 100)), id="clips"),
        pytest.param(lambda x, y: (y[0], y[1].detach()), id="stops the gradient"),
        pytest.param(lambda x, y: (y[0], x[1]), id="leaves k"),
        pytest.param(lambda x, y: (y[1], y[0]), id="swaps q and k"),
        pytest.param(lambda x, y: (x[0].copy_(y[0]), y[1]), id="writes in place"),
    ],
)
def test_a_function_that_does_more_than_its_name_says_is_not_replaced(more):
    inner = usual  # as a global, this step would be found and replaced by itself
    model = model_calling(lambda *args: more(args, inner(*args)))
    before = type(model)
    with pytest.raises(ValueError, match="but Attention has none"):
        patch(model)
    assert type(model) is before


def test_probing_leaves_the_random_state_alone():
    model = model_calling(lambda *args: usual(*args))
    inputs = random(Q, Q, TABLE, TABLE)
    state = torch.get_rng_state()
    patch(model)
    model(*inputs)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_decorated_method_is_patched_and_keeps_its_decorator():
    model = model_calling(usual)
    type(model).forward = torch.no_grad()(type(model).forward)
    patch(model)
    inputs = [x.requires_grad_() for x in random(Q, Q, TABLE, TABLE)]
    with functions_run() as names:
        q, _ = model(*inputs)
    assert "usual" not in names
    assert not q.requires_grad


def test_a_rotation_inside_a_function_that_does_more_is_replaced():
    model = model_calling(lambda *args: usual(*args)[0].relu())
    inputs = random(Q, Q, TABLE, TABLE)
    expected = model(*inputs)
    assert patch(model).replaced == {"": ("usual",)}
    same_bits(model(*inputs), expected)
