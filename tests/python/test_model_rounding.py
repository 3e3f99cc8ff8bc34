"""The record's two private fields that round where a model's own code does."""

import pytest
import torch

from ropekit._call import Call
from ropekit._torch import onnx, routes


def separate_steps(x, weight, cos, sin):
    """transformers' RMSNorm and rotation, in the type of x."""
    wide = x.float()
    y = weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 0.01)).to(x.dtype)
    first, second = y.chunk(2, -1)
    return y * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]


def one_call(x, weight, cos, sin):
    rounding = {"rounding": "eager", "round_before_weight": True, "round_between": True}
    return routes.rotate(Call(x, cos=cos, sin=sin, q_weight=weight, eps=0.01, **rounding))[0]


@pytest.fixture
def inputs(device):
    """Small integers, whose squares add up exactly in any order."""
    torch.manual_seed(0)
    x = torch.randint(-9, 10, (6, 2, 16))
    tensors = (x, torch.randn(16), torch.randn(6, 16), torch.randn(6, 16))
    return [tensor.to(device, torch.bfloat16).requires_grad_() for tensor in tensors]


@pytest.mark.parametrize("route", ["direct", "autograd", "compiled", "composed"])
def test_every_route_gives_the_models_bits(inputs, route, monkeypatch):
    function = one_call
    if route == "compiled":
        function = torch.compile(one_call, fullgraph=True, backend="aot_eager")
    if route == "composed":
        monkeypatch.setattr(onnx, "is_exporting", lambda: True)
        monkeypatch.setattr(routes, "rotate", routes.rotate_by_ops)
    with torch.set_grad_enabled(route != "direct"):
        assert torch.equal(function(*inputs), separate_steps(*inputs))


@pytest.mark.parametrize("route", ["fused", "create_graph", "compiled"])
def test_rounding_has_no_derivative_of_its_own(inputs, route):
    function = one_call
    if route == "compiled":
        function = torch.compile(one_call, fullgraph=True, backend="aot_eager")
    grad = torch.randn_like(inputs[0])
    found = torch.autograd.grad(
        function(*inputs), inputs, grad, create_graph=route == "create_graph"
    )
    wide = [tensor.double() for tensor in inputs]
    wanted = torch.autograd.grad(separate_steps(*wide), wide, grad.double())
    for ours, exact in zip(found, wanted, strict=True):
        assert (ours - exact).norm() < torch.finfo(torch.bfloat16).eps * exact.norm()
