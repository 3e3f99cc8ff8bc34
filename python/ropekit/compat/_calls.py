"""Runs a vendor's operator: in the extension, or through `ropekit.apply` if PyTorch must see it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ropekit import _core, _routes
from ropekit._arrays import Array, empty_beside, empty_like

_KERNELS = {
    **_core.aiter,
    "cambricon_rotary": _core.cambricon_rotary,
    "cambricon_glm6b_rotary": _core.cambricon_glm6b_rotary,
    "ascend_rotary_pos_emb": _core.ascend_rotary_pos_emb,
    "ascend_muls": _core.ascend_muls,
}


def names_of(operator: str, count: int) -> Sequence[tuple[str, str]]:
    """Those of each output and its input, for messages."""
    if operator == "ascend_muls":
        return [("out", "x")]
    if operator == "ascend_rotary_pos_emb":
        return [("q", "q"), ("k", "k")]
    return (
        [("output", "input")] if count == 1 else [("output_x", "input_x"), ("output_y", "input_y")]
    )


def run(
    operator: str,
    outputs: Sequence[Array] | None,
    inputs: Sequence[Array],
    *arguments: Any,
    transposed: bool = False,
) -> Sequence[Array]:
    """The outputs, which are new arrays unless given.

    With ``transposed``, new ``[s, b, h, d]`` arrays lie in ``[b, s, h, d]`` memory.
    """
    values = (*(outputs or ()), *inputs, *arguments)
    is_traced = _routes.is_compiling() and not _routes.is_direct(*values)
    views = None if is_traced else _core.direct_views(values)
    if views is None:
        from ropekit.compat import _torch

        return _torch.run(operator, outputs, inputs, arguments, transposed)

    if outputs is not None:
        _KERNELS[operator](views, values, len(outputs))
        return outputs
    name = names_of(operator, 1)[0][1]
    results = [_result_for(x, name, transposed) for x in inputs]
    _KERNELS[operator](views, (*results, *values), 0)
    return results


def _result_for(x: Array, name: str, transposed: bool) -> Array:
    if not transposed or getattr(x, "ndim", None) != 4:
        return empty_like(x, name)
    s, b, h, d = x.shape
    return empty_beside(x, name, (b, s, h, d), x.dtype).swapaxes(0, 1)
