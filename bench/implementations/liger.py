"""Liger's Triton kernels. They take `bhsd` views, and each token's own table row."""

# mypy: disable-error-code="import-not-found, import-untyped"

from functools import partial

from liger_kernel.ops import rms_norm, rope

from bench.call import Call, forward_and_backward, require
from bench.cases import EPS
from bench.inputs import Layer, Pair
from bench.trial import Kernel


def _require_rotation(layer: Layer) -> None:
    case = layer.case
    require(case.pairing == "half" and not case.rotary_offset, "half pairing from channel 0 only")
    require(not case.store, "no cache write")


def _in_place(layer: Layer) -> Call:
    _require_rotation(layer)
    case, (cos, sin) = layer.case, layer.step.tables
    if case.op == "train":
        return forward_and_backward(layer, partial(_forward, layer, cos[None], sin[None]))
    require(case.is_plain and case.output == "inplace", "a plain rotation in place only")
    q, k = layer.q.transpose(0, 1)[None], layer.k.transpose(0, 1)[None]
    rotate = rope.rope_backward if case.adjoint else rope.rope_forward
    run = partial(rotate, q, k, cos[None], sin[None], rotary_dim=case.width)
    return Call(run, lambda results: [x[0].transpose(0, 1) for x in results[:2]])


def _forward(layer: Layer, *tables: object) -> Pair:
    q, k = layer.q, layer.k
    if layer.weights:
        q, k = (
            rms_norm.LigerRMSNormFunction.apply(x.view(-1, len(weight)), weight, EPS).view_as(x)
            for x, weight in zip((q, k), layer.weights, strict=True)
        )
    q, k = q.transpose(0, 1)[None], k.transpose(0, 1)[None]
    q, k = rope.LigerRopeFunction.apply(q, k, *tables, None, 1, layer.case.width)
    return q.squeeze(0).transpose(0, 1), k.squeeze(0).transpose(0, 1)


def _strided(layer: Layer) -> Call:
    """Its out-of-place kernel, which also reads strided input without a copy."""
    _require_rotation(layer)
    case, (cos, sin) = layer.case, layer.step.tables
    require(case.is_plain and not case.adjoint, "a plain rotation only")
    require(case.memory != "dense" or case.output != "inplace", "the in-place kernel applies")
    rotate = rope.LigerStridedRopeFunction.apply
    run = partial(rotate, layer.q[None], layer.k[None], cos, sin, case.width, 1)
    return Call(run, lambda results: [x[0] for x in results])


VARIANTS = {"liger": Kernel(_in_place), "liger/strided": Kernel(_strided)}
