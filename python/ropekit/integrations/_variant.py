"""The subclass that a patched object takes on, whose methods call stand-ins.

The change lives in the object's class and not in bound methods, so it follows the object through
deep copies, pickles and the shallow copies that `torch.nn.DataParallel` makes.
"""

from __future__ import annotations

import inspect
from types import FunctionType, MethodType
from typing import Any

import torch

from ropekit.integrations._rewrite import rewrite

_variants: dict[tuple[Any, ...], type] = {}


def rotations_replaced(cls: type) -> tuple[str, ...]:
    return getattr(cls, "_ropekit_replaced", ())


def variant_of(cls: type) -> type:
    """The patched subclass, or ``cls`` itself if it is patched or has nothing to replace."""
    if rotations_replaced(cls):
        return cls
    methods: dict[str, FunctionType] = {}
    names: set[str] = set()
    own = (base for base in cls.__mro__ if base not in (torch.nn.Module, object))
    for attribute in sorted({name for base in own for name in vars(base)} - {"__init__"}):
        method = inspect.getattr_static(cls, attribute)
        if isinstance(method, FunctionType):
            copy, replaced = rewrite(method)
            if replaced:
                methods[attribute] = copy
                names |= replaced
    if not methods:
        return cls

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (cls,), *object.__reduce_ex__(self, max(protocol, 2))[2:]

    # One class for all equal rewrites keeps torch.compile's guards valid between patches.
    key = (cls, *(inspect.unwrap(method).__code__ for method in methods.values()))
    if key not in _variants:
        # Libraries find layers by their class's name, so that stays.
        members = {
            **methods,
            "__module__": cls.__module__,
            "__qualname__": cls.__qualname__,
            "__reduce_ex__": reduce,
            "_ropekit_replaced": tuple(sorted(names)),
        }
        _variants.setdefault(key, type(cls.__name__, (cls,), members))
    return _variants[key]


def _blank(cls: type) -> Any:
    """Pickles of patched models name this function and its module, so neither may move."""
    return object.__new__(variant_of(cls))


def original_class(cls: type) -> type:
    if not rotations_replaced(cls):
        return cls
    if "_ropekit_replaced" in vars(cls):
        return cls.__bases__[0]
    # FSDP and parametrizations derive a class of their own from whichever they find.
    return type(cls.__name__, tuple(map(original_class, cls.__bases__)), dict(vars(cls)))


def change_class(instance: Any, cls: type) -> None:
    """Also moves the bound methods that hooks have saved, such as accelerate's `_old_forward`."""
    for attribute, name in saved_methods(instance).items():
        vars(instance)[attribute] = MethodType(getattr(cls, name), instance)
    instance.__class__ = cls


def saved_methods(instance: Any) -> dict[str, str]:
    """The attributes that hold one of the instance's own methods, and those methods' names."""
    return {
        attribute: value.__name__
        for attribute, value in vars(instance).items()
        if isinstance(value, MethodType)
        and value.__self__ is instance
        and value.__func__ is getattr(type(instance), getattr(value, "__name__", ""), None)
    }
