"""The subclass that a patched object takes on, whose methods are rewritten copies.

The change lives in the object's class and not in bound methods, so it follows the object through
deep copies, pickles and the shallow copies that `torch.nn.DataParallel` makes.
"""

from __future__ import annotations

import functools
import inspect
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from ropekit.integrations._reads import function_in_kernel_module, origin_of
from ropekit.integrations._report import log_of, logs, note, running, trace_as
from ropekit.integrations._rewrite import Rewritten, rewrite


class Variant(NamedTuple):
    cls: type  # the patched subclass, or the class itself if it has nothing to replace
    refusals: frozenset[str]


_KERNELIZED = "the package kernels has put its own rotation in place"
_variants: dict[tuple[Any, ...], type] = {}


def rotations_replaced(cls: type) -> tuple[str, ...]:
    return getattr(cls, "_ropekit_replaced", ())


def variant_of(cls: type, norm: bool) -> Variant:
    """That of a class as it is now. If it is patched already, that of the class that it was."""
    patched = next((base for base in cls.__mro__ if "_ropekit_replaced" in vars(base)), None)
    if patched is not None:
        variant = variant_of(patched.__bases__[0], norm)
        if variant.cls is patched:
            return variant._replace(cls=cls)
        return variant_of(original_class(cls), norm)

    methods: dict[str, Any] = {}
    key: list[Any] = [cls, norm]
    names: set[str] = set()
    refusals: frozenset[str] = frozenset()
    own = (base for base in cls.__mro__ if base not in (torch.nn.Module, object))
    for attribute in sorted({name for base in own for name in vars(base)} - {"__init__"}):
        method = inspect.getattr_static(cls, attribute)
        if isinstance(method, FunctionType):
            copy = rewrite(method, norm)
            refusals |= copy.refusals
            if copy.rotations:
                methods[attribute] = _entry(cls, attribute, method, copy)
                names.update(rotation.name for rotation in copy.rotations)
                key += [method, method.__code__, copy.rotations]
    if not methods:
        return Variant(cls, refusals)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (cls, norm), *object.__reduce_ex__(self, max(protocol, 2))[2:]

    # One class for all equal rewrites keeps torch.compile's guards valid between patches.
    if tuple(key) not in _variants:
        # Libraries find layers by their class's name, so that stays.
        members = {
            **methods,
            "__module__": cls.__module__,
            "__qualname__": cls.__qualname__,
            "__reduce_ex__": reduce,
            "_ropekit_replaced": tuple(sorted(names)),
        }
        _variants.setdefault(tuple(key), type(cls.__name__, (cls,), members))
    return Variant(_variants[tuple(key)], refusals)


def _entry(cls: type, name: str, original: FunctionType, rewritten: Rewritten) -> FunctionType:
    """A method that runs the copy, for as long as the class still has the original."""
    code, copy = original.__code__, rewritten.function
    is_wrapped = any(function_in_kernel_module(each.function) for each in rewritten.rotations)

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        current = getattr(cls, name)
        is_own = current is original and not (is_wrapped and _is_kernelized(self))
        if is_dynamo_compiling():
            trace_as(cls)
            if is_own:
                return copy(self, *args, **kwargs)
            note(
                name, "", _KERNELIZED if current is original else "it was replaced after the patch"
            )
            return current(self, *args, **kwargs)
        outer, running.log = running.log, logs.get(id(self)) or log_of(self)
        try:
            if is_own and original.__code__ is code:
                return copy(self, *args, **kwargs)
            replaced = f"it was replaced after the patch, by {origin_of(current)}"
            note(name, "", _KERNELIZED if current is original and not is_own else replaced)
            return current(self, *args, **kwargs)
        finally:
            running.log = outer

    # torch.compile limits the recompilations of each code object, so each method gets its own.
    method.__code__ = method.__code__.replace(co_name=name)
    return functools.update_wrapper(method, original)  # type: ignore[return-value]


def _is_kernelized(module: Any) -> bool:
    """Whether `kernels` sends this module's calls of a wrapped function to a kernel of its own."""
    for wrapper in getattr(module, "_kernel_funcs", {}).values():
        is_set = "forward" in wrapper.__dict__
        if is_set and getattr(wrapper.forward, "__func__", None) is not type(wrapper).forward:
            return True
    return False


@functools.lru_cache(maxsize=1)
def _variant_for_copies(cls: type, norm: bool, count_of_variants: int) -> type:
    """A model's layers are copied one after another, and need only one rewrite."""
    return variant_of(cls, norm).cls


def _blank(cls: type, norm: bool = False) -> Any:
    """Pickles of patched models name this function and its module, so neither may move."""
    return object.__new__(_variant_for_copies(cls, norm, len(_variants)))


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
    # torch.compile skips its guards on a module whose attributes are untouched.
    vars(instance)["_ropekit"] = None
    del vars(instance)["_ropekit"]


def saved_methods(instance: Any) -> dict[str, str]:
    """The attributes that hold one of the instance's own methods, and those methods' names."""
    return {
        attribute: value.__name__
        for attribute, value in vars(instance).items()
        if isinstance(value, MethodType)
        and value.__self__ is instance
        and value.__func__ is getattr(type(instance), getattr(value, "__name__", ""), None)
    }
