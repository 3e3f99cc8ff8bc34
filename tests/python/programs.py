"""Runs other programs for the tests."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None, statuses=(0,), **environment):
    """Returns what the command printed. A variable that is given as None is unset."""
    env = {name: str(v) for name, v in (os.environ | environment).items() if v is not None}
    done = subprocess.run([*map(str, command)], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode in statuses, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def compile_with_library(source, library, *flags):
    """Compiles a C99 or C++20 file against the checkout, and returns the output's path."""
    is_c = source.suffix == ".c"
    compiler = ["cc", "-std=c99", "-pedantic"] if is_c else ["c++", "-std=c++20"]
    linking = [] if "-c" in flags else [f"-L{library}", f"-Wl,-rpath,{library}", "-lropekit", "-lm"]
    output = source.with_suffix(".out")
    run(*compiler, "-Wall", "-Werror", f"-I{ROOT}/include", source, "-o", output, *flags, *linking)
    return output
