"""Decodes with a small Qwen3 through a paged cache, and compares with transformers' logits.

Between its input norm and attention, each layer makes one ropekit call. It projects, normalises q
and k, rotates them, and writes k and v to their slots in the cache. On Hopper that is one kernel
for a long prompt in 16 bits, and two steps for this small model. The weights are random.
"""

from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import ropekit

PAGE_SIZE = 4
PAGES = 32


class Engine:
    """Runs packed tokens of several sequences at once, as a serving engine does."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.config = config = model.config
        self.rope = ropekit.Rope.from_config(config)
        page = (PAGE_SIZE, config.num_key_value_heads, config.head_dim)
        self.caches = torch.zeros(config.num_hidden_layers, 2, PAGES, *page, device=model.device)
        self.qkv_weights = [
            torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
            for attention in (layer.self_attn for layer in model.model.layers)
        ]
        self.free_pages = torch.randperm(PAGES).tolist()
        self.slots: dict[int, list[int]] = {}  # where each sequence's tokens are, in order

    def step(self, new_tokens: list[list[int]]) -> Tensor:
        """Appends tokens to each sequence, and returns the logits after each sequence's last."""
        counts = [len(tokens) for tokens in new_tokens]
        rows = [
            (token, *self.allocate(sequence))
            for sequence, tokens in enumerate(new_tokens)
            for token in tokens
        ]
        tokens, positions, slots = torch.tensor(rows, device=self.model.device).unbind(1)
        heads = self.config.num_attention_heads, self.config.num_key_value_heads

        x = self.model.model.embed_tokens(tokens)
        for layer, weight, (k_cache, v_cache) in zip(
            self.model.model.layers, self.qkv_weights, self.caches, strict=True
        ):
            attention = layer.self_attn
            q, _, _ = self.rope.project(
                layer.input_layernorm(x),
                weight,
                heads=heads,
                positions=positions,
                norm=ropekit.Norm(
                    attention.q_norm.weight, attention.k_norm.weight, eps=self.config.rms_norm_eps
                ),
                store=ropekit.Store(k_cache, slots, v_cache=v_cache),
            )
            attended = [
                attend(queries, k_cache, v_cache, self.slots[sequence])
                for sequence, queries in enumerate(q.split(counts))
            ]
            x = x + attention.o_proj(torch.cat(attended))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        last = torch.stack([states[-1] for states in x.split(counts)])
        return self.model.lm_head(self.model.model.norm(last))

    def allocate(self, sequence: int) -> tuple[int, int]:
        """The position and the cache slot of a sequence's next token."""
        slots = self.slots.setdefault(sequence, [])
        position = len(slots)
        slots.append(slots[-1] + 1 if position % PAGE_SIZE else self.free_pages.pop() * PAGE_SIZE)
        return position, slots[-1]


def attend(q: Tensor, k_cache: Tensor, v_cache: Tensor, slots: list[int]) -> Tensor:
    """Causal attention of a sequence's newest queries. Keys and values come from the cache."""
    k, v = (cache.flatten(0, 1)[slots].transpose(0, 1) for cache in (k_cache, v_cache))
    visible = q.new_ones(len(q), len(slots), dtype=torch.bool).tril(len(slots) - len(q))
    heads = scaled_dot_product_attention(
        q.transpose(0, 1)[None], k[None], v[None], attn_mask=visible, enable_gqa=True
    )
    return heads[0].transpose(0, 1).flatten(1)


def small_qwen3() -> Any:
    config = transformers.Qwen3Config(
        vocab_size=512,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        initializer_range=0.05,
    )
    model = transformers.Qwen3ForCausalLM(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            weight.uniform_(0.5, 1.5)  # they start as ones, which would hide a mix-up
    return model


@torch.no_grad()
def main(steps: int = 12) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() and ropekit.info()["cuda_devices"] else "cpu"
    model = small_qwen3().to(device)
    engine = Engine(model)
    sequences = [torch.randint(512, (length,)).tolist() for length in (9, 2, 14)]

    new_tokens, worst = sequences, 0.0
    for _ in range(steps):
        logits = engine.step(new_tokens)
        expected = torch.stack(
            [model(torch.tensor([tokens], device=device)).logits[0, -1] for tokens in sequences]
        )
        torch.testing.assert_close(logits, expected, rtol=0, atol=2e-5)
        worst = max(worst, (logits - expected).abs().max().item())
        new_tokens = logits.argmax(-1, keepdim=True).tolist()
        sequences = [old + new for old, new in zip(sequences, new_tokens, strict=True)]

    print(f"Decoded {steps} tokens for each of {len(sequences)} sequences, on {device}.")
    print(f"The logits are within {worst:.1e} of transformers'.")


if __name__ == "__main__":
    main()
