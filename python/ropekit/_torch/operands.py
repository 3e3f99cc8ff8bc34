"""A call's operands, q and k: either one alone, and its heads, window and norm."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ropekit._arrays import Array
from ropekit._call import Call, replace

# An operand's own tensors are in the fields that have its name and each of these endings.
OWN_FIELDS = ("", "_weight", "_bias")


def operands_of(call: Call) -> list[str]:
    return ["q"] if call.k is None else ["q", "k"]


def has_norm(call: Call, operand: str = "q") -> bool:
    if operand == "q":
        return call.q_weight is not None or call.q_without_weight
    return call.k_weight is not None or call.k_without_weight


def table_of(call: Call) -> Array:
    """One that has the shape of all the call's tables, or None."""
    return call.cos if call.angles is None else call.angles


def has_tables_per_head(call: Call) -> bool:
    table = table_of(call)
    return table is not None and table.dim() == 4


def without_tables(call: Call) -> Call:
    """With a rotary_dim of 0 they are not read, so the result does not depend on them."""
    return replace(call, {"cos": None, "sin": None, "angles": None})


def converts_result(call: Call) -> bool:
    """Whether `out` has a scale, or another type than the data."""
    if call.q_out_scale is not None or call.k_out_scale is not None:
        return True
    return any(out is not None and out.dtype != call.q.dtype for out in (call.q_out, call.k_out))


def narrowed(call: Call, operands: Sequence[str]) -> Call:
    """The same call on only these operands. One that is alone becomes q."""
    if len(operands) == 2:
        return call
    changes = {
        "q_without_weight": getattr(call, operands[0] + "_without_weight"),
        "k_without_weight": False,
    }
    for ending in OWN_FIELDS:
        changes["q" + ending] = getattr(call, operands[0] + ending)
        changes["k" + ending] = None
    # The default rotary_dim is q's head size, and so the table's width. k's head size may differ.
    table = table_of(call)
    if operands[0] == "k" and call.rotary_dim is None and table is not None:
        changes["rotary_dim"] = table.shape[-1]
    return replace(call, changes)


def head_size(call: Call, x: Tensor) -> int:
    is_cut = call.layout == "bsd" and call.rope is not None
    return int(call.rope.head_dim) if is_cut else x.shape[-1]


def window_of(call: Call) -> tuple[int, int]:
    """Its first channel in a head of q, and its width."""
    size, settings = head_size(call, call.q), call if call.rope is None else call.rope
    start = settings.rotary_offset + (size if settings.rotary_offset < 0 else 0)
    return start, size if settings.rotary_dim is None else settings.rotary_dim


def norm_size(call: Call, x: Tensor) -> int:
    """How many channels of each head of q or k are normalised."""
    return head_size(call, x) - (window_of(call)[1] if call.over == "unrotated" else 0)


def norm_parameters(call: Call) -> list[Tensor]:
    """The weight and the bias of q, where they are given."""
    return [tensor for tensor in (call.q_weight, call.q_bias) if tensor is not None]


def spans_heads(call: Call) -> bool:
    """Whether the norm of q takes all of a token's heads together."""
    if call.over is not None:
        return call.over == "heads" and has_norm(call)
    return call.q_weight is not None and bool(call.q_weight.numel() != head_size(call, call.q))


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
