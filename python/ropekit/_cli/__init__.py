"""The `ropekit` command. Each subcommand is a module whose `run` returns a `Report`."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Sequence

from ropekit._cli.arguments import parser
from ropekit._cli.report import BAD_INPUT, printable, printing_to

_INTERRUPTED = 130  # as a shell reports SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    try:
        report = importlib.import_module(f"{__name__}.{arguments.command}").run(arguments)
        if sys.stdout is not None:
            with printing_to(sys.stdout):
                report.print(as_json=arguments.json)
        return int(report.status)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:  # Python's own status for it is 1, which would mean a mismatch
        message = "out of memory" if isinstance(error, MemoryError) else str(error) or repr(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        if sys.stderr is not None:
            with contextlib.suppress(OSError), printing_to(sys.stderr):
                print(f"ropekit {arguments.command}: {printable(message)}", file=sys.stderr)
        return BAD_INPUT
