"""A case's angles in float64, worked out apart from ropekit."""

import math

import torch
from torch import Tensor

from bench.cases import Case


def cos_and_sin(case: Case, positions: Tensor) -> tuple[Tensor, Tensor]:
    """`[tokens, pairs]` tables for positions `[tokens]`, or `[axes, tokens]`.

    Tables per head are `[tokens, heads, pairs]`.
    """
    widths = case.axis_widths or (case.width,)
    frequencies = torch.cat([_frequencies(case, width) for width in widths]).to(positions.device)
    by_pair = positions.double()[:, None]
    if positions.ndim == 2:
        by_pair = positions[list(axis_of_pair(case))].T.double()
    angles = by_pair * frequencies
    if case.tables_per_head:
        heads = torch.arange(1, case.q_heads + 1, device=positions.device)
        angles = angles[:, None] / heads[:, None]
    amplitude = 1 + 0.1 * math.log(case.yarn[0]) if case.yarn else 1.0
    return amplitude * angles.cos(), amplitude * angles.sin()


def axis_of_pair(case: Case) -> tuple[int, ...]:
    counts = case.sections or [width // 2 for width in case.axis_widths]
    return tuple(axis for axis, count in enumerate(counts) for _ in range(count))


def _frequencies(case: Case, width: int) -> Tensor:
    pairs = torch.arange(width // 2, dtype=torch.float64)
    plain = torch.pow(case.theta, -2 * pairs / width)
    if not case.yarn:
        return plain
    factor, context = case.yarn

    def pair_that_turns(times: int) -> float:
        return width / 2 * math.log(context / (times * math.tau), case.theta)

    first, last = math.floor(pair_that_turns(32)), math.ceil(pair_that_turns(1))
    return plain.lerp(plain / factor, ((pairs - first) / (last - first)).clamp(0, 1))
