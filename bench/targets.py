"""The speed targets, as ratios within one run."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from bench.cases import STEP_LIMITS, Case
from bench.implementations import PEERS
from bench.records import Results

_NOISE = 1.02
_MEGABYTE = 1e6


@dataclass(frozen=True)
class Target:
    """A bound on the subject's figure: divided by a rival's if there is one, else as it stands."""

    label: str
    at_most: float | None = None
    speedup: float | None = None  # the inverse ratio's lower bound
    rival: str | None = None  # a variant, or "peers" for the fastest correct one
    rival_case: str | None = None
    subject: str = "ropekit"
    metric: str = "us"
    unit: float = 1.0
    floor: str | None = None  # then `speedup` bounds the share of the way from the rival to this

    def value(self, results: Results, case: Case) -> float | None:
        """The number that the bound applies to, or None if a part of it was not measured."""
        own = results.figure(case.name, self.subject, self.metric)
        rival: float | None = self.unit
        if self.rival == "peers":
            rival = fastest_peer(results, case, self.metric)
        elif self.rival or self.rival_case:
            name = self.rival_case or case.name
            rival = results.figure(name, self.rival or self.subject, self.metric)
        if own is None or rival is None or rival <= 0:
            return None
        if self.floor is not None:
            floor = results.figure(case.name, self.floor, self.metric)
            return None if floor is None or floor >= rival else (rival - own) / (rival - floor)
        if self.speedup is None:
            return own / rival
        return rival / own if own > 0 else None

    def is_met(self, value: float) -> bool:
        return value >= self.speedup if self.speedup else value <= (self.at_most or 0)

    @property
    def bound(self) -> str:
        return f">= {self.speedup:g}" if self.speedup else f"<= {self.at_most:g}"


def fastest_peer(results: Results, case: Case, metric: str) -> float | None:
    figures = (results.figure(case.name, f"{peer}/*", metric) for peer in PEERS)
    return min((figure for figure in figures if figure is not None), default=None)


def targets_of(case: Case) -> Iterator[Target]:
    if case.adapter and case.layers == 1:
        yield Target("time / native", 1.05, rival="ropekit/tables", subject="ropekit/adapter")
    elif case.op == "muls":
        yield Target("time / torch.mul", 1.05 if case.device == "cuda" else 1.15, rival="eager")
    elif case.op == "diagnose":
        yield Target("seconds", 10, subject="diagnosis", unit=1e6)
        yield Target("peak MB", 500, subject="diagnosis", metric="peak_bytes", unit=_MEGABYTE)
    elif case.op == "model":
        yield from _of_whole_model(case)
    elif case.op == "project":
        yield from _of_projection(case)
    elif not case.adapter:
        yield from _on_gpu(case) if case.device == "cuda" else _on_cpu(case)
        if case.tokens == 40960:
            tenth = case.name.replace("40960", "4096")
            yield Target("time / a tenth of the tokens", 10.5, rival_case=tenth)
        if case.peak_memory and case.output == "inplace":
            slack = 0 if case.device == "cuda" else 1  # the interpreter touches pages of its own
            yield Target("extra MB", slack, metric="peak_bytes", unit=_MEGABYTE)


SHARE = Target(
    "share", speedup=0.85, subject="model/patched", rival="model/stock", floor="model/floor"
)


def _of_projection(case: Case) -> Iterator[Target]:
    own = partial(Target, subject="projection/project")
    if case.layers == 1 and case.tokens >= 1024:
        limit = 1.05 if case.tokens >= 8192 else 1.15
        yield own("time / the product alone", limit, rival="projection/product")
    yield own("time / two steps", _NOISE, rival="projection/two-steps")


def _of_whole_model(case: Case) -> Iterator[Target]:
    against = partial(Target, at_most=1.0, subject="model/patched")
    if case.compiled:
        yield against("time / stock", rival="model/stock")
        return
    yield SHARE
    if case.model not in ("flux", "wan"):
        yield against("time / Liger", rival="model/liger")
    if case.peak_memory:
        yield against("peak memory / stock", rival="model/stock", metric="peak_bytes")


def _on_gpu(case: Case) -> Iterator[Target]:
    if case.is_model_form:
        yield from _of_model_form(case)
        return
    if case.host_time:
        limit = 1.0 if case.output == "inplace" else 1.5
        yield Target("host time / mul_", limit, rival="ceiling", metric="host_us")
        return
    yield Target("time / best peer", _NOISE, rival="peers")
    if case.is_decode:
        yield Target("between kernels / best peer", 1.0, rival="peers", metric="between_us")
    if case.is_plain and case.tokens >= 4096 and case.width == case.head_dim:
        yield Target("of ceiling", speedup=0.98 if case.head_dim == 128 else 0.95, rival="ceiling")
    if case.is_plain and case.grid:
        yield Target("of ceiling, with axes", speedup=0.9, rival="ceiling")
    if case.yarn:
        yield Target("time / unscaled", _NOISE, rival_case=f"qwen3-{case.tokens}")
    if case.sequences > 1:
        yield Target("time / one sequence", 1.05, rival_case=f"one-sequence-{case.tokens}")
    if case.norm and case.store:
        yield Target("speed / compile", speedup=2 if case.is_decode else 1.6, rival="compile")
        if not case.is_decode:
            yield Target("of ceiling", speedup=0.97, rival="ceiling")
            yield Target("ahead of fused peers", 1.0, rival="peers")
    if case.norm and case.op == "train":
        yield Target("speed / compile", speedup=1.0, rival="compile")


def _of_model_form(case: Case) -> Iterator[Target]:
    if not case.is_decode:
        yield Target("of ceiling", speedup=0.93, rival="ceiling")
        if case.norm:
            yield Target("speed / compile", speedup=1.3, rival="compile")
    elif limit := STEP_LIMITS.get(case.name.removesuffix(f"-{case.tokens}")):
        plain = f"step-{case.tokens}"
        yield Target("between kernels / plain step", limit, rival_case=plain, metric="between_us")


def _on_cpu(case: Case) -> Iterator[Target]:
    if case.norm:
        yield Target("speed / eager", speedup=2, rival="eager")
        if case.tokens == 1024:
            yield Target("time / the plain rotation", 1.8, rival_case="llama3-qkv-1024")
        return
    if case.dtype != "bfloat16" and case.tokens <= 512:
        yield Target("time / ggml", 1.0, rival="ggml")
    if case.group == "widths" and 32 <= case.width < 128:
        widest = case.name.replace(f"head{case.width}", "head128")
        yield Target("time / head size 128", 1.5 * case.width / 128, rival_case=widest)
    for subject, suffix in (("ropekit", ""), ("ropekit/tables", ", with tables")):
        if case.group == "in-place" and case.tokens == 4096:
            yield Target(f"time / mul_{suffix}", 1.15, rival="ceiling", subject=subject)
        if case.output == "given" and case.dtype != "bfloat16" and case.tokens in (1, 4096):
            limit = 0.5 if case.tokens == 1 else 1.0
            label = f"time / ONNX Runtime{suffix}"
            yield Target(label, limit, rival="onnxruntime", subject=subject)
