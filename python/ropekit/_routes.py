"""Finds who runs a call: the extension alone, or PyTorch's routes once PyTorch is imported."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ropekit import _direct

_torch_routes: ModuleType | None = None


def current() -> Any:
    """A module with the functions ``rotate``, ``tables`` and ``shift`` of `_direct`."""
    if _torch_routes is not None:
        return _torch_routes
    if sys.modules.get("torch") is None:
        return _direct
    from ropekit._torch import routes

    return routes


def _register() -> None:
    global _torch_routes
    # A PyTorch that is too old must not fail to import. The first call raises the cause.
    with contextlib.suppress(ImportError, AttributeError):
        _torch_routes = current()


class _TorchWatcher:
    """Registers the ops when PyTorch is imported, since loading an exported program needs them."""

    searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                loader.exec_module = execute
                execute(module)
                _register()

            loader.exec_module = execute_and_register
        return spec


def register_with_torch() -> None:
    """Now, or else whenever the program imports PyTorch."""
    if sys.modules.get("torch") is not None:
        _register()
    else:
        sys.meta_path.insert(0, _TorchWatcher())
