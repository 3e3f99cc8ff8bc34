"""The QKV projection with a norm, the rotation and a cache write: alone, or in a whole prefill.

`product` is the matrix product alone, `two-steps` adds a call of a Rope in place, and `project` is
`Rope.project`. A GPU's power limit moves such times by several percent, so the three take turns.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

import ropekit
from bench import reference, timing
from bench.angles import cos_and_sin
from bench.call import require
from bench.cases import EPS, PAGE_SIZE, Case
from bench.inputs import Step

_WEIGHT_BYTES = 128 << 20  # of the layers that take turns, so that none is found in the L2 cache
_GRAPH_FLOPS = 4e11  # about a millisecond
_SAMPLE = 64


def _matrix(step: Step, rows: int, columns: int) -> Tensor:
    return step.random(rows, columns).mul_(columns**-0.5)


class _Projection:
    """One layer's."""

    def __init__(self, step: Step, rope: ropekit.Rope) -> None:
        self.step, self.rope, case = step, rope, step.case
        self.heads = [case.q_heads, case.k_heads, case.k_heads]
        self.weight = _matrix(step, sum(self.heads) * case.head_dim, case.widths[0])
        self.gains = [1 + step.random(case.head_dim) / 8 for _ in "qk"]
        self.norm = ropekit.Norm(*self.gains, eps=EPS)
        pages = int(step.slots.max()) // PAGE_SIZE + 1
        self.caches = [step.random(pages, PAGE_SIZE, case.k_heads, case.head_dim) for _ in "kv"]
        store = ropekit.Store(self.caches[0], step.slots, v_cache=self.caches[1])
        self.options: dict[str, Any] = {"positions": step.positions, "norm": self.norm}
        self.fused = {**self.options, "heads": self.heads[:2], "store": store}

    def product(self, x: Tensor) -> Tensor:
        return linear(x, self.weight)

    def two_steps(self, x: Tensor) -> Tensor:
        qkv = self.product(x).view(len(x), -1, self.rope.head_dim)
        q, k, v = qkv.split_with_sizes(self.heads, 1)
        store = ropekit.Store(self.caches[0], self.step.slots, v=v, v_cache=self.caches[1])
        self.rope(q, k, inplace=True, store=store, **self.options)
        return q

    def project(self, x: Tensor) -> Tensor:
        q: Tensor = self.rope.project(x, self.weight, **self.fused)[0]
        return q

    def error(self, method: str, x: Tensor) -> float:
        case, step = self.step.case, self.step
        sample = torch.linspace(0, case.tokens - 1, _SAMPLE, device=x.device).long()
        found = [getattr(self, method)(x)[sample]]
        wanted = [x[sample].double() @ self.weight.double().T]
        if method != "product":
            found += [cache.flatten(0, 1)[step.slots[sample]] for cache in self.caches]
            wanted = list(
                wanted[0].view(_SAMPLE, -1, case.head_dim).split_with_sizes(self.heads, 1)
            )
            tables = cos_and_sin(case, step.positions[sample])
            for i, gain in enumerate(self.gains):
                normalized = wanted[i] / (wanted[i].square().mean(2, True) + EPS).sqrt() * gain
                wanted[i] = reference.rotate(case, normalized, *tables)
        errors = map(reference.relative_error, found, wanted)
        return torch.stack(list(errors)).max().item()


class _Block:
    """A decoder layer as an engine runs it on one prompt: joined weights, and a paged cache."""

    def __init__(self, step: Step, rope: ropekit.Rope) -> None:
        case, (hidden, inner) = step.case, step.case.widths
        self.qkv = _Projection(step, rope)
        self.gain = 1 + step.random(hidden) / 8
        self.out = _matrix(step, hidden, case.q_heads * case.head_dim)
        self.gate_and_up = _matrix(step, 2 * inner, hidden)
        self.down = _matrix(step, hidden, inner)

    def run(self, method: str, x: Tensor) -> Tensor:
        q = getattr(self.qkv, method)(rms_norm(x, x.shape[1:], self.gain, EPS))
        # The prompt fills the cache, so attention can read that as it lies.
        k, v = (cache.flatten(0, 1) for cache in self.qkv.caches)
        q, k, v = (heads.transpose(0, 1)[None] for heads in (q, k, v))
        attended = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + linear(attended[0].transpose(0, 1).flatten(1), self.out)
        gate, up = linear(rms_norm(x, x.shape[1:], self.gain, EPS), self.gate_and_up).chunk(2, 1)
        return x + linear(silu(gate) * up, self.down)


def _start(case: Case, device: str) -> tuple[Step, ropekit.Rope, Tensor]:
    step = Step(case, device)
    if case.layers > 1:
        step.slots = step.index
    return (
        step,
        ropekit.Rope(case.head_dim, theta=case.theta),
        step.random(case.tokens, case.widths[0]),
    )


def _methods(case: Case) -> list[str]:
    return ["two_steps", "project"] if case.layers > 1 else ["product", "two_steps", "project"]


def _time_prefill(case: Case) -> dict[str, dict[str, float]]:
    step, rope, prompt = _start(case, case.device)
    blocks = [_Block(step, rope) for _ in range(case.layers)]

    def prefill(method: str) -> Tensor:
        x = prompt
        for block in blocks:
            x = block.run(method, x)
        return x

    blocks[0].run("project", prompt)  # attention plans its kernel, which a capture does not allow
    times = timing.in_turns({method: [partial(prefill, method)] for method in _methods(case)}, 1)
    fused = rope.can_fuse(prompt, blocks[0].qkv.weight, **blocks[0].qkv.fused)
    return {method: {"us": time, "fused": fused} for method, time in times.items()}


def _time_projection(case: Case) -> dict[str, dict[str, float]]:
    step, rope, x = _start(case, case.device)
    layers = [_Projection(step, rope)]
    weight = layers[0].weight
    layers += [_Projection(step, rope) for _ in range(max(_WEIGHT_BYTES // weight.nbytes, 1))]
    runs: dict[str, list[Callable[[], Any]]] = {
        method: [partial(_drop, getattr(layer, method), x) for layer in layers]
        for method in _methods(case)
    }
    flops = 2 * max(case.tokens, 512) * weight.numel() * len(layers)
    times = timing.in_turns(runs, len(layers) * max(int(_GRAPH_FLOPS / flops), 1))
    fused = rope.can_fuse(x, weight, **layers[0].fused)
    figures = {method: {"us": time, "fused": fused} for method, time in times.items()}
    for method in figures if case.host_time else ():
        figures[method]["host_us"] = timing.on_host(runs[method][0])
    return figures


def _drop(method: Callable[[Tensor], Tensor], x: Tensor) -> None:
    """The result is freed at once, so each layer reuses one buffer, as in a model."""
    method(x)


_figures: dict[Case, dict[str, dict[str, float]]] = {}


@dataclass(frozen=True)
class _Variant:
    method: str

    def error(self, case: Case, device: str) -> float:
        require(self.method in _methods(case), "a prefill needs the rotation")
        step, rope, x = _start(case, device)
        return _Projection(step, rope).error(self.method, x)

    def measure(self, case: Case) -> dict[str, float]:
        if case not in _figures:
            _figures[case] = (_time_prefill if case.layers > 1 else _time_projection)(case)
        return _figures[case][self.method]


VARIANTS = {
    f"projection/{method.replace('_', '-')}": _Variant(method)
    for method in ("product", "two_steps", "project")
}
