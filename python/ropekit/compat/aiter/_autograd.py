"""AITER's autograd classes. They stand apart so that ``aiter`` can be imported without torch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ropekit.compat.aiter._by_angles import rope_fwd, rope_thd_fwd
from ropekit.compat.aiter._by_cos_sin import rope_cached_fwd
from ropekit.compat.aiter._image import rope_2d_fwd


class _Rotation(torch.autograd.Function):
    """``forward`` carries every derivative itself, so ``apply`` runs it with autograd left on."""

    def __init_subclass__(cls) -> None:
        # Otherwise torch.compile passes over `apply`, and looks for a `backward`.
        torch.compiler.allow_in_graph(cls)  # type: ignore[no-untyped-call]

    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        return cls.forward(None, *arguments)


class RoPE(_Rotation):
    """``rope_fwd``."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        freqs: Tensor,
        rotate_style: int,
        reuse_freqs_front_part: bool,
        nope_first: bool,
        transpose_output: bool = False,
    ) -> Any:
        options = rotate_style, reuse_freqs_front_part, nope_first, transpose_output
        return rope_fwd(x, freqs, *options)


class RoPECached(_Rotation):
    """``rope_cached_fwd``."""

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
    ) -> Any:
        options = rotate_style, reuse_freqs_front_part, nope_first, transpose_output
        return rope_cached_fwd(x, cos, sin, *options)


class RoPETHD(_Rotation):
    """``rope_thd_fwd``."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        cu_seqlens: Tensor,
        freqs: Tensor,
        rotate_style: int,
        reuse_freqs_front_part: bool,
        nope_first: bool,
    ) -> Any:
        options = rotate_style, reuse_freqs_front_part, nope_first
        return rope_thd_fwd(x, cu_seqlens, freqs, *options)


class RoPE2D(_Rotation):
    """``rope_2d_fwd``."""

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
    ) -> Any:
        options = img_height, img_width, rotate_style, reuse_freqs_front_part, nope_first
        return rope_2d_fwd(x, cos_h, sin_h, cos_w, sin_w, *options)
