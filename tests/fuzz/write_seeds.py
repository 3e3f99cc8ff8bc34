"""Runs the config tests, and keeps each config that they read as a seed for the fuzzer."""

import hashlib
import re
import sys
from pathlib import Path

import pytest

from ropekit import _core


def main(corpus, dictionary):
    read = _core.Rope.from_config

    def read_and_keep(source, is_path, overrides, layer_type):
        if not is_path:
            seed = b"\0".join(
                [source, overrides.encode(), *([layer_type.encode()] if layer_type else [])]
            )
            (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
        return read(source, is_path, overrides, layer_type)

    corpus.mkdir(parents=True, exist_ok=True)
    _core.Rope.from_config = staticmethod(read_and_keep)
    status = pytest.main(
        [
            "-q",
            *map(str, Path("tests/python").glob("test_config*.py")),
            "tests/python/test_model_types.py",
        ]
    )

    sources = "".join(path.read_text() for path in Path("src/frequencies").rglob("*.*pp"))
    sources += (
        Path("src/frequencies/config/model_types.inc").read_text().partition("kWithoutRope")[0]
    )
    words = sorted(set(re.findall(r'"(\w+)"', sources)))
    dictionary.write_text("".join(f'"\\"{word}\\""\n' for word in words))
    return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2])))
