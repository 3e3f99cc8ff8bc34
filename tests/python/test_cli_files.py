"""The command line loses no file, and misreads none."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from porting import Port
from safetensors.numpy import load_file, save_file

import ropekit

OLD_DUMP = Path(__file__).with_name("stored") / "dump_0_1_0"
PORT = Port(tokens=8, heads=2, head_dim=16, dtype="float32")
BEFORE, AFTER = PORT.tensors()


@pytest.fixture
def run(command_line):
    for name in "qk":
        np.save(name, BEFORE.astype(np.float32))
    Path("model").mkdir()
    Path("model/config.json").write_text('{"model_type": "llama", "head_dim": 16}')
    return command_line


def files_here():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def in_a_process(line, prelude="", redirection="", **keywords):
    code = f"import sys\nfrom ropekit._cli import main\n{prelude}\nsys.exit(main({line.split()}))"
    command = ["sh", "-c", f'exec "$0" -c "$1" {redirection}', sys.executable, code]
    environment = os.environ | {"PYTHONPATH": str(Path(ropekit.__file__).parents[1])}
    return subprocess.run(command, env=environment, **keywords).returncode


@pytest.mark.parametrize(
    "line",
    [
        "apply q.npy --config model -o model/config.json",
        "apply k.npy -o new/../k.npy",
        "apply k.npy -o link.svg",
        "apply k.npy -o hard.npy",
        f"apply q.npy --positions {'./' * 150}positions.txt -o positions.txt",
        "apply d/q_normed.bin d/k_normed.bin --shape 8,2,16 --dump new/../d --force",
        "diagnose q.npy k.npy --plot link.svg",
        "inspect model --plot config.svg",
        "check d --plot cos.svg",
    ],
    ids=lambda line: line[-40:],
)
def test_no_spelling_of_an_input_is_overwritten(run, line):
    run("apply q.npy k.npy --dump d")
    Path("positions.txt").write_text("0 1 2 3 4 5 6 7")
    links = {"link.svg": "k.npy", "config.svg": "model/config.json", "cos.svg": "d/cos.bin"}
    for link, target in links.items():
        os.symlink(target, link)
    os.link("k.npy", "hard.npy")
    files = files_here()
    status, message = run(line)
    assert status == 2 and "is an input" in message and files_here() == files


@pytest.mark.parametrize("folder", ["d", "new/../d"])
@pytest.mark.parametrize("change", ["other bytes, same time", "same bytes, later", "no note"])
def test_a_second_dump_keeps_the_ports_files_unless_forced(run, change, folder):
    assert run("apply q.npy k.npy --dump d")[0] == 0
    assert run("apply q.npy k.npy --positions 5 --dump d")[0] == 0
    roped, then = Path("d/k_roped.bin"), Path("d/k_roped.bin").stat().st_mtime_ns
    if change == "no note":
        Path("d/ropekit.json").unlink()
    elif change == "same bytes, later":
        os.utime(roped, ns=(then + 10**10,) * 2)
    else:
        roped.write_bytes(Path("d/k_normed.bin").read_bytes())
        os.utime(roped, ns=(then, then))
    files = files_here()
    status, message = run(f"apply q.npy k.npy --dump {folder}")
    assert status == 2 and "k_roped.bin" in message and files_here() == files
    assert run(f"apply q.npy k.npy --dump {folder} --force")[0] == 0
    assert run("check d")[0] == 0


def test_a_dump_of_0_1_0_gives_the_result_that_it_gave_then(run):
    shutil.copytree(OLD_DUMP, "old")
    then = json.loads(Path("old/check.json").read_text())
    status, now = run("check old --json")
    for name in "qk":
        now[name] = {key: now[name][key] for key in then[name]}
    assert status == 0 and {key: now[key] for key in then} == then
    assert "--force" in run("apply q.npy k.npy --dump old")[1]


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_written_through_and_permissions_stay(run, exists):
    if exists:
        Path("model/out.npy").touch(0o600)
    os.symlink("model/out.npy", "link.npy")
    assert run("apply q.npy -o link.npy")[0] == 0 and Path("link.npy").is_symlink()
    np.testing.assert_allclose(np.load("model/out.npy"), AFTER, atol=1e-6)
    assert not exists or stat.S_IMODE(os.stat("model/out.npy").st_mode) == 0o600


def test_a_pipe_is_written_into(run):
    os.mkfifo("pipe.npy")
    held = os.open("pipe.npy", os.O_RDWR)  # so that neither end waits for the other to open
    with ThreadPoolExecutor() as pool, open("pipe.npy", "rb") as pipe:
        received = pool.submit(pipe.read)
        status, _ = run("apply q.npy -o pipe.npy")
        os.close(held)
        np.testing.assert_allclose(np.load(BytesIO(received.result())), AFTER, atol=1e-6)
    assert status == 0 and Path("pipe.npy").is_fifo()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_in_the_middle_of_a_write_leaves_the_old_dump_and_nothing_else(run, name):
    run("apply q.npy k.npy --dump d")
    files = files_here()
    prelude = (
        "import os, signal\n"
        "sys.addaudithook(lambda event, about: event == 'os.chmod' and "
        f"os.kill(os.getpid(), signal.{name}))"
    )
    status = in_a_process("apply q.npy k.npy --positions 9 --dump d", prelude)
    assert status == -getattr(signal, name) and files_here() == files


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
def test_running_out_of_memory_leaves_no_temporary_file(run, suffix):
    """The limit has room for the input and the result, and not for a third copy."""
    np.save("big.npy", np.ones((1 << 16, 2, 128), np.float32))
    prelude = (
        "import resource, ropekit._cli.apply\n"
        "ropekit.set_num_threads(1)\n"
        "used = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()\n"
        "resource.setrlimit(resource.RLIMIT_AS, (used + (160 << 20),) * 2)"
    )
    status = in_a_process(f"apply big.npy -o out.{suffix}", prelude)
    assert (status, Path(f"out.{suffix}").exists()) in ((0, True), (2, False))
    assert not list(Path().glob(".ropekit*"))


@pytest.mark.parametrize("passes", [True, False])
def test_the_status_is_the_verdict_when_nobody_reads_the_output(run, passes):
    run("apply q.npy k.npy --dump d")
    if not passes:
        shutil.copy("d/q_normed.bin", "d/q_roped.bin")
    reader, writer = os.pipe()
    os.close(reader)
    assert in_a_process("check d", stdout=writer) == (not passes)
    os.close(writer)
    assert in_a_process("check d", redirection=">&- 2>&-") == (not passes)


@pytest.mark.parametrize("command", ["apply {} -o out.npy", "diagnose {0} {0}"])
@pytest.mark.parametrize(
    ("dtype", "shape", "words"),
    [("float32", "-1,2,16", "depends on --dtype"), ("float16", "8,2,16", "looks like float16")],
)
def test_the_type_of_a_raw_file_is_not_guessed(run, command, dtype, shape, words):
    BEFORE.astype(dtype).tofile("q.bin")
    status, message = run(f"{command.format('q.bin')} --shape {shape}")
    assert status == 2 and words in message
    assert run(f"apply q.bin --shape {shape} --dtype {dtype} -o out.npy")[0] == 0
    np.testing.assert_allclose(np.load("out.npy"), AFTER, atol=5e-3)


def test_a_header_is_not_taken_for_raw_values(run):
    shutil.copy("q.npy", "q.bin")
    assert "end in .npy" in run("apply q.bin --shape -1,2,16 --dtype float32 -o out.npy")[1]


@pytest.mark.parametrize(
    ("shape", "vague", "clear"),
    [
        ((8, 32), "", "--head-dim 16"),
        ((1, 8, 32), "", "--head-dim 16 --layout bsd"),
        ((1, 8, 32), "--layout bshd", "--head-dim 16 --layout bshd"),
        ((2, 8, 16), "--layout bshd --config model", "--layout bsd --config model"),
        ((2, 8, 512), "", "--head-dim 16 --layout bsd"),
    ],
)
def test_rows_of_several_heads_are_split_or_refused(run, shape, vague, clear):
    port = Port(tokens=8, heads=shape[-1] // 16, head_dim=16, dtype="float32")
    before, after = (np.broadcast_to(x.reshape(8, -1), shape) for x in port.tensors())
    np.save("x.npy", before)
    status, message = run(f"apply x.npy {vague} -o out.npy")
    assert status == 2 and "--head-dim" in message
    assert run(f"apply x.npy {clear} -o out.npy")[0] == 0
    np.testing.assert_allclose(np.load("out.npy"), after, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "first", "words"),
    [("float16", 4096, "16-bit"), ("bfloat16", 300, "16-bit"), ("float32", 2**24, "2^24")],
)
def test_positions_in_a_type_too_narrow_for_them_are_refused(run, dtype, first, words):
    np.save("positions.npy", (first + np.arange(8)).astype(dtype))
    status, message = run("apply q.npy --positions positions.npy -o out.npy")
    assert status == 2 and words in message


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("kind", ["<i", ">i", ">u"])
def test_bits_are_read_in_the_files_byte_order(run, dtype, kind):
    size = np.dtype(dtype).itemsize
    np.save("bits.npy", BEFORE.astype(dtype).view(f"{kind[1]}{size}").astype(f"{kind}{size}"))
    assert run(f"apply bits.npy --dtype {dtype} -o out.safetensors")[0] == 0
    np.testing.assert_allclose(load_file("out.safetensors")["q"].astype(float), AFTER, atol=0.03)


@pytest.mark.parametrize(
    "damage",
    [{"shape": [4, 2, 16]}, {"dtype": "F16"}, {"data_offsets": [4, 1028]}, {"shape": [-8, -2, 16]}],
    ids=str,
)
def test_safetensors_whose_offsets_disagree_with_their_shapes_are_refused(run, damage):
    save_file(dict.fromkeys("ab", BEFORE.astype(np.float32)), "x.safetensors")
    data = Path("x.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:end])
    header = json.dumps(entries | {"a": entries["a"] | damage}).encode()
    Path("x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    status, message = run("apply x.safetensors:a -o out.npy")
    assert status == 2 and "x.safetensors" in message


def test_a_shape_that_no_input_has_is_refused_and_a_text_files_header_is_skipped(command_line):
    np.save("q.npy", np.ones((3, 2, 8), np.float32))
    np.savetxt("p.txt", [5, 9, 2], header="positions of layer 0")
    assert "has its own, [3, 2, 8]" in command_line("apply q.npy --shape 2,3,8 -o y.npy")[1]
    result = command_line("apply q.npy --shape -1,2,8 --positions p.txt -o y.npy --json")[1]
    assert result["position_range"] == [2, 9]
