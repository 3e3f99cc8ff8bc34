"""Rotation by the caller's tables."""

from __future__ import annotations

from typing import Any

from ropekit import _core, _routes
from ropekit._arrays import Array
from ropekit._stages import Norm, Store


def apply(
    q: Array,
    k: Array | None = None,
    *,
    cos: Array | None = None,
    sin: Array | None = None,
    angles: Array | None = None,
    pairing: str = "half",
    rotary_dim: int | None = None,
    rotary_offset: int = 0,
    blocks: int = 1,
    rounding: str = "once",
    layout: str | None = None,
    positions: Array | None = None,
    offsets: int | Array | None = None,
    cu_seqlens: Array | None = None,
    adjoint: bool = False,
    inplace: bool = False,
    out: Array | tuple[Array, Array] | None = None,
    out_scale: float | Array | tuple[Any, Any] | None = None,
    norm: Norm | None = None,
    store: Store | None = None,
) -> Any:
    """Rotates q, and k if given, by ``cos`` and ``sin``, or by ``angles`` in radians.

    Args:
        q, k: NumPy, PyTorch or CuPy arrays with the same tokens. They are never copied.
        cos, sin, angles: ``[rows, w]``; ``[batch or 1, rows, w]`` for a table per sequence; or
            ``[batch or 1, rows, heads, w]`` for one per head. They hold one value per pair or per
            channel. A token reads the row at its position.
        pairing: ``"half"``, ``"interleaved"`` or ``"interleaved_to_half"``.
        rotary_dim: How many channels turn. Required unless ``w`` is the head size. With 0 none
            do, and the tables are optional.
        rotary_offset: The first channel that turns. A negative one counts from the head's end.
        blocks: Pairs form inside each of this many equal blocks of the window.
        rounding: ``"once"``, or ``"eager"`` for the bits of ``x * cos + rotate_half(x) * sin``.
        layout: ``"bshd"``, ``"bhsd"`` or ``"sbhd"``; or ``"thd"``, ``"htd"`` or ``"bsd"``. It is
            required, except for ``"thd"`` beside ``positions``, ``cu_seqlens`` or ``store``.
        positions: One per token. Without it, a token's position is its index in its sequence.
        offsets: Added to the positions: an int or a 0-d array; one per token beside ``positions``;
            or else one per sequence.
        cu_seqlens: ``[batch + 1]`` boundaries that cut ``"thd"`` or ``"htd"`` input into sequences.
        adjoint: Apply the transposed map, which is the backward pass.
        inplace: Overwrite q and k.
        out: Where to write, in the form of the result. It may have any data type, or FP8.
        out_scale: ``out`` holds ``value / scale``. In the form of the result, each scale is a
            number, or an array on the data's device with one value or one per head.
        norm: A norm before or after the rotation.
        store: A write to a paged cache after both.

    Returns:
        q alone when k is omitted, else ``(q, k)``, in the input's kind, type and memory order.
    """
    run = _routes.traced_call if _routes.is_compiling() else _core.call
    # After the first four, these are the leading fields of a `Call`.
    return run(
        out, out_scale, norm, store,
        q, k, layout, positions, offsets, cu_seqlens, adjoint, inplace, None, None,
        cos, sin, angles, pairing, rotary_dim, rotary_offset, blocks, rounding,
    )  # fmt: skip
