"""What is read from the source of image and video models, and not found by probing.

For each family: how its positions are made, and how to get the tables of a small grid from its own
code. tests/python/test_grid_models.py checks the positions too, so `positions` here must follow the
sentence beside it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

FRAMES, ROWS, COLUMNS = 2, 4, 6


@dataclass(frozen=True)
class Family:
    sentence: str
    positions: Callable[[Any], torch.Tensor]  # [axes, tokens], from the model's config
    tables: Callable[[Any, torch.Tensor], Any]  # from the model and those positions


def grid(*sizes: int) -> torch.Tensor:
    return torch.cartesian_prod(*(torch.arange(float(size)) for size in sizes)).T


def _embedder(model: Any) -> Any:
    names = ("pos_embed", "rope", "pe_embedder", "rope_embedder", "rotary_emb")
    return next(getattr(model, name) for name in names if hasattr(model, name))


def _ids(config: Any) -> torch.Tensor:
    """Unrelated ids on as many axes as the model has."""
    keys = ("axes_dims_rope", "axes_dims", "axes_dim_rope", "axes_dim")
    axes = len(next(config[key] for key in keys if key in config))
    return torch.randint(30, (axes, 24), generator=torch.Generator().manual_seed(0)).float()


def _latent(model: Any, *sizes: int) -> Any:
    patch = model.config.patch_size
    if isinstance(patch, int):
        patch = (model.config.get("patch_size_t") or 1, patch, patch)
    shape = (size * step for size, step in zip(sizes, patch[-len(sizes) :], strict=True))
    return _embedder(model)(torch.zeros(1, 1, *shape))


def _embeddings() -> Any:
    import diffusers.models.embeddings

    return diffusers.models.embeddings


def _lumina(model: Any, positions: torch.Tensor) -> Any:
    return _embedder(model)._get_freqs_cis(positions.T[None].long())


def _cogvideox(model: Any, _: torch.Tensor) -> Any:
    size, crop = model.config.attention_head_dim, ((0, 0), (ROWS, COLUMNS))
    return _embeddings().get_3d_rotary_pos_embed(size, crop, (ROWS, COLUMNS), FRAMES)


def _hunyuan_dit(model: Any, _: torch.Tensor) -> Any:
    size, crop = model.config.attention_head_dim, ((0, 0), (ROWS, COLUMNS))
    return _embeddings().get_2d_rotary_pos_embed(size, crop, (ROWS, COLUMNS), output_type="pt")


def _cogview4(config: Any) -> torch.Tensor:
    return (
        grid(ROWS, COLUMNS)
        * torch.tensor(config.rope_axes_dim)[:, None]
        // torch.tensor([[ROWS], [COLUMNS]])
    )


_FLUX = "the pipeline's ids: (0, row, column) for a patch, and 0 on every axis for a text token"
_CAPTION = (
    "(index, 0, 0) for a text token, and (a number past the text's, row, column) for a patch, as "
    "the model makes its ids"
)
_VIDEO = "(frame, row, column) of each patch"
_FAMILIES = {
    "FluxTransformer2DModel FluxControlNetModel ChromaTransformer2DModel BriaTransformer2DModel "
    "BriaFiboTransformer2DModel": Family(_FLUX, _ids, lambda m, p: _embedder(m)(p.T)),
    "HiDreamImageTransformer2DModel": Family(_FLUX, _ids, lambda m, p: _embedder(m)(p.T[None])),
    "Flux2Transformer2DModel Flux3Transformer2DModel LongCatImageTransformer2DModel "
    "OvisImageTransformer2DModel Krea2Transformer2DModel": Family(
        "the pipeline's text and image ids, transposed to one row per axis",
        _ids,
        lambda m, p: _embedder(m)(p.T),
    ),
    "Lumina2Transformer2DModel": Family(_CAPTION, _ids, _lumina),
    "ZImageTransformer2DModel": Family(_CAPTION, _ids, lambda m, p: _embedder(m)(p.T.long())[None]),
    "QwenImageTransformer2DModel QwenImageControlNetModel": Family(
        "(frame, row - ceil(rows / 2), column - ceil(columns / 2)) of each patch. Text counts on "
        "every axis from max(rows, columns) // 2",
        lambda _: grid(FRAMES, 3, COLUMNS) - torch.tensor([[0], [2], [COLUMNS // 2]]),
        lambda m, _: _embedder(m)([(FRAMES, 3, COLUMNS)], max_txt_seq_len=1, device="cpu"),
    ),
    "WanTransformer3DModel WanVACETransformer3DModel WanAnimateTransformer3DModel "
    "SkyReelsV2Transformer3DModel HunyuanVideoTransformer3DModel HunyuanVideo15Transformer3DModel "
    "MotifVideoTransformer3DModel": Family(
        f"{_VIDEO}. Text is not rotated",
        lambda _: grid(FRAMES, ROWS, COLUMNS),
        lambda m, _: _latent(m, FRAMES, ROWS, COLUMNS),
    ),
    "CosmosTransformer3DModel": Family(
        f"{_VIDEO}. With an fps, the frame is multiplied by 24 / fps",
        lambda _: grid(FRAMES, ROWS, COLUMNS),
        lambda m, _: _latent(m, FRAMES, ROWS, COLUMNS),
    ),
    "CogVideoXTransformer3DModel ConsisIDTransformer3DModel EasyAnimateTransformer3DModel": Family(
        f"{_VIDEO}. Away from the trained size, the pipeline may stretch rows and columns to "
        "fractions of it. Text is not rotated",
        lambda _: grid(FRAMES, ROWS, COLUMNS),
        _cogvideox,
    ),
    "HunyuanImageTransformer2DModel GlmImageTransformer2DModel": Family(
        "(row, column) of each patch. Text is not rotated",
        lambda _: grid(ROWS, COLUMNS),
        lambda m, _: _latent(m, ROWS, COLUMNS),
    ),
    "CogView4Transformer2DModel": Family(
        "(row * rope_axes_dim[0] // rows, column * rope_axes_dim[1] // columns) of each patch. "
        "Text is not rotated",
        _cogview4,
        lambda m, _: _latent(m, ROWS, COLUMNS),
    ),
    "HunyuanDiT2DModel": Family(
        "(column, row) of each patch, which the pipeline stretches to the trained size",
        lambda _: grid(ROWS, COLUMNS).flip(0),
        _hunyuan_dit,
    ),
    "Kandinsky5Transformer3DModel": Family(
        f"{_VIDEO}, divided by the pipeline's scale_factor. Text has a RoPE of its own",
        lambda _: grid(FRAMES, ROWS, COLUMNS),
        lambda m, _: m.visual_rope_embeddings(
            (1, FRAMES, ROWS, COLUMNS), [torch.arange(n) for n in (FRAMES, ROWS, COLUMNS)]
        ).flatten(1, 3),
    ),
}
DIFFUSERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}

# The keys that a diffusers class may have for each setting.
DIFFUSERS_KEYS = {
    "widths": ("axes_dims_rope", "rope_axes_dim", "axes_dims", "axes_dim_rope"),
    "head_dim": ("attention_head_dim",),
    "theta": ("rope_theta",),
    "ntk_scales": ("rope_scale",),
}
NEEDS = {"use_rotary_positional_embeddings": True}
# Settings that a class's defaults lack, or that contradict each other there.
COMPLETIONS: dict[str, dict[str, Any]] = {
    "HiDreamImageTransformer2DModel": {
        "axes_dims_rope": (64, 32, 32),
        "patch_size": 2,
        "caption_channels": [8, 8],
        "llama_layers": [0, 0],
    },
    "Krea2Transformer2DModel": {"text_num_attention_heads": 1, "text_num_key_value_heads": 1},
    "WanVACETransformer3DModel": {"vace_layers": [0]},
    "EasyAnimateTransformer3DModel": {"in_channels": 4, "out_channels": 4, "patch_size": 2},
    "HunyuanDiT2DModel": {"in_channels": 4, "patch_size": 2, "hidden_size": 88},
}
_PER_HEAD = "each head has its own frequencies, which needs tables per head and apply"
REFUSED = {
    "LTXVideoTransformer3DModel": _PER_HEAD,
    "LTX2VideoTransformer3DModel": _PER_HEAD,
    "MochiTransformer3DModel": "its frequencies are learned weights, so the config lacks them",
}
NO_ROPE = "it has no RoPE"


def _tower_ids(_: Any) -> torch.Tensor:
    return grid(ROWS, COLUMNS)


def _tower_tables(rotary: Any, positions: torch.Tensor) -> Any:
    ids = positions.T.long()
    return rotary(torch.zeros(1), ids[None] if "Gemma4" in type(rotary).__name__ else ids)


TOWER = Family(
    "the position ids that the tower passes to its rotary embedding, with one row per axis",
    _tower_ids,
    _tower_tables,
)
_MERGED = Family(
    "(row, column) of each patch. The patches come in squares of spatial_merge_size",
    _tower_ids,
    _tower_tables,
)
_DINOV3 = Family(
    "2 pi times the (row, column) of each patch's centre, on a scale from -1 to 1. The class and "
    "register tokens are not rotated",
    lambda _: math.tau * (2 * (grid(ROWS, COLUMNS) + 0.5) / torch.tensor([[ROWS], [COLUMNS]]) - 1),
    lambda rotary, _: rotary.eval()(
        torch.zeros(1, 1, ROWS * rotary.config.patch_size, COLUMNS * rotary.config.patch_size)
    ),
)


def _llama4_positions(config: Any) -> torch.Tensor:
    side = config.image_size // config.patch_size
    return torch.cat([grid(side, side).flip(0) + 1, torch.zeros(2, 1)], dim=1)


TOWERS = {
    **dict.fromkeys(
        [
            "qwen2_vl_vision",
            "qwen2_5_vl_vision",
            "qwen3_vl_vision",
            "qwen3_vl_moe_vision",
            "qwen3_5_vision",
            "qwen3_5_moe_vision",
            "qwen2_5_omni_vision_encoder",
            "qwen3_omni_moe_vision_encoder",
            "glm4v_vision",
            "glm4v_moe_vision",
            "glm_ocr_vision",
            "ernie4_5_vl_moe_vision",
        ],
        _MERGED,
    ),
    "pixtral": Family("(row, column) of each patch", _tower_ids, _tower_tables),
    "minimax_m3_vl_vision": Family(
        f"{_VIDEO}. The patches come in squares of spatial_merge_size",
        lambda _: grid(FRAMES, ROWS, COLUMNS),
        _tower_tables,
    ),
    "gemma4_vision": Family("(column, row) of each patch", _tower_ids, _tower_tables),
    "step3p5_vision": Family(  # its rotary embedding takes (row, column), and swaps them
        "(column, row) of each patch", _tower_ids, lambda m, p: _tower_tables(m, p.flip(0))
    ),
    "dinov3_vit": _DINOV3,
    "eomt_dinov3": _DINOV3,
    "llama4_vision_model": Family(
        "(column + 1, row + 1) of each patch, and (0, 0) for the class token, which comes last",
        _llama4_positions,
        lambda rotary, _: rotary(torch.zeros(1)),
    ),
}
