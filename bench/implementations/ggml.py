"""ggml's rope operator, in a graph that is planned in advance.

A fair peer is built for this CPU: pip install --no-binary ggml-python ggml-python
"""

import ctypes
import weakref
from functools import partial
from typing import Any

import ggml  # type: ignore[import-not-found,unused-ignore]
import torch
from torch import Tensor

from bench import reference
from bench.call import Call, require
from bench.cases import Case
from bench.inputs import Layer
from bench.trial import Kernel

_CONTEXT_BYTES = 1 << 20  # for the descriptions of the tensors and the graph
_CHECKED_POSITIONS = 256
_TYPES = {
    torch.float32: ggml.GGML_TYPE_F32,
    torch.float16: ggml.GGML_TYPE_F16,
    torch.int32: ggml.GGML_TYPE_I32,
}
_MODES = {"interleaved": ggml.GGML_ROPE_TYPE_NORMAL, "half": ggml.GGML_ROPE_TYPE_NEOX}


def _view(context: Any, tensor: Tensor) -> Any:
    sizes = (ctypes.c_int64 * tensor.ndim)(*reversed(tensor.shape))
    view = ggml.ggml_new_tensor(context, _TYPES[tensor.dtype], tensor.ndim, sizes)
    view.contents.data = tensor.data_ptr()
    return view


def _prepare(layer: Layer) -> Call:
    case = layer.case
    require(case.is_plain and case.memory == "dense", "a plain rotation of dense heads only")
    require(layer.q.dtype in _TYPES, "no bfloat16")
    context = ggml.ggml_init(ggml.ggml_init_params(_CONTEXT_BYTES, None, True))
    graph = ggml.ggml_new_graph(context)
    positions = layer.step.positions.int()
    inputs = layer.q, layer.k
    outputs = layer.out if case.output == "given" else inputs
    rope = ggml.ggml_rope_ext if case.output == "given" else ggml.ggml_rope_ext_inplace
    no_scaling = 1.0, 0.0, 1.0, 0.0, 0.0
    for x, out in zip(inputs, outputs, strict=True):
        operands = _view(context, x), _view(context, positions), None
        node = rope(
            context, *operands, case.width, _MODES[case.pairing], 0, case.theta, *no_scaling
        )
        node.contents.data = out.data_ptr()
        ggml.ggml_build_forward_expand(graph, node)

    plan = ggml.ggml_graph_plan(graph, torch.get_num_threads())
    plan.work_data = (ctypes.c_uint8 * plan.work_size)()
    plan.tensors = positions, inputs, outputs  # the graph holds only pointers to them
    weakref.finalize(plan, ggml.ggml_free, context)
    return Call(partial(ggml.ggml_graph_compute, graph, ctypes.pointer(plan)), lambda _: outputs)


class _Trial(Kernel):
    """Checked at early positions, since ggml's float32 angles drift past float32's tolerance."""

    def error(self, case: Case, device: str) -> float:
        def prepare(layer: Layer) -> Call:
            layer.step.positions.remainder_(_CHECKED_POSITIONS)
            return self.prepare(layer)

        return reference.error_of(prepare, case, device)


VARIANTS = {"ggml": _Trial(_prepare)}
