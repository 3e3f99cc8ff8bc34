"""The record of what really ran in each patched module."""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

# For each step, why the model's own code ran it, or None if ropekit did. A step is the names of
# the norm and the rotation in it, with "" for one that it lacks.
Log: TypeAlias = dict[tuple[str, str, str | None], None]


@dataclass(frozen=True)
class ModuleReport:
    """What a module has run since it was patched. Both are empty until it runs.

    Attributes:
        fused: The steps that ropekit ran, such as ``"q_norm + apply_rotary_pos_emb"``.
        fell_back: For each step that the model's own code ran in some call, the reason.
    """

    fused: tuple[str, ...]
    fell_back: dict[str, str]


class _Running(threading.local):
    def __init__(self) -> None:
        self.log: Log = {}


running = _Running()
# By the id of their owner, since a WeakKeyDictionary is too slow to ask in every layer.
# torch.compile shares one trace among a class's instances, so that is logged under the class.
logs: dict[int, Log] = {}


def log_of(owner: Any) -> Log:
    if id(owner) not in logs:
        weakref.finalize(owner, logs.pop, id(owner), None)
    return logs.setdefault(id(owner), {})


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def note(first: str, second: str = "", reason: str | None = None) -> bool:
    running.log[first, second, reason] = None
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def trace_as(cls: type) -> bool:
    running.log = log_of(cls)
    return True


def report_of(host: Any, cls: type) -> ModuleReport:
    fused, fell_back = [], {}
    for first, second, reason in list(log_of(host) or log_of(cls)):
        step = " + ".join(name for name in (first, second) if name)
        if reason is None:
            fused.append(step)
        else:
            fell_back[step] = reason
    return ModuleReport(tuple(fused), fell_back)
