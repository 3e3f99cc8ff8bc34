"""The commands, their flags and their help."""

from __future__ import annotations

import argparse
import math
import re
import sys
from pathlib import Path
from typing import Any

import ropekit
from ropekit._cli.choices import DTYPES, FILE_LAYOUTS, LAYOUTS, PAIRINGS

_FILES = "Tensors are .npy, .npz or .safetensors files (FILE:NAME picks one), or raw bytes."
_STATUS = "Exit status: 0 for a pass or an explanation, 1 for a mismatch or none, 2 for bad input."


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**62:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, but got {text!r}")
    return int(text)


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number, but got {text!r}")


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x]\s*|\s+", text.strip("[](), "))
    if sizes.count("-1") > 1 or not all(re.fullmatch(r"-1|[1-9][0-9]*", size) for size in sizes):
        raise argparse.ArgumentTypeError(
            f"must be like 64,8,128 with one -1 at most, but got {text!r}"
        )
    return tuple(map(int, sizes))


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or cuda:N, but got {text!r}")
    return text


class _Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """argparse takes a value such as -1,32,128 for a flag, unless "=" joins it to its own."""
        words: list[str] = []
        for word in sys.argv[1:] if args is None else args:
            if words[-1:] in (["--shape"], ["--positions"]) and re.match(r"-[0-9]", word):
                words[-1] += f"={word}"
            else:
                words.append(word)
        return super().parse_known_args(words, namespace)


def _command(commands: Any, name: str, summary: str, example: str, details: str = "") -> Any:
    command = commands.add_parser(
        name,
        help=summary,
        description=f"{summary}\n{details}",
        epilog=f"example:\n  ropekit {name} {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_argument("--json", action="store_true", help="print the result as JSON")
    return command


def _tensor_flags(command: Any) -> None:
    add = command.add_argument
    add("--layout", choices=FILE_LAYOUTS, help="the order of the axes (default: thd)")
    add("--shape", type=_shape, help="of raw files, such as 64,-1,128")
    add(
        "--dtype",
        choices=DTYPES,
        help="of raw files (default: bfloat16, if --shape has no -1), or of integers' bits",
    )
    add("--head-dim", type=_count, help="the head size, which also splits [tokens, hidden] input")
    _model_flags(command)


def _model_flags(command: Any) -> None:
    add = command.add_argument
    add(
        "--positions",
        help="a .npy, .npz, .safetensors or text file, a list such as 0,1,2,0,1, or the first one",
    )
    add("--config", help="the model's config.json, its folder, or a GGUF file")
    add("--layer-type", help="such as sliding_attention, where the config has several")


def _seq_len_flag(command: Any) -> None:
    command.add_argument(
        "--seq-len", type=_count, help="for dynamic NTK and LongRoPE (default: last position + 1)"
    )


def _window_flags(command: Any) -> None:
    add = command.add_argument
    add("--pairing", choices=PAIRINGS, help="which channels form pairs (default: half)")
    add("--rotary-dim", type=_count, help="how many channels turn (default: all)")
    add("--rotary-offset", type=int, help="the first channel that turns (default: 0)")
    add("--blocks", type=_count, help="pairs form inside each of this many blocks (default: 1)")


def _plot_flag(command: Any, what: str) -> None:
    command.add_argument(
        "--plot", type=Path, metavar="FILE", help=f"draw {what} (.png, .svg, .pdf)"
    )


def _device_flag(command: Any) -> None:
    command.add_argument(
        "--device", type=_device, default="cpu", help="cpu, or cuda with PyTorch or CuPy"
    )


def parser() -> argparse.ArgumentParser:
    root = _Parser(
        prog="ropekit",
        description="Check a port's RoPE, and explain why it differs.",
        epilog=_STATUS,
    )
    root.add_argument("--version", action="version", version=f"ropekit {ropekit.__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    check = _command(
        commands,
        "check",
        "Check a dump of one layer, and find the cause of a mismatch.",
        "dump/ --head-dim 64 --plot error.png",
        "DIR holds q_normed.bin, q_roped.bin, k_normed.bin, k_roped.bin, cos.bin and sin.bin.\n"
        "With --config, the tables are checked against the model too.",
    )
    check.add_argument("folder", type=Path, metavar="DIR")
    check.add_argument("--head-dim", type=_count, help="the head size (default: 128)")
    _window_flags(check)
    check.add_argument("--layout", choices=LAYOUTS, help="the order of the axes (default: bshd)")
    check.add_argument("--dtype", choices=DTYPES, help="of all six files (default: bfloat16)")
    check.add_argument(
        "--tolerance", type=_positive, default=1e-2, help="relative, in L2 (default: 0.01)"
    )
    _model_flags(check)
    _seq_len_flag(check)
    _device_flag(check)
    _plot_flag(check, "the error by token and channel")

    diagnose = _command(
        commands,
        "diagnose",
        "Find the RoPE that turns one tensor into another.",
        "before.npy dump.safetensors:q_roped --config config.json",
        _FILES,
    )
    diagnose.add_argument("before", metavar="BEFORE")
    diagnose.add_argument("after", metavar="AFTER")
    _tensor_flags(diagnose)
    diagnose.add_argument(
        "--pairing", choices=PAIRINGS, help="the config's, for a model type that is not known"
    )
    _plot_flag(diagnose, "the frequencies, or the error if nothing fits")

    inspect = _command(commands, "inspect", "Describe a model's RoPE.", "Qwen3-8B/config.json")
    inspect.add_argument(
        "config", metavar="CONFIG", help="a config.json, its folder, or a GGUF file"
    )
    inspect.add_argument("--pairing", choices=PAIRINGS, help="for a model type that is not known")
    _plot_flag(inspect, "the wavelength of each pair")

    apply = _command(
        commands,
        "apply",
        "Rotate tensors in files, to make reference data.",
        "q.npy k.npy --config config.json --positions 100 --dump dump/",
        f"{_FILES}\nFlags replace what a config says.",
    )
    apply.add_argument("q", metavar="Q")
    apply.add_argument("k", metavar="K", nargs="?")
    target = apply.add_mutually_exclusive_group(required=True)
    target.add_argument(
        "-o", "--output", type=Path, help="a file; .npz or .safetensors for q and k"
    )
    target.add_argument(
        "--dump", type=Path, metavar="DIR", help="write a bfloat16 dump for `check`"
    )
    apply.add_argument(
        "--force", action="store_true", help="let --dump replace files that it did not write"
    )
    _tensor_flags(apply)
    _window_flags(apply)
    apply.add_argument(
        "--theta", type=_positive, help="the base of the frequencies (default: 10000)"
    )
    apply.add_argument("--scaling", help="""JSON, such as '{"rope_type": "linear", "factor": 4}'""")
    _seq_len_flag(apply)

    bench = _command(
        commands, "bench", "Time ropekit against a plain copy.", "--dtype float32 --threads 1"
    )
    bench.add_argument(
        "--tokens", type=_count, nargs="+", default=[1, 64, 4096], help="(default: 1 64 4096)"
    )
    bench.add_argument("--dtype", choices=DTYPES, default="bfloat16", help="(default: bfloat16)")
    bench.add_argument("--threads", type=_count, help="CPU threads (default: all)")
    _device_flag(bench)

    _command(commands, "info", "Show what was compiled, and what will run here.", "--json")
    return root
