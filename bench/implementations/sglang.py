"""SGLang's JIT kernels, which all work in place."""

# mypy: disable-error-code="import-not-found, import-untyped"

from functools import partial

from sglang.kernels.ops.attention import rope
from sglang.kernels.ops.attention.fused_qknorm_rope import fused_qk_norm_rope
from sglang.kernels.ops.diffusion.rope.qknorm_rope_jit import fused_inplace_qknorm_rope
from sglang.kernels.ops.kvcache.kvcache import store_cache

from bench.call import Call, in_place, require
from bench.cases import EPS
from bench.inputs import Layer
from bench.timing import Run
from bench.trial import Kernel


def _store(layer: Layer) -> list[Run]:
    """The second launch that follows its kernels with a norm."""
    if not layer.caches:
        return []
    rows = layer.k.flatten(1), layer.v.flatten(1)
    caches = (cache.flatten(2).flatten(0, 1) for cache in layer.caches)
    return [partial(store_cache, *rows, *caches, layer.step.slots, reserved_skip_index=-1)]


def _table(layer: Layer) -> Call:
    case, step = layer.case, layer.step
    require(case.output == "inplace", "in place only")
    require(case.norm != "across", "no norm across heads")
    q, k = layer.windows()
    k = k.as_strided(k.shape, (k.stride(0), *q.stride()[1:]))  # MLA's one head takes q's stride
    lookup, is_neox = (step.cos_sin_cache, step.rows), case.pairing == "half"
    if case.norm:
        arguments = q, k, *layer.weights, *lookup
        rotate = partial(fused_inplace_qknorm_rope, *arguments, is_neox=is_neox, eps=EPS)
        return in_place(layer, rotate, *_store(layer))
    if case.store:
        caches = (cache.flatten(2).flatten(0, 1) for cache in layer.caches)
        arguments = q, k, layer.v, *caches, *lookup, step.slots
        fused = rope.apply_rope_inplace_with_kvcache
        return in_place(layer, partial(fused, *arguments, is_neox=is_neox))
    return in_place(layer, partial(rope.apply_rope_inplace, q, k, *lookup, is_neox=is_neox))


def _table_free(layer: Layer) -> Call:
    case = layer.case
    require(case.norm == "head", "with a norm per head only")
    rotate = partial(
        fused_qk_norm_rope,
        layer.qkv,
        case.q_heads,
        case.k_heads,
        case.k_heads,
        case.head_dim,
        EPS,
        *layer.weights,
        base=case.theta,
        is_neox=case.pairing == "half",
        position_ids=layer.step.positions.int(),
        factor=1.0,
        low=0.0,
        high=0.0,
        attention_factor=1.0,
    )
    return in_place(layer, rotate, *_store(layer))


VARIANTS = {"sglang": Kernel(_table), "sglang/table-free": Kernel(_table_free)}
