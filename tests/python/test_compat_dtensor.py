"""DTensors into every function of ropekit.compat, on two ranks. This file is also their program."""

import datetime
import os
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from vendor_cases import CALLS, FUNCTIONS

if not dist.is_available() or not dist.is_gloo_available():
    pytest.skip("needs PyTorch's gloo", allow_module_level=True)


def outcome(call, mesh, placement):
    """With the first argument placed so, and the others replicated."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    placements = [placement] + [Replicate()] * (len(call.floats) - 1)
    floats = [distribute_tensor(x, mesh, [p]) for x, p in zip(call.floats, placements, strict=True)]
    try:
        results = call.run(*floats)
    except (TypeError, ValueError, RuntimeError) as error:
        return str(error)
    expected = call.reference(*(x.double() for x in call.floats))
    got = [y.full_tensor().double() for y in results]
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-5)
    return "right"


def work(rank, store):
    from torch.distributed.tensor import Shard

    dist.init_process_group("gloo", store, datetime.timedelta(seconds=60), world_size=2, rank=rank)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for name in FUNCTIONS:
        torch.manual_seed(0)
        call = CALLS[name]("cpu")
        by_tokens = outcome(call, mesh, Shard(0))
        assert ("DTensor" if name == "cambricon.apply_rotary" else "right") in by_tokens, name
        by_channels = outcome(call, mesh, Shard(call.floats[0].dim() - 1))
        assert by_channels == "right" or re.search("(?i)shard|DTensor", by_channels), name
    dist.destroy_process_group()


def test_a_dtensor_gives_the_right_result_or_an_error(tmp_path):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, __file__, (tmp_path / "store").as_uri()]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [process.wait(timeout=300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


if __name__ == "__main__":
    work(int(sys.argv[2]), sys.argv[1])
