"""Calls that PyTorch intercepts: functorch, modes, subclasses, autocast and tracing."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch_cases import CASES, STAGE_CASES, assert_same, randn, results_and_gradients, rotate_half

import ropekit

ROPE = ropekit.Rope(8)


def scalar(function):
    return lambda inputs: sum(y.sin().sum() for y in function(**inputs))


def jvp_of(function):
    return lambda inputs: func.jvp(function, (inputs,), ({n: x.cos() for n, x in inputs.items()},))[
        1
    ]


def batched(function, names=None):
    def run(inputs):
        dims = {name: 1 if names is None or name in names else None for name in inputs}
        stacked = {n: torch.stack((x, x.cos()), 1) if dims[n] else x for n, x in inputs.items()}
        return func.vmap(function, (dims,))(stacked)

    return run


def late_vjp(function):
    def run(inputs):
        result, pull_back = func.vjp(function, inputs)
        with torch.no_grad():
            return pull_back(result)

    return run


TRANSFORMS = {
    "grad": func.grad,
    "late vjp": late_vjp,
    "jvp": jvp_of,
    "jvp of jvp": lambda f: jvp_of(jvp_of(f)),
    "jvp of grad": lambda f: jvp_of(func.grad(f)),
    "grad of jvp": lambda f: func.grad(jvp_of(f)),
    "grad of grad": lambda f: func.grad(lambda x: sum(g.sum() for g in func.grad(f)(x).values())),
    "vmap of all": batched,
    "vmap of q and k": lambda f: batched(f, ("q", "k")),
    "vmap of grad": lambda f: batched(func.grad(f), ("q", "k")),
    "grad of vmap": lambda f: func.grad(lambda x: batched(f, ("q", "k"))(x).sum()),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    ("name", "inplace"),
    [("table per sequence", True), ("rope, norm", False), ("norm with padding", True)],
)
def test_functorch_agrees_with_the_separate_steps(name, inplace, transform, device):
    case = CASES[name]
    inputs = {key: x.detach() for key, x in case.inputs(device).items()}
    actual = TRANSFORMS[transform](scalar(case.function(device, inplace=inplace)))(inputs)
    assert_same(actual, TRANSFORMS[transform](scalar(case.reference))(inputs))


@pytest.mark.parametrize("transform", ["jvp", "vmap of q and k", "vmap of grad"])
@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].layout in ("bsd", "htd")])
def test_functorch_takes_the_other_3d_layouts(name, transform, device):
    test_functorch_agrees_with_the_separate_steps(name, False, transform, device)


@pytest.mark.parametrize("transform", ["jvp", "grad of grad", "vmap of q and k"])
@pytest.mark.parametrize(
    "name", [*STAGE_CASES, "layer norm with a bias", "no weights", "no rotation"]
)
def test_functorch_takes_every_norm_and_table(name, transform, device):
    test_functorch_agrees_with_the_separate_steps(name, False, transform, device)


def test_vmap_takes_one_of_q_and_k_or_the_positions(device):
    q, k = randn(4, 3, 2, 8, device=device), randn(3, 1, 8, device=device)
    at = torch.arange(12, device=device).reshape(4, 3)
    assert_same(
        func.vmap(lambda q: ROPE(q, k, layout="thd"))(q),
        (rotate_half(q, at[0]), rotate_half(k, at[0]).expand(4, 3, 1, 8)),
    )
    assert_same(
        func.vmap(lambda at: ROPE(k, positions=at))(at), rotate_half(k.expand(4, 3, 1, 8), at)
    )
    assert_same(func.vmap(ROPE.tables)(at), ROPE.tables(at))


def test_vmap_refuses_to_write_a_cache(device):
    x, slots = randn(2, 3, 2, 8, device=device), torch.arange(3, device=device)
    with pytest.raises(ValueError, match="store cannot be used under vmap"):
        func.vmap(lambda k: ROPE(k, k, store=ropekit.Store(x.clone(), slots)))(x)
    with pytest.raises(RuntimeError, match="Batching rule"):
        func.vmap(lambda cache: ROPE.shift(cache, slots, 1))(x[:, None])


def test_tangents_that_cannot_be_given_are_refused(device):
    x, at = randn(3, 2, 8, device=device), randn(3, device=device)
    with pytest.raises(ValueError, match="positions must not have a tangent"):
        func.jvp(lambda at: ROPE(x, positions=at), (at,), (at,))
    with pytest.raises(ValueError, match="tables"):
        func.jvp(ROPE.tables, (at,), (at,))
    with pytest.raises(ValueError, match="out has no derivative"):
        func.jvp(lambda x: ROPE(x, out=torch.empty_like(x), layout="thd"), (x,), (x,))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", ["rope", "rope, norm"])
def test_a_vectorised_jacobian_matches_the_separate_steps(name, device):
    case = CASES[name]
    inputs = case.inputs(device)
    actual, expected = (
        torch.autograd.functional.jacobian(
            lambda q, f=f: f(**{**inputs, "q": q})[0], inputs["q"], vectorize=vectorize
        )
        for f, vectorize in ((case.function(device), True), (case.reference, False))
    )
    assert_same(actual, expected)


def test_functionalize_follows_a_call_on_a_slice(device):
    x = randn(4, 2, 8, device=device)
    expected = rotate_half(x[1:], torch.arange(3, device=device))
    assert_same(func.functionalize(lambda x: ROPE(x[1:], layout="thd"))(x), expected)


def recording(base, hook):
    def record(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **(kwargs or {}))

    return type("Recorder", (base,), {hook: record, "seen": []})()


@pytest.mark.parametrize(
    ("base", "hook"),
    [(TorchDispatchMode, "__torch_dispatch__"), (TorchFunctionMode, "__torch_function__")],
)
def test_modes_see_every_kind_of_call(base, hook, device):
    x, at = randn(1, 3, 2, 8, device=device), torch.arange(3, device=device)
    with recording(base, hook) as mode:
        ROPE(x[0], layout="thd")
        ROPE(x[0], inplace=True, layout="thd")
        ROPE.tables(at)
        ROPE.shift(x, at, at)
        assert isinstance(ROPE(np.ones((3, 2, 8)), layout="thd"), np.ndarray)
    seen = [name.split(".")[1] for name in mode.seen if name.startswith("ropekit.")]
    assert seen == ["rotate", "rotate_", "tables", "shift_"]


@pytest.mark.parametrize("name", CASES)
def test_the_ops_give_the_same_results_and_gradients(name, device):
    case = CASES[name]
    inputs, function = case.inputs(device), case.function(device)
    with recording(TorchDispatchMode, "__torch_dispatch__"):
        actual = results_and_gradients(function, inputs)
    assert_same(actual, results_and_gradients(function, inputs))


def test_a_subclass_keeps_its_class(device):
    class Tagged(torch.Tensor):
        pass

    x = randn(3, 2, 8, device=device, grad=True)
    y = ROPE(x.as_subclass(Tagged), layout="thd")
    assert type(y) is Tagged
    assert y.requires_grad
    assert_same(y.as_subclass(torch.Tensor), rotate_half(x, torch.arange(3, device=device)))


def test_fake_and_meta_tensors_give_shapes_without_touching_memory(device):
    real = randn(2, 4, 3, 8, device=device).transpose(1, 2)
    for x in (
        FakeTensorMode().from_tensor(real),
        real.to("meta"),
        real.to("meta").requires_grad_(),
    ):
        y = ROPE(x, layout="bhsd")
        assert (type(y), y.device, y.stride()) == (type(x), x.device, real.stride())
        assert y.requires_grad == x.requires_grad
    cos, _ = ROPE.tables(torch.arange(5, device="meta"), dtype=torch.bfloat16)
    assert (cos.shape, cos.dtype, cos.is_meta) == ((5, 4), torch.bfloat16, True)


def test_a_lazily_negated_view_is_read_by_its_value_and_never_written(device):
    x, at = randn(3, 2, 8, device=device), torch.arange(3, device=device)
    negated = torch.complex(x, x).conj().imag
    assert_same(ROPE(negated, layout="thd"), rotate_half(-x, at))
    assert_same(
        ropekit.apply(x, angles=negated[:, 0], layout="thd"),
        ropekit.apply(x, angles=-x[:, 0], layout="thd"),
    )
    with pytest.raises(ValueError, match="lazily negated"):
        ROPE(negated, inplace=True, layout="thd")
    assert_same(negated, -x)


class Attention(torch.nn.Module):
    def __init__(self, size=8):
        super().__init__()
        self.rope = ropekit.Rope(size)

    def forward(self, x, positions):
        return self.rope(x, positions=positions)


@pytest.fixture
def tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision(before)


def test_casting_autocast_and_tf32_leave_the_angles_exact(device, tf32):
    module = Attention(128).to(device, torch.bfloat16)
    x, at = torch.zeros(1, 1, 128, device=device), torch.tensor([4095], device=device)
    x[..., 1] = 1
    with torch.autocast(device, dtype=torch.bfloat16):
        results = [
            module(x, at),
            module(x.requires_grad_(), at),
            func.vmap(module)(x[None], at[None]),
        ]
        results.append(module.rope.tables(at)[0])
    for result in results:
        assert result.dtype == torch.float32
        assert result.flatten()[1].item() == pytest.approx(-0.742366, abs=1e-6)


def test_a_module_that_holds_a_rope_is_copied_and_pickled(device):
    x, at = randn(3, 2, 8, device=device), torch.tensor([4, 1, 900], device=device)
    for module in (copy.deepcopy(Attention()), pickle.loads(pickle.dumps(Attention()))):
        assert module.state_dict() == {}
        assert_same(module(x, at), rotate_half(x, at))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no jit.trace")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("inplace", [False, True])
def test_a_jit_trace_records_the_call(inplace, device):
    def function(x, at):
        return ROPE(x * 1, positions=at, inplace=inplace)

    x, at = randn(3, 2, 8, device=device), torch.arange(3, device=device)
    traced = torch.jit.trace(function, (x, at))
    assert_same(traced(x + 1, at + 7), rotate_half(x + 1, at + 7))


@pytest.mark.parametrize("grad", [False, True])
def test_a_meta_tensor_beside_real_ones_is_refused(grad, device):
    x = randn(3, 2, 8, device=device, grad=grad)
    with pytest.raises(ValueError, match=r"positions must be on the device of q.*meta"):
        ROPE(x, positions=torch.arange(3, device="meta"))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("in_mode", [False, True])
@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"offsets": 1.5}, TypeError, "offsets must be an int"),
        ({"offsets": True}, TypeError, "offsets must be an int"),
        ({"offsets": 2**70}, ValueError, "offsets must fit in 64 bits"),
        ({"positions": [0, 1, 2]}, TypeError, "positions must be a NumPy, PyTorch or CuPy array"),
        ({"layout": 3}, TypeError, "layout must be"),
        ({"layout": "hbsd"}, ValueError, "layout must be one of"),
        ({"seq_len": 0}, ValueError, "seq_len must be positive"),
        ({"norm": 1}, TypeError, "norm must be a ropekit.Norm"),
    ],
)
def test_every_route_refuses_a_bad_argument_alike(keywords, error, message, in_mode, grad):
    with (
        torch.device("cpu") if in_mode else torch.enable_grad(),
        pytest.raises(error, match=message),
    ):
        ROPE(randn(3, 2, 8, grad=grad), **{"layout": "thd", **keywords})
