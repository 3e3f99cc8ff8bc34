"""Conventions, shapes and memory."""

import numpy as np
import pytest
import reference
from kits import noise
from reference import DTYPES, ORDERS, PAIRINGS, assert_right, assert_same_bits, rotate, rotate_at

import ropekit


@pytest.mark.parametrize(
    ("pairing", "wanted"),
    [
        ("half", [-1.984111, 1.959901, 2.462378, 4.019800]),
        ("interleaved", [-1.142640, 1.922076, 2.959851, 4.029800]),
        ("interleaved_to_half", [-1.142640, 2.959851, 1.922076, 4.029800]),
    ],
)
def test_one_head_matches_values_worked_by_hand(any_kit, pairing, wanted):
    x = np.array([[[1, 2, 3, 4]]], "float32")
    found = ropekit.Rope(4, pairing=pairing)(any_kit.put(x), offsets=1, layout="thd")
    np.testing.assert_allclose(any_kit.get(found)[0, 0], wanted, atol=1e-6)
    np.testing.assert_allclose(rotate_at(x, [1], pairing=pairing).value[0, 0], wanted, atol=1e-6)


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("width", [12, 24])
def test_unrelated_coefficients_follow_the_formula_and_its_transpose(kit, pairing, blocks, width):
    x, y = noise((5, 2, 32), "float64"), noise((5, 2, 32), "float64", seed=1)
    cos, sin = noise((2, 5, width), "float64")
    window = {"pairing": pairing, "rotary_dim": 24, "rotary_offset": 6, "blocks": blocks}
    tables = {"cos": kit.put(cos), "sin": kit.put(sin)}
    forward = kit.get(ropekit.apply(kit.put(x), layout="thd", **tables, **window))
    adjoint = kit.get(ropekit.apply(kit.put(y), layout="thd", **tables, **window, adjoint=True))
    assert_right(forward, rotate(x, cos, sin, **window))
    assert_right(adjoint, rotate(y, cos, sin, **window, adjoint=True))
    assert np.vdot(forward, y) == pytest.approx(np.vdot(x, adjoint), rel=1e-12)


@pytest.mark.parametrize("width", [8, 16])
def test_angles_are_radians(kit, width):
    x, angles = noise((5, 2, 16)), noise((5, width)) * 1000
    found = ropekit.apply(kit.put(x), angles=kit.put(angles), rotary_dim=16, layout="thd")
    exact = reference.wide(angles)
    assert_right(kit.get(found), rotate(x, np.cos(exact), np.sin(exact)))


@pytest.mark.parametrize("layout", ORDERS)
@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_layout_rotates_every_batch_row(kit, layout, length, dtype):
    q, k = noise((3, length, 4, 128), dtype), noise((3, length, 2, 128), dtype)
    order = ORDERS[layout]
    for inplace in (False, True):
        arrays = [kit.put(x.transpose(order)) for x in (q, k)]
        found = ropekit.Rope(128)(*arrays, layout=layout, offsets=7, inplace=inplace)
        for x, y in zip((q, k), found, strict=True):
            assert_right(kit.get(y).transpose(order), rotate_at(x, np.arange(length) + 7))


@pytest.mark.parametrize("shape", [(70_000, 1, 1, 8), (1, 70_000, 1, 8), (1, 1, 70_000, 8)])
def test_a_dimension_may_be_longer_than_a_cuda_grid(kit, shape):
    x = noise(shape)
    found = ropekit.Rope(8)(kit.put(x), layout="bshd", offsets=3)
    assert_right(kit.get(found), rotate_at(x, np.arange(shape[1]) + 3))


def assert_only_views_turn(kit, elements, cut, **window):
    """Rotates in place the views that `cut` takes from a buffer, and checks the whole buffer."""
    before = noise((elements,), "bfloat16")
    buffer = kit.put(before)
    views = cut(buffer)
    ropekit.Rope(views[0].shape[-1], **window)(*views, offsets=1, inplace=True, layout="thd")
    exact = reference.Exact(reference.wide(before), np.zeros(elements))
    for x, value, size in zip(cut(before), cut(exact.value), cut(exact.size), strict=True):
        value[...], size[...] = rotate_at(x, np.arange(len(x)) + 1, **window)
    assert_right(kit.get(buffer), exact)


def test_views_with_unrelated_strides_turn_in_place(kit):
    def cut(buffer):
        q = buffer[: 8 * 16384].reshape(8, 64, 256)[:, :, 192:]
        k = buffer[8 * 16384 :].reshape(8, 41, 64)[:, 40:]
        return q, k

    assert_only_views_turn(kit, 8 * (16384 + 2624), cut)


def test_slices_of_packed_qkv_turn_in_place(kit):
    def cut(buffer):
        qkv = buffer.reshape(9, 8, 64)
        return qkv[:, :4], qkv[:, 4:6]

    assert_only_views_turn(kit, 9 * 8 * 64, cut)


@pytest.mark.parametrize("head_dim", [72, 80, 96, 160, 576])
@pytest.mark.parametrize("pairing", ["half", "interleaved"])
def test_odd_sizes_and_addresses_leave_their_guards_intact(kit, head_dim, pairing):
    count = 3 * 2 * head_dim
    for rotary_dim in (6, 20, 24, min(head_dim, 512)):
        for guard in (64, 65):

            def cut(buffer, guard=guard):
                return [buffer[guard:-guard].reshape(3, 2, head_dim)]

            assert_only_views_turn(
                kit, count + 2 * guard, cut, pairing=pairing, rotary_dim=rotary_dim
            )


@pytest.mark.parametrize("dtype", DTYPES)
def test_channels_outside_the_window_are_exact_copies(kit, dtype):
    x = noise((6, 3, 96), dtype)
    x[:, :, 40:44] = [np.nan, np.inf, -0.0, 1e-40]
    out = kit.put(np.full((6, 3, 80), np.nan), dtype)
    ropekit.Rope(80, rotary_dim=32)(kit.put(x)[:, :, :80], out=out, layout="thd")
    assert_same_bits(kit.get(out)[..., 32:], x[..., 32:80])
    assert_right(kit.get(out)[..., :32], rotate_at(x[..., :32], np.arange(6)))


def test_a_window_from_the_end_fits_heads_of_any_size(kit):
    q, k = noise((3, 4, 192)), noise((3, 1, 576))
    window = {"rotary_dim": 64, "rotary_offset": -64, "pairing": "interleaved"}
    found = ropekit.Rope(192, **window)(kit.put(q), kit.put(k), layout="thd")
    for x, y in zip((q, k), found, strict=True):
        assert_right(kit.get(y), rotate_at(x, np.arange(3), **window))


def test_an_absent_or_empty_tensor_leaves_the_other_its_bits(kit):
    rope = ropekit.Rope(64)
    q, k, headless = (kit.put(noise((5, heads, 64), "bfloat16")) for heads in (4, 2, 0))
    joint_q, joint_k = map(kit.get, rope(q, k, layout="thd"))
    assert_same_bits(kit.get(rope(q, layout="thd")), joint_q)
    assert_same_bits(kit.get(rope(q, headless, layout="thd")[0]), joint_q)
    assert_same_bits(kit.get(rope(headless, k, layout="thd")[1]), joint_k)


@pytest.mark.parametrize("shape", [(0, 5, 2, 8), (2, 0, 2, 8), (2, 5, 0, 8)])
def test_a_call_with_no_elements_succeeds(any_kit, shape):
    q, k, table = (any_kit.put(noise(each)) for each in (shape, shape, (5, 8)))
    assert ropekit.Rope(8)(q, k, layout="bshd")[1].shape == shape
    assert ropekit.apply(q, k, cos=table, sin=table, layout="bshd", inplace=True)[1] is k


@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize("layout", ORDERS)
@pytest.mark.parametrize("batch", ["own", "one", "expanded"])
def test_each_sequence_uses_its_own_table(kit, batch, layout, adjoint):
    x, order = noise((2, 5, 3, 16)), ORDERS[layout]
    cos, sin = noise((2, 2 if batch == "own" else 1, 5, 16))
    tables = {"cos": kit.put(cos), "sin": kit.put(sin)}
    if batch == "expanded":
        tables = {name: table.expand(2, 5, 16) for name, table in tables.items()}
    found = ropekit.apply(kit.put(x.transpose(order)), **tables, layout=layout, adjoint=adjoint)
    assert_right(kit.get(found).transpose(order), rotate(x, cos, sin, adjoint=adjoint))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("table_dtype", DTYPES)
def test_the_tables_type_is_independent_of_the_datas(kit, dtype, table_dtype):
    x, (cos, sin) = noise((5, 3, 32), dtype), noise((2, 5, 16), table_dtype)
    found = kit.get(
        ropekit.apply(kit.put(x), cos=kit.put(cos), sin=kit.put(sin), rotary_dim=32, layout="thd")
    )
    assert found.dtype == dtype
    assert_right(found, rotate(x, cos, sin))
