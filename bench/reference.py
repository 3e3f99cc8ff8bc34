"""Checks a call against the formula in float64, on a sample of tokens."""

import torch
from torch import Tensor

from bench.angles import cos_and_sin
from bench.call import Prepare
from bench.cases import EPS, SCALAR, Case
from bench.inputs import Layer, Step

_SAMPLE = 48


def tolerance(case: Case) -> float:
    """Tells a wrong result from one that was rounded several times, as some peers' are."""
    return 1e-4 if case.dtype == "float32" else 2e-2


def error_of(prepare: Prepare, case: Case, device: str) -> float:
    """The worst error of any result, relative to that result's largest value. NaN stays NaN."""
    layer = Layer(Step(case, device))
    call = prepare(layer)
    sample = torch.linspace(0, case.tokens - 1, min(case.tokens, _SAMPLE)).long().to(device)
    if case.op == "train":
        # The weights' gradients sum over tokens, so only the sample may contribute.
        for grad in layer.output_grads:
            grad.copy_(torch.zeros_like(grad).index_copy_(0, sample, grad[sample]))
    expected = _expected(layer, sample)
    returned = call.run()
    if call.results is None:
        return 0.0
    # Only a weight's gradient has no token dimension.
    results = [x if x.ndim == 1 else x[sample] for x in call.results(returned)]
    results += [cache.flatten(0, 1)[layer.step.slots[sample]] for cache in layer.caches]
    errors = [relative_error(*pair) for pair in zip(results, expected, strict=True)]
    return torch.stack(errors).max().item()


def relative_error(result: Tensor, expected: Tensor) -> Tensor:
    return (result.double().reshape(expected.shape) - expected).abs().max() / expected.abs().max()


def _expected(layer: Layer, sample: Tensor) -> list[Tensor]:
    case = layer.case
    if case.op == "muls":
        return [layer.q[sample].double() * SCALAR]
    leaves = [x.detach().double() for x in (layer.q[sample], layer.k[sample], *layer.weights)]
    q, k, *weights = (x.requires_grad_(case.op == "train") for x in leaves)
    if weights:
        q, k = _normalize(q, weights[0]), _normalize(k, weights[1])
    cos, sin = cos_and_sin(case, layer.step.positions[..., sample])
    results = [rotate(case, x, cos, -sin if case.adjoint else sin) for x in (q, k)]
    if case.op == "train":
        output_grads = [grad[sample].double() for grad in layer.output_grads]
        results += torch.autograd.grad(results, leaves, output_grads)
    if case.store:
        results += [results[1], layer.v[sample].double()]
    return [x.detach() for x in results]


def _normalize(x: Tensor, weight: Tensor) -> Tensor:
    rows = x.reshape(-1, len(weight))
    return (rows / (rows.square().mean(1, keepdim=True) + EPS).sqrt() * weight).view_as(x)


def rotate(case: Case, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates `[tokens, heads, head_size]` by `[tokens, pairs]` tables."""
    start, pairs = case.rotary_offset % x.shape[-1], case.width // 2
    end = start + case.width
    if case.pairing == "half":
        first, second = slice(start, start + pairs), slice(start + pairs, end)
    else:
        first, second = slice(start, end, 2), slice(start + 1, end, 2)
    y = x.clone()
    y[..., first] = x[..., first] * cos[:, None] - x[..., second] * sin[:, None]
    y[..., second] = x[..., second] * cos[:, None] + x[..., first] * sin[:, None]
    return y
