"""What the benchmark can run. Each module maps its variants' names to trials, in `VARIANTS`."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.cases import Case


@dataclass(frozen=True)
class Implementation:
    file: str
    package: str  # its name on PyPI
    ops: tuple[str, ...] = ("rope",)
    devices: tuple[str, ...] = ("cuda", "cpu")
    is_peer: bool = True
    cores_per_process: int | None = None  # for one that compiles each case, in several processes

    @property
    def module(self) -> str:
        return f"{__name__}.{self.file}"

    def takes(self, case: Case) -> bool:
        # An adapter is compared with ropekit's own call, on a shape where the peers already run.
        return (
            case.op in self.ops
            and case.device in self.devices
            and not (self.is_peer and case.adapter)
            and not (self.is_peer and case.is_model_form and self.package != "torch")
        )

    def shares(self, cases: Sequence[Case], cores: int) -> list[list[Case]]:
        """The cases that it takes, divided among its processes."""
        taken = [case for case in cases if self.takes(case)]
        count = max(cores // (self.cores_per_process or cores), 1)
        return [taken[i::count] for i in range(min(count, len(taken)))]


_TRAINS = ("rope", "train")
_GPU = ("cuda",)

IMPLEMENTATIONS = {
    "ropekit": Implementation("own", "ropekit", (*_TRAINS, "shift", "muls"), is_peer=False),
    "ceiling": Implementation("ceiling", "torch", ("rope", "shift"), is_peer=False),
    "eager": Implementation("pytorch", "torch", (*_TRAINS, "muls")),
    "compile": Implementation("pytorch", "torch", _TRAINS, cores_per_process=2),
    "liger": Implementation("liger", "liger-kernel", _TRAINS, _GPU, cores_per_process=8),
    "flash-attn": Implementation("flash_attn", "flash-attn", _TRAINS, _GPU),
    "flashinfer": Implementation(
        "flashinfer", "flashinfer-python", devices=_GPU, cores_per_process=8
    ),
    "sglang": Implementation("sglang", "sglang", devices=_GPU, cores_per_process=4),
    "vllm": Implementation("vllm", "vllm", devices=_GPU),
    "onnxruntime": Implementation("onnxruntime", "onnxruntime", devices=("cpu",)),
    "ggml": Implementation("ggml", "ggml-python", devices=("cpu",)),
    "model": Implementation(
        "model", "transformers", ("model",), is_peer=False, cores_per_process=2
    ),
    "projection": Implementation("projection", "ropekit", ("project",), _GPU, is_peer=False),
    "diagnosis": Implementation("diagnosis", "ropekit", ("diagnose",), is_peer=False),
}
PEERS = [name for name, implementation in IMPLEMENTATIONS.items() if implementation.is_peer]
