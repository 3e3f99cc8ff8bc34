"""Where the C and C++ headers are."""

from pathlib import Path


def get_include() -> str:
    """The folder to give a compiler's ``-I``, so that it finds ``<ropekit/...>``."""
    package = Path(__file__).resolve().parent
    in_wheel = package / "include"
    return str(in_wheel if in_wheel.is_dir() else package.parents[1] / "include")
