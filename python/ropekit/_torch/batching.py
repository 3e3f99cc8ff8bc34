"""The ops' rules for vmap."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ropekit._torch import autograd, ops
from ropekit._torch.rotation import Rotation, heads_dim


def _one_by_one(op: Any, info: Any, dims: Sequence[int | None], *arguments: Any) -> Any:
    def sample(index: int) -> list[Any]:
        pairs = zip(arguments, dims, strict=True)
        return [value if dim is None else value.select(dim, index) for value, dim in pairs]

    results = [op(*sample(index)) for index in range(info.batch_size)]
    return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), (0, 0)


def _rotate(info: Any, dims: Sequence[int | None], *arguments: Any) -> Any:
    """Samples that share their angles are just more heads, unless a norm spans the heads."""
    call = Rotation(*arguments)
    samples = [
        x if dim is None else x.movedim(dim, 0) for x, dim in zip(call[:2], dims, strict=False)
    ]
    spans_heads = any(
        weight is not None and x is not None and weight.shape != x.shape[-1:]
        for x, weight in zip(samples, (call.q_weight, call.k_weight), strict=True)
    )
    if spans_heads or any(dim is not None for dim in dims[2:]):
        return _one_by_one(ops.rotate_op, info, dims, *arguments)

    heads = heads_dim(call)
    folded: list[Tensor] = [
        x if dim is None else x.movedim(0, heads - 1).flatten(heads - 1, heads)
        for x, dim in zip(samples, dims, strict=False)
    ]
    results = [
        y if dim is None else y.unflatten(heads, (info.batch_size, x.shape[heads]))
        for y, x, dim in zip(ops.rotate_op(*folded, *call[2:]), samples, dims, strict=False)
    ]
    return tuple(results), tuple(
        None if dim is None else y.dim() + heads - 1 for y, dim in zip(results, dims, strict=False)
    )


def _write(*arguments: Any) -> None:
    call, out, store = ops.unpack_write(*arguments)
    if store is not None:
        raise ValueError("store cannot be used under vmap")
    autograd.write_by_copy(call, out)


def register() -> None:
    ops.LIBRARY.impl(ops.rotate_, _write, "FuncTorchBatched")
    # Before version 2.5, PyTorch's own loop over the samples serves.
    if hasattr(torch.library, "register_vmap"):
        torch.library.register_vmap(ops.rotate_op, _rotate, lib=ops.LIBRARY)
        tables = functools.partial(_one_by_one, ops.tables)
        torch.library.register_vmap(ops.tables, tables, lib=ops.LIBRARY)
