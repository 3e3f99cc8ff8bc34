"""GGUF headers, with the keys that llama.cpp's converter writes for each model."""

import numpy as np
import pytest
from planted import LLAMA3, in_cycles, in_runs
from porting import TRAINED, Port

import ropekit
from ropekit import Rope

gguf = pytest.importorskip("gguf")

SIZES = {"embedding_length": 1024, "attention.head_count": 8, "context_length": 32768}


@pytest.fixture
def write(tmp_path):
    def write(architecture, keys, tensors=(), **splitting):
        writer = gguf.GGUFWriter(tmp_path / "model.gguf", architecture, **splitting)
        adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        adders |= {list: writer.add_array, bool: writer.add_bool}
        for key, value in (SIZES | keys).items():
            adders[type(value)](f"{architecture}.{key}", value)
        for name, values in {"token_embd": np.ones((4, 32)), **dict(tensors)}.items():
            writer.add_tensor(f"{name}.weight", np.float32(values))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return min(tmp_path.glob("*.gguf"))

    return write


YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 4096,
}
YARN_DICT = {"rope_type": "yarn", "factor": 4.0, TRAINED: 4096}
LINEAR = {"rope_type": "linear", "factor": 8.0}


@pytest.mark.parametrize(
    ("architecture", "keys", "expected"),
    [
        ("llama", {"rope.freq_base": 1e5}, Rope(128, theta=1e5, pairing="interleaved")),
        ("qwen3", {"attention.key_length": 64, **YARN}, Rope(64, scaling=YARN_DICT)),
        ("phi2", {"rope.dimension_count": 32}, Rope(128, rotary_dim=32)),
        ("qwen2", {"rope.scale_linear": 8.0}, Rope(128, scaling=LINEAR)),
        ("qwen2", {"rope.scaling.type": "none", "rope.scaling.factor": 8.0}, Rope(128)),
        ("lfm2", {"attention.head_count": [0, 8]}, Rope(128)),
        ("gemma2", {"attention.sliding_window": 4096}, Rope(128)),
        (
            "qwen2vl",
            {"rope.dimension_sections": [16, 24, 24, 0]},
            Rope(128, axes=in_runs([16, 24, 24])),
        ),
        (
            "qwen3vl",
            {"rope.dimension_sections": [24, 20, 20, 0]},
            Rope(128, axes=in_cycles([24, 20, 20])),
        ),
    ],
)
def test_reads_the_header(write, architecture, keys, expected):
    rope, positions = Rope.from_config(write(architecture, keys)), np.array([[5], [70], [900]])
    x, positions = Port(expected.head_dim, 1).inputs(), positions if expected.axes else positions[2]
    np.testing.assert_allclose(
        rope(x, positions=positions), expected(x, positions=positions), atol=1e-12
    )


@pytest.mark.parametrize("splitting", [{}, {"split_max_tensors": 1}])
def test_divides_by_the_frequency_factors(write, splitting):
    plain, scaled = Port(theta=5e5).frequencies(), Port(theta=5e5, scaling=LLAMA3).frequencies()
    path = write("llama", {"rope.freq_base": 5e5}, {"rope_freqs": plain / scaled}, **splitting)
    np.testing.assert_allclose(Rope.from_config(path).frequencies(), scaled, rtol=1e-7)


def test_reads_longrope_from_its_two_tensors(write):
    keys = {"rope.scaling.attn_factor": 1.25, "rope.scaling.original_context_length": 4096}
    factors = {"rope_factors_short": np.full(64, 2), "rope_factors_long": np.full(64, 16)}
    rope = Rope.from_config(write("phi3", keys, factors))
    assert (rope.frequencies(4096)[0], rope.frequencies(4097)[0], rope.attention_factor) == (
        1 / 2,
        1 / 16,
        1.25,
    )


def test_reads_latent_attention(write):
    keys = {
        "attention.key_length": 576,
        "attention.key_length_mla": 192,
        "rope.dimension_count": 64,
    }
    rope = Rope.from_config(
        write("deepseek2", keys | YARN | {"rope.scaling.yarn_log_multiplier": 0.0707})
    )
    assert (rope.head_dim, rope.rotary_offset, rope.pairing, rope.attention_factor) == (
        192,
        -64,
        "interleaved",
        1,
    )
    assert rope.softmax_factor == pytest.approx((1 + 0.0707 * np.log(4)) ** 2)


def test_sliding_layers_have_their_own_rope(write):
    path = write(
        "gemma3",
        {"attention.sliding_window": 512, "rope.freq_base": 1e6, "rope.scaling.factor": 8.0},
    )
    assert Rope.from_config(path, layer_type="sliding_attention") == Rope(128)
    assert Rope.from_config(path, layer_type="full_attention") == Rope(
        128, theta=1e6, scaling=LINEAR
    )
    with pytest.raises(ValueError, match="layer_type is required"):
        Rope.from_config(path)


@pytest.mark.parametrize(
    ("architecture", "keys", "words"),
    [
        ("new", {}, "give pairing"),
        ("gpt2", {}, "has no RoPE"),
        ("llama", {"rope.scaling.alpha": 9.0}, "llama.rope.scaling.alpha"),
        ("llama", {"rope.scaling.type": "longrope"}, "no factors"),
        ("llama", {"rope.dimension_sections": [16, 24, 24, 0]}, "dimension_sections"),
        ("cohere2", {"attention.sliding_window": 512}, "no RoPE"),
    ],
)
def test_refuses_what_it_cannot_read(write, architecture, keys, words):
    with pytest.raises(ValueError, match=words):
        Rope.from_config(write(architecture, keys))


def test_an_unknown_architecture_takes_a_pairing(write):
    assert Rope.from_config(write("new", {}), pairing="half") == Rope(128)


def test_a_cut_file_is_named(write):
    path = write("llama", {})
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(ValueError, match="cut short"):
        Rope.from_config(path)


def test_the_c_reader_names_the_format(write):
    with pytest.raises(ValueError, match="it is a GGUF file"):
        ropekit._core.Rope.from_config(bytes(write("llama", {})), True, "{}", None)


def test_the_commands_take_a_gguf_file(write, command_line):
    port = Port(theta=5e5, scaling=LLAMA3, pairing="interleaved", first_position=900)
    factors = Port(theta=5e5).frequencies() / port.frequencies()
    write("llama", {"rope.freq_base": 5e5}, {"rope_freqs": factors})
    assert "interleaved" in command_line("inspect model.gguf")[1]
    before, after = port.tensors()
    np.save("a.npy", before), np.save("b.npy", after)
    assert "No setting" in command_line("diagnose a.npy b.npy --config model.gguf")[1]
    port.scaling = {"rope_type": "default"}
    np.save("b.npy", port.rotate(before))
    assert "frequency of pair" in command_line("diagnose a.npy b.npy --config model.gguf")[1]
