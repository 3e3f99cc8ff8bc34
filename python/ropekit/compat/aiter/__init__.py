"""AMD AITER's RoPE functions.

Each ``_impl`` function writes to its first arguments. ``_fwd`` and ``_bwd`` allocate the result,
and with ``transpose_output`` an ``[s, b, h, d]`` result lies in ``[b, s, h, d]`` memory.
``_fwd_inplace`` overwrites its input. The autograd classes ``RoPE``, ``RoPECached``,
``RoPETHD`` and ``RoPE2D`` take the arguments of the matching ``_fwd``.

Data is ``[s, b, h, d]``, or ``[t, h, d]`` for ``thd`` and ``[b, H * W, h, d]`` for ``2d``. Tables
are ``[rows, 1, 1, f]``, with one value per pair if ``reuse_freqs_front_part`` and else one per
channel. ``rotate_style`` is 0 for half pairing and 1 for interleaved. ``nope_first`` puts the
rotated channels at the head's end.
"""

from typing import TYPE_CHECKING, Any

from ropekit.compat.aiter._by_angles import (
    rope_2c_bwd,
    rope_2c_bwd_impl,
    rope_2c_fwd,
    rope_2c_fwd_impl,
    rope_2c_fwd_inplace,
    rope_bwd,
    rope_bwd_impl,
    rope_fwd,
    rope_fwd_impl,
    rope_fwd_inplace,
    rope_thd_bwd,
    rope_thd_bwd_impl,
    rope_thd_fwd,
    rope_thd_fwd_impl,
    rope_thd_fwd_inplace,
)
from ropekit.compat.aiter._by_cos_sin import (
    rope_cached_2c_bwd,
    rope_cached_2c_bwd_impl,
    rope_cached_2c_fwd,
    rope_cached_2c_fwd_impl,
    rope_cached_2c_fwd_inplace,
    rope_cached_bwd,
    rope_cached_bwd_impl,
    rope_cached_fwd,
    rope_cached_fwd_impl,
    rope_cached_fwd_inplace,
)
from ropekit.compat.aiter._by_positions import (
    rope_cached_positions_2c_fwd,
    rope_cached_positions_2c_fwd_impl,
    rope_cached_positions_2c_fwd_inplace,
    rope_cached_positions_fwd,
    rope_cached_positions_fwd_impl,
    rope_cached_positions_fwd_inplace,
    rope_cached_positions_offsets_2c_fwd,
    rope_cached_positions_offsets_2c_fwd_impl,
    rope_cached_positions_offsets_2c_fwd_inplace,
    rope_cached_positions_offsets_fwd,
    rope_cached_positions_offsets_fwd_impl,
    rope_cached_positions_offsets_fwd_inplace,
)
from ropekit.compat.aiter._image import (
    rope_2d_bwd,
    rope_2d_bwd_impl,
    rope_2d_fwd,
    rope_2d_fwd_impl,
    rope_2d_fwd_inplace,
)

if TYPE_CHECKING:
    from ropekit.compat.aiter._autograd import RoPE, RoPE2D, RoPECached, RoPETHD

__all__ = [
    "RoPE", "RoPE2D", "RoPECached", "RoPETHD", "rope_2c_bwd", "rope_2c_bwd_impl", "rope_2c_fwd",
    "rope_2c_fwd_impl", "rope_2c_fwd_inplace", "rope_2d_bwd", "rope_2d_bwd_impl", "rope_2d_fwd",
    "rope_2d_fwd_impl", "rope_2d_fwd_inplace", "rope_bwd", "rope_bwd_impl", "rope_cached_2c_bwd",
    "rope_cached_2c_bwd_impl", "rope_cached_2c_fwd", "rope_cached_2c_fwd_impl",
    "rope_cached_2c_fwd_inplace", "rope_cached_bwd", "rope_cached_bwd_impl", "rope_cached_fwd",
    "rope_cached_fwd_impl", "rope_cached_fwd_inplace", "rope_cached_positions_2c_fwd",
    "rope_cached_positions_2c_fwd_impl", "rope_cached_positions_2c_fwd_inplace",
    "rope_cached_positions_fwd", "rope_cached_positions_fwd_impl",
    "rope_cached_positions_fwd_inplace", "rope_cached_positions_offsets_2c_fwd",
    "rope_cached_positions_offsets_2c_fwd_impl", "rope_cached_positions_offsets_2c_fwd_inplace",
    "rope_cached_positions_offsets_fwd", "rope_cached_positions_offsets_fwd_impl",
    "rope_cached_positions_offsets_fwd_inplace", "rope_fwd", "rope_fwd_impl", "rope_fwd_inplace",
    "rope_thd_bwd", "rope_thd_bwd_impl", "rope_thd_fwd", "rope_thd_fwd_impl",
    "rope_thd_fwd_inplace",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ropekit.compat.aiter import _autograd  # imports torch

    return getattr(_autograd, name)
