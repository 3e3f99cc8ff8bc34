"""What a function reads apart from its arguments, found in its bytecode.

A probe's verdict holds only while all of that stays as it was. A function that reads something
which can change unseen, such as a dictionary or the environment, is never replaced.
"""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

_PURE_PACKAGES = {"torch", "builtins", "math", "operator", "_operator", "itertools", "einops"}
_PURE_PACKAGES |= {"typing", "collections", "warnings"}
# These let a function depend on what no probe varies, or make it random.
_UNPROBED = {"requires_grad", "is_grad_enabled", "is_inference_mode_enabled", "backends"}
_UNPROBED |= {"is_contiguous", "stride", "dropout", "rand", "rand_like", "randn", "randn_like"}
_UNPROBED |= {"globals", "eval", "exec"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class NoEquivalent(Exception):
    """Why the model's own code must run."""


class _Namespace:
    """A dictionary's items as live attributes."""

    def __init__(self, items: dict[str, Any]) -> None:
        self.__dict__ = items


def is_plain(value: Any) -> bool:
    """Whether the value is immutable, and can be compared and hashed."""
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, (bool, int, float, str, torch.dtype, torch.device))


def origin_of(value: Any) -> str:
    """A callable's full name, for messages. It looks through partial and bound functions."""
    value = getattr(value, "func", value)
    value = getattr(value, "__func__", value)
    if isinstance(value, FunctionType):  # functools.wraps copies the other names
        name = getattr(value.__code__, "co_qualname", value.__code__.co_name)
        return f"{value.__globals__.get('__name__', '?')}.{name}"
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def function_in_kernel_module(value: Any) -> Any:
    """The package `kernels` wraps a function in a module, whose forward it may later swap."""
    forward: Any = type(value).forward if isinstance(value, torch.nn.Module) else None
    if not isinstance(forward, FunctionType) or not origin_of(forward).startswith("kernels."):
        return None
    cells = dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))
    return cells["func"].cell_contents if "func" in cells else None


def imported(module: str, level: int, scope: dict[str, Any]) -> ModuleType | None:
    """The module that an import statement names, if the program has loaded it."""
    package = (scope.get("__package__") or "").rsplit(".", level - 1)[0] if level else ""
    return sys.modules.get(".".join(part for part in (package, module) if part))


class Reads:
    """The reads of a function, or of the `forward` of a class of modules.

    Attributes:
        fields: The attributes of ``self`` that a class's `forward` reads.
        numbers: The numbers in its code, and in the settings that it reads.
        obstacle: Why no probe can speak for it, or None.
        watched: For all else that it reads, an owner, an attribute's name and its value.
    """

    def __init__(self, subject: Any) -> None:
        self.subject = subject
        self.fields: list[str] = []
        self.methods: list[str] = []
        self.numbers: set[float] = set()
        self.obstacle: str | None = None
        self._settings: list[tuple[Any, str, Any]] = []
        self._code: list[tuple[Any, str, Any]] = []
        self._seen: set[Any] = set()
        try:
            if isinstance(subject, type):
                self._add_class(subject)
            else:
                self._add_value(subject, origin_of(subject))
        except NoEquivalent as obstacle:
            self.obstacle = str(obstacle)

        @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
        def changed_code() -> str | None:
            return _first_change(self._code)

        self._changed_code = changed_code
        distinct = {_identity(each): each for each in self._settings + self._code}
        self.watched = tuple(distinct.values())

    def change(self) -> str | None:
        """The name of something that is no longer what it was, or None."""
        if not is_dynamo_compiling():
            return _first_change(self.watched)
        # Reading the settings while it traces makes torch.compile guard on them.
        for owner, name, value in self._settings:
            now = getattr(owner, name, None)
            if now != value if is_plain(value) else now is not value:
                return name
        return self._changed_code()  # type: ignore[no-any-return]

    def _add_class(self, cls: type) -> None:
        for name in ("__call__", "_call_impl", "__getattr__", "__getattribute__"):
            if getattr(cls, name) is not getattr(torch.nn.Module, name):
                raise NoEquivalent(f"its class has its own {name}")
        self._add_method(cls, "forward")

    def _add_method(self, cls: type, name: str) -> None:
        if name in self.methods:
            return
        self.methods.append(name)
        for base in cls.__mro__:
            method = inspect.getattr_static(base, name, None)
            if base is torch.nn.Module or method is None:
                return
            self._code.append((base, name, getattr(base, name)))
            if isinstance(method, staticmethod):
                self._add_value(method.__func__, name)
                return
            if not isinstance(method, FunctionType):
                raise NoEquivalent(f"its {name} is {origin_of(method)}")
            self._add_function(method, cls)
            if "super" not in method.__code__.co_names:
                return

    def _add_function(self, function: FunctionType, cls: type | None = None) -> None:
        if function in self._seen:
            return
        self._seen.add(function)
        self._code.append((function, "__code__", function.__code__))
        if function.__defaults__:
            self._code.append((function, "__defaults__", function.__defaults__))
        for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._add_value(value, "a default argument")
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        cells.pop("__class__", None)
        if cls is not None and (not code.co_argcount or code.co_varnames[0] in code.co_cellvars):
            raise NoEquivalent(f"{origin_of(function)} passes its module on")
        for each in _nested_code(code):
            this = code.co_varnames[0] if cls is not None and each is code else None
            self._add_code(each, function.__globals__, cells, this, cls)

    def _add_code(
        self,
        code: CodeType,
        scope: dict[str, Any],
        cells: dict[str, Any],
        this: str | None,
        cls: Any,
    ) -> None:
        if unprobed := _UNPROBED.intersection(code.co_names):
            raise NoEquivalent(f"it uses {min(unprobed)}")
        for constant in code.co_consts:
            self._add_numbers(constant)
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        module: Any = None
        for index, step in enumerate(steps):
            name, operation = step.argval, step.opname
            path = _attribute_path(steps[index + 1 : index + 6])
            if operation in ("STORE_GLOBAL", "STORE_ATTR") or (
                operation == "STORE_DEREF" and name in cells
            ):
                raise NoEquivalent(f"it sets {name}")
            if operation == "LOAD_GLOBAL" and name in scope:
                self._add_path(_Namespace(scope), [name, *path])
            elif operation == "LOAD_DEREF" and name in cells:
                self._add_path(cells[name], ["cell_contents", *path], name)
            elif operation == "IMPORT_NAME":
                module = imported(name, steps[index - 2].argval, scope)
                if module is not None and steps[index + 1].opname != "IMPORT_FROM":
                    self._add_value(module, name)
            elif operation == "IMPORT_FROM" and module is not None:
                self._add_path(module, [name])
            elif this is not None and "LOAD_FAST" in operation:
                loaded = name if isinstance(name, tuple) else (name,)
                if this in loaded and steps[index + 1].opname != "LOAD_SUPER_ATTR":
                    if loaded[-1] != this or not path:
                        raise NoEquivalent(f"{scope.get('__name__')} passes the module on")
                    self._add_field(cls, path[0])

    def _add_field(self, cls: type, name: str) -> None:
        if hasattr(inspect.getattr_static(cls, name, None), "__get__"):
            self._add_method(cls, name)
        elif name not in self.fields:
            self.fields.append(name)

    def _add_path(self, owner: Any, path: list[str], label: str | None = None) -> None:
        for name in path:
            value = getattr(owner, name, None)
            if _is_pure(owner) or _is_pure(value) or name == "cell_contents":
                self._code.append((owner, name, value))
            else:
                self._settings.append((owner, name, value))
            if is_plain(value) or isinstance(value, (FunctionType, torch.Tensor)):
                break
            if isinstance(value, (dict, list, set)) or inspect.ismethod(value):
                break
            owner = value
        self._add_value(value, label or ".".join(path))

    def _add_value(self, value: Any, label: str) -> None:
        if is_plain(value):
            self._add_numbers(value)
        elif _is_pure(value):
            pass
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif hasattr(value, "cache_info"):  # functools.cache
            self._add_value(value.__wrapped__, label)
        elif (wrapped := function_in_kernel_module(value)) and "forward" not in vars(value):
            self._code.append((_Namespace(vars(value)), "forward", None))
            self._add_value(wrapped, label)
        else:
            raise NoEquivalent(f"it uses {label} ({origin_of(value)}), which may change unseen")

    def _add_numbers(self, value: Any) -> None:
        if isinstance(value, slice):
            value = (value.start, value.stop, value.step)
        if isinstance(value, (tuple, frozenset)):
            for each in value:
                self._add_numbers(each)
        elif isinstance(value, (int, float)):
            self.numbers.add(value)


def _identity(read: tuple[Any, str, Any]) -> tuple[int, str]:
    owner, name, _ = read
    return id(vars(owner) if isinstance(owner, _Namespace) else owner), name


def _first_change(watched: Sequence[tuple[Any, str, Any]]) -> str | None:
    for owner, name, value in watched:
        now = getattr(owner, name, None)
        if now is not value and not (is_plain(now) and is_plain(value) and now == value):
            return name
    return None


def _is_pure(value: Any) -> bool:
    """Whether it is a module, class or function of a library whose results hold no surprise."""
    if isinstance(value, ModuleType):
        name = value.__name__
    elif isinstance(value, FunctionType):
        name = value.__globals__.get("__name__", "")
    elif isinstance(value, type) or inspect.isbuiltin(value):
        name = value.__module__ or ""
    else:
        return False
    return name.partition(".")[0] in _PURE_PACKAGES


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _attribute_path(steps: list[dis.Instruction]) -> list[str]:
    path = []
    for step in steps:
        if step.opname not in _ATTRIBUTE_LOADS:
            break
        path.append(step.argval)
    return path
