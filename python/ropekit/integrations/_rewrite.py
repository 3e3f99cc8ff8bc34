"""Copies a function so that it calls ropekit where it called rotations and their norms.

A rotation is a global of the model's file, shared by every model of that kind, so it can't be
replaced. The copy has the same live globals and closure, and looks the rotation up as before.
"""

from __future__ import annotations

import ast
import dis
import inspect
import itertools
import re
from collections import Counter
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from ropekit.integrations import _steps
from ropekit.integrations._probe import Function
from ropekit.integrations._reads import imported, is_plain, origin_of
from ropekit.integrations._rotation import Rotation, rotation_for
from ropekit.integrations._source import function_from, tree_of
from ropekit.integrations._transform import PREFIX, Transform, load, step

# Names only say which functions are safe to call with made-up tensors. The probe decides.
_SUGGESTIVE = re.compile(r"rotat|rotary|(?<![a-z])m?rope", re.IGNORECASE)
_APPLIES = re.compile(r"apply|rotate", re.IGNORECASE)
_STEPS = {PREFIX + name: getattr(_steps, name) for name in _steps.__all__}
_serial = itertools.count()


class Rewritten(NamedTuple):
    function: Any
    rotations: frozenset[Rotation] = frozenset()  # those that it no longer calls
    refusals: frozenset[str] = frozenset()  # why it still calls others


def rewrite(
    function: FunctionType, fuses: bool, callers: frozenset[Any] = frozenset()
) -> Rewritten:
    """The copy, or the function itself if it has nothing to replace."""
    callers |= {function}
    wrapped, closure = getattr(function, "__wrapped__", None), function.__closure__ or ()
    if isinstance(wrapped, FunctionType) and CellType(wrapped) in closure:  # a decorator
        inner = rewrite(wrapped, fuses, callers)
        cells = [CellType(inner.function) if c == CellType(wrapped) else c for c in closure]
        copy = FunctionType(function.__code__, function.__globals__, None, None, tuple(cells))
        rotations, refusals = inner.rotations, inner.refusals
    elif _may_rotate(function, callers):
        copier = _Copier(function, fuses, callers)
        copy = copier.copy()
        rotations, refusals = frozenset(copier.rotations), frozenset(copier.refusals)
    else:
        return Rewritten(function)
    if not rotations:
        return Rewritten(function, rotations, refusals)
    copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return Rewritten(copy, rotations, refusals)


def _may_rotate(function: FunctionType, callers: frozenset[Any]) -> bool:
    """A quick look at the names, which spares most methods a look at their source."""
    scope, codes = function.__globals__, [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        if code is not function.__code__ and _is_suggestive(code.co_name, code):
            return True
        for name in code.co_names:
            value: Any = scope.get(name)
            is_callee = value is not None or _APPLIES.search(name)  # or else a mere attribute
            if is_callee and _is_suggestive(name, getattr(value, "__code__", None)):
                return True
            is_new = _is_neighbour(value, scope) and value not in callers
            if is_new and _may_rotate(value, callers | {value}):
                return True
    return False


def _is_neighbour(value: Any, scope: dict[str, Any]) -> bool:
    return isinstance(value, FunctionType) and value.__globals__ is scope


def _is_suggestive(name: str, code: CodeType | None) -> bool:
    parameters = code.co_varnames[: code.co_argcount] if code else ()
    return bool(_SUGGESTIVE.search(name)) or {"cos", "sin"} <= set(parameters)


class _Copier:
    def __init__(self, function: FunctionType, fuses: bool, callers: frozenset[Any]) -> None:
        self._function, self._fuses, self._callers = function, fuses, callers
        self._scope = function.__globals__
        self._given = dict(_STEPS)
        self.rotations: set[Rotation] = set()
        self.refusals: set[str] = set()

    def copy(self) -> FunctionType:
        function = self._function
        tree = tree_of(function)
        if tree is None:
            code = self._renamed(function.__code__)
            return FunctionType(code, self._scope, None, None, function.__closure__)
        tree = _InlineRotations(self._lift).visit(tree)
        own = self._own_functions(tree)
        sites, helpers = {}, set()
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                name = node.func.id
                callee = self._given.get(name) or own.get(name, self._scope.get(name))
                label = getattr(node, "label", name)
                found = self._replacement(callee, label, _constants_of(node))
                if isinstance(found, Rotation):
                    sites[id(node)] = self._name_for(found)
                    if callee in _nested.values():  # it is defined anew in each call
                        node.func = load(self._name_for(callee))
                elif found is not None:
                    if node.args and _SUGGESTIVE.search(name):
                        helpers.add(id(node))
                    node.func = step("followed", node.func, load(self._name_for(found)))
        if self.rotations:
            cells = {*function.__code__.co_cellvars, *function.__code__.co_freevars}
            Transform(tree, cells, sites, helpers, self._fuses).run()
        return function_from(tree, function, self._given)

    def _name_for(self, value: Any) -> str:
        name = f"{PREFIX}{len(self._given)}"
        self._given[name] = value
        return name

    def _replacement(self, callee: Any, name: str, constants: dict[str, Any]) -> Any:
        """A Rotation; or a helper, its code and its rewritten copy; or None."""
        if not callable(callee) or isinstance(callee, type) or callee in self._callers:
            return None
        is_suggestive = _is_suggestive(name, getattr(callee, "__code__", None))
        if is_suggestive and not name.startswith(PREFIX):
            rotation = rotation_for(callee, name)
            if rotation.rotates(constants):
                self.rotations.add(rotation)
                return rotation
        # It may cut heads up and rotate the parts, or hold the whole prologue.
        if isinstance(callee, FunctionType) and (
            is_suggestive or _is_neighbour(callee, self._scope)
        ):
            helper = rewrite(callee, self._fuses, self._callers)
            self.refusals |= helper.refusals
            if helper.rotations and callee not in _nested.values():
                self.rotations |= helper.rotations
                return callee, callee.__code__, helper.function
        if is_suggestive and _APPLIES.search(name) and "half" not in name:
            reason = rotation_for(callee, name).reads.obstacle
            self.refusals.add(
                f"{name} is {origin_of(callee)}, and "
                + (reason or "it does more than rotate, or takes its arguments in an unknown form")
            )
        return None

    def _own_functions(self, tree: ast.FunctionDef) -> dict[str, Any]:
        """What each local name stands for: a function that it imports or defines, or None."""
        code = self._function.__code__
        own: dict[str, Any] = dict.fromkeys([*code.co_varnames, *code.co_cellvars])
        own.update(dict.fromkeys(code.co_freevars))
        bindings = Counter(
            getattr(node, "id", None) or getattr(node, "name", None) or getattr(node, "arg", None)
            for node in ast.walk(tree)
            if not isinstance(getattr(node, "ctx", None), ast.Load)
        )
        codes = {each.co_name: each for each in code.co_consts if isinstance(each, CodeType)}
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                module = imported(node.module or "", node.level, self._scope)
                own.update({a.asname or a.name: getattr(module, a.name, None) for a in node.names})
            elif isinstance(node, ast.FunctionDef) and node.name in codes:
                has_defaults = node.args.defaults or any(node.args.kw_defaults)
                if bindings[node.name] == 1 and not node.decorator_list and not has_defaults:
                    own[node.name] = _function_of(codes[node.name], self._scope)
        return own

    def _lift(self, node: ast.BinOp) -> ast.expr:
        """Makes a call of ``x * cos + rotate_half(x) * sin``, where the method spells that out."""
        code = self._function.__code__
        names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
        names.sort(key=lambda each: (each.lineno, each.col_offset))
        local = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        given = list(dict.fromkeys(each.id for each in names if each.id in local))
        called = [each.id for each in names if each.id not in local]
        if len(given) != 3 or len(called) != 1 or not _SUGGESTIVE.search(called[0]):
            return node
        source = f"lambda {', '.join(given)}: {ast.unparse(node)}"
        body = compile(source, code.co_filename, "eval").co_consts[0]
        function, label = _function_of(body, self._scope), f"inline {called[0]}"
        if function is None or not rotation_for(function, label).rotates({}):
            return node
        call = ast.Call(load(self._name_for(function)), [load(name) for name in given], [])
        call.label = label  # type: ignore[attr-defined]
        return ast.copy_location(call, node)

    def _renamed(self, code: CodeType) -> CodeType:
        """Without source: the same bytecode, which looks up stand-ins for the rotations."""
        aliases = {}
        for name in code.co_names:
            # Attributes and imports share the table of names, and must keep theirs.
            steps = dis.get_instructions(code)
            uses = {
                each.opname for each in steps if each.opcode in dis.hasname and each.argval == name
            }
            if uses == {"LOAD_GLOBAL"}:
                found = self._replacement(self._scope.get(name), name, {})
                if found is not None:
                    aliases[name] = self._stand_in(found, name)
        constants = [
            self._renamed_inside(each) if isinstance(each, CodeType) else each
            for each in code.co_consts
        ]
        names = tuple(aliases.get(name, name) for name in code.co_names)
        return code.replace(co_names=names, co_consts=tuple(constants))

    def _renamed_inside(self, code: CodeType) -> CodeType:
        """For a rotation that is defined inside the method, a body that calls its stand-in."""
        function = _function_of(code, self._scope)
        if function is None or not _is_suggestive(code.co_name, code):
            return self._renamed(code)
        rotation = self._replacement(function, code.co_name, {})
        if not isinstance(rotation, Rotation):
            return self._renamed(code)
        parameters = ", ".join(code.co_varnames[: code.co_argcount])
        source = f"lambda {parameters}: {self._stand_in(rotation, None)}({parameters})"
        body: CodeType = compile(source, f"<ropekit {code.co_name}>", "eval").co_consts[0]
        return body

    def _stand_in(self, found: Any, name: str | None) -> str:
        """The name of a new global, which calls ropekit in place of the one of this name."""
        is_exact, fuses = not self._fuses, self._fuses
        current = eval(f"lambda: {name}", self._scope) if name else lambda: found.function

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if fuses:
                _steps.note("any norm", "", "Python has no source for the method that calls it")
            if isinstance(found, Rotation):
                return _steps.force(_steps.rotate(found, is_exact, (), current(), *args, **kwargs))
            return _steps.followed(current(), found)(*args, **kwargs)

        alias = f"{PREFIX}global_{next(_serial)}"
        self._scope[alias] = stand_in
        return alias


class _InlineRotations(ast.NodeTransformer):
    def __init__(self, lift: Function) -> None:
        self._lift, self._depth = lift, 0

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self._depth += 1
        return self.generic_visit(node) if self._depth == 1 else node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if isinstance(node.value, ast.BinOp):
            node.value = self._lift(node.value)
        return node


def _constants_of(call: ast.Call) -> dict[str, Any]:
    given = {each.arg: each.value for each in call.keywords if each.arg}
    values = {name: each.value for name, each in given.items() if isinstance(each, ast.Constant)}
    return {name: value for name, value in values.items() if is_plain(value)}


_nested: dict[tuple[CodeType, int], FunctionType] = {}


def _function_of(code: CodeType, scope: dict[str, Any]) -> FunctionType | None:
    """One function for a nested definition, if that needs nothing from the method around it."""
    irregular = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    if irregular or code.co_freevars or code.co_kwonlyargcount:
        return None
    return _nested.setdefault((code, id(scope)), FunctionType(code, scope))
