"""The clocks. All times are medians, in microseconds."""

import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch

Run = Callable[[], Any]

_GPU_BUDGET_US = 15_000
_CPU_BUDGET_US = 400_000
_BATCH_US = 2_000
_TURNS = 4  # in each order


class CaptureBroken(Exception):
    """A graph capture could not be ended, which leaves PyTorch's allocator unusable."""


def in_graph(runs: Sequence[Run], calls: int) -> float:
    """The time per call in a CUDA graph of `calls` calls, which take `runs` in turn."""
    graph = _capture(runs, calls)
    first = _replay([graph])[0]  # this one also uploads the graph
    repeats = min(max(int(_GPU_BUDGET_US / first), 3), 25)
    return statistics.median(_replay([graph] * repeats)) / calls


def in_turns(rivals: Mapping[str, Sequence[Run]], calls: int) -> dict[str, float]:
    """As `in_graph` for each rival, with the replays taking turns, so that all meet one clock."""
    graphs = [(name, _capture(runs, calls)) for name, runs in rivals.items()]
    for _, graph in graphs:
        graph.replay()
    turns = (graphs + graphs[::-1]) * _TURNS
    times = _replay([graph for _, graph in turns])
    named = [(name, time) for (name, _), time in zip(turns, times, strict=True)]
    return {own: statistics.median(t for name, t in named if name == own) / calls for own in rivals}


def between_kernels(run: Run, calls: int) -> float:
    """The time that a call adds to a chain of ordinary small kernels, as in a model."""
    ordinary = torch.ones(1024, device="cuda").neg_
    ordinary()
    return 2 * in_graph([ordinary, run], 2 * calls) - in_graph([ordinary], calls)


def _capture(runs: Sequence[Run], calls: int) -> torch.cuda.CUDAGraph:
    # Holding each result for one round makes fresh outputs take turns, as the inputs do.
    held: list[Any] = [None] * len(runs)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for call in range(calls):
            held[call % len(runs)] = runs[call % len(runs)]()
    finally:
        try:
            with warnings.catch_warnings():
                # A call on the wrong stream would otherwise seem to take no time.
                warnings.filterwarnings("error", "The CUDA Graph is empty")
                graph.capture_end()
        except RuntimeError as error:
            raise CaptureBroken(error.__context__ or error) from error
    return graph


def _replay(graphs: Sequence[torch.cuda.CUDAGraph]) -> list[float]:
    new_event: Any = torch.cuda.Event
    events = [new_event(enable_timing=True) for _ in range(len(graphs) + 1)]
    graphs[0].replay()  # keeps the GPU busy while the host queues the timed replays
    events[0].record()
    for graph, event in zip(graphs, events[1:], strict=True):
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in pairwise(events)]


def on_host(run: Run) -> float:
    """The time that the host spends on a GPU call, with no graph and no waiting."""
    times = []
    for _ in range(9):
        torch.cuda.synchronize()
        times.append(_batch(run, 100))
    return statistics.median(times)


def by_wall_clock(run: Run) -> float:
    """The time of a call that returns when its work is done."""
    estimate = _batch(run, 1)
    if estimate < _BATCH_US:
        estimate = _batch(run, 10)
    calls = max(int(_BATCH_US / estimate), 1)
    repeats = max(int(_CPU_BUDGET_US / (calls * estimate)), 5)
    return statistics.median(_batch(run, calls) for _ in range(repeats))


def _batch(run: Run, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return 1e6 * (time.perf_counter() - start) / calls
