"""What a patch fuses, and that it follows a model's code or steps aside, whatever that does."""

import contextlib
import copy
import itertools
import sys

import pytest
import torch
from small_models import own_code_run
from torch import nn
from torch.nn import functional as F

from ropekit.integrations.transformers import patch

pytestmark = pytest.mark.filterwarnings("error:ropekit has no equivalent")
THIS = sys.modules[__name__]
CLOCKWISE = False
SCALE = 1.0
OPTIONS = {"clockwise": False}


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def apply_rotary(x, cos, sin):
    return x * cos + rotate_half(x) * (-sin if CLOCKWISE else sin)


class Llama(nn.Module):
    def __init__(self, size=32):
        super().__init__()
        self.weight, self.eps = nn.Parameter(1 + torch.randn(size) / 3), 1e-3

    def unit(self, x):
        x = x.float()
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return self.weight * self.unit(x).to(x.dtype)


class Gemma(Llama):
    def forward(self, x):
        return (self.unit(x) * (1 + self.weight.float())).to(x.dtype)


class Scaled(Llama):
    def forward(self, x):
        return super().forward(x) * SCALE


class Detached(Llama):
    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + self.eps)


class LongRowsHalved(Llama):
    def forward(self, x):
        return super().forward(x) / (2 if x.shape[1] > 20 else 1)


def layer_norm():
    norm = nn.LayerNorm(32)
    nn.init.normal_(norm.weight, 1, 0.3), nn.init.normal_(norm.bias, 0, 0.3)
    return norm


class Attention(nn.Module):
    def __init__(self, norm=Llama):
        super().__init__()
        self.q_norm, self.k_norm = norm(), norm()

    def forward(self, q, k, cos, sin):
        q = self.q_norm(q).transpose(1, 2)
        k = self.k_norm(k).transpose(1, 2)
        q, k = apply_rotary(q, cos, sin), apply_rotary(k, cos, sin)
        return q, k


class NormAfter(Attention):
    def forward(self, q, k, cos, sin):
        q = self.q_norm(apply_rotary(q.transpose(1, 2), cos, sin))
        k = self.k_norm(apply_rotary(k.transpose(1, 2), cos, sin))
        return q, k


class TwoStreams(Attention):
    def forward(self, q, k, cos, sin):
        joint = torch.cat([self.q_norm(q[:, :5]), self.k_norm(k[:, 5:])], dim=1)
        return (apply_rotary(joint, cos[:, None], sin[:, None]),)


class AssignedBack(Attention):
    def forward(self, q, k, cos, sin):
        q = self.q_norm(q.transpose(1, 2))
        q[:, :, 5:] = apply_rotary(q[:, :, 5:], cos[5:], sin[5:])
        return (q,)


class KeepsAView(Attention):
    def forward(self, q, k, cos, sin):
        q = self.q_norm(q.transpose(1, 2))
        last = q[:, :, 7:]
        q[:, :, 5:] = apply_rotary(q[:, :, 5:], cos[5:], sin[5:])
        return q, last


class WritesThroughAView(Attention):
    def forward(self, q, k, cos, sin):
        q = self.q_norm(q)
        view = q.transpose(1, 2)
        before = apply_rotary(view, cos, sin)
        q.mul_(2)
        return before, apply_rotary(view, cos, sin)


def double(x):
    x.mul_(2)


class OverwritesItsInputs(Attention):
    def forward(self, q, k, cos, sin):
        given, weight = q.transpose(1, 2).clone(), self.k_norm.weight
        q = self.q_norm(given)
        double(given)
        k = self.k_norm(k).transpose(1, 2)
        weight.data *= 2
        q, k = apply_rotary(q, cos, sin), apply_rotary(k, cos, sin)
        weight.data /= 2
        return q, k


class Escapes(Attention):
    def forward(self, q, k, cos, sin):
        q = self.q_norm(q).transpose(1, 2)
        kept = {"q": q, "is a tensor": torch.is_tensor(q)}
        for _ in range(2):
            q = apply_rotary(q, cos, sin)
        with contextlib.suppress(KeyError):
            k = self.k_norm(k).transpose(1, 2)
            k = apply_rotary(k, cos, sin)
            raise KeyError
        assert kept["is a tensor"]
        return q, k, kept["q"]


class FreezesK(Attention):
    def forward(self, q, k, cos, sin):
        q = self.q_norm(q).transpose(1, 2)
        with torch.no_grad():
            k = self.k_norm(k).transpose(1, 2)
        return apply_rotary(q, cos, sin), apply_rotary(k, cos, sin) + 0 * cos


def inputs(device="cpu", dtype=torch.float32, length=12, tables=None):
    torch.manual_seed(length)
    data = [torch.randn(2, length, 3, 32).to(device, dtype).requires_grad_() for _ in "qk"]
    angles = torch.randn(length, 16).repeat(1, 2).to(device)
    return *data, angles.cos().to(tables or dtype), angles.sin().to(tables or dtype)


def results_and_gradients(model, given):
    results = model(*given)
    torch.manual_seed(0)
    loss = sum((y * torch.randn(y.shape).to(y.device)).sum() for y in results)
    leaves = [*given[:2], *model.parameters()]
    return results, torch.autograd.grad(loss, leaves, materialize_grads=True)


def assert_unchanged(model, change=contextlib.nullcontext, length=12):
    """Makes a change to the stock and to the patched model, and returns the latter's report."""
    given = inputs(length=length)
    with change():
        expected = results_and_gradients(model, given)
    with patch(model) as handle:
        for _ in range(3):  # later calls take shortcuts, which must notice the change too
            model(*inputs())
        with change():
            got = results_and_gradients(model, given)
    for ours, theirs in zip([*got[0], *got[1]], [*expected[0], *expected[1]], strict=True):
        assert (ours - theirs).abs().max() <= 1e-5 * theirs.abs().max()
    return handle.report[""]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("cls", "norm"),
    [
        *[(Attention, norm) for norm in (Llama, Gemma, layer_norm, lambda: nn.RMSNorm(32, 1e-6))],
        *[(cls, Llama) for cls in (NormAfter, TwoStreams, AssignedBack)],
    ],
)
def test_999_in_1000_elements_keep_their_bits(cls, norm, dtype, device):
    torch.manual_seed(0)
    model, given = cls(norm).to(device, dtype), inputs(device, dtype, 400)
    expected = model(*given)
    # PyTorch's own LayerNorm sums its weight's gradient in 16 bits on the CPU.
    _, gradients = results_and_gradients(copy.deepcopy(model).float(), [x.float() for x in given])
    with patch(model, norm=False):
        torch.testing.assert_close(model(*given), expected, rtol=0, atol=0)
    handle = patch(model)
    model(*given)  # the probe runs the model's code
    with own_code_run(model) as own:
        got, got_gradients = results_and_gradients(model, given)
    assert not own and any("+" in step for step in handle.report[""].fused)
    assert (torch.cat(got) == torch.cat(expected)).float().mean() >= 0.999
    for ours, theirs in zip(got_gradients, gradients, strict=True):
        assert (ours - theirs).float().norm() <= 2 * torch.finfo(dtype).eps * theirs.float().norm()


@pytest.mark.parametrize("cls", [Attention, NormAfter, TwoStreams])
def test_float32_weights_and_tables_give_the_models_wider_type(cls, device):
    model, given = cls().to(device), inputs(device, torch.bfloat16, 100, torch.float32)
    expected = model(*given)
    handle = patch(model)
    got = model(*given)
    assert not handle.report[""].fell_back and got[0].dtype == expected[0].dtype == torch.float32
    assert torch.isclose(got[0], expected[0], atol=1e-5).float().mean() >= 0.999


class Attends(Attention):
    def forward(self, q, k, cos, sin):
        v = k.transpose(1, 2)
        q, k = self.q_norm(q).transpose(1, 2), self.k_norm(k).transpose(1, 2)
        q, k = apply_rotary(q, cos, sin), apply_rotary(k, cos, sin)
        result = F.scaled_dot_product_attention(q, k, v)
        return (result.to(q.dtype),)


def test_autocast_has_no_float32_q_or_k_to_cast(device):
    model, given = Attends().to(device), inputs(device, torch.bfloat16, tables=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        (expected,) = model(*given)
        patch(model)
        (got,) = model(*given)
    torch.testing.assert_close(got, expected, rtol=0, atol=2**-7)
    nodes, casts = [got.grad_fn.next_functions[0][0]], []
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each is not None]
        casts += ["ToCopy" in node.name()]
    assert not any(casts)


@pytest.mark.parametrize("cls", [Attention, NormAfter, TwoStreams, AssignedBack, KeepsAView])
def test_results_and_gradients_agree(cls):
    assert not assert_unchanged(cls()).fell_back


@pytest.mark.parametrize("cls", [WritesThroughAView, OverwritesItsInputs, Escapes, FreezesK])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_and_escapes_see_real_tensors(cls, mode):
    model = cls()
    with mode():
        expected = model(*inputs())
        patch(model)
        for _ in range(3):
            torch.testing.assert_close(model(*inputs()), expected)


def test_a_norm_under_no_grad_gets_no_gradient():
    model = FreezesK()
    patch(model)
    assert [y.requires_grad for y in model(*inputs())] == [True, False]


def test_a_hook_sees_and_changes_the_norms_real_output():
    model, seen = Attention(), []

    def hook(module, args, output):
        seen.append(output)
        return output * 3

    report = assert_unchanged(model, lambda: model.k_norm.register_forward_hook(hook))
    assert torch.equal(*seen)
    assert report.fell_back == {"k_norm": "it has hooks"}


class Projects(Attention):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(32, 32) for _ in "qkv")

    def forward(self, q, k, cos, sin):
        q = self.q_norm(self.q_proj(q)).transpose(1, 2)
        k, v = self.k_norm(self.k_proj(k)).transpose(1, 2), self.v_proj(k)
        return apply_rotary(q, cos, sin), apply_rotary(k, cos, sin), v


class Overwrites(nn.Linear):
    def forward(self, x):
        self.kept[0].add_(1)
        return super().forward(x)


@pytest.mark.parametrize(
    ("writer", "mode"),
    [
        *itertools.product(["hook", "forward", "class", "child"], ["no_grad", "inference_mode"]),
        ("hook", "compile"),
        ("class", "compile"),
    ],
)
def test_a_projection_may_overwrite_an_earlier_ones_output(writer, mode):
    def build():
        torch.manual_seed(0)
        return Projects()

    def overwrite(model):
        kept, plain = [None, None], model.v_proj
        model.q_proj.register_forward_hook(lambda _, args, output: kept.__setitem__(0, output))
        if writer == "hook":
            plain.register_forward_hook(lambda _, args, output: output + 0 * kept[0].add_(1))
        elif writer == "forward":
            plain.forward = lambda x: x + 0 * kept[0].add_(1)
        else:
            plain.__class__, plain.kept = Overwrites, kept
            model.v_proj = plain if writer == "class" else nn.Sequential(plain)

    stock, model, given = build(), build(), [x.detach() for x in inputs()]
    handle = patch(model)
    torch.compiler.reset()
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if mode == "compile" else model
    with getattr(torch, mode.replace("compile", "no_grad"))():
        for _ in range(2):
            model(*given)
        assert not handle.report[""].fell_back
        overwrite(stock), overwrite(model)
        for _ in range(2):
            torch.testing.assert_close(run(*given), stock(*given))
    assert mode == "compile" or "ran by themselves" in handle.report[""].fell_back["v_proj"]


def setting(owner, name, value):
    @contextlib.contextmanager
    def change():
        with pytest.MonkeyPatch.context() as patcher:
            patcher.setattr(owner, name, value)
            yield

    return change


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("apply_rotary", lambda x, cos, sin: x * cos, "it was replaced after the patch, by "),
        ("rotate_half", lambda x: x.flip(-1), "reads rotate_half, which changed"),
        ("CLOCKWISE", True, "reads CLOCKWISE, which changed"),
    ],
)
def test_a_later_change_to_the_rotation_is_followed(name, value, reason):
    with pytest.warns(RuntimeWarning, match=reason):
        report = assert_unchanged(Attention(), setting(THIS, name, value))
    assert reason in report.fell_back["apply_rotary"]


def test_a_later_forward_of_the_class_is_followed():
    report = assert_unchanged(Attention(), setting(Attention, "forward", NormAfter.forward))
    assert "replaced after the patch" in report.fell_back["forward"]


def test_later_changes_to_a_norm_are_followed():
    model = Attention(Scaled)
    assert "q_norm" in assert_unchanged(model, setting(THIS, "SCALE", 2.0)).fell_back
    assert not assert_unchanged(model, setting(model.q_norm, "eps", 0.5)).fell_back
    assert not assert_unchanged(model, setting(Scaled, "forward", Gemma.forward)).fell_back
    report = assert_unchanged(model, setting(model.k_norm, "forward", torch.tanh))
    assert "its forward was replaced by" in report.fell_back["k_norm"]


@pytest.mark.parametrize("norm", [Detached, LongRowsHalved])
def test_a_look_alike_of_a_norm_runs_itself(norm):
    assert set(assert_unchanged(Attention(norm), length=40).fell_back) == {"q_norm", "k_norm"}


def past_a_constant(x, cos, sin):
    return x * cos + rotate_half(x) * (sin if x.shape[2] <= 2000 else -sin)


def past_the_head_size(x, cos, sin):
    return x * cos + rotate_half(x) * (sin if x.size(2) <= x.size(3) else -sin)


def by_a_dictionary(x, cos, sin):
    return x * cos + rotate_half(x) * (-sin if OPTIONS["clockwise"] else sin)


def by_the_values(x, cos, sin):
    return x * cos + rotate_half(x) * (-sin if cos.abs().max() <= 1 else sin)


@pytest.mark.parametrize(
    "function", [past_a_constant, past_the_head_size, by_a_dictionary, by_the_values]
)
def test_a_rotation_that_may_switch_formula_runs_itself(function, monkeypatch):
    monkeypatch.setattr(THIS, "apply_rotary", function)
    with pytest.warns(RuntimeWarning):
        assert "apply_rotary" in assert_unchanged(Attention(), length=2001).fell_back


def test_the_report_is_empty_until_the_model_runs():
    model = Attention()
    handle = patch(model)
    assert handle.summary() == "the model: has not run a rotation"
    model(*inputs())
    assert handle.report[""].fused == ("q_norm + apply_rotary", "k_norm + apply_rotary")


def test_a_refusal_names_the_code_that_is_in_the_way(monkeypatch):
    class Kernel(torch.autograd.Function):
        pass

    def other_librarys(x, cos, sin):
        return Kernel.apply(x, cos, sin)

    monkeypatch.setattr(THIS, "apply_rotary", other_librarys)
    with pytest.raises(ValueError, match=r"apply_rotary is .*other_librarys"):
        patch(Attention())


def test_blocks_with_and_without_the_norms_nest():
    model = Attention()
    with patch(model, norm=False):
        outer = type(model)
        with patch(model):
            assert type(model) is not outer
        assert type(model) is outer
    assert type(model) is Attention


@pytest.mark.parametrize("cls", [Attention, AssignedBack])
def test_one_compiled_graph_has_the_norm_and_follows_a_flag(cls, monkeypatch):
    model, graphs = cls(), []
    patch(model)
    torch.compiler.reset()
    options = {"backend": lambda g, _: graphs.append(g) or g, "fullgraph": True, "dynamic": True}
    compiled = torch.compile(model, **options)
    for length in (12, 19):
        given = inputs(length=length)
        torch.testing.assert_close(compiled(*given), cls.forward(model, *given))
    assert len(graphs) == 1 and "rsqrt" not in graphs[0].code
    monkeypatch.setattr(THIS, "CLOCKWISE", True)
    with pytest.warns(RuntimeWarning):
        torch.testing.assert_close(compiled(*given), cls.forward(model, *given))
