"""`ropekit bench`: an in-place rotation against a plain copy of as many bytes."""

from __future__ import annotations

import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

import ropekit
from ropekit._cli.devices import Device
from ropekit._cli.report import Report, working

_Q_HEADS, _K_HEADS, _HEAD_DIM = 64, 4, 128  # Qwen3-235B
_ROUNDS, _ROUND_SECONDS = 7, 0.02
_BYTES_WORTH_THREADS = 1 << 23


def run(arguments: Namespace) -> Report:
    device = Device(arguments.device)
    if arguments.threads:
        ropekit.set_num_threads(arguments.threads)
    facts = ropekit.info()
    cases = []
    for tokens in arguments.tokens:
        with working(f"Timing {tokens} tokens"):
            cases.append(_measure(device, tokens, arguments.dtype, facts["num_threads"]))

    machine = {"device": device.name, "cpu_isa": facts["cpu_isa"], "threads": facts["num_threads"]}
    report = Report(machine | {"dtype": arguments.dtype, "ceiling": "copy", "cases": cases})
    where = (
        f"cpu ({facts['cpu_isa']}, threads: {facts['num_threads']})"
        if device.name == "cpu"
        else device.name
    )
    report.say(
        f"{_Q_HEADS} q and {_K_HEADS} k heads of {_HEAD_DIM}, {arguments.dtype}, "
        f"in place, on {where}",
        "bold",
    )
    rows = [
        [
            str(c["tokens"]),
            f"{c['us']:.1f}",
            f"{c['gb_per_s']:.1f}",
            f"{c['copy_us']:.1f}",
            f"{c['share_of_ceiling']:.0%}",
        ]
        for c in cases
    ]
    report.table(
        [["tokens", "us a call", "GB/s", "copy, us", "of the ceiling"], *rows], header=True
    )
    report.say("The ceiling is a plain copy of as many bytes. Small calls mostly time Python.")
    return report


def _measure(device: Device, tokens: int, dtype: str, threads: int) -> dict[str, Any]:
    rope = ropekit.Rope(_HEAD_DIM, theta=1e6)
    row = (
        np.random.default_rng(0).standard_normal((1, _Q_HEADS + _K_HEADS, _HEAD_DIM)).astype(dtype)
    )
    values = row.repeat(tokens, axis=0)
    q, k = (device.put(part.copy()) for part in np.split(values, [_Q_HEADS], axis=1))

    def rotate() -> None:
        rope(q, k, layout="thd", offsets=1000, inplace=True)

    rotate()
    expected = rope(row[:, _Q_HEADS:].astype(np.float64), layout="thd", offsets=999 + tokens)
    error = device.get(k[-1:]).astype(np.float64) - expected
    if not np.linalg.norm(error) < 1e-2 * np.linalg.norm(expected):
        raise RuntimeError(f"the {dtype} result on {device.name} differs from the float64 one")
    with _copier(device, values.view(np.uint8).ravel(), threads) as copy:
        rotating, copying = _seconds(rotate, device), _seconds(copy, device)
    return {
        "tokens": tokens,
        "us": 1e6 * rotating,
        "gb_per_s": 2e-9 * values.nbytes / rotating,
        "copy_us": 1e6 * copying,
        "share_of_ceiling": copying / rotating,
    }


@contextmanager
def _copier(device: Device, data: Any, threads: int) -> Iterator[Callable[[], object]]:
    source, target = device.put(data), device.put(data.copy())
    if device.name != "cpu" or threads == 1 or len(data) < _BYTES_WORTH_THREADS:
        yield lambda: target.__setitem__(..., source)
        return
    parts = np.array_split(target, threads), np.array_split(source, threads)
    with ThreadPoolExecutor(threads) as pool:
        yield lambda: list(pool.map(np.copyto, *parts))


def _seconds(call: Callable[[], object], device: Device) -> float:
    def timed(repeats: int) -> float:
        device.wait()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        device.wait()
        return (time.perf_counter() - start) / repeats

    call()
    repeats = max(1, int(_ROUND_SECONDS / timed(2)))
    return statistics.median(timed(repeats) for _ in range(_ROUNDS))
