"""Finds or installs what a make target needs:  set_up.py PURPOSE [CUDA_ARCHITECTURES]

The purposes are build, cpp-tests, bench, test, lint, newest and torch-X.

A Python that already has the packages is used as it is, so nothing needs a network. Otherwise their
newest releases go into .venv, and `newest` brings that up to date. `torch-X` makes build/torch-X,
with that release of PyTorch. Nothing is written outside the checkout. The Makefile reaches the
chosen programs through the launchers that this writes to build/tools.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / "build/tools"
VENV_PYTHON = ROOT / ".venv/bin/python"
CXX = shlex.split(os.environ.get("CXX", "c++"))

_PACKAGE = ["nanobind", "numpy", "ml_dtypes", "rich", "safetensors", "matplotlib"]
_BENCH = [*_PACKAGE, "torch>=2.11"]
_PYTEST = ["pytest", "pytest-xdist"]
_TEST = [*_BENCH, "transformers>=5.17", *_PYTEST, "hypothesis", "onnx"]
# Tests that use these are skipped without them, so they never force an installation.
_ONNX = ["onnxruntime", "onnxscript"]
OPTIONAL = ["diffusers>=0.43", "gguf", "peft", "accelerate", "scikit-build-core", *_ONNX]
CUTLASS = "nvidia-cutlass==4.2.*"
PACKAGES = {
    "bench": _BENCH,
    "test": _TEST,
    "lint": [*_TEST, *OPTIONAL, "ruff==0.17.*", "mypy==2.5.*"],
}

_LIST_PACKAGES = """
from importlib.metadata import distributions
for found in distributions(): print(found.metadata["Name"], found.version)
"""


def output_of(*command: str | Path, stdin: str = "", folder: Path = ROOT) -> str | None:
    """None if the program is missing or fails."""
    try:
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, cwd=folder)
    except OSError:
        return None
    return result.stdout if result.returncode == 0 else None


def say(message: str) -> None:
    print(f"set-up: {message}", file=sys.stderr)


def has_header(name: str) -> bool:
    probe = f"#if !__has_include(<{name}>)\n#error\n#endif\n"
    return output_of(*CXX, "-E", "-xc++", "-", stdin=probe) is not None


def name_of(requirement: str) -> str:
    return re.split("[>=]=", requirement)[0].lower().replace("_", "-")


def numbers_in(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def missing_from(python: Path, requirements: list[str]) -> list[str]:
    """A requirement is a name, alone or with ">=1.2" or "==1.2.*"."""
    listing = (output_of(python, "-c", _LIST_PACKAGES) or "").splitlines()
    installed = {name_of(line.split()[0]): numbers_in(line.split()[-1]) for line in listing[::-1]}

    def is_met(requirement: str) -> bool:
        name = name_of(requirement)
        if name not in installed:
            return False
        wanted = numbers_in(requirement[len(name) :])
        found = installed[name][: len(wanted)]
        return found >= wanted if ">=" in requirement else found == wanted

    return [requirement for requirement in requirements if not is_met(requirement)]


def install(
    arguments: list[str], python: Path = VENV_PYTHON, base: str | Path = sys.executable
) -> bool:
    """Runs pip in the virtual environment of ``python``, which ``base`` makes if need be."""
    folder = python.parents[1]
    say(f"installing into {folder.relative_to(ROOT)}: {' '.join(arguments)}")
    has_pip = output_of(python, "-m", "pip", "--version") is not None
    if not has_pip and subprocess.call([base, "-m", "venv", folder]) != 0:
        say("this Python cannot make a virtual environment (on Debian, install python3-venv)")
        return False
    pip = [str(python), "-m", "pip", "install", "--quiet", "--retries=1", "--no-compile"]
    return subprocess.call([*pip, *arguments]) == 0


def write_launcher(name: str, program: str | Path) -> None:
    """A script, since a symbolic link to a Python would lose its virtual environment."""
    draft = TOOLS / f"{name}.{os.getpid()}"
    draft.write_text(f'#!/bin/sh\nexec {shlex.quote(str(program))} "$@"\n')
    draft.chmod(0o755)
    draft.replace(TOOLS / name)


def set_up_compiler() -> None:
    if output_of(*CXX, "-std=c++20", "-fsyntax-only", "-xc++", "-") is None:
        sys.exit(f"set-up: needs a C++20 compiler, and {CXX[0]} is none. Install g++, or set CXX.")
    if shutil.which("nvidia-smi") and not shutil.which(os.environ.get("CUDACXX", "nvcc")):
        say("there is no nvcc on PATH, so the GPU will not be used. Install the CUDA toolkit.")


def set_up_cmake() -> None:
    cmake = Path(shutil.which("cmake") or "cmake")
    if numbers_in(output_of(cmake, "--version") or "")[:2] < [3, 22]:
        cmake = VENV_PYTHON.with_name("cmake")
        if not cmake.exists() and not install(["cmake"]):
            sys.exit("set-up: needs CMake 3.22 or later, and could not install it from PyPI")
    write_launcher("cmake", cmake)
    write_launcher("ctest", cmake.with_name("ctest"))


def set_up_googletest() -> None:
    """PyPI has no GoogleTest, but apt can fetch its package without root."""
    if has_header("gtest/gtest.h") or (TOOLS / "usr/include/gtest").exists():
        return
    say("unpacking libgtest-dev into build/tools")
    output_of("apt-get", "download", "libgtest-dev", folder=TOOLS)
    archives = list(TOOLS.glob("libgtest-dev*.deb"))
    if not archives or output_of("dpkg-deb", "--extract", archives[0], TOOLS) is None:
        say(
            "could not fetch GoogleTest, which the C++ tests need. Install libgtest-dev or"
            " gtest-devel, or name its prefix in CMAKE_PREFIX_PATH."
        )


def set_up_cutlass() -> None:
    """Only its headers are needed, so the wheel goes into build/tools without its dependencies."""
    launcher, folder = TOOLS / "python", TOOLS / "cutlass"
    python = launcher if launcher.exists() else Path(sys.executable)
    if folder.exists() or not missing_from(python, [CUTLASS]):
        return
    say(f"installing into {folder.relative_to(ROOT)}: {CUTLASS}")
    options = ["--retries=1", "--no-compile", "--no-deps", "--target", str(folder)]
    if output_of(python, "-m", "pip", "install", *options, CUTLASS) is None:
        say("could not fetch CUTLASS. Name its source in CMAKE_FLAGS=-DROPEKIT_CUTLASS_DIR=...")


def choose_python(requirements: list[str]) -> Path:
    own = Path(sys.executable)
    for python in (VENV_PYTHON, own):
        if not missing_from(python, requirements):
            return python
    # The optional packages have no release for some Pythons.
    if install(list(dict.fromkeys(requirements + OPTIONAL))) or install(requirements):
        return VENV_PYTHON
    if missing := missing_from(own, [name_of(name) for name in requirements]):
        sys.exit(
            f"set-up: pip failed, and {own} lacks {', '.join(missing)}."
            " Install them there, or name another Python: make PYTHON=..."
        )
    say(f"pip failed, so using {own}, which lacks {', '.join(missing_from(own, requirements))}")
    return own


def set_up_python(requirements: list[str]) -> None:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        sys.exit("set-up: needs Python's headers (on Debian, install python3-dev)")
    if not has_header("nlohmann/json.hpp"):
        requirements = [*requirements, "nlohmann-json"]
    write_launcher("python", choose_python(requirements))


def set_up_torch(version: str) -> None:
    if not re.fullmatch(r"\d+\.\d+(\.\d+)?", version):
        sys.exit("set-up: name a release of PyTorch, such as: make test-torch TORCH=2.6")
    set_up_python(_PACKAGE)
    python = ROOT / f"build/torch-{version}/bin/python"
    # Older releases of torch.compile need setuptools, and don't say so.
    requirements = [f"torch=={version}.*", "numpy", "ml_dtypes", "rich", "safetensors"]
    requirements += [*_PYTEST, *_ONNX, "setuptools"]
    # It is made by the Python that the extension is built for.
    if missing_from(python, requirements) and not install(requirements, python, TOOLS / "python"):
        sys.exit(f"set-up: pip could not install PyTorch {version}")


def main(purpose: str, cuda_architectures: str = "") -> None:
    TOOLS.mkdir(parents=True, exist_ok=True)
    set_up_compiler()
    set_up_cmake()
    if purpose in ("cpp-tests", "test", "lint"):
        set_up_googletest()
    if purpose in PACKAGES:
        set_up_python(PACKAGES[purpose])
    if purpose == "newest" and not install(["--upgrade", *PACKAGES["lint"]]):
        sys.exit("set-up: pip could not install the newest packages")
    if purpose.startswith("torch-"):
        set_up_torch(purpose.removeprefix("torch-"))
    if "90" in cuda_architectures.split(";") and purpose != "cpp-tests":
        set_up_cutlass()


if __name__ == "__main__":
    main(*sys.argv[1:])
