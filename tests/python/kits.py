"""Moves NumPy arrays to and from each kind of array that ropekit takes."""

import contextlib
import os
import subprocess
import sys
import textwrap

import ml_dtypes  # noqa: F401  (teaches NumPy the names of bfloat16 and FP8)
import numpy as np
import pytest

import ropekit


class Kit:
    def __init__(self, module, device):
        self.name = module
        self.module = pytest.importorskip(module)
        self.device = device

    def put(self, values, dtype=None):
        """A new row-major array."""
        host = np.array(values, dtype=dtype, order="C")
        if self.name != "torch":
            return self.module.asarray(host)
        bits = self.module.tensor(host.view(f"i{host.itemsize}"), device=self.device)
        return bits.view(getattr(self.module, host.dtype.name))

    def get(self, array):
        """A copy in NumPy, with the same bits."""
        if self.name != "torch":
            return array.copy() if self.name == "numpy" else array.get()
        bits = array.view(getattr(self.module, f"int{8 * array.itemsize}")).cpu().numpy()
        return bits.copy().view(str(array.dtype).removeprefix("torch."))

    def permute(self, array, order):
        return array.permute(order) if self.name == "torch" else array.transpose(order)

    def strides(self, array):
        """In elements."""
        if self.name == "torch":
            return array.stride()
        return tuple(stride // array.itemsize for stride in array.strides)

    @contextlib.contextmanager
    def faults(self, error, match):
        """Expects a bad index: raised by the call on the CPU, and recorded on a GPU."""
        if self.device == "cpu":
            with pytest.raises(error, match=match):
                yield
        else:
            yield
            with pytest.raises(error, match=match):
                ropekit.synchronize()


def noise(shape, dtype="float32", seed=0):
    """The same for the same arguments, and different for every shape."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def run_python(code, **environment):
    """Runs `code` in a new process that can import these helpers, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
