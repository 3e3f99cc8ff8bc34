import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from vendor_cases import BATCH, HEAD, ROWS, SEQ
from vendor_cases import AiterCase as Case
from vendor_reference import (
    DTYPES,
    assert_position_is_reported,
    assert_rounded,
    random,
    rotate,
    route,  # noqa: F401
)

from ropekit.compat import aiter

pytestmark = pytest.mark.usefixtures("route")

FLAGS = list(itertools.product([0, 1], [False, True], [False, True]))
SBHD_STEMS = [
    f"rope{kind}{channels}"
    for kind in ["", "_cached", "_cached_positions", "_cached_positions_offsets"]
    for channels in ["", "_2c"]
]
STEMS = [*SBHD_STEMS, "rope_thd", "rope_2d"]
BACKWARD_STEMS = [stem for stem in STEMS if "positions" not in stem]


def every_flag(stem, device):
    return (Case(stem, device, flags, width) for flags in FLAGS for width in (HEAD, 20))


@pytest.mark.parametrize("stem", STEMS)
def test_each_forward_form_follows_every_flag(stem, device):
    for case in every_flag(stem, device):
        outputs = [torch.full_like(x, torch.nan) for x in case.inputs]
        assert case.call("_fwd_impl", *outputs, *case.inputs) is None
        case.check(outputs, case.forward)
        case.check(case.call("_fwd", *case.inputs), case.forward)
        copies = [x.clone() for x in case.inputs]
        assert case.call("_fwd_inplace", *copies) is None
        case.check(copies, case.forward)


@pytest.mark.parametrize("stem", BACKWARD_STEMS)
def test_each_backward_form_is_the_adjoint_of_its_forward(stem, device):
    for case in every_flag(stem, device):
        outputs = [torch.full_like(x, torch.nan) for x in case.inputs]
        assert case.call("_bwd_impl", *outputs, *case.inputs) is None
        case.check(outputs, case.adjoint)
        case.check(case.call("_bwd", *case.inputs), case.adjoint)


@pytest.mark.parametrize("stem", STEMS)
def test_data_and_tables_take_all_nine_pairs_of_types(stem, device):
    for dtype, table_dtype in itertools.product(DTYPES, DTYPES):
        case = Case(stem, device, (0, True, True), 32, dtype, table_dtype)
        case.check(case.call("_fwd", *case.inputs), case.forward)


@pytest.mark.parametrize("stem", SBHD_STEMS)
def test_a_transposed_output_lies_in_batch_major_memory(stem, device):
    case = Case(stem, device)
    forms = {"_fwd": case.forward} | ({"_bwd": case.adjoint} if stem in BACKWARD_STEMS else {})
    for suffix, reference in forms.items():
        results = case.call(suffix, *case.inputs, transpose_output=True)
        case.check(results, reference)
        for result in results if "2c" in stem else [results]:
            assert result.transpose(0, 1).is_contiguous()


@pytest.mark.parametrize(
    ("name", "stem"),
    [
        ("RoPE", "rope"),
        ("RoPECached", "rope_cached"),
        ("RoPETHD", "rope_thd"),
        ("RoPE2D", "rope_2d"),
    ],
)
def test_autograd_classes_give_the_adjoint(name, stem, device):
    for case in every_flag(stem, device):
        for extra in [(), (True,)] if stem in SBHD_STEMS else [()]:
            x = case.inputs[0].clone().requires_grad_()
            y = getattr(aiter, name).apply(x, *case.arguments, *case.flags, *extra)
            case.check(y, case.forward)
            case.check(torch.autograd.grad(y, x, case.inputs[0], retain_graph=True), case.adjoint)
            y.sum().backward()  # this gradient has zero strides
            assert_rounded(x.grad, case.adjoint(torch.ones_like(x)))


@pytest.mark.parametrize("stem", STEMS)
def test_autograd_notices_each_write(stem, device):
    case = Case(stem, device)
    for suffix in ["_fwd_impl", "_bwd_impl"] if stem in BACKWARD_STEMS else ["_fwd_impl"]:
        outputs = [torch.empty_like(x) for x in case.inputs]
        case.call(suffix, *outputs, *case.inputs)
        assert all(output._version > 0 for output in outputs)
    assert all(x._version == 0 for x in case.inputs)


@pytest.mark.parametrize("stem", SBHD_STEMS)
def test_no_heads_is_no_work(stem, device):
    case = Case(stem, device)
    results = case.call("_fwd", *[x[:, :, :0] for x in case.inputs])
    assert (results[1] if "2c" in stem else results).shape == (SEQ, BATCH, 0, HEAD)


def test_numpy_arrays_and_the_vendors_keywords_work():
    case = Case("rope_cached_2c", "cpu", (1, True, True), 16)
    x, y, cos, sin = (tensor.numpy() for tensor in [*case.inputs, *case.tables])
    results = aiter.rope_cached_2c_fwd(
        input_x=x,
        input_y=y,
        cos=cos,
        sin=sin,
        rotate_style=1,
        reuse_freqs_front_part=True,
        nope_first=True,
        transpose_output=True,
    )
    assert all(isinstance(result, np.ndarray) for result in results)
    case.check([torch.from_numpy(result) for result in results], case.forward)


def test_importing_the_adapters_does_not_import_torch():
    code = "import sys; import ropekit.compat.aiter; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("row", [ROWS, -1, 2**32 + 1])
def test_a_row_outside_the_table_is_reported(row, device):
    case = Case("rope_cached_positions_offsets", device)
    positions, offsets = case.arguments[2:]
    positions[4, 1], offsets[4, 1] = row + 5, -5
    (x,) = case.inputs
    assert_position_is_reported(lambda: case.call("_fwd_inplace", x), x, row)


@pytest.mark.parametrize(
    ("stem", "index", "spoil", "error", "message"),
    [
        ("rope", 0, lambda freqs: freqs[:, 0, 0], ValueError, r"freqs must be \[rows, 1, 1, f\]"),
        ("rope", 0, lambda freqs: freqs[: SEQ - 1], IndexError, "position"),
        ("rope", 0, lambda freqs: freqs[..., :0], ValueError, "columns"),
        ("rope", 0, lambda freqs: freqs[..., :7], ValueError, "even"),
        ("rope", 0, lambda freqs: freqs.repeat(1, 1, 1, 2), ValueError, "inside the head"),
        ("rope", 0, lambda freqs: freqs.int(), TypeError, "int32"),
        ("rope", 0, lambda freqs: None, (TypeError, ValueError), "freqs"),
        ("rope_cached", 1, lambda sin: sin[..., :8], ValueError, "sin must have the shape"),
        ("rope_cached_positions", 2, lambda rows: rows.T, ValueError, "positions"),
        ("rope_cached_positions", 2, lambda rows: rows[:, 0], ValueError, "positions"),
        ("rope_2d", 0, lambda cos_h: cos_h[:, :1], ValueError, "cos_h must be"),
        ("rope_2d", 2, lambda cos_w: cos_w[..., :12], ValueError, "cos_w must be"),
        ("rope_2d", 4, lambda height: 3, ValueError, r"input must be \[b, 3 \* 3"),
        ("rope_2d", 5, lambda width: -3, ValueError, "img_width must be positive"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_changes(stem, index, spoil, error, message, device):
    case = Case(stem, device)
    case.arguments[index] = spoil(case.arguments[index])
    x = case.inputs[0].clone()
    with pytest.raises(error, match=message):
        case.call("_fwd_inplace", x)
    assert torch.equal(x, case.inputs[0])


def test_an_unknown_style_and_a_transposed_output_of_other_data_are_refused(device):
    case = Case("rope", device, (2, False, False))
    with pytest.raises(ValueError, match=r"rotate_style must be 0 .* but got 2"):
        case.call("_fwd", *case.inputs)
    case.flags = (0, False, False)
    with pytest.raises(ValueError, match="dimensions"):
        case.call("_fwd", case.inputs[0][0, 0, 0], transpose_output=True)


@pytest.mark.slow
@pytest.mark.parametrize("width", [256, 128])
def test_the_vendors_own_test_shape(width, device):
    x = random(2048, 4, 64, 256, dtype=torch.bfloat16, device=device)
    freqs = random(2048, 1, 1, width, device=device)
    result = aiter.rope_fwd(x, freqs, 0, False, False)
    for part in torch.arange(2048).split(128):
        angles = freqs[part].double()
        assert_rounded(result[part], rotate(x[part], angles.cos(), angles.sin(), False))
