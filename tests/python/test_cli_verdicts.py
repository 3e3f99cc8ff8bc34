"""`check` passes no broken port, and `diagnose` says only what it checked."""

import json
import tracemalloc
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import planted
import pytest
from planted import LLAMA3, qwen2_vl, text_and_image, to_adjacent, write_dump
from porting import TRAINED, Port, cast

pytestmark = pytest.mark.filterwarnings("error")

IMAGE = text_and_image(13, 4, 4, 12)
LLAMA = {"model_type": "llama", "head_dim": 128, "rope_theta": 5e5}


def kinds(found, key="findings"):
    return [item["kind"] for item in found[key]]


@pytest.fixture
def check(command_line):
    def check(right, port, flags="", dtype=None):
        return command_line(
            f"check {write_dump('d', right, *port.tensors(), dtype)} {flags} --json"
        )

    return check


@pytest.fixture
def diagnose(command_line):
    def diagnose(before, after, flags="--json"):
        np.save("a.npy", before.astype(np.float32))
        np.save("b.npy", after.astype(np.float32))
        return command_line(f"diagnose a.npy b.npy {flags}")[1]

    return diagnose


def test_check_fails_swapped_height_and_width_until_the_tolerance_is_loose(check, device):
    right = qwen2_vl(IMAGE).port
    port = replace(right, positions=IMAGE[[0, 2, 1]])
    status, result = check(right, port, f"--device {device}")
    assert status == 1 and result["q"]["relative_error"] < 0.01
    assert kinds(result, "causes")[0] == "position_axes_swapped"
    assert "axes" not in kinds(result, "causes")  # each pair has the axis that the tables give it
    assert check(right, port, "--tolerance 0.1")[0] == 0


@pytest.mark.parametrize("tokens", [16, 48])
def test_check_fails_a_missing_llama3_scaling_at_early_positions(check, tokens):
    right = Port(tokens=tokens, heads=8, theta=5e5, scaling=LLAMA3, eager=True)
    status, result = check(right, replace(right, scaling={"rope_type": "default"}))
    assert status == 1 and result["q"]["relative_error"] < 0.01
    assert kinds(result, "causes")[0] == "scaling"
    status, result = check(right, right)
    assert (status, kinds(result, "notes")) == (0, ["early_positions"])


def test_check_finds_one_zeroed_token_and_needs_only_a_chunks_memory(command_line):
    port = Port(tokens=20480, heads=1, head_dim=64)
    before, after = (x.astype("bfloat16") for x in port.tensors())
    flags = write_dump("d", port, before.repeat(32, axis=1), after.repeat(32, axis=1))
    tracemalloc.start()
    status = command_line(f"check {flags}")[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert status == 0 and peak < Path("d/q_roped.bin").stat().st_size / 3

    after[15000] = 0
    status, result = command_line(f"check {write_dump('d', port, before, after)} --json")
    assert status == 1 and result["q"]["relative_error"] < 0.01
    assert "tokens 15000" in result["causes"][0]["message"]


@pytest.mark.parametrize("zeros", [["*"], ["k_*"], ["cos", "sin", "*_roped"]], ids=str)
def test_check_fails_files_of_zeros(command_line, zeros):
    flags = write_dump("d", Port(), *Port().tensors())
    for path in (path for pattern in zeros for path in Path("d").glob(f"{pattern}.bin")):
        path.write_bytes(bytes(path.stat().st_size))
    status, result = command_line(f"check {flags} --json")
    assert status == 1 and set(kinds(result, "causes")) == {"zeros"}


@pytest.mark.parametrize("flags", ["", "--positions 300"])
@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"theta": 1e4}, "theta"),
        ({"scaling": {"rope_type": "linear", "factor": 4.0}}, "scaling"),
        ({"scaling": LLAMA3}, "scaling"),
        ({"amplitude": 1.1}, "amplitude"),
        ({"rounded": ("bfloat16", "positions")}, "rounded_positions"),
    ],
)
def test_check_compares_the_tables_with_a_config(command_line, mistake, cause, flags):
    Path("config.json").write_text(json.dumps(LLAMA))
    port = Port(**{"theta": 5e5, "first_position": 300} | mistake)
    line = f"check {write_dump('d', port, *port.tensors())} --json"
    assert command_line(line)[0] == 0
    status, result = command_line(f"{line} --config . {flags}")
    assert (status, kinds(result, "causes")) == (1, [cause])


@pytest.mark.parametrize("flags", ["", "--positions positions.npy"])
def test_check_fails_tables_with_swapped_axes(check, flags):
    model = qwen2_vl(IMAGE)
    planted.write_model(model)
    port = replace(model.port, positions=IMAGE[[0, 2, 1]])
    status, result = check(port, port, f"--config . {flags}")
    assert status == 1 and "position_axes_swapped" in kinds(result, "causes")


@pytest.mark.parametrize(("factors", "status"), [("long_factor", 0), ("short_factor", 1)])
def test_check_knows_which_longrope_factors_late_positions_need(check, factors, status):
    scaling = {"short_factor": [1.0] * 64, "long_factor": np.linspace(1, 9, 64).tolist()}
    scaling |= {"rope_type": "longrope", TRAINED: 4096, "factor": 8, "attention_factor": 1}
    Path("config.json").write_text(json.dumps(LLAMA | {"rope_scaling": scaling}))
    port = Port(
        theta=5e5, scaling=scaling | {"short_factor": scaling[factors]}, first_position=9000
    )
    assert check(port, port, "--config .")[0] == status


def test_check_says_when_it_saw_only_ropekits_own_output(command_line):
    np.save("q.npy", Port().inputs())
    command_line("apply q.npy q.npy --dump d")
    assert "own_output" in kinds(command_line("check d --json")[1], "notes")


def test_bfloat16_values_saved_as_float32_need_only_the_type(command_line):
    port = Port(eager=True)
    write_dump("d", port, *port.tensors())
    for path in Path("d").iterdir():
        np.fromfile(path, "bfloat16").astype(np.float32).tofile(path)
    (cause,) = command_line("check d --json")[1]["causes"]
    assert cause["message"].endswith("needs --dtype float32.")


@pytest.mark.parametrize(
    ("widths", "grid", "text"),
    [
        ((16, 56, 56), (1, 40, 110), 512),
        ((44, 42, 42), (3, 20, 30), 0),
        ((16, 56, 56), (2, 9, 8), 0),
    ],
)
def test_finds_a_grid_without_positions_or_a_config(diagnose, widths, grid, text):
    centre = np.array([[0], [5], [4]]) * (grid == (2, 9, 8))  # as in Qwen-Image
    positions = np.hstack([np.zeros((3, text), int), np.indices(grid).reshape(3, -1) - centre])
    axes = planted.in_runs([width // 2 for width in widths])
    port = Port(tokens=positions.shape[1], heads=2, pairing="interleaved", positions=positions)
    found = diagnose(*replace(port, widths=widths, axes=axes).tensors())
    assert (found["theta"], found["widths"], found["axes"]) == (1e4, list(widths), axes)


@pytest.mark.parametrize("flags", ["--config .", "--positions positions.npy"])
def test_finds_swapped_axes_in_one_small_image_of_a_long_text(diagnose, flags):
    model = qwen2_vl(text_and_image(1500, 4, 4, 700), heads=2)
    planted.write_model(model)
    port = replace(model.port, positions=model.positions[[0, 2, 1]])
    assert "position_axes_swapped" in kinds(diagnose(*port.tensors(), f"{flags} --json"))


def test_takes_fractional_positions_with_the_axes_last(diagnose):
    positions = 2 * np.pi * ((np.indices((6, 6)).reshape(2, -1) + 0.5) / 3 - 1)
    np.savetxt("positions.csv", positions.T, delimiter=",")
    port = Port(
        64, 36, theta=100, positions=positions, widths=(32, 32), axes=planted.in_runs([16, 16])
    )
    found = diagnose(*port.tensors(), "--positions positions.csv --json")
    assert found["call"] == "ropekit.Rope.axial((32, 32), theta=100.0, pairing='half')"


def test_a_port_with_one_axis_gets_no_all_clear(diagnose):
    planted.write_model(qwen2_vl(IMAGE))
    text = diagnose(*Port(tokens=41, theta=1e6).tensors(), "--config .")
    assert "only if every token is text" in text and "No setting" not in text


def test_an_axial_model_is_not_applied_at_a_tokens_index(command_line):
    Path("config.json").write_text('{"_class_name": "FluxTransformer2DModel"}')
    np.save("q.npy", Port().inputs())
    assert "--positions of [3, 64]" in command_line("apply q.npy --config . -o out.npy")[1]


def test_tells_a_right_llama_cpp_port_from_one_that_forgot_the_permutation(diagnose):
    Path("config.json").write_text(json.dumps(LLAMA))
    port = Port(theta=5e5, pairing="interleaved")
    reference = port.inputs()
    permuted = to_adjacent(reference)

    def verdict(before, after):
        found = diagnose(before, after, "--config . --json")
        return kinds(found), [difference["setting"] for difference in found["differences"]]

    assert verdict(permuted, port.rotate(permuted)) == (["permuted_weights"], ["pairing"])
    assert verdict(reference, port.rotate(permuted)) == (["permuted"], [])
    assert verdict(reference, port.rotate(reference)) == (["permuted_weights"], ["pairing"])
    half = replace(port, pairing="half").rotate(permuted)
    assert verdict(reference, half)[0] == ["permuted_and_mispaired"]


@pytest.mark.parametrize(
    ("kind", "order"),
    [
        *product(["RMS norm over each head", "RMS norm over all heads"], ["before", "after"]),
        ("layer norm", "before"),
    ],
)
def test_names_a_norm_and_its_place(diagnose, kind, order):
    port, rng = Port(rotary_dim=64, activations="real"), np.random.default_rng(1)
    weights = rng.uniform(0.5, 2, (4, 128) if "all" in kind else 128)
    weights[..., 5] *= -1

    def norm(x):
        x = x - x.mean(axis=2, keepdims=True) * ("layer" in kind)
        squares = (x * x).mean(axis=(1, 2) if "all" in kind else 2, keepdims=True)
        return cast(weights * x / np.sqrt(squares + 1e-6), "bfloat16")

    x = port.inputs()
    found = diagnose(x, port.rotate(norm(x)) if order == "before" else norm(port.rotate(x)))
    message = found["findings"][0]["message"]
    assert kind in message and f", {order} the rotation" in message
    assert (found["theta"], found["rotary_dim"]) == (1e4, 64)


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_faint_or_negative_weight_away_from_position_0_is_left_out(diagnose, order):
    port, weights = Port(64, first_position=900), np.linspace(0.5, 2, 64)
    weights[3] *= -1
    x = port.inputs()
    x[..., 31] = cast(1e-3 * x[..., 31], "bfloat16")

    def norm(x):
        return cast(weights * planted.rms_norm(x), "bfloat16")

    found = diagnose(x, port.rotate(norm(x)) if order == "before" else norm(port.rotate(x)))
    assert (found["theta"], found["first_position"], kinds(found)) == (1e4, 900, ["norm"])
    assert "Channels 3, " in found["findings"][0]["message"]


def test_two_float32_results_that_differ_by_rounding_and_a_permutation_are_told_so(diagnose):
    port = Port(dtype="float32")
    x = port.inputs()
    found = diagnose(port.rotate(x), to_adjacent(replace(port, eager=True).rotate(x)))
    assert kinds(found) == ["permuted", "no_rotation"]


def test_the_pairs_of_an_axis_that_goes_unseen_are_given_no_other_axis(diagnose):
    port = qwen2_vl(text_and_image(5, 8, 5, 12, start=700), eager=True, seed=102).port
    axes = diagnose(*port.tensors())["axes"]
    assert axes[16] == 1 and all(x in (None, y) for x, y in zip(axes, port.axes, strict=True))


def test_check_fails_tables_that_give_an_image_only_its_time_axis(check):
    planted.write_model(qwen2_vl(IMAGE))
    port = qwen2_vl(IMAGE[[0, 0, 0]]).port
    status, result = check(port, port, "--config .")
    assert status == 1 and "one_axis" in kinds(result, "causes")


@pytest.mark.parametrize(
    ("where", "words"),
    [(np.s_[777:781], "tokens 777..780"), (np.s_[:, 1], "heads 1"), (np.s_[:300], "tokens 0..299")],
)
def test_unrotated_rows_get_no_all_clear(diagnose, where, words):
    Path("config.json").write_text(json.dumps(LLAMA))
    before, after = Port(tokens=1030, theta=5e5, first_position=7).tensors()
    after[where] = before[where]
    text = diagnose(before, after, "--config .")
    assert f"The rows of {words} were not rotated" in text and "No setting" not in text


def test_one_wrong_value_that_the_sample_misses_is_found_and_plotted(diagnose):
    before, after = Port(tokens=1030).tensors()
    after[1001, 2, 9] += 3
    assert "tokens 1001, heads 2" in diagnose(before, after, "--plot error.svg")
    assert "Largest error over the heads" in Path("error.svg").read_text()


@pytest.mark.parametrize(
    ("change", "words"), [(1, "keep their lengths"), (1.3, "change their lengths")]
)
def test_pairs_are_said_to_keep_their_lengths_only_if_they_do(diagnose, change, words):
    port = Port(tokens=400, heads=2)
    port.angles = lambda: np.random.default_rng(0).uniform(0, 6, (400, 64))
    before, after = port.tensors()
    after[333] = cast(change * after[333], "bfloat16")
    assert words in diagnose(before, after, "")
