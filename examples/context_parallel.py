"""RoPE on sequences that are spread over several processes.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

Each process rotates only its own tokens, and compares them with a call on the whole batch. It runs
on GPUs when there is one for each process, and otherwise on the CPU.
"""

import itertools
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ropekit

HEADS, HEAD_SIZE = 4, 64
ROPE = ropekit.Rope(HEAD_SIZE, theta=1e6)


def sequence_shards(mesh: DeviceMesh) -> None:
    """A DTensor needs nothing more: each shard is rotated at its global positions."""
    q = torch.randn(2, 128, HEADS, HEAD_SIZE, device=mesh.device_type)
    rotated = ROPE(distribute_tensor(q, mesh, [Shard(1)]), layout="bshd")
    torch.testing.assert_close(rotated.full_tensor(), ROPE(q, layout="bshd"))


def packed_zigzag(mesh: DeviceMesh) -> None:
    """Megatron's layout gives each rank an early and a late chunk, to balance causal attention."""
    rank, world_size = mesh.get_local_rank(), mesh.size()
    boundaries = [2 * world_size * end for end in (0, 3, 4, 12)]
    cu_seqlens = torch.tensor(boundaries, device=mesh.device_type)
    q = torch.randn(boundaries[-1], HEADS, HEAD_SIZE, device=mesh.device_type)

    def own_tokens(packed: torch.Tensor) -> torch.Tensor:
        sequences = (packed[start:end] for start, end in itertools.pairwise(boundaries))
        chunked = (sequence.chunk(2 * world_size) for sequence in sequences)
        return torch.cat([chunks[index] for chunks in chunked for index in (rank, -1 - rank)])

    positions = ropekit.zigzag_positions(cu_seqlens, rank=rank, world_size=world_size)
    rotated = ROPE(own_tokens(q), positions=positions)
    torch.testing.assert_close(rotated, own_tokens(ROPE(q, cu_seqlens=cu_seqlens)))


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    mesh = init_device_mesh("cuda" if on_gpus else "cpu", (dist.get_world_size(),))
    torch.manual_seed(0)  # every rank makes the same batch
    sequence_shards(mesh)
    packed_zigzag(mesh)
    print(f"rank {dist.get_rank()}: the shards match the whole batch")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
