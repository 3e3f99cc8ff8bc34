"""The ways in which a model's rotation function can be one call of `ropekit.apply`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

import ropekit


class Geometry(NamedTuple):
    """What the dimensions before the channels mean: (b)atch, (s)equence and (h)eads."""

    data: str
    table: str
    prefix: bool  # the table is short, and the first tokens don't turn (class and register tokens)

    def fits(self, data: Sequence[Tensor], table: Tensor) -> bool:
        """Whether these sizes relate to each other as they did in the probe."""
        q, k = data[0].shape, data[-1].shape
        s = self.data.index("s")
        rows = table.shape[self.table.index("s")]
        if k[s] != q[s] or (rows >= q[s] if self.prefix else rows != q[s]):
            return False
        if "b" not in self.data:
            return True
        tables = table.shape[0] if "b" in self.table else 1
        return k[0] == q[0] and (tables == 1 or tables == q[0])


class Recipe(NamedTuple):
    geometry: Geometry
    pairing: str
    columns: str  # which of a table's columns are read: "all", "first half" or "alternate"
    rotary_dim: int
    rotary_offset: int
    sine_first: bool
    clockwise: bool
    rounding: str = "once"
    promote: bool = False  # the result has the tables' wider type, as under autocast


def structures(geometry: Geometry, head_size: int, width: int) -> Iterator[Recipe]:
    """Every recipe that these widths allow, apart from its rounding, commonest first."""
    readings = [("all", width), ("all", 2 * width), ("first half", width), ("alternate", width)]
    for clockwise, sine_first, at_end, (columns, rotary_dim), pairing in product(
        (False, True),
        (False, True),
        (False, True),
        readings,
        ("half", "interleaved", "interleaved_to_half"),
    ):
        if rotary_dim % 2 == 0 and rotary_dim + at_end <= head_size:
            offset = -rotary_dim if at_end else 0
            yield Recipe(geometry, pairing, columns, rotary_dim, offset, sine_first, clockwise)


def run(recipe: Recipe, data: Sequence[Tensor], tables: Sequence[Tensor]) -> tuple[Tensor, ...]:
    geometry = recipe.geometry
    if len(tables) == 1:
        tables = torch.view_as_real(tables[0].resolve_conj()).unbind(-1)
    cos, sin = (tables[1], tables[0]) if recipe.sine_first else tables

    if "h" in geometry.table:
        heads = geometry.table.index("h")
        cos, sin = cos.squeeze(heads), sin.squeeze(heads)
    if "b" in geometry.table and "b" not in geometry.data:
        cos, sin = cos[0], sin[0]
    if recipe.columns == "first half":
        cos, sin = cos[..., : recipe.rotary_dim // 2], sin[..., : recipe.rotary_dim // 2]
    elif recipe.columns == "alternate":
        cos, sin = cos[..., 0::2], sin[..., 1::2]
    if recipe.clockwise:
        sin = -sin
    if geometry.prefix:
        rows = (0, 0, data[0].shape[geometry.data.index("s")] - cos.shape[-2], 0)
        cos, sin = torch.constant_pad_nd(cos, rows, 1.0), torch.constant_pad_nd(sin, rows, 0.0)
    if recipe.promote:
        data = [x.to(torch.promote_types(x.dtype, cos.dtype)) for x in data]

    result = ropekit.apply(
        *data,
        cos=cos,
        sin=sin,
        layout=geometry.data + "d" if "b" in geometry.data else "thd",
        pairing=recipe.pairing,
        rotary_dim=recipe.rotary_dim,
        rotary_offset=recipe.rotary_offset,
        rounding=recipe.rounding,
    )
    return (result,) if len(data) == 1 else tuple(result)
