"""The one list of cases, shared by the benchmark and the tests."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

DECODE_TOKENS = 128  # up to here, each token belongs to a sequence of its own
PAGE_SIZE = 16
EPS = 1e-6
SCALAR = 1.5


@dataclass(frozen=True)
class Case:
    """A piece of work. The defaults are Qwen3-235B's heads, rotated in place."""

    name: str
    group: str
    device: Literal["cuda", "cpu"]
    tokens: int
    op: Literal["rope", "train", "shift", "muls", "project", "model", "diagnose"] = "rope"
    q_heads: int = 64
    k_heads: int = 4
    head_dim: int = 128
    k_head_dim: int | None = None
    rotary_dim: int | None = None
    rotary_offset: int = 0
    dtype: Literal["bfloat16", "float16", "float32", "float8_e4m3fn"] = "bfloat16"
    pairing: Literal["half", "interleaved"] = "half"
    memory: Literal["dense", "qkv", "bhsd"] = "dense"
    output: Literal["inplace", "given", "fresh"] = "inplace"
    adjoint: bool = False
    theta: float = 1e6
    yarn: tuple[float, int] | None = None  # the factor and the original context
    axis_widths: tuple[int, ...] = ()
    grid: tuple[int, ...] = ()
    sections: tuple[int, ...] = ()  # M-RoPE: the pairs that each axis drives
    sequences: int = 1
    step_tokens: int = 0  # a bshd decode step, with this many tokens for each sequence
    by_offsets: bool = False  # and with an offset for each sequence, in place of positions
    tables_per_head: bool = False
    # "per-head" has a weight for each head, and "latent" is of k's unrotated channels alone.
    norm: Literal["head", "across", "per-head", "unweighted", "latent"] | None = None
    layer_norm: bool = False  # with a bias
    norm_after: bool = False
    float32_weights: bool = False
    store: bool = False  # of k, and of v if the memory is packed QKV
    fp8: bool = False  # the results and caches, with a scale for each head in GPU memory
    adapter: str | None = None
    layers: int = 1
    model: str = ""  # a transformers model type, "flux" or "wan"
    widths: tuple[int, ...] = ()  # its hidden size, and that inside its MLP
    mode: Literal["forward", "training"] = "forward"
    compiled: bool = False
    all_threads: bool = False
    host_time: bool = False
    peak_memory: bool = False

    @property
    def width(self) -> int:
        """The number of channels that rotate in each head."""
        return self.head_dim if self.rotary_dim is None else self.rotary_dim

    @property
    def is_decode(self) -> bool:
        return self.tokens <= DECODE_TOKENS and self.sequences == 1 and not self.grid

    @property
    def is_plain(self) -> bool:
        """Whether this is one rotation, with no step before or after it."""
        return self.op == "rope" and not self.norm and not self.store

    @property
    def is_model_form(self) -> bool:
        """Whether this is one of the forms that only ropekit and PyTorch have a call for."""
        return self.group in ("decode-forms", "forms")

    @property
    def traffic(self) -> int:
        """The fewest bytes that one forward call reads and writes."""
        size = {"float32": 4, "float8_e4m3fn": 1}.get(self.dtype, 2)
        written = 1 if self.fp8 else size
        copies, k_size = self.output != "inplace", self.k_head_dim or self.head_dim
        of_q = self.head_dim if copies or self.norm not in (None, "latent") else self.width
        of_k = k_size if copies or self.norm else self.width
        total = (self.q_heads * of_q + self.k_heads * of_k) * (size + written)
        if self.store:
            total += self.k_heads * ((k_size - of_k) * size + k_size * written)
        if self.store and self.memory == "qkv":
            total += self.k_heads * self.head_dim * (size + written)
        if self.tables_per_head:
            total += self.q_heads * self.width * 4
        return self.tokens * total

    def cut(self) -> "Case":
        """The same call on a few tokens, for the tests."""
        if self.op == "diagnose":
            return replace(self, tokens=64)
        if self.op == "project":
            return replace(self, tokens=16, widths=(64, 64), layers=min(self.layers, 2))
        if self.op == "model":
            small: dict[str, Any] = {"widths": (64, 64), "grid": self.grid and (2, 3, 2)}
            return replace(
                self, tokens=min(self.tokens, 12), q_heads=2, k_heads=1, layers=1, **small
            )
        return replace(
            self,
            tokens=min(self.tokens, 12),
            grid=self.grid and (2, 3, 2),
            sequences=min(self.sequences, 4),
        )


def _heads(q: int, k: int, size: int) -> dict[str, Any]:
    return {"q_heads": q, "k_heads": k, "head_dim": size}


_LLAMA = _heads(32, 8, 128)
_WAN = _heads(12, 12, 128) | {
    "pairing": "interleaved",
    "theta": 1e4,
    "axis_widths": (44, 42, 42),
    "grid": (21, 30, 52),
}
_MLA = _heads(128, 1, 192) | {
    "k_head_dim": 576,
    "rotary_dim": 64,
    "rotary_offset": -64,
    "pairing": "interleaved",
}
_FUSED: dict[str, Any] = {"memory": "qkv", "norm": "head", "store": True}
_TRAIN: dict[str, Any] = {"op": "train", "output": "fresh", "peak_memory": True}
_MULS: dict[str, Any] = {"op": "muls", "output": "given", "k_heads": 0}
_STEP = _LLAMA | _FUSED  # the plain step, which the other forms are compared with
_LATENT = _MLA | {"q_heads": 16, "store": True}
_MROPE: dict[str, Any] = {"sections": (16, 24, 24)}
_STEP_VARIANTS = {
    "float32-weights": _STEP | {"float32_weights": True},
    "speculative": _STEP | {"step_tokens": 2},
    "offsets": _STEP | {"step_tokens": 1, "by_offsets": True},
    "three-axes": _STEP | _MROPE,
    "partial": _STEP | _heads(16, 2, 256) | {"rotary_dim": 64},
    "latent": _LATENT,
}
_FORMS = {
    "layer-norm": _STEP | {"layer_norm": True},
    "weight-per-head": _STEP | {"norm": "per-head"},
    "norm-after": _STEP | {"norm": "unweighted", "norm_after": True},
    "latent-norm": _LATENT | {"norm": "latent"},
    "no-rope": _STEP | {"rotary_dim": 0},
    "fp8": _STEP | {"fp8": True, "output": "given"},
    "tables-per-head": _heads(32, 32, 128) | {"tables_per_head": True, "norm": "across"},
}
_TEXT: dict[str, Any] = {"model": "qwen3", "sequences": 4}
_MODELS: dict[str, tuple[int, dict[str, Any]]] = {
    "qwen3-0.6b": (8192, _TEXT | _heads(16, 8, 128) | {"widths": (1024, 3072)}),
    "qwen3-8b": (8192, _TEXT | _LLAMA | {"widths": (4096, 12288)}),
    "gemma3-4b": (
        8192,
        _TEXT | _heads(8, 4, 256) | {"model": "gemma3_text", "widths": (2560, 10240)},
    ),
    "flux": (4608, _heads(24, 24, 128) | {"model": "flux", "layers": 6}),
    "wan-5b": (
        8190,
        _heads(24, 24, 128) | {"model": "wan", "widths": (3072, 14336), "grid": (21, 15, 26)},
    ),
}
_COMPILED_MODELS = ("qwen3-0.6b", "flux", "wan-5b")
# Each has the hidden size, the heads of q and k, and the head size.
_PROJECTIONS = {
    "qwen3-0.6b": (1024, 16, 8, 128),
    "llama3-1b": (2048, 32, 8, 64),
    "qwen3-30b": (2048, 32, 4, 128),
    "gemma3-4b": (2560, 8, 4, 256),
    "qwen3-8b": (4096, 32, 8, 128),
    "gemma3-12b": (3840, 16, 8, 256),
    "qwen3-14b": (5120, 40, 8, 128),
    "llama3-70b": (8192, 64, 8, 128),
}
# Keep these shapes and their token counts out of any tuning of the plan.
_HELD_OUT_PROJECTIONS = {
    "qwen3-4b": (2560, 32, 8, 128),
    "gpt-oss": (2880, 64, 8, 64),
    "qwen2-7b": (3584, 28, 4, 128),
}
_ADAPTERS = ("aiter", "cambricon", "ascend")


def _gpu_cases() -> Iterator[Case]:
    def case(group: str, name: str, tokens: int, **fields: Any) -> Case:
        return Case(f"{name}-{tokens}", group, "cuda", tokens, **fields)

    for tokens in (1, 16, 128):
        yield case("decode", "qwen3", tokens)
    yield case("decode", "llama3", 3, **_LLAMA)
    yield case("decode", "qwen2", 37, **_heads(28, 4, 128))
    yield case("decode", "smollm2", 100, **_heads(9, 3, 64))

    for tokens in (1024, 4096, 16384):
        yield case("prefill", "qwen3", tokens, peak_memory=True)
    yield case("prefill", "llama3", 8192, **_LLAMA)
    yield case("prefill", "llama3-qkv", 8192, **_LLAMA, memory="qkv")
    yield case("prefill", "smollm2", 16384, **_heads(9, 3, 64))
    yield case("prefill", "phi3", 8192, **_heads(32, 32, 96))
    yield case("prefill", "phi2", 8192, **_heads(32, 32, 80), rotary_dim=32)
    yield case("prefill", "qwenvl-vision", 16384, **_heads(16, 16, 80))
    yield case("prefill", "qwen3-next", 16384, **_heads(16, 2, 256), rotary_dim=64)
    yield case("prefill", "mla", 4096, **_MLA)
    yield case("prefill", "wan", 32760, **_WAN)

    yield case("variants", "bhsd", 4096, memory="bhsd")
    yield case("variants", "interleaved", 4096, pairing="interleaved")
    yield case("variants", "float16", 4096, dtype="float16")
    yield case("variants", "float32", 4096, dtype="float32")
    yield case("variants", "out-of-place", 4096, output="fresh")
    yield case("variants", "backward", 4096, adjoint=True)
    yield case("variants", "backward", 16, adjoint=True)
    yield case("variants", "yarn", 4096, yarn=(4.0, 32768))

    for size in (72, 88, 104, 256):
        yield case("untuned", f"head{size}", 12000, **_heads(16, 16, size))
    yield case("untuned", "qwen2", 1500, **_heads(28, 4, 128))
    yield case("untuned", "qwen2", 12345, **_heads(28, 4, 128))
    yield case("untuned", "phi4", 5003, **_heads(40, 10, 128))
    yield case("untuned", "falcon", 9001, **_heads(71, 1, 64))

    yield case("long", "qwen3", 40960, peak_memory=True)
    yield case("long", "one-sequence", 65536, **_LLAMA)
    yield case("long", "packed", 65536, **_LLAMA, sequences=2401)

    for tokens in (16, 8192):
        yield case("fused", "norm-store", tokens, **_FUSED, peak_memory=True)
        yield case("fused", "norm-store-8kv", tokens, **_FUSED, k_heads=8)
        yield case("fused", "store", tokens, **_LLAMA, memory="qkv", store=True)
    yield case("fused", "norm", 8192, memory="qkv", norm="head")
    yield case("fused", "wan-norm", 32760, **_WAN, memory="qkv", norm="across")

    for name, fields in ({"step": _STEP} | _STEP_VARIANTS | _FORMS).items():
        yield case("decode-forms", name, 8, **fields)
    for name, fields in ({"partial": _STEP_VARIANTS["partial"]} | _FORMS).items():
        yield case("forms", name, 16384, **fields)
    shift: dict[str, Any] = _heads(8, 0, 128) | {"op": "shift"}
    yield case("forms", "shift-axes", 65536, **shift, **_MROPE)
    yield case("forms", "shift-fp8", 65536, **shift, dtype="float8_e4m3fn")

    yield case("training", "train", 8192, **_TRAIN, **_LLAMA)
    yield case("training", "train-norm", 8192, **_TRAIN, norm="head")
    yield case("training", "train-wan-norm", 32760, **_TRAIN, **_WAN, norm="across")

    for name, (tokens, fields) in _MODELS.items():
        model: dict[str, Any] = {"op": "model", "layers": 4, **fields}
        yield case("models", f"{name}-forward", tokens, **model)
        if "sequences" in fields:
            yield case("models", f"{name}-decode", fields["sequences"], **model)
        # Two depths tell the cost of a call from the gain of a layer.
        for layers in (2, 8) if name in _COMPILED_MODELS else ():
            compiled = model | {"layers": layers, "compiled": True}
            yield case("models-compiled", f"{name}-compiled-{layers}-blocks", tokens, **compiled)
        yield case("models", f"{name}-training", tokens, **model, mode="training", peak_memory=True)

    for shapes, counts in (
        (_PROJECTIONS, (16, 512, 1024, 3000, 8192)),
        (_HELD_OUT_PROJECTIONS, (300, 900, 1777, 5003, 12345)),
    ):
        for (name, (hidden, *heads)), tokens in product(shapes.items(), counts):
            fields = {"op": "project", "widths": (hidden,), **_heads(*heads)}
            on_host = hidden == 1024 and tokens <= 1024
            yield case("projection", f"{name}-qkv", tokens, **fields, host_time=on_host)
    for name, layers in (("qwen3-0.6b", 28), ("qwen3-8b", 36)):
        for tokens in (2048, 8192):
            fields = _MODELS[name][1] | {"op": "project", "sequences": 1, "layers": layers}
            yield case("projection", f"{name}-prefill", tokens, **fields)

    for adapter in _ADAPTERS:
        yield case("adapters", adapter, 4096, adapter=adapter)
    yield case("adapters", "94-layers", 1, adapter="ascend-fused", layers=94, host_time=True)
    for dtype in ("float32", "bfloat16"):
        yield case("adapters", f"muls-{dtype}", 8192, **_MULS, dtype=dtype)

    yield case("host", "host", 1, host_time=True)
    yield case("host", "host-out-of-place", 1, output="fresh", host_time=True)


def _cpu_cases() -> Iterator[Case]:
    def case(group: str, name: str, tokens: int, threaded: bool = False, **fields: Any) -> Case:
        name = f"{name}-{tokens}-threads" if threaded else f"{name}-{tokens}"
        return Case(name, group, "cpu", tokens, all_threads=threaded, **fields)

    sizes = list(product((1, 64, 4096), ("float32", "float16", "bfloat16"), (False, True)))
    for tokens, dtype, threaded in sizes:
        yield case("in-place", dtype, tokens, threaded, dtype=dtype)
    for tokens, dtype, threaded in sizes:
        yield case("out-of-place", f"out-{dtype}", tokens, threaded, dtype=dtype, output="given")
    for tokens in (4096, 40960):
        yield case("long", "llama3", tokens, **_LLAMA, peak_memory=True)
    for tokens, threaded in ((16, False), (4096, False), (4096, True)):
        yield case("fused", "norm-store", tokens, threaded, **_FUSED)
    yield case("fused", "llama3-qkv", 1024, **_LLAMA, memory="qkv")
    yield case("fused", "norm-store-8kv", 1024, **_LLAMA, **_FUSED)
    for pairing, size in product(("half", "interleaved"), (20, 36, 72, 120, 128)):
        fields = {**_heads(24, 8, size), "dtype": "float32", "pairing": pairing}
        yield case("widths", f"{pairing}-head{size}", 64, **fields)
    for adapter in _ADAPTERS:
        yield case("adapters", adapter, 4096, adapter=adapter)
    for dtype in ("float32", "bfloat16"):
        yield case("adapters", f"muls-{dtype}", 4096, **_MULS, dtype=dtype)
    yield case("diagnosis", "diagnose-1gb", 65536, op="diagnose", k_heads=0, peak_memory=True)


STEP_LIMITS = dict.fromkeys(_STEP_VARIANTS, 1.15) | dict.fromkeys(_FORMS, 1.25)
CASES = (*_gpu_cases(), *_cpu_cases())


def cases_on(device: str) -> dict[str, Case]:
    return {case.name: case for case in CASES if case.device == device}
