"""The forms in which a config arrives, overrides, and what is refused."""

import json
import os

import pytest

from ropekit import Rope

LLAMA = {"model_type": "llama", "hidden_size": 512, "num_attention_heads": 8, "rope_theta": 5e5}
EXPECTED = Rope(64, theta=5e5)
TEXT = json.dumps(LLAMA, indent=2)
UNKNOWN = LLAMA | {"model_type": "brand_new"}


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "config.json"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return Rope.from_config(path)

    return read


def test_a_path_a_folder_and_a_dict_agree(tmp_path):
    folder = tmp_path / "modèle 模型"
    folder.mkdir()
    (folder / "config.json").write_text(TEXT)
    for config in (folder, str(folder), folder / "config.json", LLAMA):
        assert Rope.from_config(config) == EXPECTED


def test_a_transformers_config_is_read_alone_or_inside_a_dict():
    config = pytest.importorskip("transformers").LlamaConfig.from_dict(
        LLAMA | {"dtype": "bfloat16"}
    )
    assert Rope.from_config(config) == EXPECTED
    assert Rope.from_config({"model_type": "llava", "text_config": config}) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n") + "\r\n",
        json.dumps(LLAMA | {"limit": [float("inf"), float("-inf")], "x": float("nan")}),
        json.dumps(LLAMA | {"note": 'NaN \\" [[[ Infinity \\', "é": "模型"}, ensure_ascii=False),
        json.dumps(LLAMA | {"hidden_size": 512.0, "rope_theta": 500000, "head_dim": None}),
        json.dumps(LLAMA | {"rope_scaling": {}, "rope_parameters": None}),
    ],
)
def test_a_file_as_tools_save_it_reads_like_a_clean_one(read, text):
    assert read(text) == EXPECTED


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT.replace('"hidden_size": 512,', '"hidden_size": 512'), "line 4"),
        (TEXT[:-5], "line 5"),
        (TEXT + "\0{}", "not valid JSON"),
        ("", "is empty"),
        ("[1]", "must be a JSON object"),
        (TEXT.encode("utf-16"), "UTF-8"),
        (b'{"a": "\xe9\xff"}', "line 1"),
        ('{"a": ' * 65 + "1" + "}" * 65, "deeper than the limit of 64"),
        ('{"a": [' + "0," * 500_001 + "0]}", "limit of 500000"),
    ],
    ids=range(9),
)
def test_a_broken_file_is_named_with_the_cause(read, data, message):
    with pytest.raises(ValueError, match=rf"config\.json: .*{message}"):
        read(data)


def test_a_huge_file_is_refused_without_being_read(tmp_path):
    path = tmp_path / "weights.bin"
    path.touch()
    os.truncate(path, 1 << 36)
    with pytest.raises(ValueError, match="16 MiB"):
        Rope.from_config(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"downloads nothing.*some/model"):
        Rope.from_config("some/model")
    with pytest.raises(OSError, match=r"config\.json: No such file"):
        Rope.from_config(tmp_path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rope_scaling": {"type": "spiral"}}, r'rope_scaling.type must be one of .*"spiral"'),
        ({"rope_scaling": {"factor": 4}}, "rope_scaling.factor is 4, but rope_type is missing"),
        ({"rope_scaling": {"rope_type": "linear"}}, "needs scaling.factor"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 0}},
         "factor must be positive, but got 0"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4, "extrapolation_factor": 0.9}},
         "extrapolation_factor is 0.9"),
        ({"rope_scaling": {"type": "su", "short_factor": [1] * 3, "long_factor": [1] * 32}},
         "short_factor must have one value per pair, 32, but has 3"),
        ({"rope_scaling": "yarn"}, 'rope_scaling must be an object, but got "yarn"'),
        ({"rope_scaling": {"mrope_section": [8, 12, 12]}}, "mrope_section .* give axes"),
        ({"rope_theta": "1e6"}, 'rope_theta must be a number, but got "1e6"'),
        ({"rope_theta": True}, "rope_theta must be a number, but got true"),
        ({"rope_theta": None}, "rope_theta must be a number, but got null"),
        ({"rope_theta": float("nan")}, "rope_theta must be a finite number.*NaN"),
        ({"rope_theta": 0}, "rope_theta must be positive, but got 0"),
        ({"num_attention_heads": 0}, "num_attention_heads must be in .*got 0"),
        ({"head_dim": 64.5}, "head_dim must be a whole number, but got 64.5"),
        ({"head_dim": 10**9}, r"head_dim must be in \[1, 65536\]"),
        ({"head_dim": 1024}, "rotary_dim up to 512"),
        ({"num_hidden_layers": 10**9}, r"num_hidden_layers must be in \[1, 1024\]"),
        ({"partial_rotary_factor": 0.3}, "partial_rotary_factor must rotate .* even .*0.3"),
        ({"model_type": 7}, "model_type must be a string, but got 7"),
        ({"model_type": "brand_new"}, '"brand_new" is unknown.*give pairing'),
        ({"model_type": None}, "no model_type.*give pairing"),
        ({"model_type": "\x1b[2J"}, r'"\\u001b\[2J" is unknown'),
        ({"model_type": "jamba"}, "has no RoPE"),
        ({"model_type": "falcon", "alibi": True}, "alibi is false, but it is true"),
        ({"model_type": "zamba2"}, "use_mem_rope is true, but it is false"),
        ({"model_type": "llava"}, "text_config is missing"),
        ({"model_type": "llava", "text_config": {}, "rope_scaling": {"factor": 4}},
         "rope_scaling.factor is 4, but the language model reads only text_config"),
        ({"rope_theta": ["x" * 10**6] * 9},
         r'rope_theta must be a number, but got \["x{78}\.\.\.$'),
        ({"model_type": "vjepa2"}, "Rope.axial"),
        ({"model_type": "qwen2_vl"}, r"mrope_section must add up to the 32 pairs.*\[16,24,24\]"),
    ],
)  # fmt: skip
def test_a_bad_config_is_refused_by_key_and_value(keys, message):
    with pytest.raises(ValueError, match=message):
        Rope.from_config(LLAMA | keys)


@pytest.mark.parametrize(
    ("config", "message", "override"),
    [
        # Adding rope_scaling by hand makes transformers forget rope_parameters, and its theta.
        ({"model_type": "llama", "rope_parameters": {"rope_theta": 5e5},
          "rope_scaling": {"rope_type": "linear", "factor": 2}},
         "rope_parameters.rope_theta is 500000", {"theta": 5e5}),
        ({"model_type": "gpt_neox", "rope_theta": 5e5}, "rope_theta is 500000", {"theta": 5e5}),
        ({"model_type": "dbrx", "attn_config": {"rope_theta": 5e5}}, "attn_config", {"theta": 5e5}),
        ({"model_type": "minimax", "rotary_dim": 64}, "rotary_dim is 64", {"rotary_dim": 64}),
        ({"model_type": "stablelm", "rope_pct": 0.5}, "rope_pct is 0.5", {"rotary_dim": 40}),
        ({"model_type": "falcon", "n_head": 142}, "n_head is 142", {"head_dim": 32}),
        ({"model_type": "chatglm", "_name_or_path": "chatglm2-6b-32k", "rope_ratio": 16},
         "ChatGLM2", {"theta": 1e4}),
    ],
)  # fmt: skip
def test_a_default_never_overrules_the_file(config, message, override):
    with pytest.raises(ValueError, match=f"{message}.*give {next(iter(override))}"):
        Rope.from_config(config)
    rope = Rope.from_config(config, **override)
    assert override.items() <= json.loads(rope._spec).items()


@pytest.mark.parametrize("pairing", [{}, {"pairing": "half"}])
@pytest.mark.parametrize("model_type", ["gpt2", "bert", "t5", "clip"])
def test_a_model_without_rope_is_refused_even_with_a_pairing(model_type, pairing):
    with pytest.raises(ValueError, match=f'"{model_type}" has no RoPE'):
        Rope.from_config({"model_type": model_type, "hidden_size": 768}, **pairing)


def test_an_unknown_model_is_read_once_its_pairing_is_given():
    assert Rope.from_config(UNKNOWN, pairing="half") == EXPECTED
    older = {"n_embd": 512, "n_head": 8, "rotary_emb_base": 5e5, "rotary_pct": 0.5}
    assert Rope.from_config(older, pairing="half") == Rope(64, theta=5e5, rotary_dim=32)


def test_an_unknown_model_gets_no_default_and_no_key_is_passed_over():
    with pytest.raises(ValueError, match=r"rope_theta is missing.*give theta"):
        Rope.from_config({"model_type": "brand_new", "head_dim": 64}, pairing="half")
    with pytest.raises(ValueError, match="swa_rope_theta, which is 10"):
        Rope.from_config(UNKNOWN | {"swa_rope_theta": 10}, pairing="half")
    with pytest.raises(ValueError, match="no RoPE: alibi is true"):
        Rope.from_config(UNKNOWN | {"alibi": True}, pairing="half")


def test_layer_types_that_differ_must_be_chosen():
    with pytest.raises(
        ValueError, match=r'layer_type is required.*"sliding_attention", "full_attention"'
    ):
        Rope.from_config({"model_type": "gemma3_text"})
    with pytest.raises(
        ValueError, match=r'"sliding_attention", "full_attention"\), but got "local"'
    ):
        Rope.from_config({"model_type": "gemma3_text"}, layer_type="local")


@pytest.mark.parametrize("model_type", ["cohere2", "llama4_text"])
def test_a_layer_type_without_rope_is_refused(model_type):
    with pytest.raises(ValueError, match=r'layer_type is required.*"full_attention" \(no RoPE\)'):
        Rope.from_config({"model_type": model_type})
    with pytest.raises(ValueError, match='"full_attention" has no RoPE'):
        Rope.from_config({"model_type": model_type}, layer_type="full_attention")


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen3_next"])
def test_layer_types_that_agree_need_no_choice(model_type):
    config = {"model_type": model_type}
    assert Rope.from_config(config) == Rope.from_config(config, layer_type="full_attention")
    with pytest.raises(ValueError, match="linear_attention"):
        Rope.from_config(config, layer_type="linear_attention")


def test_overrides_replace_settings_and_the_rest_follows():
    phi = LLAMA | {"model_type": "phi", "max_position_embeddings": 2048}
    assert Rope.from_config(phi, head_dim=128, theta=7) == Rope(128, theta=7, rotary_dim=64)
    assert Rope.from_config(phi, rotary_dim=None) == EXPECTED
    assert Rope.from_config(phi, inv_freq=[1] * 16) == Rope(64, rotary_dim=32, inv_freq=[1] * 16)
    dynamic = Rope.from_config(phi, scaling={"rope_type": "dynamic", "factor": 2})
    assert dynamic.frequencies(2049)[1] < dynamic.frequencies(2048)[1] == dynamic.frequencies()[1]
    assert Rope.from_config(LLAMA | {"rope_scaling": {"type": "spiral"}}, scaling=None) == EXPECTED
    assert Rope.from_config({"model_type": "qwen2_vl"}, axes=None).axes is None


def test_wrong_arguments_are_type_errors():
    with pytest.raises(TypeError, match=r'override must be one of .*"theta".*"rope_theta"'):
        Rope.from_config(LLAMA, rope_theta=5)
    with pytest.raises(TypeError, match="config must be a path"):
        Rope.from_config(3)
    with pytest.raises(TypeError, match="layer_type must be a string"):
        Rope.from_config(LLAMA, layer_type=0)
