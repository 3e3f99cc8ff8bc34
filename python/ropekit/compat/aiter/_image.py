"""AITER's functions that turn half of a head by height, and half by width."""

from ropekit._arrays import Array
from ropekit.compat.aiter._calls import allocate, write


# Packed, so that the signatures read as a list.
# fmt: off
def rope_2d_fwd_impl(
    output: Array, input: Array, cos_h: Array, sin_h: Array, cos_w: Array, sin_w: Array,
    img_height: int, img_width: int, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool,
) -> None:
    write(
        "rope_2d_fwd", [output], input, cos_h, sin_h, cos_w, sin_w, img_height, img_width,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_2d_fwd(
    input: Array, cos_h: Array, sin_h: Array, cos_w: Array, sin_w: Array, img_height: int,
    img_width: int, rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> Array:
    return allocate(
        "rope_2d_fwd", False, input, cos_h, sin_h, cos_w, sin_w, img_height, img_width,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_2d_fwd_inplace(
    input: Array, cos_h: Array, sin_h: Array, cos_w: Array, sin_w: Array, img_height: int,
    img_width: int, rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> None:
    write(
        "rope_2d_fwd", [input], input, cos_h, sin_h, cos_w, sin_w, img_height, img_width,
        rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_2d_bwd_impl(
    input_grads: Array, output_grads: Array, cos_h: Array, sin_h: Array, cos_w: Array, sin_w: Array,
    img_height: int, img_width: int, rotate_style: int, reuse_freqs_front_part: bool,
    nope_first: bool,
) -> None:
    write(
        "rope_2d_bwd", [input_grads], output_grads, cos_h, sin_h, cos_w, sin_w, img_height,
        img_width, rotate_style, reuse_freqs_front_part, nope_first,
    )


def rope_2d_bwd(
    output_grads: Array, cos_h: Array, sin_h: Array, cos_w: Array, sin_w: Array, img_height: int,
    img_width: int, rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool,
) -> Array:
    return allocate(
        "rope_2d_bwd", False, output_grads, cos_h, sin_h, cos_w, sin_w, img_height, img_width,
        rotate_style, reuse_freqs_front_part, nope_first,
    )
