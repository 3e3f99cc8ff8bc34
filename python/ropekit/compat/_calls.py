"""Runs a vendor's operator: in the extension, or through `ropekit.apply` if PyTorch must see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ropekit import _core, _routes
from ropekit._arrays import Array, empty_beside, empty_like

_KERNELS: dict[str, Callable[..., None]] = {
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
    if not _routes.is_direct(*inputs, *(outputs or ()), *arguments):
        from ropekit.compat import _torch

        return _torch.run(operator, outputs, inputs, arguments, transposed)

    written = outputs or ()
    if outputs is None:
        name = names_of(operator, 1)[0][1]
        outputs = [_result_for(x, name, transposed) for x in inputs]
    _core.write(_KERNELS[operator], written, *_in_order(operator, outputs, inputs, arguments))
    return outputs


def _in_order(
    operator: str, outputs: Sequence[Array], inputs: Sequence[Array], arguments: Sequence[Any]
) -> tuple[Any, ...]:
    """The arguments of the operator's function in the extension."""
    if operator == "ascend_rotary_pos_emb":  # which works in place
        return (*inputs, *arguments)
    if operator == "ascend_muls":
        return (*inputs, *arguments, *outputs)
    return (*outputs, *inputs, *arguments)


def _result_for(x: Array, name: str, transposed: bool) -> Array:
    if not transposed or getattr(x, "ndim", None) != 4:
        return empty_like(x, name)
    s, b, h, d = x.shape
    return empty_beside(x, name, (b, s, h, d), x.dtype).swapaxes(0, 1)
