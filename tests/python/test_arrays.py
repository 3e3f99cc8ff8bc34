"""The kinds of array: what comes back, and what is never copied."""

import tracemalloc

import numpy as np
import pytest
from kits import Kit, noise, run_python
from reference import DTYPES, assert_right, assert_same_bits, rotate_at

import ropekit
from ropekit.compat import ascend

ROPE = ropekit.Rope(16)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_result_has_the_inputs_kind_and_type(any_kit, dtype):
    x = noise((5, 2, 16), dtype)
    q = any_kit.put(x)
    found = ROPE(q, positions=any_kit.put(np.arange(5) * 3))
    assert (type(found), found.dtype, found.device) == (type(q), q.dtype, q.device)
    assert_right(any_kit.get(found), rotate_at(x, np.arange(5) * 3))
    assert_same_bits(any_kit.get(q), x)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (1, 0, 2, 3), (3, 2, 1, 0)])
def test_a_result_has_the_inputs_memory_order(any_kit, order):
    x = noise((2, 5, 3, 16))
    q = any_kit.permute(any_kit.put(x.transpose(order)), order)
    found = ROPE(q, layout="bshd")
    assert any_kit.strides(found) == any_kit.strides(q)
    dense = any_kit.get(any_kit.permute(found, order))
    assert_right(dense.transpose(order), rotate_at(x, np.arange(5)))


def test_the_result_of_a_slice_is_dense_in_the_same_order(any_kit):
    q = any_kit.permute(any_kit.put(noise((2, 5, 7, 16)))[:, :, 1:4], (0, 2, 1, 3))
    assert any_kit.strides(ROPE(q, layout="bhsd")) == (240, 16, 48, 1)


def test_3d_data_is_read_by_its_named_layout(any_kit):
    x = noise((2, 5, 3, 16))
    found = ROPE(any_kit.put(x.reshape(2, 5, 48)), layout="bsd")
    assert_right(any_kit.get(found).reshape(x.shape), rotate_at(x, np.arange(5)))
    found = ROPE(any_kit.put(x[0].swapaxes(0, 1)), layout="htd")
    assert_right(any_kit.get(found).swapaxes(0, 1), rotate_at(x[0], np.arange(5)))
    with pytest.raises(ValueError, match=r"layout must be named .*\[1, 10, 16\]"):
        ROPE(any_kit.put(noise((1, 10, 16))))


@pytest.mark.parametrize(
    ("layout", "shape", "place"),
    [
        ("thd", (5, 2, 16), {}),
        ("htd", (2, 5, 16), {"cu_seqlens": [0, 2, 5]}),
        ("thd", (3, 2, 16), {"positions": [4, 0, 1]}),
        ("bsd", (2, 3, 32), {}),
        ("sbhd", (3, 2, 2, 16), {}),
        ("bhsd", (2, 2, 3, 16), {"positions": [4, 0, 1]}),
    ],
)
def test_a_0d_array_is_one_offset_for_every_token(any_kit, layout, shape, place):
    x, place = any_kit.put(noise(shape)), {name: any_kit.put(v) for name, v in place.items()}
    wanted = any_kit.get(ROPE(x, layout=layout, offsets=7, **place))
    for offset in (any_kit.put([7])[0, ...], np.array(7, "int32")):
        assert_same_bits(any_kit.get(ROPE(x, layout=layout, offsets=offset, **place)), wanted)
    with pytest.raises(TypeError, match="offsets must be int32 or int64"):
        ROPE(x, layout=layout, offsets=any_kit.put([7.0])[0, ...], **place)


def test_a_0d_array_is_one_delta_for_every_slot(any_kit):
    x = noise((1, 3, 2, 16))
    cache = any_kit.put(x)
    ROPE.shift(cache, any_kit.put([0, 1, 2]), any_kit.put([7])[0, ...])
    assert_right(any_kit.get(cache), rotate_at(x, [7, 7, 7]))


def test_a_masked_array_is_refused():
    x, at = noise((3, 2, 16)), np.arange(3)
    masked_x, masked_at = np.ma.masked_less(x, 0), np.ma.masked_equal(at, 1)
    for name, call in (
        ("q", lambda: ROPE(masked_x, positions=at)),
        ("q's out", lambda: ROPE(x, positions=at, out=masked_x)),
        ("positions", lambda: ROPE(x, positions=masked_at)),
        ("positions", lambda: ROPE.tables(masked_at)),
        ("slots", lambda: ROPE.shift(x[None], masked_at, 1)),
        ("cu_seqlens", lambda: ropekit.zigzag_positions(masked_at, rank=0, world_size=1)),
        ("x", lambda: ascend.muls(masked_x, 2.0)),
    ):
        with pytest.raises(TypeError, match=f"^{name} is a masked array"):
            call()


def test_the_result_of_a_broadcast_array_is_row_major(any_kit):
    q = any_kit.module.broadcast_to(any_kit.put(np.ones((4, 2, 8))), (3, 4, 2, 8))
    assert any_kit.strides(ropekit.Rope(8)(q, layout="bshd")) == (64, 16, 8, 1)


def test_in_place_and_out_return_the_arrays_that_were_written(any_kit):
    x = noise((5, 2, 16))
    q, k, q_out, k_out = (any_kit.put(x) for _ in range(4))
    assert ROPE(q, out=q_out, layout="thd") is q_out
    for call, written in [({"out": (q_out, k_out)}, (q_out, k_out)), ({"inplace": True}, (q, k))]:
        found = ROPE(q, k, layout="thd", **call)
        assert isinstance(found, tuple)
        for result, array in zip(found, written, strict=True):
            assert result is array
            assert_right(any_kit.get(array), rotate_at(x, np.arange(5)))


def test_numpy_views_may_run_backwards_and_skip_channels():
    x = noise((5, 2, 32))[::-1, ::-1, ::-2]
    positions = np.arange(10)[::-2]
    assert_right(ROPE(x, positions=positions), rotate_at(x, positions))


def test_numpy_integers_count_as_ints():
    x = noise((5, 2, 16))
    assert_same_bits(ROPE(x, offsets=np.int32(7), layout="thd"), ROPE(x, offsets=7, layout="thd"))


def test_a_read_only_array_is_read_but_never_written():
    x = noise((2, 2, 2, 16))
    x.flags.writeable = False
    assert_right(ROPE(x[0], layout="thd"), rotate_at(x[0], [0, 1]))
    with pytest.raises(ValueError, match="q is written, but the array is read-only"):
        ROPE(x[0], inplace=True, layout="thd")
    with pytest.raises(ValueError, match="out is written, but the array is read-only"):
        ROPE(x[0], out=x[1], layout="thd")
    with pytest.raises(ValueError, match="k_cache is written, but the array is read-only"):
        ROPE(x[0], x[1], store=ropekit.Store(x, np.arange(2)))


@pytest.mark.parametrize(
    ("array", "error", "words"),
    [
        (np.zeros((1, 1, 16), np.dtype("f4").newbyteorder()), TypeError, "byte order"),
        (np.zeros(65, "u1")[1:].view("f4").reshape(1, 1, 16), ValueError, "aligned to 4 bytes"),
        (np.zeros((1, 1, 16), "f4, u1")["f0"], ValueError, "strides of whole 4-byte elements"),
        (np.zeros((1,) * 9, "f4"), ValueError, "at most 8 dimensions, but has 9"),
    ],
)
def test_numpy_memory_that_a_kernel_cannot_read_is_refused(array, error, words):
    with pytest.raises(error, match=f"^q .*{words}"):
        ROPE(array, layout="thd")


def test_a_cpu_call_allocates_only_its_result():
    q, k = np.zeros((2, 4096, 8, 32), "float32")[..., :16]
    tracemalloc.start()
    try:
        ROPE(q, k, inplace=True, layout="thd")
        in_place = tracemalloc.get_traced_memory()[1]
        ROPE(q, k, layout="thd")
        out_of_place = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert in_place < 2**14
    assert 0 <= out_of_place - q.nbytes - k.nbytes < 2**14


def test_the_extension_uses_no_memory_that_grows_with_the_input():
    growth = run_python(
        """
        import numpy as np, ropekit

        def kilobytes_at_peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])

        tokens = 2**20
        q, k, cache = np.ones((3, tokens, 1, 8), "float32")
        slots, norm = np.arange(tokens), ropekit.Norm(q[0, 0] + 0, k[0, 0] + 0, eps=1e-6)

        def call(count):
            ropekit.Rope(8)(
                q[:count], k[:count], cu_seqlens=slots[:count], inplace=True, norm=norm,
                store=ropekit.Store(cache[None], slots[:count]),
            )

        call(2**14)
        before = kilobytes_at_peak()
        call(tokens)
        print(kilobytes_at_peak() - before)
    """,
        OMP_NUM_THREADS="1",
    )
    assert int(growth) < 512


@pytest.mark.gpu
def test_a_gpu_call_allocates_only_its_result():
    torch = Kit("torch", "cuda").module
    q, k, cache = torch.ones(3, 4096, 2, 32, device="cuda")[..., :16]
    weight, slots = torch.ones(16, device="cuda"), torch.arange(4096, device="cuda")
    stages = {
        "norm": ropekit.Norm(weight, weight, eps=1e-6),
        "store": ropekit.Store(cache[None], slots),
    }
    for inplace, wanted in [(True, 0), (False, q.nbytes + k.nbytes)]:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        ROPE(q, k, inplace=inplace, **stages)
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before == wanted


def test_numpy_callers_import_no_framework():
    loaded = run_python("""
        import sys, numpy as np, ropekit
        rope = ropekit.Rope(8)
        rope(np.ones((2, 1, 8), "float16"), inplace=True, layout="thd"), rope.tables(np.arange(2))
        print([name for name in ("torch", "cupy", "ml_dtypes") if name in sys.modules], end=" ")
        print(rope.tables(np.arange(2), dtype="bfloat16")[0].dtype)
        rope(np.ones((2, 1, 8), "bfloat16"), inplace=True, layout="thd")
        assert "torch" not in sys.modules and "cupy" not in sys.modules
    """)
    assert loaded == "[] bfloat16"
