"""A step of a whole model: stock, with ropekit's patch, with Liger's kernels, and at the floor.

The floor is the model without its q/k norms and its rotation. Its results are wrong, and no
prologue can beat its time without also saving a copy.
"""

import random
import time
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench import memory, models
from bench.call import require
from bench.cases import Case
from bench.reference import relative_error

# A GPU's clock follows its heat, and a shared host's speed its neighbours. So the variants take
# short turns in changing order, and each counts relative to the others in its round.
_TURN_S = 0.01
_MIN_ROUNDS = 8
_MIN_TOTAL_S = 1.0


def _compiled(module: Any, name: str) -> Any:
    def run(**inputs: Any) -> Any:
        return module(**inputs)

    # torch.compile keeps its graphs by code object, and each variant must have its own.
    run.__code__ = run.__code__.replace(co_name=f"{name}_{type(module).__name__}")
    return torch.compile(run, fullgraph=True)


class _Steps:
    """The variants of one case. They share their weights, and take turns while they are timed."""

    def __init__(self, case: Case, device: str) -> None:
        self._case, self._device = case, device
        self._stock = models.build(case, device)
        self._variants: dict[str, tuple[models.Model, Any]] = {}
        self._seen: dict[str, Tensor] = {}
        self._figures: dict[str, dict[str, float]] = {}

    def _step(self, model: models.Model, run: Any) -> None:
        trains = self._case.mode == "training"
        # With cuDNN's attention in PyTorch 2.11, stock Flux's backward pass faults.
        avoids_cudnn = trains and self._case.model == "flux"
        backend = sdpa_kernel(SDPBackend.FLASH_ATTENTION) if avoids_cudnn else nullcontext()
        with torch.set_grad_enabled(trains), backend:
            output = run(**model.arguments())[0]
        if trains:
            output.square().mean().backward()
            model.module.zero_grad()
        if self._device == "cuda":
            torch.cuda.synchronize()

    def error(self, name: str) -> float:
        """Against the stock model, in the first attention's output. It also warms the step up."""
        is_compiled = self._case.compiled
        require(name in ("stock", "patched") or not is_compiled, "not timed under torch.compile")
        require(name == "stock" or "stock" in self._seen, "the stock model fails")
        model = models.CHANGES[name](self._stock.twin())
        run = _compiled(model.module, name) if is_compiled else model.module
        seen: list[Tensor] = []

        def keep(module: object, inputs: object, output: Tensor) -> None:
            seen.append((output[0] if isinstance(output, tuple) else output)[:, -64:].double())

        with model.running():
            with torch.no_grad(), model.attentions[0].register_forward_hook(keep):
                model.module(**model.arguments())
            self._step(model, run)
        if model.handle and any(report.fell_back for report in model.handle.report.values()):
            raise RuntimeError(model.handle.summary())
        self._variants[name], self._seen[name] = (model, run), seen[0]
        return 0.0 if name == "floor" else relative_error(seen[0], self._seen["stock"]).item()

    def figures(self, name: str) -> dict[str, float]:
        if not self._figures:
            self._measure()
        return self._figures[name]

    def _measure(self) -> None:
        figures: dict[str, dict[str, float]] = {name: {} for name in self._variants}
        for name, (model, run) in self._variants.items():
            with model.running():
                self._step(model, run)  # which fills the allocator's cache
                if self._case.peak_memory:
                    step = partial(self._step, model, run)
                    figures[name]["peak_bytes"] = memory.peak_of(step, self._device)
        rounds: list[dict[str, float]] = []
        order, shuffler = list(figures), random.Random(0)
        end = time.perf_counter() + _MIN_TOTAL_S
        while len(rounds) < _MIN_ROUNDS or time.perf_counter() < end:
            shuffler.shuffle(order)
            rounds.append({name: self._turn(*self._variants[name]) for name in order})
        typical = median(sum(times.values()) for times in rounds)
        for name in figures:
            part = median(times[name] / sum(times.values()) for times in rounds)
            figures[name]["us"] = part * typical
        self._figures = figures
        del self._stock, self._variants

    def _turn(self, model: models.Model, run: Any) -> float:
        with model.running():
            ends = [time.perf_counter()]
            while ends[-1] < ends[0] + _TURN_S:
                self._step(model, run)
                ends.append(time.perf_counter())
        return 1e6 * min(end - start for start, end in pairwise(ends))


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
