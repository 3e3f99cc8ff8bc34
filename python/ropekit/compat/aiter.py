"""AMD AITER's RoPE functions.

Each ``_impl`` function writes to its first arguments. ``_fwd`` and ``_bwd`` allocate the result,
and with ``transpose_output`` an ``[s, b, h, d]`` result lies in ``[b, s, h, d]`` memory.
``_fwd_inplace`` overwrites its input. Only the autograd classes ``RoPE``, ``RoPECached``,
``RoPETHD`` and ``RoPE2D`` record gradients.

Data is ``[s, b, h, d]``, or ``[t, h, d]`` for ``thd`` and ``[b, H * W, h, d]`` for ``2d``. Tables
are ``[rows, 1, 1, f]``, with one value per pair if ``reuse_freqs_front_part`` and else one per
channel. ``rotate_style`` is 0 for half pairing and 1 for interleaved. ``nope_first`` puts the
rotated channels at the head's end.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ropekit import _core
from ropekit._arrays import Array, empty_beside, empty_like, mark_written

if TYPE_CHECKING:
    from ropekit.compat._aiter_autograd import RoPE, RoPE2D, RoPECached, RoPETHD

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
    from ropekit.compat import _aiter_autograd  # imports torch

    return getattr(_aiter_autograd, name)


def _write(function: str, outputs: list[Array], *arguments: Any) -> None:
    _core.aiter[function](*outputs, *arguments)
    mark_written(*outputs)


def _result_for(input: Array, transposed: bool) -> Array:
    if not transposed or getattr(input, "ndim", None) != 4:
        return empty_like(input, "input")
    s, b, h, d = input.shape
    return empty_beside(input, "input", (b, s, h, d), input.dtype).swapaxes(0, 1)


def _allocate(function: str, transposed: bool, x: Array, *arguments: Any) -> Array:
    result = _result_for(x, transposed)
    _core.aiter[function](result, x, *arguments)
    return result


def _allocate_two(
    function: str, transposed: bool, x: Array, y: Array, *arguments: Any
) -> tuple[Array, Array]:
    results = _result_for(x, transposed), _result_for(y, transposed)
    _core.aiter[function](*results, x, y, *arguments)
    return results


# The rest is AITER's list of signatures, packed so that it reads as one.
# fmt: off
def rope_fwd_impl(
    output: Array, input: Array, freqs: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool,
) -> None:
    _write("rope_fwd", [output], input, freqs, rotate_style, reuse_freqs_front_part, nope_first)


def rope_fwd(
    input: Array, freqs: Array, rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
    transpose_output: bool = False,
) -> Array:
    return _allocate(
        "rope_fwd", transpose_output, input, freqs, rotate_style, reuse_freqs_front_part,
        nope_first,
    )


def rope_fwd_inplace(
    input: Array, freqs: Array, rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write("rope_fwd", [input], input, freqs, rotate_style, reuse_freqs_front_part, nope_first)


def rope_bwd_impl(
    input_grads: Array, output_grads: Array, freqs: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write(
        "rope_bwd", [input_grads], output_grads, freqs, rotate_style, reuse_freqs_front_part,
        nope_first,
    )


def rope_bwd(
    output_grads: Array, freqs: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool, transpose_output: bool = False,
) -> Array:
    return _allocate(
        "rope_bwd", transpose_output, output_grads, freqs, rotate_style, reuse_freqs_front_part,
        nope_first,
    )


def rope_2c_fwd_impl(
    output_x: Array, output_y: Array, input_x: Array, input_y: Array, freqs: Array,
    rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write(
        "rope_2c_fwd", [output_x, output_y], input_x, input_y, freqs, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_2c_fwd(
    input_x: Array, input_y: Array, freqs: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool, transpose_output: bool = False,
) -> tuple[Array, Array]:
    return _allocate_two(
        "rope_2c_fwd", transpose_output, input_x, input_y, freqs, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_2c_fwd_inplace(
    input_x: Array, input_y: Array, freqs: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool,
) -> None:
    _write(
        "rope_2c_fwd", [input_x, input_y], input_x, input_y, freqs, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_2c_bwd_impl(
    input_grads_x: Array, input_grads_y: Array, output_grads_x: Array, output_grads_y: Array,
    freqs: Array, rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write(
        "rope_2c_bwd", [input_grads_x, input_grads_y], output_grads_x, output_grads_y, freqs,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_2c_bwd(
    output_grads_x: Array, output_grads_y: Array, freqs: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool, transpose_output: bool = False,
) -> tuple[Array, Array]:
    return _allocate_two(
        "rope_2c_bwd", transpose_output, output_grads_x, output_grads_y, freqs, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_cached_fwd_impl(
    output: Array, input: Array, cos: Array, sin: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write(
        "rope_cached_fwd", [output], input, cos, sin, rotate_style, reuse_freqs_front_part,
        nope_first,
    )


def rope_cached_fwd(
    input: Array, cos: Array, sin: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool, transpose_output: bool = False,
) -> Array:
    return _allocate(
        "rope_cached_fwd", transpose_output, input, cos, sin, rotate_style, reuse_freqs_front_part,
        nope_first,
    )


def rope_cached_fwd_inplace(
    input: Array, cos: Array, sin: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool,
) -> None:
    _write(
        "rope_cached_fwd", [input], input, cos, sin, rotate_style, reuse_freqs_front_part,
        nope_first,
    )


def rope_cached_bwd_impl(
    input_grads: Array, output_grads: Array, cos: Array, sin: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write(
        "rope_cached_bwd", [input_grads], output_grads, cos, sin, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_cached_bwd(
    output_grads: Array, cos: Array, sin: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool, transpose_output: bool = False,
) -> Array:
    return _allocate(
        "rope_cached_bwd", transpose_output, output_grads, cos, sin, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_cached_2c_fwd_impl(
    output_x: Array, output_y: Array, input_x: Array, input_y: Array, cos: Array, sin: Array,
    rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write(
        "rope_cached_2c_fwd", [output_x, output_y], input_x, input_y, cos, sin, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_cached_2c_fwd(
    input_x: Array, input_y: Array, cos: Array, sin: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool, transpose_output: bool = False,
) -> tuple[Array, Array]:
    return _allocate_two(
        "rope_cached_2c_fwd", transpose_output, input_x, input_y, cos, sin, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_cached_2c_fwd_inplace(
    input_x: Array, input_y: Array, cos: Array, sin: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write(
        "rope_cached_2c_fwd", [input_x, input_y], input_x, input_y, cos, sin, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_cached_2c_bwd_impl(
    input_grads_x: Array, input_grads_y: Array, output_grads_x: Array, output_grads_y: Array,
    cos: Array, sin: Array, rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write(
        "rope_cached_2c_bwd", [input_grads_x, input_grads_y], output_grads_x, output_grads_y, cos,
        sin, rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_2c_bwd(
    output_grads_x: Array, output_grads_y: Array, cos: Array, sin: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool, transpose_output: bool = False,
) -> tuple[Array, Array]:
    return _allocate_two(
        "rope_cached_2c_bwd", transpose_output, output_grads_x, output_grads_y, cos, sin,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_fwd_impl(
    output: Array, input: Array, cos: Array, sin: Array, positions: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write(
        "rope_cached_positions_fwd", [output], input, cos, sin, positions, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_fwd(
    input: Array, cos: Array, sin: Array, positions: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool, transpose_output: bool = False,
) -> Array:
    return _allocate(
        "rope_cached_positions_fwd", transpose_output, input, cos, sin, positions, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_fwd_inplace(
    input: Array, cos: Array, sin: Array, positions: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write(
        "rope_cached_positions_fwd", [input], input, cos, sin, positions, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_2c_fwd_impl(
    output_x: Array, output_y: Array, input_x: Array, input_y: Array, cos: Array, sin: Array,
    positions: Array, rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write(
        "rope_cached_positions_2c_fwd", [output_x, output_y], input_x, input_y, cos, sin, positions,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_2c_fwd(
    input_x: Array, input_y: Array, cos: Array, sin: Array, positions: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool, transpose_output: bool = False,
) -> tuple[Array, Array]:
    return _allocate_two(
        "rope_cached_positions_2c_fwd", transpose_output, input_x, input_y, cos, sin, positions,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_2c_fwd_inplace(
    input_x: Array, input_y: Array, cos: Array, sin: Array, positions: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write(
        "rope_cached_positions_2c_fwd", [input_x, input_y], input_x, input_y, cos, sin, positions,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_offsets_fwd_impl(
    output: Array, input: Array, cos: Array, sin: Array, positions: Array, offsets: Array,
    rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write(
        "rope_cached_positions_offsets_fwd", [output], input, cos, sin, positions, offsets,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_offsets_fwd(
    input: Array, cos: Array, sin: Array, positions: Array, offsets: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool, transpose_output: bool = False,
) -> Array:
    return _allocate(
        "rope_cached_positions_offsets_fwd", transpose_output, input, cos, sin, positions, offsets,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_offsets_fwd_inplace(
    input: Array, cos: Array, sin: Array, positions: Array, offsets: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write(
        "rope_cached_positions_offsets_fwd", [input], input, cos, sin, positions, offsets,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_offsets_2c_fwd_impl(
    output_x: Array, output_y: Array, input_x: Array, input_y: Array, cos: Array, sin: Array,
    positions: Array, offsets: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool,
) -> None:
    _write(
        "rope_cached_positions_offsets_2c_fwd", [output_x, output_y], input_x, input_y, cos, sin,
        positions, offsets, rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_offsets_2c_fwd(
    input_x: Array, input_y: Array, cos: Array, sin: Array, positions: Array, offsets: Array,
    rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
    transpose_output: bool = False,
) -> tuple[Array, Array]:
    return _allocate_two(
        "rope_cached_positions_offsets_2c_fwd", transpose_output, input_x, input_y, cos, sin,
        positions, offsets, rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_offsets_2c_fwd_inplace(
    input_x: Array, input_y: Array, cos: Array, sin: Array, positions: Array, offsets: Array,
    rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write(
        "rope_cached_positions_offsets_2c_fwd", [input_x, input_y], input_x, input_y, cos, sin,
        positions, offsets, rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_thd_fwd_impl(
    output: Array, input: Array, cu_seqlens: Array, freqs: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write(
        "rope_thd_fwd", [output], input, cu_seqlens, freqs, rotate_style, reuse_freqs_front_part,
        nope_first,
    )


def rope_thd_fwd(
    input: Array, cu_seqlens: Array, freqs: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool,
) -> Array:
    return _allocate(
        "rope_thd_fwd", False, input, cu_seqlens, freqs, rotate_style, reuse_freqs_front_part,
        nope_first,
    )


def rope_thd_fwd_inplace(
    input: Array, cu_seqlens: Array, freqs: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool,
) -> None:
    _write(
        "rope_thd_fwd", [input], input, cu_seqlens, freqs, rotate_style, reuse_freqs_front_part,
        nope_first,
    )


def rope_thd_bwd_impl(
    input_grads: Array, output_grads: Array, cu_seqlens: Array, freqs: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write(
        "rope_thd_bwd", [input_grads], output_grads, cu_seqlens, freqs, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_thd_bwd(
    output_grads: Array, cu_seqlens: Array, freqs: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> Array:
    return _allocate(
        "rope_thd_bwd", False, output_grads, cu_seqlens, freqs, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_2d_fwd_impl(
    output: Array, input: Array, cos_h: Array, sin_h: Array, cos_w: Array, sin_w: Array,
    img_height: int, img_width: int, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool,
) -> None:
    _write(
        "rope_2d_fwd", [output], input, cos_h, sin_h, cos_w, sin_w, img_height, img_width,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_2d_fwd(
    input: Array, cos_h: Array, sin_h: Array, cos_w: Array, sin_w: Array, img_height: int,
    img_width: int, rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> Array:
    return _allocate(
        "rope_2d_fwd", False, input, cos_h, sin_h, cos_w, sin_w, img_height, img_width,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_2d_fwd_inplace(
    input: Array, cos_h: Array, sin_h: Array, cos_w: Array, sin_w: Array, img_height: int,
    img_width: int, rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    _write(
        "rope_2d_fwd", [input], input, cos_h, sin_h, cos_w, sin_w, img_height, img_width,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_2d_bwd_impl(
    input_grads: Array, output_grads: Array, cos_h: Array, sin_h: Array, cos_w: Array, sin_w: Array,
    img_height: int, img_width: int, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool,
) -> None:
    _write(
        "rope_2d_bwd", [input_grads], output_grads, cos_h, sin_h, cos_w, sin_w, img_height,
        img_width, rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_2d_bwd(
    output_grads: Array, cos_h: Array, sin_h: Array, cos_w: Array, sin_w: Array, img_height: int,
    img_width: int, rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> Array:
    return _allocate(
        "rope_2d_bwd", False, output_grads, cos_h, sin_h, cos_w, sin_w, img_height, img_width,
        rotate_style, reuse_freqs_front_part, nope_first,
    )
