"""Offsets that do not fit in 32 bits. On the CPU, only the pages that are touched take memory."""

import mmap

import numpy as np
import pytest
from kits import noise
from reference import assert_right, assert_same_bits, rotate_at

import ropekit

torch = pytest.importorskip("torch")

FAR = 2**30


@pytest.fixture
def zeros(device):
    """Four times FAR bfloat16 values, and a little more."""
    count = 4 * FAR + 4096
    if device == "cpu":
        mapping = mmap.mmap(-1, 2 * count, flags=mmap.MAP_PRIVATE)
        yield torch.frombuffer(mapping, dtype=torch.bfloat16)
        return
    yield torch.zeros(count, dtype=torch.bfloat16, device=device)
    torch.cuda.empty_cache()


def assert_holds_only(buffer, *views):
    """An offset that wraps in 32 bits lands near a multiple of FAR, where the CPU looks."""
    for view in views:
        view.zero_()
    if buffer.is_cuda:
        assert not any(part.any() for part in buffer.split(FAR))
    else:
        assert not buffer.as_strided((5, 4096), (FAR, 1)).any()


@pytest.mark.parametrize("far_dim", [0, 1])
@pytest.mark.parametrize("stride", [FAR, 2 * FAR + 1])
def test_tokens_or_heads_may_lie_far_apart(kit, zeros, far_dim, stride):
    x = noise((3, 3, 128), "bfloat16")
    view = zeros.as_strided(x.shape, (stride, 128, 1) if far_dim == 0 else (128, stride, 1))
    view.copy_(kit.put(x))
    ropekit.Rope(128)(view, offsets=5, inplace=True, layout="thd")
    assert_right(kit.get(view), rotate_at(x, [5, 6, 7]))
    assert_holds_only(zeros, view)


def test_table_rows_may_lie_far_apart(kit, zeros):
    x, angles = kit.put(noise((5, 2, 16))), kit.put(noise((5, 16), "bfloat16"))
    far_angles = zeros.as_strided((5, 16), (FAR, 1)).copy_(angles)
    found, wanted = (ropekit.apply(x, angles=table, layout="thd") for table in (far_angles, angles))
    assert_same_bits(kit.get(found), kit.get(wanted))


def test_a_cache_slot_may_lie_far_in(kit, zeros):
    q, k = noise((2, 1, 2, 64), "bfloat16")
    cache = zeros.view(-1, 16, 2, 64)
    slot = 4 * FAR // 128 + 3
    slots, row = kit.put([slot], "int32"), cache[slot // 16, slot % 16][None]
    rope = ropekit.Rope(64)
    rope(kit.put(q), kit.put(k), offsets=5, store=ropekit.Store(cache, slots))
    stored = kit.get(row)
    assert_right(stored, rotate_at(k, [5]))
    rope.shift(cache, slots, 9)
    assert_right(kit.get(row), rotate_at(stored, [9]))
    assert_holds_only(zeros, row)


@pytest.mark.gpu
@pytest.mark.parametrize("normed", [False, True])
def test_every_token_is_right_past_2_31_elements(normed):
    tokens = 2**31 // (32 * 128) + 3
    x = torch.randn(7, 32, 128, dtype=torch.bfloat16, device="cuda")
    positions = torch.arange(tokens, device="cuda") % 7 + 1000
    norm = ropekit.Norm(x[0, 0], eps=1e-6) if normed else None
    rope = ropekit.Rope(128)
    wanted = rope(x, offsets=1000, norm=norm, layout="thd")
    q = x.repeat(tokens // 7 + 1, 1, 1)
    rope(q[:tokens], positions=positions, norm=norm, inplace=True)
    whole = tokens // 7 * 7
    for part in q[:whole].view(-1, 7, 32, 128).split(2**13):
        assert (part == wanted).all()
    assert torch.equal(q[whole:], torch.cat([wanted[: tokens - whole], x[tokens - whole :]]))


@pytest.mark.parametrize(
    ("dtype", "pairing", "blocks"),
    [("float32", "half", 1), ("float32", "interleaved_to_half", 2), ("float64", "interleaved", 1)],
)
def test_a_result_too_large_for_the_caches_has_the_bits_of_its_parts(dtype, pairing, blocks):
    """Such a result is written with other instructions, if its rows are whole lines."""
    tokens = (64 << 20) // (16 * 128 * np.dtype(dtype).itemsize) + 3
    x = torch.rand(tokens, 16, 128, dtype=getattr(torch, dtype))
    rope = ropekit.Rope(128, pairing=pairing, blocks=blocks)
    parts = torch.cat(
        [rope(x[at : at + 1000], offsets=at, layout="thd") for at in range(0, tokens, 1000)]
    )
    for skew in (0, 1):
        memory = torch.full((x.numel() + 64,), 7, dtype=x.dtype)
        rope(x, out=memory[skew:][: x.numel()].view_as(x), layout="thd")
        assert torch.equal(memory[skew:][: x.numel()], parts.flatten())
        assert (memory[:skew] == 7).all() and (memory[skew + x.numel() :] == 7).all()
