"""The part of two tensors that a diagnosis looks at."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ropekit._diagnosis.numbers import ROUNDING_ERROR, Array, precision_of, rounded

_LEADING_TOKENS = 96
_SPREAD_TOKENS = 64
_SAMPLE_VALUES = 1 << 18
_HEAD_GROUPS = 16
_SEQUENCES = 8


@dataclass(frozen=True)
class View:
    """Stored values seen as ``[sequences, tokens, heads, channels]``."""

    take: Callable[[Array], Array]  # flat indices to float64 values
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, array: Array) -> View:
        """A view of a four-dimensional array in memory."""
        dense = np.ascontiguousarray(array)
        strides = tuple(int(np.prod(dense.shape[axis + 1 :])) for axis in range(4))

        def take(index: Array) -> Array:
            with np.errstate(invalid="ignore"):  # a signalling NaN is reported like any other
                return dense.ravel()[index].astype(np.float64)

        return cls(take, dense.shape, strides)

    def read(self, sequence: int, tokens: Array, heads: Array) -> Array:
        _, token, head, channel = self.strides
        rows = sequence * self.strides[0] + tokens[:, None] * token + heads * head
        return self.take(rows[..., None] + np.arange(self.shape[3]) * channel)

    def transposed(self) -> View:
        """What was taken for tokens is heads."""
        (b, s, h, d), (batch, token, head, channel) = self.shape, self.strides
        return replace(self, shape=(b, h, s, d), strides=(batch, head, token, channel))

    def reordered(self) -> View:
        """The counts are right, but the other axis is the outer one in memory."""
        (_, s, h, _), (batch, token, head, channel) = self.shape, self.strides
        if token == head * h:
            return replace(self, strides=(batch, head, head * s, channel))
        if head == token * s:
            return replace(self, strides=(batch, token * h, token, channel))
        return self


@dataclass(frozen=True)
class Sample:
    """Some tokens and heads of one sequence, in float64. Rows with a NaN or infinity are zeroed."""

    before: Array  # [tokens, heads, channels]
    after: Array
    sequence: int
    tokens: Array
    heads: Array
    steps: Array  # each token's position, less the first one's
    broken_rows: int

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
class Source:
    """Two tensors of one shape, and their positions as ``[sequences, tokens]`` if known."""

    before: View
    after: View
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
        before, after = (view.read(sequence, tokens, heads) for view in (self.before, self.after))
        broken = ~(np.isfinite(before) & np.isfinite(after)).all(axis=2)
        before[broken] = after[broken] = 0
        steps = tokens
        if self.positions is not None:
            steps = self.positions[sequence, tokens] - self.positions[0, 0]
        return Sample(before, after, sequence, tokens, heads, steps, int(broken.sum()))


def _choose_tokens(count: int) -> Array:
    """A leading run, then ever wider steps, so that each stretch predicts the next one's phases."""
    if count <= _LEADING_TOKENS + 2 * _SPREAD_TOKENS:
        return np.arange(count)
    widening = np.geomspace(_LEADING_TOKENS, count - 1, _SPREAD_TOKENS)
    scattered = np.random.default_rng(0).integers(count, size=_SPREAD_TOKENS)
    chosen = np.concatenate([np.arange(_LEADING_TOKENS), np.rint(widening), scattered])
    return np.unique(chosen.astype(np.int64))
