"""The part of two tensors that a diagnosis looks at."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ropekit._diagnosis.numbers import ROUNDING_ERROR, Array, precision_of, rounded

_LEADING_TOKENS = 96
_SPREAD_TOKENS = 64
_SAMPLE_VALUES = 1 << 18
_HEAD_GROUPS = 16
_SEQUENCES = 8


def load(view: Array, dtype: Any = np.float64) -> Array:
    """A copy of some values. If they are mapped from a file, its pages are given back."""
    with np.errstate(all="ignore"):  # a signalling NaN is reported like any other
        values = np.array(view, dtype, order="C")
    owner: Any = view
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap):
        owner.madvise(mmap.MADV_DONTNEED)
    return values


@dataclass(frozen=True)
class Sample:
    """Some tokens and heads of one sequence, in float64. Rows with a NaN or infinity are zeroed."""

    before: Array  # [tokens, heads, channels]
    after: Array
    sequence: int
    tokens: Array
    heads: Array
    relative_positions: Array  # each token's position, less the first one's
    non_finite_rows: int

    @property
    def head_dim(self) -> int:
        return int(self.before.shape[2])

    @cached_property
    def precision(self) -> str:
        """The coarser of the two tensors' precisions."""
        names = precision_of(self.before), precision_of(self.after)
        return max(names, key=ROUNDING_ERROR.__getitem__)

    @cached_property
    def changed(self) -> Array:
        """Which values differ, apart from a cast."""
        before, after = (rounded(values, self.precision) for values in (self.before, self.after))
        return np.asarray(before != after)


@dataclass(frozen=True)
class Tensors:
    """Two tensors of one shape, and their positions as ``[sequences, tokens]`` if known."""

    before: Array  # [sequences, tokens, heads, channels]
    after: Array
    positions: Array | None = None

    def samples(self) -> Iterator[Sample]:
        """The sample to fit, then the other heads of the same tokens, then other sequences."""
        sequences, token_count, heads, channels = self.before.shape
        tokens = _choose_tokens(token_count)
        groups = min(heads, -(-heads * len(tokens) * channels // _SAMPLE_VALUES))
        for group in range(min(groups, _HEAD_GROUPS)):
            yield self._read(0, tokens, np.arange(group, heads, groups))
        for sequence in np.unique(np.linspace(0, sequences - 1, _SEQUENCES).astype(int))[1:]:
            yield self._read(int(sequence), tokens, np.arange(0, heads, groups))

    def _read(self, sequence: int, tokens: Array, heads: Array) -> Sample:
        before, after = (
            np.stack([load(x[sequence, token])[heads] for token in tokens])
            for x in (self.before, self.after)
        )
        broken = ~(np.isfinite(before) & np.isfinite(after)).all(axis=2)
        before[broken] = after[broken] = 0
        relative_positions = tokens
        if self.positions is not None:
            relative_positions = self.positions[sequence, tokens] - self.positions[0, 0]
        return Sample(before, after, sequence, tokens, heads, relative_positions, int(broken.sum()))


def _choose_tokens(count: int) -> Array:
    """A leading run, then ever wider gaps, so that each stretch predicts the next one's phases."""
    if count <= _LEADING_TOKENS + 2 * _SPREAD_TOKENS:
        return np.arange(count)
    widening = np.geomspace(_LEADING_TOKENS, count - 1, _SPREAD_TOKENS)
    scattered = np.random.default_rng(0).integers(count, size=_SPREAD_TOKENS)
    chosen = np.concatenate([np.arange(_LEADING_TOKENS), np.rint(widening), scattered])
    return np.unique(chosen.astype(np.int64))
