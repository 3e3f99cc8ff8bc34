"""Ascend's ApplyRotaryPosEmb."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ropekit.compat._torch.checks import columns_of, integer_of, present, require_one_type
from ropekit.compat._torch.outputs import Outputs, rotate

_LAYOUTS = {1: "bshd", 2: "sbhd", 3: "bhsd", 4: "thd"}


def _table(array: Any, name: str, q: Tensor, layout: str) -> Tensor:
    """``[batch or 1, rows, w]``, or ``[rows, w]``, from a table in q's layout with one head."""
    table = present(array, name)
    require_one_type(q, table, name)
    heads, tokens = layout.index("h"), layout.replace("t", "s").index("s")
    if table.dim() != q.dim() or table.shape[heads] != 1 or table.shape[tokens] != q.shape[tokens]:
        raise ValueError(
            f"{name} must have q's layout and tokens, one head, and q's batch or 1, "
            f"but q is {list(q.shape)} and {name} is {list(table.shape)}"
        )
    table = table.select(heads, 0)
    return table.transpose(0, 1) if layout == "sbhd" else table


def rotary_pos_emb(
    outputs: Outputs, inputs: Sequence[Tensor], cos: Any, sin: Any, number: Any, mode: Any
) -> Sequence[Tensor]:
    number = integer_of(number, "layout")
    if number not in _LAYOUTS:
        raise ValueError(
            f"layout must be 1 (bshd), 2 (sbhd), 3 (bhsd) or 4 (thd), but got {number}"
        )
    if mode not in ("half", "interleave", "quarter"):
        raise ValueError(f'rotary_mode must be "half", "interleave" or "quarter", but got "{mode}"')
    q, layout = inputs[0], _LAYOUTS[number]
    if q.dim() != len(layout):
        raise ValueError(
            f"q must have {len(layout)} dimensions in layout {number}, "
            f"but has shape {list(q.shape)}"
        )
    cos, sin = _table(cos, "cos", q, layout), _table(sin, "sin", q, layout)
    return rotate(
        outputs,
        inputs,
        cos=cos,
        sin=sin,
        layout=layout,
        pairing="interleaved" if mode == "interleave" else "half",
        blocks=2 if mode == "quarter" else 1,
        rotary_dim=columns_of(cos),
    )
