"""Results and caches of other types, and their scales."""

import numpy as np
import pytest
import torch
from kits import Kit, noise
from reference import DTYPES, Exact, assert_right, assert_same_bits, passing, rotate_at, wide

import ropekit

ROPE = ropekit.Rope(32, rotary_dim=16)
FP8 = ["float8_e4m3fn", "float8_e5m2"]
Q, K, V = (noise((6, heads, 32), "float16", seed) for seed, heads in enumerate((3, 2, 2)))


def rotated(x):
    return rotate_at(x, np.arange(len(x)), rotary_dim=16)


def scaled(exact, scale):
    """The division is one more operation in float32."""
    value, size = exact if isinstance(exact, Exact) else (wide(exact), 0)
    scale = wide(scale).reshape(-1, 1)
    return Exact(value / scale, np.maximum(size, np.abs(value)) / np.abs(scale))


def zeros(kit, like, dtype):
    if kit.name == "cupy" and np.dtype(dtype).type.__module__ != "numpy":
        pytest.skip("CuPy lacks this type")
    return kit.put(np.zeros(like.shape, dtype))


def per_head(x):
    return np.float32([0.3, -0.004, 2.0])[: x.shape[1]]


SCALES = {
    "a number": lambda x: 0.3,
    "a NumPy scalar": lambda x: np.float32(0.3),
    "0-d": lambda x: np.array(0.3, "float32"),
    "one value": lambda x: np.float16([0.3]),
    "per head": per_head,
    "a column": lambda x: wide(per_head(x))[:, None, None],
}


def given(kit, scale):
    return kit.put(scale) if isinstance(scale, np.ndarray) else scale


@pytest.mark.parametrize("out_dtype", DTYPES + FP8)
def test_out_may_have_any_type(any_kit, out_dtype):
    for dtype in ("float16", "float32"):
        x, out = noise((6, 3, 32), dtype), zeros(any_kit, Q, out_dtype)
        assert ROPE(any_kit.put(x), layout="thd", out=out) is out
        assert_right(any_kit.get(out), rotated(x), share=1e-6)


@pytest.mark.parametrize("dtype", ["float16", *FP8])
@pytest.mark.parametrize("form", SCALES)
def test_each_output_holds_the_value_over_its_own_scale(any_kit, form, dtype):
    """The second head of a per-head scale saturates e4m3."""
    scales = [SCALES[form](x) * factor for x, factor in ((Q, 1), (K, 2), (K, 4), (V, 8))]
    if form == "0-d":
        scales = [np.array(scale) for scale in scales]
    q_scale, k_out_scale, k_scale, v_scale = (given(any_kit, scale) for scale in scales)
    out = zeros(any_kit, Q, dtype), zeros(any_kit, K, dtype)
    k_cache, v_cache = (zeros(any_kit, x[None], dtype) for x in (K, V))
    values = {"v": any_kit.put(V), "v_cache": v_cache, "v_scale": v_scale}
    store = ropekit.Store(k_cache, any_kit.put(np.arange(6)), k_scale=k_scale, **values)
    ROPE(any_kit.put(Q), any_kit.put(K), out=out, out_scale=(q_scale, k_out_scale), store=store)
    found = [*out, k_cache[0], v_cache[0]]
    for y, exact, scale in zip(found, (rotated(Q), rotated(K), rotated(K), V), scales, strict=True):
        assert_right(any_kit.get(y), scaled(exact, scale))


def test_one_of_the_results_may_go_without_a_scale(any_kit):
    out = [zeros(any_kit, Q, "float32"), zeros(any_kit, K, "float16")]
    ROPE(any_kit.put(Q), any_kit.put(K), layout="thd", out=out, out_scale=[4, None])
    assert_right(any_kit.get(out[0]), scaled(rotated(Q), 4))
    assert_right(any_kit.get(out[1]), rotated(K))


@pytest.mark.parametrize("marked_by", ["slots", "cu_seqlens"])
def test_a_padding_token_is_only_converted_and_scaled(kit, marked_by):
    out, padding = (zeros(kit, Q, FP8[0]), zeros(kit, K, FP8[0])), np.arange(6) >= 4
    call = {"cu_seqlens": kit.put([0, 4])}
    if marked_by == "slots":
        call = {"store": ropekit.Store(zeros(kit, K[None], FP8[0]), kit.put([0, 1, 2, 3, -1, -1]))}
    ROPE(kit.put(Q), kit.put(K), out=out, out_scale=(kit.put(per_head(Q)), 0.5), **call)
    assert_right(kit.get(out[0]), scaled(passing(rotated(Q), Q, padding), per_head(Q)))
    assert_right(kit.get(out[1]), scaled(passing(rotated(K), K, padding), 0.5))


@pytest.mark.parametrize("bad", [0.0, np.inf, np.nan])
@pytest.mark.parametrize("name", ["q's out_scale", "k's out_scale", "k_scale", "v_scale"])
def test_a_bad_scale_in_an_array_leaves_its_head_unwritten(any_kit, name, bad):
    """The CPU writes nothing at all. A GPU records the fault, and writes all else."""
    exact = {"q's out_scale": rotated(Q), "k's out_scale": rotated(K), "k_scale": rotated(K)}
    exact["v_scale"] = scaled(V, 1)
    scales = {key: np.full(x.value.shape[1], 2, "float32") for key, x in exact.items()}
    scales[name][1] = bad
    q_scale, k_out_scale, k_scale, v_scale = map(any_kit.put, scales.values())
    outputs = [any_kit.put(np.full((1, *x.shape), 7, "float32")) for x in (Q, K, K, V)]
    values = {"v": any_kit.put(V), "v_cache": outputs[3], "v_scale": v_scale}
    store = ropekit.Store(outputs[2], any_kit.put(np.arange(6)), k_scale=k_scale, **values)
    call = {"out": (outputs[0][0], outputs[1][0]), "out_scale": (q_scale, k_out_scale)}
    q, k = any_kit.put(Q), any_kit.put(K)
    with any_kit.faults(ValueError, name):
        ROPE(q, k, store=store, **call)
    for (key, x), output in zip(exact.items(), outputs, strict=True):
        value, size = scaled(x, 2)
        unwritten = slice(None) if any_kit.device == "cpu" else [1] if key == name else []
        value[:, unwritten], size[:, unwritten] = 7, 0
        assert_right(any_kit.get(output)[0], Exact(value, size))


@pytest.mark.gpu
def test_a_replay_reads_the_scales_afresh():
    kit, graph = Kit("torch", "cuda"), torch.cuda.CUDAGraph()
    q, k, out = kit.put(Q), kit.put(K), (zeros(kit, Q, FP8[0]), zeros(kit, K, FP8[0]))
    of_heads, of_all = kit.put(np.ones(3, "float32")), kit.put(np.ones(1, "float32"))
    store = ropekit.Store(zeros(kit, K[None], FP8[1]), kit.put(np.arange(6)), k_scale=of_all)
    with torch.cuda.graph(graph):
        ROPE(q, k, out=out, out_scale=(of_heads, 0.5), store=store)
    for factor in (1.0, 0.125):
        of_heads.copy_(kit.put(per_head(Q) * factor))
        of_all.fill_(factor)
        graph.replay()
        assert_right(kit.get(out[0]), scaled(rotated(Q), per_head(Q) * factor))
        assert_right(kit.get(store.k_cache)[0], scaled(rotated(K), factor))
    of_all.zero_()
    graph.replay()
    with pytest.raises(ValueError, match="k_scale"):
        ropekit.synchronize()


class Quantize(torch.nn.Module):
    def forward(self, q, k, cache, slots, q_scale, k_scale):
        out = tuple(torch.empty_like(x, dtype=torch.float8_e4m3fn) for x in (q, k))
        store = ropekit.Store(cache, slots, k_scale=k_scale)
        norm = ropekit.Norm(1, 1, eps=0.01, after=True)
        return ROPE(q, k, out=out, out_scale=(q_scale, 0.25), norm=norm, store=store)


def exported(inputs, folder):
    torch.export.save(torch.export.export(Quantize(), inputs), folder / "program.pt2")
    return torch.export.load(folder / "program.pt2").module()


TRACERS = {
    "compile": lambda *_: torch.compile(Quantize(), fullgraph=True, backend="aot_eager"),
    "inductor": lambda *_: torch.compile(Quantize(), fullgraph=True),
    "export": exported,
}


@pytest.mark.skipif(torch.__version__ < (2, 6), reason="PyTorch can't load a program that writes")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_call_gives_the_eager_bits_for_new_scales(kit, tracer, tmp_path):
    def inputs(factor):
        scales = (kit.put(per_head(Q) * factor), kit.put(np.float32(factor)))
        cache = zeros(kit, K[None], "float16")
        return (kit.put(Q), kit.put(K), cache, kit.put(np.arange(6)), *scales)

    traced = TRACERS[tracer](inputs(1), tmp_path)
    for factor in (1, 3):
        ours, eager = inputs(factor), inputs(factor)
        pairs = zip((*traced(*ours), ours[2]), (*Quantize()(*eager), eager[2]), strict=True)
        for found, wanted in pairs:
            assert_same_bits(kit.get(found), kit.get(wanted))


@pytest.mark.parametrize("learned", ["q", "scale", "bias"])
def test_a_converted_result_refuses_to_drop_a_gradient(kit, learned):
    given = {"q": Q, "scale": per_head(Q), "bias": noise((32,))}
    q, scale, bias = (kit.put(x).requires_grad_(name == learned) for name, x in given.items())
    out, norm = zeros(kit, Q, "float32"), ropekit.Norm(1, eps=0.01, q_bias=bias)
    with pytest.raises(ValueError, match="out has no derivative"):
        ROPE(q, layout="thd", out=out, out_scale=scale, norm=norm)
    assert not out.any()


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, None), (torch.float16, 2.0)])
def test_vmap_and_onnx_refuse_a_converted_result(dtype, scale, monkeypatch):
    def call(x):
        return ROPE(x, layout="thd", out=torch.empty_like(x, dtype=dtype), out_scale=scale)

    with pytest.raises(ValueError, match="another type, cannot be used under vmap"):
        torch.func.vmap(call)(torch.tensor(Q)[None])
    monkeypatch.setattr("ropekit._torch.onnx.is_exporting", lambda: True)
    with torch.device("cpu"), pytest.raises(ValueError, match="cannot be exported to ONNX"):
        call(torch.tensor(Q))
