"""From a function to its syntax tree, and from a changed tree to a new function."""

from __future__ import annotations
import __future__

import ast
import dis
import inspect
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

_OPERANDS = {*dis.hasname, *dis.hasconst, *dis.haslocal, *dis.hasfree, *dis.hascompare}


def tree_of(function: FunctionType) -> ast.FunctionDef | None:
    """Its definition, or None if there is no source, or the file has changed since its import."""
    code = function.__code__
    try:
        lines, first = inspect.getsourcelines(code)
        is_indented = lines[0][0].isspace()
        module = ast.parse("".join(["if 1:\n"] * is_indented + lines))
        tree: Any = module.body[0]
        tree = tree.body[0] if is_indented else tree
        if not isinstance(tree, ast.FunctionDef):
            return None
        ast.increment_lineno(tree, first - 1 - is_indented)
        # The new function takes these from the old one.
        tree.decorator_list, tree.returns = [], None
        tree.args.defaults, tree.args.kw_defaults = [], [None] * len(tree.args.kwonlyargs)
        for node in ast.walk(tree.args):
            if isinstance(node, ast.arg):
                node.annotation = None
        is_same = list(_operations(_compiled(tree, code, ()))) == list(_operations(code))
    except (OSError, SyntaxError, IndexError):
        return None
    return tree if is_same else None


def function_from(tree: ast.FunctionDef, like: FunctionType, given: dict[str, Any]) -> FunctionType:
    """A function with the globals and the closure of another, which also sees the given names."""
    code = _compiled(tree, like.__code__, tuple(given))
    if hasattr(code, "co_qualname"):
        code = code.replace(co_qualname=like.__code__.co_qualname)
    cells = dict(zip(like.__code__.co_freevars, like.__closure__ or (), strict=True))
    cells.update({name: CellType(value) for name, value in given.items()})
    closure = tuple(cells[name] for name in code.co_freevars)
    return FunctionType(code, like.__globals__, None, like.__defaults__, closure)


def _compiled(tree: ast.FunctionDef, like: CodeType, names: tuple[str, ...]) -> CodeType:
    module: Any = ast.parse(f"def _ropekit_outer({', '.join([*like.co_freevars, *names])}): pass")
    module.body[0].body = [tree]
    if tree.name not in like.co_freevars:  # or the function's own name would become a local one
        module.body[0].body.insert(0, ast.Global([tree.name]))
    flags = like.co_flags & __future__.annotations.compiler_flag
    code: CodeType = compile(
        ast.fix_missing_locations(module), like.co_filename, "exec", flags, dont_inherit=True
    )
    for _ in range(2):
        code = next(each for each in code.co_consts if isinstance(each, CodeType))
    return code


def _operations(code: CodeType) -> Iterator[Any]:
    """The names, constants and operators in order. The opcodes vary with the code around it."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _operations(step.argval)
        elif step.opcode in dis.hasconst:
            # Python 3.10 loads a nested function's qualified name.
            yield step.argval if "<locals>" not in str(step.argval) else None
        elif step.opcode in _OPERANDS:
            yield from step.argval if isinstance(step.argval, tuple) else (step.argval,)
        elif step.opname.startswith(("BINARY", "UNARY", "INPLACE", "LOAD_SMALL")):
            yield step.opname, step.arg
