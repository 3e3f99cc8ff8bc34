"""Each scheme of several position axes, against the code of the models that use it."""

import importlib
import math

import numpy as np
import pytest
import reference

from ropekit import Rope

torch = pytest.importorskip("torch")


def modeling(name):
    pytest.importorskip("transformers")
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def diffusers(name):
    return pytest.importorskip(f"diffusers.models.{name}", exc_type=ImportError)


def data(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape)))


def grid(*ranges):
    """[axes, tokens], with the last axis moving fastest."""
    return torch.cartesian_prod(*map(torch.as_tensor, ranges)).T


def assert_rotates_to(expected, rope, x, positions, layout, device):
    y = rope(x.to(device), positions=positions.to(device), layout=layout)
    # The references compute their angles in float32.
    torch.testing.assert_close(y.cpu(), expected.float(), rtol=0, atol=2e-5)


IMAGE = grid(range(2), range(3), range(5))


@pytest.mark.parametrize(
    ("name", "config_class", "rotary_class", "parameters"),
    [
        ("qwen2_vl", "Qwen2VLTextConfig", "Qwen2VLRotaryEmbedding", {}),
        ("qwen3_vl", "Qwen3VLTextConfig", "Qwen3VLTextRotaryEmbedding", {}),
        ("qwen3_5", "Qwen3_5TextConfig", "Qwen3_5TextRotaryEmbedding", {}),
        ("glm4v", "Glm4vTextConfig", "Glm4vTextRotaryEmbedding", {"partial_rotary_factor": 0.5}),
        (
            "qwen2_vl",
            "Qwen2VLTextConfig",
            "Qwen2VLRotaryEmbedding",
            {"rope_type": "yarn", "factor": 4.0, "mrope_section": [8, 40, 16]},
        ),
    ],
)
def test_language_models_on_image_positions(name, config_class, rotary_class, parameters, device):
    module = modeling(name)
    config = getattr(module, config_class)(rope_parameters={"rope_type": "default"} | parameters)
    rope = Rope.from_config(config)
    positions = torch.stack([IMAGE + 1, IMAGE.flip(1) + 9], dim=1)
    q, k = data(2, 4, 30, rope.head_dim), data(2, 2, 30, rope.head_dim)
    expected = module.apply_rotary_pos_emb(
        q, k, *getattr(module, rotary_class)(config)(q, positions)
    )
    actual = rope(q.to(device), k.to(device), positions=positions.to(device), layout="bhsd")
    torch.testing.assert_close([y.cpu() for y in actual], list(expected), rtol=0, atol=2e-5)


def test_the_qwen_vl_vision_tower_pairs_halves_of_the_whole_head(device):
    module, x, positions = modeling("qwen2_vl"), data(15, 2, 80), IMAGE[1:, :15]
    tables = module.Qwen2VLVisionRotaryEmbedding(module.Qwen2VLVisionConfig())(x, positions.T)
    expected, _ = module.apply_rotary_pos_emb_vision(x, x, *tables)
    assert_rotates_to(expected, Rope.axial((40, 40), pairing="half"), x, positions, "thd", device)


def test_gemma_4_vision_pairs_halves_of_each_block(device):
    module, x, positions = modeling("gemma4"), data(1, 15, 2, 64), IMAGE[1:, None, :15]
    ids = positions.permute(1, 2, 0)
    tables = module.Gemma4VisionRotaryEmbedding(module.Gemma4VisionConfig())(x, ids)
    expected = module.apply_multidimensional_rope(x, *tables, ids)
    rope = Rope.axial((32, 32), theta=100, pairing="half", blocks=2)
    assert_rotates_to(expected, rope, x, positions, "bshd", device)


def test_dinov3_has_fractional_positions(device):
    module, x = modeling("dinov3_vit"), data(1, 2, 15, 64)
    # The class's name depends on the release of transformers.
    (kind,) = (x for name, x in vars(module).items() if name.startswith("DINOv3ViTRo"))
    embedding = kind(module.DINOv3ViTConfig()).eval()
    expected, _ = module.apply_rotary_pos_emb(x, x, *embedding(torch.zeros(1, 3, 3 * 16, 5 * 16)))
    centres = grid(*((2 * np.arange(count) + 1) / count - 1 for count in (3, 5)))
    rope = Rope.axial((32, 32), theta=100, pairing="half")
    assert_rotates_to(expected, rope, x, 2 * math.pi * centres[:, None], "bhsd", device)


def test_flux(device):
    x, widths = data(2, 30, 3, 128), [16, 56, 56]
    tables = diffusers("transformers.transformer_flux").FluxPosEmbed(10000, widths)(IMAGE.T)
    expected = diffusers("embeddings").apply_rotary_emb(x, tables, sequence_dim=1)
    assert_rotates_to(expected, Rope.axial(widths), x, IMAGE[:, None], "bshd", device)


def test_wan(device):
    x = data(2, 30, 3, 128)
    embedding = diffusers("transformers.transformer_wan").WanRotaryPosEmbed(128, (1, 2, 2), 32)
    tables = [table[0, :, 0] for table in embedding(torch.zeros(1, 1, 2, 6, 10))]
    expected = diffusers("embeddings").apply_rotary_emb(x, tables, sequence_dim=1)
    assert_rotates_to(expected, Rope.axial((44, 42, 42)), x, IMAGE[:, None], "bshd", device)


def test_qwen_image_has_negative_positions(device):
    module, x = diffusers("transformers.transformer_qwenimage"), data(1, 24, 3, 128)
    embedding = module.QwenEmbedRope(10000, [16, 56, 56], scale_rope=True)
    table, _ = embedding([(1, 4, 6)], max_txt_seq_len=1, device=torch.device("cpu"))
    expected = module.apply_rotary_emb_qwen(x, table, use_real=False)
    positions = grid([0], range(-2, 2), range(-3, 3))[:, None]
    assert_rotates_to(expected, Rope.axial((16, 56, 56)), x, positions, "bshd", device)


def test_axial_frequencies_restart_in_each_run():
    rope = Rope.axial((2, 6, 4), theta=64)
    assert (rope.head_dim, rope.pairing, rope.axes) == (12, "interleaved", (0, 1, 1, 1, 2, 2))
    np.testing.assert_allclose(rope.frequencies(), [1, 1, 1 / 4, 1 / 16, 1, 1 / 8], rtol=1e-15)


@pytest.mark.parametrize(
    ("widths", "message"),
    [
        ((), "widths must not be empty"),
        ((16, 7), "must be even.*got 7"),
        ((2,) * 9, "at most 8 axes"),
        ((512, 2), "up to 512"),
    ],
)
def test_bad_widths_are_refused(widths, message):
    with pytest.raises(ValueError, match=message):
        Rope.axial(widths)


@pytest.mark.parametrize("place", [{}, {"offsets": 3}, {"cu_seqlens": np.array([0, 2])}])
def test_an_axial_rope_needs_positions(place):
    with pytest.raises(ValueError, match="axial rope needs positions"):
        Rope.axial((4, 2, 2))(np.ones((2, 1, 8), "float32"), layout="thd", **place)


@pytest.mark.parametrize("inv_freq", [None, reference.frequencies(8)])
def test_text_needs_none_under_a_multimodal_rope(inv_freq):
    x = data(5, 2, 8)
    found = Rope(8, inv_freq=inv_freq, axes=[0, 0, 1, 2])(x, layout="thd")
    reference.assert_right(found.numpy(), reference.rotate_at(x.numpy(), np.arange(5)))
