"""ONNX Runtime's RotaryEmbedding on the CPU, with inputs and outputs bound in advance."""

from functools import partial

import onnxruntime  # type: ignore[import-untyped]
import torch
from onnx import helper

from bench.call import Call, require
from bench.inputs import Layer
from bench.trial import Kernel


def _prepare(layer: Layer) -> Call:
    case = layer.case
    require(case.is_plain and case.output == "given", "a plain rotation out of place only")
    require(case.dtype != "bfloat16", "no bfloat16")
    cos, sin = layer.step.tables
    inputs = {"q": layer.q, "k": layer.k, "cos": cos, "sin": sin}
    outputs = {"q_out": layer.out[0], "k_out": layer.out[1]}
    arrays = {name: x.flatten(1)[None].numpy() for name, x in (inputs | outputs).items()}
    element = helper.np_dtype_to_tensor_dtype(arrays["q"].dtype)
    declared = {n: helper.make_tensor_value_info(n, element, a.shape) for n, a in arrays.items()}
    nodes = [
        helper.make_node("RotaryEmbedding", [x, "cos", "sin"], [f"{x}_out"], num_heads=heads)
        for x, heads in (("q", case.q_heads), ("k", case.k_heads))
    ]
    graph = helper.make_graph(
        nodes, "rope", [declared[name] for name in inputs], [declared[name] for name in outputs]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    for name, array in arrays.items():
        bind = binding.bind_ortvalue_input if name in inputs else binding.bind_ortvalue_output
        bind(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
    binding.arrays = arrays  # it holds only pointers, so tie the memory's life to its own
    return Call(partial(session.run_with_iobinding, binding), lambda _: layer.out)


VARIANTS = {"onnxruntime": Kernel(_prepare)}
