"""AITER's functions that read tables of cos and sin, a row per token."""

from ropekit._arrays import Array
from ropekit.compat.aiter._calls import allocate, allocate_two, write


# Packed, so that the signatures read as a list.
# fmt: off
def rope_cached_fwd_impl(
    output: Array, input: Array, cos: Array, sin: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write(
        "rope_cached_fwd", [output], input, cos, sin, rotate_style, reuse_freqs_front_part,
        nope_first,
    )


def rope_cached_fwd(
    input: Array, cos: Array, sin: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool, transpose_output: bool = False,
) -> Array:
    return allocate(
        "rope_cached_fwd", transpose_output, input, cos, sin, rotate_style, reuse_freqs_front_part,
        nope_first,
    )


def rope_cached_fwd_inplace(
    input: Array, cos: Array, sin: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool,
) -> None:
    write(
        "rope_cached_fwd", [input], input, cos, sin, rotate_style, reuse_freqs_front_part,
        nope_first,
    )


def rope_cached_bwd_impl(
    input_grads: Array, output_grads: Array, cos: Array, sin: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write(
        "rope_cached_bwd", [input_grads], output_grads, cos, sin, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_cached_bwd(
    output_grads: Array, cos: Array, sin: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool, transpose_output: bool = False,
) -> Array:
    return allocate(
        "rope_cached_bwd", transpose_output, output_grads, cos, sin, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_cached_2c_fwd_impl(
    output_x: Array, output_y: Array, input_x: Array, input_y: Array, cos: Array, sin: Array,
    rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write(
        "rope_cached_2c_fwd", [output_x, output_y], input_x, input_y, cos, sin, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_cached_2c_fwd(
    input_x: Array, input_y: Array, cos: Array, sin: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool, transpose_output: bool = False,
) -> tuple[Array, Array]:
    return allocate_two(
        "rope_cached_2c_fwd", transpose_output, input_x, input_y, cos, sin, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_cached_2c_fwd_inplace(
    input_x: Array, input_y: Array, cos: Array, sin: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write(
        "rope_cached_2c_fwd", [input_x, input_y], input_x, input_y, cos, sin, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_cached_2c_bwd_impl(
    input_grads_x: Array, input_grads_y: Array, output_grads_x: Array, output_grads_y: Array,
    cos: Array, sin: Array, rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write(
        "rope_cached_2c_bwd", [input_grads_x, input_grads_y], output_grads_x, output_grads_y, cos,
        sin, rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_cached_2c_bwd(
    output_grads_x: Array, output_grads_y: Array, cos: Array, sin: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool, transpose_output: bool = False,
) -> tuple[Array, Array]:
    return allocate_two(
        "rope_cached_2c_bwd", transpose_output, output_grads_x, output_grads_y, cos, sin,
        rotate_style, reuse_freqs_front_part, nope_first,
    )
