"""The two ways to call an operator: into given arrays, or into new ones."""

from __future__ import annotations

from typing import Any

from ropekit._arrays import Array
from ropekit.compat._calls import run


def write(function: str, outputs: list[Array], *arguments: Any) -> None:
    run(function, outputs, arguments[: len(outputs)], *arguments[len(outputs) :])


def allocate(function: str, transposed: bool, x: Array, *arguments: Any) -> Array:
    return run(function, None, [x], *arguments, transposed=transposed)[0]


def allocate_two(
    function: str, transposed: bool, x: Array, y: Array, *arguments: Any
) -> tuple[Array, Array]:
    first, second = run(function, None, [x, y], *arguments, transposed=transposed)
    return first, second
