"""Rope.tables."""

import numpy as np
import pytest
import reference
from kits import noise
from reference import DTYPES, Exact, assert_right

import ropekit

POSITIONS = np.array([[0, 1, -7], [4095, 1_048_575, 2**31 - 1]])


def test_tables_are_float32_and_of_the_kind_of_the_positions(any_kit):
    positions = any_kit.put(POSITIONS)
    tables = ropekit.Rope(64, rotary_dim=32).tables(positions)
    wanted = reference.cos_sin(POSITIONS, ropekit.Rope(32).frequencies())
    for found, exact in zip(tables, wanted, strict=True):
        assert (type(found), found.device) == (type(positions), positions.device)
        assert any_kit.get(found).dtype == np.float32
        assert_right(any_kit.get(found), Exact(exact, 1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_tables_include_the_amplitude(kit, dtype):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    rope, positions = ropekit.Rope(32, scaling=scaling), np.arange(-3, 200)
    tables = rope.tables(kit.put(positions, "int32"), dtype=getattr(kit.module, dtype))
    for found, exact in zip(tables, reference.cos_sin(positions, rope.frequencies()), strict=True):
        assert kit.get(found).dtype == dtype
        assert_right(kit.get(found), Exact(exact * (0.1 * np.log(4) + 1), 1))


@pytest.mark.parametrize("rope", [ropekit.Rope(16, blocks=2), ropekit.Rope.axial((4, 12))])
def test_applying_the_tables_is_calling_the_rope(kit, rope):
    x = kit.put(noise((2, 3, 2, 16), "float64"))
    positions = kit.put(noise((2, 3) if rope.axes is None else (2, 2, 3)) * 50)
    cos, sin = rope.tables(positions, dtype="float64")
    assert cos.shape == sin.shape == (2, 3, 8)
    window = {"pairing": rope.pairing, "rotary_dim": 16, "blocks": 1 if rope.axes else 2}
    found = ropekit.apply(x, cos=cos, sin=sin, layout="bshd", **window)
    wanted = rope(x, positions=positions, layout="bshd")
    np.testing.assert_allclose(kit.get(found), kit.get(wanted), rtol=0, atol=1e-12)


def test_no_positions_give_empty_tables(kit):
    assert ropekit.Rope(8).tables(kit.put([], "int64"))[0].shape == (0, 4)


@pytest.mark.parametrize(
    ("positions", "dtype", "error", "words"),
    [
        ([1, 2], None, TypeError, "positions must be a NumPy, PyTorch or CuPy array.*list"),
        (np.zeros(2, "float16"), None, TypeError, "positions must be .* but got float16"),
        (np.zeros((1, 1, 2), "int64"), None, ValueError, r"positions must .*\[1, 1, 2\]"),
        (np.array([np.inf]), None, IndexError, "positions must be finite, but got inf"),
        (np.arange(2), "int32", TypeError, "but got int32"),
    ],
)
def test_bad_arguments_are_refused(positions, dtype, error, words):
    with pytest.raises(error, match=words):
        ropekit.Rope(8).tables(positions, dtype=dtype)


@pytest.mark.parametrize("dtype", [int, str, "no such type"])
def test_a_type_that_no_table_can_have_is_named(any_kit, dtype):
    with pytest.raises(TypeError, match="dtype must be float32"):
        ropekit.Rope(8).tables(any_kit.put(np.arange(2)), dtype=dtype)
