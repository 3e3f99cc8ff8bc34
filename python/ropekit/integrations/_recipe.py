"""The ways in which a model's rotation function can be one call of `ropekit.apply`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ropekit

# Data with all heads in one dimension is cut into heads, since the kernels are tuned for those.
_HEAD_SIZES = (128, 64)
_MAX_HEAD_SIZE = 256


class Geometry(NamedTuple):
    """What the dimensions before the channels mean: (b)atch, (s)equence and (h)eads."""

    data: str  # "bs" has all heads' channels in one dimension
    table: str
    prefix: bool  # the table is short, and the first tokens don't turn (class and register tokens)
    per_head: bool = False  # each head has its own rows of the table

    def fits(self, q: Sequence[int], k: Sequence[int], table: Sequence[int]) -> bool:
        """Whether these shapes relate to each other as they did in the probe."""
        s = self.data.index("s")
        rows = table[self.table.index("s")]
        if k[s] != q[s] or (rows >= q[s] if self.prefix else rows != q[s]):
            return False
        if self.per_head:
            heads = table[self.table.index("h")]
            if "h" not in self.data:
                if 2 * heads * table[-1] != q[-1]:
                    return False
            elif heads != q[self.data.index("h")] or heads != k[self.data.index("h")]:
                return False
        if "b" not in self.data:
            return True
        tables = table[0] if "b" in self.table else 1
        return k[0] == q[0] and (tables == 1 or tables == q[0])


class Recipe(NamedTuple):
    geometry: Geometry
    tables: str  # "cos and sin", "complex", "matrices", "side by side" or "angles"
    pairing: str
    columns: str  # which of a table's columns are read: "all", "first half" or "alternate"
    rotary_dim: int
    rotary_offset: int
    sine_first: bool
    clockwise: bool
    rounding: str = "once"
    promote: bool = False  # the result has the tables' wider type, as under autocast
    narrow_tables: bool = False  # cos and sin are first rounded to the data's type
    moves_tables: bool = False  # they are on the CPU, and the function copies them to the GPU
    is_exact: bool = True  # the probe saw the function's very bits

    @property
    def layout(self) -> str:
        return {"sh": "thd", "bs": "bshd"}.get(self.geometry.data, self.geometry.data + "d")

    def result_type(self, data: torch.dtype, tables: Sequence[Tensor]) -> torch.dtype:
        return torch.promote_types(data, tables[0].dtype) if self.promote else data

    def takes_tables_as_given(self) -> bool:
        """Whether `cos_and_sin` has nothing to do."""
        if self.sine_first or self.narrow_tables or self.moves_tables or self.clockwise:
            return False
        data, table = self.geometry.data, self.geometry.table
        fits = not self.geometry.prefix and (table == "s" or (table == "bs" and "b" in data))
        return fits and self.tables == "cos and sin" and self.columns == "all"

    def has_strided_tables(self) -> bool:
        return self.columns == "alternate" or self.tables == "complex"


def structures(geometry: Geometry, size: int, tables: Sequence[Tensor]) -> Iterator[Recipe]:
    """Every recipe that these widths allow, apart from its rounding, commonest first."""
    width = tables[0].shape[-1]
    if len(tables) == 2 or tables[0].is_complex():
        kinds = [("cos and sin" if len(tables) == 2 else "complex", width)]
    elif tables[0].ndim > len(geometry.table) + 1:
        kinds = [("matrices", 2 * tables[0].shape[-3])]
    else:
        kinds = [("angles", width), *([("side by side", width // 2)] if width % 2 == 0 else [])]
    if geometry.per_head and "h" not in geometry.data:
        size = 2 * width
    for clockwise, sine_first, at_end, (kind, columns_given), pairing in product(
        (False, True),
        (False, True),
        (False, True),
        kinds,
        ("half", "interleaved", "interleaved_to_half"),
    ):
        for columns, factor in (("all", 1), ("all", 2), ("first half", 1), ("alternate", 1)):
            turned = factor * columns_given
            if turned % 2 == 0 and turned + at_end <= size:
                offset = -turned if at_end else 0
                yield Recipe(
                    geometry, kind, pairing, columns, turned, offset, sine_first, clockwise
                )


def head_size_of(width: int) -> int:
    """A size of head into which a flat row can be cut."""
    sizes = [size for size in _HEAD_SIZES if width > _MAX_HEAD_SIZE and width % size == 0]
    return sizes[0] if sizes else width


def cos_and_sin(
    recipe: Recipe, tables: Sequence[Tensor], dtype: torch.dtype, device: Any, tokens: int
) -> tuple[Tensor, Tensor]:
    """The tables as `apply` takes them, for data of this type and device."""
    if recipe.moves_tables:
        tables = [table.to(device) for table in tables]
    cos, sin = _unpacked(recipe.tables, tables)
    if recipe.sine_first:
        cos, sin = sin, cos
    if recipe.narrow_tables:
        cos, sin = cos.to(dtype), sin.to(dtype)
    width = recipe.rotary_dim
    if recipe.columns == "first half":
        cos, sin = cos[..., : width // 2], sin[..., : width // 2]
    elif recipe.columns == "alternate":
        cos, sin = cos[..., 0::2], sin[..., 1::2]
    if recipe.clockwise:
        sin = -sin

    geometry = recipe.geometry
    cos, sin = _arranged(cos, geometry), _arranged(sin, geometry)
    if geometry.prefix:
        rows = (0, 0, tokens - cos.shape[-2], 0)
        cos, sin = torch.constant_pad_nd(cos, rows, 1.0), torch.constant_pad_nd(sin, rows, 0.0)
    return cos, sin


def _unpacked(kind: str, tables: Sequence[Tensor]) -> Sequence[Tensor]:
    table = tables[0]
    if kind == "cos and sin":
        return tables
    if kind == "complex":
        return torch.view_as_real(table.resolve_conj()).unbind(-1)
    if kind == "angles":
        table = table.to(torch.promote_types(table.dtype, torch.float32))
        return table.cos(), table.sin()
    if kind == "side by side":
        return table.chunk(2, -1)
    # With a value for each channel, any matrix fits, whether it is a rotation or not.
    a, b, c, d = table.flatten(-2).unbind(-1)
    return torch.stack((a, d), -1).flatten(-2), torch.stack((-b, c), -1).flatten(-2)


def _arranged(table: Tensor, geometry: Geometry) -> Tensor:
    letters = geometry.table
    if geometry.per_head:
        table = table.transpose(-3, -2) if letters.endswith("hs") else table
        return table if "b" in letters else table.unsqueeze(0)
    if "h" in letters:
        table = table.squeeze(letters.index("h"))
    return table[0] if "b" in letters and "b" not in geometry.data else table


def cut_into_heads(recipe: Recipe, width: int, cos: Tensor, sin: Tensor) -> tuple[int, Any, Any]:
    """The head size for flat data of this width, and the tables for such heads."""
    if recipe.geometry.per_head:
        return width // cos.shape[2], cos, sin
    size = head_size_of(width)
    if size == width or recipe.pairing != "interleaved" or recipe.rotary_dim != width:
        return width, cos, sin
    if cos.ndim == 2:
        cos, sin = cos.unsqueeze(0), sin.unsqueeze(0)
    return (
        size,
        torch.unflatten(cos, -1, (width // size, -1)),
        torch.unflatten(sin, -1, (width // size, -1)),
    )


def run(recipe: Recipe, x: Tensor, tables: Sequence[Tensor]) -> Tensor:
    """The recipe on one tensor, for the probe."""
    tokens = x.shape[recipe.geometry.data.index("s")]
    cos, sin = cos_and_sin(recipe, tables, x.dtype, x.device, tokens)
    data, width = x.to(recipe.result_type(x.dtype, tables)), recipe.rotary_dim
    if recipe.geometry.data == "bs":
        size, cos, sin = cut_into_heads(recipe, x.shape[-1], cos, sin)
        data, width = torch.unflatten(data, -1, (-1, size)), min(width, size)
    result: Tensor = ropekit.apply(
        data,
        cos=cos,
        sin=sin,
        layout=recipe.layout,
        pairing=recipe.pairing,
        rotary_dim=width,
        rotary_offset=recipe.rotary_offset,
        rounding=recipe.rounding,
    )
    return result.reshape(x.shape)
