"""The check of generated code catches each fault that it is there for."""

import pytest

from scripts.check_kernels import complaints_about, complaints_in

NAME = "_ZN7ropekit3gpu16ThroughputKernelINS_6device8BFloat16ELi8ENS_4core8FastPathILm1024ELm0EEEEE"
SOUND = "griddepcontrol.wait;\n" + "ld.global.v4.u32;\n" * 4 + "st.global.v4.u32;\n" * 4


@pytest.mark.parametrize(
    ("before", "after", "complaint"),
    [
        ("ld.global.v4", "ld.global", "fewer than 4 ld.global of 16 bytes"),
        ("st.global.v4", "st.global.v2", "fewer than 2 st.global of 16 bytes"),
        ("griddepcontrol.wait", "", "does not wait"),
        ("wait;", "wait; ld.global.nc.u32;", "could move above the wait"),
    ],
)
def test_a_planted_fault_is_named(before, after, complaint):
    assert list(complaints_about(NAME, SOUND, 90)) == []
    (found,) = complaints_about(NAME, SOUND.replace(before, after), 90)
    assert complaint in found


def test_a_spill_and_serialised_tensor_cores_are_named():
    log = "Function properties for projection_kernel\n    0 bytes stack frame\n"
    loss = "Potential Performance Loss: wgmma.mma_async instructions are serialized"
    names = ["projection_kernel"]
    assert list(complaints_in(log, names)) == []
    assert list(complaints_in(log.replace(" 0", " 8") + loss, names)) == [
        "projection_kernel spills 8 bytes",
        loss,
    ]
