import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from porting import TRAINED, Port
from safetensors.numpy import load_file, save_file

import ropekit
from ropekit._cli import main

SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    TRAINED: 8192,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
}
LLAMA = {"model_type": "llama", "head_dim": 128, "rope_theta": 5e5, "rope_scaling": SCALING}
PORTING_PAGE = Path(__file__).parents[2] / "docs" / "porting.md"


@pytest.fixture
def run(command_line):
    Path("config.json").write_text(json.dumps(LLAMA))
    return command_line


def save_pair(port):
    for name, values in zip("ab", port.tensors(), strict=True):
        np.save(f"{name}.npy", values.astype(np.float32))


SAVERS = {
    "bfloat16": (lambda n, x: np.save(n, x.astype("bfloat16")), "a.npy b.npy"),
    "bits": (
        lambda n, x: np.save(n, x.astype("bfloat16").view("u2")),
        "a.npy b.npy --dtype bfloat16",
    ),
    "fortran big-endian": (lambda n, x: np.save(n, np.asfortranarray(x, ">f4")), "a.npy b.npy"),
    "flat heads": (lambda n, x: np.save(n, x.reshape(64, -1)), "a.npy b.npy --head-dim 128"),
    "batched flat heads": (
        lambda n, x: np.save(n, x.reshape(1, 64, -1)),
        "a.npy b.npy --head-dim 128 --layout bshd",
    ),
    "htd": (lambda n, x: np.save(n, x.swapaxes(0, 1)), "a.npy b.npy --layout htd"),
    "bhsd": (lambda n, x: np.save(n, x.swapaxes(0, 1)[None]), "a.npy b.npy --layout bhsd"),
    "sbhd": (lambda n, x: np.save(n, np.stack([x, x], 1)), "a.npy b.npy --layout sbhd"),
    "npz": (lambda n, x: np.savez_compressed(n, other=x[:1], q=x), "a.npz:q b.npz:q"),
    "safetensors": (
        lambda n, x: save_file({"q": x.astype("bfloat16")}, f"{n}.safetensors"),
        "a.safetensors b.safetensors:q",
    ),
    "raw": (lambda n, x: x.astype("f4").tofile(n), "a b --shape 64,-1,128 --dtype float32"),
}


@pytest.mark.parametrize("form", SAVERS)
def test_diagnose_gives_one_answer_however_the_tensors_were_saved(run, form):
    save, arguments = SAVERS[form]
    for name, values in zip(
        "ab", Port(rotary_dim=64, rotary_offset=64, first_position=12).tensors(), strict=True
    ):
        save(name, values)
    status, found = run(f"diagnose {arguments} --json")
    expected = {
        "pairing": "half",
        "rotary_dim": 64,
        "rotary_offset": 64,
        "theta": 1e4,
        "first_position": 12,
        "amplitude": 1,
        "sign": 1,
        "findings": [],
    }
    assert status == 0 and {key: found[key] for key in expected} == expected


def test_diagnose_exits_1_with_nulls_when_nothing_fits(run):
    np.save("a.npy", Port().inputs())
    np.save("b.npy", Port(seed=1).inputs())
    status, found = run("diagnose a.npy b.npy --json --plot none.svg")
    assert (status, found["pairing"], found["theta"], found["sign"]) == (1, None, None, None)


@pytest.mark.parametrize(
    ("mistakes", "settings"),
    [
        ({}, []),
        ({"rounded": ("bfloat16", "frequencies")}, []),
        ({"scaling": {"rope_type": "default"}}, ["scaling"]),
        ({"scaling": SCALING | {"factor": 32}}, ["scaling"]),
        ({"pairing": "interleaved", "theta": 1e4, "sign": -1}, ["pairing", "theta", "sign"]),
    ],
)
def test_diagnose_names_each_setting_that_differs_from_the_config(run, mistakes, settings):
    save_pair(Port(**{"theta": 5e5, "scaling": SCALING, "first_position": 3000} | mistakes))
    status, found = run("diagnose a.npy b.npy --config . --json")
    assert status == 0 and [d["setting"] for d in found["differences"]] == settings
    assert ("rounded" in mistakes) == any(
        f["kind"] == "rounded_frequencies" for f in found["findings"]
    )


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors"])
@pytest.mark.parametrize("kept", [0, 5, 40, -2])
def test_a_cut_file_gives_one_message_that_names_it(run, name, kept):
    x = Port().inputs()
    np.save("a.npy", x), np.savez("a.npz", x), save_file({"q": x}, "a.safetensors")
    whole = Path(name).read_bytes()
    Path(name).write_bytes(whole[:kept])
    status, message = run(f"diagnose {name} {name}")
    assert status == 2 and name in message
    assert kept >= 0 or name == "a.npz" or f"needs {len(whole)}" in message


@pytest.mark.parametrize("command", ["apply a.npy -o c.npy", "diagnose a.npy a.npy"])
@pytest.mark.parametrize(
    ("shape", "flags", "words"),
    [
        ((64, 2, 256), "--config .", "head size must be 128"),
        ((1, 2, 256), "--head-dim 64", "give --layout bshd"),
        ((1, 2, 256), "--head-dim 64 --layout thd", "head size must be 64"),
        ((64, 256), "--head-dim 64 --layout htd", "an axis for the heads"),
    ],
)
def test_heads_of_another_size_are_never_taken_for_tokens(run, command, shape, flags, words):
    np.save("a.npy", np.ones(shape, np.float32))
    status, message = run(f"{command} {flags}")
    assert status == 2 and words in message


def test_diagnose_asks_for_the_head_size_of_rows_that_hold_several_heads(run):
    for name, values in zip("ab", Port().tensors(), strict=True):
        np.save(name, values.reshape(64, -1).astype(np.float32))
        np.save(f"one_{name}", values[:, 0].astype(np.float32))
    status, message = run("diagnose a.npy b.npy")
    assert status == 2 and "give --head-dim" in message
    assert run("diagnose one_a.npy one_b.npy")[0] == 0


def test_diagnose_takes_the_pairing_of_an_unknown_model(run):
    Path("new.json").write_text('{"model_type": "new", "head_dim": 128, "rope_theta": 10000}')
    save_pair(Port())
    _, found = run("diagnose a.npy b.npy --config new.json --pairing interleaved --json")
    assert [difference["setting"] for difference in found["differences"]] == ["pairing"]
    assert "needs --config" in run("diagnose a.npy b.npy --pairing half")[1]


@pytest.mark.parametrize(
    "text",
    [
        "1.000000000000000000e+03\n0.000000000000000000e+00\n7.000000000000000000e+00\n",
        "\ufeff1000.0;0.0;7.0\r\n",
        '"1000","0","7"',
        "[[1000, 0, 7]]",
    ],
)
def test_positions_are_read_as_numpy_and_spreadsheets_save_them(run, text):
    np.save("q.npy", np.tile(np.float64([1, 0]), (3, 1, 1)))
    Path("positions.txt").write_text(text, "utf-8")
    assert run("apply q.npy --head-dim 2 --positions positions.txt -o out.npy")[0] == 0
    np.testing.assert_allclose(np.load("out.npy")[:, 0, 1], np.sin([1000, 0, 7]), atol=1e-12)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("position\n0\n1", "word 1 is 'position'"),
        ("0 nan", "word 2"),
        ("1e16 0", "2^53"),
        ("", "[0]"),
    ],
)
def test_bad_positions_are_named(run, text, words):
    np.save("q.npy", np.ones((2, 1, 2)))
    Path("positions.txt").write_text(text)
    assert words in run("apply q.npy --head-dim 2 --positions positions.txt -o out.npy")[1]


@pytest.mark.filterwarnings("error")
def test_inspect_gives_positive_wavelengths_for_pairs_that_turn_backwards(run):
    Path("nano.json").write_text('{"model_type": "nanochat"}')
    text = run("inspect nano.json --plot waves.png")[1]
    assert re.search(r"wavelengths +6.28 to [\d,]+ positions; the pairs turn backwards", text)


def test_pickles_are_refused(run):
    np.save("a.npy", np.array([{}]))
    assert "pickled" in run("diagnose a.npy a.npy")[1]


def test_names_from_files_stay_text(run):
    save_file({"[bold]q\x1b[2J": np.ones(1), "k": np.ones(1)}, "a.safetensors")
    assert r"[bold]q\x1b[2J" in run("diagnose a.safetensors a.safetensors")[1]


def test_inspect_marks_defaults_for_each_layer_type(run):
    Path("gemma.json").write_text('{"model_type": "gemma3_text", "rope_theta": 2000000}')
    status, text = run("inspect gemma.json --plot waves.png")
    layers = {part.split()[0]: part for part in text.split("\n\n")[1:]}
    assert status == 0 and Path("waves.png").exists()
    assert re.search(r"theta +2000000\n", layers["full_attention"])
    assert re.search(r"theta +10000 \(default\)", layers["sliding_attention"])
    assert "from_config('gemma.json', layer_type='full_attention')" in text


def test_apply_writes_the_rotation_of_a_config(run):
    port = Port(theta=5e5, scaling=SCALING, first_position=900, dtype="float32")
    before, after = (x.swapaxes(0, 1)[None] for x in port.tensors())
    np.save("q.npy", np.asfortranarray(before, np.float32))
    assert (
        run("apply q.npy q.npy --layout bhsd --config . --positions 900 -o out.safetensors")[0] == 0
    )
    for result in load_file("out.safetensors").values():
        np.testing.assert_allclose(result, after, atol=5e-6)


@pytest.mark.parametrize(
    "flags",
    [
        "--config .",
        "--pairing interleaved --rotary-dim 32 --rotary-offset -32",
        "--pairing interleaved_to_half --blocks 2",
    ],
)
def test_apply_writes_a_dump_that_check_passes(run, flags):
    save_pair(Port())
    assert run(f"apply a.npy b.npy {flags} --dump new/dump")[0] == 0
    assert run("check new/dump")[0] == 0
    status, found = run(
        "diagnose new/dump/q_normed.bin new/dump/q_roped.bin --shape 64,4,128 --json"
    )
    assert (status, found["theta"]) == (0, 5e5 if "config" in flags else 1e4)


@pytest.mark.parametrize(
    "flags",
    [
        "-o a.npy",
        "--config config.json -o config.json",
        "--rotary-dim 7 -o c.npy",
        "-o c.pt",
        "b.npy --positions 1,2 --dump dump",
    ],
)
def test_a_failed_apply_changes_no_file(run, tmp_path, flags):
    save_pair(Port())
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert run(f"apply a.npy {flags}")[0] == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_bench_reports_a_share_of_the_ceiling(run, device):
    status, result = run(f"bench --tokens 8 --device {device} --json")
    (case,) = result["cases"]
    assert status == 0 and case["share_of_ceiling"] == pytest.approx(case["copy_us"] / case["us"])


@pytest.mark.parametrize("command", ["check", "diagnose", "inspect", "apply", "bench", "info"])
def test_help_has_an_example(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"example:\n  ropekit {command} " in capsys.readouterr().out


def test_runs_as_a_module_without_pytorch():
    command = [sys.executable, "-X", "importtime", "-m", "ropekit", "info", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["version"] == ropekit.__version__
    assert not re.search(r"\| +(torch|matplotlib|rich)$", result.stderr, re.MULTILINE)


def test_the_porting_page_shows_real_output(run):
    scope, commands = {}, 0
    for language, block in re.findall(
        r"```(python|console)\n(.*?)```", PORTING_PAGE.read_text(), re.DOTALL
    ):
        if language == "python":
            exec(block, scope)
        for line, shown in re.findall(r"^\$ ropekit (.*)\n([^$]*)", block, re.MULTILINE):
            assert run(line)[1] == shown
            commands += 1
    assert commands >= 4
