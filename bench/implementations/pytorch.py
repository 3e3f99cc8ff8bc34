"""The steps as a model writes them in PyTorch, run eagerly and compiled for static shapes."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from bench.call import Call, forward_and_backward
from bench.cases import CASES, EPS, SCALAR, Case
from bench.inputs import Layer, Pair
from bench.trial import Kernel


def _turn(case: Case, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if case.pairing == "half":
        left, right = x.chunk(2, dim=-1)
        partner = torch.cat([-right, left], dim=-1)
    else:
        partner = torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
    return x * cos + partner * sin


def _rotate(case: Case, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if case.width == x.shape[-1]:
        return _turn(case, x, cos, sin)
    start = case.rotary_offset % x.shape[-1]
    end = start + case.width
    turned = _turn(case, x[..., start:end], cos, sin)
    if 2 * case.width < x.shape[-1] and case.output == "inplace":
        x[..., start:end] = turned  # a second pass over a small window beats copying the head
        return x
    return torch.cat([x[..., :start], turned, x[..., end:]], dim=-1)


def _normalize(case: Case, x: Tensor, weight: Tensor) -> Tensor:
    rows = x.flatten(1) if case.norm == "across" else x
    return torch.nn.functional.rms_norm(rows, list(weight.shape), weight, EPS).view(x.shape)


def _steps(
    case: Case,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    weights: Sequence[Tensor],
    store: Sequence[Tensor],
) -> Pair:
    if weights:
        q, k = _normalize(case, q, weights[0]), _normalize(case, k, weights[1])
    q, k = _rotate(case, q, cos, sin), _rotate(case, k, cos, sin)
    if store:
        v, slots, k_cache, v_cache = store
        k_cache[slots], v_cache[slots] = k, v
    return q, k


@cache
def _compiled_steps() -> Callable[..., Pair]:
    torch._dynamo.config.recompile_limit = len(CASES)
    return torch.compile(_steps, dynamic=False, fullgraph=True)


def _call(layer: Layer, steps: Callable[..., Pair]) -> Call:
    case = layer.case
    cos, sin = (table[:, None] for table in layer.step.channel_tables)
    caches = (cache.flatten(0, 1) for cache in layer.caches)
    store = (layer.v, layer.step.slots, *caches) if case.store else ()
    sin = -sin if case.adjoint else sin
    run = partial(steps, case, layer.q, layer.k, cos, sin, layer.weights, store)
    return forward_and_backward(layer, run) if case.op == "train" else Call(run)


def _eager(layer: Layer) -> Call:
    if layer.case.op == "muls":
        return Call(partial(torch.mul, layer.q, SCALAR, out=layer.out[0]), lambda out: [out])
    return _call(layer, _steps)


VARIANTS = {
    "eager": Kernel(_eager),
    "compile": Kernel(lambda layer: _call(layer, _compiled_steps())),
}
