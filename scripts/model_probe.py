"""Watches a transformers model rotate, layer by layer.

The model is built from a config at full size but with no weights, and runs a few tokens. Each time
an attention layer calls its rotation function, that function is also called on unit vectors, with
the layer's own tables. So nothing here depends on how the model spells or computes its RoPE.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import numpy.typing as npt
import torch
import transformers

TOKENS = 11  # no head count, so the token dimension is known by its size
MAX_AXES = 4
DATA_ARGUMENTS = {"q", "k", "x", "xq", "xk", "tensor", "query_layer", "key_layer"}
HEAD_SIZE_ATTRIBUTES = ("head_dim", "head_size", "attention_head_size")
# These have no RoPE, and would be slow at full size.
SKIPPED_MODULES = re.compile(
    r"((?<!Parallel)Experts|Mixer|MambaLayer|GatedDeltaNet|DeltaAttention)$"
)
# These expect one id per audio codebook, or none.
TAKES_EMBEDDINGS = re.compile("csm|kyutai|qwen3_omni_moe_talker")
SPREADS_POSITIONS = re.compile(r"\.expand\((\d), (position_ids|-1, -1\))")  # over that many axes
MODEL_CLASSES = {"t5_gemma_module": "T5GemmaEncoder"}  # where no class names its config

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
_GLM_WINDOW = {"partial_rotary_factor": 0.5}
_T5GEMMA = {"dropout_rate": 0.0, "attention_dropout": 0.0}
# What some default configs lack to make a model that runs, or one that has its RoPE switched on.
COMPLETIONS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "cohere_compass_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 50000.0},
            "full_attention": None,
        },
    },
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}, "d_model": 2048},
    "deepseek_ocr2_text": {**_EXPERTS, "mlp_layer_types": ["dense"] * 6},
    "deepseek_v2": _EXPERTS,
    "deepseek_v4": {"layer_types": ["sliding_attention", "compressed_sparse_attention"] * 3},
    "diffusion_gemma_text": {"num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 8},
    "dots1": {**_EXPERTS, "n_routed_experts": 4, "n_shared_experts": 1},
    "esm": {"position_embedding_type": "rotary", "vocab_size": 8, "pad_token_id": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": _GLM_WINDOW,
    "glm_image_text": _GLM_WINDOW,
    "granitemoehybrid": {
        "position_embedding_type": "rope",
        "layer_types": ["mamba", "attention"] * 3,
    },
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lara_mini": {"layer_types": ["sliding_attention", "full_attention"] * 3},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "longcat_flash": {"num_layers": 3},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 8, "head_dim": 128},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "qwen4_exp_text": {
        "partial_rotary_factor": 0.25,
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "step3p5": {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"] * 3},
    "t5_gemma_module": {**_T5GEMMA, "is_decoder": False},
    "t5gemma2_decoder": _T5GEMMA,
    "t5gemma2_text": _T5GEMMA,
    "zamba2": {"use_mem_rope": True, "layers_block_type": ["mamba", "hybrid"] * 3},
}


@dataclass
class Rotation:
    """What one layer does to each channel of a head."""

    partner: npt.NDArray[np.int64]  # -1 for a channel that does not turn
    angle: npt.NDArray[np.float64]  # toward the partner, for a step of 1 on the channel's axis
    axis: npt.NDArray[np.int64]
    amplitude: float
    softmax_factor: float  # known only for latent attention; else 1


def load_config(fields: dict[str, Any]) -> Any:
    """What transformers makes of a config.json."""
    cls = config_class(fields["model_type"])
    return cls.from_dict(cls._decode_special_floats(copy.deepcopy(fields)))


def runnable(model_type: str) -> dict[str, Any]:
    """The shortest config.json of a six-layer model that runs."""
    layers = config_class(model_type).attribute_map.get("num_hidden_layers", "num_hidden_layers")
    return {"model_type": model_type, layers: 6, **COMPLETIONS.get(model_type, {})}


def config_class(model_type: str) -> Any:
    if model_type in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type]
    for parent in transformers.CONFIG_MAPPING.values():
        for part in parent.sub_configs.values():
            if getattr(part, "model_type", None) == model_type:
                return part
    raise KeyError(model_type)


def modeling_module(config_type: Any) -> Any:
    return importlib.import_module(config_type.__module__.replace("configuration_", "modeling_"))


def text_model_class(config_type: Any) -> Any:
    """The barest model that takes this config and token ids, or None."""
    if config_type.model_type in MODEL_CLASSES:
        return getattr(modeling_module(config_type), MODEL_CLASSES[config_type.model_type])
    found = [
        model
        for model in vars(modeling_module(config_type)).values()
        if inspect.isclass(model)
        and issubclass(model, transformers.PreTrainedModel)
        and config_type in (model.config_class, _annotated_config(model))
        and "input_ids" in inspect.signature(model.forward).parameters
    ]
    return min(
        found,
        key=lambda model: ("For" in model.__name__, "Text" not in model.__name__),
        default=None,
    )


def _annotated_config(model: Any) -> Any:
    parameter = inspect.signature(model.__init__).parameters.get("config")
    return parameter and parameter.annotation


def _weightless_model(config: Any) -> Any:
    config._attn_implementation = "eager"
    with torch.device("meta"):
        model = text_model_class(type(config))(config)
    zero = torch.zeros(())
    for module in list(model.modules()):
        name = type(module).__name__
        for key, weight in module._parameters.items():
            if weight is not None:
                module._parameters[key] = zero.expand(weight.shape)
        for key, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[key] = zero.to(buffer.dtype).expand(buffer.shape)
        if "embed_positions" in module._buffers:  # GPT-J and CodeGen
            make_table = modeling_module(type(config)).create_sinusoidal_positions
            module.embed_positions = make_table(*module.embed_positions.shape)
        elif name.endswith("RotaryEmbedding"):
            _build_again(module)
        elif SKIPPED_MODULES.search(name):
            module.forward = _pass_through
        elif name.endswith("SinusoidalPositionalEmbedding"):  # RoFormer's table is a weight
            module._parameters["weight"] = module.create_weight()
    return model.eval()


def _build_again(rotary: Any) -> None:
    """Off the meta device, so that it computes its frequencies."""
    if "scaled" in inspect.signature(rotary.__init__).parameters:  # Molmo 2 has one of each
        rotary.__init__(rotary.config, scaled=rotary.rope_type != "default")
    else:
        rotary.__init__(rotary.config)


def _pass_through(hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return hidden_states


def _zero_linear(x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    return x.new_zeros((*x.shape[:-1], weight.shape[0]))


def _positions(model: Any) -> torch.Tensor:
    """Token 0 is at the origin, and token a + 1 is one step along axis a."""
    axes = 1
    for module in model.modules():
        if type(module).__name__.endswith("RotaryEmbedding"):
            spread = SPREADS_POSITIONS.search(inspect.getsource(type(module)))
            axes = int(spread[1]) if spread else len(getattr(module, "mrope_section", None) or [0])
    steps = torch.eye(TOKENS, dtype=torch.int64)[1 : axes + 1]
    return steps if axes == 1 else steps[:, None]


def _matrices(rotate: Callable[..., Any], arguments: dict[str, Any]) -> npt.NDArray[np.float64]:
    """[token, input channel, output channel], from one unit vector per batch row."""
    names = [name for name in arguments if name in DATA_ARGUMENTS]
    *outer, width = arguments[names[0]].shape
    inner = [size if size == TOKENS else 1 for size in outer[1:]]
    units = torch.eye(width).view(width, *[1] * len(inner), width).expand(width, *inner, width)
    result = rotate(**{**arguments, **dict.fromkeys(names, units.contiguous())})
    result = result[0] if isinstance(result, tuple) else result
    return np.asarray(result.reshape(width, TOKENS, width).transpose(0, 1)[: MAX_AXES + 1].double())


def _rotation(
    attention: Any, rotate: Callable[..., Any], arguments: dict[str, Any], axes: int
) -> Rotation:
    latent = hasattr(attention, "qk_nope_head_dim")
    head_dim = (
        attention.qk_nope_head_dim + attention.qk_rope_head_dim
        if latent
        else next(
            getattr(attention, key) for key in HEAD_SIZE_ATTRIBUTES if hasattr(attention, key)
        )
    )
    data = next(value for name, value in arguments.items() if name in DATA_ARGUMENTS)
    start = data.storage_offset() % head_dim  # some layers pass a slice of the head
    if latent:  # its slice may have been scaled, and so copied
        start = head_dim - data.shape[-1]

    origin, *steps = _matrices(rotate, arguments)[: axes + 1]
    # DeepSeek-V3 also reorders the channels, which position 0 shows and scores don't.
    moved = np.stack(steps)[:, :, np.abs(origin).argmax(axis=1)]
    channels = np.arange(len(origin))
    cos = moved[:, channels, channels].copy()
    moved[:, channels, channels] = 0
    axis, partner = np.divmod(
        np.abs(moved).transpose(1, 0, 2).reshape(len(origin), -1).argmax(axis=1), len(origin)
    )
    angle = np.arctan2(moved[axis, channels, partner], cos[axis, channels])
    turns = angle != 0

    def over_head(values: Any, fill: int) -> Any:
        margins = (start, head_dim - start - len(values))
        return np.pad(np.where(turns, values, fill), margins, constant_values=fill)

    return Rotation(
        partner=over_head(partner + start, -1),
        angle=over_head(angle, 0),
        axis=over_head(axis, 0),
        amplitude=float(np.abs(origin[turns.argmax()]).max()),
        softmax_factor=attention.scaling * head_dim**0.5 if latent else 1.0,
    )


@contextlib.contextmanager
def _spying(module: Any, on_call: Callable[..., None]) -> Iterator[None]:
    def spy(rotate: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(getattr(rotate, "forward", rotate))

        def spied(*args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1).f_locals.get("self")
            on_call(caller, rotate, signature.bind(*args, **kwargs).arguments)
            return rotate(*args, **kwargs)

        return spied

    with contextlib.ExitStack() as stack:
        for owner in (module, *filter(inspect.isclass, vars(module).values())):
            for name in [name for name in vars(owner) if re.match(r"apply_\w*rotary", name)]:
                spied = spy(getattr(owner, name))
                stand_in = spied if owner is module else staticmethod(spied)
                stack.enter_context(mock.patch.object(owner, name, stand_in))
        stack.enter_context(mock.patch("torch.nn.functional.linear", _zero_linear))
        yield


def observe(config: Any) -> dict[int, Rotation]:
    """The rotation of each layer that has one, by layer index."""
    model = _weightless_model(config)
    positions = _positions(model)
    paths = {module: path for path, module in model.named_modules()}
    seen: dict[int, Rotation] = {}

    def on_call(caller: Any, rotate: Callable[..., Any], arguments: dict[str, Any]) -> None:
        if type(caller).__name__.endswith(("Attention", "MLA")):
            layer = int(re.findall(r"\d+", paths[caller])[0])
            if layer not in seen:
                seen[layer] = _rotation(caller, rotate, arguments, len(positions))

    inputs = {"input_ids": torch.zeros((1, TOKENS), dtype=torch.int64)}
    if TAKES_EMBEDDINGS.match(config.model_type):
        inputs = {"inputs_embeds": torch.zeros((1, TOKENS, config.hidden_size))}
    if config.model_type == "idefics":
        inputs["image_encoder_embeddings"] = torch.zeros((1, 1, 1, config.vision_config.embed_dim))
        inputs["image_attention_mask"] = torch.ones((1, TOKENS, 1))
    if config.model_type == "t5gemma2_decoder":
        inputs["encoder_hidden_states"] = torch.zeros((1, 1, config.hidden_size))
    if config.model_type == "voxtral_realtime_text":
        inputs["t_cond"] = torch.zeros((1, 1, config.hidden_size))
    with _spying(modeling_module(type(config)), on_call), torch.no_grad():
        model(**inputs, position_ids=positions, use_cache=False)
    return seen
