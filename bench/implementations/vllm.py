"""vLLM's CUDA operators, called without its Python wrappers."""

# mypy: disable-error-code="import-not-found, import-untyped"

from functools import partial

import torch
import vllm._C_stable_libtorch  # noqa: F401  (registers the operators)

from bench.call import Call, in_place, require
from bench.cases import EPS
from bench.inputs import Layer
from bench.trial import Kernel


def _separate_store(layer: Layer) -> Call:
    case, step, ops = layer.case, layer.step, torch.ops._C
    require(case.norm != "across", "no norm across heads")
    table = step.narrow_cos_sin_cache, case.pairing == "half"
    if case.output != "inplace":
        out = torch.empty_like(layer.q), torch.empty_like(layer.k)
        arguments = step.rows, layer.q, layer.k, *out, case.head_dim, *table
        return Call(partial(ops.rotary_embedding_out, *arguments), lambda _: out)
    if case.norm:
        sizes = case.q_heads, case.k_heads, case.k_heads, case.head_dim
        fused = partial(ops.fused_qk_norm_rope, layer.qkv, *sizes, EPS)
        rotate = partial(fused, *layer.weights, *table, step.rows)
    else:
        rotate = partial(ops.rotary_embedding, step.rows, *layer.windows(), case.width, *table)
    if not case.store:
        return in_place(layer, rotate)
    scale = torch.ones((), device=step.device)
    store = partial(torch.ops._C_cache_ops.reshape_and_cache_flash, layer.k, layer.v)
    return in_place(layer, rotate, partial(store, *layer.caches, step.slots, "auto", scale, scale))


def _fused_store(layer: Layer) -> Call:
    """One launch, out of place. It also writes a copy of v."""
    case, step = layer.case, layer.step
    require(case.norm and case.store, "with a norm and a cache write only")
    out = [x.new_empty(x.flatten(1).shape) for x in (layer.q, layer.k, layer.v)]
    run = partial(
        torch.ops._C.fused_qknorm_rope_cache,
        *out,
        layer.qkv,
        *layer.weights,
        *step.narrow_cos_sin_cache.chunk(2, dim=1),
        step.rows,
        step.slots,
        *layer.caches,
        head_dim=case.head_dim,
        num_q_heads=case.q_heads,
        num_kv_heads=case.k_heads,
        rotary_pairs=case.width // 2,
        epsilon=EPS,
        norm_weight_bias=0.0,
    )
    return Call(run, lambda _: out[:2])


VARIANTS = {"vllm": Kernel(_separate_store), "vllm/fused": Kernel(_fused_store)}
