"""DTensors on two gloo processes, which run this file as a script and report on each scenario."""

import datetime
import functools
import json
import os
import runpy
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch_cases import CASES, NormedAttention, assert_same, randn, rotate_half

import ropekit

try:
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
except ImportError:  # before PyTorch 2.6
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed._tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

ROPE = ropekit.Rope(8)
EXAMPLE = Path(__file__).parents[2] / "examples" / "context_parallel.py"
LOOPBACK = {
    "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # see the operations on its shards instead
        self.count += "c10d" in op.namespace
        return op(*args, **(kwargs or {}))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def matches_one_process(mesh, name, placements, communicates=False, wrap=lambda f: f, **keywords):
    case = CASES[name]
    inputs = case.inputs("cpu")
    spread = {
        key: distribute_tensor(x.detach(), mesh, placements[key]).requires_grad_()
        if key in placements
        else x
        for key, x in inputs.items()
    }
    function = case.function("cpu", **keywords)
    with Collectives() as collectives:
        function(**spread)
    assert (collectives.count > 0) == communicates

    actual, expected = wrap(function)(**spread), case.reference(**inputs)
    assert_same([whole(y) for y in actual], list(expected))
    if not communicates:
        assert [list(y.placements) for y in actual] == [placements[key] for key in "qk"]
    grads = torch.autograd.grad(sum(whole(y).sin().sum() for y in actual), list(spread.values()))
    wanted = torch.autograd.grad(sum(y.sin().sum() for y in expected), list(inputs.values()))
    assert_same([whole(grad) for grad in grads], list(wanted))


def both(*placements):
    return {"q": list(placements), "k": list(placements)}


def scenario(name, placements, **options):
    return functools.partial(matches_one_process, name=name, placements=placements, **options)


def two_mesh_dimensions(mesh):
    grid = init_device_mesh("cpu", (1, 2))
    matches_one_process(grid, "packed with padding", both(Shard(0), Shard(0)))
    matches_one_process(grid, "table per sequence", both(Shard(0), Shard(2)))


def one_token_leaves_a_rank_empty(mesh):
    x = randn(1, 2, 8)
    y = ROPE(distribute_tensor(x, mesh, [Shard(0)]), offsets=9, layout="thd")
    assert_same(y.full_tensor(), rotate_half(x, torch.tensor([9])))


def partial_sums(mesh):
    x = randn(3, 2, 8)
    y = ROPE(DTensor.from_local(x, mesh, [Partial()]), layout="thd")
    assert_same(y.full_tensor(), rotate_half(2 * x, torch.arange(3)))


def sharded_tables_and_positions(mesh):
    x, angles, at = randn(2, 4, 2, 8), randn(2, 4, 8), torch.randint(99, (3, 2, 4))
    rope = ropekit.Rope(8, axes=[0, 1, 2, 2])
    cut_x, cut_angles, cut_at = (
        distribute_tensor(tensor, mesh, [Shard(dim)])
        for tensor, dim in ((x, 1), (angles, 1), (at, 2))
    )
    with Collectives() as collectives:
        by_table = ropekit.apply(cut_x, angles=cut_angles, layout="bshd")
        by_axes = rope(cut_x, positions=cut_at, layout="bshd")
    assert collectives.count == 0
    assert_same(by_table.full_tensor(), ropekit.apply(x, angles=angles, layout="bshd"))
    assert_same(by_axes.full_tensor(), rope(x, positions=at, layout="bshd"))


def in_place_without_gradients(mesh):
    x = randn(5, 2, 8)
    cut = distribute_tensor(x.clone(), mesh, [Shard(0)])
    version = cut._version
    assert ROPE(cut, inplace=True, layout="thd") is cut
    assert cut._version > version
    assert_same(cut.full_tensor(), rotate_half(x, torch.arange(5)))


def refusals(mesh):
    x, at = randn(4, 2, 8), torch.arange(4)
    cut = distribute_tensor(x, mesh, [Shard(0)])
    cache = distribute_tensor(randn(1, 4, 2, 8), mesh, [Shard(2)])
    for error, message, call in (
        (
            ValueError,
            "inplace",
            lambda: ROPE(cut.redistribute(mesh, [Shard(2)]), inplace=True, layout="thd"),
        ),
        (ValueError, "positions must fit the global shape", lambda: ROPE(cut, positions=at[:2])),
        (ValueError, "k must have the tokens of q", lambda: ROPE(cut, cut[:2], layout="thd")),
        (ValueError, "cu_seqlens", lambda: ROPE(cut, cu_seqlens=torch.tensor([0, 5]))),
        (
            ValueError,
            "k_weight must be given",
            lambda: ROPE(cut, cut, layout="thd", norm=ropekit.Norm(1, eps=0.1)),
        ),
        (
            ValueError,
            "a table per head",
            lambda: ropekit.apply(cut, angles=randn(1, 9, 5, 8), layout="thd"),
        ),
        (TypeError, "k must be a DTensor", lambda: ROPE(cut, x, layout="thd")),
        (TypeError, "out does not take a DTensor", lambda: ROPE(cut, out=cut, layout="thd")),
        (TypeError, "store does not", lambda: ROPE(cut, cut, store=ropekit.Store(cache, at))),
        (TypeError, "shift does not", lambda: ROPE.shift(cache, at, 1)),
    ):
        with pytest.raises(error, match=message):
            call()


def joined_heads(mesh):
    """Two ranks take two heads of four each, but can't share three."""
    for heads, communicates in ((4, False), (3, True)):
        x = randn(2, 3, heads * 8)
        cut = distribute_tensor(x, mesh, [Shard(2)])
        with Collectives() as collectives:
            y = ROPE(cut, layout="bsd")
        assert (collectives.count > 0) == communicates
        expected = rotate_half(x.unflatten(2, (heads, 8)), torch.arange(3))
        assert_same(y.full_tensor(), expected.flatten(2))


def one_offset_as_a_tensor(mesh):
    x = randn(5, 2, 8)
    y = ROPE(distribute_tensor(x, mesh, [Shard(0)]), offsets=torch.tensor(9), layout="thd")
    assert_same(y.full_tensor(), rotate_half(x, torch.arange(5) + 9))


def fsdp2_trains_the_norms(mesh):
    model, plain = NormedAttention(), NormedAttention()
    plain.load_state_dict(model.state_dict())
    fully_shard(model, mesh=mesh)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, plain)]
    before = plain.k_norm.weight.clone()
    for _ in range(2):
        x = randn(3, 16)
        for outputs, optimizer in zip((model(x), plain.reference(x)), optimizers, strict=True):
            sum(y.sin().sum() for y in outputs).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert not torch.equal(plain.k_norm.weight, before)
    assert_same([whole(p) for p in model.parameters()], list(plain.parameters()))


def example(mesh):
    functions = runpy.run_path(str(EXAMPLE))
    functions["sequence_shards"](mesh)
    functions["packed_zigzag"](mesh)


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


SCENARIOS = {
    **{
        f"{name}, cut along {letter}": scenario(name, both(Shard(case.layout.index(letter))))
        for name, case in CASES.items()
        for letter in case.layout[:-1]
        if letter != "h" or case.norm != "across"
    },
    "q by heads, k whole": scenario("rope, norm", {"q": [Shard(2)], "k": [Replicate()]}),
    "q and k cut differently": scenario("per channel", {"q": [Shard(0)], "k": [Shard(1)]}),
    "replicated weights": scenario(
        "rope, norm", {**both(Shard(1)), "q_weight": [Replicate()], "k_weight": [Replicate()]}
    ),
    "a norm of k alone, cut differently": scenario("latent", {"q": [Shard(1)], "k": [Replicate()]}),
    "sharded weights and biases": scenario(
        "layer norm with a bias", {**both(Shard(1)), "q_bias": [Shard(0)], "k_weight": [Shard(0)]}
    ),
    "sharded tables per head": scenario(
        "table per head", {**both(Shard(1)), "cos": [Shard(2)], "sin": [Shard(2)]}
    ),
    "head size": scenario("per channel", both(Shard(3)), communicates=True),
    "heads under one norm": scenario("norm across heads", both(Shard(1)), communicates=True),
    "in place": scenario("rope, norm", both(Shard(1)), inplace=True),
    "compiled": scenario("table per sequence", both(Shard(2)), wrap=compiled),
    "two mesh dimensions": two_mesh_dimensions,
    "an empty shard": one_token_leaves_a_rank_empty,
    "partial sums": partial_sums,
    "sharded tables and positions": sharded_tables_and_positions,
    "in place without gradients": in_place_without_gradients,
    "refusals": refusals,
    "joined heads": joined_heads,
    "a 0-d offset": one_offset_as_a_tensor,
    "FSDP2": fsdp2_trains_the_norms,
    "the example": example,
}
# The first release of PyTorch that has what these need.
FIRST_RELEASE = {"FSDP2": (2, 8), "the example": (2, 5)}


def work(rank, folder):
    timeout = datetime.timedelta(seconds=60)
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    mesh, failures = init_device_mesh("cpu", (2,)), {}
    for name, run in SCENARIOS.items():
        torch.manual_seed(0)
        try:
            run(mesh)
            failures[name] = None
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    Path(folder, f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), folder], env=os.environ | LOOPBACK)
        for rank in range(2)
    ]
    try:
        assert [process.wait(timeout=300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_processes_agree_with_one(name, reports):
    if torch.__version__ < FIRST_RELEASE.get(name, (2, 4)):
        pytest.skip("needs a later PyTorch")
    for report in reports:
        assert report[name] is None, report[name]


@pytest.mark.slow
def test_the_example_runs_under_torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, EXAMPLE],
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("the shards match") == 2


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
