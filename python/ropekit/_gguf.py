"""Reads the RoPE that llama.cpp computes for a GGUF file, from its header and frequency factors.

Each layer type's keys become a config and keywords, which the config reader then checks.
"""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_MAGIC = b"GGUF"
_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_STILL = 1e29  # converters give a pair that does not rotate a factor of 1e30
_DEFAULT_THETA = 10000.0
FULL, SLIDING = "full_attention", "sliding_attention"

# Architectures by ggml's mode. Their converters permute the weights where the two disagree.
_NORMAL = """arcee arctic baichuan bailingmoe chameleon chatglm cohere2 command-r deci deepseek
deepseek2 deepseek32 ernie4_5 ernie4_5-moe glm-dsa glm4 granite granitemoe internlm2 llada llama
llama-embed llama4 minicpm mistral3 mistral4 neo-bert olmo plm smollm3 xverse"""
_NEOX = """apertus bailingmoe2 bitnet codeshell cogvlm dbrx dots1 dream eurobert exaone exaone4
falcon falcon-h1 gemma gemma-embedding gemma2 gemma3 gemma3n gemma4 glm4moe gpt-oss gptneox grovemoe
hunyuan-dense hunyuan-moe jais2 jina-bert-v3 lfm2 lfm2moe llada-moe minicpm3 minimax-m2 modern-bert
nemotron nomic-bert nomic-bert-moe olmo2 olmoe openelm orion phi2 phi3 phimoe plamo plamo2 qwen
qwen2 qwen2moe qwen3 qwen3moe qwen3next seed_oss stablelm starcoder2"""
_MROPE = ("glm4", "glm4moe", "paddleocr", "qwen2vl")  # the first two only if they have sections
_IMROPE = ("qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe")
PAIRINGS = dict.fromkeys([*_NEOX.split(), *_MROPE, *_IMROPE], "half")
PAIRINGS |= dict.fromkeys(_NORMAL.split(), "interleaved")
_WITHOUT_ROPE = """arwkv7 bert bloom clip gpt2 jais jamba jina-bert-v2 kimi-linear mamba mamba2 mpt
nemotron_h nemotron_h_moe refact rwkv6 rwkv6qwen2 rwkv7 starcoder t5 t5encoder"""
_LATENT = ("deepseek2", "deepseek32", "glm-dsa", "minicpm3", "mistral4", "plm")

# What the sliding layers take from the full ones. Else they have theta 10000, and no scaling.
_SLIDING_SHARES = dict.fromkeys(
    ("gemma3", "gemma3n", "gemma4", "gemma-embedding", "modern-bert"), ""
)
_SLIDING_SHARES |= dict.fromkeys(
    ("gemma2", "gpt-oss", "llama4", "cohere2", "exaone4"), "theta scaling"
)
_SLIDING_SHARES |= {"olmo2": "theta"}
_ONLY_SLIDING_ROTATES = ("cohere2", "exaone4")
_KNOWN_KEYS = """dimension_count dimension_count_swa dimension_sections freq_base freq_base_swa
scale_linear scaling.type scaling.factor scaling.attn_factor scaling.original_context_length
scaling.finetuned scaling.yarn_log_multiplier scaling.yarn_attn_factor scaling.yarn_beta_fast
scaling.yarn_beta_slow"""


class Layer(NamedTuple):
    config: dict[str, Any]  # of a model of no known type
    keywords: dict[str, Any]
    factors: np.ndarray[Any, Any] | None  # that divide the frequencies
    gain: float  # on the amplitude


def is_gguf(config: Any) -> bool:
    if not isinstance(config, str | os.PathLike) or not os.path.isfile(config):
        return False
    with open(config, "rb") as stream:
        return stream.read(len(_MAGIC)) == _MAGIC


class Header:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        reader = _open(self.path)
        self._fields = reader.fields
        self.architecture = self._field("general.architecture")
        if not isinstance(self.architecture, str):
            raise ValueError(f"{path} names no architecture; of a split model, pass the first part")
        self._factors: dict[str, Any] = {}
        for part in (reader, *map(_open, self._other_parts())):
            tensors = (tensor for tensor in part.tensors if tensor.name in _FACTORS)
            self._factors |= {tensor.name: np.array(tensor.data, np.float64) for tensor in tensors}

    def _field(self, name: str) -> Any:
        return self._fields[name].contents() if name in self._fields else None

    def _get(self, *keys: str, default: Any = None) -> Any:
        """The first of the architecture's keys that the file has."""
        values = (self._field(f"{self.architecture}.{key}") for key in keys)
        return next((value for value in values if value is not None), default)

    def _other_parts(self) -> list[Path]:
        """The factors may lie in any part of a split model."""
        count = self._field("split.count") or 1
        name = re.fullmatch(r"(.*)-00001(-of-[0-9]{5}\.gguf)", self.path.name)
        if count > 1 and not name:
            raise ValueError(
                f"{self.path} is one of {count} parts, but is not named like the first"
            )
        numbers = range(2, count + 1)
        return [self.path.with_name(f"{name[1]}-{n:05}{name[2]}") for n in numbers] if name else []

    def layers(self, overrides: Mapping[str, Any]) -> dict[str | None, Layer | None]:
        """By layer type. The only key is None where all layers are alike."""
        self._check(overrides)
        name, full = self.architecture, self._layer(sliding=False)
        has_window = bool(self._get("attention.sliding_window"))
        if name in _ONLY_SLIDING_ROTATES and has_window:
            return {SLIDING: self._layer(sliding=True), FULL: None}
        has_own_keys = self._get("rope.freq_base_swa", "rope.dimension_count_swa") is not None
        if has_own_keys or (name in _SLIDING_SHARES and has_window):
            return {SLIDING: self._layer(sliding=True), FULL: full}
        return {None: full}

    def _check(self, overrides: Mapping[str, Any]) -> None:
        label = f"the architecture {self.architecture!r}"
        # These two turn RoPE off by a flag, and by having 40 layers.
        is_off = (
            self.architecture.startswith("granite") and self._get("rope.scaling.finetuned") is False
        )
        is_off |= self.architecture == "baichuan" and self._get("block_count") == 40
        if self.architecture in _WITHOUT_ROPE.split() or is_off:
            raise ValueError(f"{label} has no RoPE")
        if self.architecture not in PAIRINGS and "pairing" not in overrides:
            raise ValueError(
                f"{label} is unknown, and a GGUF file does not say how channels are paired: "
                'give pairing, "half" or "interleaved"'
            )
        prefix = f"{self.architecture}.rope."
        for key in self._fields:
            if key.startswith(prefix) and key.removeprefix(prefix) not in _KNOWN_KEYS.split():
                raise ValueError(f"{key} is {self._field(key)!r}, which ropekit does not read")

    def _layer(self, sliding: bool) -> Layer:
        def get(key: str, default: Any) -> Any:
            return self._get(*[f"{key}_swa"] * sliding, key, default=default)

        heads = np.max(self._get("attention.head_count", default=0))  # hybrids list one per layer
        size = get(
            "attention.key_length", int(self._get("embedding_length", default=0) // max(heads, 1))
        )
        width = get("rope.dimension_count", size)
        shares = _SLIDING_SHARES.get(self.architecture, "") if sliding else "theta scaling"
        theta = self._get("rope.freq_base") if "theta" in shares else None
        theta = self._get("rope.freq_base_swa", default=theta) if sliding else theta
        config = {"rope_theta": theta or _DEFAULT_THETA}
        config["max_position_embeddings"] = self._get("context_length")
        keywords: dict[str, Any] = {"pairing": PAIRINGS.get(self.architecture)}
        if self.architecture in _LATENT:
            size = self._get("attention.key_length_mla", default=size)
            config |= {"qk_rope_head_dim": width, "qk_nope_head_dim": size - width}
        else:
            config |= {"head_dim": size}
            keywords |= {"rotary_dim": width}
        if any(sections := self._get("rope.dimension_sections", default=[])):
            keywords |= {"pairing": "half", "axes": self._axes(sections, width // 2)}
        if "scaling" not in shares:
            return Layer(config, keywords, None, 1.0)

        gain = self._get("rope.scaling.attn_factor", default=1.0)
        if _FACTORS[1] in self._factors:
            short, long = (self._factors.get(name) for name in _FACTORS[1:])
            scaling = {"rope_type": "longrope", "short_factor": short, "long_factor": long}
            scaling |= {"attention_factor": gain, **self._trained_length()}
            return Layer(config | {"rope_scaling": scaling}, keywords, None, 1.0)
        config["rope_scaling"] = self._scaling()
        return Layer(config, keywords, self._factors.get(_FACTORS[0]), gain)

    def _trained_length(self) -> dict[str, Any]:
        length = self._get("rope.scaling.original_context_length", "context_length")
        return {"original_max_position_embeddings": length}

    def _scaling(self) -> dict[str, Any] | None:
        kind = self._get("rope.scaling.type", default="linear")
        factor = self._get("rope.scaling.factor", "rope.scale_linear") or 1.0
        if kind == "none" or (kind == "linear" and factor == 1):
            return None
        if kind == "linear":
            return {"rope_type": kind, "factor": factor}
        if kind != "yarn":
            raise ValueError(f"rope.scaling.type is {kind!r}, and the file has no factors for it")
        scaling = {"rope_type": kind, "factor": factor, **self._trained_length()}
        for key in ("beta_fast", "beta_slow", "attention_factor"):
            scaling[key] = self._get(f"rope.scaling.yarn_{key.replace('attention', 'attn')}")
        if multiplier := self._get("rope.scaling.yarn_log_multiplier"):
            is_latent = self.architecture in _LATENT  # whose files hold a tenth of it
            all_dim = float(f"{multiplier * (10 if is_latent else 1):.6g}")
            scaling |= {"mscale": all_dim if is_latent else 1.0, "mscale_all_dim": all_dim}
        return {key: value for key, value in scaling.items() if value is not None}

    def _axes(self, sections: list[int], pairs: int) -> list[int]:
        if (
            self.architecture not in (*_MROPE, *_IMROPE)
            or sum(sections[:3]) != pairs
            or any(sections[3:])
        ):
            raise ValueError(
                f"rope.dimension_sections is {sections}, but ropekit reads only three sections "
                f"that add up to the {pairs} pairs, in an architecture that it knows to have them"
            )
        if self.architecture in _IMROPE:
            return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]
        return [axis for axis, count in enumerate(sections) for _ in range(count)]


def _open(path: Path) -> Any:
    """The reader maps the file, and so reads no weights."""
    try:
        gguf = importlib.import_module("gguf")
    except ImportError:
        raise ValueError(
            f"{path} is a GGUF file, which needs: pip install 'ropekit[gguf]'"
        ) from None
    try:
        return gguf.GGUFReader(path)
    except (ValueError, LookupError, OverflowError) as error:
        raise ValueError(
            f"{path} is cut short, or is no GGUF file that `gguf` reads ({error})"
        ) from None


def describe(path: Any, overrides: Mapping[str, Any], describe_config: Any) -> dict[str, Any]:
    """What ``describe_config`` gives for a config.json."""
    header, groups = Header(path), []
    try:
        for layer_type, layer in header.layers(overrides).items():
            group = {"layers": None, "layers_without_rope": None, "settings": None}
            if layer:
                group = _describe_layer(layer, overrides, describe_config)
            groups.append(group | {"layer_type": layer_type})
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return {
        "model_type": header.architecture,
        "needs_layer_type": len({group.get("spec") for group in groups}) > 1,
        "layer_types": groups,
        "ignored_keys": [],
    }


def _describe_layer(layer: Layer, overrides: Mapping[str, Any], describe_config: Any) -> Any:
    keywords = layer.keywords | dict(overrides)
    (group,) = describe_config(layer.config, **keywords)["layer_types"]
    if (layer.factors is None and layer.gain == 1) or {"scaling", "inv_freq"} & set(overrides):
        return group
    factors = np.ones(len(group["frequencies"])) if layer.factors is None else layer.factors
    if factors.shape != (len(group["frequencies"]),) or not (factors > 0).all():
        raise ValueError(f"{_FACTORS[0]} must hold {len(group['frequencies'])} positive factors")
    keywords.pop("theta", None)
    keywords["inv_freq"] = np.where(factors < _STILL, group["frequencies"] / factors, 0)
    keywords.setdefault("attention_factor", layer.gain * group["attention_factor"])
    return describe_config(layer.config, **keywords)["layer_types"][0]


def spec_of(description: Mapping[str, Any], layer_type: str | None) -> str:
    """The stored form of one layer type's Rope."""
    specs = {group["layer_type"] or FULL: group.get("spec") for group in description["layer_types"]}
    choices = ", ".join(f'"{name}"' + " (no RoPE)" * (not spec) for name, spec in specs.items())
    if layer_type is None and description["needs_layer_type"]:
        raise ValueError(
            f"layer_type is required, since the layers differ in their RoPE: {choices}"
        )
    if not (spec := specs.get(layer_type or FULL)):
        raise ValueError(
            f"layer_type must be one with a RoPE, of {choices}, but got {layer_type!r}"
        )
    return str(spec)
