"""Copies a function so that it calls stand-ins where it called rotations.

A rotation is a global of the model's file, shared by every model of that kind, so it can't be
replaced. The copy has the same bytecode and the same live globals, but looks up another name.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from ropekit.integrations._probe import Function, is_rotation
from ropekit.integrations._stand_in import stand_in_for

# Names only say which functions are safe to call with made-up tensors. The probe decides.
_SUGGESTIVE = re.compile(r"rotat|rotary|(?<![a-z])m?rope", re.IGNORECASE)
_serial = itertools.count()


def rewrite(function: FunctionType) -> tuple[FunctionType, frozenset[str]]:
    """The copy, and the names of the rotations that it no longer calls (there may be none)."""
    return _rewrite(function, frozenset())


def _rewrite(function: FunctionType, callers: frozenset[Function]) -> tuple[Any, frozenset[str]]:
    callers |= {function}
    code, names = _rewrite_code(function.__code__, function.__globals__, callers)
    closure = function.__closure__
    wrapped = getattr(function, "__wrapped__", None)
    if isinstance(wrapped, FunctionType) and closure:  # a decorator, which holds it in a cell
        inner, inner_names = _rewrite(wrapped, callers)
        if inner_names and CellType(wrapped) in closure:
            closure = tuple(CellType(inner) if c == CellType(wrapped) else c for c in closure)
            names |= inner_names
    if not names:
        return function, names
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    if wrapped is None:
        del copy.__wrapped__  # type: ignore[attr-defined]
    return copy, names


def _rewrite_code(
    code: CodeType, scope: dict[str, Any], callers: frozenset[Function]
) -> tuple[CodeType, frozenset[str]]:
    aliases: dict[str, str] = {}
    names: set[str] = set()
    for name, callee in _candidates(code, scope):
        if stand_in := _stand_in(callee, name):
            aliases[name] = _publish(scope, stand_in)
            names.add(name)
        elif isinstance(callee, FunctionType) and callee not in callers:
            helper, inner = _rewrite(callee, callers)  # it may cut heads up, and rotate the parts
            if inner:
                aliases[name] = _publish(scope, _first_copy(callee, helper))
                names |= inner

    constants = list(code.co_consts)
    for index, nested in enumerate(constants):
        if not isinstance(nested, CodeType):
            continue
        if forwarder := _forwarder(nested, scope):
            constants[index] = forwarder
            names.add(nested.co_name)
        else:
            constants[index], inner = _rewrite_code(nested, scope, callers)
            names |= inner
    if not names:
        return code, frozenset()
    renamed = tuple(aliases.get(name, name) for name in code.co_names)
    return code.replace(co_names=renamed, co_consts=tuple(constants)), frozenset(names)


def _candidates(code: CodeType, scope: dict[str, Any]) -> Iterator[tuple[str, Function]]:
    for name in code.co_names:
        value = scope.get(name)
        if not callable(value) or isinstance(value, type) or not _is_suggestive(name, value):
            continue
        # Attributes and imports share the table of names, and must keep theirs.
        steps = dis.get_instructions(code)
        uses = {step.opname for step in steps if step.opcode in dis.hasname and step.argval == name}
        if uses == {"LOAD_GLOBAL"}:
            yield name, value


def _is_suggestive(name: str, function: Function) -> bool:
    code = getattr(function, "__code__", None)
    parameters = code.co_varnames[: code.co_argcount] if code else ()
    return bool(_SUGGESTIVE.search(name)) or {"cos", "sin"} <= set(parameters)


@functools.cache
def _stand_in(function: Function, name: str) -> Function | None:
    return stand_in_for(function, name) if is_rotation(function) else None


def _publish(scope: dict[str, Any], function: Function) -> str:
    """A global name for the function, which only rewritten code knows."""
    alias: str = vars(function).setdefault("_alias", f"_ropekit_{next(_serial)}")
    scope[alias] = function
    return alias


_copies: dict[tuple[FunctionType, CodeType], FunctionType] = {}


def _first_copy(original: FunctionType, copy: FunctionType) -> FunctionType:
    return _copies.setdefault((original, copy.__code__), copy)


_nested: dict[tuple[CodeType, int], FunctionType] = {}


def _forwarder(code: CodeType, scope: dict[str, Any]) -> CodeType | None:
    """For a rotation defined inside a method (Wan), a body that calls the stand-in."""
    irregular = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    if irregular or code.co_freevars or code.co_kwonlyargcount:
        return None
    function = _nested.setdefault((code, id(scope)), FunctionType(code, scope))
    if not _is_suggestive(code.co_name, function):
        return None
    if not (stand_in := _stand_in(function, code.co_name)):
        return None
    parameters = ", ".join(code.co_varnames[: code.co_argcount])
    source = f"lambda {parameters}: {_publish(scope, stand_in)}({parameters})"
    module = compile(source, f"<ropekit {code.co_name}>", "eval")
    return next(each for each in module.co_consts if isinstance(each, CodeType))
