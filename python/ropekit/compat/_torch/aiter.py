"""AITER's operators. Each family turns its own arguments into keywords of `apply`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ropekit import _core
from ropekit.compat._torch.checks import ANY, columns_of, integer_of, present, shaped
from ropekit.compat._torch.outputs import Outputs, rotate

Options: TypeAlias = dict[str, Any]


def _table(array: Any, name: str) -> Tensor:
    return shaped(array, name, (ANY, 1, 1, ANY), "[rows, 1, 1, f]")[:, 0, 0]


def _by_angles(freqs: Any) -> Options:
    return {"layout": "sbhd", "angles": _table(freqs, "freqs")}


def _packed(cu_seqlens: Any, freqs: Any) -> Options:
    return {**_by_angles(freqs), "layout": "thd", "cu_seqlens": present(cu_seqlens, "cu_seqlens")}


def _cached(cos: Any, sin: Any, *indices: Any) -> Options:
    options = {"layout": "sbhd", "cos": _table(cos, "cos"), "sin": _table(sin, "sin")}
    for name, array in zip(("positions", "offsets")[: len(indices)], indices, strict=True):
        options[name] = shaped(array, name, (ANY, ANY), "[s, b]")
    return options


def _axis_table(array: Any, name: str, rows: int, columns: int, is_width: bool) -> Tensor:
    table = present(array, name)
    along_third = is_width and table.dim() == 4 and table.shape[1] == 1
    pattern = (1, 1, ANY, columns) if along_third else (1, ANY, 1, columns)
    rule = "[1, n, 1, f], or for the width [1, 1, n, f], where f is d/4 with reuse and else d/2"
    table = shaped(table, name, pattern, rule).flatten(0, 2)
    if table.shape[0] < rows:
        raise ValueError(f"{name} must be at least {rows} rows long, but has {table.shape[0]}")
    return table[:rows]


def _image(x: Tensor, channels_per_column: int, *arguments: Any) -> Options:
    """One table with a row per pixel: the height's columns, and then the width's."""
    cos_h, sin_h, cos_w, sin_w, height, width = arguments
    height, width = integer_of(height, "img_height"), integer_of(width, "img_width")
    if height <= 0 or width <= 0:
        raise ValueError(f"img_height and img_width must be positive, but got {height} and {width}")
    if x.dim() != 4 or x.shape[1] != height * width:
        raise ValueError(
            f"input must be [b, {height} * {width}, h, d], but has shape {list(x.shape)}"
        )
    columns = x.shape[3] // 2 // channels_per_column
    options: Options = {"layout": "bshd", "blocks": 2, "rotary_dim": x.shape[3]}
    for name, of_height, of_width in (("cos", cos_h, cos_w), ("sin", sin_h, sin_w)):
        by_row = _axis_table(of_height, f"{name}_h", height, columns, is_width=False)
        by_column = _axis_table(of_width, f"{name}_w", width, columns, is_width=True)
        halves = by_row[:, None].expand(-1, width, -1), by_column.expand(height, -1, -1)
        options[name] = torch.cat(halves, -1).flatten(0, 1)
    return options


def _operator(name: str) -> Callable[..., Sequence[Tensor]]:
    family: Callable[..., Options] = (
        _cached if "cached" in name else _packed if "thd" in name else _by_angles
    )
    is_image, adjoint = "2d" in name, name.endswith("bwd")

    def run(outputs: Outputs, inputs: Sequence[Tensor], *arguments: Any) -> Sequence[Tensor]:
        *tables, rotate_style, reuse_freqs_front_part, nope_first = arguments
        rotate_style = integer_of(rotate_style, "rotate_style")
        if rotate_style not in (0, 1):
            raise ValueError(
                f"rotate_style must be 0 (half) or 1 (interleaved), but got {rotate_style}"
            )
        channels_per_column = 2 if reuse_freqs_front_part else 1
        if is_image:
            options = _image(inputs[0], channels_per_column, *tables)
        else:
            options = family(*tables)
            table = options["cos"] if "cos" in options else options["angles"]
            width = channels_per_column * columns_of(table)
            options.update({"rotary_dim": width, "rotary_offset": -width if nope_first else 0})
        pairing = "interleaved" if rotate_style == 1 else "half"
        return rotate(outputs, inputs, pairing=pairing, adjoint=adjoint, **options)

    return run


OPERATORS = {name: _operator(name) for name in _core.aiter}
