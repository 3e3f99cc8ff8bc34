"""Cambricon's operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ropekit.compat._torch.checks import (
    ANY,
    columns_of,
    integer_of,
    present,
    require_one_type,
    shaped,
)
from ropekit.compat._torch.outputs import rotate, rotate_before_write, write


def _common_options(x: Tensor, sin: Any, cos: Any, interleaved: bool) -> dict[str, Any]:
    if x.dim() not in (3, 4):
        raise ValueError(
            "input must be [batch, seq, heads, d] or [total, heads, d], "
            f"but has shape {list(x.shape)}"
        )
    sin, cos = present(sin, "sin_cache"), present(cos, "cos_cache")
    require_one_type(x, sin, "sin_cache")
    require_one_type(x, cos, "cos_cache")
    return {"sin": sin, "cos": cos, "pairing": "interleaved" if interleaved else "half"}


def _per_token(position_ids: Any, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """As ``[*axes, *tokens]``. The token dimensions may have come flat."""
    ids, tokens = present(position_ids, "position_ids"), tuple(x.shape[:-2])
    is_flat = len(tokens) == 2 and ids.dim() == len(axes) + 1
    pattern = (*axes, tokens[0] * tokens[1]) if is_flat else (*axes, *tokens)
    rule = f"{'two rows of ' if axes else ''}one position for each token of input"
    return shaped(ids, "position_ids", pattern, rule).reshape(*axes, *tokens)


def rotary(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    sin: Any,
    cos: Any,
    position_ids: Any,
    cu_seqlens: Any,
    interleaved: bool,
    discrete: bool,
    dynamic_ntk: bool,
    max_seqlen: Any,
) -> Sequence[Tensor]:
    (out,), (x,) = outputs, inputs
    options = _common_options(x, sin, cos, interleaved)
    packed = cu_seqlens is not None
    if packed != (x.dim() == 3):
        raise ValueError(
            "cu_seqlens must be given exactly when input is [total, heads, d], "
            f"but input has shape {list(x.shape)}"
        )
    max_seqlen = integer_of(max_seqlen, "max_seqlen")
    if max_seqlen < 0 or (not packed and max_seqlen != x.shape[1]):
        raise ValueError(
            "max_seqlen must not be negative, and must be the length of a padded input, "
            f"but got {max_seqlen} for shape {list(x.shape)}"
        )
    if dynamic_ntk:
        shaped(options["cos"], "cos_cache", [ANY] * 3, "[batch, rows, rotary_dim] with dynamic_ntk")
    else:
        shaped(options["cos"], "cos_cache", [ANY] * 2, "[rows, rotary_dim] without dynamic_ntk")
    options.update(
        {"layout": "thd" if packed else "bshd", "rotary_dim": columns_of(options["cos"])}
    )
    if discrete:
        options["positions"] = _per_token(position_ids, x, ())
    elif position_ids is not None:
        options["offsets"] = present(position_ids, "position_ids")
    if packed:
        options["cu_seqlens"] = present(cu_seqlens, "cu_seqlens")
    if not packed or out is x:
        return rotate(outputs, inputs, **options)

    # Past the packed total, the output keeps its own values, where `apply` passes the input's.
    (rotated,) = rotate_before_write(inputs, False, **options)
    is_token = torch.arange(x.shape[0], device=x.device) < options["cu_seqlens"][-1]
    return write(outputs, [torch.where(is_token[:, None, None], rotated, out)])


def glm6b_rotary(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    sin: Any,
    cos: Any,
    position_ids: Any,
    interleaved: bool,
) -> Sequence[Tensor]:
    (x,) = inputs
    options = _common_options(x, sin, cos, interleaved)
    if x.shape[-1] % 2 != 0:
        raise ValueError(f"the head size must be even, but input has shape {list(x.shape)}")
    half = x.shape[-1] // 2
    shaped(options["cos"], "cos_cache", (ANY, half), "[rows, head_size / 2]")
    positions = _per_token(position_ids, x, (2,)).flatten(1)

    # The two halves of the heads are a batch of two sequences, each with its own positions.
    halves = torch.unflatten(x.flatten(0, -3), -1, (2, half)).movedim(-2, 0)
    options.update({"layout": "bshd", "positions": positions})
    (rotated,) = rotate_before_write([halves], outputs[0] is x, **options)
    return write(outputs, [rotated.movedim(0, -2).reshape(x.shape)])
