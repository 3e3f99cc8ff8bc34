"""A call's operands, q and k: either one alone, and its heads in each layout."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ropekit._call import Call, replace

# An operand's own fields are its name with each of these endings.
OWN_FIELDS = ("", "_weight")


def operands_of(call: Call) -> list[str]:
    return ["q"] if call.k is None else ["q", "k"]


def narrowed(call: Call, operands: Sequence[str]) -> Call:
    """The same call on only these operands. One that is alone becomes q."""
    if len(operands) == 2:
        return call
    changes = {}
    for ending in OWN_FIELDS:
        changes["q" + ending] = getattr(call, operands[0] + ending)
        changes["k" + ending] = None
    # The default rotary_dim is q's head size, and so the table's width. k's head size may differ.
    table = call.cos if call.angles is None else call.angles
    if operands[0] == "k" and call.rotary_dim is None and table is not None:
        changes["rotary_dim"] = table.shape[-1]
    return replace(call, changes)


def head_size(call: Call, x: Tensor) -> int:
    is_cut = call.layout == "bsd" and call.rope is not None
    return int(call.rope.head_dim) if is_cut else x.shape[-1]


def spans_heads(call: Call) -> bool:
    """Whether the norm of q takes all of a token's heads together."""
    if call.q_weight is None:
        return False
    if call.over is not None:
        return call.over == "heads"
    return bool(call.q_weight.numel() != head_size(call, call.q))


def heads_dim(call: Call) -> int:
    """Where the results of `split_heads` have their heads."""
    return -3 if call.layout in ("bhsd", "htd") else -2


def split_heads(call: Call, x: Tensor) -> Tensor:
    """A view that has a dimension for the heads, which only "bsd" lacks."""
    if call.layout != "bsd":
        return x
    size = head_size(call, x)
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def join_heads(call: Call, x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1]) if call.layout == "bsd" else x
