"""Checks that the AArch64 kernels convert float16 in hardware:  check_aarch64.py BUILD_FOLDER"""

import re
import subprocess
import sys
from pathlib import Path

# Each takes four values.
_WIDENS = r"fcvtl2?\s+v\d+\.4s"
_NARROWS = r"fcvtn2?\s+v\d+\.[48]h"
# Patterns for the functions that move float16, and the instructions that each must have.
_EXPECTED = {
    r"rotate_(usual_rows<\w+, |any_run<)ropekit::device::Float16": (_WIDENS, _NARROWS),
    r"sum_rows<ropekit::device::Float16": (_WIDENS,),
    r"RotationBuffer<float>::from_tables": (_WIDENS,),
    r"widen_rows<float>": (_WIDENS,),
    r"narrow_rows<float>": (_NARROWS,),
}


def complaints_about(listing: str) -> list[str]:
    functions = re.findall(r"(?ms)^[0-9a-f]+ <([^\n]*)>:$(.*?)(?=^$|\Z)", listing)
    complaints = []
    for pattern, instructions in _EXPECTED.items():
        found = [(name, code) for name, code in functions if re.match(rf"[^({{]*{pattern}", name)]
        if not found:
            complaints.append(f"no function matches {pattern}")
        complaints += [
            f"{name} has no {instruction}"
            for name, code in found
            for instruction in instructions
            if not re.search(instruction, code)
        ]
    return complaints


def main(folder: Path) -> None:
    (kernels,) = folder.rglob("kernels_baseline.cpp.o")
    command = ["aarch64-linux-gnu-objdump", "--disassemble", "--demangle", str(kernels)]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if complaints := complaints_about(listing):
        sys.exit("\n".join(complaints))
    print("the kernels convert float16 in hardware, four values at a time")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
