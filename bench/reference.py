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
    if case.fp8 or case.dtype.startswith("float8"):
        return 2**-4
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
    results = [x if x.ndim == 1 else _rows(x, sample) for x in call.results(returned)]
    results += [_rows(cache.flatten(0, 1), layer.step.slots[sample]) for cache in layer.caches]
    errors = [relative_error(*pair) for pair in zip(results, expected, strict=True)]
    return torch.stack(errors).max().item()


def _rows(x: Tensor, index: Tensor) -> Tensor:
    """Not every device can index FP8."""
    return x.view(torch.uint8)[index].view(x.dtype) if x.element_size() == 1 else x[index]


def relative_error(result: Tensor, expected: Tensor) -> Tensor:
    return (result.double().reshape(expected.shape) - expected).abs().max() / expected.abs().max()


def _expected(layer: Layer, sample: Tensor) -> list[Tensor]:
    case = layer.case
    if case.op == "muls":
        return [layer.q[sample].double() * SCALAR]
    cos, sin = cos_and_sin(case, layer.step.positions[..., sample])
    if case.op == "shift":
        return [rotate(case, _rows(layer.q, sample).double(), cos, sin)]
    leaves = [x.detach().double() for x in (layer.q[sample], layer.k[sample], *layer.weights)]
    q, k, *weights = (x.requires_grad_(case.op == "train") for x in leaves)
    results = [q, k]
    if case.norm and not case.norm_after:
        results = _normalize_both(layer, results, weights)
    results = [rotate(case, x, cos, -sin if case.adjoint else sin) for x in results]
    if case.norm_after:
        results = _normalize_both(layer, results, weights)
    if case.op == "train":
        output_grads = [grad[sample].double() for grad in layer.output_grads]
        results += torch.autograd.grad(results, leaves, output_grads)
    if layer.caches:
        results += [results[1], layer.v[sample].double()] if layer.caches[1:] else [results[1]]
    if case.fp8:
        scales = layer.q_scale, *[layer.k_scale] * 3
        results = [x / scale[:, None] for x, scale in zip(results, scales, strict=True)]
    return [x.detach() for x in results]


def _normalize_both(layer: Layer, both: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    if layer.case.norm == "latent":
        q, k = both
        size = len(weights[0])
        return [
            q,
            torch.cat([_normalize(layer.case, k[..., :size]) * weights[0], k[..., size:]], -1),
        ]
    both = [_normalize(layer.case, x) for x in both]
    for index, weight in enumerate(weights):
        both[index] = both[index] * weight.view(-1, layer.case.head_dim)
    for index, bias in enumerate(layer.biases):
        both[index] = both[index] + bias
    return both


def _normalize(case: Case, x: Tensor) -> Tensor:
    dims = (1, 2) if case.norm == "across" else (2,)
    x = x - x.mean(dims, keepdim=True) if case.layer_norm else x
    return x / (x.square().mean(dims, keepdim=True) + EPS).sqrt()


def rotate(case: Case, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates `[tokens, heads, head_size]` by `[tokens, pairs]` tables."""
    start, pairs = case.rotary_offset % x.shape[-1], case.width // 2
    end = start + case.width
    if case.pairing == "half":
        first, second = slice(start, start + pairs), slice(start + pairs, end)
    else:
        first, second = slice(start, end, 2), slice(start + 1, end, 2)
    if cos.ndim == 2:
        cos, sin = cos[:, None], sin[:, None]
    y = x.clone()
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., second] * cos + x[..., first] * sin
    return y
