"""Checks the generated code of the fast CUDA kernels:  check_kernels.py BUILD_FOLDER

The folder must hold the PTX that `nvcc --keep` leaves. No GPU is needed.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_ACCESS = re.compile(r"\b(ld|st)\.global(?:\.v(\d))?\.[a-z](\d+)")
_ELEMENT_BYTES = {"8BFloat16E": 2, "7Float16E": 2, "f": 4, "10Float8E4M3E": 1, "10Float8E5M2E": 1}
# The mangled name of a kernel with a plan: its schedule, type, Vec width and allowed features.
_PLANNED = re.compile(
    r"(Decode|Throughput|Backward)KernelI(?:NS_6device)?(\w+?)Li(\d+)E\w+?FastPathILm(\d+)E"
)
# Only the general kernels allow this feature.
_FEATURES = Path(__file__).parents[1] / "src/core/features.hpp"
_GENERIC_LAYOUT = 1 << int(re.findall(r"kGenericLayout = bit\((\d+)\)", _FEATURES.read_text())[0])
# The norm's backward holds 32 floats across its barriers. More registers would cost it a block.
_BACKWARD_SPILL_BYTES = 48


def kernels_in(ptx: str) -> dict[str, str]:
    return dict(re.findall(r"(?s)\.entry (\w+)\((.*?)(?=\.entry |\Z)", ptx))


def vec_bytes(name: str) -> int | None:
    """The size of a fast kernel's Vecs. None for any other kernel."""
    found = _PLANNED.search(name)
    if found is None or int(found[4]) & _GENERIC_LAYOUT:
        return None
    return _ELEMENT_BYTES[found[2]] * int(found[3])


def complaints_about(name: str, code: str, target: int) -> Iterator[str]:
    """What is wrong with one kernel's PTX."""
    # CUDA's float64 sine reads constant tables of its own in this way.
    if ".global.nc" in code and "__cudart_" not in code:
        yield "has a load that could move above the wait for earlier kernels"
    if target >= 90 and "griddepcontrol.wait" not in code:
        yield "does not wait for earlier kernels"
    if size := vec_bytes(name):
        accesses = [(kind, int(n or 1) * int(bits) // 8) for kind, n, bits in _ACCESS.findall(code)]
        # Two heads of two Vecs, or a gradient and an input; and at least one head's stores.
        for kind, least in (("ld", 4), ("st", 2)):
            if accesses.count((kind, size)) < least:
                yield f"has fewer than {least} {kind}.global of {size} bytes"


def assemble(path: Path, names: list[str], target: str) -> str:
    """What ptxas says about these kernels."""
    options = [f"-arch=sm_{target}", "--fmad=false", "-v", "-o", path.with_suffix(".checked")]
    command = ["ptxas", *map(str, options), "--entry", ",".join(names), str(path)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr


def complaints_in(log: str, names: list[str]) -> Iterator[str]:
    # A stack holds spills, and arrays that left the registers.
    frames = dict(re.findall(r"properties for (\w+)\s+(\d+) bytes stack frame", log))
    for name in names:
        if int(frames[name]) > (_BACKWARD_SPILL_BYTES if "BackwardKernel" in name else 0):
            yield f"{name} spills {frames[name]} bytes"
    # Such as tensor core instructions that it has to serialise.
    yield from re.findall(r"Potential Performance Loss.*", log)


def check(path: Path) -> tuple[int, list[str]]:
    """The number of fast kernels in a PTX file, and all complaints about it."""
    ptx = path.read_text()
    target = re.findall(r"\.target sm_(\w+)", ptx)[0]
    number = int(target.rstrip("af"))
    kernels = kernels_in(ptx)
    complaints = [
        f"{name} {complaint}"
        for name, code in kernels.items()
        for complaint in complaints_about(name, code, number)
    ]
    fast = [name for name in kernels if vec_bytes(name) or "projection_kernel" in name]
    if fast and number == 90:  # the launch bounds are chosen for it
        complaints += complaints_in(assemble(path, fast, target), fast)
    return len(fast), complaints


def main(folder: Path) -> None:
    paths, projection = sorted(folder.glob("launch_*.ptx")), folder / "gemm.ptx"
    if any("sm_90" in path.read_text() for path in paths):
        if not projection.exists():
            sys.exit(f"{folder} has no PTX of the projection; its build needs CUTLASS")
        paths.insert(0, projection)
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(check, paths))
    count = sum(fast for fast, _ in results)
    if count == 0:
        sys.exit(f"{folder} has no PTX of a fast kernel; build there with nvcc --keep")
    if complaints := [complaint for _, found in results for complaint in found]:
        sys.exit("\n".join(complaints))
    print(f"{count} fast kernels move whole Vecs, and no forward one spills")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
