"""What differs between NumPy, PyTorch and CuPy arrays, apart from reading them.

A framework that the caller has not imported cannot have made an array, so none is imported here.
"""

from __future__ import annotations

import contextlib
import operator
import sys
from typing import Any, Literal, TypeAlias

import numpy as np

Array: TypeAlias = Any

DATA_TYPES = ("float32", "float16", "bfloat16", "float64")


def _order_of(array: Array) -> Literal["C", "K"]:
    """NumPy's own rule would make a broadcast axis the innermost one."""
    is_broadcast = 0 in array.strides and any(
        stride == 0 and size > 1 for stride, size in zip(array.strides, array.shape, strict=True)
    )
    return "C" if is_broadcast else "K"


def has_attribute(value: object, name: str) -> bool:
    """`hasattr`, which torch.compile can't trace on a number that it has made symbolic."""
    if isinstance(value, (int, float)):
        value = 0 if isinstance(value, int) else 0.0
    return hasattr(value, name)


def index_of(value: Any, name: str) -> int:
    """An int argument, which may be a NumPy integer or an array that holds one, but no bool."""
    if not isinstance(value, bool) and has_attribute(value, "__index__"):
        try:
            return operator.index(value)
        except TypeError:  # every array has the method, whatever it holds
            pass
    raise TypeError(f"{name} must be an int, but got {type(value).__name__}")


def is_torch(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def namespace(array: object, name: str) -> Any:
    """The module that made ``array``."""
    if isinstance(array, np.ndarray):
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise TypeError(
                f"{name} is a masked array, whose mask would be lost; pass its filled() values"
            )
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
    module = np if type(array) is np.ndarray else namespace(array, name)
    if module is np:
        return np.empty_like(array, order=_order_of(array))
    if module.__name__ == "torch":
        return module.empty_like(array)
    with array.device:
        return module.empty_like(array, order=_order_of(array))


def type_name(dtype: Any) -> str:
    """The name of a NumPy or PyTorch type that tables can have."""
    name = str(dtype).removeprefix("torch.")
    if name not in DATA_TYPES:
        with contextlib.suppress(TypeError):
            name = np.dtype(dtype).name
    if name not in DATA_TYPES:
        raise TypeError(f"dtype must be float32, float16, bfloat16 or float64, but got {name}")
    return name


def empty_beside(array: Array, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
    """A new row-major array of the same kind and device. ``dtype`` may be a type's name."""
    module = namespace(array, name)
    if module.__name__ != "torch" and isinstance(dtype, str) and dtype == "bfloat16":
        import ml_dtypes  # only now, since that can take a second

        dtype = ml_dtypes.bfloat16
    if module is np:
        return np.empty(shape, dtype)
    if module.__name__ == "cupy":
        with array.device:
            return module.empty(shape, dtype)
    if isinstance(dtype, str):
        dtype = getattr(module, dtype)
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
