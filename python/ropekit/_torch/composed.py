"""A call and its derivatives, composed of PyTorch operations.

They serve tables that need a gradient, the norm's second and forward-mode derivatives, and ONNX.
Each function takes a call on q alone.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ropekit._arrays import Array
from ropekit._call import Call
from ropekit._torch.operands import (
    has_norm,
    heads_dim,
    join_heads,
    spans_heads,
    split_heads,
    table_of,
    window_of,
)


def working_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _sequence_and_index(call: Call) -> tuple[Tensor, Tensor]:
    """Of each token, in shapes that broadcast to the token dimensions."""
    layout = call.layout or "thd"
    index = torch.arange(call.q.shape[layout.replace("t", "s").index("s")], device=call.q.device)
    if "b" in layout:
        sequence = torch.arange(call.q.shape[layout.index("b")], device=index.device)
        if layout == "sbhd":
            return sequence[None], index[:, None]
        return sequence[:, None], index[None]
    if call.cu_seqlens is None:
        return torch.zeros_like(index), index
    # A token's sequence is the count of those that end at or before it, so padding belongs to the
    # one after the last. ONNX has no searchsorted.
    boundaries = call.cu_seqlens.long()
    ends = boundaries[1:].clamp(0, None).minimum(index.new_full((), index.shape[0]))
    counts = index.new_zeros(index.shape[0] + 1).scatter_add(0, ends, torch.ones_like(ends))
    sequence = counts[:-1].cumsum(0)
    return sequence, index - boundaries[sequence]


def sequences_and_positions(call: Call, has_axes: bool = False) -> tuple[Tensor, Tensor]:
    """As above, with the offsets. Given positions keep their dimension for the axes."""
    sequence, position = _sequence_and_index(call)
    if call.positions is not None:
        is_column = call.layout == "sbhd" and call.positions.dim() == 1
        position = call.positions[:, None] if is_column else call.positions
        position = position.double() if position.is_floating_point() else position.long()
    elif has_axes:
        position = position[None]
    if call.offsets is not None and (call.positions is not None or call.offsets.dim() == 0):
        position = position + call.offsets
    elif call.offsets is not None:
        position = position + torch.nn.functional.pad(call.offsets, (0, 1))[sequence]
    return sequence, position + call.offset


def _unless_padding(call: Call, value: Tensor, otherwise: Tensor | float) -> Tensor:
    if call.cu_seqlens is None:
        return value
    count = value.shape[1 if call.layout == "htd" else 0]
    is_token = torch.arange(count, device=value.device) < call.cu_seqlens[-1]
    return torch.where(is_token[:, None].unsqueeze(heads_dim(call)), value, otherwise)


class Normalization:
    """The norm of a call's q, applied to x, and its derivatives. All are in the working type.

    Padding passes through, and so does the window when the norm is over the unrotated channels.
    """

    def __init__(self, call: Call, x: Tensor) -> None:
        self.call = call
        self.dims = (heads_dim(call), -1) if spans_heads(call) else (-1,)
        self.dtype = working_type(x.dtype)
        self.input = self._heads_of(x)
        x = self._centred(_unless_padding(call, self._normalised_channels(self.input), 1.0))
        # Padding is constant, so with a mean and no eps it would divide by zero.
        squares = _unless_padding(call, (x * x).mean(self.dims, keepdim=True), 1.0)
        self.scale = torch.rsqrt(squares + call.eps)
        self.unit = x * self.scale
        self.gain = call.weight_offset + (
            1 if call.q_weight is None else self._spread(call.q_weight)
        )

    def _heads_of(self, x: Tensor) -> Tensor:
        return split_heads(self.call, x).to(self.dtype)

    def _normalised_channels(self, x: Tensor) -> Tensor:
        if self.call.over != "unrotated":
            return x
        start, width = window_of(self.call)
        return torch.cat((x[..., :start], x[..., start + width :]), -1)

    def _centred(self, x: Tensor) -> Tensor:
        return x - x.mean(self.dims, keepdim=True) if self.call.kind == "layer" else x

    def _spread(self, parameter: Tensor) -> Tensor:
        rows = parameter.to(self.dtype).reshape(-1, self.unit.shape[-1])
        return rows[:, None] if heads_dim(self.call) == -3 else rows

    def _jacobian_times(self, vector: Tensor) -> Tensor:
        """The Jacobian of ``unit`` is symmetric, so this serves both modes."""
        projection = (self.unit * vector).mean(self.dims, keepdim=True)
        return self.scale * (self._centred(vector) - self.unit * projection)

    def _finished(self, normalised: Tensor, passed: Tensor) -> Tensor:
        if self.call.over == "unrotated":
            start, width = window_of(self.call)
            window = passed[..., start : start + width]
            normalised = torch.cat((normalised[..., :start], window, normalised[..., start:]), -1)
        return join_heads(self.call, _unless_padding(self.call, normalised, passed))

    def result(self) -> Tensor:
        unit = _rounded(self.call, self.unit) if self.call.round_before_weight else self.unit
        y = unit * self.gain
        if self.call.q_bias is not None:
            y = y + self._spread(self.call.q_bias)
        return self._finished(y, self.input)

    def tangent(self, of_input: Array, tangents: Call) -> Tensor:
        """``tangents`` holds those of the weight and the bias."""
        passed = torch.zeros_like(self.input) if of_input is None else self._heads_of(of_input)
        tangent = self._jacobian_times(self._normalised_channels(passed)) * self.gain
        if tangents.q_weight is not None:
            tangent = tangent + self.unit * self._spread(tangents.q_weight)
        if tangents.q_bias is not None:
            tangent = tangent + self._spread(tangents.q_bias)
        return self._finished(tangent, passed)

    def gradients(self, grad: Tensor) -> tuple[Tensor, Array, Array]:
        """Those of x, the weight and the bias. The last two have their parameter's type."""

        def summed(terms: Tensor, parameter: Array) -> Array:
            if parameter is None:
                return None
            total = terms.sum_to_size(self._spread(parameter).shape)
            return total.reshape(parameter.shape).to(parameter.dtype)

        passed = self._heads_of(grad)
        of_tokens = _unless_padding(self.call, self._normalised_channels(passed), 0.0)
        return (
            self._finished(self._jacobian_times(of_tokens * self.gain), passed),
            summed(of_tokens * self.unit, self.call.q_weight),
            summed(of_tokens, self.call.q_bias),
        )


def _rounded(call: Call, x: Tensor) -> Tensor:
    return x.to(call.q.dtype).to(x.dtype)


def _pairs(call: Call, window: Tensor, adjacent: bool) -> tuple[Tensor, ...]:
    """The first and the second channel of each pair, as ``[..., blocks, pairs in a block]``."""
    pairs = window.shape[-1] // 2 // call.blocks
    shape = (call.blocks, pairs, 2) if adjacent else (call.blocks, 2, pairs)
    return window.reshape(*window.shape[:-1], *shape).unbind(-1 if adjacent else -2)


def result(call: Call, cos: Array, sin: Array) -> Tensor:
    """The call's, given each token's rows of the tables, with a dimension for the heads."""

    def between(x: Tensor) -> Tensor:
        return _rounded(call, x) if call.round_between else x

    x = call.q.to(working_type(call.q.dtype))
    if has_norm(call) and not call.after:
        x = between(Normalization(call, x).result())
    if cos is not None:
        x = _rotate(call, x.to(call.q.dtype) if call.rounding == "eager" else x, cos, sin)
    if has_norm(call) and call.after:
        x = Normalization(call, between(x)).result()
    y: Tensor = x.to(call.q.dtype)
    return y


def _rotate(call: Call, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x = split_heads(call, x)
    start, width = window_of(call)
    reads_adjacent, writes_adjacent = call.pairing != "half", call.pairing == "interleaved"

    def per_channel(rows: Tensor) -> tuple[Tensor, ...]:
        rows = rows.to(x.dtype)
        if rows.shape[-1] == width:
            return _pairs(call, rows, writes_adjacent)
        return (rows.reshape(*rows.shape[:-1], call.blocks, width // 2 // call.blocks),) * 2

    (cos_first, cos_second), (sin_first, sin_second) = per_channel(cos), per_channel(sin)
    if call.adjoint:
        reads_adjacent, writes_adjacent = writes_adjacent, reads_adjacent
        sin_first, sin_second = -sin_second, -sin_first
    first, second = _pairs(call, x[..., start : start + width], reads_adjacent)
    halves = (first * cos_first - second * sin_first, second * cos_second + first * sin_second)
    y = torch.stack(halves, -1 if writes_adjacent else -2).flatten(-3)
    if width != x.shape[-1]:
        y = torch.cat((x[..., :start], y, x[..., start + width :]), -1)
    return join_heads(call, _unless_padding(call, y, x))


def flat_rows(call: Call, table: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's row among all the rows of a table, and whether the token has one."""
    sequence, row = sequences_and_positions(call)
    rows = table.shape[0 if table.dim() == 2 else 1]
    has_row = (row >= 0) & (row < rows)
    if call.cu_seqlens is not None:
        has_row = has_row & (sequence < call.cu_seqlens.shape[0] - 1)
    if table.dim() > 2 and table.shape[0] != 1:
        row = row + sequence * rows
    return row, has_row


def flat_table(table: Tensor) -> Tensor:
    """All its rows, each with the values of all its heads."""
    return table if table.dim() == 2 else table.flatten(2).flatten(0, 1)


def _sum_into_rows(call: Call, table: Tensor, per_head: Tensor) -> Tensor:
    heads = heads_dim(call)
    per_token = (per_head if table.dim() == 4 else per_head.sum(heads, True)).movedim(heads, -2)
    # Padding, and positions that a GPU has passed through, go to one extra row.
    spare, width = flat_table(table).shape
    row, has_row = flat_rows(call, table)
    row = torch.where(has_row, row, spare).expand(per_token.shape[:-2])
    sums = per_token.new_zeros(spare + 1, width)
    sums = sums.index_add(0, row.reshape(-1), per_token.reshape(-1, width))
    return sums[:-1].reshape(table.shape)


def table_gradients(call: Call, x: Tensor, grad: Tensor) -> tuple[Array, Array, Array]:
    """What rotating x adds to the gradients of cos, sin and angles, in the working type."""
    table = table_of(call)
    x = split_heads(call, x).to(working_type(x.dtype))
    y = split_heads(call, grad).to(x.dtype)
    if call.adjoint:  # <y, A'x> = <x, Ay>
        x, y = y, x
    start, width = window_of(call)
    interleaved = call.pairing == "interleaved"
    x_first, x_second = _pairs(call, x.narrow(-1, start, width), call.pairing != "half")
    y_first, y_second = _pairs(call, y.narrow(-1, start, width), interleaved)

    def gather(first: Tensor, second: Tensor) -> Tensor:
        per_pair = table.shape[-1] != width
        columns = first + second if per_pair else torch.stack((first, second), interleaved - 2)
        per_head = columns.reshape(*x.shape[:-1], table.shape[-1])
        return _sum_into_rows(call, table, per_head)

    of_cos = gather(y_first * x_first, y_second * x_second)
    of_sin = gather(-y_first * x_second, y_second * x_first)
    if call.angles is None:
        return of_cos, of_sin, None
    angles = call.angles.to(working_type(call.angles.dtype))
    return None, None, of_sin * angles.cos() - of_cos * angles.sin()


def table_tangents(call: Call, tangents: Call) -> tuple[Tensor, Tensor]:
    """Those of cos and sin, from the ones in ``tangents``."""
    if call.angles is not None:
        angles = call.angles.to(working_type(call.angles.dtype))
        return -angles.sin() * tangents.angles, angles.cos() * tangents.angles
    zeros = torch.zeros_like(call.cos)
    return (
        zeros if tangents.cos is None else tangents.cos,
        zeros if tangents.sin is None else tangents.sin,
    )
