"""The two ways to call an operator of the extension: into given arrays, or into new ones."""

from __future__ import annotations

from typing import Any

from ropekit import _core
from ropekit._arrays import Array, empty_beside, empty_like, mark_written, refuse_unrecorded_writes


def write(function: str, outputs: list[Array], *arguments: Any) -> None:
    refuse_unrecorded_writes(*outputs)
    _core.aiter[function](*outputs, *arguments)
    mark_written(*outputs)


def _result_for(input: Array, transposed: bool) -> Array:
    if not transposed or getattr(input, "ndim", None) != 4:
        return empty_like(input, "input")
    s, b, h, d = input.shape
    return empty_beside(input, "input", (b, s, h, d), input.dtype).swapaxes(0, 1)


def allocate(function: str, transposed: bool, x: Array, *arguments: Any) -> Array:
    result = _result_for(x, transposed)
    _core.aiter[function](result, x, *arguments)
    return result


def allocate_two(
    function: str, transposed: bool, x: Array, y: Array, *arguments: Any
) -> tuple[Array, Array]:
    results = _result_for(x, transposed), _result_for(y, transposed)
    _core.aiter[function](*results, x, y, *arguments)
    return results
