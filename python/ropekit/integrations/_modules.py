"""Looks at a norm or a projection just before its call, since hooks and weights come and go."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Module
from torch.nn.modules import module as all_modules

from ropekit.integrations._reads import Reads, origin_of

# Their projections return new tensors, and write to no other.
_TRUSTED_PACKAGES = ("torch", "torchao", "transformers", "diffusers", "peft", "bitsandbytes")

# The extension's fast paths read these two.
known_reads: dict[type, Reads] = {}
trusted_forwards: dict[type, Any] = {}


def has_hooks(module: Any) -> bool:
    everywhere: Any = all_modules
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )


def fields_of(module: Any) -> tuple[Reads, dict[str, Any]] | str:
    """What a norm's code reads, and its values of those fields; or else why it must run itself."""
    if not isinstance(module, Module):
        return "it is no torch.nn.Module"
    if has_hooks(module):
        return "it has hooks"
    cls, own = type(module), module.__dict__
    _update_reads(cls)
    reads = known_reads[cls]
    if reads.obstacle is not None:
        return reads.obstacle
    for method in reads.methods:
        if method in own:
            return _replaced(method, own[method])
    if is_dynamo_compiling() and reads.change() is not None:  # which makes it guard on them
        return "something that it reads has changed"
    return reads, {name: getattr(module, name, None) for name in reads.fields}


def why_it_may_write(module: Any) -> str | None:
    """Why a projection might overwrite a tensor, such as an earlier projection's result."""
    if not isinstance(module, Module):
        return "it is no torch.nn.Module"
    if has_hooks(module):
        return "it has hooks"
    own = module.__dict__
    if "forward" in own:
        return _replaced("forward", own["forward"])
    if own.get("inplace"):
        return "it works in place"
    reason: str | None = _why_untrusted(type(module))
    for child in module._modules.values():
        reason = reason or (None if child is None else why_it_may_write(child))
    return reason


def _replaced(method: str, value: Any) -> str:
    return (
        f"its {method} was replaced by {'another function' if is_compiling() else origin_of(value)}"
    )


# torch.compile runs these two while it traces, and keeps only the answers.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _update_reads(cls: type) -> bool:
    reads = known_reads.get(cls)
    if reads is None or reads.change() is not None:
        known_reads[cls] = Reads(cls)
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _why_untrusted(cls: Any) -> str | None:
    for method in (cls.__call__, cls.forward):
        # functools.wraps copies a function's __module__, but not its globals.
        package = getattr(method, "__globals__", {}).get("__package__") or ""
        if package.partition(".")[0] not in _TRUSTED_PACKAGES:
            return f"it runs {origin_of(method)}"
    trusted_forwards[cls] = cls.forward
    return None
