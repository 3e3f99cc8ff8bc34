"""The functions that stand in for vLLM's, FlashInfer's, flash-attention's and ONNX's."""

import numpy as np
import pytest
import torch

from ropekit import _core
from ropekit._call import Call
from ropekit.compat import flash_attn, flashinfer, onnx, vllm

HEAD = 24
ROWS = 50


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def launches(monkeypatch):
    """Each call that reaches the engine, with its q and k and its new results."""
    calls = []
    run = _core.call

    def record(out, out_scale, norm, store, *fields):
        call, results = Call(*fields), run(out, out_scale, norm, store, *fields)
        new = (None, None) if call.inplace else (results, None) if call.k is None else results
        calls.append((call, call.q, call.k, *new))
        return results

    monkeypatch.setattr(_core, "call", record)
    return calls


def turned(x, cos, sin, adjacent):
    """Complex multiplication in float64. x is [..., heads, d], and cos and sin are [..., pairs]."""
    pairs = cos.shape[-1]
    first = torch.arange(pairs, device=x.device) * (2 if adjacent else 1)
    second = first + (1 if adjacent else pairs)
    y = x.double().clone()
    z = torch.complex(y[..., first], y[..., second])
    z = z * torch.complex(cos.double(), sin.double()).unsqueeze(-2)
    y[..., first], y[..., second] = z.real, z.imag
    return y.to(x.dtype)


def make_cache(rotary_dim, device):
    angles = torch.rand(ROWS, rotary_dim // 2, device=device) * 6
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def by_cache(x, positions, cache, is_neox):
    heads = x.reshape(*positions.shape, -1, HEAD)
    return turned(heads, *cache[positions].chunk(2, -1), not is_neox).reshape(x.shape)


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize("rotary_dim", [HEAD, 8])
@pytest.mark.parametrize("tokens", [(7,), (3, 5)])
@pytest.mark.parametrize("flat", [True, False])
def test_vllm_rotates_packed_qkv_in_place_in_one_launch(
    device, launches, is_neox, rotary_dim, tokens, flat
):
    qkv = torch.randn(*tokens, 8, HEAD, device=device, dtype=torch.bfloat16)
    parts = [x.flatten(-2) if flat else x for x in qkv.split([4, 2, 2], dim=-2)]
    q, k, v = parts
    positions = torch.randint(ROWS, tokens, device=device)
    cache = make_cache(rotary_dim, device).bfloat16()
    expected = [by_cache(x, positions, cache, is_neox) for x in (q, k)] + [v.clone()]

    assert vllm.rotary_embedding(positions, q, k, HEAD, cache, is_neox) is None
    torch.testing.assert_close(parts, expected)
    assert len(launches) == 1


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize("inverse", [False, True])
def test_vllm_turns_the_end_of_deepseeks_heads_either_way(device, launches, is_neox, inverse):
    q, k = (torch.randn(5, heads, HEAD, device=device) for heads in (4, 1))
    positions, cache = torch.randint(ROWS, (5,), device=device), make_cache(8, device)
    cos, sin = cache[positions].chunk(2, -1)
    sin = -sin if inverse else sin
    expected = [
        torch.cat([x[..., :16], turned(x[..., 16:], cos, sin, not is_neox)], -1) for x in (q, k)
    ]
    vllm.rotary_embedding(
        positions, q, k, HEAD, cache, is_neox, rope_dim_offset=16, inverse=inverse
    )
    torch.testing.assert_close([q, k], expected)
    assert len(launches) == 1
    for offset, message in [(-8, "rope_dim_offset must not be negative"), (18, "inside the head")]:
        with pytest.raises(ValueError, match=message):
            vllm.rotary_embedding(positions, q, k, HEAD, cache, is_neox, offset)


@pytest.mark.parametrize(
    "function",
    [
        vllm.rotary_embedding,
        flashinfer.apply_rope_with_cos_sin_cache,
        flashinfer.apply_rope_with_cos_sin_cache_inplace,
    ],
)
def test_flat_heads_may_follow_a_dimension_of_one(device, function):
    q, k, _ = torch.randn(5, 1, 5 * HEAD, device=device).split([3 * HEAD, HEAD, HEAD], -1)
    positions, cache = torch.randint(ROWS, (5,), device=device), make_cache(8, device)
    expected = tuple(by_cache(x, positions, cache, True) for x in (q, k))
    torch.testing.assert_close(function(positions, q, k, HEAD, cache, True) or (q, k), expected)


def test_vllm_takes_no_key(device):
    q = torch.randn(5, 2 * HEAD, device=device)
    positions, cache = torch.randint(ROWS, (5,), device=device), make_cache(HEAD, device)
    expected = by_cache(q, positions, cache, True)
    vllm.rotary_embedding(positions, q, None, HEAD, cache, True)
    torch.testing.assert_close(q, expected)


def test_vllm_takes_an_empty_batch(device, launches):
    q, k = torch.empty(2, 0, 2 * HEAD, device=device)
    positions = torch.empty(0, dtype=torch.int64, device=device)
    vllm.rotary_embedding(positions, q, k, HEAD, make_cache(HEAD, device), True)
    assert launches[0][1].shape == (0, 2, HEAD)


@pytest.mark.parametrize("kind", [torch.Tensor.detach, torch.Tensor.numpy])
def test_vllm_writes_through_to_a_query_of_any_strides(kind):
    q = torch.randn(4 * HEAD, 10)[::2, ::2].T
    positions, cache = torch.randint(ROWS, (5,)), make_cache(HEAD, "cpu")
    expected = by_cache(q, positions, cache, False)
    vllm.rotary_embedding(kind(positions), kind(q), None, HEAD, kind(cache), False)
    torch.testing.assert_close(q, expected)


@pytest.mark.parametrize(
    ("positions", "key", "cache", "message"),
    [
        ((5,), (5, 50), (ROWS, 8), r"key must have shape .* head_size 24, but has \[5, 50\]"),
        ((5,), (5, 4, 12), (ROWS, 8), r"key must have shape .* but has \[5, 4, 12\]"),
        ((5,), (5, 48), (ROWS, 7), r"cos_sin_cache must .* even rotary_dim, but has \[50, 7\]"),
        ((5,), (5, 48), (ROWS, 32), "rotary_dim"),
        ((1, 1, 5), (5, 48), (ROWS, 8), r"positions must have shape .* but has \[1, 1, 5\]"),
        ((4,), (5, 48), (ROWS, 8), "positions"),
    ],
)
def test_vllm_refuses_wrong_shapes_before_it_writes(positions, key, cache, message):
    q = torch.ones(5, 48)
    positions = torch.ones(positions, dtype=torch.int64)
    with pytest.raises(ValueError, match=message):
        vllm.rotary_embedding(positions, q, torch.ones(key), HEAD, torch.rand(cache), True)
    assert (q == 1).all()


@pytest.mark.parametrize("options", [{}, {"is_neox": False}])
@pytest.mark.parametrize("rotary_dim", [HEAD, 8])
def test_flashinfer_rotates_half_data_by_a_float32_cache(device, launches, options, rotary_dim):
    qkv = torch.randn(9, 6 * HEAD, device=device, dtype=torch.float16)
    q, k, _ = qkv.split([4 * HEAD, HEAD, HEAD], dim=1)
    positions = torch.randint(ROWS, (9,), device=device, dtype=torch.int32)
    cache, before = make_cache(rotary_dim, device), qkv.clone()
    expected = tuple(by_cache(x, positions, cache, not options) for x in (q, k))

    result = flashinfer.apply_rope_with_cos_sin_cache(positions, q, k, HEAD, cache, **options)
    torch.testing.assert_close(result, expected)
    assert torch.equal(qkv, before)
    ((_, *touched),) = [call[:5] for call in launches]
    assert [x.data_ptr() for x in touched] == [x.data_ptr() for x in (q, k, *result)]

    flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, q, k, HEAD, cache, **options)
    torch.testing.assert_close((q, k), result, rtol=0, atol=0)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("offsets", [0, 4, [9, 0, 31]])
@pytest.mark.parametrize("rotary_dim", [HEAD, HEAD // 2])
def test_flash_attn_rotates_and_differentiates(device, interleaved, inplace, offsets, rotary_dim):
    leaf = torch.randn(3, 5, 2, HEAD, device=device, requires_grad=True)
    cos, sin = make_cache(rotary_dim, device).chunk(2, -1)
    starts = torch.tensor(offsets, device=device, dtype=torch.int32)
    rows = starts.reshape(-1, 1) + torch.arange(5, device=device)
    expected = turned(leaf, cos[rows], sin[rows], interleaved)

    x = leaf.clone()
    offsets = starts if starts.ndim else offsets
    y = flash_attn.apply_rotary_emb(x, cos, sin, interleaved, inplace, offsets)
    assert (y is x) == inplace
    torch.testing.assert_close(y, expected)
    weight = torch.randn_like(y)
    torch.testing.assert_close(*(torch.autograd.grad(each, leaf, weight) for each in (y, expected)))


@pytest.mark.parametrize("offsets", [3, [9, 0]])
@pytest.mark.parametrize(
    "cut",
    [
        lambda qkv: (
            qkv[..., :96].unflatten(-1, (4, HEAD)),
            qkv[..., 96:].unflatten(-1, (2, 1, HEAD))[:, :, 0],
        ),
        lambda qkv: tuple(qkv.unflatten(-1, (3, 2, HEAD))[:, :, side] for side in (0, 1)),
    ],
    ids=["q beside kv", "qkv"],
)
def test_flash_attn_serves_the_writes_of_its_rotary_embedding_module(device, cut, offsets):
    """That module turns views of a projection in place. With XPos, k has tables of its own."""
    projection = torch.nn.Linear(8, 6 * HEAD, device=device)
    hidden = torch.randn(2, 5, 8, device=device)
    tables = [make_cache(16, device).chunk(2, -1) for _ in "qk"]
    starts = torch.tensor(offsets, device=device, dtype=torch.int32)
    rows = starts.reshape(-1, 1) + torch.arange(5, device=device)
    options = {
        "interleaved": True,
        "inplace": True,
        "seqlen_offsets": starts if starts.ndim else offsets,
    }

    qkv, expected = projection(hidden), projection(hidden)
    for x, (cos, sin) in zip(cut(qkv), tables, strict=True):
        assert flash_attn.apply_rotary_emb_func(x, cos, sin, **options) is x
    for x, (cos, sin) in zip(cut(expected), tables, strict=True):
        x.copy_(turned(x, cos[rows], sin[rows], True))
    torch.testing.assert_close(qkv, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sin().sum(), projection.weight) for each in (qkv, expected))
    )


def test_flash_attn_says_what_to_do_about_writes_that_autograd_forbids(device):
    qkv = torch.randn(2, 5, 3, 2, HEAD, device=device, requires_grad=True)
    cos, sin = make_cache(HEAD, device).chunk(2, -1)
    for x, message in [
        (qkv[:, :, 0].detach().requires_grad_(), "x is a leaf .* pass inplace=False"),
        ((qkv * 1).unbind(2)[0], "x is a view .* unbind; take it by indexing .* inplace=False"),
    ]:
        before = x.detach().clone()
        with pytest.raises(ValueError, match=message):
            flash_attn.apply_rotary_emb(x, cos, sin, inplace=True)
        assert torch.equal(x, before)
        with torch.no_grad():
            flash_attn.apply_rotary_emb(x, cos, sin, inplace=True)
        torch.testing.assert_close(x.detach(), turned(before, cos[:5], sin[:5], False))


def test_flash_attn_restarts_each_packed_sequence_at_its_offset(device, launches):
    x = torch.randn(6, 2, HEAD, device=device)
    cos, sin = make_cache(16, device).chunk(2, -1)
    y = flash_attn.apply_rotary_emb(
        x,
        cos,
        sin,
        seqlen_offsets=torch.tensor([10, 40, 3], device=device),
        cu_seqlens=torch.tensor([0, 2, 2, 6], device=device, dtype=torch.int32),
        max_seqlen=4,
    )
    rows = [10, 11, 3, 4, 5, 6]
    torch.testing.assert_close(y, turned(x, cos[rows], sin[rows], False))
    assert len(launches) == 1


def test_flash_attn_refuses_a_table_that_is_too_short():
    cos, sin = make_cache(HEAD, "cpu").chunk(2, -1)
    with pytest.raises(IndexError, match="50"):
        flash_attn.apply_rotary_emb(torch.ones(1, 5, 2, HEAD), cos, sin, seqlen_offsets=46)


def test_a_list_in_place_of_an_array_is_named():
    x, table, at = torch.ones(1, 1, 1, 4), torch.ones(1, 4), torch.zeros(1, dtype=torch.int64)
    for name, call in {
        "positions": lambda: vllm.rotary_embedding([0], x[0], None, 4, table, True),
        "query": lambda: vllm.rotary_embedding(at, [1.0], None, 4, table, True),
        "key": lambda: flashinfer.apply_rope_with_cos_sin_cache(at, x[0], [1.0], 4, table),
        "cos": lambda: flash_attn.apply_rotary_emb(x, [[1.0]], table),
        "cos_cache": lambda: onnx.rotary_embedding(x, [[1.0]], table),
    }.items():
        with pytest.raises(TypeError, match=f"{name} must be an array, but got list"):
            call()


def test_onnx_passes_the_standards_own_test_cases(device, launches, monkeypatch):
    rotaryembedding = pytest.importorskip("onnx.backend.test.case.node.rotaryembedding")
    # Each case announces itself to `expect`.
    cases = []

    def expect(node, inputs, outputs, **_):
        cases.append(({each.name: each.i for each in node.attribute}, inputs, outputs[0]))

    monkeypatch.setattr(rotaryembedding, "expect", expect)
    for name in vars(rotaryembedding.RotaryEmbedding):
        if name.startswith("export"):
            getattr(rotaryembedding.RotaryEmbedding, name)()

    assert len(cases) >= 8
    for attributes, inputs, expected in cases:
        tensors = [torch.from_numpy(array).to(device) for array in inputs]
        y = onnx.rotary_embedding(*tensors, **attributes)
        np.testing.assert_array_equal(y.cpu().numpy(), expected, strict=True)
        assert launches[-1][1].data_ptr() == tensors[0].data_ptr()
        assert launches[-1][3].data_ptr() == y.data_ptr()
    assert len(launches) == len(cases)


@pytest.mark.parametrize("shape", [(2, 3, 5, 16), (2, 5, 48)])
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("rotary_dim", [0, 8])
@pytest.mark.parametrize("with_ids", [False, True])
def test_onnx_matches_the_reference_implementation(shape, interleaved, rotary_dim, with_ids):
    reference = pytest.importorskip("onnx.reference.ops.op_rotary_embedding").rotary_embedding
    rng = np.random.default_rng(0)
    rows = (ROWS,) if with_ids else (2, 5)
    cos, sin = rng.standard_normal((2, *rows, (rotary_dim or 16) // 2), np.float32)
    ids = rng.integers(ROWS, size=(2, 5)) if with_ids else None
    inputs = (rng.standard_normal(shape, np.float32), cos, sin, ids)
    options = {"interleaved": interleaved, "rotary_embedding_dim": rotary_dim, "num_heads": 3}
    np.testing.assert_array_equal(
        onnx.rotary_embedding(*inputs, **options), reference(*inputs, **options), strict=True
    )


@pytest.mark.parametrize(
    ("x", "table", "message"),
    [
        ((2, 5, 48), (2, 5, 8), "num_heads must divide .* 48, but got 0"),
        ((5, 48), (2, 5, 8), "x must have 3 or 4 dimensions"),
        ((2, 3, 5, 16), (2, 5, 16), r"cos_cache must have shape \[batch, 5, 8\]"),
        ((2, 3, 5, 16), (ROWS, 8), r"without position_ids, but has \[50, 8\]"),
    ],
)
def test_onnx_refuses_what_the_operator_does_not_define(x, table, message):
    with pytest.raises(ValueError, match=message):
        onnx.rotary_embedding(np.ones(x), np.ones(table), np.ones(table))
