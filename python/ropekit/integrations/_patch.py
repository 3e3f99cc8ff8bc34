"""Applies a patch to a model's modules and attention processors, and takes it off again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch.nn import Module

from ropekit.integrations._variant import (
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
    """

    def __init__(self, title: str, roots: dict[str, Module]) -> None:
        self._roots = roots
        # Every probe runs before the first change, so a failure leaves the model as it was.
        variant: Callable[[type], type] = functools.cache(variant_of)
        found = [
            (path, module, host, variant(type(host)))
            for path, module, host in self._hosts()
            if not _is_bypassed(host)
        ]
        found = [entry for entry in found if rotations_replaced(entry[-1])]
        if not found:
            raise ValueError(
                f"model must call a rotation function that ropekit can reproduce, but {title} has "
                "none: it has no rotary embedding, computes it inline, or does more than rotate"
            )
        self.replaced = {path: rotations_replaced(cls) for path, _, _, cls in found}
        self._changes = [(m, host, cls) for _, m, host, cls in found if cls is not type(host)]
        for module, host, cls in self._changes:
            if host is module:
                change_class(module, cls)
            else:
                module.processor = _twin(host, cls)

    def undo(self) -> None:
        """Gives the model its own rotation back, however often it was patched."""
        for _, module, host in list(self._hosts()):
            _restore(module, host)
        self._roots, self._changes = {}, []

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        """Leaves the model as `patch` found it, so blocks can nest."""
        for module, host, _ in self._changes:
            _restore(module, module if host is module else module.processor)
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


def _is_bypassed(host: Any) -> bool:
    """Whether the instance has a `forward` of its own that is not known to reach its class's."""
    if rotations_replaced(type(host)):
        return False
    return "forward" in vars(host) and "forward" not in saved_methods(host).values()


def _twin(processor: Any, cls: type) -> Any:
    # Another model may hold the same processor. The twin shares its settings, but not its class.
    twin: Any = object.__new__(cls)
    twin.__dict__ = processor.__dict__
    _original_processors[twin] = processor
    return twin


def _restore(module: Any, host: Any) -> None:
    if not rotations_replaced(type(host)):
        return
    if host is not module and host in _original_processors:
        module.processor = _original_processors[host]
    else:
        change_class(host, original_class(type(host)))
