"""Bad values in index arrays. The CPU refuses the call; a GPU records the fault and carries on."""

import numpy as np
import pytest
import reference
from kits import Kit, noise
from reference import assert_right, assert_same_bits, passing, rotate_at

import ropekit
from ropekit.compat import ascend

X, TABLE = noise((3, 2, 8)), noise((16, 8))


def apply_at(kit, positions, **call):
    x, table = kit.put(X), kit.put(TABLE)
    return ropekit.apply(x, cos=table, sin=table, positions=kit.put(positions), **call)


def assert_middle_token_passed(kit, found, exact):
    """A refused call leaves the other two tokens as they were, too."""
    passed = [kit.device == "cpu", True, kit.device == "cpu"]
    assert_right(kit.get(found), passing(exact, X, passed))


@pytest.mark.parametrize("position", [16, -1, 2**32 + 1, 2**63 - 1, -(2**63)])
def test_a_position_outside_the_table(any_kit, position):
    x, table, positions = map(any_kit.put, (X, TABLE, [15, position, 1]))
    with any_kit.faults(IndexError, rf"positions.* 16 rows, but got position {position} "):
        ropekit.apply(x, cos=table, sin=table, positions=positions, inplace=True)
    rows = TABLE[[15, 0, 1]]
    assert_middle_token_passed(any_kit, x, reference.rotate(X, rows, rows))


def test_offsets_count_towards_the_position(kit):
    with kit.faults(IndexError, "position 16 "):
        apply_at(kit, [0, 15, 1], offsets=1)
    with kit.faults(IndexError, "position -1 "):
        apply_at(kit, [0, 15, 1], offsets=kit.put([0, -16, 0]))


def test_two_huge_values_do_not_wrap_into_the_table(kit):
    with kit.faults(IndexError, "positions"):
        apply_at(kit, [0, -(2**63), 1], offsets=kit.put([0, -(2**63), 0]))


def test_a_table_shorter_than_the_sequence_is_refused_on_the_host(kit):
    with pytest.raises(IndexError, match="16 rows, but got position 16 "):
        ropekit.apply(kit.put(X), angles=kit.put(TABLE), offsets=14, layout="thd")


@pytest.mark.parametrize("position", [np.inf, np.nan])
def test_a_position_that_is_not_finite(kit, position):
    x = kit.put(X)
    with kit.faults(IndexError, f"positions must be finite, but got -?{position}"):
        ropekit.Rope(8)(x, positions=kit.put([2.0, position, 0.5]), inplace=True)
    assert_middle_token_passed(kit, x, rotate_at(X, [2.0, 0, 0.5]))


@pytest.mark.parametrize(
    ("boundaries", "words"),
    [
        ([1, 3], r"\[0\] is 1"),
        ([0, 2, 1, 3], r"\[2\] is 1"),
        ([0, 4], r"\[1\] is 4"),
        ([0, -(2**40), 3], rf"\[1\] is {-(2**40)}"),
        ([0, 2**32 + 3], rf"\[1\] is {2**32 + 3}"),
    ],
)
def test_malformed_cu_seqlens(kit, boundaries, words):
    guarded = kit.put(np.stack([X] * 3))
    with kit.faults(ValueError, "cu_seqlens must start at 0, never decrease .*" + words):
        ropekit.Rope(8)(guarded[1], cu_seqlens=kit.put(boundaries), offsets=1, inplace=True)
    kept = [0, 1, 2] if kit.device == "cpu" else [0, 2]
    assert_same_bits(kit.get(guarded)[kept], np.stack([X] * len(kept)))


@pytest.mark.parametrize("slot", [4, 2**32 + 1])
@pytest.mark.parametrize("call", ["store", "shift"])
def test_a_slot_past_the_cache(kit, slot, call):
    before = noise((3, 2, 2, 8))
    pages, rope, slots = kit.put(before), ropekit.Rope(8), kit.put([3, slot, 0])
    with kit.faults(IndexError, f"slots must lie in the cache's 4 rows, but got slot {slot} "):
        if call == "store":
            rope(kit.put(X), kit.put(X), store=ropekit.Store(pages[:2], slots))
        else:
            rope.shift(pages[:2], slots, 1)
    changed = (kit.get(pages) != before).reshape(6, -1).any(axis=1)
    assert np.flatnonzero(changed).tolist() == ([] if kit.device == "cpu" else [0, 3])


@pytest.mark.parametrize("device", [None, "cpu", "cuda"])
def test_with_no_fault_there_is_nothing_to_raise(device):
    assert ropekit.check(device) is None
    assert ropekit.synchronize(device) is None


def test_an_unknown_device_is_refused():
    with pytest.raises(ValueError, match=r"device must be .* 'tpu'"):
        ropekit.check("tpu")


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.fixture
    def kit(self):
        yield Kit("torch", "cuda")
        ropekit.synchronize()

    def test_check_raises_a_fault_once(self, kit):
        apply_at(kit, [0, 99, 1])
        kit.module.cuda.synchronize()
        ropekit.check("cpu")
        with pytest.raises(IndexError, match=r"cuda:0.*position 99 "):
            ropekit.check(kit.module.device("cuda:0"))
        ropekit.check()

    def test_neither_a_call_nor_check_waits_for_the_gpu(self, kit):
        torch = kit.module
        x, table, positions = map(kit.put, (X, TABLE, [0, 99, 1]))
        ropekit.apply(x, cos=table, sin=table, inplace=True, layout="thd")  # loads the kernel
        torch.cuda._sleep(10**9)
        ropekit.apply(x, cos=table, sin=table, positions=positions, inplace=True)
        ropekit.check()
        assert not torch.cuda.current_stream().query()
        with pytest.raises(IndexError, match="position 99 "):
            ropekit.synchronize(0)

    @pytest.mark.parametrize("call", ["rotate", "shift", "tables", "muls"])
    def test_the_next_call_raises_it_once_and_changes_nothing(self, kit, call):
        x, index, rope = kit.put(X), kit.put([0, 1, 2]), ropekit.Rope(8)
        run = {
            "rotate": lambda: rope(x, positions=index, inplace=True),
            "shift": lambda: rope.shift(x[None], index, 1),
            "tables": lambda: rope.tables(index),
            "muls": lambda: ascend.muls(x, 2.0, out=x),
        }[call]
        apply_at(kit, [0, 99, 1])
        kit.module.cuda.synchronize()
        with pytest.raises(IndexError, match=r"earlier call on cuda:0.*position 99 "):
            run()
        assert_same_bits(kit.get(x), X)
        run()

    def test_a_capture_is_never_interrupted(self, kit):
        x, graph = kit.put(X), kit.module.cuda.CUDAGraph()
        apply_at(kit, [0, 99, 1])
        with kit.module.cuda.graph(graph):
            ropekit.Rope(8)(x, layout="thd", inplace=True)
        graph.replay()
        assert_right(kit.get(x), rotate_at(X, [0, 1, 2]))
        with pytest.raises(IndexError, match="position 99 "):
            ropekit.check()


def test_preload_takes_any_device_that_exists(device):
    ropekit.preload()
    ropekit.preload(device)
    with pytest.raises(ValueError, match="device must be"):
        ropekit.preload("tpu")
    with pytest.raises((ValueError, RuntimeError)):
        ropekit.preload(999)
