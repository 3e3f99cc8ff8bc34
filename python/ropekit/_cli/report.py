"""A command's result, as text and as JSON."""

from __future__ import annotations

import errno
import io
import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TextIO

PASSED, MISMATCH, BAD_INPUT = 0, 1, 2


def printable(text: str) -> str:
    """Names come from users' files, and must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@dataclass
class Report:
    data: dict[str, Any]
    status: int = PASSED
    _lines: list[tuple[str, str, str]] = field(default_factory=list)  # label, text, style

    def say(self, text: str = "", style: str = "") -> None:
        self._lines.append(("", printable(text), style))

    def bullet(self, text: str) -> None:
        self._lines.append(("  - ", printable(text), ""))

    def table(self, rows: Sequence[Sequence[str]], header: bool = False) -> None:
        cells = [[printable(cell) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for number, (*first, last) in enumerate(cells):
            label = "".join(
                cell.ljust(width + 2) for cell, width in zip(first, widths, strict=False)
            )
            self._lines.append((f"  {label}", last, "bold" if header and number == 0 else ""))

    def print(self, as_json: bool) -> None:
        if as_json:
            print(json.dumps(_finite(self.data), indent=2))
        elif sys.stdout.isatty():
            self._print_styled()
        else:
            print("\n".join((label + text).rstrip() for label, text, _ in self._lines))

    def _print_styled(self) -> None:
        from rich.console import Console
        from rich.text import Text

        console = Console()
        for label, text, style in self._lines:
            for line in Text(text, style).wrap(console, max(console.width - len(label), 30)):
                line.rstrip()
                console.print(Text.assemble((label, style), line), soft_wrap=True)
                label = " " * len(label)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def printing_to(stream: TextIO) -> Iterator[None]:
    """A reader that has gone away, or a narrow encoding, must not change the exit status."""
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    try:
        yield
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Python flushes again at exit
        if error.errno not in (errno.EPIPE, errno.EBADF):
            raise


@contextmanager
def working(what: str) -> Iterator[None]:
    """Shows a spinner, if someone is watching."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(printable(what))):
        yield
