"""Rope.shift."""

import ml_dtypes
import numpy as np
import pytest
import reference
from kits import Kit, noise
from reference import DTYPES, PAIRINGS, assert_right, passing, rotate_at

import ropekit


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("delta", [-300, [5, 10**9, 0, -77]])
def test_only_the_window_of_the_given_slots_moves(kit, dtype, delta):
    before, slots = noise((3, 4, 2, 48), dtype), np.array([9, -1, 2, 4])
    cache = kit.put(before)
    given = delta if isinstance(delta, int) else kit.put(delta)
    assert ropekit.Rope(48, rotary_dim=32).shift(cache, kit.put(slots), given) is None
    rows, deltas = before.reshape(12, 2, 48), np.zeros(12, "int64")
    deltas[slots[slots >= 0]] = np.broadcast_to(delta, 4)[slots >= 0]
    exact = passing(rotate_at(rows, deltas, rotary_dim=32), rows, ~np.isin(np.arange(12), slots))
    assert_right(kit.get(cache).reshape(rows.shape), exact)


def test_delta_adds_to_every_axis(any_kit):
    before, cache = noise((1, 3, 2, 16)), any_kit.put(noise((1, 3, 2, 16)))
    ropekit.Rope.axial((4, 12)).shift(cache, any_kit.put([0, 1, 2]), any_kit.put([5, -3, 900]))
    rates = np.concatenate([reference.frequencies(width) for width in (4, 12)])
    tables = reference.cos_sin([5, -3, 900], rates)
    assert_right(any_kit.get(cache)[0], reference.rotate(before[0], *tables, pairing="interleaved"))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_an_fp8_cache_is_rounded_once_and_saturates(kit, dtype):
    before = noise((1, 3, 2, 48), dtype)
    before[0, 0, 0] = ml_dtypes.finfo(dtype).max
    cache = kit.put(before)
    ropekit.Rope(48, rotary_dim=32).shift(cache, kit.put([0, 1, 2]), 11)
    assert_right(kit.get(cache)[0], rotate_at(before[0], [11] * 3, rotary_dim=32))


@pytest.mark.parametrize("count", [2, 5000])
@pytest.mark.parametrize("per_slot", [False, True])
def test_a_repeated_slot_moves_once(any_kit, count, per_slot):
    before = noise((64, 16, 1, 8))
    slots = np.random.default_rng(0).integers(0, count // 5 + 1, count)
    deltas = -64 - np.arange(1024) * per_slot
    cache = any_kit.put(before)
    delta = any_kit.put(deltas[slots]) if per_slot else -64
    ropekit.Rope(8).shift(cache, any_kit.put(slots), delta)
    rows = before.reshape(1024, 1, 8)
    exact = passing(rotate_at(rows, deltas), rows, ~np.isin(np.arange(1024), slots))
    assert_right(any_kit.get(cache).reshape(rows.shape), exact)


def test_two_deltas_for_one_slot_are_an_error_that_leaves_its_row(kit):
    before = noise((1, 3, 2, 8))
    cache = kit.put(before)
    with kit.faults(ValueError, "slot 2 has different"):
        ropekit.Rope(8).shift(cache, kit.put([2, 0, 2, 2]), kit.put([5, 7, 5, 6]))
    kept = [kit.device == "cpu", True, True]
    assert_right(kit.get(cache)[0], passing(rotate_at(before[0], [7, 0, 0]), before[0], kept))


@pytest.mark.gpu
def test_a_captured_shift_finds_the_repeats_of_each_replay():
    kit = Kit("torch", "cuda")
    before = noise((1, 3, 2, 8))
    cache, slots, graph = kit.put(before), kit.put([0, 1, 2]), kit.module.cuda.CUDAGraph()
    with kit.module.cuda.graph(graph):
        ropekit.Rope(8).shift(cache, slots, 3)
    graph.replay()
    slots.copy_(kit.put([1, 1, -1]))
    graph.replay()
    assert_right(kit.get(cache)[0], rotate_at(before[0], [3, 6, 3]), share=2e-6)


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_a_shifted_key_is_the_key_of_the_new_position_with_one_amplitude(kit, pairing):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    rope = ropekit.Rope(32, scaling=scaling, pairing=pairing)
    q, k = noise((2, 4, 2, 32))
    cache, slots = kit.put(np.zeros((1, 4, 2, 32), "float32")), kit.put(np.arange(4))
    rope(kit.put(q), kit.put(k), offsets=5000, store=ropekit.Store(cache, slots))
    rope.shift(cache, slots, -4990)
    tables = np.multiply(
        reference.cos_sin(np.arange(10, 14), rope.frequencies()), rope.attention_factor
    )
    assert_right(kit.get(cache)[0], reference.rotate(k, *tables, pairing=pairing), share=2e-6)


@pytest.mark.parametrize(
    ("rope", "dtype", "delta", "error", "words"),
    [
        (ropekit.Rope(16), "float32", 1, ValueError, "k_cache .* 16, but got 8"),
        (ropekit.Rope(8), "float32", 1.5, TypeError, "delta must be an int.*float"),
        (ropekit.Rope(8), "float32", None, TypeError, "delta must be an int.*None"),
        (ropekit.Rope(8), "float32", np.arange(3), ValueError, r"delta must .*\[2\].*\[3\]"),
        (
            ropekit.Rope(8, scaling={"type": "dynamic", "factor": 2, "max_position_embeddings": 8}),
            "float32",
            1,
            ValueError,
            "seq_len",
        ),
    ],
)
def test_a_refused_shift_changes_nothing(rope, dtype, delta, error, words):
    cache = noise((2, 2, 1, 8), dtype)
    with pytest.raises(error, match=words):
        rope.shift(cache, np.arange(2), delta)
    reference.assert_same_bits(cache, noise((2, 2, 1, 8), dtype))
