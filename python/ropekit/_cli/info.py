"""`ropekit info`: what was compiled, and what will run here."""

from __future__ import annotations

from argparse import Namespace

import ropekit
from ropekit._cli.report import Report


def run(arguments: Namespace) -> Report:
    facts = ropekit.info()
    cutlass = facts["cutlass"]
    report = Report(facts)
    report.say(f"ropekit {facts['version']}", "bold")
    report.table(
        [
            ["CPU kernels", f"{facts['cpu_isa']} in use, of {', '.join(facts['cpu_isas'])}"],
            ["CPU threads", str(facts["num_threads"])],
            ["CUDA kernels", ", ".join(facts["cuda_architectures"]) or "not compiled"],
            ["fused projection", f"CUTLASS {cutlass}" if cutlass else "not compiled"],
            ["usable GPUs", str(facts["cuda_devices"])],
        ]
    )
    return report
