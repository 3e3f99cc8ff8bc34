"""A case's angles in float64, worked out apart from ropekit."""

import math

import torch
from torch import Tensor

from bench.cases import Case


def cos_and_sin(case: Case, positions: Tensor) -> tuple[Tensor, Tensor]:
    """`[tokens, pairs]` tables for positions `[tokens]`, or `[axes, tokens]`."""
    axes = zip(positions, case.axis_widths, strict=True) if case.grid else [(positions, case.width)]
    parts = [torch.outer(p.double(), _frequencies(case, width).to(p.device)) for p, width in axes]
    angles = torch.cat(parts, dim=1)
    amplitude = 1 + 0.1 * math.log(case.yarn[0]) if case.yarn else 1.0
    return amplitude * angles.cos(), amplitude * angles.sin()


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
