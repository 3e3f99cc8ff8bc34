"""A call under torch.onnx.export, as operations that ONNX has, since it knows none of our ops."""

from __future__ import annotations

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
from ropekit._torch.arguments import length_of
from ropekit._torch.internals import example_value
from ropekit._torch.operands import (
    converts_result,
    heads_dim,
    narrowed,
    operands_of,
    table_of,
    window_of,
)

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


def _example_length(seq_len: Any) -> Any:
    return _example(length_of(seq_len))


def _require(holds: Tensor, value: Tensor) -> Tensor:
    """The value, in a graph that fails unless all of ``holds`` is true.

    ONNX has no assertion, but its Gather refuses an index past the end.
    """
    faults = (~holds).long().sum().reshape(1)
    return value + value.new_zeros(1).index_select(0, faults).reshape(())


def _checked_boundaries(call: Call) -> Tensor:
    boundaries = call.cu_seqlens.long()
    tokens = boundaries.new_full((1,), call.q.shape[1 if call.layout == "htd" else 0])
    is_ordered = boundaries <= torch.cat((boundaries[1:], tokens))
    return _require(torch.cat((boundaries[:1] == 0, is_ordered)), boundaries)


def rotate(call: Call, constant: Constant = _literal) -> Pair:
    if call.k_cache is not None:
        raise ValueError("store cannot be exported to ONNX; write the cache with index_put")
    if converts_result(call):
        raise ValueError(
            "out_scale, and an out of another type, cannot be exported to ONNX; convert the result"
        )
    examples = {name: _example(getattr(call, name)) for name in FIELDS}
    _core.rotate(replace(call, {**examples, "seq_len": _example_length(call.seq_len)}))
    if call.cu_seqlens is not None:
        call = replace(call, {"cu_seqlens": _checked_boundaries(call)})

    if window_of(call)[1] == 0:
        cos = sin = None
    elif call.rope is None:
        cos, sin = _table_rows(call, constant)
    else:
        positions = composed.sequences_and_positions(call, call.rope.axes is not None)[1]
        if call.cu_seqlens is not None:  # the position of padding is never an error
            positions = torch.where(_is_token(call, positions.shape[-1]), positions, 0)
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
    _direct.tables(rope, _example(positions), dtype, _example_length(seq_len))
    cos, sin = _cos_and_sin(rope, positions, dtype, seq_len, constant)
    return cos.to(dtype), sin.to(dtype)


def _is_token(call: Call, count: int) -> Tensor:
    is_token: Tensor = torch.arange(count, device=call.q.device) < call.cu_seqlens[-1]
    return is_token


def _table_rows(call: Call, constant: Constant) -> Pair:
    table = table_of(call)
    row, has_row = composed.flat_rows(call, table)
    # A bad position gets a row past the end, which ONNX's Gather refuses. Padding gets any row.
    past_the_end = table.shape[0] * (table.shape[1] if table.dim() > 2 else 1)
    row = torch.where(has_row, row, row * 0 + past_the_end)
    if call.cu_seqlens is not None:
        row = row * _is_token(call, row.shape[0])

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
    numbers = _frequencies(rope, seq_len, positions.device, constant)
    inv_freq, amplitude, max_length = numbers[:-2], numbers[-2], numbers[-1]
    is_fractional, positions = positions.is_floating_point(), positions.double()
    if is_fractional:
        positions = _require(positions.abs() < math.inf, positions)
    if rope._native.max_length(1) != 0:
        positions = _require((max_length < 1) | (positions + 1 <= max_length), positions)
    if rope.axes is None:
        per_pair = positions[..., None]
    else:
        per_pair = positions.permute(*range(1, positions.dim()), 0)
        if positions.shape[0] != 1:
            per_pair = per_pair.index_select(-1, constant(rope.axes, positions.device).long())
    cos, sin = _of_radians(per_pair * inv_freq, dtype, constant)
    return cos * amplitude.to(cos.dtype), sin * amplitude.to(cos.dtype)


def _frequencies(
    rope: RopeSettings, seq_len: Any, device: torch.device, constant: Constant
) -> Tensor:
    """Each pair's, then the amplitude, and then the length that they serve, or 0 for any."""

    def at(length: int | None) -> Tensor:
        origin = np.zeros((1,) if rope.axes is None else (1, 1), "int64")
        amplitude = _direct.tables(rope, origin, "float64", length)[0].flat[0]
        numbers = constant([*rope.frequencies(length).tolist(), float(amplitude)], device)
        # Apart, since a large number would cost a built constant's other numbers their low bits.
        return torch.cat((numbers, constant([rope._native.max_length(length or 0)], device)))

    # The TorchScript exporter gives a size as a tensor.
    if not isinstance(seq_len, (torch.SymInt, Tensor)):
        return at(seq_len)
    longest_short = rope._native.max_length(1)
    if longest_short == 0:
        return at(None)
    if rope._native.max_length(longest_short + 1) != 0:
        raise ValueError(
            "seq_len must be a constant to export dynamic NTK to ONNX; or pass apply the angles"
        )
    # LongRoPE has two sets of frequencies, and the graph chooses between them.
    length = torch.zeros((), dtype=torch.int64, device=device) + seq_len
    return torch.where(length > longest_short, at(longest_short + 1), at(1))
