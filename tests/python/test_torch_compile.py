"""torch.compile, torch.export, the registered ops and CUDA graphs."""

import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch_cases import CASES, assert_same, randn, results_and_gradients, rotate_half

import ropekit

ROPE = ropekit.Rope(8)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", dynamic=False):
    return torch.compile(function, fullgraph=True, dynamic=dynamic, backend=backend)


@pytest.mark.parametrize(
    ("name", "inplace"),
    [
        ("packed with padding", False),
        ("rope", True),
        ("norm across heads", True),
        ("joined heads", False),
        ("heads first, weight per head", False),
        ("norm after, with padding", False),
        ("no weights", False),
        ("latent", True),
        ("no rotation", False),
        ("table per head", False),
    ],
)
def test_compiled_gradients_are_those_of_the_separate_steps(name, inplace, device):
    case = CASES[name]
    inputs = case.inputs(device)
    function = compiled(case.function(device, inplace=inplace), dynamic=not inplace)
    assert_same(
        results_and_gradients(function, inputs), results_and_gradients(case.reference, inputs)
    )


def _normed(x, weight, **options):
    return ROPE(x, layout="thd", norm=ropekit.Norm(weight, **{"eps": 0.5, **options}))


def _stored(x, scale):
    cache, slots = x.new_zeros(1, *x.shape), torch.arange(len(x))
    ROPE(x, x, store=ropekit.Store(cache, slots, k_scale=scale))
    return cache


def _shifted(x, delta):
    cache = x[None].clone()
    ROPE.shift(cache, torch.arange(len(x)), delta)
    return cache


def _windowed(x, **window):
    return ropekit.apply(x, angles=x[:, 0, :4], layout="thd", **{"rotary_dim": 4, **window})


NUMBERS = {
    "weight": (_normed, 1, 1.0),
    "eps": (lambda x, n: _normed(x, 1, eps=n), 2, 0.25),
    "weight_offset": (lambda x, n: _normed(x, x[0, 0], weight_offset=n), 2, 0.25),
    "out_scale": (lambda x, n: ROPE(x, layout="thd", out=x.clone(), out_scale=n), 2, 0.25),
    "k_scale": (_stored, 2, 0.25),
    "offsets and seq_len": (lambda x, n: ROPE(x, layout="thd", offsets=n, seq_len=9 * n), 2, 3),
    "adjoint": (lambda x, n: ROPE(x, layout="thd", adjoint=n), 0, 1),
    "delta": (_shifted, 2, 3),
    "rotary_dim": (lambda x, n: _windowed(x, rotary_dim=n), 4, 8),
    "rotary_offset and blocks": (lambda x, n: _windowed(x, rotary_offset=n, blocks=n), 1, 2),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_may_be_symbolic(name):
    """The compiler makes it so once it has seen another value there, in whichever call."""
    function, *numbers = NUMBERS[name]
    x, traced = randn(3, 2, 8), compiled(function, dynamic=True)
    for number in numbers:
        assert_same(traced(x, number), function(x, number))


def test_the_compiled_norm_is_one_op_each_way_and_saves_only_its_inputs(device):
    graphs = []

    def keep(module, _):
        graphs.append(module.graph)
        return torch._functorch.aot_autograd.make_boxed_func(module)

    partition = torch._functorch.partitioners.min_cut_rematerialization_partition
    case = CASES["rope, norm"]
    inputs = case.inputs(device)
    function = compiled(
        case.function(device), aot_autograd(fw_compiler=keep, partition_fn=partition)
    )
    assert_same(
        results_and_gradients(function, inputs), results_and_gradients(case.reference, inputs)
    )
    forward, backward = (
        [node.target for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
        for graph in graphs
    )
    assert forward == [torch.ops.ropekit.rotate.default]
    assert backward == [torch.ops.ropekit.norm_backward.default]
    saved = list(graphs[0].nodes)[-1].args[0][2:]
    assert [node.op for node in saved] == ["placeholder"] * len(inputs)


def test_a_compiled_norm_in_place_on_its_own_input_keeps_the_old_values(device):
    x, weight = randn(3, 2, 8, device=device, grad=True), randn(8, device=device, grad=True)

    def function(x, inplace):
        return ROPE(x, norm=ropekit.Norm(weight, eps=1e-6), inplace=inplace, layout="thd")

    expected = torch.autograd.grad(function(x, False), (x, weight), x)
    result = compiled(function, "inductor")(x * 1, True)
    assert_same(torch.autograd.grad(result, (x, weight), x), expected)


@pytest.mark.skipif(torch.__version__ < (2, 5), reason="Inductor fails on a symbolic offset")
def test_packed_qkv_compiles_once_for_all_lengths_and_is_not_copied(device):
    with forward_ad.dual_level():  # from here on, the ops look for tangents in every call
        ROPE(forward_ad.make_dual(*torch.ones(2, 1, 1, 8)), layout="thd")

    def step(qkv, caches, positions, slots, past):
        q, k, v = qkv[:, :4], qkv[:, 4:6], qkv[:, 6:]
        store = ropekit.Store(caches[0], slots, v=v, v_cache=caches[1], k_scale=0.5)
        ROPE(q, k, positions=positions, offsets=past, inplace=True, store=store)

    function = compiled(step, "inductor", dynamic=True)
    for length in (5, 7, 11):
        qkv = randn(length, 8, 8, device=device, dtype=torch.float32)
        types = (torch.float8_e4m3fn, torch.bfloat16)
        caches = [torch.zeros(3, 4, 2, 8, device=device, dtype=dtype) for dtype in types]
        rest = (
            torch.arange(length, device=device),
            torch.arange(length, device=device),
            length + 20,
        )
        expected = (qkv.clone(), [cache.clone() for cache in caches])
        step(*expected, *rest)
        if length == 5:
            _, (code,) = run_and_get_code(function, qkv, caches, *rest)
        else:
            with torch._dynamo.config.patch(error_on_recompile=True):
                function(qkv, caches, *rest)
        for got, want in zip((qkv, *caches), (expected[0], *expected[1]), strict=True):
            assert torch.equal(got.view(torch.uint8), want.view(torch.uint8))
    body = code[code.index("def call(") :].split("\n\n\n")[0]
    assert "ropekit.rotate_" in body
    assert "empty_strided" not in body or torch.__version__ < (2, 6)


@pytest.mark.skipif(torch.__version__ < (2, 5), reason="Inductor fails on a symbolic offset")
@pytest.mark.parametrize(
    ("written", "layer"), [("out", 0), ("caches", 0), ("shift", 0), ("caches", 1), ("qkv", 1)]
)
def test_a_compiled_call_writes_slices_of_one_buffer(device, written, layer):
    def step(qkv, buffer, at):
        q, k, v = qkv[:, :4], qkv[:, 4:6], qkv[:, 6:]
        if written == "qkv":
            return ROPE(q, k, positions=at, inplace=True)
        if written == "out":
            return ROPE(q, k, positions=at, out=(buffer[0, 0, :, 3:7], buffer[0, 0, :, 7:]))
        k_cache, v_cache = buffer[0, :, :, :2], buffer[1, :, :, :2]
        if written == "shift":
            return ROPE.shift(v_cache, at, 3)
        return ROPE(q, k, positions=at, store=ropekit.Store(k_cache, at, v=v, v_cache=v_cache))

    def run(function):
        qkv, buffer = (x.clone() for x in layers)
        return function(qkv[layer], buffer[layer], torch.arange(5, device=device)), qkv, buffer

    layers = randn(2, 5, 8, 8, device=device), randn(2, 2, 3, 5, 9, 8, device=device)
    found = run(compiled(step, "inductor", dynamic=True))
    torch.testing.assert_close(found, run(step), rtol=0, atol=0)


def test_store_out_shift_and_tables_compile(device):
    def step(q, k, cache, out, slots):
        results = ROPE(q, k, store=ropekit.Store(cache, slots))
        ROPE.shift(cache, slots, slots)
        ROPE.shift(cache, slots[:1], q.shape[0])
        ROPE(q, out=out, offsets=q.shape[0], layout="thd")
        return results, ROPE.tables(slots), ROPE.tables(slots, dtype=torch.float64), cache, out

    q, k = randn(3, 2, 8, device=device), randn(3, 1, 8, device=device)
    cache, slots = randn(2, 4, 1, 8, device=device), torch.tensor([6, -1, 2], device=device)
    actual = compiled(step, dynamic=True)(q, k, cache.clone(), torch.zeros_like(q), slots)
    assert_same(actual, step(q, k, cache.clone(), torch.zeros_like(q), slots))


def test_checkpointing_and_functorch_compile(device):
    x, at = randn(3, 2, 8, device=device, grad=True), torch.arange(3, device=device)
    (expected,) = torch.autograd.grad(rotate_half(x.exp(), at).sin().sum(), x)

    def loss(x):
        return ROPE(x.exp(), layout="thd").sin().sum()

    compiled(lambda x: checkpoint(loss, x, use_reentrant=False))(x).backward()
    assert_same(x.grad, expected)
    assert_same(compiled(torch.func.grad(loss))(x.detach()), expected)


def test_compiled_forward_mode_never_drops_a_tangent(device):
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(
                ROPE(forward_ad.make_dual(x, x), layout="thd") + forward_ad.make_dual(x, x)
            ).tangent

    x = randn(3, 2, 8, device=device)
    assert_same(compiled(tangent)(x), rotate_half(x, torch.arange(3, device=device)) + x)


@pytest.mark.filterwarnings("error:Dynamo ")
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, at: (x.int(), at), "q must .*int32"),
        (lambda x, at: (x, at.half()), "positions must .*float16"),
        (lambda x, at: (x.to_sparse(), at), "q must be a dense tensor"),
        (lambda x, at: (x, at.to("meta")), "positions must be on the device of q"),
    ],
)
def test_bad_tensors_get_the_same_message_when_compiled(spoil, message, compiles, device):
    def function(x, at):
        return ROPE(x, positions=at)

    function = torch.compile(function, backend="aot_eager") if compiles else function
    # The compiler wraps what is raised while it traces.
    with pytest.raises((TypeError, ValueError, torch._dynamo.exc.TorchRuntimeError), match=message):
        function(*spoil(randn(3, 2, 8, device=device), torch.arange(3, device=device)))


@pytest.mark.gpu
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_tensors_on_different_devices_are_refused(grad, compiles):
    def function(x, at):
        return ROPE(x, positions=at)

    with pytest.raises((ValueError, RuntimeError), match=r"positions must be on .*cuda"):
        (compiled(function) if compiles else function)(
            randn(3, 2, 8, device="cuda", grad=grad), torch.arange(3)
        )


class OpCalls(TorchDispatchMode):
    """Keeps the last arguments of each of ropekit's ops."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "ropekit":
            self.arguments[op] = args
        return op(*args, **(kwargs or {}))


def test_every_op_passes_opcheck(device):
    case = CASES["rope, norm"]
    q, k, v, cache = (randn(*shape, 2, 8, device=device) for shape in ((3,), (3,), (3,), (2, 2)))
    slots = torch.tensor([3, -1, 0], device=device)
    with OpCalls() as calls:
        results_and_gradients(case.function(device), case.inputs(device))
        ROPE(q, k, inplace=True, store=ropekit.Store(cache, slots, v=v, v_cache=cache.clone()))
        ROPE.shift(cache, slots, 2)
        ROPE.tables(slots)
    calls.arguments[torch.ops.ropekit.snapshot.default] = (q,)
    assert len(calls.arguments) == 6
    for op, arguments in calls.arguments.items():
        learns = op is torch.ops.ropekit.rotate.default
        torch.library.opcheck(
            op, tuple(x.detach() if torch.is_tensor(x) and not learns else x for x in arguments)
        )


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rope = ropekit.Rope(8, theta=500.0)

    def forward(self, x, positions):
        y = self.rope(x, positions=positions)
        return self.rope(y, offsets=x.shape[0], inplace=True, layout="thd")


def exported(device, strict):
    length = torch.export.Dim("length")
    example = (randn(3, 2, 8, device=device), torch.arange(3, device=device))
    return torch.export.export(Layer(), example, dynamic_shapes=({0: length},) * 2, strict=strict)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_and_trains_at_another_length(strict, device):
    x, at = randn(5, 2, 8, device=device, grad=True), torch.arange(5, device=device)
    actual, expected = (
        exported(device, strict).module()(x, 3 * at),
        rotate_half(x, 4 * at + 5, 500.0),
    )
    assert_same(actual, expected)
    assert_same(torch.autograd.grad(actual, x, x), torch.autograd.grad(expected, x, x))


def run_python(code, *arguments):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    result = subprocess.run(
        [sys.executable, "-c", code, *arguments],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(torch.__version__ < (2, 6), reason="it can't load a custom op that writes")
def test_a_new_process_that_imports_ropekit_first_loads_a_program_and_compiles(tmp_path):
    x, at = randn(4, 2, 8), torch.arange(4)
    torch.export.save(exported("cpu", strict=False), tmp_path / "layer.pt2")
    torch.save((x, at, rotate_half(x, 2 * at + 4, 500.0)), tmp_path / "data.pt")
    code = """
import importlib.util, sys
import numpy, ropekit
ropekit.Rope(8)(numpy.ones((3, 2, 8)), inplace=True, layout="thd")
assert importlib.util.find_spec("torch") and "torch" not in sys.modules
import torch
assert "torch._dynamo" not in sys.modules
x, at, expected = torch.load(sys.argv[1] + "/data.pt")
program = torch.export.load(sys.argv[1] + "/layer.pt2")
rope = ropekit.Rope(8)
rotate = lambda x: rope(x, layout="thd")
assert torch.equal(torch.compile(rotate, fullgraph=True, backend="eager")(x), rotate(x))
torch.testing.assert_close(program.module()(x, at), expected)
"""
    run_python(code, tmp_path)


@pytest.mark.slow
def test_the_first_call_may_be_compiled_when_torch_was_imported_first():
    run_python("""
import torch, ropekit
rope, x = ropekit.Rope(8), torch.randn(3, 2, 8)
rotate = lambda x: rope(x, layout="thd")
assert torch.equal(torch.compile(rotate, fullgraph=True, backend="eager")(x), rotate(x))
""")


@pytest.mark.gpu
def test_a_cuda_graph_replays_forward_and_backward_with_new_positions():
    x, weight = randn(3, 2, 8, device="cuda", grad=True), randn(8, device="cuda", grad=True)
    positions = torch.arange(3, device="cuda")

    def step():
        y = ROPE(x, positions=positions, norm=ropekit.Norm(weight, eps=1e-6))
        return y.detach(), *torch.autograd.grad(
            ROPE(y, positions=positions).sin().sum(), (x, weight)
        )

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    positions += 100
    graph.replay()
    assert_same(captured, step())


@pytest.mark.gpu
def test_inductors_cuda_graphs_follow_new_inputs():
    function = torch.compile(
        lambda x, at: ROPE(x * 2, positions=at), fullgraph=True, mode="reduce-overhead"
    )
    for start in range(4):
        x, at = randn(3, 2, 8, device="cuda"), torch.arange(3, device="cuda") + start
        assert_same(function(x, at), rotate_half(x * 2, at))
