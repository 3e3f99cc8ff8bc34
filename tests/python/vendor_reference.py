"""The vendors' rotation in float64, as x * cos + partners * sin, apart from the engine."""

import contextlib

import pytest
import torch

import ropekit

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


class PassiveMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@pytest.fixture(params=["extension", "pytorch"])
def route(request):
    """Under a function mode PyTorch must see each call, as when it differentiates or traces."""
    with PassiveMode() if request.param == "pytorch" else contextlib.nullcontext():
        yield request.param


def random(*shape, dtype=torch.float32, device="cpu"):
    return (torch.rand(shape) * 4 - 2).to(device, dtype)


def rotate(x, cos, sin, interleaved, *, start=0):
    """Rotates as many channels from `start` as the per-channel tables have."""
    x, cos, sin = (tensor.cpu().double() for tensor in (x, cos, sin))
    end = start + cos.shape[-1]
    window = x[..., start:end]
    if interleaved:
        partners = torch.stack([-window[..., 1::2], window[..., ::2]], -1).flatten(-2)
    else:
        left, right = window.chunk(2, -1)
        partners = torch.cat([-right, left], -1)
    return torch.cat([x[..., :start], window * cos + partners * sin, x[..., end:]], -1)


def rotate_halves(x, first_tables, second_tables, interleaved):
    """Each half of x is a RoPE of its own."""
    left, right = x.chunk(2, -1)
    halves = rotate(left, *first_tables, interleaved), rotate(right, *second_tables, interleaved)
    return torch.cat(halves, -1)


def assert_rounded(got, exact):
    """`got` is `exact` rounded once, give or take float32 arithmetic on values up to 2."""
    half_ulp = torch.finfo(got.dtype).eps / 2
    torch.testing.assert_close(got.detach().cpu().double(), exact, rtol=half_ulp, atol=3e-6)


def assert_position_is_reported(call, output, position):
    """The CPU refuses before it writes. A GPU records the fault."""
    before = output.clone()
    with pytest.raises(IndexError, match=str(position)):
        call()
        assert output.is_cuda
        ropekit.synchronize()
    assert output.is_cuda or torch.equal(output, before)
