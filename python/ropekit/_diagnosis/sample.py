"""Reads two tensors: a sample to fit an answer to, and then every row, a chunk at a time."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ropekit._diagnosis.numbers import ROUNDING_ERROR, Array, precision_of, rounded

LEADING_TOKENS = 96
MAX_HEADS = 256  # of a sample. More are probably tokens, in another layout.
_SPREAD_TOKENS = 64
_FEW_TOKENS = 16
_SAMPLE_VALUES = _CHUNK_VALUES = 1 << 18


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


def token_chunks(tokens: int, values_per_token: int) -> list[slice]:
    step = max(_CHUNK_VALUES // values_per_token, 1)
    return [slice(first, min(first + step, tokens)) for first in range(0, tokens, step)]


@dataclass(frozen=True)
class Sample:
    """Some tokens and heads of one sequence. Rows with a NaN or infinity are zeroed."""

    before: Array  # [tokens, heads, channels]
    after: Array
    stored: tuple[Array, Array]  # values as the files have them, which show their precision
    sequence: int
    tokens: Array
    heads: Array
    relative_positions: Array  # less the start: [tokens], or [tokens, axes]
    non_finite_rows: int
    lenient: bool = False  # whether to allow for more noise than the lengths show

    @property
    def head_dim(self) -> int:
        return int(self.before.shape[2])

    @cached_property
    def precision(self) -> str:
        """The coarser of the two tensors' precisions."""
        return max(map(precision_of, self.stored), key=ROUNDING_ERROR.__getitem__)

    @cached_property
    def changed(self) -> Array:
        """Which values differ, apart from a cast."""
        before, after = (rounded(values, self.precision) for values in (self.before, self.after))
        return np.asarray(before != after)

    def part(self, tokens: Any, heads: Any) -> Sample:
        before, after = (x[tokens][:, heads] for x in (self.before, self.after))
        rows = replace(self, before=before, after=after, heads=self.heads[heads])
        positions = self.relative_positions[tokens]
        return replace(rows, tokens=self.tokens[tokens], relative_positions=positions)


@dataclass(frozen=True)
class Tensors:
    before: Array  # [sequences, tokens, heads, channels]
    after: Array
    positions: Array | None = None  # [sequences, tokens], or [sequences, tokens, axes]
    # Undoes what else lies between the tensors, such as a norm, so that only a rotation is left.
    undo: Callable[[Array, Array], tuple[Array, Array]] | None = None
    first_sampled: int = 0  # a token
    has_norm: bool = False  # whose fitted weights add errors that the pairs' lengths don't show

    @classmethod
    def of(cls, before: Array, after: Array, positions: Array | None) -> Tensors:
        """For positions of ``[axes, sequences, tokens]``. Axes that are all alike count as one."""
        if positions is None or not np.ptp(positions, axis=0).any():
            return cls(before, after, None if positions is None else positions[0])
        return cls(before, after, np.moveaxis(positions, 0, 2))

    @property
    def given_start(self) -> int | None:
        return None if self.positions is None else round(self.positions.flat[0])

    @property
    def axis_positions(self) -> Array | None:
        """Sequence 0's ``[tokens, axes]``, if several axes were given."""
        return None if self.positions is None or self.positions.ndim == 2 else self.positions[0]

    def wide_sample(self) -> Sample:
        """A leading run of tokens, then ever wider gaps, so that each stretch predicts the next."""
        count = self.before.shape[1] - self.first_sampled
        tokens = np.arange(count)
        if count > LEADING_TOKENS + 2 * _SPREAD_TOKENS:
            widening = np.geomspace(LEADING_TOKENS, count - 1, _SPREAD_TOKENS).round().astype(int)
            scattered = np.random.default_rng(0).integers(count, size=_SPREAD_TOKENS)
            tokens = np.unique(np.concatenate([tokens[:LEADING_TOKENS], widening, scattered]))
        return self.read(0, self.first_sampled + tokens, -(-self.before.shape[2] // MAX_HEADS))

    def sample(self) -> Sample:
        """Fewer heads. Unchanged rows are zeroed, so that a skipped part is no obstacle."""
        wide = self.wide_sample()
        rotated = np.asarray(wide.changed.any(axis=2))
        heads = np.flatnonzero(rotated.any(axis=0) | ~rotated.any())
        heads = heads[:: -(-len(heads) * wide.before[:, 0].size // _SAMPLE_VALUES)]
        rotated[0] |= len(rotated) < _FEW_TOKENS  # it may be at position 0, and can't be spared
        sample = wide.part(slice(None), heads)
        sample.before[~rotated[:, heads]] = sample.after[~rotated[:, heads]] = 0
        return replace(sample, lenient=self.has_norm)

    def chunks(self, dtype: Any = np.float64) -> Iterator[Sample]:
        sequences, tokens, heads, channels = self.before.shape
        for sequence in range(sequences):
            for chunk in token_chunks(tokens, heads * channels):
                yield self.read(sequence, chunk, dtype=dtype)

    def read(
        self, sequence: int, tokens: Any, head_step: int = 1, dtype: Any = np.float64
    ) -> Sample:
        """``tokens`` is a slice or an array of indices."""
        views = (x[sequence, :, ::head_step] for x in (self.before, self.after))
        if isinstance(tokens, slice):
            before, after = (load(x[tokens], dtype) for x in views)
            tokens = tokens.start + np.arange(len(before))
        else:
            before, after = (np.stack([load(x[token], dtype) for token in tokens]) for x in views)
        invalid = ~(np.isfinite(before) & np.isfinite(after)).all(axis=2)
        before[invalid] = after[invalid] = 0
        positions = tokens
        if self.positions is not None:
            positions = self.positions[sequence, tokens] - self.given_start
        stored, heads = (before, after), np.arange(0, self.before.shape[2], head_step)
        before, after = self.undo(*stored) if self.undo else stored
        return Sample(before, after, stored, sequence, tokens, heads, positions, int(invalid.sum()))
