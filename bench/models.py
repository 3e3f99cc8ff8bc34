"""Whole models with real widths and random weights, and the ways in which they are changed."""

# mypy: disable-error-code="import-not-found, import-untyped, no-untyped-call"

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from bench.call import require
from bench.cases import Case

_TEXT_WIDTH = 512  # the vocabulary too, since neither changes what the prologue costs
_CONTEXT = 128
_NORMS = ("q_norm", "k_norm", "norm_q", "norm_k", "norm_added_q", "norm_added_k")


@dataclass(frozen=True)
class Model:
    module: Any
    inputs: dict[str, Any]
    library: str
    cache: Any = None  # the context of a decode step
    rotation: Callable[..., Any] | None = None  # takes the place of the function in its file
    handle: Any = None  # of ropekit's patch

    def twin(self) -> "Model":
        """Another model with the very same weights."""
        tensors = (*self.module.parameters(), *self.module.buffers())
        return replace(self, module=copy.deepcopy(self.module, {id(x): x for x in tensors}))

    def running(self) -> Any:
        """A context manager for its steps."""
        if self.rotation is None:
            return nullcontext()
        file = sys.modules[type(self.attentions[0]).__module__]
        return mock.patch.object(file, "apply_rotary_pos_emb", self.rotation)

    def arguments(self) -> dict[str, Any]:
        """A step grows only a shallow copy of the cache, so that every step is the same."""
        if self.cache is None:
            return self.inputs
        cache = copy.copy(self.cache)
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        return {**self.inputs, "past_key_values": cache, "use_cache": True}

    @property
    def attentions(self) -> list[Any]:
        return [m for m in self.module.modules() if hasattr(m, "q_norm") or hasattr(m, "norm_q")]

    def norms(self) -> Iterator[tuple[Any, str]]:
        for attention in self.attentions:
            yield from ((attention, n) for n in _NORMS if getattr(attention, n, None) is not None)


def build(case: Case, device: str) -> Model:
    builders = {"flux": _flux, "wan": _wan}
    before = torch.get_default_dtype()
    torch.manual_seed(0)
    torch.set_default_dtype(getattr(torch, case.dtype))
    try:
        with torch.device(device):
            model = builders.get(case.model, _language_model)(case)
    finally:
        torch.set_default_dtype(before)
    model.module.train(case.mode == "training")
    return model


def _language_model(case: Case) -> Model:
    transformers = import_module("transformers")
    config = transformers.AutoConfig.for_model(
        case.model,
        vocab_size=_TEXT_WIDTH,
        hidden_size=case.widths[0],
        intermediate_size=case.widths[1],
        num_hidden_layers=case.layers,
        num_attention_heads=case.q_heads,
        num_key_value_heads=case.k_heads,
        head_dim=case.head_dim,
        use_cache=False,
    )
    module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.get_default_dtype())
    tokens = torch.randint(_TEXT_WIDTH, (case.sequences, case.tokens // case.sequences))
    cache = None
    if tokens.shape[1] == 1:
        with torch.no_grad():
            context = torch.randint(_TEXT_WIDTH, (case.sequences, _CONTEXT))
            cache = module(context, use_cache=True).past_key_values
    return Model(module, {"input_ids": tokens}, "transformers", cache)


def _flux(case: Case) -> Model:
    module = import_module("diffusers").FluxTransformer2DModel(
        num_layers=max(case.layers // 3, 1),
        num_single_layers=max(2 * case.layers // 3, 1),
        num_attention_heads=case.q_heads,
        joint_attention_dim=_TEXT_WIDTH,
    )
    batch, length = case.sequences, case.tokens // case.sequences
    text = max(length // 9, 1)
    inputs = {
        "hidden_states": torch.randn(batch, length - text, 64),
        "encoder_hidden_states": torch.randn(batch, text, _TEXT_WIDTH),
        "pooled_projections": torch.randn(batch, 768),
        "timestep": torch.rand(batch),
        "img_ids": torch.randint(64, (length - text, 3)).float(),
        "txt_ids": torch.zeros(text, 3).float(),
    }
    return Model(module, inputs, "diffusers")


def _wan(case: Case) -> Model:
    module = import_module("diffusers").WanTransformer3DModel(
        num_layers=case.layers,
        num_attention_heads=case.q_heads,
        ffn_dim=case.widths[1],
        text_dim=_TEXT_WIDTH,
    )
    frames, height, width = case.grid
    inputs = {
        "hidden_states": torch.randn(1, 16, frames, 2 * height, 2 * width),
        "encoder_hidden_states": torch.randn(1, min(case.tokens, 512), _TEXT_WIDTH),
        "timestep": torch.rand(1),
    }
    return Model(module, inputs, "diffusers")


def _unrotated(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return q, k


class _WithoutTables:
    """A diffusers attention processor that is not given the model's tables."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor

    def __call__(self, attention: Any, x: Tensor, text: Any, mask: Any, tables: Any) -> Any:
        return self.processor(attention, x, text, mask, None)


def _floor(model: Model) -> Model:
    for attention, name in model.norms():
        setattr(attention, name, torch.nn.Identity())
    if model.library == "transformers":
        return replace(model, rotation=_unrotated)
    for attention in model.attentions:
        attention.processor = _WithoutTables(attention.processor)
    return model


def _liger(model: Model) -> Model:
    require(model.library == "transformers", "no rotation for this model")
    require(next(model.module.parameters()).is_cuda, "GPUs only")
    from liger_kernel.transformers import rms_norm, rope

    # The classes and the function that Liger's own patches put into these models.
    is_gemma = "gemma" in model.module.config.model_type
    for attention, name in model.norms():
        own, eps = getattr(attention, name), model.module.config.rms_norm_eps
        cls = rms_norm.LigerRMSNormForGemma3 if is_gemma else rms_norm.LigerRMSNorm
        norm = cls(len(own.weight), eps)
        norm.weight = own.weight
        setattr(attention, name, norm)
    return replace(model, rotation=rope.liger_rotary_pos_emb)


def _patched(model: Model) -> Model:
    patch = import_module(f"ropekit.integrations.{model.library}").patch
    return replace(model, handle=patch(model.module))


# Each may change the model that it is given.
CHANGES: dict[str, Callable[[Model], Model]] = {
    "stock": lambda model: model,
    "patched": _patched,
    "liger": _liger,
    "floor": _floor,
}
