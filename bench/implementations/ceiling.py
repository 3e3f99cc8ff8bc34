"""The memory ceiling: PyTorch's in-place `mul_`, moving as many bytes as the case must."""

from functools import partial

import torch

from bench.call import Call, require
from bench.inputs import Layer
from bench.trial import Kernel


def _data(layer: Layer) -> torch.Tensor:
    dtype = layer.q.dtype if layer.q.element_size() > 1 else torch.bfloat16
    return torch.randn(
        layer.case.traffic // 2 // dtype.itemsize, dtype=dtype, device=layer.q.device
    )


def _multiply(layer: Layer) -> Call:
    return Call(partial(_data(layer).mul_, -1.0), results=None)


def _multiply_integers(layer: Layer) -> Call:
    require(layer.case.device == "cpu", "only a CPU's 16-bit mul_ is slower than memory")
    return Call(partial(_data(layer).view(torch.int32).mul_, -1), results=None)


VARIANTS = {"ceiling": Kernel(_multiply), "ceiling/int32": Kernel(_multiply_integers)}
