"""Runs the config tests, and keeps each config that they read as a seed, with one per type."""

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
    status = pytest.main(["-q", *map(str, Path("tests/python").glob("test_config*.py"))])
    table = Path("src/frequencies/config/model_types.inc").read_text().partition("kWithoutRope")[0]
    for name in re.findall(r'^\{"(.+?)"', table, re.M):
        (corpus / name).write_text(f'{{"model_type": "{name}", "num_hidden_layers": 4}}')

    sources = "".join(path.read_text() for path in Path("src/frequencies").rglob("*.*pp"))
    words = sorted(set(re.findall(r'"(\w+)"', sources + table)))
    dictionary.write_text("".join(f'"\\"{word}\\""\n' for word in words))
    return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2])))
