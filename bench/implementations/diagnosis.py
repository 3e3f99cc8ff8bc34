"""`ropekit diagnose` on two large files, as a process of its own."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from bench.angles import cos_and_sin
from bench.cases import Case
from bench.inputs import Step
from bench.reference import rotate

_BLOCK = 64  # random tokens, repeated to fill the file quickly

# A child's peak starts from its parent's size, so a small process starts the command and reports.
_LAUNCHER = """
import resource, subprocess, sys
status = subprocess.call([sys.executable, "-m", "ropekit", *sys.argv[1:]])
print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


def _write_files(case: Case, before: Path, after: Path) -> None:
    step = Step(case, "cpu")
    block = step.random(_BLOCK, case.q_heads, case.head_dim)
    q = block.repeat(case.tokens // _BLOCK, 1, 1)
    save_file({"q": q}, before)
    cos, sin = (table.float() for table in cos_and_sin(case, step.index))
    for start in range(0, case.tokens, _BLOCK):
        rows = slice(start, start + _BLOCK)
        q[rows] = rotate(case, block.float(), cos[rows], sin[rows])
    save_file({"q": q}, after)


def _diagnose(case: Case) -> tuple[dict[str, Any], dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "before.safetensors"), Path(folder, "after.safetensors")
        _write_files(case, *files)
        start = time.perf_counter()
        output = subprocess.check_output(
            [sys.executable, "-c", _LAUNCHER, "diagnose", *files, "--json"], text=True
        )
        seconds = time.perf_counter() - start
    answer, _, peak = output.rstrip().rpartition("\n")
    return json.loads(answer), {"us": 1e6 * seconds, "peak_bytes": int(peak)}


def _error(case: Case, answer: dict[str, Any]) -> float:
    """Theta's relative error, if all else is right."""
    found = answer["pairing"], answer["rotary_dim"], answer["first_position"]
    if found != (case.pairing, case.width, 0) or answer["theta"] is None:
        return torch.inf
    return float(abs(answer["theta"] / case.theta - 1))


class _Diagnosis:
    def error(self, case: Case, device: str) -> float:
        return _error(case, _diagnose(case.cut())[0])

    def measure(self, case: Case) -> dict[str, float]:
        answer, figures = _diagnose(case)
        if _error(case, answer) > 0.02:
            raise ValueError(f"wrong diagnosis: {answer}")
        return figures


VARIANTS = {"diagnosis": _Diagnosis()}
