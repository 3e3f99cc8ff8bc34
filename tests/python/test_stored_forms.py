"""What users stored with a release opens in every later one, so these forms never change."""

import importlib.metadata
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_cases import rotate_half

import ropekit
from ropekit._cli import main

SPEC = (
    '{"format":1,"head_dim":8,"theta":100.0,"scaling":{"rope_type":"linear","factor":2.0},'
    '"pairing":"interleaved","rotary_dim":4,"rotary_offset":-4,"blocks":1}'
)
AXIAL_SPEC = (
    '{"format":1,"head_dim":6,"widths":[2,4],"theta":100.0,"pairing":"interleaved",'
    '"rotary_dim":6,"rotary_offset":0,"blocks":1}'
)

# stored/make.py wrote these.
RELEASED = Path(__file__).with_name("stored") / "0.1.0"
INPUTS, RESULTS = pickle.loads((RELEASED / "results.pickle").read_bytes())
reads_programs = pytest.mark.skipif(
    torch.__version__ < (2, 11), reason="PyTorch reads no programs from its later releases"
)


def unpickled(name, state):
    """An object of a public class, from pickle's text opcodes for its state."""
    return pickle.loads(f"cropekit\n{name}\n)".encode() + pickle.NEWOBJ + f"{state}b.".encode())


def test_a_pickled_rope_opens():
    rope = unpickled("Rope", f"V{SPEC}\n")
    assert (rope.frequencies().tolist(), rope.rotary_offset) == ([0.5, 0.05], -4)
    assert rope._spec == SPEC and SPEC.encode() in pickle.dumps(rope)
    axial = unpickled("Rope", f"V{AXIAL_SPEC}\n")
    assert (axial.frequencies().tolist(), axial.axes) == ([1, 1, 0.1], (0, 1, 1))


def test_a_rope_from_a_later_release_is_refused():
    with pytest.raises(ValueError, match="later ropekit, in format 3"):
        unpickled("Rope", "V" + SPEC.replace('"format":1', '"format":3') + "\n")


def test_a_pickled_norm_and_store_open():
    norm = unpickled("Norm", "(dVq_weight\nNsVk_weight\nNsVeps\nF0.5\nsVweight_offset\nF1\ns")
    assert repr(norm) == repr(ropekit.Norm(None, eps=0.5, weight_offset=1.0))
    arrays = "".join(f"V{name}\nNs" for name in ("k_cache", "slots", "v", "v_cache"))
    store = unpickled("Store", f"(d{arrays}Vk_scale\nF2\nsVv_scale\nF3\ns")
    assert repr(store) == repr(ropekit.Store(None, None, k_scale=2.0, v_scale=3.0))


def test_a_pickled_patched_module_opens_patched():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    attention = pickle.loads(
        b"cropekit.integrations._variant\n_blank\n"
        b"(ctransformers.models.llama.modeling_llama\nLlamaAttention\ntR."
    )
    assert isinstance(attention, llama.LlamaAttention)
    assert type(attention).forward is not llama.LlamaAttention.forward


def assert_released_results(name, found):
    for got, wanted in zip(found, RESULTS[name], strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-6)


def test_released_pickles_give_the_same_results():
    """The norms hold weights of [heads, head_size], which then meant a norm across heads."""
    rope, norms, store = pickle.loads((RELEASED / "objects.pickle").read_bytes())
    norms = pickle.loads(pickle.dumps(norms))
    found = [y for norm in norms for y in rope(*INPUTS[:2], norm=norm, store=store)]
    assert_released_results("objects", [*found, store.k_cache])


@reads_programs
def test_a_released_patched_model_gives_the_same_results():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    model = pickle.loads((RELEASED / "patched.pickle").read_bytes())
    assert type(model.layers[0].self_attn).forward is not llama.LlamaAttention.forward
    if not importlib.metadata.version("transformers").startswith("5.17."):
        pytest.skip("it opened, but only the transformers that pickled a model can run it")
    assert_released_results("patched", [model(torch.arange(5)[None])[0].detach()])


@reads_programs
@pytest.mark.parametrize("name", ["no_layout", "shaped_weight", "writes"])
def test_a_released_program_gives_the_same_results(name):
    program = torch.export.load(RELEASED / f"{name}.pt2")
    for form in (program, program.run_decompositions()):
        assert_released_results(name, form.module()(*map(torch.tensor, INPUTS)))


@reads_programs
def test_a_released_program_trains_its_weight_across_heads():
    q, k, weight = (torch.tensor(x, requires_grad=True) for x in INPUTS)
    found, _ = torch.export.load(RELEASED / "shaped_weight.pt2").module()(q, k, weight)
    normed = torch.nn.functional.rms_norm(q, (2, 8), weight, eps=0.01)
    wanted = rotate_half(normed, torch.arange(3), theta=100.0)
    torch.testing.assert_close(*(torch.autograd.grad(y, (q, weight), k) for y in (found, wanted)))


@reads_programs
@pytest.mark.parametrize(
    ("name", "words"), [("axial_without_positions", "positions"), ("short_seq_len", "seq_len")]
)
def test_a_released_call_that_was_wrong_opens_and_raises_when_it_runs(name, words):
    module = torch.export.load(RELEASED / f"{name}.pt2").module()
    with pytest.raises((ValueError, IndexError), match=words):
        module(*map(torch.tensor, INPUTS))


def test_the_ops_take_calls_that_lack_their_later_arguments():
    q, grad, weight = map(torch.tensor, INPUTS)
    spec = ropekit.Rope(8)._spec
    call = (q, None, weight, *[None] * 7, 0, None, None, False, 0.01, 0.0, spec)
    call += ("half", None, 0, 1, "once")
    leaves = [x.clone().requires_grad_() for x in (q, weight)]
    normed = torch.nn.functional.rms_norm(leaves[0], (2, 8), leaves[1], eps=0.01)
    wanted, out = rotate_half(normed, torch.arange(3)), torch.empty_like(q)

    torch.ops.ropekit.rotate_(out, *[None] * 7, *call)
    torch.testing.assert_close((torch.ops.ropekit.rotate(*call)[0], out), (wanted, wanted))
    torch.testing.assert_close(
        torch.ops.ropekit.norm_backward(grad, None, *call),
        torch.autograd.grad(wanted, leaves, grad),
    )
    on_meta = [x.to("meta") if torch.is_tensor(x) else x for x in call]
    assert torch.ops.ropekit.rotate(*on_meta)[0].shape == q.shape
    samples = torch.func.vmap(lambda x: torch.ops.ropekit.rotate(x, *call[1:])[0])(q[None])
    torch.testing.assert_close(samples[0], wanted)


def test_an_exported_call_of_a_rope_runs():
    cos, sin = torch.ops.ropekit.tables(torch.tensor([2]), None, SPEC, torch.float64)
    np.testing.assert_allclose(torch.atan2(sin, cos), [[1, 0.1]], rtol=1e-12)


def test_the_schemas_that_exported_programs_hold_stay_as_they_are():
    call = (
        "Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor? cos, Tensor? sin, Tensor? angles, "
        "Tensor? positions, Tensor? offsets, Tensor? cu_seqlens, SymInt offset, SymInt? seq_len, "
        "str? layout, bool adjoint, float eps, float weight_offset, str? rope, str pairing, "
        "SymInt? rotary_dim, SymInt rotary_offset, int blocks, str rounding"
    )
    for released in (
        f"rotate(Tensor q, {call}) -> (Tensor, Tensor)",
        "rotate_(Tensor(a!) q_out, Tensor(b!)? k_out, Tensor(c!)? k_cache, Tensor(d!)? v_cache, "
        f"Tensor? slots, Tensor? v, float? k_scale, float? v_scale, Tensor? q, {call}) -> ()",
        f"norm_backward(Tensor q_out_grad, Tensor? k_out_grad, Tensor q, {call}) -> Tensor[]",
        "snapshot(Tensor x) -> Tensor",
        "tables(Tensor positions, SymInt? seq_len, str rope, ScalarType dtype) -> (Tensor, Tensor)",
        "shift_(Tensor(a!) k_cache, Tensor slots, Tensor? deltas, SymInt delta, SymInt? seq_len, "
        "str rope) -> ()",
    ):
        schema = getattr(torch.ops.ropekit, released.split("(")[0]).default._schema
        assert schema.is_backward_compatible_with(torch._C.parse_schema(f"ropekit::{released}"))


def test_a_dump_opens_with_its_noted_settings(tmp_path, capsys):
    (tmp_path / "ropekit.json").write_text(
        '{"head_dim": 6, "pairing": "interleaved", "rotary_dim": 4, "rotary_offset": -4,'
        ' "blocks": 1, "layout": "bhsd", "dtype": "float32"}'
    )
    # The first token stands still, and the second makes a quarter turn.
    normed = [[1, 2, 3, 4, 5, 6]] * 2
    roped = [[1, 2, 3, 4, 5, 6], [1, 2, -4, 3, -6, 5]]
    files = {"cos": [[1] * 4, [0] * 4], "sin": [[0] * 4, [1] * 4]}
    files |= {
        "q_normed": [normed] * 3,
        "q_roped": [roped] * 3,
        "k_normed": normed,
        "k_roped": roped,
    }
    for name, values in files.items():
        np.float32(values).tofile(tmp_path / f"{name}.bin")
    assert main(["check", str(tmp_path), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["tokens"], result["q"]["heads"], result["q"]["relative_error"]) == (2, 3, 0)
