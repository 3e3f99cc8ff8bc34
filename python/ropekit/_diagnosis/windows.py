"""Which channels form pairs. Whatever its angles, a rotation keeps each pair's length."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import ropekit
from ropekit._diagnosis.numbers import TINY, Array
from ropekit._diagnosis.sample import Sample

_ROWS, _RANKING_ROWS = 1024, 64  # for finding windows, and for ranking them
_GAIN_FLOOR = 1e-7  # bounds the gain of exact data
_CLEAR_GAINS = (0.2, 0.6)  # shares of the best gain, at which a window may start
_MOVED_SHARE = 0.05  # of a channel's energy: a larger change means that it was moved
_MAX_PERMUTED_BLOCKS = 4
FAULTS = {
    "missing_minus": "rotate_half lacks its minus: both channels add their partner's share.",
    "overwritten_input": "A pair's first channel was overwritten before the second was computed.",
}


@dataclass(frozen=True)
class Window:
    pairing: str
    offset: int
    width: int
    blocks: int = 1
    fault: str | None = None  # one of FAULTS, if the formula is wrong

    @classmethod
    def of(cls, keywords: Mapping[str, Any], head_dim: int) -> Window:
        """The window that the keywords of a `Rope` name, in a head of this size."""
        offset, width = keywords["rotary_offset"], keywords["rotary_dim"] or head_dim
        offset += head_dim if offset < 0 else 0
        return cls(keywords["pairing"], offset, width, keywords["blocks"])

    @property
    def end(self) -> int:
        return self.offset + self.width

    @property
    def pairs(self) -> int:
        return self.width // 2

    @property
    def permutes(self) -> bool:
        return self.pairing == "interleaved_to_half"

    @property
    def block_width(self) -> int:
        return 2 if self.pairing == "interleaved" else self.width // self.blocks

    def resized(self, width: int) -> Window:
        """The same pairs, in more or fewer blocks."""
        blocks = 1 if self.pairing == "interleaved" else width // self.block_width
        return replace(self, width=width, blocks=blocks)

    def moved(self, offset: int) -> Window:
        return replace(self, offset=offset)

    def output_channels(self) -> Array:
        """``[2, pairs]``: each pair's first and second channel."""
        distance = self.block_width // 2
        block, pair = np.divmod(np.arange(self.pairs), distance)
        first = self.offset + block * self.block_width + pair
        return np.array([first, first + distance])

    def input_channels(self) -> Array:
        window = Window("interleaved", self.offset, self.width) if self.permutes else self
        return window.output_channels()

    def sin_factor(self, x: Array, y: Array) -> Array:
        """What sin multiplies, for the pairs ``x`` and their results ``y`` as complex numbers."""
        first = x.imag if self.fault == "missing_minus" else -x.imag
        return np.asarray(first + 1j * (y.real if self.fault == "overwritten_input" else x.real))

    def rotate(self, x: Array, cos: Array, sin: Array) -> Array:
        """The engine's result for ``[tokens, heads, channels]``, and then the fault."""
        y: Array = ropekit.apply(x, cos=cos, sin=sin, layout="thd", **self.keywords())
        first, second = self.output_channels()
        if self.fault == "missing_minus":
            y[..., first] += 2 * x[..., second] * sin[:, None]
        elif self.fault:
            y[..., second] += (y[..., first] - x[..., first]) * sin[:, None]
        return y

    def pair_sums(self, x: Array, own: Array, partner: Array) -> Array:
        """``own * x + partner * (its partner)``, with factors per pair. The engine does it fast."""
        own, partner = self.per_channel(own), self.per_channel(partner)
        partner[:, self.moved(0).output_channels()[0]] *= -1
        return replace(self, fault=None).rotate(x, own, partner)

    def per_channel(self, table: Array) -> Array:
        """A table with one value per pair, spread over the pair's two channels."""
        if table.shape[1] == self.width:
            return table.copy()
        channels = self.moved(0).output_channels().ravel()
        return table.take(channels.argsort() % self.pairs, axis=1)

    def keywords(self) -> dict[str, Any]:
        return {
            "pairing": self.pairing,
            "rotary_dim": self.width,
            "rotary_offset": self.offset,
            "blocks": self.blocks,
        }


def as_complex(sample: Sample, window: Window) -> tuple[Array, Array]:
    """Before and after as complex numbers, ``[tokens, heads, pairs]``."""
    x = [sample.before[..., channels] for channels in window.input_channels()]
    y = [sample.after[..., channels] for channels in window.output_channels()]
    return x[0] + 1j * x[1], y[0] + 1j * y[1]


def usual_windows(head_dim: int) -> list[Window]:
    """Those that models have, for data in which lengths don't show the pairs."""
    whole = head_dim // 2 * 2
    widths = {whole, whole // 4 * 2, whole // 8 * 2, *range(16, whole, 16)} - {0, 2}
    halves = [Window("half", at, x) for x in sorted(widths) for at in {0, head_dim - x}]
    return [Window("interleaved", 0, whole), *halves]


def likely_windows(sample: Sample) -> list[Window]:
    """Best first. Those that rotate channels in place are as wide as the head allows."""
    before, after = (x.reshape(-1, sample.head_dim) for x in (sample.before, sample.after))
    rows = np.unique(np.linspace(0, len(before) - 1, _ROWS).astype(int))
    # One token with huge activations must not outvote the rest.
    size = np.linalg.norm(np.hstack([before[rows], after[rows]]), axis=1, keepdims=True) + TINY
    before, after = before[rows] / size, after[rows] / size
    gains = _gains(before**2, after**2)
    misfit = partial(_length_change, before, after)
    permuting = sorted(_permuting_windows(before, after), key=misfit)[:1]
    return sorted(_with_later_starts(_best_in_place(gains), gains) + permuting, key=misfit)


def _gains(before: Array, after: Array) -> Array:
    """``[i, j]``: the log of how much better two channels keep their energy together than apart."""

    def apart(products: Array) -> Array:
        return np.asarray(np.diag(products)[:, None] + np.diag(products))

    xx, xy, yy = before.T @ before, before.T @ after, after.T @ after
    x, y = before.sum(axis=0), after.sum(axis=0)
    scale = (y[:, None] + y) / np.maximum(x[:, None] + x, 1e-60)
    alone = np.maximum(apart(yy) - 2 * scale * apart(xy) + scale**2 * apart(xx), 0)
    together = np.maximum(alone + 2 * (yy - scale * (xy + xy.T) + scale**2 * xx), 0)
    floor = _GAIN_FLOOR * apart(yy) + TINY
    return np.asarray(np.log((alone + floor) / (together + floor)))


def _best_in_place(gains: Array) -> Window:
    channels = len(gains)
    best = -np.inf, Window("interleaved", 0, 2)
    for distance in range(1, channels // 2 + 1):
        block = 2 * distance
        # The gain of one block at each offset, then of all the blocks that fit behind it.
        single = np.convolve(np.diagonal(gains, distance), np.ones(distance), "valid")
        totals = np.bincount(np.arange(len(single)) % block, single)
        offset = int(totals.argmax())
        if totals[offset] > best[0]:
            one_block = Window("half" if distance > 1 else "interleaved", offset, block)
            best = totals[offset], one_block.resized((channels - offset) // block * block)
    return best[1]


def _with_later_starts(window: Window, gains: Array) -> list[Window]:
    """Pairs that hardly rotate gain nothing, so the best sum may start too early."""
    firsts, seconds = window.output_channels()
    own, block = gains[firsts, seconds], window.block_width
    starts = dict.fromkeys(int(firsts[(own >= x * own.max()).argmax()]) for x in _CLEAR_GAINS)
    later = [x for x in starts if (x - window.offset) % block and x + block <= len(gains)]
    return [window, *(window.resized((len(gains) - x) // block * block).moved(x) for x in later)]


def _permuting_windows(before: Array, after: Array) -> list[Window]:
    """All of such a window's channels move, except its first and its last."""
    change = ((after - before) ** 2).sum(axis=0)
    moved = np.flatnonzero(change > _MOVED_SHARE * (after**2 + before**2).sum(axis=0))
    if len(moved) == 0:
        return []
    first, end, channels = int(moved[0]), int(moved[-1]) + 1, before.shape[1]
    starts = {0, first, max(first - 1, 0), max(first - 2, 0)}
    ends = {channels, end, min(end + 1, channels), min(end + 2, channels)}
    return [
        Window("interleaved_to_half", start, stop - start, blocks)
        for start in sorted(starts)
        for stop in sorted(ends)
        for blocks in range(1, _MAX_PERMUTED_BLOCKS + 1)
        if (stop - start) % (2 * blocks) == 0 and stop - start > 2 * blocks
    ]


def _length_change(before: Array, after: Array, window: Window) -> float:
    """The mean relative change of what the window would keep, after each pair's own scaling."""
    every = -(-len(before) // _RANKING_ROWS)
    before, after = before[::every], after[::every]
    inputs, outputs = window.input_channels(), window.output_channels()
    x, y = np.abs(before), np.abs(after)
    x[:, outputs] = np.linalg.norm(before[:, inputs], axis=1, keepdims=True)
    y[:, outputs] = np.linalg.norm(after[:, outputs], axis=1, keepdims=True)
    x, y = (lengths / (np.linalg.norm(lengths, axis=0) + TINY) for lengths in (x, y))
    return float(np.linalg.norm(x - y, axis=0).mean())
