from dataclasses import asdict, replace

import numpy as np
import pytest
from porting import TRAINED, Port, cast, random_port

from ropekit._diagnosis.sample import Tensors
from ropekit._diagnosis.search import diagnose

pytestmark = pytest.mark.filterwarnings("error")

YARN = {"rope_type": "yarn", "factor": 4.0, TRAINED: 32768}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    TRAINED: 8192,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
}


def explain(before, after, positions=None):
    positions = None if positions is None else positions[None]
    return diagnose(Tensors(before[None], after[None], positions))


def kinds(found):
    return [finding.kind for finding in found.findings]


def solved(port):
    found = explain(*port.tensors())
    assert (found.explained, found.open, port.mistakes_in(asdict(found))) == (True, [], [])
    return found


def sweep(seeds, **fixed):
    """The share of complete answers. No answer may be wrong."""
    complete = 0
    for port in (random_port(seed, **fixed) for seed in seeds):
        found = explain(*port.tensors())
        assert not port.mistakes_in(asdict(found)), (port, found)
        hidden = {"theta"} if port.scaling["rope_type"] == "longrope" else set()
        complete += found.explained and not set(found.open) - hidden
    return complete / len(seeds)


def test_200_random_settings_get_no_wrong_answer_and_nearly_all_a_complete_one():
    assert sweep(range(1000, 1200)) >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    "hardship",
    [
        {"tokens": 5},
        {"tokens": 2},
        {"tokens": 1, "heads": 8},
        {"noise": 0.02},
        {"noise": 0.02, "tokens": 5, "first_position": 0},
        {"dtype": "float16"},
        {"dtype": "float32", "eager": True, "first_position": 300_000},
        {"swapped": True},
    ],
    ids=str,
)
def test_poor_data_leaves_values_open_and_none_wrong(hardship):
    sweep(range(2000, 2040), **hardship)


@pytest.mark.parametrize(
    "port",
    [
        Port(theta=1e6, tokens=5, eager=True),
        Port(theta=1e7, pairing="interleaved"),
        Port(theta=1e6, pairing="interleaved", heads=1, activations="real"),
        Port(head_dim=192, rotary_dim=64, rotary_offset=128, pairing="interleaved_to_half"),
        Port(head_dim=80, rotary_dim=20, first_position=8192),
        Port(blocks=2, theta=5e5),
        Port(theta=5e5, first_position=100_000, eager=True, dtype="float32"),
        Port(theta=123456.0, first_position=-3, dtype="float16", sign=-1),
        Port(tokens=5000, heads=1, head_dim=64, first_position=77),
        Port(noise=0.03, first_position=4000),
    ],
)
def test_recovers_every_setting(port):
    assert solved(port).error < 0.005 + 1.5 * port.noise


@pytest.mark.parametrize("first_position", [0, 5000])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 8.0},
        {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        YARN,
        YARN | {"truncate": False},
        LLAMA3,
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_names_the_scaling_in_a_configs_words(scaling, first_position):
    found = solved(Port(theta=5e5, scaling=scaling, first_position=first_position))
    assert (found.theta, found.scaling) == (5e5, scaling)


def test_a_dead_first_pair_is_not_taken_for_linear_scaling():
    port = Port(pairing="interleaved")
    before = port.inputs()
    before[..., :2] = 0
    found = explain(before, port.rotate(before))
    assert (found.rotary_offset, found.theta, found.scaling) == (0, 1e4, {"rope_type": "default"})


def test_recognises_swapped_cos_and_sin():
    assert kinds(solved(Port(swapped=True, first_position=31))) == ["cos_sin_swapped"]


@pytest.mark.parametrize("part", ["positions", "angles", "frequencies"])
@pytest.mark.parametrize(("dtype", "theta"), [("bfloat16", 1e6), ("float16", 31234.5)])
def test_recognises_what_was_rounded_to_16_bits(dtype, theta, part):
    port = Port(theta=theta, rounded=(dtype, part), first_position=5003)
    found = explain(*port.tensors())
    assert found.explained and found.theta and not port.mistakes_in(asdict(found))
    assert found.findings[0].kind == f"rounded_{part}" and f" {dtype}" in found.findings[0].message


@pytest.mark.parametrize("mistake", ["both transposed", "after transposed", "both reordered"])
def test_recognises_swapped_token_and_head_axes(mistake):
    before, after = Port(first_position=9).tensors()
    after = after.swapaxes(0, 1)
    before = before if mistake == "after transposed" else before.swapaxes(0, 1)
    if mistake == "both reordered":
        before, after = before.reshape(64, 4, 128), after.reshape(64, 4, 128)
    found = explain(before, after)
    assert (kinds(found), found.theta, found.first_position) == (["axes_swapped"], 1e4, 9)


@pytest.mark.parametrize("scale", [1, 2])
def test_recognises_no_rotation(scale):
    before = Port().inputs()
    found = explain(before, scale * before)
    assert (kinds(found), found.amplitude, found.theta) == (["no_rotation"], scale, None)


def test_lists_positions_that_restart():
    found = explain(*Port(positions=np.r_[0:40, 0:24]).tensors())
    assert found.theta == 1e4 and "0..39, 0..23" in found.findings[0].message


@pytest.mark.parametrize("shift", [0, 1])
def test_uses_given_positions_and_sees_a_shift_of_them(shift):
    positions = np.random.default_rng(0).integers(20000, size=64)
    found = explain(
        *Port(theta=5e5, scaling=LLAMA3, positions=positions + shift).tensors(), positions
    )
    assert (found.scaling, found.first_position) == (LLAMA3, positions[0] + shift)
    assert kinds(found) == ["shifted_positions"] * shift


def test_one_token_leaves_the_position_open():
    found = explain(*Port(tokens=1, heads=8, first_position=700).tensors())
    assert (found.theta, found.open) == (1e4, ["scaling", "first_position"])


def test_a_window_whose_end_is_unseen_stays_open():
    found = explain(*Port(tokens=3, heads=2, theta=3.7e8, pairing="interleaved").tensors())
    assert found.pairing == "interleaved" and {"rotary_dim", "theta"} <= set(found.open)


@pytest.mark.parametrize("seed", range(9))
def test_unrelated_tensors_get_no_answer(seed):
    port = replace(random_port(seed), tokens=[64, 5, 2][seed % 3])
    before, after = port.tensors()
    others = replace(port, seed=seed + 99).inputs(), after[::-1], before[..., ::-1]
    for other in others:
        found = explain(before, other)
        assert not found.explained and found.theta is None and found.first_position is None


def test_random_angles_give_a_pairing_and_no_frequencies():
    port = Port()
    port.angles = lambda: np.random.default_rng(0).uniform(0, 6, (64, 64))
    found = explain(*port.tensors())
    assert (found.explained, found.pairing, found.theta) == (False, "half", None)


@pytest.mark.parametrize("where", [np.s_[:, 37], np.s_[50, 3, 9], np.s_[60:, 1:]])
@pytest.mark.parametrize("damage", [1.5, np.nan])
def test_damage_to_a_part_is_not_explained_away(where, damage):
    before, after = Port(heads=40).tensors()
    after[where] = cast(after[where] + damage, "bfloat16")
    assert not explain(before, after).explained
