"""A training step of a Llama with random weights, with and without ropekit's patch."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from bench import memory, timing
from bench.cases import Case
from bench.reference import relative_error


def _build(case: Case, device: str) -> tuple[Any, torch.Tensor]:
    width = case.q_heads * case.head_dim
    sizes: dict[str, Any] = {
        "vocab_size": 8 * width,
        "hidden_size": width,
        "intermediate_size": 7 * width // 2,
        "num_hidden_layers": case.layers,
        "num_attention_heads": case.q_heads,
        "num_key_value_heads": case.k_heads,
        "max_position_embeddings": case.tokens,
        "use_cache": False,
    }
    torch.manual_seed(0)
    build: Any = AutoModelForCausalLM.from_config
    with torch.device(device):
        model = build(LlamaConfig(**sizes), dtype=getattr(torch, case.dtype))
        return model, torch.randint(sizes["vocab_size"], (1, case.tokens))


@dataclass(frozen=True)
class _TrainingStep:
    patched: bool

    def _applied(self, model: Any) -> AbstractContextManager[Any]:
        if not self.patched:
            return nullcontext()
        patch = import_module("ropekit.integrations.transformers").patch
        handle: AbstractContextManager[Any] = patch(model)
        return handle

    @torch.no_grad()
    def error(self, case: Case, device: str) -> float:
        """Against the model's own rotation, at the first layer's attention output."""
        model, tokens = _build(case, device)
        seen = []
        attention = model.model.layers[0].self_attn
        attention.register_forward_hook(lambda _module, _inputs, out: seen.append(out[0]))
        model(tokens)
        with self._applied(model):
            model(tokens)
        return relative_error(seen[-1], seen[0].double()).item()

    def measure(self, case: Case) -> dict[str, float]:
        model, tokens = _build(case, case.device)

        def step() -> None:
            model(tokens, labels=tokens).loss.backward()
            model.zero_grad()
            torch.cuda.synchronize()

        with self._applied(model):
            step()
            return {
                "us": timing.by_wall_clock(step),
                "peak_bytes": memory.peak_of(step, case.device),
            }


VARIANTS = {"model/patched": _TrainingStep(True), "model/unpatched": _TrainingStep(False)}
