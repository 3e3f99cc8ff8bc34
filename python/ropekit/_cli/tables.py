"""Checks a dump's cos and sin themselves: against a config, and for what they are able to test."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

import ropekit
from ropekit._cli.comparison import DEFAULT_TOLERANCE, MIN_ANGLE_ERROR, UNIT, float32_angle_error
from ropekit._cli.dump import Dump
from ropekit._diagnosis.numbers import Array, format_ranges
from ropekit._diagnosis.positions import token_positions
from ropekit._diagnosis.result import LONG_CONTEXT, Finding, amplitude_of
from ropekit._diagnosis.sample import load, token_chunks

_MAX_TABLE_UNITS = 4  # for truncating cos and sin, and again once they have an amplitude
_MIN_TESTED_ANGLE = (
    0.02  # radians. Below it, a frequency that is a tenth off hides in the rounding.
)
_COST_PER_VALUE = 4  # tables are compared in float64, in smaller chunks than tensors


def _chunks(dump: Dump) -> Iterator[tuple[slice, Array]]:
    """``cos + 1j * sin``, as ``[2, tokens, pairs]`` for the two channels of each pair."""
    channels = dump.settings.window.moved(0).output_channels()
    for tokens in token_chunks(len(dump.cos), _COST_PER_VALUE * channels.size):
        with np.errstate(invalid="ignore"):
            table = load(dump.cos[tokens]) + 1j * load(dump.sin[tokens])
        yield tokens, table[:, channels].swapaxes(0, 1)


def early_positions(dump: Dump) -> list[Finding]:
    largest = np.max([abs(np.angle(table)).max(axis=(0, 1)) for _, table in _chunks(dump)], axis=0)
    slow = np.flatnonzero(largest < _MIN_TESTED_ANGLE)
    message = (
        f"The positions are too early to test the frequencies of pairs {format_ranges(slow)}, "
        f"which turn by less than {_MIN_TESTED_ANGLE} radians."
    )
    return [Finding("early_positions", message)] if len(slow) else []


def against_config(
    dump: Dump, model: ropekit.Rope, given: Array | None, seq_len: int | None, tolerance: float
) -> tuple[str | None, Array]:
    """How the tables differ from the model's, if at all, and their ``[axes, tokens]`` positions."""
    if given is not None:
        length = seq_len or max(int(np.ceil(given.max())) + 1, 1)
        return _difference(dump, model, given, length, tolerance), given
    # Dynamic NTK and LongRoPE choose their frequencies by a length that is not known yet.
    lengths = [seq_len] if seq_len else [len(dump.cos), LONG_CONTEXT]
    for length in {model.frequencies(n).tobytes(): n for n in lengths}.values():
        positions = _read_positions(dump, model.frequencies(length), model.axes)
        longest = seq_len or max(int(np.ceil(positions.max())) + 1, 1)
        if not (difference := _difference(dump, model, positions, longest, tolerance)):
            break
    if difference or not are_alike(positions):
        return difference, positions
    counted = positions[model.axes[0] if model.axes else 0]  # the fastest pair's are the exactest
    steps = np.diff(counted)
    if (counted % 1).any() or (steps > 1).any() or 2 * (steps == 1).sum() < len(steps):
        begin = ", ".join(f"{x:.6g}" for x in counted[:4])
        return f"Their positions don't count up by one. They begin {begin}.", positions
    return None, positions


def are_alike(positions: Array) -> bool:
    """Whether all axes hold the same positions, as they do for text."""
    return bool((abs(positions - positions[0]) < 0.5).all())


def _read_positions(dump: Dump, inv_freq: Array, axes: tuple[int, ...] | None) -> Array:
    axis_of_pair = np.array(axes or [0] * len(inv_freq))
    positions = np.zeros((axis_of_pair.max() + 1, len(dump.cos)))
    for tokens, table in _chunks(dump):
        angles = np.nan_to_num(np.angle(table[0]))
        variances = (UNIT * np.sin(2 * angles) / 2) ** 2 + MIN_ANGLE_ERROR**2
        for axis, x in enumerate(axis_of_pair == np.arange(len(positions))[:, None]):
            found = token_positions(angles[:, x], variances[:, x], inv_freq[x], 0 * inv_freq[x])
            positions[axis, tokens] = np.nan_to_num(found)
    return positions


def _difference(
    dump: Dump, model: ropekit.Rope, positions: Array, seq_len: int, tolerance: float
) -> str | None:
    inv_freq, amplitude = model.frequencies(seq_len), amplitude_of(model, seq_len)
    axis_of_pair = np.minimum(model.axes or [0] * len(inv_freq), len(positions) - 1)
    looser = max(tolerance / DEFAULT_TOLERANCE, 1)
    wrong_tokens, wrong_pairs = np.zeros(len(dump.cos), bool), np.zeros(len(inv_freq), bool)
    for tokens, table in _chunks(dump):
        own = positions[axis_of_pair, tokens].T
        expected = np.exp(1j * own * inv_freq)
        slack = float32_angle_error(own, inv_freq) + 2 * MIN_ANGLE_ERROR
        for part in (np.real, np.imag):
            allowed = looser * (_MAX_TABLE_UNITS * UNIT * abs(part(expected)) + slack)
            wrong = ~(abs(part(table) / amplitude - part(expected)) <= allowed).all(axis=0)
            wrong_tokens[tokens] |= wrong.any(axis=1)
            wrong_pairs |= wrong.any(axis=0)
    if not wrong_tokens.any():
        return None
    tokens_listed, pairs = (format_ranges(np.flatnonzero(x)) for x in (wrong_tokens, wrong_pairs))
    return f"They differ in tokens {tokens_listed} and pairs {pairs}."
