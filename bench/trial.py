"""One variant of an implementation: how it is checked, and how it is measured."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch

from bench import memory, reference, timing
from bench.call import Prepare
from bench.cases import Case
from bench.inputs import Layer, Step

_SMALL_CALLS = 200
_L2_MULTIPLE = 4
_BYTES_PER_GRAPH = 4 << 30  # over a millisecond of work, which hides the graph's own launch


class Trial(Protocol):
    def error(self, case: Case, device: str) -> float:
        """The relative error of a call. It also triggers any compilation."""

    def measure(self, case: Case) -> dict[str, float]:
        """Times in microseconds, and memory in bytes."""


@dataclass(frozen=True)
class Kernel:
    """The trial of a call on one layer's tensors."""

    prepare: Prepare

    def error(self, case: Case, device: str) -> float:
        return reference.error_of(self.prepare, case, device)

    def measure(self, case: Case) -> dict[str, float]:
        step = Step(case, case.device)
        runs = [self.prepare(Layer(step)).run for _ in range(_layer_count(case))]
        runs[0]()
        figures = _times(case, runs)
        figures = {name: case.layers * time for name, time in figures.items()}
        if case.peak_memory:
            figures["peak_bytes"] = memory.peak_of(runs[0], case.device)
        return figures


def _layer_count(case: Case) -> int:
    """Large GPU calls take turns among enough layers that none finds its data in the L2 cache."""
    if case.device == "cpu" or case.is_decode:
        return case.layers
    cache = torch.cuda.get_device_properties().L2_cache_size
    return max(math.ceil(_L2_MULTIPLE * cache / (case.traffic / 2)), 2)


def _times(case: Case, runs: list[timing.Run]) -> dict[str, float]:
    if case.device == "cpu":
        return {"us": timing.by_wall_clock(runs[0])}
    if not case.is_decode:
        rounds = max(_BYTES_PER_GRAPH // (case.traffic * len(runs)), 1)
        return {"us": timing.in_graph(runs, rounds * len(runs))}
    times = {"us": timing.in_graph(runs, _SMALL_CALLS)}
    if case.host_time:
        return times | {"host_us": timing.on_host(runs[0])}
    return times | {"between_us": timing.between_kernels(runs[0], _SMALL_CALLS)}
