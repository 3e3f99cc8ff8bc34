"""Whether a failing dump is right, and only its headerless files were read in the wrong way."""

from __future__ import annotations

from dataclasses import replace
from itertools import product

import numpy as np

import ropekit
from ropekit._cli.choices import DTYPES
from ropekit._cli.dump import Dump, Settings
from ropekit._diagnosis.numbers import Array, relative_error
from ropekit._diagnosis.result import Finding

_HEAD_DIMS = (32, 40, 48, 64, 72, 80, 88, 96, 104, 112, 128, 160, 192, 256, 512)
_GROSS_SHARE, _CLOSE = 0.25, 0.05  # a misread type puts this share of values further off than this
_LAST, _ALL = slice(-16, None), slice(None)  # tokens


def misreading(dump: Dump, failed: dict[str, Array], tolerance: float) -> Finding | None:
    given = dump.settings
    # A wider type hides every other value, so it would also seem to explain a few wrong ones.
    is_gross = all(
        _share_unlike(ours, dump.roped[name]) > _GROSS_SHARE for name, ours in failed.items()
    )
    dtypes = DTYPES if is_gross else [given.dtype]
    sizes = dict.fromkeys((given.head_dim, *_HEAD_DIMS))
    for dtype, head_dim, per_pair in product(dtypes, sizes, (False, True)):
        settings = replace(given, dtype=dtype, head_dim=head_dim)
        if settings == given and not per_pair:  # the reading that failed
            continue
        # A few tokens rule out most readings, and all of them confirm one.
        if not all(_error(dump, settings, per_pair, some) < tolerance for some in (_LAST, _ALL)):
            continue
        flags = [f"--head-dim {head_dim}"] * (head_dim != given.head_dim)
        flags += [f"--dtype {dtype}"] * (dtype != given.dtype)
        needs = [" ".join(flags)] * bool(flags)
        needs += ["tables with a value for each channel, not each pair"] * per_pair
        return Finding("misread", f"The dump seems right, but needs {', and '.join(needs)}.")
    return None


def _share_unlike(ours: Array, theirs: Array) -> float:
    with np.errstate(all="ignore"):
        ours, theirs = (x[_LAST].astype(np.float64) for x in (ours, theirs))
        return 1 - float(np.isclose(ours, theirs, rtol=_CLOSE, atol=0).mean())


def _error(dump: Dump, settings: Settings, per_pair: bool, tokens: slice) -> float:
    """The worse of q's and k's, when the same bytes are read in this way."""

    def reread(x: Array, *shape: int) -> Array:
        return x.reshape(-1).view(settings.dtype).reshape(shape)

    def heads(x: Array) -> Array:
        if not settings.heads_first:
            return reread(x, len(cos), -1, settings.head_dim)[tokens]
        return reread(x.swapaxes(0, 1), -1, len(cos), settings.head_dim).swapaxes(0, 1)[tokens]

    window = settings.window
    try:
        width = window.pairs if per_pair else window.width
        cos, sin = reread(dump.cos, -1, width), reread(dump.sin, -1, width)
        q, k = map(heads, dump.normed.values())
        ours = ropekit.apply(
            q, k, cos=cos[tokens], sin=sin[tokens], layout="thd", **window.keywords()
        )
    except ValueError:  # the sizes don't fit together
        return np.inf
    theirs = map(heads, dump.roped.values())
    return float(np.max([relative_error(*pair) for pair in zip(ours, theirs, strict=True)]))
