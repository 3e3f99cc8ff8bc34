"""Where each token's position comes from."""

import numpy as np
import pytest
import reference
from kits import noise
from reference import ORDERS, assert_right, assert_same_bits, passing, rotate, rotate_at

import ropekit

POSITIONS = np.array([[9, 4, 7], [1, 30, 2]])


@pytest.mark.parametrize("index_dtype", ["int32", "int64"])
@pytest.mark.parametrize(
    ("layout", "call", "wanted"),
    [
        ("bshd", {}, [0, 1, 2]),
        ("bshd", {"positions": POSITIONS}, POSITIONS),
        ("bhsd", {"positions": POSITIONS}, POSITIONS),
        ("sbhd", {"positions": POSITIONS.T}, POSITIONS),
        ("bshd", {"positions": POSITIONS[:1]}, POSITIONS[0]),
        ("bhsd", {"positions": POSITIONS[0]}, POSITIONS[0]),
        ("sbhd", {"positions": POSITIONS[0]}, POSITIONS[0]),
        ("bshd", {"offsets": 5}, [5, 6, 7]),
        ("bshd", {"offsets": [5, 20]}, [[5, 6, 7], [20, 21, 22]]),
        ("sbhd", {"offsets": [5, 20]}, [[5, 6, 7], [20, 21, 22]]),
        ("bshd", {"positions": POSITIONS, "offsets": -1}, POSITIONS - 1),
        ("bshd", {"positions": POSITIONS, "offsets": POSITIONS}, 2 * POSITIONS),
        ("bshd", {"positions": POSITIONS[0], "offsets": [[1], [2]]}, [[10, 5, 8], [11, 6, 9]]),
        ("sbhd", {"positions": POSITIONS[0], "offsets": [[1, 2]]}, [[10, 5, 8], [11, 6, 9]]),
    ],
)
def test_a_position_is_the_index_or_the_given_one_plus_offsets(
    kit, layout, call, wanted, index_dtype
):
    x, table, order = noise((2, 3, 2, 16)), noise((64, 16)), ORDERS[layout]
    call = {k: v if isinstance(v, int) else kit.put(v, index_dtype) for k, v in call.items()}
    data = kit.put(x.transpose(order))
    by_rope = ropekit.Rope(16)(data, layout=layout, **call)
    by_table = ropekit.apply(data, cos=kit.put(table), sin=kit.put(-table), layout=layout, **call)
    assert_right(kit.get(by_rope).transpose(order), rotate_at(x, wanted))
    assert_right(kit.get(by_table).transpose(order), rotate(x, table[wanted], -table[wanted]))


def test_cu_seqlens_restarts_positions_and_pads_the_rest(kit):
    x = noise((7, 2, 16))
    padding = np.arange(7) >= 5
    rope, boundaries = ropekit.Rope(16), kit.put([0, 2, 2, 5], "int32")
    found = rope(kit.put(x), cu_seqlens=boundaries)
    assert_right(kit.get(found), passing(rotate_at(x, [0, 1, 0, 1, 2, 0, 0]), x, padding))
    found = rope(kit.put(x), cu_seqlens=boundaries, offsets=kit.put([10, 20, 30]))
    assert_right(kit.get(found), passing(rotate_at(x, [10, 11, 30, 31, 32, 0, 0]), x, padding))


def test_cu_seqlens_selects_a_table_beside_positions(kit):
    x, (cos, sin) = noise((5, 2, 16)), noise((2, 3, 8, 16))
    sequences, positions = [0, 0, 2, 2, 2], [7, 1, 3, 3, 0]
    found = ropekit.apply(
        kit.put(x),
        cos=kit.put(cos),
        sin=kit.put(sin),
        positions=kit.put(positions),
        cu_seqlens=kit.put([0, 2, 2, 5]),
    )
    assert_right(kit.get(found), rotate(x, cos[sequences, positions], sin[sequences, positions]))


def test_thousands_of_uneven_sequences(kit):
    cuts = np.sort(np.random.default_rng(0).integers(0, 20_000, 2400))
    boundaries = np.concatenate([[0], cuts, [65_536]])
    positions = np.arange(65_536) - np.repeat(boundaries[:-1], np.diff(boundaries))
    x = noise((65_536, 1, 4))
    found = ropekit.Rope(4)(kit.put(x), cu_seqlens=kit.put(boundaries, "int32"))
    assert_right(kit.get(found), rotate_at(x, positions))


@pytest.mark.parametrize(
    ("position", "wanted"),
    [
        (-1, (0.540302, -0.841471)),
        (131_071, (-0.817983, -0.575242)),
        (1_048_575, (0.788042, -0.615621)),
    ],
)
def test_a_unit_pair_matches_values_worked_by_hand(kit, position, wanted):
    x = kit.put([[[1, 0]]], "float32")
    for call in ({"positions": kit.put([position])}, {"offsets": position}):
        np.testing.assert_allclose(
            kit.get(ropekit.Rope(2)(x, layout="thd", **call))[0, 0], wanted, atol=1e-6
        )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fractional_positions_are_multiplied_in_float64(kit, dtype):
    x, positions = noise((4, 2, 32)), np.array([0.5, -3.25, 1e6 + 0.1, 12345.678], dtype)
    found = ropekit.Rope(32)(kit.put(x), positions=kit.put(positions), offsets=2**25)
    assert_right(kit.get(found), rotate_at(x, reference.wide(positions) + 2**25))


def test_offsets_add_to_every_axis(kit):
    axes = np.array([2, 0, 1, 1, 0, 2, 2, 0])
    x, positions = noise((2, 3, 2, 16)), np.stack([POSITIONS, POSITIONS * 3, -POSITIONS])
    found = ropekit.Rope(16, axes=axes)(
        kit.put(x), layout="bshd", positions=kit.put(positions), offsets=kit.put([[5], [8]])
    )
    per_pair = np.moveaxis((positions + np.array([[5], [8]]))[axes], 0, -1)
    angles = per_pair * reference.frequencies(16)
    assert_right(kit.get(found), rotate(x, np.cos(angles), np.sin(angles)))


def test_a_rope_keeps_no_state_between_lengths(kit):
    scaling = {"rope_type": "dynamic", "factor": 2.0, "max_position_embeddings": 64}
    rope, x = ropekit.Rope(32, scaling=scaling), kit.put(noise((16, 2, 32)))
    first, longer, third = (
        kit.get(rope(x, seq_len=length, layout="thd")) for length in (16, 128, 16)
    )
    assert_same_bits(third, first)
    assert not np.allclose(longer, first)


def test_each_token_finds_its_sequence_among_any_number_of_them(kit):
    rope = ropekit.Rope(2)
    for count in [*range(1, 70), 255, 256, 257, 2401]:
        lengths = np.random.default_rng(count).integers(0, 4, count)
        wanted = np.concatenate([1000 * i + np.arange(n) for i, n in enumerate(lengths)])
        x = noise((len(wanted), 1, 2))
        starts, offsets = kit.put([0, *lengths.cumsum()]), kit.put(1000 * np.arange(count))
        found = rope(kit.put(x), cu_seqlens=starts, offsets=offsets)
        assert_right(kit.get(found), rotate_at(x, wanted))
