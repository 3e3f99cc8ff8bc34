"""The code in the README and the manual runs as it stands, and their links lead somewhere."""

import re
import shlex
import shutil
import sys

import pytest
from programs import ROOT, compile_with_library, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page, *languages):
    found = re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", page.read_text())
    return [(language, code) for language, code in found if language in languages]


def pages_with(*languages):
    pages = [page for page in PAGES if blocks_of(page, *languages)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def without_figures(text):
    """The last digits of an error may differ between instruction sets."""
    return re.sub(r"-?\d[\d.e-]*", "#", text).split()


@pages_with("python")
def test_python_and_console_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for language, code in blocks_of(page, "python", "console"):
        if language == "console":
            command, _, shown = code.removeprefix("$ ").partition("\n")
            printed = run(sys.executable, "-m", *shlex.split(command), statuses=(0, 1))
            assert printed.splitlines()[0] == shown.splitlines()[0]
            assert without_figures(printed) == without_figures(shown)
            continue
        if "import diffusers" in code:
            pytest.importorskip("diffusers")
        exec(compile(code, str(page), "exec"), names)


@pages_with("c", "cpp")
def test_c_and_cpp_blocks_compile_and_programs_run(page, tmp_path, library):
    for number, (language, code) in enumerate(blocks_of(page, "c", "cpp")):
        source = tmp_path / f"block{number}.{language}"
        source.write_text(code)
        if "int main(" in code:
            run(compile_with_library(source, library))
        else:
            compile_with_library(source, library, "-c")


@pages_with("cuda")
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_cuda_blocks_compile_with_no_flags(page, tmp_path):
    includes = "#include <cuda_bf16.h>\n#include <ropekit/device.hpp>\n"
    for _, code in blocks_of(page, "cuda"):
        (tmp_path / "block.cu").write_text(includes + code)
        run("nvcc", "-arch=sm_80", "-ptx", f"-I{ROOT}/include", "block.cu", cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"(?ms)^```.*?^```$|`[^`\n]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
