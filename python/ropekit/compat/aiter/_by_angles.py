"""AITER's functions that read a table of angles."""

from ropekit._arrays import Array
from ropekit.compat.aiter._calls import allocate, allocate_two, write


# Packed, so that the signatures read as a list.
# fmt: off
def rope_fwd_impl(
    output: Array, input: Array, freqs: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool,
) -> None:
    write("rope_fwd", [output], input, freqs, rotate_style, reuse_freqs_front_part, nope_first)


def rope_fwd(
    input: Array, freqs: Array, rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
    transpose_output: bool = False,
) -> Array:
    return allocate(
        "rope_fwd", transpose_output, input, freqs, rotate_style, reuse_freqs_front_part,
        nope_first,
    )


def rope_fwd_inplace(
    input: Array, freqs: Array, rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write("rope_fwd", [input], input, freqs, rotate_style, reuse_freqs_front_part, nope_first)


def rope_bwd_impl(
    input_grads: Array, output_grads: Array, freqs: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write(
        "rope_bwd", [input_grads], output_grads, freqs, rotate_style, reuse_freqs_front_part,
        nope_first,
    )


def rope_bwd(
    output_grads: Array, freqs: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool, transpose_output: bool = False,
) -> Array:
    return allocate(
        "rope_bwd", transpose_output, output_grads, freqs, rotate_style, reuse_freqs_front_part,
        nope_first,
    )


def rope_2c_fwd_impl(
    output_x: Array, output_y: Array, input_x: Array, input_y: Array, freqs: Array,
    rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write(
        "rope_2c_fwd", [output_x, output_y], input_x, input_y, freqs, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_2c_fwd(
    input_x: Array, input_y: Array, freqs: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool, transpose_output: bool = False,
) -> tuple[Array, Array]:
    return allocate_two(
        "rope_2c_fwd", transpose_output, input_x, input_y, freqs, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_2c_fwd_inplace(
    input_x: Array, input_y: Array, freqs: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool,
) -> None:
    write(
        "rope_2c_fwd", [input_x, input_y], input_x, input_y, freqs, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_2c_bwd_impl(
    input_grads_x: Array, input_grads_y: Array, output_grads_x: Array, output_grads_y: Array,
    freqs: Array, rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write(
        "rope_2c_bwd", [input_grads_x, input_grads_y], output_grads_x, output_grads_y, freqs,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_2c_bwd(
    output_grads_x: Array, output_grads_y: Array, freqs: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool, transpose_output: bool = False,
) -> tuple[Array, Array]:
    return allocate_two(
        "rope_2c_bwd", transpose_output, output_grads_x, output_grads_y, freqs, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_thd_fwd_impl(
    output: Array, input: Array, cu_seqlens: Array, freqs: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write(
        "rope_thd_fwd", [output], input, cu_seqlens, freqs, rotate_style, reuse_freqs_front_part,
        nope_first,
    )


def rope_thd_fwd(
    input: Array, cu_seqlens: Array, freqs: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool,
) -> Array:
    return allocate(
        "rope_thd_fwd", False, input, cu_seqlens, freqs, rotate_style, reuse_freqs_front_part,
        nope_first,
    )


def rope_thd_fwd_inplace(
    input: Array, cu_seqlens: Array, freqs: Array, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool,
) -> None:
    write(
        "rope_thd_fwd", [input], input, cu_seqlens, freqs, rotate_style, reuse_freqs_front_part,
        nope_first,
    )


def rope_thd_bwd_impl(
    input_grads: Array, output_grads: Array, cu_seqlens: Array, freqs: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write(
        "rope_thd_bwd", [input_grads], output_grads, cu_seqlens, freqs, rotate_style,
        reuse_freqs_front_part, nope_first,
    )


def rope_thd_bwd(
    output_grads: Array, cu_seqlens: Array, freqs: Array, rotate_style: int,
    reuse_freqs_front_part: bool, nope_first: bool,
) -> Array:
    return allocate(
        "rope_thd_bwd", False, output_grads, cu_seqlens, freqs, rotate_style,
        reuse_freqs_front_part, nope_first,
    )
