"""Starts the workers, restarts those that a fault ends, and gathers their records."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from bench import machine
from bench.cases import Case
from bench.implementations import IMPLEMENTATIONS
from bench.records import Log, Record, Results

_ENVIRONMENT = {
    # glibc keeps freed memory, so that a fresh CPU output costs no page faults.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # the workers already fill the cores
    "PYTHONUNBUFFERED": "1",
}


class _Worker:
    def __init__(self, name: str, arguments: list[str], log: Log, output: TextIO) -> None:
        self.name, self.log = name, log
        self._command = [sys.executable, "-m", "bench.worker", name, *arguments]
        self._output = output
        self._start()

    def _start(self) -> None:
        self._settled = self._count_settled()
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            cwd=Path(__file__).parent.parent,
            env=os.environ | _ENVIRONMENT,
            start_new_session=True,
        )

    def _count_settled(self) -> int:
        return sum(record.status != "untimed" for record in self.log.read().values())

    def advance(self) -> bool:
        """Restarts the process if it died on a case. Returns whether its work is over."""
        if self.log.end_marker.exists():
            return True
        status = self._process.poll()
        if status is None:
            return False
        self.stop()
        if self._count_settled() > self._settled:
            self._start()
        else:
            self.log.write(Record("*", self.name, "unavailable", f"exit status {status}"))
            self.log.end_marker.touch()
        return False

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with any compiler that it started

    def stop(self) -> None:
        self.kill()
        self._process.communicate()


def run(device: str, cases: Sequence[Case], names: Sequence[str], path: Path, limit: float) -> None:
    """Measures the cases within `limit` seconds, and keeps `path` up to date meanwhile."""
    start = time.time()
    description = machine.describe(device)
    workers: list[_Worker] = []

    def save() -> None:
        records = [record for worker in workers for record in worker.log.read().values()]
        Results(device, description | {"seconds": round(time.time() - start)}, records).save(path)

    with tempfile.TemporaryDirectory() as folder, path.with_suffix(".log").open("w") as output:
        try:
            for name in names:
                for share in IMPLEMENTATIONS[name].shares(cases, machine.cpu_count()):
                    log = Log(Path(folder, f"{len(workers)}.jsonl"))
                    # Compiling may use half of the time, so that the timings get the rest.
                    arguments = [device, str(log.path), str(start + limit / 2)]
                    workers.append(_Worker(name, arguments + [c.name for c in share], log, output))
            saved = start
            while time.time() < start + limit:
                if sum(worker.advance() for worker in workers) == len(workers):
                    break
                time.sleep(0.2)
                if time.time() > saved + 5:
                    save()
                    saved = time.time()
        finally:
            for worker in workers:
                worker.kill()
            save()
            for worker in workers:
                worker.stop()
