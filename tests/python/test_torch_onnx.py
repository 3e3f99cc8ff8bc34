"""torch.onnx.export of models that call ropekit, checked in ONNX Runtime."""

import numpy as np
import pytest
import torch
from torch_cases import CASES, NormedAttention, assert_same, randn, rotate_half

import ropekit
from ropekit._torch import onnx

ROPE = ropekit.Rope(8)
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1, 1, 2, 2],
    "long_factor": [2, 3, 4, 5],
    "factor": 4.0,
    "original_max_position_embeddings": 4,
}
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


@pytest.fixture
def export(tmp_path):
    """Returns the exported model as a function of tensors."""
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")

    def export(model, example, **options):
        options.setdefault("dynamo", True)
        if options["dynamo"] and torch.__version__ < (2, 8):
            pytest.skip("this PyTorch does not tell that it is exporting with dynamo=True")
        if not isinstance(model, (torch.nn.Module, torch.export.ExportedProgram)):
            model = Function(model).eval()
        torch.onnx.export(model, example, str(tmp_path / "model.onnx"), verbose=False, **options)
        session = runtime.InferenceSession(tmp_path / "model.onnx")
        names = [given.name for given in session.get_inputs()]

        def run(*inputs):
            arrays = {name: x.numpy() for name, x in zip(names, inputs, strict=False)}
            return tuple(map(torch.tensor, session.run(None, arrays)))

        return run

    return export


def assert_close(found, wanted):
    torch.testing.assert_close(found, tuple(y.float() for y in wanted), rtol=2e-6, atol=2e-6)


def assert_fails(run, *inputs):
    with pytest.raises(Exception, match="out of data bounds"):
        run(*inputs)


def floats(*shape):
    return randn(*shape, dtype=torch.float32)


@pytest.mark.parametrize("name", CASES)
def test_the_operations_that_are_exported_compute_every_form(name, monkeypatch):
    monkeypatch.setattr(onnx, "is_exporting", lambda: True)
    case = CASES[name]
    inputs = case.inputs("cpu")
    with torch.device("cpu"):
        found = case.function("cpu")(**inputs)
    assert "Rotate" not in found[0].grad_fn.name()
    assert_same(found, case.reference(**inputs))


@pytest.mark.parametrize("captured", [False, True])
def test_a_rope_is_exact_at_far_positions_and_at_any_length(captured, export):
    rope, length = ropekit.Rope(128, theta=1e6), torch.export.Dim("length")
    model = Function(lambda x, at: rope(x, positions=at)).eval()
    example, shapes = (floats(3, 2, 128), torch.arange(3)), ({0: length}, {0: length})
    if captured:
        model = torch.export.export(model, example, dynamic_shapes=shapes)
    run = export(model, example, dynamic_shapes=shapes)
    x, at = floats(5, 2, 128), torch.tensor([0, 4095, -7, 1_000_000, 123_456_789])
    assert_close(run(x, at), [rotate_half(x, at, 1e6)])


def test_a_norm_of_modules_is_exported(export):
    model, x = NormedAttention().float().eval(), floats(3, 16)
    torch.testing.assert_close(export(model, (x,))(x), model.reference(x))


@pytest.mark.parametrize(
    "name",
    [
        "joined heads",
        "heads first, weight per head",
        "to half, adjoint",
        "around the window",
        "table per head",
    ],
)
def test_other_forms_are_exported(name, export):
    case = CASES[name]
    inputs = {key: x.detach().float() for key, x in case.inputs("cpu").items()}
    q, k = inputs["q"], inputs["k"]
    function = case.function("cpu", inplace=case.layout == "bsd")
    run = export(lambda q, k: function(**{**inputs, "q": q, "k": k}), (q, k))
    assert_close(run(q, k), case.reference(**{name: x.double() for name, x in inputs.items()}))


def test_axes_tables_and_longropes_switch_are_exported(export):
    rope, length = ropekit.Rope(8, scaling=LONGROPE, axes=[0, 1, 1, 0]), torch.export.Dim("length")

    def function(x, at):
        return rope(x, positions=at, seq_len=x.shape[0]), *rope.tables(at, seq_len=x.shape[0])

    example = (floats(3, 2, 8), torch.zeros(2, 3, dtype=torch.long))
    run = export(function, example, dynamic_shapes=({0: length}, {1: length}))
    for count in (4, 5):
        x, at = floats(count, 2, 8), torch.randint(count, (2, count))
        assert_close(run(x, at), function(x, at))
    assert_fails(run, floats(2, 2, 8), torch.tensor([[0, 1], [0, 4]]))


def test_a_position_outside_the_table_fails_in_the_runtime(export):
    x, table = floats(2, 1, 8), floats(4, 8)
    run = export(lambda x, at: ropekit.apply(x, angles=table, positions=at), (x, torch.arange(2)))
    for position in (-1, 4):
        assert_fails(run, x, torch.tensor([0, position]))


@pytest.mark.parametrize("captured", [False, True])
def test_bad_boundaries_and_a_short_seq_len_fail_in_the_runtime(captured, export):
    scaling = {"rope_type": "dynamic", "factor": 2.0, "max_position_embeddings": 2}
    rope, x = ropekit.Rope(8, scaling=scaling), floats(9, 2, 8)
    model = Function(lambda x, ends: rope(x, cu_seqlens=ends, seq_len=3)).eval()
    example = (x, torch.tensor([0, 3, 6, 9], dtype=torch.int32))
    run = export(torch.export.export(model, example) if captured else model, example)
    for ends in ([0, 3, 6, 9], [0, 0, 3, 4]):  # the second has more padding than seq_len
        ends = torch.tensor(ends, dtype=torch.int32)
        assert_close(run(x, ends), [model(x, ends)])
    for ends in ([1, 3, 6, 9], [-1, 2, 4, 6], [0, 3, 2, 5], [0, 3, 6, 10], [0, 4, 6, 9]):
        assert_fails(run, x, torch.tensor(ends, dtype=torch.int32))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_seq_len_is_followed_or_refused(export):
    def exported(rope):
        options = {"input_names": ["x", "at"], "dynamic_axes": {"x": [0], "at": [0]}}
        function = Function(lambda x, at: rope(x, positions=at, seq_len=x.shape[0])).eval()
        example = (floats(6, 2, 8), torch.arange(6.0))
        return function, export(function, example, dynamo=False, **options)

    function, run = exported(ropekit.Rope(8, scaling=LONGROPE))
    for at in ([0.0, 1, 2, 3], [0.0, 1, 2, 3, 99]):
        inputs = floats(len(at), 2, 8), torch.tensor(at)
        assert_close(run(*inputs), [function(*inputs)])
    for at in ([0, 3.5], [0, -np.inf], [0, 1, 2, 3, np.nan]):
        assert_fails(run, floats(len(at), 2, 8), torch.tensor(at))
    scaling = {"rope_type": "dynamic", "factor": 2.0, "max_position_embeddings": 2}
    with pytest.raises(ValueError, match="seq_len must be a constant"):
        exported(ropekit.Rope(8, scaling=scaling))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_the_torchscript_exporter_works_too(export):
    weight = floats(8)
    run = export(
        lambda x, at: ROPE(x, positions=at, norm=ropekit.Norm(weight, eps=0.01)),
        (floats(3, 2, 8), torch.arange(3)),
        dynamo=False,
        input_names=["x", "at"],
        dynamic_axes={"x": [0], "at": [0]},
    )
    x, at = floats(2, 2, 8), torch.tensor([5, 1_000_000])
    assert_close(run(x, at), [rotate_half(torch.nn.functional.rms_norm(x, (8,), weight, 0.01), at)])


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("layout must be named", lambda x: ROPE(x[None])),
        ("head size of q", lambda x: ropekit.Rope(4)(x, layout="thd")),
        ("store cannot be exported", lambda x: ROPE(x, x, store=ropekit.Store(x, np.arange(3)))),
    ],
)
def test_a_bad_call_is_refused_and_not_exported(words, call, monkeypatch):
    monkeypatch.setattr(onnx, "is_exporting", lambda: True)
    with torch.device("cpu"), pytest.raises(ValueError, match=words):
        call(floats(3, 2, 8))
