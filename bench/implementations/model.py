"""A step of a whole model: stock, with ropekit's patch, with Liger's kernels, and at the floor.

The floor is the model without its q/k norms and its rotation. Its results are wrong, and no
prologue can beat its time without also saving a copy.
"""

import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench import memory, models
from bench.call import require
from bench.cases import Case
from bench.reference import relative_error

_ROUNDS = 3
_TURN_S = 0.08


def _compiled(module: Any, name: str) -> Any:
    def run(**inputs: Any) -> Any:
        return module(**inputs)

    # torch.compile keeps its graphs by code object, and each variant must have its own.
    run.__code__ = run.__code__.replace(co_name=f"{name}_{type(module).__name__}")
    return torch.compile(run, fullgraph=True)


class _Steps:
    """The variants of one case. They share a model, and take turns while they are timed."""

    def __init__(self, case: Case, device: str) -> None:
        self._case, self._device = case, device
        self._model = models.build(case, device)
        module = self._model.module
        self._runs = {n: _compiled(module, n) if case.compiled else module for n in models.CHANGES}
        self._seen: dict[str, Tensor] = {}
        self._figures: dict[str, dict[str, float]] = {}

    def _step(self, name: str) -> None:
        trains = self._case.mode == "training"
        with torch.set_grad_enabled(trains):
            output = self._runs[name](**self._model.arguments())[0]
        if trains:
            output.square().mean().backward()
            self._model.module.zero_grad()
        if self._device == "cuda":
            torch.cuda.synchronize()

    def error(self, name: str) -> float:
        """Against the stock model, in the first attention's output. It also warms the step up."""
        require(name != "liger" or not self._case.compiled, "not timed under torch.compile")
        require(name == "stock" or "stock" in self._seen, "the stock model fails")
        seen: list[Tensor] = []

        def keep(module: object, inputs: object, output: Tensor) -> None:
            seen.append((output[0] if isinstance(output, tuple) else output)[:, -64:].double())

        with models.changed(self._model, name):
            with torch.no_grad(), self._model.attentions[0].register_forward_hook(keep):
                self._model.module(**self._model.arguments())
            self._step(name)
        self._seen[name] = seen[0]
        return 0.0 if name == "floor" else relative_error(seen[0], self._seen["stock"]).item()

    def figures(self, name: str) -> dict[str, float]:
        if not self._figures:
            self._measure()
        return self._figures[name]

    def _measure(self) -> None:
        times = defaultdict(list)
        figures: dict[str, dict[str, float]] = {name: {} for name in self._seen}
        for name in list(self._seen) * _ROUNDS:
            step = partial(self._step, name)
            with models.changed(self._model, name):
                if self._case.peak_memory and not figures[name]:
                    figures[name]["peak_bytes"] = memory.peak_of(step, self._device)
                else:
                    self._step(name)
                start = now = time.perf_counter()
                while now < start + _TURN_S:
                    self._step(name)
                    before, now = now, time.perf_counter()
                    times[name].append(1e6 * (now - before))
        self._figures = {
            name: {"us": statistics.median(times[name]), **figures[name]} for name in figures
        }
        del self._model, self._runs


_steps: dict[Case, _Steps] = {}


@dataclass(frozen=True)
class _Variant:
    name: str

    def error(self, case: Case, device: str) -> float:
        if self.name == "stock":
            _steps[case] = _Steps(case, device)
        require(case in _steps, "the stock model fails")
        return _steps[case].error(self.name)

    def measure(self, case: Case) -> dict[str, float]:
        return dict(_steps[case].figures(self.name))


VARIANTS = {f"model/{name}": _Variant(name) for name in models.CHANGES}
