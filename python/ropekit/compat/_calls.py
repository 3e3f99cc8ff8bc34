"""Runs a vendor's operator: in the extension, or through `ropekit.apply` if PyTorch must see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ropekit import _core
from ropekit._arrays import Array, empty_beside, empty_like, is_torch, mark_written

# Each takes its outputs, its inputs, and then the other arguments.
_KERNELS: dict[str, Callable[..., None]] = {
    **_core.aiter,
    "cambricon_rotary": _core.cambricon_rotary,
    "cambricon_glm6b_rotary": _core.cambricon_glm6b_rotary,
    "ascend_rotary_pos_emb": lambda _q_out, _k_out, *rest: _core.ascend_rotary_pos_emb(*rest),
    "ascend_muls": lambda out, x, scalar: _core.ascend_muls(x, scalar, out),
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
    values = (*inputs, *(outputs or ()), *arguments)
    if not is_torch(inputs[0]) and not any(is_torch(value) for value in values):
        return _run_kernel(operator, outputs, inputs, arguments, transposed)

    from ropekit.compat import _torch

    if _torch.is_direct(values):
        try:
            return _run_kernel(operator, outputs, inputs, arguments, transposed)
        except (TypeError, ValueError, RuntimeError):
            if not _torch.need_dispatcher(values):
                raise
    return _torch.run(operator, outputs, inputs, arguments, transposed)


def _run_kernel(
    operator: str,
    outputs: Sequence[Array] | None,
    inputs: Sequence[Array],
    arguments: Sequence[Any],
    transposed: bool,
) -> Sequence[Array]:
    if outputs is None:
        name = names_of(operator, 1)[0][1]
        results = [_result_for(x, name, transposed) for x in inputs]
        _KERNELS[operator](*results, *inputs, *arguments)
        return results
    _KERNELS[operator](*outputs, *inputs, *arguments)
    mark_written(*outputs)
    return outputs


def _result_for(x: Array, name: str, transposed: bool) -> Array:
    if not transposed or getattr(x, "ndim", None) != 4:
        return empty_like(x, name)
    s, b, h, d = x.shape
    return empty_beside(x, name, (b, s, h, d), x.dtype).swapaxes(0, 1)
