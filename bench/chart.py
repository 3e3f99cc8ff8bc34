"""The README's chart: large calls as a share of the ceiling, and small ones in microseconds."""

from collections.abc import Callable
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.records import Results

_LARGE = {
    "qwen3-4096": "Qwen3-235B",
    "llama3-qkv-8192": "Llama 3, packed QKV",
    "smollm2-16384": "SmolLM2, heads of 64",
    "qwenvl-vision-16384": "Qwen-VL vision, heads of 80",
    "phi3-8192": "Phi-3, heads of 96",
    "qwen3-next-16384": "Qwen3-Next, partial rotation",
    "mla-4096": "DeepSeek MLA",
    "wan-32760": "Wan video, three axes",
    "norm-store-8192": "norm + RoPE + cache write",
}
_SMALL = {
    "qwen3-1": "1 token",
    "qwen3-16": "16 tokens",
    "qwen3-128": "128 tokens",
    "norm-store-16": "16 tokens, with norm\nand cache write",
}
_SERIES = {  # label, colour, marker
    "ropekit": ("ropekit", "#c1272d", "D"),
    "compile/*": ("torch.compile", "#555555", "o"),
    "liger/*": ("Liger", "#e69f00", "s"),
    "flash-attn/*": ("flash-attention", "#56b4e9", "^"),
    "flashinfer/*": ("FlashInfer", "#009e73", "v"),
    "sglang/*": ("SGLang", "#0072b2", "P"),
    "vllm/*": ("vLLM", "#cc79a7", "X"),
}


def draw(results: Results, path: Path) -> None:
    def share(case: str, name: str) -> float | None:
        time, ceiling = results.figure(case, name, "us"), results.figure(case, "ceiling", "us")
        return 100 * ceiling / time if time and ceiling else None

    figure = Figure(figsize=(11, 4.8), layout="constrained")
    large, small = figure.add_subplot(1, 5, (1, 3)), figure.add_subplot(1, 5, (4, 5))
    _panel(large, _LARGE, share)
    large.axvline(100, color="black", linewidth=0.8)
    large.set(title="Thousands of tokens", xlabel="% of the memory ceiling (higher is better)")
    _panel(small, _SMALL, lambda case, name: results.figure(case, name, "between_us"))
    small.set(title="Decode, Qwen3-235B", xlabel="µs between other kernels (lower is better)")
    figure.legend(
        *large.get_legend_handles_labels(),
        loc="outside lower center",
        ncols=len(_SERIES),
        frameon=False,
    )
    figure.suptitle(f"{results.machine['hardware'].partition(',')[0]}, bfloat16")
    with matplotlib.rc_context({"svg.hashsalt": "ropekit"}):  # the same results, the same file
        figure.savefig(path, dpi=130, metadata={"Date": None})


def _panel(axes: Axes, cases: dict[str, str], value: Callable[[str, str], float | None]) -> None:
    for order, (name, (label, colour, marker)) in enumerate(_SERIES.items()):
        shift = 0.09 * (order - len(_SERIES) // 2)  # so that equal figures don't hide each other
        points = [(value(case, name), row + shift) for row, case in enumerate(cases)]
        if found := [(x, y) for x, y in points if x is not None]:
            xs, ys = zip(*found, strict=True)
            axes.scatter(xs, ys, 24 if order else 52, colour, marker=marker, label=label, zorder=3)
    for row in range(0, len(cases), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f3f3f3", zorder=0)
    axes.set_yticks(range(len(cases)), list(cases.values()))
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.set_xlim(left=0)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", color="#dddddd")
    axes.spines[["top", "right", "left"]].set_visible(False)
