"""The `ropekit` command. Each subcommand is a module whose `run` returns a `Report`."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence

from ropekit._cli.arguments import parser
from ropekit._cli.report import BAD_INPUT, printable


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    command = importlib.import_module(f"{__name__}.{arguments.command}")
    try:
        report = command.run(arguments)
        report.print(as_json=arguments.json)
        return int(report.status)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (OSError, ValueError, TypeError, IndexError, RuntimeError, MemoryError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        print(f"ropekit {arguments.command}: {printable(message)}", file=sys.stderr)
        return BAD_INPUT
