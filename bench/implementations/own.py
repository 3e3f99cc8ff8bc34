"""ropekit: without a table, with tables, and through the vendors' interfaces."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch

import ropekit
from bench.angles import axis_of_pair
from bench.call import Call, forward_and_backward, in_place, require
from bench.cases import EPS, SCALAR, Case
from bench.inputs import Layer
from bench.trial import Kernel


def _window(case: Case) -> dict[str, Any]:
    return {"pairing": case.pairing, "rotary_dim": case.width, "rotary_offset": case.rotary_offset}


def _rope(case: Case) -> ropekit.Rope:
    if case.axis_widths:
        return ropekit.Rope.axial(case.axis_widths, theta=case.theta, pairing=case.pairing)
    options = _window(case)
    if case.sections:
        options["axes"] = axis_of_pair(case)
    if case.yarn:
        factor, context = case.yarn
        options["scaling"] = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": context,
        }
    return ropekit.Rope(case.head_dim, theta=case.theta, **options)


def _norm(layer: Layer) -> ropekit.Norm:
    case = layer.case
    options: dict[str, Any] = {"eps": EPS}
    if case.norm in ("per-head", "latent"):
        options["over"] = "unrotated" if case.norm == "latent" else "head"
    if case.layer_norm:
        options |= {"kind": "layer", "q_bias": layer.biases[0], "k_bias": layer.biases[1]}
    if case.norm_after:
        options["after"] = True
    q_weight, k_weight = [None, *layer.weights][-2:] if layer.weights else (1, 1)
    return ropekit.Norm(q_weight, k_weight, **options)


def _by_sequence(case: Case, x: torch.Tensor) -> torch.Tensor:
    return torch.unflatten(x, 0, (-1, case.step_tokens)) if case.step_tokens else x


def _store(layer: Layer) -> ropekit.Store:
    case, options = layer.case, dict[str, Any]()
    if layer.caches[1:]:
        options |= {"v": _by_sequence(case, layer.v), "v_cache": layer.caches[1]}
    if case.fp8:
        options |= {"k_scale": layer.k_scale, "v_scale": layer.k_scale}
    return ropekit.Store(layer.caches[0], _by_sequence(case, layer.step.slots), **options)


def _call(layer: Layer, function: Callable[..., Any], **options: Any) -> Call:
    case = layer.case
    q, k = _by_sequence(case, layer.q), _by_sequence(case, layer.k)
    options["layout"] = "bshd" if case.step_tokens else "thd"
    if case.memory == "bhsd":
        q, k = q.transpose(0, 1)[None], k.transpose(0, 1)[None]
        options["layout"] = "bhsd"
    if case.adjoint:
        options["adjoint"] = True
    if case.norm:
        options["norm"] = _norm(layer)
    if case.store:
        options["store"] = _store(layer)
    if case.fp8:
        options["out_scale"] = layer.q_scale, layer.k_scale
    if case.output == "inplace":
        return in_place(layer, partial(function, q, k, inplace=True, **options))
    if case.output == "given":
        options["out"] = layer.out
    run = partial(function, q, k, **options)
    return forward_and_backward(layer, run) if case.op == "train" else Call(run)


def _table_free(layer: Layer) -> Call:
    case = layer.case
    if case.op == "muls":
        muls = _compat("ascend").muls
        return Call(partial(muls, layer.q, SCALAR, out=layer.out[0]), lambda _: layer.out[:1])
    if case.op == "shift":
        slots, deltas = layer.step.index, layer.step.positions
        return Call(partial(_rope(case).shift, layer.q[None], slots, deltas), lambda _: [layer.q])
    if case.tables_per_head:
        return _tables(layer)
    if case.sequences > 1:
        return _call(layer, _rope(case), cu_seqlens=layer.step.cu_seqlens)
    positions = _by_sequence(case, layer.step.positions)
    if case.by_offsets:
        return _call(layer, _rope(case), offsets=positions[:, 0].contiguous())
    return _call(layer, _rope(case), positions=positions)


def _tables(layer: Layer) -> Call:
    """With each token's own row, as transformers passes them; per channel beside an adapter."""
    require(layer.case.op not in ("muls", "shift"), "no call with tables")
    cos, sin = layer.step.channel_tables if layer.case.adapter else layer.step.tables
    cos, sin = (x[None] if x.ndim == 3 else _by_sequence(layer.case, x) for x in (cos, sin))
    return _call(layer, ropekit.apply, cos=cos, sin=sin, **_window(layer.case))


def _lookup(layer: Layer) -> Call:
    """With positions into a float32 table, as a serving engine decodes."""
    case = layer.case
    require(case.group == "decode", "timed in decode only")
    cos, sin = layer.step.cos_sin_cache.chunk(2, dim=1)
    return _call(layer, ropekit.apply, cos=cos, sin=sin, positions=layer.step.rows, **_window(case))


def _compat(vendor: str) -> Any:
    return import_module(f"ropekit.compat.{vendor}")


def _adapter(layer: Layer) -> Call:
    require(layer.case.adapter, "no vendor interface")
    q, k, (cos, sin) = layer.q, layer.k, layer.step.channel_tables
    if layer.case.adapter == "aiter":
        rotate = _compat("aiter").rope_cached_2c_fwd_inplace
        tensors = q[:, None], k[:, None], cos[:, None, None], sin[:, None, None]
        return in_place(layer, partial(rotate, *tensors, 0, False, False))
    if layer.case.adapter == "cambricon":
        # It takes one tensor, so its callers pass q and k as neighbouring heads.
        both = torch.cat([q, k], dim=1)
        rotate = _compat("cambricon").apply_rotary
        run = partial(rotate, both[None], sin, cos, None, None, False, False, False, len(q))
        return Call(run, lambda _: both.tensor_split([q.shape[1]], dim=1))
    if layer.case.adapter == "ascend":
        rotate = _compat("ascend").apply_rotary_pos_emb
        tensors = q[None], k[None], cos[None, :, None], sin[None, :, None]
        return in_place(layer, partial(rotate, *tensors))
    rotate = import_module("ropekit._core").ascend_rope_fused
    return in_place(layer, partial(rotate, q[None], k[None], cos, sin))


def _manual(layer: Layer) -> Call:
    """Ascend's form with eight element-wise launches."""
    require(layer.case.adapter == "ascend-fused", "timed beside the fused form only")
    rotate = import_module("ropekit._core").ascend_rope_manual
    tensors = layer.q[None], layer.k[None], *layer.step.channel_tables
    return in_place(layer, partial(rotate, *tensors, layer.q.new_empty(layer.q.numel())))


def _kernel(prepare: Callable[[Layer], Call]) -> Kernel:
    def with_pytorchs_threads(layer: Layer) -> Call:
        ropekit.set_num_threads(torch.get_num_threads())
        return prepare(layer)

    return Kernel(with_pytorchs_threads)


VARIANTS = {
    "ropekit": _kernel(_table_free),
    "ropekit/tables": _kernel(_tables),
    "ropekit/lookup": _kernel(_lookup),
    "ropekit/adapter": _kernel(_adapter),
    "ropekit/manual": _kernel(_manual),
}
