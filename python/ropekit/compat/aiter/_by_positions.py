"""AITER's functions that read tables of cos and sin at given positions."""

from ropekit._arrays import Array
from ropekit.compat.aiter._calls import allocate, allocate_two, write


# Packed, so that the signatures read as a list.
# fmt: off
def rope_cached_positions_fwd_impl(
    output: Array, input: Array, cos: Array, sin: Array, positions: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write(
        "rope_cached_positions_fwd", [output], input, cos, sin, positions, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_fwd(
    input: Array, cos: Array, sin: Array, positions: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool, transpose_output: bool = False,
) -> Array:
    return allocate(
        "rope_cached_positions_fwd", transpose_output, input, cos, sin, positions, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_fwd_inplace(
    input: Array, cos: Array, sin: Array, positions: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write(
        "rope_cached_positions_fwd", [input], input, cos, sin, positions, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_2c_fwd_impl(
    output_x: Array, output_y: Array, input_x: Array, input_y: Array, cos: Array, sin: Array,
    positions: Array, rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write(
        "rope_cached_positions_2c_fwd", [output_x, output_y], input_x, input_y, cos, sin, positions,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_2c_fwd(
    input_x: Array, input_y: Array, cos: Array, sin: Array, positions: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool, transpose_output: bool = False,
) -> tuple[Array, Array]:
    return allocate_two(
        "rope_cached_positions_2c_fwd", transpose_output, input_x, input_y, cos, sin, positions,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_2c_fwd_inplace(
    input_x: Array, input_y: Array, cos: Array, sin: Array, positions: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write(
        "rope_cached_positions_2c_fwd", [input_x, input_y], input_x, input_y, cos, sin, positions,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_offsets_fwd_impl(
    output: Array, input: Array, cos: Array, sin: Array, positions: Array, offsets: Array,
    rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write(
        "rope_cached_positions_offsets_fwd", [output], input, cos, sin, positions, offsets,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_offsets_fwd(
    input: Array, cos: Array, sin: Array, positions: Array, offsets: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool, transpose_output: bool = False,
) -> Array:
    return allocate(
        "rope_cached_positions_offsets_fwd", transpose_output, input, cos, sin, positions, offsets,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_offsets_fwd_inplace(
    input: Array, cos: Array, sin: Array, positions: Array, offsets: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write(
        "rope_cached_positions_offsets_fwd", [input], input, cos, sin, positions, offsets,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_offsets_2c_fwd_impl(
    output_x: Array, output_y: Array, input_x: Array, input_y: Array, cos: Array, sin: Array,
    positions: Array, offsets: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool,
) -> None:
    write(
        "rope_cached_positions_offsets_2c_fwd", [output_x, output_y], input_x, input_y, cos, sin,
        positions, offsets, rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_offsets_2c_fwd(
    input_x: Array, input_y: Array, cos: Array, sin: Array, positions: Array, offsets: Array,
    rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
    transpose_output: bool = False,
) -> tuple[Array, Array]:
    return allocate_two(
        "rope_cached_positions_offsets_2c_fwd", transpose_output, input_x, input_y, cos, sin,
        positions, offsets, rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_positions_offsets_2c_fwd_inplace(
    input_x: Array, input_y: Array, cos: Array, sin: Array, positions: Array, offsets: Array,
    rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write(
        "rope_cached_positions_offsets_2c_fwd", [input_x, input_y], input_x, input_y, cos, sin,
        positions, offsets, rotate_style, reuse_freqs_front_part, nope_first,
    )
