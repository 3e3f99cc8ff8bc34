"""A call under torch.onnx.export, as operations that ONNX has, since it knows none of our ops."""

from __future__ import annotations

import bisect
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ropekit import _core, _direct
from ropekit._arrays import empty_beside
from ropekit._call import FIELDS, Call, Pair, replace
from ropekit._rope_settings import RopeSettings
from ropekit._torch import composed
from ropekit._torch.internals import example_value
from ropekit._torch.operands import (
    converts_result,
    heads_dim,
    narrowed,
    operands_of,
    table_of,
    window_of,
)

_LONGEST = 2**40

# Puts numbers into the graph, as a float64 vector on a device.
Constant: TypeAlias = Callable[[Sequence[float], torch.device], Tensor]


def _literal(values: Sequence[float], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device=device)


def built_constant(values: Sequence[float], device: torch.device) -> Tensor:
    """For a program that is already captured, and so can take no new tensor.

    The numbers go in as fixed-point integers, since the exporter rounds a float to float32.
    """
    scale = 2.0 ** (62 - math.frexp(max(1.0, *map(abs, values)))[1])
    integers = [
        torch.full((1,), round(x * scale), dtype=torch.int64, device=device) for x in values
    ]
    return torch.cat(integers).double() / scale


def is_exporting() -> bool:
    if is_dynamo_compiling() or "torch.onnx" not in sys.modules:
        return False
    return bool(torch.onnx.is_in_onnx_export())


def _example(value: Any) -> Any:
    """Zeros in place of a tensor, so that the extension can check the call as it checks any."""
    if isinstance(value, Tensor):
        shape = tuple(example_value(size) for size in value.shape)
        zeros = empty_beside(np.empty(0), "", shape, str(value.dtype).removeprefix("torch."))
        zeros.fill(0)
        return zeros
    return example_value(value) if isinstance(value, torch.SymInt) else value


def rotate(call: Call, constant: Constant = _literal) -> Pair:
    if call.k_cache is not None:
        raise ValueError("store cannot be exported to ONNX; write the cache with index_put")
    if converts_result(call):
        raise ValueError(
            "out_scale, and an out of another type, cannot be exported to ONNX; convert the result"
        )
    _core.rotate(replace(call, {name: _example(getattr(call, name)) for name in FIELDS}))

    if window_of(call)[1] == 0:
        cos = sin = None
    elif call.rope is None:
        cos, sin = _table_rows(call, constant)
    else:
        positions = composed.sequences_and_positions(call, call.rope.axes is not None)[1]
        cos, sin = _cos_and_sin(call.rope, positions, call.q.dtype, call.seq_len, constant)
        cos, sin = cos.unsqueeze(heads_dim(call)), sin.unsqueeze(heads_dim(call))
        call = replace(call, {name: call.rope._keywords[name] for name in ("pairing", "blocks")})
    results = [composed.result(narrowed(call, [name]), cos, sin) for name in operands_of(call)]
    if call.inplace or call.q_out is not None:
        targets = (call.q, call.k) if call.inplace else (call.q_out, call.k_out)
        results = [target.copy_(result) for target, result in zip(targets, results, strict=False)]
    return results[0], None if call.k is None else results[1]


def tables(
    rope: RopeSettings,
    positions: Tensor,
    dtype: torch.dtype,
    seq_len: Any,
    constant: Constant = _literal,
) -> Pair:
    _direct.tables(rope, _example(positions), dtype, _example(seq_len))
    cos, sin = _cos_and_sin(rope, positions, dtype, seq_len, constant)
    return cos.to(dtype), sin.to(dtype)


def _table_rows(call: Call, constant: Constant) -> Pair:
    table = table_of(call)
    row, has_row = composed.flat_rows(call, table)
    # A bad position gets a row past the end, which ONNX's Gather refuses. Padding gets any row.
    past_the_end = table.shape[0] * (table.shape[1] if table.dim() > 2 else 1)
    row = torch.where(has_row, row, row * 0 + past_the_end)
    if call.cu_seqlens is not None:
        row = row * (torch.arange(row.shape[0], device=row.device) < call.cu_seqlens[-1])

    def rows_of(table: Tensor) -> Tensor:
        rows = torch.nn.functional.embedding(row, composed.flat_table(table))
        heads = table.shape[2] if table.dim() == 4 else 1
        return rows.reshape(*row.shape, heads, table.shape[-1]).movedim(-2, heads_dim(call))

    if call.angles is None:
        return rows_of(call.cos), rows_of(call.sin)
    return _of_radians(rows_of(call.angles).double(), call.q.dtype, constant)


def _of_radians(angles: Tensor, dtype: torch.dtype, constant: Constant) -> Pair:
    """Reduces float64 angles to one turn first, since runtimes may have cos only in float32."""
    turn = constant([math.tau], angles.device)
    reduced = (angles - (angles / turn).round() * turn).to(composed.working_type(dtype))
    return reduced.cos(), reduced.sin()


def _cos_and_sin(
    rope: RopeSettings, positions: Tensor, dtype: torch.dtype, seq_len: Any, constant: Constant
) -> Pair:
    positions = positions.double()
    if rope.axes is None:
        per_pair = positions[..., None]
    else:
        per_pair = positions.permute(*range(1, positions.dim()), 0)
        if positions.shape[0] != 1:
            per_pair = per_pair.index_select(-1, constant(rope.axes, positions.device).long())
    numbers = _frequencies_and_amplitude(rope, seq_len, positions.device, constant)
    cos, sin = _of_radians(per_pair * numbers[:-1], dtype, constant)
    amplitude = numbers[-1].to(cos.dtype)
    return cos * amplitude, sin * amplitude


def _frequencies_and_amplitude(
    rope: RopeSettings, seq_len: Any, device: torch.device, constant: Constant
) -> Tensor:
    def at(length: int | None) -> list[float]:
        origin = np.zeros((1,) if rope.axes is None else (1, 1), "int64")
        amplitude = _direct.tables(rope, origin, "float64", length)[0].flat[0]
        return [*rope.frequencies(length).tolist(), float(amplitude)]

    if not isinstance(seq_len, torch.SymInt):
        return constant(at(seq_len), device)
    # LongRoPE has two sets of frequencies, and the graph chooses between them.
    short, long = at(1), at(_LONGEST)
    if short == long:
        return constant(short, device)
    switch = bisect.bisect_left(range(_LONGEST), True, lo=1, key=lambda n: at(n) != short)
    if at(switch) != long:
        raise ValueError(
            "seq_len must be a constant to export dynamic NTK to ONNX; or pass apply the angles"
        )
    is_long: Any = torch.zeros((), dtype=torch.int64, device=device) + seq_len >= switch
    return torch.where(is_long, constant(long, device), constant(short, device))
