"""The benchmark's command line."""

import argparse
import signal
import sys
from fnmatch import fnmatch
from pathlib import Path

from bench import machine, runner, tables
from bench.cases import CASES, cases_on
from bench.implementations import IMPLEMENTATIONS
from bench.records import Results


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Times ropekit beside the memory ceiling and every peer that is installed.",
        epilog="example: python -m bench --device cuda --group decode --impl ropekit liger",
    )
    add = parser.add_argument
    add("--device", nargs="+", choices=["cuda", "cpu"], help="default: all that are present")
    add("--group", nargs="+", choices=sorted({case.group for case in CASES}))
    add("--case", nargs="+", default=["*"], metavar="PATTERN", help="such as 'qwen3-*'")
    add("--impl", nargs="+", choices=list(IMPLEMENTATIONS), default=list(IMPLEMENTATIONS))
    add("--out", type=Path, default=Path("build/bench"), help="gets DEVICE.json and DEVICE.log")
    add("--time-limit", type=float, default=3600, metavar="SECONDS", help="for each device")
    commands = parser.add_subparsers(dest="command", title="instead of a run")
    commands.add_parser("list", help="name the cases")
    show = commands.add_parser("show", help="print the tables of saved results")
    show.add_argument("results", nargs="+", type=Path)
    chart = commands.add_parser("chart", help="draw the docs' chart from a GPU's saved results")
    chart.add_argument("results", type=Path)
    chart.add_argument("--to", type=Path, default=Path("docs/speed.svg"), help=".svg or .png")
    return parser


def _run(options: argparse.Namespace) -> int:
    selected = {
        device: [
            case
            for case in cases_on(device).values()
            if not options.group or case.group in options.group
            if any(fnmatch(case.name, pattern) for pattern in options.case)
            if any(IMPLEMENTATIONS[name].takes(case) for name in options.impl)
        ]
        for device in options.device or (["cuda", "cpu"] if machine.gpu() else ["cpu"])
    }
    if not any(selected.values()):
        sys.exit("no case matches these filters; `python -m bench list` names the cases")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are stopped
    options.out.mkdir(parents=True, exist_ok=True)
    sound = True
    for device, cases in selected.items():
        if cases:
            path = options.out / f"{device}.json"
            print(f"{len(cases)} cases on {device}; results go to {path}", file=sys.stderr)
            runner.run(device, cases, options.impl, path, options.time_limit)
            results = Results.load(path)
            print(tables.render(results), flush=True)
            own = (r for r in results.records if not IMPLEMENTATIONS[r.implementation].is_peer)
            sound &= all(record.status in ("ok", "unsupported") for record in own)
    return 0 if sound else 1


def main(arguments: list[str] | None = None) -> int:
    """Returns 1 if a call of ropekit's was wrong or did not run. A missed target is only shown."""
    options = _parser().parse_args(arguments)
    if options.command is None:
        return _run(options)
    if options.command == "list":
        print("\n".join(f"{case.device:5}{case.group:16}{case.name}" for case in CASES))
        return 0
    if options.command == "chart":
        from bench.chart import draw

        draw(Results.load(options.results), options.to)
        return 0
    for results in map(Results.load, options.results):
        print(tables.render(results))
    return 0


if __name__ == "__main__":
    sys.exit(main())
