"""AITER's autograd classes. They stand apart so that ``aiter`` can be imported without torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ropekit.compat.aiter._by_angles import rope_bwd, rope_fwd, rope_thd_bwd, rope_thd_fwd
from ropekit.compat.aiter._by_cos_sin import rope_cached_bwd, rope_cached_fwd
from ropekit.compat.aiter._image import rope_2d_bwd, rope_2d_fwd

Map = Callable[..., Tensor]


class _Rotation(torch.autograd.Function):
    """``function(x, *tensors, *options)``, which is linear in x and has this adjoint."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any, **keywords: Any) -> Tensor:
        x, function, adjoint, tensors, options = arguments
        return _record(ctx, function, adjoint, x, tensors, options)

    @staticmethod
    def backward(ctx: Any, /, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if any(ctx.needs_input_grad[1:]):
            raise ValueError("AITER's tables must not require a gradient, since none is computed")
        # Through this class again, so that the gradient has a gradient.
        result = _Rotation.apply(  # type: ignore[no-untyped-call]
            *gradients, ctx.adjoint, ctx.function, ctx.saved_tensors, ctx.options
        )
        return result, *[None] * (len(ctx.needs_input_grad) - 1)


def _record(
    ctx: Any,
    function: Map,
    adjoint: Map,
    x: Tensor,
    tensors: tuple[Tensor, ...],
    options: tuple[int, ...],
) -> Tensor:
    ctx.function, ctx.adjoint, ctx.options = function, adjoint, options
    ctx.save_for_backward(*tensors)
    return function(x, *tensors, *options)


class RoPE(_Rotation):
    """``rope_fwd``, with ``rope_bwd`` as its backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        freqs: Tensor,
        rotate_style: int,
        reuse_freqs_front_part: bool,
        nope_first: bool,
        transpose_output: bool = False,
    ) -> Tensor:
        options = rotate_style, reuse_freqs_front_part, nope_first, transpose_output
        return _record(ctx, rope_fwd, rope_bwd, x, (freqs,), options)


class RoPECached(_Rotation):
    """``rope_cached_fwd``, with ``rope_cached_bwd`` as its backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        rotate_style: int,
        reuse_freqs_front_part: bool,
        nope_first: bool,
        transpose_output: bool = False,
    ) -> Tensor:
        options = rotate_style, reuse_freqs_front_part, nope_first, transpose_output
        return _record(ctx, rope_cached_fwd, rope_cached_bwd, x, (cos, sin), options)


class RoPETHD(_Rotation):
    """``rope_thd_fwd``, with ``rope_thd_bwd`` as its backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        cu_seqlens: Tensor,
        freqs: Tensor,
        rotate_style: int,
        reuse_freqs_front_part: bool,
        nope_first: bool,
    ) -> Tensor:
        options = rotate_style, reuse_freqs_front_part, nope_first
        return _record(ctx, rope_thd_fwd, rope_thd_bwd, x, (cu_seqlens, freqs), options)


class RoPE2D(_Rotation):
    """``rope_2d_fwd``, with ``rope_2d_bwd`` as its backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        cos_h: Tensor,
        sin_h: Tensor,
        cos_w: Tensor,
        sin_w: Tensor,
        img_height: int,
        img_width: int,
        rotate_style: int,
        reuse_freqs_front_part: bool,
        nope_first: bool,
    ) -> Tensor:
        options = img_height, img_width, rotate_style, reuse_freqs_front_part, nope_first
        return _record(ctx, rope_2d_fwd, rope_2d_bwd, x, (cos_h, sin_h, cos_w, sin_w), options)
