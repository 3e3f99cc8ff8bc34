import itertools

import pytest
import torch
from vendor_reference import (
    DTYPES,
    assert_position_is_reported,
    assert_rounded,
    random,
    rotate,
    rotate_halves,
    route,  # noqa: F401
)

from ropekit.compat.cambricon import apply_glm6b_rotary, apply_rotary

pytestmark = pytest.mark.usefixtures("route")

HEADS, HEAD, ROWS = 3, 32, 20


def indices(values, device):
    return torch.as_tensor(values).to(device, torch.int32)


def queries(*tokens, dtype=torch.float32, device):
    """Cut from a packed QKV buffer."""
    return random(*tokens, 3 * HEADS, HEAD, dtype=dtype, device=device)[..., :HEADS, :]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("offsets", ["none", "per sequence", "per token"])
def test_apply_rotary_follows_every_flag(dtype, packed, offsets, device):
    lengths = [2, 0, 5, 3] if packed else [5] * 4
    tokens = (sum(lengths),) if packed else (4, 5)
    cu_seqlens = indices([0, *itertools.accumulate(lengths)], device) if packed else None
    sequences = torch.arange(4).repeat_interleave(torch.tensor(lengths)).view(tokens)
    positions = torch.cat([torch.arange(length) for length in lengths]).view(tokens)
    position_ids = None
    if offsets == "per sequence":
        position_ids = indices([15, 3, 0, 9], device)
        positions = positions + position_ids.cpu()[sequences]
    elif offsets == "per token":
        positions = torch.randint(ROWS, tokens)
        position_ids = indices(positions, device)

    for interleaved, dynamic_ntk, width in itertools.product(*[[False, True]] * 2, [HEAD, 12]):
        x = queries(*tokens, dtype=dtype, device=device)
        side_by_side = random(4, ROWS, 2 * width, dtype=dtype, device=device)
        rows = side_by_side.cpu()[sequences if dynamic_ntk else 0, positions].unsqueeze(-2)
        expected = rotate(x, *rows.chunk(2, -1), interleaved)
        cos, sin = (side_by_side if dynamic_ntk else side_by_side[0]).chunk(2, -1)
        flags = interleaved, offsets == "per token", dynamic_ntk
        output = torch.full_like(x, torch.nan)
        assert apply_rotary(x, sin, cos, position_ids, cu_seqlens, *flags, 5, output) is output
        assert_rounded(output, expected)
        assert x._version == 0 < output._version
        assert apply_rotary(x, sin, cos, position_ids, cu_seqlens, *flags, max_seqlen=5) is x
        assert_rounded(x, expected)
        assert x._version > 0


def test_the_positions_of_a_padded_batch_may_be_flat(device):
    x = queries(2, 3, device=device)
    cos, sin = random(2, ROWS, HEAD, device=device)
    positions = torch.randint(ROWS, (2, 3))
    expected = rotate(x, cos[positions, None], sin[positions, None], False)
    apply_rotary(x, sin, cos, indices(positions.flatten(), device), None, False, True, False, 3)
    assert_rounded(x, expected)


def test_a_batch_without_tokens_is_no_work(device):
    table = random(ROWS, HEAD, device=device)
    for x, cu_seqlens in [
        (queries(0, device=device), indices([0, 0], device)),
        (queries(2, 0, device=device), None),
    ]:
        assert apply_rotary(x, table, table, None, cu_seqlens, False, False, False, 0) is x


def test_tokens_past_the_packed_total_are_not_written(device):
    x = queries(6, device=device)
    cos, sin = random(2, ROWS, HEAD, device=device)
    output = torch.zeros_like(x)
    apply_rotary(x, sin, cos, None, indices([0, 4], device), False, False, False, 4, output)
    assert_rounded(output[:4], rotate(x[:4], cos[:4, None], sin[:4, None], False))
    assert not output[4:].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("tokens", "flat"), [((7,), True), ((2, 4), False), ((2, 4), True)])
def test_glm6b_turns_each_half_by_its_own_positions(dtype, interleaved, tokens, flat, device):
    x = queries(*tokens, dtype=dtype, device=device)
    cos, sin = random(ROWS, HEAD, dtype=dtype, device=device).chunk(2, -1)
    positions = torch.randint(ROWS, (2, *tokens))
    tables = [(cos[rows, None], sin[rows, None]) for rows in positions]
    expected = rotate_halves(x, *tables, interleaved)
    position_ids = indices(positions.flatten(1) if flat else positions, device)
    output = torch.full_like(x, torch.nan)
    assert apply_glm6b_rotary(x, sin, cos, position_ids, interleaved, output) is output
    assert_rounded(output, expected)
    assert apply_glm6b_rotary(x, sin, cos, position_ids, interleaved) is x
    assert_rounded(x, expected)
    assert x._version > 0


def test_a_position_past_the_table_is_reported(device):
    x = queries(2, 3, device=device)
    table = random(ROWS, HEAD, device=device)
    offsets = indices([0, ROWS - 2], device)
    assert_position_is_reported(
        lambda: apply_rotary(x, table, table, offsets, None, False, False, False, 3), x, ROWS
    )
    positions = indices([[0] * 6, [0] * 5 + [-7]], device)
    half = table[:, : HEAD // 2]
    assert_position_is_reported(lambda: apply_glm6b_rotary(x, half, half, positions, False), x, -7)


def test_bad_arguments_are_named_and_nothing_changes(device):
    x = random(2, 3, HEADS, HEAD, device=device)
    before = x.clone()
    table = random(ROWS, HEAD, device=device)
    packed = {"input": x.flatten(0, 1), "cu_seqlens": indices([0, 2, 4], device)}
    good = {"input": x, "sin_cache": table, "cos_cache": table, "position_ids": None}
    good |= {"cu_seqlens": None, "interleaved": False, "discrete": False, "dynamic_ntk": False}
    for changes, error, message in [
        ({"discrete": True}, ValueError, "position_ids"),
        (
            {"discrete": True, "position_ids": indices([0, 1, 2], device)},
            ValueError,
            "position_ids",
        ),
        ({"position_ids": indices([0, 1, 2], device)}, ValueError, "one value per sequence"),
        ({"dynamic_ntk": True}, ValueError, r"\[batch, rows, rotary_dim\]"),
        ({"cos_cache": table[None]}, ValueError, r"\[rows, rotary_dim\]"),
        ({"cos_cache": table[:2], "sin_cache": table[:2]}, IndexError, "position"),
        ({"sin_cache": table.half()}, TypeError, "float16"),
        ({"max_seqlen": 4}, ValueError, "max_seqlen"),
        ({"input": x[0]}, ValueError, "cu_seqlens"),
        ({"cu_seqlens": packed["cu_seqlens"]}, ValueError, "cu_seqlens"),
        ({**packed, "max_seqlen": -1}, ValueError, "max_seqlen"),
    ]:
        with pytest.raises(error, match=message):
            apply_rotary(**{**good, "max_seqlen": 3, **changes})
    positions = indices([[0] * 6] * 2, device)
    with pytest.raises(ValueError, match="head_size / 2"):
        apply_glm6b_rotary(x, table[:, :8], table[:, :8], positions, False)
    with pytest.raises(ValueError, match="position_ids"):
        apply_glm6b_rotary(x, table[:, :16], table[:, :16], positions[:1], False)
    assert torch.equal(x, before)


def test_an_output_that_partly_covers_a_packed_input_is_refused_or_right(device, route):  # noqa: F811
    x = random(6, HEADS, HEAD, device=device)
    cos, sin = random(2, ROWS, HEAD, device=device)
    arguments = x[:5], sin, cos, None, indices([0, 5], device), False, False, False, 5, x[1:]
    expected = rotate(x[:5], cos[:5, None], sin[:5, None], False)
    if route == "pytorch":  # which has the whole result before it writes
        assert_rounded(apply_rotary(*arguments), expected)
        return
    before = x.clone()
    with pytest.raises(ValueError, match="overlap"):
        apply_rotary(*arguments)
    assert torch.equal(x, before)
