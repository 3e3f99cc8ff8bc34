"""Past each documented limit, the refusal names it, within a cap on memory and processor time."""

import sys

import pytest
from programs import run

PROGRAM = """
import resource, numpy as np, ropekit
from numpy.lib.stride_tricks import as_strided

def turn(*shape, **keywords):  # on memory that does not exist, and so must not be touched
    x = as_strided(np.zeros(2, "f4"), shape, (8 * shape[1] * shape[2], 4 * shape[2], 4))
    angles = np.zeros((1, 1), "f4")
    ropekit.apply(x, angles=angles, rotary_dim=2, inplace=True, layout="thd", **keywords)

mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (200 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
try:
    {call}
except ValueError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        ("turn(2**31, 1, 2)", "2147483647"),
        ("turn(1, 2**17 + 1, 2)", "131072"),
        ("turn(1, 1, 2**20 + 2)", "1048576"),
        ("turn(1, 1, 2, offsets=2**61 + 1)", "2^61"),
        ("ropekit.Rope(514)", "512"),
        ("ropekit.Rope(2**40)", "65536"),
        ("ropekit.Rope(2, axes=[8])", "8"),
        ("ropekit.Rope.axial([2] * 9)", "8"),
        ("ropekit.set_num_threads(1025)", "1024"),
        ("ropekit.Rope.from_config('/dev/zero')", "16 MiB"),
        ("ropekit.Rope.from_config({'model_type': 'llama', 'head_dim': 2**40})", "65536"),
    ],
)
def test_a_call_past_a_limit_is_refused_with_the_limit(call, limit):
    assert limit in run(sys.executable, "-c", PROGRAM.format(call=call))
