"""The pictures behind --plot."""

from __future__ import annotations

import importlib
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ropekit._cli import writing
from ropekit._cli.report import printable

if TYPE_CHECKING:
    from ropekit._diagnosis.confirm import ErrorMap
    from ropekit._diagnosis.numbers import Array
    from ropekit._diagnosis.result import Diagnosis


@contextmanager
def _panels(path: Path, count: int) -> Iterator[Any]:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, but got {path}")
    try:
        figures = importlib.import_module("matplotlib.figure")
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install 'ropekit[plot]'") from None
    figure = figures.Figure(figsize=(8, 2 + 2 * count), dpi=110, layout="constrained")
    yield figure.subplots(count, sharex=True, squeeze=False)[:, 0]
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower())
    writing.write({path: [picture.getvalue()]})


def errors(path: Path, maps: Mapping[str, ErrorMap]) -> None:
    with _panels(path, len(maps)) as panels:
        for panel, (name, error_map) in zip(panels, maps.items(), strict=True):
            rows, tokens, channels = error_map.rows, error_map.tokens, error_map.rows.shape[1]
            extent = (-0.5, channels - 0.5, tokens - 0.5, -0.5)
            top = float(rows[np.isfinite(rows)].max(initial=0)) or 1
            image = panel.imshow(
                rows, aspect="auto", interpolation="nearest", extent=extent, vmin=0, vmax=top
            )
            image.set_cmap(image.get_cmap().with_extremes(bad="red"))
            nan = "" if np.isfinite(rows).all() else " (red: NaN or infinity)"
            panel.set(title=f"Largest error over the heads: {name}{nan}", ylabel="token")
            panel.yaxis.get_major_locator().set_params(integer=True)
            panel.figure.colorbar(image, ax=panel)
        panels[-1].set_xlabel("channel")


def frequencies(path: Path, found: Diagnosis, config: Diagnosis | None) -> None:
    def positive(values: Sequence[float | None] | None) -> Array:
        return np.array([value or np.nan for value in values or []])

    measured = positive(found.measured_frequencies)
    expected = positive((config or found).frequencies)
    source = "the config" if config else "the answer"
    with _panels(path, 2) as (top, bottom):
        top.set(title="Frequency of each pair", ylabel="radians per position")
        bottom.set(xlabel="pair", ylabel=f"measured / {source}")
        if len(expected):
            top.semilogy(expected, color="C1", label=f"expected from {source}")
        if not len(measured):
            bottom.text(
                0.5, 0.5, "no frequencies were found", ha="center", transform=bottom.transAxes
            )
        else:
            top.semilogy(measured, ".", color="C0", label="measured")
            shared = min(len(measured), len(expected))
            bottom.axhline(1, color="C1")
            bottom.plot(measured[:shared] / expected[:shared], ".", color="C0")
            low, high = bottom.get_ylim()
            bottom.set_ylim(max(min(low, 0.9), 0), max(high, 1.1))
        if len(expected):
            top.legend()


def wavelengths(path: Path, layer_types: Mapping[str, Sequence[float]]) -> None:
    with _panels(path, 1) as (panel,):
        lines = [panel.semilogy(lengths, ".-")[0] for lengths in layer_types.values()]
        panel.set(title="Wavelength of each pair", xlabel="pair", ylabel="positions per revolution")
        panel.grid(alpha=0.3)
        for text in panel.legend(lines, list(map(printable, layer_types))).get_texts():
            text.set_parse_math(False)
