"""One implementation's process: `python -m bench.worker NAME DEVICE LOG DEADLINE CASE...`.

All workers import, compile and check their results at once, under a shared lock. Each measurement
takes that lock exclusively, so none begins until the whole machine is quiet.
"""

import fcntl
import importlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bench.cases import Case, cases_on
from bench.implementations import IMPLEMENTATIONS
from bench.machine import cpu_count
from bench.records import Log, Record

if TYPE_CHECKING:  # PyTorch is imported only once the lock is held
    from bench.trial import Trial

_MEASURE_LIMIT_S = {"cuda": 20, "cpu": 300}
# Neighbours on a shared CPU slow it for seconds at a time, so a call keeps the best of some rounds.
_ROUNDS = {"cuda": 1, "cpu": 2}
_IDLE_GPU_BYTES = 1 << 30


def main(name: str, device: str, log: Log, deadline: float, cases: list[Case]) -> None:
    with (log.path.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        # The alarm ends the process, which frees the lock, even if native code hangs.
        signal.alarm(max(int(deadline - time.time()) + 10, 30))
        trials = _load(name, device, log)
        earlier = log.read()
        checked = []
        for case in cases:
            for variant, trial in trials.items():
                record = Record(case.name, variant, "untimed", "the run reached its time limit")
                if earlier.get((case.name, variant), record).status != "untimed":
                    continue
                log.write(record)
                if time.time() < deadline or (case.name, variant) in earlier:
                    record = _attempt(log, case, record, partial(_check, trial))
                    if record.status == "untimed":
                        checked.append((case, trial, record))
        for case, trial, record in checked * _ROUNDS[device]:
            record = log.read()[case.name, record.variant]
            if record.status not in ("untimed", "ok"):
                continue
            signal.alarm(0)
            fcntl.flock(lock, fcntl.LOCK_UN)
            fcntl.flock(lock, fcntl.LOCK_EX)
            signal.alarm(_MEASURE_LIMIT_S[device])
            _attempt(log, case, record, partial(_measure, trial))
        signal.alarm(0)
    log.end_marker.touch()
    sys.stdin.read()  # an exit would disturb the others' timings, so wait for the runner


def _load(name: str, device: str, log: Log) -> "dict[str, Trial]":
    try:
        import torch

        if device == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
        variants = importlib.import_module(IMPLEMENTATIONS[name].module).VARIANTS
    except Exception as error:
        log.write(Record("*", name, "unavailable", _reason(error)))
        return {}
    return {variant: t for variant, t in variants.items() if variant.partition("/")[0] == name}


def _check(trial: "Trial", case: Case, record: Record) -> Record:
    from bench.reference import tolerance

    error = trial.error(case, case.device)
    if error <= tolerance(case):
        return replace(record, error=error)
    return replace(record, status="wrong", reason=f"relative error {error:.2g}")


def _measure(trial: "Trial", case: Case, record: Record) -> Record:
    figures = trial.measure(case)
    for name, earlier in record.figures.items():
        figures[name] = (max if name == "peak_bytes" else min)(figures[name], earlier)
    return replace(record, status="ok", reason="", figures=figures)


def _attempt(
    log: Log, case: Case, record: Record, action: Callable[[Case, Record], Record]
) -> Record:
    """Logs the action's outcome. After a GPU fault it exits, and the runner starts it again."""
    import torch

    from bench.call import Unsupported
    from bench.timing import CaptureBroken

    log.write(replace(record, status="failed", reason="the process died or ran out of time"))
    torch.set_num_threads(cpu_count() if case.all_threads else 1)
    broken = False
    try:
        record = action(case, record)
    except Unsupported as lack:
        record = replace(record, status="unsupported", reason=str(lack))
    except Exception as error:
        print(f"{record.variant} failed on {case.name}", file=sys.stderr)
        record = replace(record, status="failed", reason=_reason(error))
        broken = isinstance(error, CaptureBroken)
    log.write(record)
    if broken:
        os._exit(1)
    if case.device == "cuda":
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
        if torch.cuda.memory_reserved() > _IDLE_GPU_BYTES:
            torch.cuda.empty_cache()
    return record


def _reason(error: Exception) -> str:
    traceback.print_exception(error)
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


if __name__ == "__main__":
    name, device, log, deadline, *names = sys.argv[1:]
    main(name, device, Log(Path(log)), float(deadline), [cases_on(device)[n] for n in names])
