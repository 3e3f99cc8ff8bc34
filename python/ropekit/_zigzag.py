"""Positions for context parallelism over packed sequences."""

from __future__ import annotations

import numpy as np

from ropekit._arrays import Array, array_beside, index_of, namespace


def zigzag_positions(cu_seqlens: Array, *, rank: int, world_size: int) -> Array:
    """The positions of one rank's tokens, under Megatron's load-balanced context parallelism.

    Each sequence is cut into ``2 * world_size`` equal chunks, and the rank holds chunk ``rank`` and
    then chunk ``2 * world_size - 1 - rank``. ``cu_seqlens`` holds the boundaries before the cut.
    The result is int64, of the same kind and on the same device. Its size depends on the values, so
    this waits for a GPU: call it once per batch, outside graphs.
    """
    namespace(cu_seqlens, "cu_seqlens")
    rank, world_size = index_of(rank, "rank"), index_of(world_size, "world_size")
    if not 0 < world_size < 2**31:
        raise ValueError(f"world_size must be in [1, 2^31), but got {world_size}")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be in [0, world_size = {world_size}), but got {rank}")
    if str(cu_seqlens.dtype).removeprefix("torch.") not in ("int32", "int64"):
        raise TypeError(f"cu_seqlens must be int32 or int64, but got {cu_seqlens.dtype}")
    if cu_seqlens.ndim != 1 or len(cu_seqlens) == 0:
        raise ValueError(
            f"cu_seqlens must have shape [batch + 1], but has {list(cu_seqlens.shape)}"
        )

    boundaries = np.array(cu_seqlens.tolist(), dtype=np.int64)
    if boundaries[0] != 0:
        raise ValueError(f"cu_seqlens must start at 0, but starts at {boundaries[0]}")
    if (drops := np.flatnonzero(boundaries[1:] < boundaries[:-1])).size:
        before, after = boundaries[drops[0] : drops[0] + 2]
        raise ValueError(f"cu_seqlens must never decrease, but {after} follows {before}")
    if boundaries[-1] // world_size >= 2**31:
        raise ValueError(
            f"cu_seqlens must leave a rank fewer than 2^31 tokens, but ends at {boundaries[-1]}"
        )
    lengths = np.diff(boundaries)
    if (uneven := np.flatnonzero(lengths % (2 * world_size))).size:
        raise ValueError(
            f"cu_seqlens must give lengths that divide by 2 * world_size = {2 * world_size}, but "
            f"sequence {uneven[0]} has length {lengths[uneven[0]]}"
        )

    chunk_lengths = lengths // (2 * world_size)
    firsts = np.outer(chunk_lengths, (rank, 2 * world_size - 1 - rank)).ravel()
    counts = np.repeat(chunk_lengths, 2)
    local_firsts = np.cumsum(counts) - counts
    positions = np.arange(counts.sum(), dtype=np.int64) + np.repeat(firsts - local_firsts, counts)
    return array_beside(cu_seqlens, "cu_seqlens", positions)
