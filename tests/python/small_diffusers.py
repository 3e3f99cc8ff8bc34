"""Small diffusers transformers with random weights, and inputs for them.

Each has two heads of 32 channels, four latent channels, and five tokens of text that is 16 wide.
"""

import inspect

import diffusers
import torch
from small_models import sharpen

AXES = (8, 12, 12)


def each(value, names):
    return dict.fromkeys(names.split(), value)


# Applied to whichever of these settings a class has.
SMALL = {
    **each(1, "num_layers num_single_layers num_refiner_layers num_hidden_layers n_layers depth"),
    **each(1, "n_refiner_layers num_text_blocks num_visual_blocks dit_depth mmdit_layers"),
    **each(1, "approximator_layers num_layerwise_text_blocks num_refiner_text_blocks"),
    **each(2, "num_attention_heads num_key_value_heads num_kv_heads num_heads n_heads n_kv_heads"),
    **each(2, "dit_heads audio_num_attention_heads num_key_value_attention_heads num_experts"),
    **each(2, "text_num_attention_heads text_num_key_value_heads num_cross_attention_heads"),
    **each(32, "attention_head_dim head_dim audio_attention_head_dim cross_attention_head_dim"),
    **each(64, "hidden_size dim model_dim dit_dim embed_dim cross_attention_dim"),
    **each(64, "audio_cross_attention_dim"),
    **each(4, "in_channels out_channels audio_in_channels audio_out_channels io_channels"),
    **each(4, "in_visual_dim out_visual_dim latent_dim cond_in_channels"),
    **each(16, "joint_attention_dim pooled_projection_dim text_dim text_embed_dim cap_feat_dim"),
    **each(16, "caption_channels text_encoder_dim text_in_dim context_in_dim dit_text_dim"),
    **each(16, "in_text_dim in_text_dim2 text_embed_2_dim image_embed_dim llm_features_dim"),
    **each(16, "cond_token_dim global_cond_dim condition_dim text_emb_dim text_hidden_dim"),
    **each(16, "ffn_dim ff_dim intermediate_size ffn_hidden_size ff_inner_dim multiple_of"),
    **each(16, "freq_dim time_embed_dim time_dim time_embed_hidden_dim adaln_lora_dim adaln_dim"),
    **each(16, "approximator_hidden_dim text_intermediate_size moe_intermediate_dim"),
    **each(16, "prior_vq_quantizer_codebook_size vocab_size rope_max_seq_len"),
    **each(AXES, "axes_dims_rope rope_axes_dim axes_dims rope_dim rope_dim_list axes_dim_rope"),
}

R = torch.randn
IMAGE, VIDEO, TOKENS = (2, 4, 4, 6), (2, 4, 3, 4, 6), (2, 12, 4)


def mask(length=5):
    return torch.ones(2, length, dtype=torch.bool)


def ids(count, axes=3):
    return torch.randint(5, (count, axes)).float()


def tables(rows, width=32):
    angles = (R(rows, width // 2) * 3).repeat_interleave(2, -1)
    return angles.cos(), angles.sin()


# Given to a `forward` that has a parameter of this name.
INPUTS = {
    "encoder_hidden_states": lambda: R(2, 5, 16),
    "encoder_attention_mask": mask,
    "pooled_projections": lambda: R(2, 16),
    **each(lambda: torch.rand(2), "timestep timesteps"),
    "img_ids": lambda: ids(12),
    "txt_ids": lambda: ids(5),
    **each(lambda: torch.full((2, 2), 8.0), "original_size target_size crop_coords"),
}
LTX = {"num_frames": 2, "height": 2, "width": 3}
AUDIO = {"audio_num_frames": 3}
NO_GUIDANCE = {"guidance_embeds": False}
COGVIDEO = {"use_rotary_positional_embeddings": True, "max_text_seq_length": 5}
COGVIDEO |= {"sample_height": 4, "sample_width": 6, "sample_frames": 9}


def four_axes():
    return {"img_ids": ids(12, 4), "txt_ids": ids(5, 4)}


def ltx2():
    audio = {"audio_hidden_states": R(2, 3, 4), "audio_encoder_hidden_states": R(2, 5, 16)}
    return {**LTX, **AUDIO, **audio}


def minimax(kinds):
    """Twelve tokens of image, five of text, and maybe three of audio."""
    counts = dict(zip(kinds, (12, 5, 3), strict=False))
    total = sum(counts.values())
    indices = torch.arange(total).split(list(counts.values()))
    return {
        **{f"{kind}_indices": each for kind, each in zip(kinds, indices, strict=True)},
        **each(torch.zeros(total, dtype=torch.long), "timestep_indices token_tags"),
        "timestep": torch.rand(1),
        "position_ids": ids(total),
    }


# For each class: the shape of its latents, its own settings, and its own inputs.
CLASSES = {
    "AceStepTransformer1DModel": (
        TOKENS,
        {"in_channels": 12, "audio_acoustic_hidden_dim": 4},
        lambda: {
            "timestep_r": torch.rand(2),
            "encoder_hidden_states": R(2, 5, 64),
            "context_latents": R(2, 12, 8),
        },
    ),
    "BriaTransformer2DModel": (TOKENS, {}, dict),
    "BriaFiboTransformer2DModel": (TOKENS, {}, lambda: {"text_encoder_layers": [R(2, 5, 16)] * 2}),
    "BriaFibo2Transformer2DModel": (
        IMAGE,
        {"injection_layer_ids": (0,), "perceiver_num_layers": 1},
        lambda: {"encoder_hidden_states": R(2, 2, 5, 16)},
    ),
    "ChromaTransformer2DModel": (TOKENS, {}, dict),
    "ChronoEditTransformer3DModel": (VIDEO, {}, dict),
    "CogVideoXTransformer3DModel": (
        (2, 3, 4, 4, 6),
        COGVIDEO,
        lambda: {"image_rotary_emb": tables(18)},
    ),
    "CogView4Transformer2DModel": (IMAGE, {"rope_axes_dim": (16, 16)}, dict),
    "ConsisIDTransformer3DModel": (
        (2, 3, 4, 4, 6),
        COGVIDEO,
        lambda: {"image_rotary_emb": tables(18)},
    ),
    "CosmosTransformer3DModel": (
        VIDEO,
        {"concat_padding_mask": False, "max_size": (4, 8, 8)},
        dict,
    ),
    "EasyAnimateTransformer3DModel": (
        VIDEO,
        {"patch_size": 2, "sample_height": 4, "sample_width": 6},
        dict,
    ),
    "ErnieImageTransformer2DModel": (
        IMAGE,
        {},
        lambda: {"text_bth": R(2, 5, 16), "text_lens": torch.tensor([5, 4])},
    ),
    "FluxTransformer2DModel": (TOKENS, {}, dict),
    "Flux2Transformer2DModel": (TOKENS, {"axes_dims_rope": (8,) * 4, **NO_GUIDANCE}, four_axes),
    "Flux3Transformer2DModel": (TOKENS, {"axes_dims_rope": (8,) * 4}, four_axes),
    "GlmImageTransformer2DModel": (
        IMAGE,
        {},
        lambda: {
            "prior_token_id": torch.randint(16, (2, 6)),
            "prior_token_drop": torch.zeros(2, 6, dtype=torch.bool),
        },
    ),
    "HeliosTransformer3DModel": (VIDEO, {}, dict),
    "HiDreamImageTransformer2DModel": (
        (2, 4, 6, 6),
        {
            "patch_size": 2,
            "caption_channels": [16, 16],
            "llama_layers": [0, 1],
            "max_resolution": (6, 6),
        },
        lambda: {
            "encoder_hidden_states_t5": R(2, 5, 16),
            "encoder_hidden_states_llama3": R(2, 2, 5, 16),
            "pooled_embeds": R(2, 16),
            "img_ids": None,
        },
    ),
    "HunyuanDiT2DModel": (
        IMAGE,
        {
            "patch_size": 2,
            "cross_attention_dim": 16,
            "cross_attention_dim_t5": 16,
            "text_len": 5,
            "text_len_t5": 5,
            "use_style_cond_and_image_meta_size": False,
        },
        lambda: {
            **each(mask(), "text_embedding_mask text_embedding_mask_t5"),
            "encoder_hidden_states_t5": R(2, 5, 16),
            "image_rotary_emb": tables(6),
        },
    ),
    "HunyuanImageTransformer2DModel": (
        IMAGE,
        {"rope_axes_dim": (16, 16), "text_embed_2_dim": None},
        dict,
    ),
    "HunyuanVideoTransformer3DModel": (VIDEO, NO_GUIDANCE, dict),
    "HunyuanVideo15Transformer3DModel": (
        VIDEO,
        {},
        lambda: {
            **each(R(2, 5, 16), "encoder_hidden_states_2 image_embeds"),
            "encoder_attention_mask_2": mask(),
        },
    ),
    "HunyuanVideoFramepackTransformer3DModel": (
        VIDEO,
        {**NO_GUIDANCE, "has_clean_x_embedder": True, "has_image_proj": True},
        lambda: {
            "image_embeds": R(2, 5, 1152),
            "indices_latents": torch.arange(3),
            **each(R(2, 4, 4, 4, 6), "latents_clean latents_history_2x latents_history_4x"),
            **each(torch.arange(4), "indices_latents_clean indices_latents_history_2x"),
            "indices_latents_history_4x": torch.arange(4),
        },
    ),
    **dict.fromkeys(
        ("Ideogram4Transformer2DModel", "Ideogram46Transformer2DModel"),
        (
            TOKENS,
            {"mrope_section": (6, 5, 5)},
            lambda: {
                "encoder_hidden_states": R(2, 12, 16),
                "position_ids": torch.randint(5, (2, 12, 3)),
                "segment_ids": torch.ones(2, 12, dtype=torch.long),
                "indicator": torch.tensor([[3] * 5 + [2] * 7] * 2),
            },
        ),
    ),
    "JoyImageEditTransformer3DModel": (VIDEO, {}, dict),
    "JoyImageEditPlusTransformer3DModel": (
        (2, 6, 4, 1, 2, 2),
        {},
        lambda: {"shape_list": [[(1, 2, 3)]] * 2},
    ),
    "Kandinsky6Transformer3DModel": (
        (2, 3, 4, 6, 4),
        {"visual_cond": False, "in_audio_dim": 4, "out_audio_dim": 4},
        lambda: {"audio_hidden_states": R(2, 3, 4)},
    ),
    "Krea2Transformer2DModel": (
        TOKENS,
        {"num_text_layers": 2},
        lambda: {"encoder_hidden_states": R(2, 5, 2, 16), "position_ids": ids(17)},
    ),
    "LongCatAudioDiTTransformer": (TOKENS, {}, lambda: {"attention_mask": mask(12)}),
    "LongCatImageTransformer2DModel": (TOKENS, {}, dict),
    "LTXVideoTransformer3DModel": (TOKENS, {}, lambda: LTX),
    "LTX2VideoTransformer3DModel": (TOKENS, {}, ltx2),
    "LTX2VideoTransformer3DModel-split": (TOKENS, {"rope_type": "split"}, ltx2),
    "Lumina2Transformer2DModel": (IMAGE, {}, dict),
    "LuminaNextDiT2DModel": (
        IMAGE,
        {"cross_attention_dim": 16},
        lambda: {
            "encoder_mask": mask(),
            "cross_attention_kwargs": {},
            "image_rotary_emb": torch.polar(torch.ones(4, 4, 16), R(4, 4, 16)),
        },
    ),
    "MiniMaxH3Transformer3DModel": (
        (2, 12, 16),
        {"rope_freq_dim": 4},
        lambda: {**minimax(["video", "text", "audio"]), "audio_hidden_states": R(2, 3, 4)},
    ),
    "MiniMaxH3ImageTransformer2DModel": (
        (2, 12, 16),
        {"rope_freq_dim": 4},
        lambda: {**minimax(["image", "text"]), "pdd_step_index": 0},
    ),
    "MiniMaxMusic3Transformer1DModel": (
        (2, 4, 12),
        {"rotary_dim": 16},
        lambda: {"encoder_hidden_states": R(2, 12, 16)},
    ),
    "MochiTransformer3DModel": (VIDEO, {"num_layers": 2}, dict),
    "MotifVideoTransformer3DModel": (VIDEO, {"image_embed_dim": None}, dict),
    "NucleusMoEImageTransformer2DModel": (TOKENS, {}, lambda: {"img_shapes": [(1, 3, 4)] * 2}),
    "OmniGenTransformer2DModel": (
        IMAGE,
        {
            "pad_token_id": 0,
            "pos_embed_max_size": 8,
            "rope_scaling": each([1.0] * 16, "short_factor long_factor"),
        },
        lambda: {
            "input_ids": torch.randint(16, (2, 5)),
            "input_img_latents": [],
            "input_image_sizes": {},
            "attention_mask": torch.ones(2, 12, 12),
            "position_ids": torch.arange(12).repeat(2, 1),
        },
    ),
    "OvisImageTransformer2DModel": (TOKENS, {}, dict),
    "PAN2Transformer3DModel": (VIDEO, {}, dict),
    "PRXTransformer2DModel": (IMAGE, {"axes_dim": [16, 16]}, dict),
    "QwenImageTransformer2DModel": (TOKENS, {}, lambda: {"img_shapes": [(1, 3, 4)] * 2}),
    "QwenImage21Transformer2DModel": (
        (2, 16, 4),
        {},
        lambda: {
            "img_shapes": [[(1, 4, 4)]] * 2,
            "img_mask": torch.tensor([[False] * 5 + [True] * 4] * 2),
        },
    ),
    "SanaVideoTransformer3DModel": (VIDEO, {}, dict),
    "SanaWMLTX2RefinerTransformer3DModel": (
        TOKENS,
        {},
        lambda: {
            "timestep": torch.rand(2, 12),
            "video_rotary_emb": tuple(each.expand(2, -1, -1) for each in tables(12, 64)),
        },
    ),
    "SkyReelsV2Transformer3DModel": (VIDEO, {}, dict),
    "StableAudioDiTModel": (
        (2, 4, 11),
        each(16, "global_states_input_dim cross_attention_input_dim"),
        lambda: {
            "global_hidden_states": R(2, 1, 16),
            "rotary_embedding": tables(12, 16),
            "encoder_attention_mask": None,
        },
    ),
    "StableAudio3DiTModel": ((2, 4, 12), {}, lambda: {"global_hidden_states": R(2, 16)}),
    "WanTransformer3DModel": (VIDEO, {}, dict),
    "WanVACETransformer3DModel": (
        VIDEO,
        {"vace_layers": [0], "vace_in_channels": 4},
        lambda: {"control_hidden_states": R(VIDEO)},
    ),
    "ZImageTransformer2DModel": (
        IMAGE,
        {},
        lambda: {"x": list(R(2, 4, 1, 4, 6)), "t": torch.rand(2), "cap_feats": list(R(2, 5, 16))},
    ),
}


def small_transformer(name, device="cpu", dtype=torch.float32):
    """The model and its inputs."""
    shape, settings, own_inputs = CLASSES[name]
    cls = getattr(diffusers, name.partition("-")[0])
    known = inspect.signature(cls.__init__).parameters
    torch.manual_seed(0)
    model = cls(**{key: value for key, value in SMALL.items() if key in known} | settings).eval()
    with torch.no_grad():  # some start as zeros or as uninitialised memory
        for weight in model.parameters():
            weight.normal_(std=weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.3)
    sharpen(model)
    makers = {"hidden_states": lambda: R(shape), **INPUTS}
    taken = inspect.signature(cls.forward).parameters
    inputs = {key: make() for key, make in makers.items() if key in taken} | own_inputs()

    def moved(key, value):
        if isinstance(value, (list, tuple)):
            return type(value)(moved(key, each) for each in value)
        if not isinstance(value, torch.Tensor):
            return value
        is_data = value.is_floating_point() and "rotary" not in key
        return value.to(device, dtype if is_data else value.dtype)

    torch.nn.Module.to(model, device, dtype)
    return model, {key: moved(key, value) for key, value in inputs.items()}
