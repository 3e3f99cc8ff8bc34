import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from vendor_reference import route  # noqa: F401

from ropekit.compat.ascend import muls

SCALARS = [1, 0.5, -1.5, 2, 0.1, -3.3e-5, 1000.7, 70001, 3e9, 1e30, 0, math.inf, math.nan]
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int16, torch.int32, torch.int64]
EVERY_16_BITS = torch.arange(-(2**15), 2**15).to(torch.int16)

pytestmark = [
    pytest.mark.filterwarnings("ignore:ComplexHalf support"),
    pytest.mark.usefixtures("route"),
]


def product(values, scalar):
    with np.errstate(all="ignore"):
        return np.asarray(values, np.float32) * np.float32(scalar)


def assert_same_floats(got, expected):
    got = got.cpu()
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit() & ~got.isnan(), expected.signbit() & ~got.isnan())


def ties_away(value):
    return int(math.copysign(1, value)) * math.floor(abs(Fraction(value)) + Fraction(1, 2))


def integer_muls(x, scalar, bits):
    """The vendor's table, in Python's exact integers."""
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    step = 2 ** max(abs(x).bit_length() - 24, 0)
    value = float(product(ties_away(Fraction(x, step)) * float(step), scalar))
    if not math.isfinite(value):
        return 0 if math.isnan(value) else high if value > 0 else low
    if bits == 16:
        return (int(value) - low) % 2**16 + low
    return min(max(int(value) if bits == 32 else ties_away(value), low), high)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_is_rounded_once(dtype, device):
    x = EVERY_16_BITS.view(dtype)
    for scalar in SCALARS:
        expected = torch.from_numpy(product(x.float(), scalar)).to(dtype)
        assert_same_floats(muls(x.to(device), scalar), expected)


def test_every_int16_goes_toward_zero_and_wraps(device):
    for scalar in SCALARS:
        exact = product(EVERY_16_BITS, scalar).astype(np.float64)
        wrapped = (
            np.trunc(np.nan_to_num(exact, posinf=0, neginf=0)) % 2**16 + 2**15
        ) % 2**16 - 2**15
        expected = np.select([exact == math.inf, exact == -math.inf], [32767, -32768], wrapped)
        np.testing.assert_array_equal(muls(EVERY_16_BITS.to(device), scalar).cpu(), expected)


@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.int16, 16), (torch.int32, 32), (torch.int64, 64)]
)
def test_integers_at_their_ties_and_limits(dtype, bits, device):
    values = {0, 3, 5, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1}
    for top in range(bits - 1):
        tie = 2**top >> 24
        for rest in (-1, 0, tie - 1, tie, tie + 1, 3 * tie):
            values |= {2**top + rest, -(2**top) - rest}
    values = sorted(values)
    x = torch.tensor(values, dtype=dtype, device=device)
    for scalar in [*SCALARS, -math.inf, 0.49999997]:
        assert muls(x, scalar).tolist() == [integer_muls(value, scalar, bits) for value in values]


@pytest.mark.parametrize(
    ("dtype", "x", "scalar", "expected"),
    [
        (torch.int16, 20000, 2, -25536),
        (torch.int32, 3, 0.5, 1),
        (torch.int64, 3, 0.5, 2),
        (torch.int32, 2**30, 4, 2147483647),
        (torch.int32, 16777217, 1, 16777218),
    ],
)
def test_the_vendors_examples(dtype, x, scalar, expected, device):
    assert muls(torch.tensor(x, dtype=dtype, device=device), scalar).item() == expected


def test_float32_follows_ieee_with_a_float32_scalar(device):
    specials = torch.tensor([0.0, -0.0, 1e-45, 3.4e38, math.inf, -math.inf, math.nan])
    x = torch.cat([specials, torch.randint(-(2**31), 2**31, (5000,)).int().view(torch.float32)])
    for scalar in SCALARS:
        assert_same_floats(muls(x.to(device), scalar), torch.from_numpy(product(x, scalar)))


@pytest.mark.parametrize("part", [torch.float16, torch.float32])
def test_complex_values_are_scaled_part_by_part(part, device):
    parts = EVERY_16_BITS[torch.randperm(2**16)].view(torch.float16).to(part).view(-1, 2)
    for scalar in SCALARS:
        result = muls(torch.view_as_complex(parts.to(device)), scalar)
        expected = torch.from_numpy(product(parts.float(), scalar)).to(part)
        assert_same_floats(torch.view_as_real(result), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.flatten()[1:],
        lambda x: x.flatten()[:-3],
        lambda x: x[:, 1:, :37],
        lambda x: x[::2, :, 1::3],
        lambda x: x.permute(2, 0, 1),
        lambda x: x[:0],
    ],
)
def test_a_view_is_scaled_and_nothing_around_it(dtype, view, device):
    memory = torch.randint(-50, 50, (5, 33, 40), device=device).to(dtype)
    expected = memory.clone()
    view(expected).mul_(2)
    x = view(memory)
    assert torch.equal(muls(x, 2), view(expected))
    assert muls(x, 2, out=x) is x
    assert torch.equal(memory, expected)
    assert memory._version > 0


def test_an_expanded_input_and_a_large_one(device):
    row = torch.arange(3001.0, device=device)
    x = row.expand(1500, -1)
    assert torch.equal(muls(x, 3), x * 3)
    assert torch.equal(muls(x.contiguous(), 3), x * 3)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(route):  # noqa: F811
    if route == "pytorch":
        pytest.skip("its int64 temporaries would fill the GPU, and its indexing is PyTorch's")
    x = torch.ones(2**31 + 11, dtype=torch.int16, device="cuda")
    muls(x, 3, out=x)
    assert x.min() == x.max() == 3


@pytest.mark.gpu
def test_a_call_is_captured_on_the_current_stream():
    x = torch.ones(1000, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        muls(x, 2, out=x)
    graph.replay()
    graph.replay()
    assert x.tolist() == [4] * 1000


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int16, np.complex64])
def test_numpy_arrays_keep_their_kind_and_type(dtype):
    result = muls(np.arange(6).astype(dtype)[::-1], np.float32(2))
    assert result.dtype == dtype
    assert result.tolist() == [10, 8, 6, 4, 2, 0]


@pytest.mark.gpu
def test_cupy_arrays_keep_their_kind():
    cupy = pytest.importorskip("cupy")
    result = muls(cupy.arange(6, dtype=cupy.float16)[::-2], 2)
    assert isinstance(result, cupy.ndarray)
    assert result.tolist() == [10, 6, 2]


def test_bad_arguments_are_named_and_nothing_changes(device):
    x = torch.arange(8.0, device=device)
    for arguments, out, error, message in [
        ((x.double(), 2), None, TypeError, "x must be .* but got float64"),
        ((x, 2), x.half(), TypeError, "out must have the type of x"),
        ((x[:1], 2), x[4:], ValueError, "out must have the shape of x"),
        ((x, x), x, TypeError, "tensor with one real value"),
        ((x.int(), x[0]), None, TypeError, "scalar must be a number"),
        ((x, "2"), x, TypeError, "scalar"),
        ((x, 2j), x, TypeError, "scalar"),
        (([1.0], 2), None, TypeError, "x must"),
    ]:
        with pytest.raises(error, match=message):
            muls(*arguments, out=out)
    assert x.tolist() == list(range(8))


@pytest.mark.parametrize("route", ["extension"], indirect=True)
def test_an_output_that_overlaps_is_refused(device):
    x = torch.arange(8.0, device=device)
    with pytest.raises(ValueError, match="out is written, so it must not overlap x"):
        muls(x[:4], 2, out=x[1:5])
    with pytest.raises(ValueError, match="expanded"):
        muls(x[:4], 2, out=x[7].expand(4))
    assert x.tolist() == list(range(8))


@pytest.mark.parametrize("route", ["extension"], indirect=True)
def test_a_read_only_array_is_not_written():
    x = np.ones(3, np.float32)
    x.flags.writeable = False
    assert muls(x, 2).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="out"):
        muls(x, 2, out=x)


def test_a_lazily_conjugated_view_is_read_and_written_by_its_value():
    x = torch.tensor([1 + 3j])
    assert muls(x.conj(), 2).tolist() == [2 - 6j]
    muls(torch.tensor([2 + 5j]), 2, out=x.conj())
    assert x.tolist() == [4 - 10j]
