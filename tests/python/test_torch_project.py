"""`Rope.project` under autograd, autocast, torch.compile and CUDA graphs."""

import pytest
import torch
from torch.nn.functional import linear
from torch_cases import randn, rotate_half

import ropekit
from ropekit._torch import projection

ROPE = ropekit.Rope(128)
HEADS = (16, 8)


class Layer(torch.nn.Module):
    """On a GPU it is large enough to be one kernel."""

    def __init__(self, device, dtype=torch.bfloat16, stores=False):
        super().__init__()
        torch.manual_seed(0)
        like = {"device": device, "dtype": dtype}
        tokens, hidden = (4200, 1024) if device == "cuda" else (6, 64)
        self.qkv = torch.nn.Linear(hidden, 4096, **like)
        self.q_norm, self.k_norm = (torch.nn.RMSNorm(128, eps=1e-6, **like) for _ in "qk")
        for norm in (self.q_norm, self.k_norm):
            torch.nn.init.uniform_(norm.weight, 0.5, 1.5)
        self.inputs = randn(tokens, hidden, **like), 7 * torch.randperm(tokens, device=device)
        self.caches = [torch.zeros(7 * tokens, 1, 8, 128, **like) for _ in "kv" if stores]

    def forward(self, x, positions, method="project"):
        store = None
        if self.caches:
            store = ropekit.Store(self.caches[0], positions, v_cache=self.caches[1])
        return getattr(ROPE, method)(
            x,
            self.qkv.weight,
            bias=self.qkv.bias,
            heads=HEADS,
            positions=positions,
            norm=ropekit.Norm(self.q_norm, self.k_norm),
            store=store,
        )

    def exact(self, x, positions):
        qkv = linear(x.double(), self.qkv.weight.double(), self.qkv.bias.double())
        q, k, v = qkv.unflatten(1, (32, 128)).split([16, 8, 8], 1)
        q, k = (
            rotate_half(y * y.square().mean(-1, True).add(1e-6).rsqrt() * norm.weight, positions)
            for y, norm in ((q, self.q_norm), (k, self.k_norm))
        )
        return q, k, v

    def assert_right(self, results, x, positions):
        stored = [cache[positions, 0] for cache in self.caches]
        found = [result for result in results if result is not None] + stored
        for y, wanted in zip(found, self.exact(x, positions), strict=True):
            assert_close_in_bfloat16(y, wanted)


def assert_close_in_bfloat16(found, wanted):
    assert found.shape == wanted.shape
    assert (found - wanted).abs().max() <= 2**-6 * wanted.abs().max()


@pytest.fixture
def through_the_op(monkeypatch):
    """Without this, only a program for a GPU holds the op."""
    torch.compiler.reset()
    monkeypatch.setattr(projection, "may_fuse", lambda x: True)


@pytest.fixture
def hopper():
    if ropekit.info()["cutlass"] is None or torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU, and a build with CUTLASS")


@pytest.mark.parametrize("compiles", [False, True])
def test_every_input_gets_its_gradient(device, compiles, through_the_op):
    layer = Layer(device)
    x, positions = layer.inputs
    inputs = [x.requires_grad_(), *layer.parameters()]
    assert not layer(x, positions, "can_fuse")
    function = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer
    results = function(x, positions)
    grads = [torch.randn_like(result) for result in results]
    found = torch.autograd.grad(results, inputs, grads)
    wanted = torch.autograd.grad(layer.exact(x, positions), inputs, [g.double() for g in grads])
    for pair in zip(found, wanted, strict=True):
        assert_close_in_bfloat16(*pair)


def test_a_norm_that_alone_learns_gets_its_gradient(device):
    layer = Layer(device)
    layer.qkv.requires_grad_(False)
    assert layer(*layer.inputs)[1].requires_grad


@torch.no_grad()
def test_autocast_sets_the_type_as_it_does_for_linear(device):
    layer = Layer(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        results = layer(*layer.inputs)
    assert [result.dtype for result in results] == [torch.bfloat16] * 3
    layer.assert_right(results, *layer.inputs)


@torch.no_grad()
@pytest.mark.parametrize("stores", [False, True])
def test_one_compiled_graph_serves_every_token_count(device, stores, through_the_op):
    graphs = []

    def backend(module, inputs):
        graphs.append(module.code)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    layer = Layer(device, stores=stores)
    function = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for count in (len(layer.inputs[0]), 3):
        inputs = [value[:count].clone() for value in layer.inputs]
        with torch._dynamo.config.patch(error_on_recompile=True):
            layer.assert_right(function(*inputs), *inputs)
    assert "ropekit.project_" in graphs[-1] and "linear" not in graphs[-1]


@torch.no_grad()
@pytest.mark.gpu
def test_inductor_writes_the_caches():
    layer = Layer("cuda", stores=True)
    layer.assert_right(torch.compile(layer, fullgraph=True)(*layer.inputs), *layer.inputs)


@torch.no_grad()
@pytest.mark.parametrize("stores", [False, True])
def test_the_op_passes_opcheck(device, stores, monkeypatch):
    calls, op = [], projection.project_op
    monkeypatch.setattr(projection, "takes_op", lambda _: True)
    monkeypatch.setattr(projection, "project_op", lambda *values: calls.append(values))
    layer = Layer(device, stores=stores).requires_grad_(False)
    layer(*layer.inputs)
    written = ["v_out", "q_out", "k_out", "k_cache", "v_cache"]
    assert [argument.name for argument in op._schema.arguments[projection.WRITTEN]] == written
    for tensor in calls[0][projection.WRITTEN]:
        if tensor is not None:
            tensor.zero_()  # opcheck compares them, so they must hold no NaN
    torch.library.opcheck(op, calls[0])


def test_vmap_takes_two_steps():
    layer = Layer("cpu").requires_grad_(False)
    x, positions = layer.inputs
    results = torch.vmap(layer, in_dims=(0, None))(torch.stack([x, -x]), positions)
    layer.assert_right([result[1] for result in results], -x, positions)


@torch.no_grad()
@pytest.mark.gpu
def test_a_graph_replays_it_with_new_inputs(hopper):
    layer = Layer("cuda", stores=True)
    x, positions = layer.inputs
    assert layer(x, positions, "can_fuse")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = layer(x, positions)
    x.normal_()
    positions += 1
    graph.replay()
    layer.assert_right(results, x, positions)


@torch.no_grad()
@pytest.mark.gpu
def test_it_allocates_only_its_results(hopper):
    layer = Layer("cuda", stores=True)
    before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    q, _, _ = layer(*layer.inputs)
    assert torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before == q.nbytes
