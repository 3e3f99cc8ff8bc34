import numpy as np
import pytest
import torch

import ropekit


def test_a_rank_holds_an_early_and_a_late_chunk_of_each_sequence():
    cu_seqlens = np.array([0, 8, 8, 12], dtype=np.int32)
    first, second = (ropekit.zigzag_positions(cu_seqlens, rank=r, world_size=2) for r in (0, 1))
    assert first.tolist() == [0, 1, 6, 7, 0, 3]
    assert second.tolist() == [2, 3, 4, 5, 1, 2]
    assert first.dtype == np.int64


@pytest.mark.parametrize("world_size", [1, 3, 4])
def test_positions_are_those_of_chunked_sequences(world_size, device):
    lengths = [2 * world_size * n for n in (3, 0, 1, 7)]
    cu_seqlens = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    for rank in range(world_size):
        chunks = [torch.arange(n).tensor_split(2 * world_size) for n in lengths]
        expected = torch.cat([torch.cat((own[rank], own[-1 - rank])) for own in chunks])
        actual = ropekit.zigzag_positions(cu_seqlens, rank=rank, world_size=world_size)
        torch.testing.assert_close(actual, expected.to(device))


@pytest.mark.gpu
def test_cupy_boundaries_give_cupy_positions():
    cupy = pytest.importorskip("cupy")
    positions = ropekit.zigzag_positions(cupy.array([0, 4]), rank=0, world_size=2)
    assert isinstance(positions, cupy.ndarray)
    assert positions.tolist() == [0, 3]


def test_no_sequences_give_no_positions():
    positions = ropekit.zigzag_positions(np.array([0]), rank=0, world_size=2)
    assert (positions.shape, positions.dtype) == ((0,), np.int64)


@pytest.mark.parametrize(
    ("cu_seqlens", "rank", "world_size", "error", "message"),
    [
        (np.array([0, 4, 10]), 0, 2, ValueError, "= 4, but sequence 1 has length 6"),
        (np.array([4, 8]), 0, 2, ValueError, "must start at 0, but starts at 4"),
        (np.array([0, 8, 4]), 0, 2, ValueError, "never decrease, but 4 follows 8"),
        (np.array([0, 2**40]), 0, 2, ValueError, "fewer than 2\\^31 tokens"),
        (np.array([[0, 4]]), 0, 2, ValueError, r"shape \[batch \+ 1\], but has \[1, 2\]"),
        (np.array([0.0, 4.0]), 0, 2, TypeError, "int32 or int64, but got float64"),
        ([0, 4], 0, 2, TypeError, "cu_seqlens must be a NumPy, PyTorch or CuPy array"),
        (np.array([0, 4]), 2, 2, ValueError, "rank must be in .* but got 2"),
        (np.array([0, 4]), -1, 2, ValueError, "rank must be in .* but got -1"),
        (np.array([0, 4]), 0, 0, ValueError, "world_size must be in .* but got 0"),
        (np.array([0, 4]), 0.0, 2, TypeError, "rank must be an int"),
    ],
)
def test_bad_input_is_refused_by_name(cu_seqlens, rank, world_size, error, message):
    with pytest.raises(error, match=message):
        ropekit.zigzag_positions(cu_seqlens, rank=rank, world_size=world_size)
