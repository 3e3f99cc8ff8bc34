"""from_config for image and video models, against their own attention layers."""

import json
import pickle
import re

import numpy as np
import pytest
from packaging.version import Version
from programs import ROOT

import ropekit
from ropekit._rope_settings import describe_config

transformers = pytest.importorskip("transformers")

from scripts import grid_facts, grid_probe  # noqa: E402
from scripts.derive_model_types import release  # noqa: E402
from scripts.model_rows import config_classes  # noqa: E402

TABLE = (ROOT / "src/frequencies/config/grid_models.inc").read_text()
ROWS = {name: json.loads(row) for name, row in re.findall(r'\{"(.+?)", R"json\((.*)\)json', TABLE)}
TOWERS = [name for name, row in ROWS.items() if "split" in row and name not in grid_facts.DIFFUSERS]
# The table is from the newest transformers, which turns these towers unlike an older one.
IS_OLDER = Version(release()) < Version(release(TABLE))
CORRECTED_SINCE = {"minimax_m3_vl_vision", "step3p5_vision"} if IS_OLDER else set()


def assert_rotates_like(rope, seen, tolerance=1e-4):
    """All tokens had one query, so any token's gives the others'."""
    positions = seen.positions.copy()
    first = rope(seen.queries[:1, None], positions=positions[:, :1], adjoint=True)
    ours = rope(first.repeat(len(seen.queries), axis=0), positions=positions)[:, 0]
    assert np.ptp(seen.queries, axis=0).max() > 0.1
    np.testing.assert_allclose(ours, seen.queries, atol=tolerance * abs(ours).max())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("name", grid_facts.DIFFUSERS)
def test_a_diffusers_config_gives_the_models_rotation(name, edited):
    diffusers = pytest.importorskip("diffusers")
    if not hasattr(diffusers, name):
        pytest.skip("this diffusers lacks the class")
    keys, changes = ROWS[name]["keys"], {}
    if edited:
        axes = len(
            grid_facts.COMPLETIONS.get(name, {}).get(
                "axes_dims_rope", ROWS[name]["defaults"].get("widths", [])
            )
        )
        widths = {2: [16, 32], 3: [8, 16, 24], 4: [4, 8, 12, 24]}.get(axes)
        edits = {"theta": 345.0, "head_dim": 48, "widths": widths, "ntk_scales": [3.0, 2.0, 4.0]}
        changes = {keys[setting][0]: edits[setting] for setting in keys}
        changes |= {"hidden_size": 48} if name == "HunyuanDiT2DModel" else {}
    model = grid_probe.small_diffusers_model(name, **changes)
    rope = ropekit.Rope.from_config(json.loads(model.to_json_string()))
    rounds_to_bfloat16 = name.startswith("Kandinsky")
    assert_rotates_like(
        rope, grid_probe.observe_diffusers(model), 1e-2 if rounds_to_bfloat16 else 1e-4
    )
    if not edited and name not in grid_facts.COMPLETIONS:
        assert (
            ropekit.Rope.from_config({"_class_name": name, **ROWS[name].get("needs", {})}) == rope
        )


@pytest.mark.parametrize("model_type", TOWERS)
def test_a_vision_towers_config_gives_its_rotation(model_type):
    if (kind := config_classes().get(model_type)) is None or model_type in CORRECTED_SINCE:
        pytest.skip("this transformers lacks the type, or its correction")
    assert ropekit.Rope.from_config({"model_type": model_type}) == ropekit.Rope.from_config(
        kind().to_dict() | {"model_type": model_type}
    )
    keys = ROWS[model_type]["keys"]
    fields = {keys["hidden_size"][0]: 96, keys["heads"][0]: 4, "rope_theta": 345.0}
    fields |= {key: 4 for key in ("num_key_value_heads",) if hasattr(kind, key)}
    fields |= {key: 96 for key in ("adapter_in_dim",) if hasattr(kind, key)}
    rope = ropekit.Rope.from_config(fields | {"model_type": model_type})
    assert_rotates_like(rope, grid_probe.observe_tower(kind(**fields)))


@pytest.mark.parametrize("inner_type", [{}, {"model_type": "qwen3_vl"}])
def test_a_multimodal_config_gives_its_tower_when_asked(inner_type, command_line, tmp_path):
    tower = {"hidden_size": 1024, "num_heads": 16, "patch_size": 16} | inner_type
    config = {"model_type": "qwen3_vl", "text_config": {}, "vision_config": tower}
    expected = ropekit.Rope.axial((32, 32), pairing="half")
    assert ropekit.Rope.from_config(config, layer_type="vision") == expected
    assert ropekit.Rope.from_config(config).head_dim == 128
    assert not inner_type or ropekit.Rope.from_config(tower) == expected
    (tmp_path / "config.json").write_text(json.dumps(config))
    text = command_line("inspect .")[1]
    assert "2 position axes drive 16, 16 pairs" in text and "(row, column)" in text


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if "split" in row])
def test_no_image_or_video_model_is_rotated_by_a_tokens_index(name):
    key = "_class_name" if name in grid_facts.DIFFUSERS else "model_type"
    config = {key: name} | ROWS[name].get("needs", {}) | grid_facts.COMPLETIONS.get(name, {})
    rope = ropekit.Rope.from_config(config)
    listed = ropekit.Rope(**describe_config(config)["layer_types"][0]["settings"])
    for each in (rope, listed, pickle.loads(pickle.dumps(rope))):
        with pytest.raises(ValueError, match="axial rope needs positions"):
            each(np.ones((2, 1, rope.head_dim), np.float32), layout="thd")


def test_overrides_replace_what_the_config_says():
    rope = ropekit.Rope.from_config(
        {"_class_name": "WanTransformer3DModel"}, head_dim=20, theta=9, pairing="half"
    )
    assert rope == ropekit.Rope.axial((8, 6, 6), theta=9, pairing="half")
    pixtral = ropekit.Rope.from_config({"model_type": "pixtral", "head_dim": 8}, theta=16)
    np.testing.assert_allclose(pixtral.frequencies(), [1, 1 / 4, 1 / 2, 1 / 8])


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"_class_name": "SD3Transformer2DModel"}, "has no RoPE"),
        ({"_class_name": "CogVideoXTransformer3DModel"}, "use_rotary_positional_embeddings"),
        ({"_class_name": "LTXVideoTransformer3DModel"}, "each head"),
        ({"_class_name": "New"}, "is unknown"),
        ({"_class_name": "FluxTransformer2DModel", "rope_theta": 500}, "rope_theta is 500"),
        ({"_class_name": "FluxTransformer2DModel", "axes_dims_rope": [16, 56]}, "72 channels"),
        ({"_class_name": "FluxTransformer2DModel", "axes_dims_rope": "16"}, "axes_dims_rope"),
        ({"model_type": "pixtral", "rope_parameters": {"rope_type": "yarn"}}, "yarn"),
    ],
)
def test_refuses_what_it_cannot_read(config, words):
    with pytest.raises(ValueError, match=words):
        ropekit.Rope.from_config(config)
