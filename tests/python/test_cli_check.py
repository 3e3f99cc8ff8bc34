import json

import numpy as np
import pytest
from porting import Port

import ropekit
from ropekit._cli import main

USUAL = {"tokens": 5, "theta": 1e6, "eager": True}


def write_dump(folder, made_by=None, tables=None, transpose=False):
    tables = tables or Port(**USUAL)
    files = {name: np.tile(f(tables.angles()), 2) for name, f in (("cos", np.cos), ("sin", np.sin))}
    for name, heads in (("q", 64), ("k", 4)):
        pair = Port(**USUAL | {"heads": heads} | (made_by or {})).tensors()
        files[f"{name}_normed"], files[f"{name}_roped"] = (x.swapaxes(0, transpose) for x in pair)
    for name, values in files.items():
        (folder / f"{name}.bin").write_bytes(values.astype("bfloat16").tobytes())


def check(capsys, folder, *flags):
    status = main(["check", str(folder), "--json", *flags])
    return status, json.loads(capsys.readouterr().out)


def edit(path, where, value):
    values = np.fromfile(path, "bfloat16").reshape(5, -1, 128)
    values[where] = value
    path.write_bytes(values.tobytes())


def test_passes_a_dump_from_transformers_qwen3(tmp_path, capsys, device):
    torch = pytest.importorskip("torch")
    qwen3 = pytest.importorskip("transformers.models.qwen3.modeling_qwen3")
    torch.manual_seed(0)
    q, k = (qwen3.Qwen3RMSNorm(128)(torch.randn(1, 5, heads, 128)).bfloat16() for heads in (64, 4))
    config = qwen3.Qwen3Config(rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    cos, sin = qwen3.Qwen3RotaryEmbedding(config)(q, torch.arange(5)[None])
    q_roped, k_roped = qwen3.apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=2)
    files = {
        "q_normed": q,
        "k_normed": k,
        "q_roped": q_roped,
        "k_roped": k_roped,
        "cos": cos,
        "sin": sin,
    }
    for name, tensor in files.items():
        tensor.detach().view(torch.int16).numpy().tofile(tmp_path / f"{name}.bin")

    status, result = check(capsys, tmp_path, "--device", device)
    assert (status, result["tokens"], result["q"]["heads"], result["k"]["heads"]) == (0, 5, 64, 4)
    assert 0 < result["q"]["relative_error"] < 4e-3


@pytest.mark.parametrize(
    ("mistake", "cause", "words"),
    [
        ({"pairing": "interleaved"}, "pairing", "is interleaved, not half"),
        ({"pairing": "interleaved_to_half"}, "pairing", "is interleaved_to_half"),
        ({"sign": -1}, "reversed", "backwards"),
        ({"swapped": True}, "cos_sin_swapped", "swapped"),
        ({"theta": 1e4}, "theta", "is 10000, but the tables have 1000000"),
        ({"first_position": 1}, "first_position", "is 1, but the tables have 0"),
        ({"rotary_dim": 64}, "rotary_dim", "is 64, but the tables have 128"),
        ({"amplitude": 1.2}, "amplitude", "is 1.2"),
        ({"scaling": {"rope_type": "linear", "factor": 4}}, "scaling", "linear (factor 4)"),
        ({"positions": np.zeros(5)}, "no_rotation", "No rotation"),
        ({"positions": np.array([0, 1, 2, 0, 1])}, "irregular_positions", "0..2, 0..1"),
    ],
)
def test_names_a_planted_mistake(tmp_path, capsys, mistake, cause, words):
    write_dump(tmp_path, mistake)
    status, result = check(capsys, tmp_path)
    assert status == 1 and {found["kind"] for found in result["causes"]} == {cause}
    assert words in result["causes"][0]["message"]


def test_names_a_swapped_layout_and_passes_once_it_is_given(tmp_path, capsys):
    write_dump(tmp_path, transpose=True)
    assert [cause["kind"] for cause in check(capsys, tmp_path)[1]["causes"]] == ["axes_swapped"]
    assert check(capsys, tmp_path, "--layout", "bhsd")[0] == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize(
    ("head_dim", "dtype", "copies", "words"),
    [
        (64, "bfloat16", 2, "needs --head-dim 64."),
        (128, "float16", 2, "needs --dtype float16."),
        (128, "float32", 2, "needs --dtype float32."),
        (256, "float32", 2, "needs --head-dim 256 --dtype float32."),
        (128, "bfloat16", 1, "needs tables with a value for each channel"),
    ],
)
def test_names_the_flags_that_a_right_dump_needs(
    tmp_path, capsys, layout, head_dim, dtype, copies, words
):
    port = Port(tokens=32, head_dim=head_dim, dtype=dtype)
    files = {f.__name__: np.tile(f(port.angles()), copies) for f in (np.cos, np.sin)}
    for name in "qk":
        pair = (x.swapaxes(0, layout == "bhsd") for x in port.tensors())
        files[f"{name}_normed"], files[f"{name}_roped"] = pair
    for name, values in files.items():
        (tmp_path / f"{name}.bin").write_bytes(values.astype(dtype).tobytes())
    status, result = check(capsys, tmp_path, "--layout", layout)
    (cause,) = result["causes"]
    assert (status, cause["kind"]) == (1, "misread") and words in cause["message"]


@pytest.mark.parametrize("head_dim", [128, 64])
@pytest.mark.parametrize(
    ("pairing", "blocks", "laid_out_for"),
    [
        ("interleaved", 1, "half"),
        ("half", 1, "interleaved"),
        ("half", 2, "half"),
        ("interleaved_to_half", 1, "interleaved"),
    ],
)
def test_names_tables_that_are_laid_out_for_another_pairing(
    tmp_path, capsys, head_dim, pairing, blocks, laid_out_for
):
    rope, positions = ropekit.Rope(head_dim, pairing=pairing, blocks=blocks), np.arange(100, 108)
    spread = {"half": lambda x: np.tile(x, 2), "interleaved": lambda x: np.repeat(x, 2, axis=1)}
    files = dict(
        zip(("cos", "sin"), map(spread[laid_out_for], rope.tables(positions)), strict=True)
    )
    for name in "qk":
        x = np.random.default_rng(0).normal(size=(8, 4, head_dim))
        files[f"{name}_normed"], files[f"{name}_roped"] = x, rope(x, positions=positions)
    for name, values in files.items():
        (tmp_path / f"{name}.bin").write_bytes(values.astype("bfloat16").tobytes())
    status, result = check(capsys, tmp_path, "--pairing", pairing, "--blocks", str(blocks))
    (cause,) = result["causes"]
    assert (status, cause["kind"]) == (1, "table_layout" if head_dim == 128 else "misread")
    assert f"not for {laid_out_for} pairing" in cause["message"]
    assert ("--head-dim 64" in cause["message"]) == (head_dim == 64)


def test_one_wrong_value_is_not_put_down_to_a_wider_type(tmp_path, capsys):
    write_dump(tmp_path)
    edit(tmp_path / "k_roped.bin", (3, 2, 76), 40)
    assert [cause["kind"] for cause in check(capsys, tmp_path)[1]["causes"]] == ["unexplained"]


def test_a_wrong_early_token_is_not_put_down_to_another_head_size(tmp_path, capsys):
    """With no turn at all, every head size explains the later tokens."""
    still = {"tokens": 64, "positions": np.zeros(64)}
    write_dump(tmp_path, still, Port(**still))
    values = np.fromfile(tmp_path / "k_roped.bin", "bfloat16")
    values[0] = 400
    values.tofile(tmp_path / "k_roped.bin")
    assert [cause["kind"] for cause in check(capsys, tmp_path)[1]["causes"]] == ["unexplained"]


def test_says_where_the_error_is_in_k_alone(tmp_path, capsys):
    write_dump(tmp_path)
    edit(tmp_path / "k_roped.bin", (3, 2, 77), 40)
    status, result = check(capsys, tmp_path, "--plot", str(tmp_path / "error.png"))
    assert (status, result["q"]["passed"]) == (1, True)
    assert result["k"]["worst"] == {"token": 3, "head": 2, "channel": 77}
    assert "tokens 3 and heads 2 and channels 77" in result["causes"][0]["message"]
    assert (tmp_path / "error.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["q_normed", "k_roped", "sin"])
def test_a_nan_fails_at_any_tolerance(tmp_path, capsys, name):
    write_dump(tmp_path)
    edit(tmp_path / f"{name}.bin", (4, 0, 1), np.nan)
    status, result = check(capsys, tmp_path, "--tolerance", "1e9")
    assert status == 1 and f"{name}.bin has NaN" in result["causes"][0]["message"]


@pytest.mark.parametrize("kept", [None, 0, 1000, 1280])
def test_a_missing_or_cut_file_is_named_with_its_right_size(tmp_path, capsys, kept):
    write_dump(tmp_path)
    path = tmp_path / "k_roped.bin"
    path.unlink() if kept is None else path.write_bytes(path.read_bytes()[:kept])
    assert main(["check", str(tmp_path)]) == 2
    output, message = capsys.readouterr()
    assert (
        not output and message.count("\n") == 1 and "k_roped.bin" in message and "5120" in message
    )


def test_what_explains_q_is_not_claimed_for_an_unrelated_k(tmp_path, capsys):
    write_dump(tmp_path, {"theta": 1e4})
    edit(tmp_path / "k_roped.bin", ..., np.random.default_rng(9).normal(size=(5, 4, 128)))
    _, result = check(capsys, tmp_path)
    causes = {found["kind"]: found["tensors"] for found in result["causes"]}
    assert causes == {"theta": ["q"], "unexplained": ["k"]}
