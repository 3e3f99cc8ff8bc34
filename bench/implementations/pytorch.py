"""The steps as a model writes them in PyTorch, run eagerly and compiled for static shapes."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from bench.call import Call, forward_and_backward
from bench.cases import CASES, EPS, SCALAR, Case
from bench.inputs import Layer, Pair
from bench.trial import Kernel


def _rotate_window(case: Case, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if case.pairing == "half":
        left, right = x.chunk(2, dim=-1)
        partner = torch.cat([-right, left], dim=-1)
    else:
        partner = torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
    return x * cos + partner * sin


def _rotate(case: Case, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if case.width == x.shape[-1]:
        return _rotate_window(case, x, cos, sin)
    start = case.rotary_offset % x.shape[-1]
    end = start + case.width
    rotated = _rotate_window(case, x[..., start:end], cos, sin)
    if 2 * case.width < x.shape[-1] and case.output == "inplace":
        x[..., start:end] = rotated  # a second pass over a small window beats copying the head
        return x
    return torch.cat([x[..., :start], rotated, x[..., end:]], dim=-1)


def _normalize(case: Case, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    rows = x.flatten(1) if case.norm == "across" else x
    size = [rows.shape[-1]]
    if case.layer_norm:
        return functional.layer_norm(rows, size, weight, bias, EPS)
    if weight is not None and (weight.ndim == 2 or weight.dtype != x.dtype):
        return (functional.rms_norm(rows, size, None, EPS) * weight).to(x.dtype)
    return functional.rms_norm(rows, size, weight, EPS).view(x.shape)


def _normalize_both(case: Case, q: Tensor, k: Tensor, parameters: Sequence[Tensor]) -> Pair:
    if case.norm == "latent":
        latent, rotary = k.tensor_split([-case.width], dim=-1)
        return q, torch.cat([_normalize(case, latent, parameters[0], None), rotary], dim=-1)
    q_weight, k_weight, q_bias, k_bias = [*parameters, None, None, None, None][:4]
    return _normalize(case, q, q_weight, q_bias), _normalize(case, k, k_weight, k_bias)


def _quantize(x: Tensor, scales: Tensor) -> Tensor:
    return (x / scales[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn)


def _steps(
    case: Case,
    q: Tensor,
    k: Tensor,
    tables: Sequence[Tensor],
    parameters: Sequence[Tensor],
    store: Sequence[Tensor],
    scales: Sequence[Tensor],
) -> Pair:
    if case.norm and not case.norm_after:
        q, k = _normalize_both(case, q, k, parameters)
    if case.width:
        q, k = _rotate(case, q, *tables).to(q.dtype), _rotate(case, k, *tables).to(k.dtype)
    if case.norm_after:
        q, k = _normalize_both(case, q, k, parameters)
    if scales:
        q, k = _quantize(q, scales[0]), _quantize(k, scales[1])
    if store:
        slots, k_cache, *values = store
        k_cache[slots] = k.view(k_cache.dtype)
        if values:
            v_cache, v = values
            v_cache[slots] = (_quantize(v, scales[1]) if scales else v).view(v_cache.dtype)
    return q, k


@cache
def _compiled_steps() -> Callable[..., Pair]:
    torch._dynamo.config.recompile_limit = len(CASES)
    return torch.compile(_steps, dynamic=False, fullgraph=True)


def _call(layer: Layer, steps: Callable[..., Pair]) -> Call:
    case = layer.case
    cos, sin = (x if x.ndim == 3 else x[:, None] for x in layer.step.channel_tables)
    # Not every device can index FP8.
    caches = [(x.view(torch.uint8) if case.fp8 else x).flatten(0, 1) for x in layer.caches]
    store = [layer.step.slots, *caches, *([layer.v] if caches[1:] else [])] if caches else []
    tables = cos, -sin if case.adjoint else sin
    scales = (layer.q_scale, layer.k_scale) if case.fp8 else ()
    parameters = [*layer.weights, *layer.biases]
    run = partial(steps, case, layer.q, layer.k, tables, parameters, store, scales)
    return forward_and_backward(layer, run) if case.op == "train" else Call(run)


def _eager(layer: Layer) -> Call:
    if layer.case.op == "muls":
        return Call(partial(torch.mul, layer.q, SCALAR, out=layer.out[0]), lambda out: [out])
    return _call(layer, _steps)


VARIANTS = {
    "eager": Kernel(_eager),
    "compile": Kernel(lambda layer: _call(layer, _compiled_steps())),
}
