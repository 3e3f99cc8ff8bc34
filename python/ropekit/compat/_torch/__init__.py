"""The vendors' operators in terms of `ropekit.apply` and PyTorch's operations.

These forms serve every call that PyTorch must see, so they have all the derivatives, transforms and
tracers of `apply`. Each takes the outputs or None, the inputs, and the other arguments. The C++
adapters can't check symbolic shapes, so the vendors' shape rules are stated again here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ropekit._arrays import has_attribute
from ropekit._torch.arguments import refuse_nested
from ropekit.compat._calls import names_of
from ropekit.compat._torch import aiter, ascend, cambricon, muls
from ropekit.compat._torch.outputs import Outputs, require_writable

__all__ = ["run"]

_OPERATORS: dict[str, Callable[..., Sequence[Tensor]]] = {
    **aiter.OPERATORS,
    "cambricon_rotary": cambricon.rotary,
    "cambricon_glm6b_rotary": cambricon.glm6b_rotary,
    "ascend_rotary_pos_emb": ascend.rotary_pos_emb,
    "ascend_muls": muls.muls,
}


def run(
    operator: str,
    outputs: Outputs,
    inputs: Sequence[Any],
    arguments: Sequence[Any],
    transposed: bool,
) -> Sequence[Tensor]:
    for index, (out_name, name) in enumerate(names_of(operator, len(inputs))):
        x = inputs[index]
        _require_tensor(x, name)
        if outputs is not None:
            _require_tensor(outputs[index], out_name)
            _require_alike(outputs[index], out_name, x, name)
            require_writable(outputs[index], out_name, "pass a clone of it", x, *arguments)
    if outputs is not None and len(outputs) == 2 and outputs[0] is outputs[1]:
        raise ValueError("the two outputs must not overlap, but they are one tensor")

    results = _OPERATORS[operator](outputs, inputs, *arguments)
    if transposed:
        return [y.transpose(0, 1).contiguous().transpose(0, 1) for y in results]
    return results


def _require_tensor(array: Any, name: str) -> None:
    if not isinstance(array, Tensor):
        error = ValueError if has_attribute(array, "ndim") else TypeError
        raise error(
            f"{name} must be a PyTorch tensor in a call that PyTorch differentiates or traces, "
            f"but got {type(array).__name__}; convert it"
        )
    refuse_nested(array, name)


def _require_alike(out: Tensor, out_name: str, x: Tensor, name: str) -> None:
    """`Tensor.copy_` would convert, broadcast and move the result."""
    if out.dtype != x.dtype:
        raise TypeError(f"{out_name} must have the type of {name}, {x.dtype}, but got {out.dtype}")
    if out.shape != x.shape or out.device != x.device:
        raise ValueError(
            f"{out_name} must have the shape of {name} and its device, {list(x.shape)} on "
            f"{x.device}, but has {list(out.shape)} on {out.device}"
        )
