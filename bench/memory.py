"""The memory that a call takes at its peak, beyond what was in use before it, in bytes."""

import ctypes
from pathlib import Path

import torch

from bench.timing import Run


def peak_of(run: Run, device: str) -> int:
    return _on_gpu(run) if device == "cuda" else _on_cpu(run)


def _on_gpu(run: Run) -> int:
    def outside_pytorch() -> int:
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        return total - free - torch.cuda.memory_reserved()

    outside, inside = outside_pytorch(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() - inside + max(outside_pytorch() - outside, 0)


def _on_cpu(run: Run) -> int:
    def peak_resident() -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak from the present size
    before = peak_resident()
    run()
    return peak_resident() - before
