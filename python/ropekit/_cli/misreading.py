"""Whether a failing dump is right, and only its headerless files were read in the wrong way."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import product

import numpy as np

from ropekit._cli.choices import DTYPES
from ropekit._cli.comparison import Comparison, agrees, columns
from ropekit._cli.dump import Dump, Settings
from ropekit._diagnosis.numbers import Array
from ropekit._diagnosis.result import Finding
from ropekit._diagnosis.sample import load

_HEAD_DIMS = (32, 40, 48, 64, 72, 80, 88, 96, 104, 112, 128, 160, 192, 256, 512)
_GROSS_SHARE = 0.1  # a misread type puts more of the values beyond rounding than this
_PER_CHANNEL, _PER_PAIR = "per channel", "per pair"
# A pairing stands for tables that are laid out for it. It goes before _PER_PAIR, since a row for
# half pairing also reads as two equal rows of pairs, each for half of the heads.
_TABLE_FORMS = (_PER_CHANNEL, "half", "interleaved", _PER_PAIR)


def misreading(dump: Dump, failed: dict[str, Comparison], tolerance: float) -> Finding | None:
    given, dtypes = dump.settings, list(DTYPES)
    if not load(dump.normed["q"][-1, :, ::2]).any():
        # The low halves of bfloat16 values in float32 are zeros, and would pass for more channels.
        dtypes = [dtype for dtype in DTYPES if np.dtype(dtype).itemsize > dump.cos.itemsize]
    elif any(x.wrong_values < _GROSS_SHARE * math.prod(x.shape) for x in failed.values()):
        dtypes = [given.dtype]  # a wider type hides every other value, and so a few wrong ones
    sizes = dict.fromkeys((given.head_dim, *_HEAD_DIMS))
    for form, dtype, head_dim in product(_TABLE_FORMS, dtypes, sizes):
        settings = replace(given, dtype=dtype, head_dim=head_dim)
        if (settings != given or form != _PER_CHANNEL) and _agrees_as(
            dump, settings, form, tolerance
        ):
            return _finding(given, settings, form)
    return None


def _finding(given: Settings, needed: Settings, form: str) -> Finding:
    flags = [f"--head-dim {needed.head_dim}"] * (needed.head_dim != given.head_dim)
    flags += [f"--dtype {needed.dtype}"] * (needed.dtype != given.dtype)
    needs, kind = [" ".join(flags)] * bool(flags), "misread"
    if form == _PER_PAIR:
        needs.append("tables with a value for each channel, not each pair")
    elif form != _PER_CHANNEL:
        blocks = f" in {given.blocks} blocks" * (given.blocks > 1)
        needs.append(f"tables laid out for {given.pairing} pairing{blocks}, not for {form} pairing")
        kind = "misread" if flags else "table_layout"
    return Finding(kind, f"The dump seems right, but needs {', and '.join(needs)}.")


def _agrees_as(dump: Dump, settings: Settings, form: str, tolerance: float) -> bool:
    def reread(x: Array, *shape: int) -> Array:
        return x.reshape(-1).view(settings.dtype).reshape(shape)

    def heads(x: Array) -> Array:
        if not settings.heads_first:
            return reread(x, len(cos), -1, settings.head_dim)
        return reread(x.swapaxes(0, 1), -1, len(cos), settings.head_dim).swapaxes(0, 1)

    try:
        window = settings.window.moved(0)
        width = window.pairs if form == _PER_PAIR else window.width
        cos, sin = reread(dump.cos, -1, width), reread(dump.sin, -1, width)
        tables = None
        if form not in (_PER_CHANNEL, _PER_PAIR):
            first, second = channels = replace(window, pairing=form, blocks=1).output_channels()
            is_laid_out = np.array_equal(sin[-1, first], sin[-1, second])
            if not is_laid_out or np.array_equal(channels, window.output_channels()):
                return False
            tables = columns(first)
        normed, roped = ({name: heads(x[name]) for name in "qk"} for x in (dump.normed, dump.roped))
        other = Dump(settings, normed, roped, cos, sin)
        return all(agrees(other, name, tolerance, tables) for name in "qk")
    except ValueError:  # the sizes don't fit together
        return False
