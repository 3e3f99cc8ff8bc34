"""Compares a dump's output with ropekit's, a chunk of tokens at a time.

Two rules must hold. The whole tensor's relative error is below the tolerance. And no value, row or
pair is further off than rounding explains, which the first rule would average away.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import ropekit
from ropekit._cli.devices import Device
from ropekit._cli.dump import Dump
from ropekit._diagnosis.confirm import ErrorMap
from ropekit._diagnosis.numbers import ROUNDING_ERROR, Array, format_ranges, wrap
from ropekit._diagnosis.sample import load, token_chunks

DEFAULT_TOLERANCE = 0.01
# Errors are counted in units: bfloat16's rounding error on |x cos| + |partner sin|. The input, two
# tables, a product and two results make six roundings at the worst, and about one in the mean.
UNIT = ROUNDING_ERROR["bfloat16"]
_MAX_UNITS, _MAX_RMS_UNITS = 7, 3
MIN_ANGLE_ERROR = 2.0**-14  # radians, for approximate sines and cosines
_MIN_ERROR = 2.0**-24  # the spacing of float16's smallest values
_ORDINARY_LENGTH = 1 << 17  # up to which float32 angles pass
_FIRST_VALUES = 4
_QUICK_TOKENS = 16

Tables = Callable[[Array, Array], tuple[Array, Array]]


def columns(channels: Array) -> Tables:
    return lambda cos, sin: (cos[:, channels], sin[:, channels])


def float32_angle_error(positions: Array | int, inv_freq: Array) -> Array:
    """A bound, also for ggml, which multiplies up each pair's angle from the last one's."""
    return np.asarray(
        2e-7 * abs(positions * inv_freq) * (1 + 2 * abs(np.log(abs(inv_freq) + 1e-30)))
    )


@dataclass(frozen=True)
class Chunk:
    tokens: slice
    normed: Array
    roped: Array
    cos: Array
    sin: Array
    ours: Array


def chunks(
    dump: Dump, name: str, device: Device, tables: Tables | None = None, first: int = 0
) -> Iterator[Chunk]:
    """``tables`` changes cos and sin before they are used."""
    files = dump.normed[name], dump.roped[name], dump.cos, dump.sin
    for part in token_chunks(len(dump.cos) - first, files[0][0].size):
        tokens = slice(first + part.start, first + part.stop)
        normed, roped, cos, sin = (load(x[tokens], x.dtype) for x in files)
        cos, sin = map(np.ascontiguousarray, tables(cos, sin)) if tables else (cos, sin)
        x, on_device = device.put(normed), {"cos": device.put(cos), "sin": device.put(sin)}
        ours = ropekit.apply(x, **on_device, layout="thd", **dump.settings.window.keywords())
        yield Chunk(tokens, normed, roped, cos, sin, device.get(ours))


class Comparison:
    """Of q or of k."""

    def __init__(self, dump: Dump, name: str, tolerance: float) -> None:
        tokens, heads, channels = self.shape = dump.normed[name].shape
        self.window, self.tolerance = dump.settings.window, tolerance
        self.error_map = ErrorMap(tokens, channels)
        self.wrong_tokens, self.wrong_heads = np.zeros(tokens, bool), np.zeros(heads, bool)
        self.wrong_channels = np.zeros(channels, bool)
        self.wrong_values = 0
        self.largest_error, self.worst = -1.0, [0, 0, 0]
        self.first_values: list[list[float]] = []  # ours and the dump's
        self.has_input = False
        self.zero_table_token: int | None = None  # the first whose tables erase an input
        self._squared_error = self._squared_size = 0.0
        self._squared_units, self._rows = np.zeros(channels), 0

    @np.errstate(all="ignore")
    def add(self, chunk: Chunk) -> None:
        wide = np.result_type(chunk.ours, np.float32)
        x, ours, theirs = (
            values.astype(wide) for values in (chunk.normed, chunk.ours, chunk.roped)
        )
        errors, tokens = abs(ours - theirs), np.arange(chunk.tokens.start, chunk.tokens.stop)
        self._squared_error += float(np.square(errors, dtype=np.float64).sum())
        self._squared_size += float(np.square(theirs, dtype=np.float64).sum())
        self.error_map.add(tokens, errors)
        token, head, channel = np.unravel_index(errors.argmax(), errors.shape)  # NaN is the largest
        if not (errors[token, head, channel] <= self.largest_error or np.isnan(self.largest_error)):
            self.largest_error = float(errors[token, head, channel])
            self.worst = [int(tokens[token]), int(head), int(channel)]
        self.first_values = self.first_values or [
            y[0, 0, :_FIRST_VALUES].tolist() for y in (ours, theirs)
        ]

        has_input = x.any(axis=(1, 2))
        self.has_input |= bool(has_input.any())
        erased = has_input & ~(chunk.cos.any(axis=1) | chunk.sin.any(axis=1))
        if erased.any() and self.zero_table_token is None:
            self.zero_table_token = int(tokens[erased.argmax()])

        squares = (errors / self._unit(x, chunk.cos.astype(wide), chunk.sin.astype(wide))) ** 2
        self._squared_units += squares.sum(axis=(0, 1))
        self._rows += x.shape[0] * x.shape[1]
        wrong = ~(squares < _MAX_UNITS**2)
        wrong_rows = wrong.any(axis=2) | _is_beyond_rounding(squares.mean(axis=2), x.shape[2])
        self.wrong_values += int(np.count_nonzero(wrong))
        self.wrong_tokens[tokens] = wrong_rows.any(axis=1)
        self.wrong_heads |= wrong_rows.any(axis=0)
        self.wrong_channels |= wrong.any(axis=(0, 1))

    def _unit(self, x: Array, cos: Array, sin: Array) -> Array:
        """Each value's unit of error. A looser tolerance widens it, and adds a share of the row."""
        cos, sin = self.window.per_channel(cos), self.window.per_channel(sin)
        angle_errors = float32_angle_error(
            _ORDINARY_LENGTH, _frequency_bounds(np.arctan2(sin, cos))
        )
        slack = np.hypot(cos, sin) * (angle_errors + MIN_ANGLE_ERROR) / (_MAX_RMS_UNITS * UNIT)
        unit = UNIT * self.window.pair_sums(abs(x), abs(cos) + slack, abs(sin) + slack) + _MIN_ERROR
        if self.tolerance <= DEFAULT_TOLERANCE:
            return np.asarray(unit)
        row_rms = np.sqrt((x * x).mean(axis=2, keepdims=True))
        extra = self.tolerance - DEFAULT_TOLERANCE
        return np.asarray(unit * (self.tolerance / DEFAULT_TOLERANCE) + extra * row_rms)

    @property
    def relative_error(self) -> float:
        return float(self._squared_error**0.5 / (self._squared_size**0.5 + 1e-10))

    @property
    def wrong_pairs(self) -> Array:
        channels = self.window.output_channels()
        mean_squares = self._squared_units[channels].mean(axis=0) / self._rows
        on_average = _is_beyond_rounding(mean_squares, self._rows)
        return np.asarray(on_average | self.wrong_channels[channels].any(axis=0))

    @property
    def agrees(self) -> bool:
        is_beyond_rounding = self.wrong_tokens.any() or self.wrong_pairs.any()
        return self.relative_error < self.tolerance and not is_beyond_rounding

    @property
    def passed(self) -> bool:
        """Zeros agree under any rotation, and so show nothing."""
        return self.agrees and self.has_input and self.zero_table_token is None

    def where(self) -> str:
        """Such as "tokens 3 and heads 2", or nothing if the error is everywhere."""
        masks = self.wrong_tokens, self.wrong_heads, self.wrong_channels
        places = [
            f"{axis} {format_ranges(np.flatnonzero(mask))}"
            for axis, mask in zip(("tokens", "heads", "channels"), masks, strict=True)
            if 0 < mask.sum() < len(mask)
        ]
        if not places and 0 < self.wrong_pairs.sum() < self.window.pairs:
            return f"pairs {format_ranges(np.flatnonzero(self.wrong_pairs))}"
        return " and ".join(places)

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "heads": self.shape[1],
            "relative_error": self.relative_error,
            "max_abs_error": self.largest_error,
            "worst": dict(zip(("token", "head", "channel"), self.worst, strict=True)),
            "tokens_beyond_rounding": int(self.wrong_tokens.sum()),
            "pairs_beyond_rounding": int(self.wrong_pairs.sum()),
            "first_values": self.first_values[0],
            "first_values_in_dump": self.first_values[1],
        }


def _is_beyond_rounding(mean_squares: Array, count: int) -> Array:
    """The limit on the root mean square falls from that of one value, as more are averaged."""
    return np.asarray(
        mean_squares > (_MAX_RMS_UNITS + (_MAX_UNITS - _MAX_RMS_UNITS) / count**0.5) ** 2
    )


def _frequency_bounds(angles: Array) -> Array:
    """About each channel's frequency, or more: the mean change of its angle between tokens.

    Where there is none, as with one token, the largest angle of the table stands in.
    """
    changes = abs(wrap(np.diff(angles, axis=0)))
    count = np.count_nonzero(changes, axis=0)
    means = changes.sum(axis=0) / np.maximum(count, 1)
    return np.asarray(np.minimum(np.where(count, means, abs(angles).max()), 1))


def agrees(dump: Dump, name: str, tolerance: float, tables: Tables | None = None) -> bool:
    """For trying other readings of a dump. Its last tokens rule out most, and all confirm one."""
    for first in (max(len(dump.cos) - _QUICK_TOKENS, 0), 0):
        comparison = Comparison(dump, name, tolerance)
        for chunk in chunks(dump, name, Device("cpu"), tables, first):
            comparison.add(chunk)
            if comparison.wrong_values:
                return False
        if not comparison.agrees:
            return False
    return True
