"""Watches what the attention of an image or video model does to q.

Every token gets the same hidden state, so the queries that reach attention differ only by their
rotations.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import re
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch.overrides import TorchFunctionMode

from scripts import grid_facts as facts

_TABLE_ARGUMENTS = (
    "image_rotary_emb",
    "rotary_emb",
    "freqs_cis",
    "freqs_ci",
    "position_embeddings",
)
_COUNTS = re.compile(r"(num|n)_(\w+_)?(layers|blocks)")
_SIZES = re.compile(
    r"(ffn?|\w+_hidden|text|(text|time)_embed|(joint|cross)_attention|cap_feat)_dim"
)


class Seen(NamedTuple):
    positions: npt.NDArray[np.float64]  # [axes, tokens]
    queries: npt.NDArray[np.float64]  # [tokens, head size], of one head


class _Reached(Exception):
    """Carries q out of the model."""


class _StopAtAttention(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            raise _Reached(args[0] if args else kwargs["query"])
        return func(*args, **kwargs or {})


def _takes(attention: Any) -> set[str]:
    callables = [attention.forward, getattr(attention, "processor", attention.forward)]
    return {name for function in callables for name in inspect.signature(function).parameters}


def _queries(attention: Any, tables: Any, positions: torch.Tensor, width: int) -> Seen:
    """Attention layers differ in which arguments they need, so this tries each usual form."""
    tokens, takes = positions.shape[1], _takes(attention)
    hidden = torch.randn(width, generator=torch.Generator().manual_seed(0)).expand(1, tokens, -1)
    keywords = {next(name for name in _TABLE_ARGUMENTS if name in takes): tables}
    if "position_ids" in takes:
        keywords["position_ids"] = positions.T[None].long()
    if "cu_seqlens" in takes:
        keywords["cu_seqlens"] = torch.tensor([0, tokens], dtype=torch.int32)
    text = {"encoder_hidden_states": torch.ones(1, 1, width)}
    masked = text | {"attention_mask": torch.ones(1, 1, dtype=torch.bool)}
    no_text = {"encoder_hidden_states": hidden[:, :0]}
    forms: list[Any] = [{}, {"attention_mask": None}, no_text, text, masked]
    errors = []
    for states, form in ((x, form) for form in forms for x in (hidden, hidden[0])):
        try:
            with torch.no_grad(), _StopAtAttention():
                attention(states.contiguous(), **keywords, **form)
        except _Reached as reached:
            queries = reached.args[0][0, 0].double().numpy()
            # A text token comes first or last. The slowest pair of the others hardly moves.
            parts = queries[:tokens], queries[-tokens:]
            queries = min(parts, key=lambda x: np.ptp(x[:, -2:], axis=0).sum())
            return Seen(positions.double().numpy(), queries)
        except Exception as error:
            errors.append(error)
    raise RuntimeError(f"{type(attention).__name__} did not reach attention: {errors}")


def _first_projection(attention: Any) -> int:
    return int(next(x for x in attention.modules() if isinstance(x, torch.nn.Linear)).in_features)


def small_diffusers_model(name: str, **changes: Any) -> Any:
    """With one layer, and one head of the default size."""
    import diffusers

    kind = getattr(diffusers, name)
    config = {key: p.default for key, p in inspect.signature(kind.__init__).parameters.items()}
    small = {key: 1 for key in config if _COUNTS.fullmatch(key)}
    small |= {key: 8 for key in config if _SIZES.fullmatch(key) and config[key]}
    config |= facts.COMPLETIONS.get(name, {}) | changes
    if "attention_head_dim" in config:
        small["num_attention_heads"] = 1
    else:  # the head size follows from the widths
        size = sum(next(config[key] for key in facts.DIFFUSERS_KEYS["widths"] if key in config))
        small |= {key: 1 for key in config if key.endswith("_heads")}
        small |= {key: size for key in ("dim", "hidden_size", "model_dim") if key in config}
    needs = {key: value for key, value in facts.NEEDS.items() if key in config}
    return kind(**small | needs | facts.COMPLETIONS.get(name, {}) | changes).eval()


def observe_diffusers(model: Any) -> Seen:
    family = facts.DIFFUSERS[type(model).__name__]
    positions = family.positions(model.config)
    attention = next(
        module
        for name, module in model.named_modules()
        if hasattr(module, "processor") and _takes(module) & set(_TABLE_ARGUMENTS)
        if not re.search("refiner|text_|embedder|fusion|double_stream", name)
    )
    tables = family.tables(model, positions)
    return _queries(attention, tables, positions, _first_projection(attention))


def observe_tower(config: Any) -> Seen:
    """Tries the classes of the tower's module that take its config."""
    family = facts.TOWERS.get(config.model_type, facts.TOWER)
    name = type(config).__module__.replace("configuration_", "modeling_")
    members = vars(importlib.import_module(name)).values()
    classes: list[Any] = [x for x in members if inspect.isclass(x)]
    classes = [x for x in classes if x.__module__ == name and "Text" not in x.__name__]
    classes.sort(key=lambda x: not re.search("Vision|ViT", x.__name__))
    rotary = next(x for x in classes if re.search("Rotary|RopePosition", x.__name__))(config)
    config._attn_implementation = "sdpa"
    positions = family.positions(config)
    tables = family.tables(rotary, positions)
    for kind in (x for x in classes if x.__name__.endswith("Attention")):
        with contextlib.suppress(TypeError, AttributeError, StopIteration):
            needs_index = "layer_idx" in inspect.signature(kind).parameters
            attention = kind(config, *[0] * needs_index).eval()
            return _queries(attention, tables, positions, _first_projection(attention))
    raise RuntimeError(f"{name} has no attention that takes the tables")
