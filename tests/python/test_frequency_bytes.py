"""Rope.device_frequencies, read as include/ropekit/device/frequencies.h lays it out."""

import numpy as np
import pytest
import reference

import ropekit

FIELDS = [("turns", "u8", 256), ("axis", "u1", 256), ("amplitude", "f8"), ("max_length", "i8")]
STRUCT = np.dtype([*FIELDS, ("pairs", "i4"), ("axis_count", "i4")])


def test_the_bytes_hold_each_pairs_turns_and_axis():
    rates, axes = reference.frequencies(8), [0, 2, 1, 2]
    rope = ropekit.Rope(16, rotary_dim=8, inv_freq=rates, attention_factor=1.5, axes=axes)
    (found,) = np.frombuffer(rope.device_frequencies(), STRUCT)
    np.testing.assert_allclose(found["turns"][:4] / 2**64, rates / (2 * np.pi), rtol=1e-14)
    assert found["axis"].tolist() == axes + [0] * 252 and not found["turns"][4:].any()
    assert found.item()[2:] == (1.5, 0, 4, 3)


def test_the_sequence_length_chooses_them():
    rope = ropekit.Rope(8, scaling={"type": "dynamic", "factor": 2, "max_position_embeddings": 8})
    (found,) = np.frombuffer(rope.device_frequencies(16), STRUCT)
    rates = reference.frequencies(8, 10000 * 3 ** (8 / 6))
    np.testing.assert_allclose(found["turns"][:4] / 2**64, rates / (2 * np.pi), rtol=1e-13)
    assert found["max_length"] == 16
    for seq_len in (None, 0):
        with pytest.raises(ValueError, match="seq_len"):
            rope.device_frequencies(seq_len)
