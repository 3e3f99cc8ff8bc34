"""Applies a patch to a model's modules and attention processors, and takes it off again."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch.nn import Module

from ropekit.integrations._reads import origin_of
from ropekit.integrations._report import ModuleReport, log_of, report_of
from ropekit.integrations._variant import (
    Variant,
    change_class,
    original_class,
    rotations_replaced,
    saved_methods,
    variant_of,
)

_original_processors: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Patch:
    """A patch in effect.

    Attributes:
        replaced: For each patched module, by its name in the model, the functions it called before.
        refused: For each module whose rotation was left alone, the reason.
    """

    def __init__(self, title: str, roots: dict[str, Module], norm: bool) -> None:
        if not isinstance(norm, bool):
            raise TypeError(f"norm must be True or False, but got {type(norm).__name__}")
        self._roots = roots
        self.refused: dict[str, str] = {}
        # Every probe runs before the first change, so a failure leaves the model as it was.
        variant: Callable[[type, bool], Variant] = functools.cache(variant_of)
        found = []
        for path, module, host in self._hosts():
            cls, refusals = variant(type(host), norm)
            reason = _bypass(host, cls) or "; ".join(sorted(refusals))
            if rotations_replaced(cls) and not _bypass(host, cls):
                found.append((path, module, host, cls))
            elif reason:
                self.refused[path] = reason
        if not found:
            reasons = "; ".join(dict.fromkeys(self.refused.values()))
            raise ValueError(
                f"model must call a rotation function that ropekit can reproduce, but {title} has "
                f"none: {reasons or 'no method of its modules calls a function that rotates'}"
            )
        self.replaced = {path: rotations_replaced(cls) for path, _, _, cls in found}
        self._changes: list[tuple[Any, Any, type]] = []
        self._patched: dict[str, tuple[Any, type]] = {}
        for path, module, host, cls in found:
            self._patched[path] = self._change(module, host, cls), original_class(cls)

    def _change(self, module: Any, host: Any, cls: type) -> Any:
        """Returns the object whose methods now run."""
        if cls is type(host):
            return host
        self._changes.append((module, host, type(host)))
        log_of(original_class(cls)).clear()
        if host is not module:
            module.processor = _twin(host, cls)
            return module.processor
        log_of(module).clear()
        change_class(module, cls)
        return module

    @property
    def report(self) -> dict[str, ModuleReport]:
        """For each patched module, what it has run so far: with ropekit, and with its own code."""
        return {path: report_of(host, cls) for path, (host, cls) in self._patched.items()}

    def summary(self) -> str:
        """The report and the refusals as text, with a line for each outcome."""
        modules: dict[str, list[str]] = {}
        for path, report in self.report.items():
            lines = [f"fused {step}" for step in report.fused]
            lines += [f"left {step} to the model: {why}" for step, why in report.fell_back.items()]
            for line in lines or ["has not run a rotation"]:
                modules.setdefault(line, []).append(path)
        for path, reason in self.refused.items():
            modules.setdefault(f"is not patched: {reason}", []).append(path)
        return "\n".join(
            f"{paths[0] or 'the model'}{f' and {len(paths) - 1} more' if paths[1:] else ''}: {line}"
            for line, paths in modules.items()
        )

    def undo(self) -> None:
        """Gives the model its own code back, however often it was patched."""
        for _, module, host in list(self._hosts()):
            _restore(module, host)
        self._roots, self._changes = {}, []

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        """Leaves the model as `patch` found it, so blocks can nest."""
        for module, host, before in self._changes:
            current = module if host is module else module.processor
            if not rotations_replaced(before) or not rotations_replaced(type(current)):
                _restore(module, current)
            elif host is module:
                change_class(module, before)
            else:
                module.processor = host
        self._roots, self._changes = {}, []

    def __repr__(self) -> str:
        names = sorted({name for names in self.replaced.values() for name in names})
        return f"<ropekit patch of {', '.join(names)} in {len(self.replaced)} modules>"

    def _hosts(self) -> Iterator[tuple[str, Any, Any]]:
        """Each object whose methods may rotate, after its module and that module's name."""
        for prefix, root in self._roots.items():
            for path, module in root.named_modules(prefix=prefix):
                yield path, module, module
                processor = vars(module).get("processor")
                if callable(processor) and hasattr(processor, "__dict__"):
                    yield path, module, processor


def _bypass(host: Any, cls: type) -> str:
    """Why a patch of its class would miss the module: another library has put code in its place."""
    own = vars(host).get("forward")
    is_new = rotations_replaced(cls) and not rotations_replaced(type(host))
    if own is not None and is_new and "forward" not in saved_methods(host).values():
        return f"its forward was replaced by {origin_of(own)}"
    if rotations_replaced(cls) or not hasattr(host, "q_proj"):
        return ""
    holder = next((base for base in type(host).__mro__ if "forward" in vars(base)), None)
    if holder is None:
        return ""
    origin = origin_of(inspect.unwrap(vars(holder)["forward"]))
    is_foreign = origin.partition(".")[0] != holder.__module__.partition(".")[0]
    return f"its class's forward was replaced by {origin}" if is_foreign else ""


def _twin(processor: Any, cls: type) -> Any:
    # Another model may hold the same processor. The twin shares its settings, but not its class.
    twin: Any = object.__new__(cls)
    twin.__dict__ = processor.__dict__
    if processor in _original_processors or not rotations_replaced(type(processor)):
        _original_processors[twin] = _original_processors.get(processor, processor)
    return twin


def _restore(module: Any, host: Any) -> None:
    if not rotations_replaced(type(host)):
        return
    if host is not module and host in _original_processors:
        module.processor = _original_processors[host]
    else:
        change_class(host, original_class(type(host)))
