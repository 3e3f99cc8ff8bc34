"""Rotates the real q and k of every layer of SmolLM2, and compares with transformers' own result.

python examples/smollm2.py [name of a Llama model]
"""

import sys
from typing import Any
from unittest import mock

import huggingface_hub
import torch
import transformers
from transformers.models.llama import modeling_llama

import ropekit

PROMPT = "Rotary position embedding turns each pair of channels by an angle that grows with"


def is_available(name: str) -> bool:
    """One request with a short timeout, where a download would retry for a long time."""
    if isinstance(huggingface_hub.try_to_load_from_cache(name, "model.safetensors"), str):
        return True
    try:
        url = huggingface_hub.hf_hub_url(name, "config.json")
        huggingface_hub.get_hf_file_metadata(url, timeout=5)
    except Exception:  # the hub's versions raise the errors of different HTTP libraries
        return False
    return True


def load(name: str) -> tuple[Any, torch.Tensor]:
    if is_available(name):
        print(f"Model: {name}")
        prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
        return transformers.AutoModel.from_pretrained(name, dtype=torch.float32), prompt.input_ids
    print(f"{name} can't be downloaded, so this is a Llama with random weights.")
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=576,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=9,
        num_key_value_heads=3,
    )
    return transformers.LlamaModel(config), torch.tensor([list(PROMPT.encode())])


def rotations(model: Any, tokens: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    """Each layer's q, k, cos and sin, followed by the q and k that transformers made of them."""
    own = modeling_llama.apply_rotary_pos_emb
    layers = []

    def record(*inputs: torch.Tensor) -> Any:
        outputs = own(*inputs)
        layers.append((*inputs, *outputs))
        return outputs

    with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", record), torch.no_grad():
        model(tokens)
    return layers


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    device = "cuda" if torch.cuda.is_available() and ropekit.info()["cuda_devices"] else "cpu"
    model, tokens = load(name)
    rope = ropekit.Rope.from_config(model.config)
    layers = rotations(model.to(device), tokens.to(device))

    worst = 0.0
    for q, k, cos, sin, *expected in layers:
        # With the model's tables the bits are the same.
        from_tables = ropekit.apply(q, k, cos=cos, sin=sin, layout="bhsd")
        torch.testing.assert_close(list(from_tables), expected, rtol=0, atol=0)
        # Without a table the angles are exact, where transformers' are rounded to float32.
        for got, wanted in zip(rope(q, k, layout="bhsd"), expected, strict=True):
            worst = max(worst, ((got - wanted).abs().max() / wanted.abs().max()).item())

    print(f"{len(layers)} layers, {tokens.shape[1]} tokens, on {device}")
    print("apply, with transformers' tables: the same bits")
    print(f"Rope, with no table: off by at most {worst:.1e} of the largest value")
    if not worst < 1e-5:
        sys.exit("That is more than the rounding of transformers' angles explains.")


if __name__ == "__main__":
    main(*sys.argv[1:])
