"""rotary_dim=0, for the layers that have no RoPE."""

import pickle

import numpy as np
import pytest
import torch
from kits import noise
from reference import assert_same_bits

import ropekit

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 8192


@pytest.mark.parametrize("size", [7, 64])
@pytest.mark.parametrize("source", ["rope", "no tables", "tables"])
def test_only_the_outputs_remain(any_kit, source, size):
    q, k = noise((3, 4, size)), noise((3, 2, size))
    cache = any_kit.put(np.zeros((1, 3, 2, size), "float32"))
    call = {"offsets": 99, "store": ropekit.Store(cache, any_kit.put([2, 1, 0]))}
    if source == "tables":
        call["angles"] = any_kit.put(noise((1, 4)))
    if source == "rope":
        found = ropekit.Rope(size, rotary_dim=0)(any_kit.put(q), any_kit.put(k), **call)
    else:
        found = ropekit.apply(any_kit.put(q), any_kit.put(k), rotary_dim=0, **call)
    for y, wanted in zip((*found, cache[0]), (q, k, k[::-1].copy()), strict=True):
        assert_same_bits(any_kit.get(y), wanted)


def test_the_rope_has_no_pairs_and_shifts_nothing(any_kit):
    rope, before = ropekit.Rope(8, rotary_dim=0), noise((1, 2, 1, 8))
    cache, slots = any_kit.put(before), any_kit.put([0, 1])
    rope.shift(cache, slots, 5)
    assert_same_bits(any_kit.get(cache), before)
    assert (rope.rotary_dim, rope.frequencies().shape) == (0, (0,))
    assert rope.tables(slots)[0].shape == (2, 0)


def test_it_is_stored_in_a_format_that_the_first_release_refuses():
    rope = ropekit.Rope(8, rotary_dim=0)
    assert rope.__getstate__().startswith('{"format":2,')
    for copy in (pickle.loads(pickle.dumps(rope)), eval(repr(rope), vars(ropekit))):
        assert copy == rope != ropekit.Rope(8) and copy.rotary_dim == 0


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llama", "head_dim": 64, "rope_scaling": LLAMA3},
        {"model_type": "deepseek_v3", "qk_nope_head_dim": 32, "qk_rope_head_dim": 16},
        {"model_type": "qwen2_vl", "hidden_size": 256, "num_attention_heads": 2},
    ],
)
def test_it_overrides_a_config(config):
    rope = ropekit.Rope.from_config(config, rotary_dim=0)
    x = noise((3, 2, rope.head_dim))
    assert_same_bits(rope(x, layout="thd", offsets=5), x)
    assert pickle.loads(pickle.dumps(rope)) == rope


@pytest.mark.parametrize("window", [{"partial_rotary_factor": 0.001}, {"rotary_dim": 0}])
def test_a_config_cannot_ask_for_it(window):
    model_type = "gptj" if "rotary_dim" in window else "phi"
    with pytest.raises(ValueError, match=next(iter(window))):
        ropekit.Rope.from_config({"model_type": model_type, **window})


@pytest.mark.parametrize("keywords", [{"inv_freq": [1.0]}, {"axes": [0]}])
def test_it_takes_no_values_per_pair(keywords):
    with pytest.raises(ValueError, match="one value per pair, 0 for rotary_dim 0"):
        ropekit.Rope(2, rotary_dim=0, **keywords)


@pytest.mark.parametrize("through_ops", [False, True])
def test_unread_tables_get_no_gradient(device, through_ops):
    x, angles = (torch.ones(shape, device=device, requires_grad=True) for shape in ((3, 2, 8), 4))
    data = x.as_subclass(type("Tagged", (torch.Tensor,), {})) if through_ops else x
    ropekit.apply(data, angles=angles, rotary_dim=0, layout="thd").sum().backward()
    assert angles.grad is None and x.grad.eq(1).all()
