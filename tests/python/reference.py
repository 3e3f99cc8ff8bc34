"""The operation as the documentation defines it, in NumPy float64. It shares nothing with ropekit.

Data is ``[..., heads, head_size]``, and a table has the same leading dimensions, or 1 for them.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

DTYPES = ["float32", "float16", "bfloat16", "float64"]
PAIRINGS = ["half", "interleaved", "interleaved_to_half"]
# For each 4-D layout, the transposition to it from bshd. Each is its own inverse.
ORDERS = {"bshd": (0, 1, 2, 3), "bhsd": (0, 2, 1, 3), "sbhd": (1, 0, 2, 3)}


class Exact(NamedTuple):
    value: np.ndarray
    size: np.ndarray  # what an error is measured against; 0 where the value is a plain copy


def wide(array):
    return np.asarray(array).astype(np.float64)


def ulp(values, dtype):
    """The spacing of `dtype` at each value."""
    facts = ml_dtypes.finfo(dtype)
    magnitudes = np.maximum(np.abs(values), float(facts.smallest_normal))
    return np.ldexp(1.0, np.frexp(magnitudes)[1] - 1 - facts.nmant)


def rounded(values, dtype):
    """To nearest-even, in one step. FP8 saturates."""
    step = ulp(values, dtype)
    result = np.rint(values / step) * step
    largest = float(ml_dtypes.finfo(dtype).max)
    beyond = largest if np.dtype(dtype).itemsize == 1 else np.inf
    return np.where(np.abs(result) > largest, np.copysign(beyond, result), result)


def frequencies(rotary_dim, theta=10000.0):
    return theta ** (-np.arange(0, rotary_dim, 2) / rotary_dim)


def cos_sin(positions, rates):
    """One value per pair. The product needs more bits than float64 has, at far positions."""
    angles = np.asarray(positions).astype(np.longdouble)[..., None] * rates
    return wide(np.cos(angles)), wide(np.sin(angles))


def pair_channels(rotary_dim, pairing, blocks=1):
    """The channels (p, q) that each pair reads, and those that it writes."""
    channels = np.arange(rotary_dim)
    half = channels.reshape(blocks, 2, -1).swapaxes(0, 1).reshape(2, -1)
    adjacent = channels.reshape(-1, 2).T
    return half if pairing == "half" else adjacent, adjacent if pairing == "interleaved" else half


def rotate(
    x, cos, sin, *, pairing="half", rotary_dim=None, rotary_offset=0, blocks=1, adjoint=False
):
    x, size = x if isinstance(x, Exact) else (wide(x), np.zeros(np.shape(x)))
    rotary_dim = rotary_dim or x.shape[-1]
    reads, writes = pair_channels(rotary_dim, pairing, blocks)
    cos, sin = wide(cos)[..., None, :], wide(sin)[..., None, :]
    u, v = writes if cos.shape[-1] == rotary_dim else [np.arange(rotary_dim // 2)] * 2
    cos_u, cos_v, sin_u, sin_v = cos[..., u], cos[..., v], sin[..., u], sin[..., v]
    if adjoint:
        reads, writes, sin_u, sin_v = writes, reads, -sin_v, -sin_u

    start = rotary_offset % x.shape[-1]
    p, q = x[..., start + reads[0]], x[..., start + reads[1]]
    y, size = x.copy(), size.copy()
    y[..., start + writes[0]] = p * cos_u - q * sin_u
    y[..., start + writes[1]] = q * cos_v + p * sin_v
    largest = np.abs([cos_u, cos_v, sin_u, sin_v]).max(axis=0)
    size[..., start + writes[0]] = size[..., start + writes[1]] = np.hypot(p, q) * largest
    return Exact(y, size)


def rotate_at(x, positions, *, theta=10000.0, rotary_dim=None, **window):
    rates = frequencies(rotary_dim or np.shape(x[0] if isinstance(x, Exact) else x)[-1], theta)
    return rotate(x, *cos_sin(positions, rates), rotary_dim=rotary_dim, **window)


def normalise(x, weight, *, eps, weight_offset=0.0):
    x, weight = wide(x), wide(weight)
    across_heads = weight.size != x.shape[-1]
    mean = np.mean(x * x, axis=(-2, -1) if across_heads else -1, keepdims=True)
    y = x / np.sqrt(mean + eps) * (weight.reshape(-1, x.shape[-1]) + weight_offset)
    return Exact(y, np.abs(y))


def passing(exact, x, tokens):
    """`exact`, except that the tokens in a mask are copies of `x`."""
    mask = np.asarray(tokens)[..., None, None]
    return Exact(np.where(mask, wide(x), exact.value), np.where(mask, 0, exact.size))


def assert_right(found, exact, *, share=None):
    """Every element is within `share` of its size, before one rounding to the array's type."""
    assert found.shape == exact.value.shape
    error = (share or (1e-12 if found.dtype == np.float64 else 1e-6)) * exact.size
    least, most = (rounded(exact.value + side * error, found.dtype) for side in (-1, 1))
    wrong = np.argwhere(~((least <= wide(found)) & (wide(found) <= most)))
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} of {found.size} are wrong: {at} is {found[at]}, not {exact.value[at]}"
        )


def assert_same_bits(found, wanted):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    bits = f"u{found.dtype.itemsize}"
    np.testing.assert_array_equal(found.view(bits), wanted.view(bits))
