"""Changes a method's syntax tree, so that it defers its q/k norms and its rotations.

Two rules keep the results right, whatever the method does:

1. A deferred value stays in local variables. Each use that can't follow it gets `force` around it.
2. Before a statement that might write to anything, every deferred value that is read later is
   computed. Only a short list of operations is taken not to write. Whether a norm or a projection
   might write is decided each time that it is called.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from ropekit.integrations._deferred import CASTS, PROPERTIES, VIEWS
from ropekit.integrations._flow import (
    SCOPES,
    Flow,
    is_join,
    is_norm,
    is_projection,
    is_type_as,
    names_in,
    values_read,
)
from ropekit.integrations._steps import HAVE_FAST_PATHS

PREFIX = "_ropekit_"
_ATTENTION = ("attention_interface", "dispatch_attention_fn", "scaled_dot_product_attention")
_INTROSPECTION = {"locals", "vars", "eval", "exec", "dir"}


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def step(name: str, *args: ast.expr) -> ast.Call:
    """A call of a function in `_steps`."""
    return ast.Call(load(PREFIX + name), list(args), [])


def _tuple(names: Any, context: Any = ast.Load) -> ast.Tuple:
    return ast.Tuple([ast.Name(name, context()) for name in names], context())


def _set_to_none(names: list[str]) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store()) for name in names], ast.Constant(None))


class Transform:
    """The change of one function.

    Args:
        cells: The variables that it shares with other functions.
        rotations: For each call of a rotation, by the id of its node, the name of its `Rotation`.
        helpers: The ids of the calls of functions that rotate parts of their first argument.
        fuses: Whether to defer anything. If not, each rotation runs at once, with the model's bits.
    """

    def __init__(
        self,
        tree: ast.FunctionDef,
        cells: set[str],
        rotations: dict[int, str],
        helpers: set[int],
        fuses: bool,
    ) -> None:
        self._tree, self._rotations, self._is_exact = tree, rotations, not fuses
        nodes = list(ast.walk(tree))
        self._flow = Flow(tree, rotations, helpers)
        # Other scopes can read these variables.
        self._shared = cells | names_in(node for node in nodes if isinstance(node, SCOPES))
        for node in nodes:
            if isinstance(node, (ast.Global, ast.Nonlocal)):
                self._shared.update(node.names)
        is_opaque = any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in nodes)
        self._defers = fuses and not is_opaque and _INTROSPECTION.isdisjoint(names_in([tree]))
        self._pending: set[str] = set()  # the variables that may now hold a deferred value
        self._stale: set[str] = set()  # those that may too, but of which only the shape is read
        self._live: set[str] = set()  # those whose value is read in this statement or later
        self._ever: set[str] = set()
        self._unnamed: list[str] = []  # variables made for this statement's deferred values
        self._held: list[str] = []  # those of them that are set, and not yet used, at this point

    def run(self) -> None:
        tree = self._tree
        tree.body = self._block(tree.body, set())
        # A variable that only one branch sets may be computed after the branches meet.
        parameters = {node.arg for node in ast.walk(tree.args) if isinstance(node, ast.arg)}
        if unset := sorted(self._ever - parameters):
            tree.body.insert(0, ast.copy_location(_set_to_none(unset), tree.body[0]))
        steps = _tuple([PREFIX + name for name in HAVE_FAST_PATHS], ast.Store)
        tree.body.insert(0, ast.copy_location(ast.Assign([steps], step("steps")), tree.body[0]))

    def _block(self, statements: list[ast.stmt], later: set[str]) -> list[ast.stmt]:
        lives = [later]
        for statement in reversed(statements):
            is_plain = isinstance(statement, ast.Assign)
            overwritten = _plain_names(statement.targets) if is_plain else None  # type: ignore[attr-defined]
            lives.append(lives[-1] - set(overwritten or ()) | values_read([statement]))
        changed: list[ast.stmt] = []
        for statement in statements:
            self._live = lives.pop()
            for each in self._released(self._statement(statement, lives[-1])):
                changed.append(each if each is statement else ast.copy_location(each, statement))
        return changed

    def _released(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Lets go of the values that `_in_order` has named, and so of their inputs."""
        names, self._unnamed = self._unnamed, []
        return [*statements, _set_to_none(names)] if names else statements

    def _statement(self, node: Any, later: set[str]) -> list[ast.stmt]:
        if isinstance(node, ast.If):
            before = self._settled() if self._flow.may_write(node.test) else []
            node.test = self._real(node.test)
            pending = set(self._pending)
            node.body = self._block(node.body, later)
            pending, self._pending = self._pending, pending
            node.orelse = self._block(node.orelse, later)
            self._pending |= pending
            return [*before, node]
        if isinstance(node, (ast.For, ast.While, ast.With)):
            return self._enclosed(node, later)
        if isinstance(node, ast.Assign) and (joined := self._assignment_to_slice(node)):
            return joined
        if hasattr(node, "body") or hasattr(node, "cases") or self._flow.may_write(node):
            is_definition = isinstance(node, ast.FunctionDef)
            before = [] if is_definition else self._for_attention(node) or self._settled()
            return [*before, self._at_once(self._real, node)]
        names = _plain_names(node.targets) if isinstance(node, ast.Assign) else None
        if not names or self._shared.intersection(names):
            return [self._real(node)]
        node.value, is_deferred = self._lazy_values(node.value, node.targets[0])
        self._pending -= set(names)
        if is_deferred:
            self._pending.update(names)
            self._ever.update(names)
        return [node]

    def _enclosed(self, node: Any, later: set[str]) -> list[ast.stmt]:
        """A loop or a `with`: nothing is deferred across the start or the end of its body."""
        live = self._live | later
        before = self._settled()
        for field in ("target", "iter", "test"):
            if hasattr(node, field):
                setattr(node, field, self._at_once(self._real, getattr(node, field)))
        for item in getattr(node, "items", ()):
            self._at_once(self._real, item)
        for field in ("body", "orelse"):
            if getattr(node, field, None):
                block = self._block(getattr(node, field), live)
                self._live = live
                block += [ast.copy_location(each, block[-1]) for each in self._settled()]
                setattr(node, field, block)
        self._stale |= self._ever  # a context manager may swallow an exception from mid-body
        return [*before, node]

    def _settled(self) -> list[ast.stmt]:
        names = self._others()
        self._stale |= self._pending - set(names)
        self._pending = set()
        if not names:
            return []
        return [ast.Assign([_tuple(names, ast.Store)], step("settle", *map(load, names)))]

    def _others(self, *apart_from: str) -> list[str]:
        # In reverse, the usual names put q before k.
        return sorted(self._pending & self._live - set(apart_from), reverse=True) + self._held

    def _for_attention(self, node: ast.stmt) -> list[ast.stmt]:
        """Lets the attention function have q and k in autocast's type, with no cast between."""
        call: Any = getattr(node, "value", None)
        if not isinstance(call, ast.Call) or not ast.unparse(call.func).endswith(_ATTENTION):
            return []
        given: list[Any] = [
            each for each in call.args[:3] if getattr(each, "id", None) in self._pending
        ]
        if len(given) < 2 or any(
            map(self._flow.may_write, [call.func, *call.args, *call.keywords])
        ):
            return []
        if _plain_names(getattr(node, "targets", [])) is None:
            return []
        names = [each.id for each in given[:2]]
        self._pending -= set(names)
        before = self._settled()
        self._pending.update(names)
        temporaries = [PREFIX + "q", PREFIX + "k"]
        given[0].id, given[1].id = temporaries
        value = step("for_attention", call.func, *map(load, names))
        return [*before, ast.Assign([_tuple(temporaries, ast.Store)], value)]

    def _assignment_to_slice(self, node: ast.Assign) -> list[ast.stmt]:
        target = node.targets[0]
        if len(node.targets) > 1 or not isinstance(target, ast.Subscript):
            return []
        name = getattr(target.value, "id", "")
        if name not in self._pending or any(map(self._flow.may_write, [node.value, target.slice])):
            return []
        value, index = self._lazy(node.value)[0], _as_value(self._real(target.slice))
        joined = step("assign", value, load(name), index, _tuple(self._others(name)))
        return [ast.Assign([ast.Name(name, ast.Store())], joined)]

    def _at_once(self, change: Callable[[Any], Any], node: Any) -> Any:
        defers, self._defers = self._defers, False
        changed = change(node)
        self._defers = defers
        return changed

    def _real(self, node: Any) -> Any:
        """The node, changed so that nothing deferred comes out of it."""
        if isinstance(node, ast.expr):
            changed, is_deferred = self._lazy(node)
            return ast.copy_location(step("force", changed), node) if is_deferred else changed
        if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            return self._real_children(node)
        outer = self._pending, self._stale  # the same names are other variables in there
        self._pending, self._stale = set(), set()
        node.body = [self._real(each) for each in node.body]
        self._pending, self._stale = outer
        if isinstance(node, ast.FunctionDef):
            self._real_children(node.args)
        return node

    def _real_children(self, node: Any) -> Any:
        for field, value in ast.iter_fields(node):
            if isinstance(value, ast.AST):
                setattr(node, field, self._real(value))
            elif isinstance(value, list):
                value[:] = [self._real(v) if isinstance(v, ast.AST) else v for v in value]
        return node

    def _lazy_values(self, node: ast.expr, target: ast.expr) -> tuple[ast.expr, bool]:
        if not isinstance(node, ast.Tuple) or not isinstance(target, ast.Tuple):
            return self._lazy(node)
        return node, self._in_order(node.elts)

    def _in_order(self, nodes: list[ast.expr]) -> bool:
        """Changes expressions that are evaluated in turn. Returns whether any may be deferred.

        A deferred value gets a name if a call follows, since that call may have to compute it.
        """
        held, any_deferred = self._held, False
        for index, node in enumerate(nodes):
            changed, is_deferred = self._lazy(node)
            if is_deferred and not isinstance(node, ast.Name) and _has_call(nodes[index + 1 :]):
                name = f"{PREFIX}value_{len(self._unnamed)}"
                changed = ast.NamedExpr(ast.Name(name, ast.Store()), changed)
                self._unnamed.append(name)
                self._held = [*self._held, name]
            nodes[index], any_deferred = changed, any_deferred or is_deferred
        self._held = held
        return any_deferred

    def _lazy(self, node: Any) -> tuple[Any, bool]:
        """The changed expression, and whether its value may be deferred."""
        if isinstance(node, ast.Name):
            is_held = node.id in self._pending or node.id in self._stale
            return node, is_held and isinstance(node.ctx, ast.Load)
        if isinstance(node, ast.Call):
            changed, is_deferred = self._call(node)
            if is_deferred and not self._defers:
                changed, is_deferred = step("force", ast.copy_location(changed, node)), False
            return ast.copy_location(changed, node), is_deferred
        if isinstance(node, SCOPES):
            return self._at_once(self._real_children, node), False
        if not isinstance(getattr(node, "ctx", None), ast.Load) and not isinstance(node, ast.IfExp):
            return self._real_children(node), False
        if isinstance(node, ast.Attribute) and node.attr in PROPERTIES:
            node.value = self._lazy(node.value)[0]
            return node, False
        if isinstance(node, ast.Subscript) and self._defers:
            (node.value, is_deferred), node.slice = self._lazy(node.value), self._real(node.slice)
            return node, is_deferred
        if isinstance(node, ast.IfExp):
            node.test = self._real(node.test)
            (node.body, first), (node.orelse, second) = map(self._lazy, (node.body, node.orelse))
            return node, first or second
        return self._real_children(node), False

    def _call(self, node: Any) -> tuple[ast.expr, bool]:
        if id(node) in self._rotations:
            rotation, is_exact = load(self._rotations[id(node)]), ast.Constant(self._is_exact)
            self._in_order(node.args)
            call = step("rotate", rotation, is_exact, _tuple(self._others()), node.func, *node.args)
            call.keywords = [self._real(keyword) for keyword in node.keywords]
            return call, True
        if not self._is_exact and is_norm(node) and self._flow.carries(node):
            x, name = node.args[0], ast.Constant(node.func.attr)
            widens = isinstance(x, ast.Call) and not x.args and ast.unparse(x).endswith(".float()")
            x = self._lazy(x.func.value if widens else x)[0]
            others = _tuple(self._others())
            return step("norm", name, self._real(node.func), x, ast.Constant(widens), others), True
        if is_projection(node) and self._others():
            name, others = ast.Constant(node.func.attr), _tuple(self._others())
            node = self._real_children(node)
            node.func = step("projection", name, node.func, others)
            return node, False
        if self._defers and is_join(node):
            is_deferred = self._in_order(node.args[0].elts)
            node.args[1:] = map(self._real, node.args[1:])
            node.keywords = [self._real(keyword) for keyword in node.keywords]
            if not is_deferred:
                return node, False
            return ast.Call(load(PREFIX + "cat"), [node.func, *node.args], node.keywords), True
        if not isinstance(node.func, ast.Attribute) or node.func.attr not in (*VIEWS, *CASTS):
            return self._real_children(node), False

        owner = getattr(node.func.value, "id", None)
        change = self._lazy if self._defers else lambda value: (self._real(value), False)
        node.func.value, is_deferred = change(node.func.value)
        if is_type_as(node) and self._lazy(node.args[0])[1]:
            node.args = [step("like", node.args[0])]
        else:
            node.args = [self._real(each) for each in node.args]
        node.keywords = [self._real(keyword) for keyword in node.keywords]
        method = node.func.attr
        if (method in VIEWS and is_deferred) or (method == "view" and owner in self._ever):
            node.args[:0] = node.func.value, ast.Constant(method)
            node.func = load(PREFIX + "view")
        return node, is_deferred


def _has_call(nodes: list[ast.expr]) -> bool:
    return any(isinstance(each, ast.Call) for node in nodes for each in ast.walk(node))


def _plain_names(targets: list[ast.expr]) -> list[str] | None:
    """The variables of ``a = ...`` or ``a, b = ...``, or None for any other target."""
    if len(targets) != 1:
        return None
    parts = targets[0].elts if isinstance(targets[0], ast.Tuple) else targets
    names = [part.id for part in parts if isinstance(part, ast.Name)]
    return names if len(names) == len(parts) else None


def _as_value(index: ast.expr) -> ast.expr:
    """An index as an expression that may stand outside brackets."""
    if isinstance(index, ast.Tuple):
        return ast.Tuple([_as_value(each) for each in index.elts], ast.Load())
    if isinstance(index, ast.Slice):
        ends = (index.lower, index.upper, index.step)
        return step("slice_of", *[end or ast.Constant(None) for end in ends])
    return index
