"""Whether a failing dump is right, and only its headerless files were read in the wrong way."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import product

import numpy as np

from ropekit._cli.choices import DTYPES
from ropekit._cli.comparison import Comparison, agrees
from ropekit._cli.dump import Dump, Settings
from ropekit._diagnosis.numbers import Array
from ropekit._diagnosis.result import Finding
from ropekit._diagnosis.sample import load

_HEAD_DIMS = (32, 40, 48, 64, 72, 80, 88, 96, 104, 112, 128, 160, 192, 256, 512)
_GROSS_SHARE = 0.1  # a misread type puts more of the values beyond rounding than this


def misreading(dump: Dump, failed: dict[str, Comparison], tolerance: float) -> Finding | None:
    given, dtypes = dump.settings, list(DTYPES)
    if not load(dump.normed["q"][-1, :, ::2]).any():
        # The low halves of bfloat16 values in float32 are zeros, and would pass for more channels.
        dtypes = [dtype for dtype in DTYPES if np.dtype(dtype).itemsize > dump.cos.itemsize]
    elif any(x.wrong_values < _GROSS_SHARE * math.prod(x.shape) for x in failed.values()):
        dtypes = [given.dtype]  # a wider type hides every other value, and so a few wrong ones
    sizes = dict.fromkeys((given.head_dim, *_HEAD_DIMS))
    for dtype, head_dim, per_pair in product(dtypes, sizes, (False, True)):
        settings = replace(given, dtype=dtype, head_dim=head_dim)
        if (settings != given or per_pair) and _agrees_as(dump, settings, per_pair, tolerance):
            flags = [f"--head-dim {head_dim}"] * (head_dim != given.head_dim)
            flags += [f"--dtype {dtype}"] * (dtype != given.dtype)
            needs = [" ".join(flags)] * bool(flags)
            needs += ["tables with a value for each channel, not each pair"] * per_pair
            return Finding("misread", f"The dump seems right, but needs {', and '.join(needs)}.")
    return None


def _agrees_as(dump: Dump, settings: Settings, per_pair: bool, tolerance: float) -> bool:
    def reread(x: Array, *shape: int) -> Array:
        return x.reshape(-1).view(settings.dtype).reshape(shape)

    def heads(x: Array) -> Array:
        if not settings.heads_first:
            return reread(x, len(cos), -1, settings.head_dim)
        return reread(x.swapaxes(0, 1), -1, len(cos), settings.head_dim).swapaxes(0, 1)

    try:
        width = settings.window.pairs if per_pair else settings.window.width
        cos, sin = reread(dump.cos, -1, width), reread(dump.sin, -1, width)
        normed, roped = ({name: heads(x[name]) for name in "qk"} for x in (dump.normed, dump.roped))
        return all(agrees(Dump(settings, normed, roped, cos, sin), x, tolerance) for x in "qk")
    except ValueError:  # the sizes don't fit together
        return False
