import itertools

import pytest
import torch
from vendor_reference import DTYPES, assert_rounded, random, rotate, rotate_halves, route  # noqa: F401

from ropekit import _core
from ropekit.compat.ascend import apply_rotary_pos_emb

pytestmark = pytest.mark.usefixtures("route")

BATCH, SEQ, HEAD = 2, 5, 48


def heads(layout, batch, count, width, **where):
    shapes = {
        1: (batch, SEQ, count),
        2: (SEQ, batch, count),
        3: (batch, count, SEQ),
        4: (SEQ, count),
    }
    return random(*shapes[layout], width, **where)


def reference(x, cos, sin, mode):
    if mode != "quarter":
        return rotate(x, cos, sin, mode == "interleave")
    width = cos.shape[-1]
    blocks = zip(cos.chunk(2, -1), sin.chunk(2, -1), strict=True)
    return torch.cat([rotate_halves(x[..., :width], *blocks, False), x[..., width:].cpu()], -1)


@pytest.mark.parametrize("layout", [1, 2, 3, 4])
@pytest.mark.parametrize("mode", ["half", "interleave", "quarter"])
def test_each_layout_and_mode_rotates_in_place(layout, mode, device):
    for dtype, table_batch, width in itertools.product(DTYPES, [BATCH, 1], [HEAD, 16]):
        q, k = (heads(layout, BATCH, n, HEAD, dtype=dtype, device=device) for n in (4, 3))
        cos, sin = (heads(layout, table_batch, 1, width, dtype=dtype, device=device) for _ in "cs")
        expected = [reference(x, cos, sin, mode) for x in (q, k)]
        results = apply_rotary_pos_emb(q, k, cos, sin, layout=layout, rotary_mode=mode)
        for result, x, exact in zip(results, (q, k), expected, strict=True):
            assert result is x
            assert x._version > 0
            assert_rounded(x, exact)


def test_the_defaults_are_bshd_and_half(device):
    q, k, cos, sin = (heads(1, BATCH, n, HEAD, device=device) for n in (4, 2, 1, 1))
    expected = rotate(q, cos, sin, False)
    assert_rounded(apply_rotary_pos_emb(q, k, cos, sin)[0], expected)


def test_bad_arguments_are_named_and_nothing_changes(device):
    q, k, cos, sin = (heads(1, BATCH, n, HEAD, device=device) for n in (4, 2, 1, 1))
    before = torch.cat([q, k], 2)
    for changes, error, message in [
        ({"layout": 0}, ValueError, "layout must be .* but got 0"),
        ({"layout": 3}, ValueError, "cos must have q's layout"),
        ({"layout": 4}, ValueError, "3 dimensions"),
        ({"rotary_mode": "interleaved"}, ValueError, 'but got "interleaved"'),
        ({"cos": cos[:, :3], "sin": sin[:, :3]}, ValueError, "cos must have q's layout"),
        ({"sin": sin.bfloat16()}, TypeError, "sin must have the data's type"),
        ({"k": k[:, :3]}, ValueError, "k must"),
        ({"k": q}, ValueError, "overlap"),
        ({"k": None}, (TypeError, ValueError), "k must"),
    ]:
        with pytest.raises(error, match=message):
            apply_rotary_pos_emb(**{"q": q, "k": k, "cos": cos, "sin": sin, **changes})
    assert torch.equal(torch.cat([q, k], 2), before)


def test_the_fused_and_manual_forms_agree_on_qwen3(device):
    where = {"dtype": torch.bfloat16, "device": device}
    inputs = [random(1, 5, n, 128, **where) for n in (64, 4)]
    cos, sin = random(2, 5, 128, **where)
    scratch = torch.empty(inputs[0].numel(), **where)
    fused, manual = ([x.clone() for x in inputs] for _ in range(2))
    _core.ascend_rope_fused(*fused, cos, sin)
    _core.ascend_rope_manual(*manual, cos, sin, scratch)
    for x, once, stepwise in zip(inputs, fused, manual, strict=True):
        assert_rounded(once, rotate(x, cos[:, None], sin[:, None], False))
        assert 0 < (stepwise.float() - once.float()).norm() / once.float().norm() < 1e-2
    with pytest.raises(ValueError, match="scratch must be"):
        _core.ascend_rope_manual(*manual, cos, sin, scratch[1:])
