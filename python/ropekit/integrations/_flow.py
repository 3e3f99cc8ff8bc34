"""Reads a method's syntax tree: which variables carry q and k, and what might overwrite them."""

from __future__ import annotations

import ast
import re
from collections.abc import Container, Iterable, Iterator
from typing import Any

from ropekit.integrations._deferred import PROPERTIES

# As for rotations, a name only says which modules are worth a probe.
_NORM = re.compile(r"norm|rms|(^|_)ln(_|$)", re.IGNORECASE)
_PROJECTION = re.compile(r"proj|(^|_)to_|^w[qkv]$|^[qkv]$")
_TORCH = ("torch", "F", "nn")
_JOINS = ("cat", "concat", "concatenate")
_PURE_IN_TORCH = {*_JOINS, "stack", "chunk", "split", "repeat_interleave", "sigmoid", "where"}
_PURE_BUILTINS = {"len", "isinstance", "hasattr", "getattr", "int", "float", "bool", "min", "max"}
_PURE_METHODS = {"get", "get_interface", "view", "reshape", "transpose", "permute", "unflatten"}
_PURE_METHODS |= {"flatten", "unsqueeze", "squeeze", "to", "type_as", "float", "contiguous"}
_PURE_METHODS |= {"size", "dim", "chunk", "split", "unbind", "expand", "repeat_interleave", "clone"}
SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def is_norm(call: ast.AST) -> bool:
    """Whether it is a call such as ``self.q_norm(x)``."""
    return is_submodule(call) and bool(_NORM.search(call.func.attr))  # type: ignore[attr-defined]


def is_projection(call: Any) -> bool:
    """Whether it is a call such as ``self.k_proj(x)``."""
    return is_submodule(call) and not is_norm(call) and bool(_PROJECTION.search(call.func.attr))


def is_submodule(call: Any) -> bool:
    """Whether it is a call such as ``self.name(x)``."""
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute):
        return False
    if len(call.args) != 1 or call.keywords or isinstance(call.args[0], ast.Starred):
        return False
    name = call.func.attr
    return not _is_in_torch(call) and name not in _PURE_METHODS and not name.endswith("_")


def is_join(call: Any) -> bool:
    """Whether it is a call such as ``torch.cat([a, b], dim=1)``."""
    if not isinstance(call, ast.Call) or not _is_in_torch(call) or not call.args:
        return False
    parts = call.args[0]
    if call.func.attr not in _JOINS or not isinstance(parts, (ast.List, ast.Tuple)):  # type: ignore[attr-defined]
        return False
    is_starred = any(isinstance(each, ast.Starred) for each in (*parts.elts, *call.args))
    return not is_starred and all(keyword.arg == "dim" for keyword in call.keywords)


def _joins_tokens(call: Any) -> bool:
    if not is_join(call):
        return False
    dims = [*call.args[1:], *[keyword.value for keyword in call.keywords]]
    return [ast.unparse(dim) for dim in dims] != ["-1"]


def _is_in_torch(call: ast.Call) -> bool:
    owner: Any = call.func
    while isinstance(owner, ast.Attribute):
        owner = owner.value
    return owner is not call.func and isinstance(owner, ast.Name) and owner.id in _TORCH


def names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def values_read(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables of which these read more than a shape, a type or a device."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign):
            names |= names_in([node])
        elif isinstance(node, ast.Attribute) and node.attr in PROPERTIES:
            names |= set() if isinstance(node.value, ast.Name) else values_read([node.value])
        elif is_type_as(node):
            names |= values_read([node.func])  # type: ignore[attr-defined]
        else:
            names |= values_read(ast.iter_child_nodes(node))
    return names


def is_type_as(call: Any) -> bool:
    """Whether it is a call such as ``x.type_as(name)``."""
    is_method = isinstance(call, ast.Call) and getattr(call.func, "attr", None) == "type_as"
    return is_method and len(call.args) == 1 and isinstance(call.args[0], ast.Name)


class Flow:
    """It takes the ids of the calls of rotations, and of helpers that rotate their first argument.

    Attributes:
        carriers: The variables whose values reach a rotation, come from one, or are joined to such.
    """

    def __init__(
        self, tree: ast.FunctionDef, rotations: Container[int], helpers: Container[int]
    ) -> None:
        def is_rotation(node: ast.AST) -> bool:
            return id(node) in rotations

        self._is_rotation = is_rotation
        self._carried: set[ast.AST] = set()
        assignments = [
            (names_in(node.targets), node.value)
            for node in ast.walk(tree)
            if isinstance(node, ast.Assign)
        ]
        self.carriers: set[str] = set()
        for node in ast.walk(tree):
            if is_rotation(node):
                self.carriers.update(self._sources(node))
            elif id(node) in helpers:
                self.carriers.update(self._sources(node.args[0]))  # type: ignore[attr-defined]
        for targets, value in assignments:
            if any(map(is_rotation, ast.walk(value))):
                self.carriers |= targets
        for _ in range(4):  # a longer chain only misses a fusion
            for targets, value in assignments:
                sources = set(self._sources(value))
                if targets & self.carriers:
                    self.carriers |= sources
                elif sources & self.carriers and _joins_tokens(value):
                    self.carriers |= targets
        self._mark_all(tree)

    def _sources(self, node: ast.AST) -> Iterator[str]:
        """The variables that a value may be a view, a norm or a rotation of."""
        parts: Iterable[ast.AST] = ast.iter_child_nodes(node)
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Subscript):
            parts = [node.value]
        elif isinstance(node, ast.Attribute):
            parts = [] if node.attr in PROPERTIES else [node.value]
        elif isinstance(node, ast.Call):
            if is_norm(node) or _is_in_torch(node) or isinstance(node.func, ast.Name):
                parts = [*node.args, *node.keywords]
            else:
                parts = [] if is_submodule(node) else [node.func]
        for part in parts:
            yield from self._sources(part)

    def may_write(self, node: ast.AST) -> bool:
        """Whether running this might change a tensor, a weight or a mode such as autocast."""
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            return False
        if isinstance(node, (ast.AugAssign, ast.Delete, ast.NamedExpr, ast.Break, ast.Continue)):
            return True
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            return True
        if isinstance(node, ast.Call) and not self._is_rotation(node) and not self._is_pure(node):
            return True
        return any(map(self.may_write, ast.iter_child_nodes(node)))

    def _is_pure(self, call: ast.Call) -> bool:
        if any(keyword.arg in (None, "out", "inplace") for keyword in call.keywords):
            return False
        if not isinstance(call.func, ast.Attribute):
            return isinstance(call.func, ast.Name) and call.func.id in _PURE_BUILTINS
        if _is_in_torch(call):
            return call.func.attr in _PURE_IN_TORCH
        # A norm or a projection is looked at when it is called, and may get all computed first.
        if is_norm(call):
            return self.carries(call)
        return is_projection(call) or call.func.attr in _PURE_METHODS

    def carries(self, node: ast.AST) -> bool:
        """Whether an expression is, or may be, on the way to a rotation or just after one."""
        return node in self._carried

    def _mark_all(self, tree: ast.FunctionDef) -> None:
        for node in ast.walk(tree):
            is_carried = isinstance(node, ast.Assign) and names_in(node.targets) & self.carriers
            if is_carried or self._is_rotation(node):
                self._mark(node)
            elif is_norm(node):
                given = node.args[0]  # type: ignore[attr-defined]
                if getattr(given, "id", None) in self.carriers or self._is_rotation(given):
                    self._mark(node)

    def _mark(self, node: ast.AST) -> None:
        self._carried.add(node)
        if is_norm(node) or not is_submodule(node):
            for child in ast.iter_child_nodes(node):
                self._mark(child)
