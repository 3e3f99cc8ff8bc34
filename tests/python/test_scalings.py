"""Scalings against transformers' formulas, and through the kernel; and a Rope as a value."""

import copy
import math
import pickle

import numpy as np
import pytest

from ropekit import Rope

LENGTHS = {"original_max_position_embeddings": 4096, "max_position_embeddings": 32768}
FACTORS = {
    "short_factor": [1 + i / 32 for i in range(32)],
    "long_factor": [1.0 + i for i in range(32)],
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 2.0},
    "llama3": LLAMA3,
    "llama3 as a step": LLAMA3 | {"high_freq_factor": 1.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0},
    "yarn from lengths": {"rope_type": "yarn", "factor": None},
    "yarn below 1": {"rope_type": "yarn", "factor": 0.5},
    "yarn untruncated": {"rope_type": "yarn", "factor": 32.0, "truncate": False},
    "yarn betas": {"rope_type": "yarn", "factor": 8.0, "beta_fast": 1.0, "beta_slow": 1.0},
    "yarn mscales": {"rope_type": "yarn", "factor": 40.0, "mscale": 0.7, "mscale_all_dim": 1.3},
    "yarn one mscale": {"rope_type": "yarn", "factor": 40.0, "mscale": 0.7, "mscale_all_dim": 0},
    "yarn amplitude": {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.5},
    "longrope": {"rope_type": "longrope", **FACTORS},
    "longrope factor": {"rope_type": "longrope", "factor": 3.0, **FACTORS},
    "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.3, "factor": 2.0},
}
PHIMOE = {"rope_type": "longrope", "short_mscale": 1.25, "long_mscale": 1.5, **FACTORS, **LENGTHS}


def scaled(name):
    return Rope(64, theta=5e4, scaling=SCALINGS[name] | LENGTHS)


@pytest.mark.parametrize("seq_len", [None, 4096, 4097, 32768, 100_000])
@pytest.mark.parametrize("name", SCALINGS)
def test_frequencies_and_amplitude_match_transformers(name, seq_len):
    transformers = pytest.importorskip("transformers")
    parameters = SCALINGS[name] | {"rope_theta": 5e4, "original_max_position_embeddings": 4096}
    config = transformers.LlamaConfig(head_dim=64, max_position_embeddings=32768)
    config.rope_parameters = parameters
    formula = transformers.ROPE_INIT_FUNCTIONS[parameters["rope_type"]]
    frequencies, amplitude = formula(config, seq_len=seq_len)
    np.testing.assert_allclose(scaled(name).frequencies(seq_len), frequencies, rtol=5e-6)
    assert scaled(name).attention_factor == pytest.approx(amplitude, rel=1e-12)


@pytest.mark.parametrize("name", SCALINGS)
def test_the_kernel_applies_each_scaling_far_out(name, device):
    torch = pytest.importorskip("torch")
    rope, positions, seq_len = scaled(name), np.array([1, 131_071, 1_048_575]), 1_048_576
    x = torch.zeros(3, 1, 64, device=device)
    x[..., :32] = 1
    y = rope(x, positions=torch.tensor(positions, device=device), seq_len=seq_len)
    angles = np.outer(positions, rope.frequencies(seq_len))
    expected = rope.attention_factor * np.hstack([np.cos(angles), np.sin(angles)])
    np.testing.assert_allclose(y[:, 0].cpu(), expected, rtol=0, atol=1e-6 * rope.attention_factor)


def test_dynamic_ntk_keeps_no_state(device):
    torch = pytest.importorskip("torch")
    rope, x = scaled("dynamic"), torch.ones(16, 2, 64, device=device)
    first, long, again = (rope(x, seq_len=length, layout="thd") for length in (16, 65536, 16))
    assert torch.equal(first, again) and not torch.equal(first, long)


@pytest.mark.parametrize("name", ["dynamic", "longrope"])
def test_a_call_must_give_the_length_where_it_matters(name):
    with pytest.raises(ValueError, match="seq_len is required"):
        scaled(name)(np.ones((2, 1, 64), np.float32), layout="thd")


def test_alpha_stretches_theta_at_every_length():
    rope = Rope(64, scaling={"rope_type": "dynamic", "alpha": 1000.0, "factor": 1.0})
    expected = (1e4 * 1000 ** (64 / 62)) ** (-np.arange(32) / 32)
    np.testing.assert_allclose(rope.frequencies(10**6), expected, rtol=1e-14)
    rope(np.ones((2, 1, 64), np.float32), layout="thd")  # and so it needs no length


def test_phimoe_has_an_amplitude_for_each_length():
    rope = Rope(64, scaling=PHIMOE)
    amplitudes = [rope.tables(np.array([0]), seq_len=length)[0][0, 0] for length in (4096, 4097)]
    assert [rope.attention_factor, *amplitudes] == [1.25, 1.25, 1.5]


def test_only_mscale_all_dim_gives_a_softmax_factor():
    assert scaled("yarn mscales").softmax_factor == pytest.approx((1 + 0.13 * math.log(40)) ** 2)
    assert scaled("yarn").softmax_factor == 1


def test_a_configs_rope_parameters_serve_as_the_scaling():
    parameters = {"rope_type": "default", "rope_theta": 5e5, "partial_rotary_factor": 0.5}
    assert Rope(64, scaling=parameters) == Rope(64, theta=5e5, rotary_dim=32)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"theta": 0}, ValueError, "theta must be positive, but got 0"),
        ({"theta": math.inf}, ValueError, "theta must be a finite number"),
        ({"theta": "big"}, TypeError, 'theta must be a number, but got "big"'),
        ({"theta": object()}, TypeError, "theta: .*object"),
        ({"pairing": "neox"}, ValueError, 'pairing must be one of "half".*"neox"'),
        ({"rotary_dim": -2}, ValueError, "rotary_dim must be in"),
        ({"rotary_dim": 33}, ValueError, "rotary_dim must be positive and even"),
        ({"blocks": 0}, ValueError, "blocks must be in"),
        ({"axes": [0, 1]}, ValueError, "axes must have one value per pair, 32 .*has 2"),
        ({"axes": [8] * 32}, ValueError, r"axes must hold values in \[0, 8\), but holds 8"),
        ({"inv_freq": []}, ValueError, "inv_freq must not be empty"),
        ({"inv_freq": [math.nan] * 32}, ValueError, r"inv_freq\[0\] must be a finite number"),
        ({"inv_freq": [1] * 32, "theta": 5}, ValueError, "inv_freq or theta, not both"),
        ({"inv_freq": [1] * 32, "scaling": SCALINGS["linear"]}, ValueError, "with a scaling"),
        ({"attention_factor": 2}, ValueError, "needs inv_freq"),
        ({"attention_factor": 1.0, "scaling": SCALINGS["linear"]}, ValueError, "needs inv_freq"),
        ({"inv_freq": [1] * 32, "attention_factor": 0}, ValueError, "factor must be positive"),
        ({"inv_freq": [1] * 32, "attention_factor": math.inf}, ValueError, "must be a finite"),
        ({"scaling": "yarn"}, TypeError, "scaling must be an object"),
        ({"scaling": {"factor": 2}}, ValueError, "scaling.rope_type is missing"),
        ({"scaling": {"rope_type": "spiral"}}, ValueError, '"spiral"'),
        ({"scaling": {"rope_type": "linear", "factr": 2}}, ValueError, "factr has no meaning"),
        ({"scaling": SCALINGS["yarn"]}, ValueError, "needs scaling.original_max_position"),
        ({"scaling": SCALINGS["dynamic"]}, ValueError, "needs scaling.max_position"),
        ({"scaling": {"rope_type": "linear", "factor": 1e-320}}, ValueError, "overflows"),
        ({"scaling": {"rope_type": "default", "rope_theta": 5}, "theta": 1e4}, ValueError, "agree"),
    ],
)
def test_bad_settings_are_refused(keywords, error, message):
    with pytest.raises(error, match=message):
        Rope(64, **keywords)


def test_listed_frequencies_take_an_amplitude(device):
    torch = pytest.importorskip("torch")
    rope = Rope(4, inv_freq=[1, 0.5], attention_factor=1.25, pairing="interleaved")
    x = torch.arange(12.0, dtype=torch.float64).reshape(3, 1, 4)
    turns = 1.25 * np.exp(1j * np.arange(3)[:, None, None] * np.array([1, 0.5]))
    expected = (x.numpy().view(np.complex128) * turns).view(np.float64)
    actual = rope(x.to(device), layout="thd")
    np.testing.assert_allclose(actual.cpu().numpy(), expected, atol=1e-12)
    assert rope.attention_factor == 1.25

    keywords = {"inv_freq": [1, 0.5], "pairing": "interleaved"}
    assert rope != Rope(4, **keywords) == Rope(4, **keywords, attention_factor=1)
    config = {"model_type": "llama", "head_dim": 4}
    assert Rope.from_config(config, **keywords, attention_factor=1.25) == rope
    with pytest.raises(ValueError, match="needs inv_freq"):
        Rope.from_config(config, attention_factor=1.25)


def test_only_an_amplitude_needs_the_second_stored_format():
    assert Rope(2, inv_freq=[0.5], attention_factor=1).__getstate__() == (
        '{"format":1,"head_dim":2,"inv_freq":[0.5],"pairing":"half","rotary_dim":2,'
        '"rotary_offset":0,"blocks":1}'
    )
    assert Rope(2, inv_freq=[0.5], attention_factor=2).__getstate__().startswith('{"format":2,')


def test_frequencies_that_need_a_gradient_are_refused():
    with pytest.raises(ValueError, match=r"inv_freq.*gradient"):
        Rope(4, inv_freq=pytest.importorskip("torch").ones(2, requires_grad=True))


@pytest.mark.parametrize(
    ("seq_len", "error"), [(0, ValueError), (2**63, ValueError), (1.5, TypeError)]
)
def test_a_bad_length_is_refused(seq_len, error):
    with pytest.raises(error, match="seq_len"):
        Rope(64).frequencies(seq_len)


@pytest.mark.parametrize(
    "rope",
    [
        *map(scaled, SCALINGS),
        Rope(64, scaling=PHIMOE),
        Rope(192, rotary_dim=4, rotary_offset=-4, inv_freq=np.float32([0.1, -1e-30]), axes=(1, 0)),
        Rope(4, inv_freq=[1, 0.5], attention_factor=np.float32(1.1)),
        Rope.axial((8, 8), theta=100, pairing="half", blocks=2),
    ],
)
def test_a_rope_survives_pickle_copy_and_repr_bit_for_bit(rope):
    for other in (pickle.loads(pickle.dumps(rope)), copy.deepcopy(rope), eval(repr(rope))):
        assert type(other) is Rope and other == rope and hash(other) == hash(rope)
        assert other.frequencies(10**6).tobytes() == rope.frequencies(10**6).tobytes()
        assert (other.axes, other.attention_factor) == (rope.axes, rope.attention_factor)
    assert rope != Rope(rope.head_dim)


def test_a_rope_takes_no_new_setting():
    with pytest.raises(AttributeError, match="theta"):
        Rope(8).theta = 5
