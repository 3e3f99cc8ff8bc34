"""The write to a paged cache."""

import numpy as np
import pytest
import reference
from kits import noise
from reference import DTYPES, Exact, assert_right, assert_same_bits, normalise, passing, rotate_at

import ropekit

FP8 = ["float8_e4m3fn", "float8_e5m2"]


def assert_stored(cache, before, slots, exact, scale=1.0, share=2e-6):
    """`exact` is in the rows of the slots that are not negative, and every other byte is kept."""
    rows, before = (x.reshape(-1, *x.shape[2:]) for x in (cache, before))
    slots = np.asarray(slots)
    used = slots >= 0
    size = np.maximum(exact.size, np.abs(exact.value))
    assert_right(
        rows[slots[used]], Exact(exact.value[used] / scale, size[used] / scale), share=share
    )
    assert_same_bits(np.delete(rows, slots[used], 0), np.delete(before, slots[used], 0))


@pytest.mark.parametrize("cache_dtype", DTYPES + FP8)
@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_norm_rotation_and_store_match_the_separate_steps(kit, dtype, cache_dtype, heads_first):
    qkv, weight = noise((2, 3, 8, 64), dtype), noise((64,), dtype)
    q, k, v = np.split(qkv, [4, 6], axis=2)
    slots = np.array([[13, 0, -1], [4, 19, 7]])
    order = (0, 2, 1, 3) if heads_first else (0, 1, 2, 3)
    before = noise((5, 4, 2, 64), cache_dtype)
    k_cache, v_cache = (kit.permute(kit.put(before.transpose(order)), order) for _ in "kv")
    packed = kit.put(qkv)
    ropekit.Rope(64)(
        packed[:, :, :4],
        packed[:, :, 4:6],
        layout="bshd",
        offsets=11,
        inplace=True,
        norm=ropekit.Norm(kit.put(weight), kit.put(-weight), eps=1e-6),
        store=ropekit.Store(
            k_cache, kit.put(slots), v=packed[:, :, 6:], v_cache=v_cache, k_scale=0.3, v_scale=2
        ),
    )
    found = np.split(kit.get(packed), [4, 6], axis=2)
    for x, factor, y in zip((q, k), (weight, -weight), found, strict=False):
        exact = passing(rotate_at(normalise(x, factor, eps=1e-6), [11, 12, 13]), x, slots < 0)
        assert_right(y, exact, share=2e-6)
    assert_same_bits(found[2], v)
    assert_stored(kit.get(k_cache), before, slots, exact, 0.3)
    assert_stored(kit.get(v_cache), before, slots, Exact(reference.wide(v), 0), 2)


def test_padding_stores_nothing_and_its_position_is_no_error(kit):
    (q, k), before, (cos, sin) = noise((2, 4, 2, 16)), noise((4, 4, 2, 16)), noise((2, 16, 16))
    cache, slots = kit.put(before), np.array([5, 9, -1, -1])
    _, found = ropekit.apply(
        kit.put(q),
        kit.put(k),
        cos=kit.put(cos),
        sin=kit.put(sin),
        positions=kit.put([3, 15, 2**40, -(2**62)]),
        store=ropekit.Store(cache, kit.put(slots)),
    )
    exact = passing(reference.rotate(k, cos[[3, 15, 0, 0]], sin[[3, 15, 0, 0]]), k, slots < 0)
    assert_right(kit.get(found), exact)
    assert_stored(kit.get(cache), before, slots, exact)


def test_mla_stores_the_whole_latent_row(kit):
    q, k = noise((3, 128, 192), "bfloat16"), noise((3, 1, 576), "bfloat16")
    before, slots = noise((2, 4, 1, 576), "bfloat16"), [6, 1, 2]
    cache, window = kit.put(before), {"rotary_dim": 64, "rotary_offset": -64}
    found_q, found_k = ropekit.Rope(192, **window)(
        kit.put(q), kit.put(k), offsets=9, inplace=True, store=ropekit.Store(cache, kit.put(slots))
    )
    assert_right(kit.get(found_q), rotate_at(q, [9, 10, 11], **window))
    assert_stored(kit.get(cache), before, slots, rotate_at(k, [9, 10, 11], **window))
    assert_same_bits(kit.get(cache).reshape(8, 1, 576)[slots], kit.get(found_k))


def test_fp8_saturates(kit):
    q, k = (kit.put([[[400, 400]]], "bfloat16") for _ in "qk")
    cache = kit.put(np.zeros((1, 1, 1, 2)), "float8_e4m3fn")
    ropekit.Rope(2)(q, k, offsets=1, store=ropekit.Store(cache, kit.put([0])))
    assert reference.wide(kit.get(cache)).ravel().tolist() == [-120, 448]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("cache_dtype", FP8)
def test_every_bfloat16_value_converts_to_fp8(kit, cache_dtype):
    v = np.arange(2**16, dtype="uint16").view("bfloat16").reshape(1, 512, 128)
    q, k = (kit.put(noise((1, 1, 8), "bfloat16")) for _ in "qk")
    k_cache, v_cache = (kit.put(np.zeros((1, *x.shape)), cache_dtype) for x in (k, v))
    store = ropekit.Store(k_cache, kit.put([0]), v=kit.put(v), v_cache=v_cache)
    ropekit.Rope(8)(q, k, store=store)
    largest = 448 if cache_dtype == "float8_e4m3fn" else 57344
    wanted = np.clip(v.astype("float32"), -largest, largest).astype(cache_dtype)
    np.testing.assert_array_equal(reference.wide(kit.get(v_cache)[0]), reference.wide(wanted))
