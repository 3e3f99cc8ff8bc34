"""The hardware and the versions behind a run."""

import os
import platform
import shutil
import subprocess
from contextlib import suppress
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

from bench.implementations import IMPLEMENTATIONS


def cpu_count() -> int:
    return len(os.sched_getaffinity(0))


def gpu() -> str | None:
    """The first GPU's name and driver, if there is one."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    return None if answer.returncode else answer.stdout.strip().replace(", ", ", driver ")


def _cpu() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {cpu_count()} threads"


def describe(device: str) -> dict[str, Any]:
    packages = [i.package for i in IMPLEMENTATIONS.values() if device in i.devices]
    versions = {"python": platform.python_version()}
    for package in [*packages, "triton"] if device == "cuda" else packages:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "hardware": gpu() if device == "cuda" else _cpu(),
        "host": _cpu(),
        "date": date.today().isoformat(),
        "versions": versions,
        "settings": {k: v for k, v in os.environ.items() if k.startswith("ROPEKIT_")},
    }
