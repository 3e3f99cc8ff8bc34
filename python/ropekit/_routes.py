"""Completes a call's record, and finds who runs it: the extension alone, or PyTorch's routes."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ropekit import _direct
from ropekit._arrays import has_attribute, is_torch
from ropekit._call import Call, replace
from ropekit._stages import Norm, Store, is_module, norm_fields, out_fields, store_fields

_torch_routes: Any = None
_torch_error: Exception | None = None
# It becomes PyTorch's own function, which torch.compile knows.
is_compiling: Callable[[], bool] = bool


def traced_call(
    out: Any, out_scale: Any, norm: Norm | None, store: Store | None, *fields: Any
) -> Any:
    """`_core.call` for torch.compile, which can't look into the extension."""
    call = complete(Call(*fields), out, out_scale, norm, store)
    results = _torch_routes.rotate(call)
    return results[0] if call.k is None else results


def complete(call: Call, out: Any, out_scale: Any, norm: Norm | None, store: Store | None) -> Call:
    """The call with the fields that these four arguments give."""
    if call.layout is None and call.positions is None and call.cu_seqlens is None and store is None:
        _refuse_unnamed_layout(call.q)
    fields = {} if norm is None else norm_fields(norm)
    if norm is not None and (is_module(norm.q_weight) or is_module(norm.k_weight)):
        fields.update(torch_routes().modules.norm_fields(norm, replace(call, fields)))
    if store is not None:
        fields.update(store_fields(store))
    if out is not None or out_scale is not None:
        fields.update(out_fields(out, out_scale, call.k is not None, call.inplace))
    return replace(call, fields)


def _refuse_unnamed_layout(q: Any) -> None:
    """The core takes 3-D data for "thd", as C callers and exported programs need."""
    if (is_torch(q) or has_attribute(q, "ndim")) and q.ndim == 3:
        raise ValueError(
            "layout must be named (thd, bsd or htd) for 3-D input without positions, cu_seqlens or "
            f"store, since a wrong guess would be silent; q has shape {list(q.shape)}"
        )


def routes_for(arguments: tuple[Any, ...]) -> Any:
    """A module with the functions ``tables`` and ``shift`` of `_direct`."""
    if _torch_routes is not None:
        return _torch_routes
    if sys.modules.get("torch") is not None and any(is_torch(value) for value in arguments):
        return torch_routes()
    return _direct


def is_direct(*arguments: Any) -> bool:
    """Whether a call may just use these arrays' memory: nothing traces or differentiates it."""
    routes = routes_for(arguments)
    return routes is _direct or bool(routes.route_of(arguments) == routes.DIRECT)


def torch_routes() -> Any:
    if _torch_routes is not None:
        return _torch_routes
    if _torch_error is not None:
        raise ImportError(f"ropekit can't use this PyTorch: {_torch_error}") from _torch_error
    from ropekit._torch import routes

    return routes


def _register() -> None:
    global _torch_routes, _torch_error, is_compiling
    # An unsupported PyTorch must not fail to import. A call on one of its tensors raises the cause.
    try:
        _torch_routes = torch_routes()
        is_compiling = _torch_routes.is_dynamo_compiling
    except Exception as error:
        _torch_error = error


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
