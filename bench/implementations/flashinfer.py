"""FlashInfer: with a table, with angles made in the kernel, and its two fused kernels."""

# mypy: disable-error-code="import-not-found, import-untyped"

from functools import partial

import flashinfer
import torch

from bench.call import Call, in_place, require
from bench.cases import EPS, PAGE_SIZE
from bench.inputs import Layer
from bench.trial import Kernel


def _table(layer: Layer) -> Call:
    case, step = layer.case, layer.step
    require(case.is_plain, "a plain rotation only")
    arguments = *layer.windows(), case.width, step.cos_sin_cache, case.pairing == "half"
    if case.output == "inplace":
        rotate = flashinfer.apply_rope_with_cos_sin_cache_inplace
        return in_place(layer, partial(rotate, step.rows, *arguments))
    return Call(partial(flashinfer.apply_rope_with_cos_sin_cache, step.rows, *arguments))


def _table_free(layer: Layer) -> Call:
    case = layer.case
    require(case.is_plain and case.width in (64, 128, 256), "64, 128 or 256 plain channels only")
    require(not (case.adjoint or case.yarn or case.grid), "no adjoint, YaRN or axes")
    require(case.dtype != "float32", "16-bit data only")
    arguments = *layer.windows(), layer.step.positions
    options = {"interleave": case.pairing == "interleaved", "rope_theta": case.theta}
    if case.output == "inplace":
        rotate = flashinfer.apply_rope_pos_ids_inplace
        return in_place(layer, partial(rotate, *arguments, **options))
    return Call(partial(flashinfer.apply_rope_pos_ids, *arguments, **options))


def _norm_and_store(layer: Layer) -> Call:
    """It finds positions and slots from a page table, and writes k to the cache alone."""
    case, step = layer.case, layer.step
    require(case.store and (case.q_heads, case.k_heads) == (64, 8), "64 and 8 heads only")
    from flashinfer.cake_fused_qk_rope_append import (
        cake_fused_qk_rmsnorm_rope_append_paged_kv_cache as fused,
    )

    if case.is_decode:
        lengths, bounds = step.positions + 1, torch.arange(case.tokens + 1, device=step.device)
        pages = step.pages[:, None].repeat(1, len(step.cos_sin_cache) // PAGE_SIZE)
    else:
        lengths, bounds, pages = step.cu_seqlens[1:].clone(), step.cu_seqlens, step.pages[None]
    q_weight, k_weight = (weight.float() for weight in layer.weights)
    run = partial(
        fused,
        layer.qkv,
        step.cos_sin_cache,
        *(indices.int() for indices in (lengths, bounds, pages)),
        *layer.caches,
        num_q_heads=case.q_heads,
        num_kv_heads=case.k_heads,
        qk_norm_policy=2,  # the norm, then the rotation
        q_norm_weight=q_weight,
        k_norm_weight=k_weight,
        eps=EPS,
        clear_unused_last_page_rows=False,
        enable_pdl=True,
    )
    return Call(run, lambda q: [q, layer.caches[0].flatten(0, 1)[step.slots]])


def _video_norm(layer: Layer) -> Call:
    """It also copies v, which the case does not ask for."""
    case = layer.case
    require(case.norm == "across" and case.grid, "a norm across heads, on three axes, only")
    names = "ppf pph ppw num_frame_channels num_height_channels num_width_channels"
    run = partial(
        flashinfer.norm.fused_qk_rmsnorm_rope,
        layer.qkv,
        *layer.weights,
        **dict(zip(names.split(), case.grid + case.axis_widths, strict=True)),
        num_heads_q=case.q_heads,
        num_heads_k=case.k_heads,
        num_heads_v=case.k_heads,
        head_dim=case.head_dim,
        eps=EPS,
        base=case.theta,
    )
    return Call(run, lambda results: results[:2])


VARIANTS = {
    "flashinfer": Kernel(_table),
    "flashinfer/table-free": Kernel(_table_free),
    "flashinfer/fused": Kernel(_norm_and_store),
    "flashinfer/video": Kernel(_video_norm),
}
