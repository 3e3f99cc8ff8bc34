"""A seq_len that chooses the frequencies of too short a context is an error."""

import numpy as np
import pytest
import reference
from kits import noise
from reference import assert_right, assert_same_bits, passing

import ropekit

TRAINED = 64
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "max_position_embeddings": TRAINED}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": TRAINED,
    "attention_factor": 1.0,
}
X = noise((3, 2, 8))


def frequencies(scaling, seq_len):
    if seq_len <= TRAINED:
        return reference.frequencies(8)
    if scaling is LONGROPE:
        return reference.frequencies(8) / 4
    return reference.frequencies(8, 10000 * (2 * seq_len / TRAINED - 1) ** (8 / 6))


@pytest.mark.parametrize(
    ("scaling", "seq_len", "last"),
    [(DYNAMIC, 1, 63), (DYNAMIC, 100, 99), (LONGROPE, 1, 63), (LONGROPE, 65, 8000)],
)
def test_every_position_that_has_the_same_frequencies_is_taken(kit, scaling, seq_len, last):
    rope, positions = ropekit.Rope(8, scaling=scaling), np.arange(last - 2, last + 1)
    exact = reference.rotate(X, *reference.cos_sin(positions, frequencies(scaling, seq_len)))
    for place in ({"offsets": last - 2}, {"positions": kit.put(positions)}):
        assert_right(kit.get(rope(kit.put(X), layout="thd", seq_len=seq_len, **place)), exact)


SHORT = [(DYNAMIC, 1, 64), (DYNAMIC, 100, 100), (LONGROPE, 1, 8000), (LONGROPE, 64, 64)]


@pytest.mark.parametrize(("scaling", "seq_len", "position"), SHORT)
def test_an_int_offset_past_that_is_refused_at_once(kit, scaling, seq_len, position):
    rope, x = ropekit.Rope(8, scaling=scaling), kit.put(X)
    with pytest.raises(ValueError, match="seq_len must be the whole sequence's length"):
        rope(x, layout="thd", offsets=position - 2, seq_len=seq_len, inplace=True)
    assert_same_bits(kit.get(x), X)


@pytest.mark.parametrize(("scaling", "seq_len", "position"), SHORT)
@pytest.mark.parametrize("way", ["positions", "fractional", "offsets", "tables"])
def test_so_is_a_position_in_an_array(kit, scaling, seq_len, position, way):
    rope, positions = ropekit.Rope(8, scaling=scaling), np.array([0, position, 1])
    with kit.faults(ValueError, f"seq_len .* has position {position}"):
        if way == "tables":
            rope.tables(kit.put(positions), seq_len=seq_len)
        elif way == "offsets":
            rope(kit.put(X[:, None]), layout="bshd", offsets=kit.put(positions), seq_len=seq_len)
        else:
            given = kit.put(positions, "float32" if way == "fractional" else None)
            rope(kit.put(X), positions=given, seq_len=seq_len)


def test_any_axis_counts(kit):
    rope = ropekit.Rope(8, scaling=DYNAMIC, axes=[0, 0, 1, 2])
    with kit.faults(ValueError, "seq_len .* has position 70"):
        rope(kit.put(X), positions=kit.put([[0, 1, 2], [0, 1, 2], [0, 70, 2]]), seq_len=3)


def test_padding_tokens_are_exempt(kit):
    rope, positions = ropekit.Rope(8, scaling=DYNAMIC), kit.put([5, 6, 8000])
    tables = reference.cos_sin([5, 6, 0], frequencies(DYNAMIC, 7))
    exact = passing(reference.rotate(X, *tables), X, [False, False, True])
    store = ropekit.Store(kit.put(np.zeros((1, 2, 2, 8), "float32")), kit.put([0, 1, -1]))
    for padding in ({"store": store}, {"cu_seqlens": kit.put([0, 2])}):
        q, _ = rope(kit.put(X), kit.put(X), positions=positions, seq_len=7, **padding)
        assert_right(kit.get(q), exact)
