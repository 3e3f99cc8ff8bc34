"""Small tools for phases, precisions and round numbers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]

TWO_PI = 2 * np.pi
TINY = 1e-150  # keeps a division finite, even when squared

# The largest relative error of one rounding, coarsest first.
ROUNDING_ERROR = {
    "bfloat16": 2.0**-8,
    "float16": 2.0**-11,
    "float32": 2.0**-24,
    "float64": 2.0**-53,
}


def wrap(angles: Array) -> Array:
    """The same angles, in [-pi, pi]."""
    return np.asarray(angles - TWO_PI * np.rint(angles / TWO_PI))


def rounded(values: Array, dtype: str) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(dtype).astype(np.float64)


def precision_of(values: Array) -> str:
    """The coarsest type that holds the values. A float32 file often holds bfloat16 data."""
    return next(name for name in ROUNDING_ERROR if np.array_equal(rounded(values, name), values))


def round_numbers(value: float, tolerance: float, digits: int = 3) -> list[float]:
    """The numbers of few digits within a relative tolerance of the value, roundest first."""
    near = (float(f"{value:.{count}g}") for count in range(1, digits + 1))
    return list(dict.fromkeys(x for x in near if abs(x - value) <= tolerance * value))


def format_ranges(values: Iterable[int], limit: int = 6) -> str:
    """Such as "0..31, 0..15, 7 (4 times)"."""
    groups: list[list[int]] = []
    for value in values:
        last = groups[-1] if groups else []
        strides = {last[1] - last[0]} if len(last) > 1 else {0, 1}
        if last and value - last[-1] in strides:
            last.append(value)
        else:
            groups.append([value])

    def describe(group: list[int]) -> str:
        if group[0] != group[-1]:
            return f"{group[0]}..{group[-1]}"
        return f"{group[0]} ({len(group)} times)" if len(group) > 1 else f"{group[0]}"

    return ", ".join(map(describe, groups[:limit])) + (", ..." if len(groups) > limit else "")
