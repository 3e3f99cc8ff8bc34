"""Rotary position embedding for every convention and layout, on CPUs and NVIDIA GPUs."""

from ropekit import _routes
from ropekit._apply import apply
from ropekit._core import version as __version__
from ropekit._include import get_include
from ropekit._process import check, info, preload, set_num_threads, synchronize
from ropekit._rope import Rope
from ropekit._stages import Norm, Store
from ropekit._zigzag import zigzag_positions

__all__ = [
    "Norm",
    "Rope",
    "Store",
    "__version__",
    "apply",
    "check",
    "get_include",
    "info",
    "preload",
    "set_num_threads",
    "synchronize",
    "zigzag_positions",
]

# Pickles and reprs name a class by its module, and only this one is public.
for _public in (Norm, Rope, Store):
    _public.__module__ = __name__
del _public

_routes.register_with_torch()
