"""Writes what release 0.1.0 stores, and its results. Run it with that release and PyTorch 2.11."""

import pickle
from pathlib import Path

import numpy as np
import torch
import transformers

import ropekit
from ropekit.integrations.transformers import patch

FOLDER = Path(__file__).with_name("0.1.0")
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "max_position_embeddings": 16}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, weight):
        return self.function(q, k, weight)


def writes(q, k, weight):
    q, k, cache = q * 1, k * 1, torch.zeros(1, 4, 2, 8)
    norm, slots = ropekit.Norm(weight, weight, eps=0.01), torch.arange(3)
    ROPE(q, k, inplace=True, norm=norm, store=ropekit.Store(cache, slots, k_scale=2.0))
    ROPE.shift(cache, slots, 5)
    return q, k, cache, *ROPE.tables(slots)


ROPE = ropekit.Rope(8, theta=100.0)
PROGRAMS = {
    "no_layout": lambda q, k, w: ROPE(q, k, offsets=2),
    "shaped_weight": lambda q, k, w: ROPE(q, k, norm=ropekit.Norm(w, w[0], eps=0.01)),
    "writes": writes,
    "axial_without_positions": lambda q, k, w: ropekit.Rope.axial((4, 4))(q, k),
    "short_seq_len": lambda q, k, w: ropekit.Rope(8, scaling=DYNAMIC)(q, offsets=80, seq_len=1),
}

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 8), torch.randn(3, 2, 8), torch.randn(2, 8)
    q, k, weight = (x.numpy() for x in inputs)
    results = {}
    for name, function in PROGRAMS.items():
        program = torch.export.export(Function(function), inputs)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # which holds paths
        torch.export.save(program, FOLDER / f"{name}.pt2")
        results[name] = [y.numpy() for y in function(*inputs)]

    norms = [ropekit.Norm(weight, other, eps=0.01) for other in (weight, weight[0])]
    store = ropekit.Store(np.zeros((1, 4, 2, 8), "float32"), np.arange(3), k_scale=2.0)
    (FOLDER / "objects.pickle").write_bytes(pickle.dumps((ROPE, norms, store)))
    results["objects"] = [y for norm in norms for y in ROPE(q, k, norm=norm, store=store)]
    results["objects"].append(store.k_cache)

    sizes = {"hidden_size": 16, "intermediate_size": 4, "vocab_size": 8, "num_hidden_layers": 1}
    model = transformers.LlamaModel(transformers.LlamaConfig(num_attention_heads=2, **sizes))
    patch(model.eval())
    (FOLDER / "patched.pickle").write_bytes(pickle.dumps(model))
    results["patched"] = [model(torch.arange(5)[None]).last_hidden_state.detach().numpy()]
    (FOLDER / "results.pickle").write_bytes(pickle.dumps(((q, k, weight), results)))
