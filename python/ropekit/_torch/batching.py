"""The ops' rules for vmap."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ropekit._call import Call, replace
from ropekit._torch import op_autograd, ops
from ropekit._torch.operands import (
    converts_result,
    has_tables_per_head,
    heads_dim,
    narrowed,
    norm_parameters,
    norm_size,
    operands_of,
    spans_heads,
)
from ropekit._torch.schemas import ROTATE, WRITE


def _one_by_one(op: Any, info: Any, dims: Sequence[int | None], *values: Any) -> Any:
    def sample(index: int) -> list[Any]:
        pairs = zip(values, dims, strict=True)
        return [value if dim is None else value.select(dim, index) for value, dim in pairs]

    results = [op(*sample(index)) for index in range(info.batch_size)]
    return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), (0, 0)


def _takes_more_heads(call: Call) -> bool:
    """Whether each of q's heads gets the same treatment, however many there are."""
    if call.layout == "bsd" and (call.rope is None or call.q.shape[-1] % call.rope.head_dim != 0):
        return False
    if has_tables_per_head(call) or spans_heads(call):
        return False
    return all(tensor.shape == (norm_size(call, call.q),) for tensor in norm_parameters(call))


def _rotate(info: Any, dims: Sequence[int | None], *values: Any) -> Any:
    """Samples that share their angles and weights are just more heads."""
    if any(dim is not None for dim in dims[2:]):
        return _one_by_one(ops.rotate_op, info, dims, *values)
    call = ROTATE.call_of(values)
    pairs = zip(operands_of(call), dims, strict=False)
    batched = {name: getattr(call, name).movedim(dim, 0) for name, dim in pairs if dim is not None}
    call = replace(call, batched)
    if not all(_takes_more_heads(narrowed(call, [name])) for name in batched):
        return _one_by_one(ops.rotate_op, info, dims, *values)

    heads = -1 if call.layout == "bsd" else heads_dim(call)
    folded = {
        name: x.movedim(0, heads - 1).flatten(heads - 1, heads) for name, x in batched.items()
    }
    results = list(ops.rotate_op(*ROTATE.arguments_of(replace(call, folded))))
    result_dims: list[int | None] = [None, None]
    for index, name in enumerate(operands_of(call)):
        if name in batched:
            sizes = (info.batch_size, batched[name].shape[heads])
            results[index] = results[index].unflatten(heads, sizes)
            result_dims[index] = results[index].dim() + heads - 1
    return tuple(results), tuple(result_dims)


def _write(*values: Any) -> None:
    call = WRITE.call_of(values)
    if call.k_cache is not None:
        raise ValueError("store cannot be used under vmap")
    if converts_result(call):
        raise ValueError("out_scale, and an out of another type, cannot be used under vmap")
    op_autograd.write_by_copy(call)


def register() -> None:
    ops.LIBRARY.impl(ops.write_op, _write, "FuncTorchBatched")
    # Before version 2.6, register_vmap is missing or fails under grad. PyTorch then loops itself.
    if torch.__version__ >= (2, 6):  # type: ignore[operator]
        torch.library.register_vmap(ops.rotate_op, _rotate, lib=ops.LIBRARY)
        tables = functools.partial(_one_by_one, ops.tables)
        torch.library.register_vmap(ops.tables, tables, lib=ops.LIBRARY)
