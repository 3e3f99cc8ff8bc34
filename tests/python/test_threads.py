"""Threads, forks, streams and graphs."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kits import Kit, noise, run_python
from reference import assert_right, assert_same_bits, rotate_at

import ropekit
from ropekit import _core
from ropekit._call import Call


def test_the_thread_count_changes_no_bits():
    rope, x = ropekit.Rope(128), noise((1001, 4, 128))
    norm = ropekit.Norm(noise((512,)), eps=1e-6)

    def results(threads):
        ropekit.set_num_threads(threads)
        grads = _core.norm_backward(Call(x, rope=rope, q_weight=norm.q_weight), x[::-1], None)
        return [
            rope(x, layout="thd"),
            rope(x, norm=norm, layout="thd"),
            *rope.tables(np.arange(1001)),
            *grads[:2],
        ]

    before = ropekit.info()["num_threads"]
    try:
        for serial, parallel in zip(results(1), results(3), strict=True):
            assert_same_bits(parallel, serial)
    finally:
        ropekit.set_num_threads(before)


@pytest.mark.parametrize(
    ("count", "error"), [(0, ValueError), (10**6, ValueError), (2.0, TypeError)]
)
def test_a_bad_thread_count_is_refused(count, error):
    with pytest.raises(error, match="must"):
        ropekit.set_num_threads(count)


def test_several_threads_share_one_rope(kit):
    rope, x = ropekit.Rope(128), kit.put(noise((1, 8, 128), "bfloat16"))

    def call(position):
        return kit.get(rope(x, offsets=position, layout="thd"))

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(call, range(200)))
    assert_same_bits(np.stack(found), np.stack([call(position) for position in range(200)]))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_token_starts_no_thread_and_a_forked_child_does_not_hang():
    run_python("""
        import os, signal, numpy as np, ropekit

        def threads():
            return len(os.listdir("/proc/self/task"))

        rope, x = ropekit.Rope(128), np.random.default_rng(0).random((1000, 32, 128), "float32")
        ropekit.set_num_threads(2)
        workers = ropekit.info()["num_threads"] - 1  # 0 in a build without OpenMP
        before = threads()
        rope(x[:1], offsets=5, layout="thd")
        assert threads() == before
        wanted = rope(x, layout="thd")
        assert threads() == before + workers

        if (child := os.fork()) == 0:
            signal.alarm(30)
            found = rope(x, layout="thd")
            os._exit(0 if np.array_equal(found, wanted) and threads() == 1 else 1)
        assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.gpu
@pytest.mark.parametrize("module", ["torch", "cupy"])
def test_a_call_runs_on_the_current_stream(module):
    """The default stream is held up, so only a call on the side stream can finish meanwhile."""
    torch, kit = Kit("torch", "cuda").module, Kit(module, "cuda")
    rope, x = ropekit.Rope(128), noise((5, 2, 128))
    q = kit.put(x)
    rope(q, layout="thd")  # loads the kernel
    torch.cuda.synchronize()
    side = torch.cuda.Stream() if module == "torch" else kit.module.cuda.Stream(non_blocking=True)
    with side:
        kit.get(q)
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.cuda._sleep(10**9)
        found = kit.get(rope(q, offsets=3, inplace=True, layout="thd"))
    torch.cuda.synchronize()
    assert_right(found, rotate_at(x, np.arange(5) + 3))


@pytest.mark.gpu
def test_the_first_call_of_a_process_can_be_captured():
    pytest.importorskip("torch")
    run_python("""
        import torch, ropekit
        from kits import Kit, noise
        from reference import assert_right, rotate_at

        kit, x = Kit("torch", "cuda"), noise((3, 4, 128), "bfloat16")
        q, positions = kit.put(x), kit.put([0, 0, 0])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            found = ropekit.Rope(128)(q, positions=positions)  # the graph outlives this rope
        for values in ([5, 6, 7], [10**6, -1, 3]):
            positions.copy_(kit.put(values))
            graph.replay()
            assert_right(kit.get(found), rotate_at(x, values))
    """)
