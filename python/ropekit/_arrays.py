"""What differs between NumPy, PyTorch and CuPy arrays, apart from reading them.

A framework that the caller has not imported cannot have made an array, so none is imported here.
"""

from __future__ import annotations

import sys
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

Array: TypeAlias = Any


def is_torch(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def namespace(array: object, name: str) -> Any:
    """The module that made ``array``."""
    if isinstance(array, np.ndarray):
        return np
    if is_torch(array):
        return sys.modules["torch"]
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(array, cupy.ndarray):
        return cupy
    raise TypeError(
        f"{name} must be a NumPy, PyTorch or CuPy array, but got {type(array).__name__}"
    )


def empty_like(array: Array, name: str) -> Array:
    """A new array of the same kind, type, device and memory order."""
    module = namespace(array, name)
    if module.__name__ != "cupy":
        return module.empty_like(array)
    with array.device:
        return module.empty_like(array)


def empty_beside(array: Array, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
    """A new row-major array of the same kind and device. ``dtype`` may be a type's name."""
    module = namespace(array, name)
    if module is np:
        return np.empty(shape, dtype)
    if module.__name__ == "cupy":
        with array.device:
            return module.empty(shape, dtype)
    if not isinstance(dtype, module.dtype):
        dtype = getattr(module, np.dtype(dtype).name)
    return module.empty(shape, dtype=dtype, device=array.device)


def array_beside(array: Array, name: str, values: Array) -> Array:
    """NumPy ``values`` as an array of the same kind and device."""
    module = namespace(array, name)
    if module is np:
        return values
    if module.__name__ == "cupy":
        with array.device:
            return module.asarray(values)
    return module.as_tensor(values, device=array.device)


def mark_written(*arrays: object) -> None:
    """Tells autograd about writes that went around PyTorch, as any in-place operation does."""
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.autograd.graph.increment_version([a for a in arrays if isinstance(a, torch.Tensor)])
