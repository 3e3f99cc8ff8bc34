"""flash-attention's Triton rotary: one launch for q and one for k."""

# mypy: disable-error-code="import-not-found, import-untyped"

from functools import partial

from flash_attn.layers.rotary import apply_rotary_emb
from flash_attn.ops.triton.rotary import apply_rotary

from bench.call import Call, forward_and_backward, in_place, require
from bench.inputs import Layer
from bench.trial import Kernel


def _prepare(layer: Layer) -> Call:
    case, (cos, sin) = layer.case, layer.step.tables
    require(not case.norm and not case.store, "no norm or cache write")
    options = {"cos": cos, "sin": sin, "interleaved": case.pairing == "interleaved"}
    if case.op == "train":
        rotate = partial(apply_rotary_emb, **options)
        return forward_and_backward(
            layer, lambda: [rotate(x[None]).squeeze(0) for x in (layer.q, layer.k)]
        )
    rotate = partial(apply_rotary, conjugate=case.adjoint, **options)
    if case.output == "inplace":
        return in_place(layer, *(partial(rotate, x[None], inplace=True) for x in layer.windows()))
    q, k = layer.q[None], layer.k[None]
    return Call(lambda: (rotate(q), rotate(k)), lambda results: [x[0] for x in results])


VARIANTS = {"flash-attn": Kernel(_prepare)}
