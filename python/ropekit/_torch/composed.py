"""Derivatives that no kernel computes, composed of PyTorch operations and so differentiable again.

They serve tables that need a gradient, and the norm's second and forward-mode derivatives.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ropekit._torch.rotation import MaybeTensor, Rotation, heads_dim


def _working_type(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def _sequence_and_index(call: Rotation) -> tuple[Tensor, Tensor]:
    """Of each token, in shapes that broadcast to the token dimensions."""
    sizes = (call.q.shape[0], call.q.shape[2 if call.layout == "bhsd" else 1])
    first = torch.arange(sizes[0], device=call.q.device)
    if call.q.dim() == 4:
        first, second = first[:, None], torch.arange(sizes[1], device=first.device)[None]
        return (second, first) if call.layout == "sbhd" else (first, second)
    if call.cu_seqlens is None:
        return torch.zeros_like(first), first
    boundaries = call.cu_seqlens.long()
    # Padding belongs to the sequence after the last.
    sequence = torch.searchsorted(boundaries[1:].contiguous(), first, right=True)
    return sequence, first - boundaries[sequence]


def _unless_padding(call: Rotation, value: Tensor, otherwise: Tensor | float) -> Tensor:
    if call.cu_seqlens is None:
        return value
    is_token = torch.arange(value.shape[0], device=value.device) < call.cu_seqlens[-1]
    return torch.where(is_token[:, None, None], value, otherwise)


class RmsNorm:
    """The norm of a call's q, and its derivatives. Padding passes through."""

    def __init__(self, call: Rotation) -> None:
        self.call = call
        self.across_heads = call.q_weight.numel() != call.q.shape[-1]
        self.input = call.q.to(_working_type(call.q))
        x = _unless_padding(call, self.input, 1.0)
        self.scale = torch.rsqrt(self._mean(x * x) + call.eps)
        self.unit = x * self.scale
        self.weight = self._spread(call.q_weight) + call.weight_offset

    def _mean(self, x: Tensor) -> Tensor:
        return x.mean((heads_dim(self.call), -1) if self.across_heads else -1, keepdim=True)

    def _spread(self, weight: Tensor) -> Tensor:
        rows = weight.to(self.input.dtype).reshape(-1, self.input.shape[-1])
        return rows[:, None] if self.call.layout == "bhsd" else rows

    def _jacobian_times(self, vector: Tensor) -> Tensor:
        """The Jacobian of ``unit`` is symmetric, so this serves both modes."""
        return self.scale * (vector - self.unit * self._mean(self.unit * vector))

    def result(self) -> Tensor:
        return _unless_padding(self.call, self.unit * self.weight, self.input)

    def tangent(self, of_input: MaybeTensor, of_weight: MaybeTensor) -> Tensor:
        passed = torch.zeros_like(self.input) if of_input is None else of_input.to(self.input.dtype)
        tangent = self._jacobian_times(passed) * self.weight
        if of_weight is not None:
            tangent = tangent + self.unit * self._spread(of_weight)
        return _unless_padding(self.call, tangent, passed)

    def gradients(self, grad: Tensor) -> list[Tensor]:
        """Those of the input and of the weight."""
        q, weight = self.call.q, self.call.q_weight
        of_tokens = _unless_padding(self.call, grad, 0.0)
        of_input = _unless_padding(self.call, self._jacobian_times(of_tokens * self.weight), grad)
        of_weight = (of_tokens * self.unit).sum_to_size(self.weight.shape)
        return [of_input.to(q.dtype), of_weight.reshape(weight.shape).to(weight.dtype)]


def _pairs(call: Rotation, x: Tensor, width: int, adjacent: bool) -> tuple[Tensor, ...]:
    """The first and the second channel of each pair, as ``[..., blocks, pairs in a block]``."""
    window = x.narrow(-1, call.rotary_offset, width)
    pairs = width // 2 // call.blocks
    shape = (call.blocks, pairs, 2) if adjacent else (call.blocks, 2, pairs)
    return window.reshape(*x.shape[:-1], *shape).unbind(-1 if adjacent else -2)


def _sum_into_rows(call: Rotation, table: Tensor, per_token: Tensor) -> Tensor:
    sequence, row = _sequence_and_index(call)
    if call.positions is not None:
        shared_column = call.layout == "sbhd" and call.positions.dim() == 1
        row = (call.positions[:, None] if shared_column else call.positions).long()
    if call.offsets is not None and call.positions is not None:
        row = row + call.offsets
    elif call.offsets is not None:
        row = row + torch.nn.functional.pad(call.offsets, (0, 1))[sequence]
    row = row + call.offset

    # Padding, and positions that a GPU has passed through, go to one extra row.
    rows, width = table.shape[-2:]
    spare = table.shape[:-1].numel()
    counts = (row >= 0) & (row < rows)
    if call.cu_seqlens is not None:
        counts = counts & (sequence < call.cu_seqlens.shape[0] - 1)
    if table.dim() == 3 and table.shape[0] != 1:
        row = row + sequence * rows
    row = torch.where(counts, row, spare).expand(per_token.shape[:-1])
    sums = per_token.new_zeros(spare + 1, width)
    sums = sums.index_add(0, row.reshape(-1), per_token.reshape(-1, width))
    return sums[:-1].reshape(table.shape)


def table_gradients(call: Rotation, grad: Tensor) -> tuple[MaybeTensor, MaybeTensor, MaybeTensor]:
    """What q adds to the gradients of cos, sin and angles, before rounding to their type."""
    table = call.cos if call.angles is None else call.angles
    width = call.q.shape[-1] if call.rotary_dim is None else call.rotary_dim
    x = call.q.to(_working_type(call.q)) if call.q_weight is None else RmsNorm(call).result()
    y = grad.to(x.dtype)
    if call.adjoint:  # <y, A'x> = <x, Ay>
        x, y = y, x
    interleaved = call.pairing == "interleaved"
    x_first, x_second = _pairs(call, x, width, adjacent=call.pairing != "half")
    y_first, y_second = _pairs(call, y, width, adjacent=interleaved)

    def gather(first: Tensor, second: Tensor) -> Tensor:
        per_pair = table.shape[-1] != width
        columns = first + second if per_pair else torch.stack((first, second), interleaved - 2)
        per_head = columns.reshape(*x.shape[:-1], table.shape[-1])
        return _sum_into_rows(call, table, per_head.sum(heads_dim(call)))

    of_cos = gather(y_first * x_first, y_second * x_second)
    of_sin = gather(-y_first * x_second, y_second * x_first)
    if call.angles is None:
        return of_cos, of_sin, None
    angles = call.angles.to(_working_type(call.angles))
    return None, None, of_sin * angles.cos() - of_cos * angles.sin()


def table_tangents(call: Rotation, tangents: Rotation) -> tuple[Tensor, Tensor]:
    """Those of cos and sin, from the ones in ``tangents``."""
    if call.angles is not None:
        angles = call.angles.to(_working_type(call.angles))
        return -angles.sin() * tangents.angles, angles.cos() * tangents.angles
    zeros = torch.zeros_like(call.cos)
    return (
        zeros if tangents.cos is None else tangents.cos,
        zeros if tangents.sin is None else tangents.sin,
    )
