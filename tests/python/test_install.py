"""Every way to install ropekit gives something that works outside the checkout.

Those that build it again need the network and some minutes, so they run with --slow.
"""

import shutil
import stat
import sys

import pytest
from programs import ROOT, run

CMAKE = ROOT / "build/tools/cmake"

C_PROGRAM = """
#include <ropekit/ropekit.h>
#include <stdio.h>

int main(void) {
  float x[4] = {1, 2, 3, 4};
  const int64_t shape[3] = {1, 1, 4};
  ropekit_rope_settings settings = {.struct_size = sizeof settings, .head_dim = 4};
  ropekit_call call = {.struct_size = sizeof call, .offset = 1};
  ropekit_rope* rope;
  call.q = ropekit_dense(x, ROPEKIT_FLOAT32, 3, shape);
  if (ropekit_rope_create(&settings, &rope) || ropekit_rope_apply(rope, &call)) return 1;
  printf("%.4f %.4f %.4f %.4f\\n", x[0], x[1], x[2], x[3]);
  ropekit_rope_destroy(rope);
  return 0;
}
"""
CPP_PROGRAM = """
#include <cstdio>
#include <ropekit/ropekit.hpp>

int main() {
  float x[4] = {1, 2, 3, 4};
  const ropekit::Rope rope({.head_dim = 4});
  ropekit::apply(rope, {.q = ropekit::Tensor(x, ropekit::DType::float32, {1, 1, 4}), .offset = 1});
  std::printf("%.4f %.4f %.4f %.4f\\n", x[0], x[1], x[2], x[3]);
}
"""
NUMPY_PROGRAM = """
import importlib.resources, importlib.metadata, sys, numpy, ropekit
assert "site-packages" in ropekit.__file__ and "torch" not in sys.modules
assert (importlib.resources.files(ropekit) / "py.typed").is_file()
assert (importlib.resources.files(ropekit) / "_core.pyi").is_file()
assert any(file.name == "LICENSE" for file in importlib.metadata.files("ropekit"))
rope = ropekit.Rope.from_config({"model_type": "llama", "head_dim": 4})
print(*(f"{x:.4f}" for x in rope(numpy.arange(1.0, 5).reshape(1, 1, 4), offsets=1).flat))
"""
TORCH_PROGRAM = """
import torch, ropekit
x = torch.arange(1.0, 5).reshape(1, 1, 4).requires_grad_()
y = ropekit.Rope(4)(x, offsets=1)
y.backward(y.detach())
assert torch.allclose(x.grad, x)
rope = ropekit.Rope(4)
compiled = torch.compile(lambda q: rope(q, offsets=1), backend="aot_eager", fullgraph=True)
assert torch.equal(compiled(x), y)
print(*(f"{value:.4f}" for value in y.flatten().tolist()))
"""
ROTATED = "-1.9841 1.9599 2.4624 4.0198\n"  # (1, 2, 3, 4) at position 1


def build_project(folder, language, how, *options):
    name, program = {"C": ("main.c", C_PROGRAM), "CXX": ("main.cpp", CPP_PROGRAM)}[language]
    (folder / name).write_text(program)
    (folder / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.22)\nproject(outside {language})\n{how}\n"
        f"add_executable(main {name})\ntarget_link_libraries(main ropekit::ropekit)\n"
    )
    run(CMAKE, "-S", folder, "-B", folder / "build", *options)
    run(CMAKE, "--build", folder / "build", "--parallel")
    return folder / "build/main"


@pytest.fixture
def prefix(library, tmp_path):
    run(CMAKE, "--install", library, "--prefix", tmp_path / "first")
    return (tmp_path / "first").rename(tmp_path / "moved")


@pytest.mark.parametrize("language", ["C", "CXX"])
def test_find_package(prefix, tmp_path, language):
    how = "find_package(ropekit 0.1 REQUIRED)"
    assert run(build_project(tmp_path, language, how, f"-DCMAKE_PREFIX_PATH={prefix}")) == ROTATED


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="needs pkg-config")
def test_pkg_config_serves_plain_c99(prefix, tmp_path):
    (description,) = prefix.rglob("ropekit.pc")
    flags = run("pkg-config", "--cflags", "--libs", "ropekit", PKG_CONFIG_PATH=description.parent)
    (tmp_path / "main.c").write_text(C_PROGRAM)
    run("cc", "-std=c99", "-pedantic-errors", "main.c", *flags.split(), cwd=tmp_path)
    assert run(tmp_path / "a.out", LD_LIBRARY_PATH=description.parents[1]) == ROTATED


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_add_subdirectory(tmp_path, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    options = f"-DCMAKE_CXX_COMPILER={compiler}", "-DROPEKIT_CUDA=OFF"
    how = f'add_subdirectory("{ROOT}" ropekit)'
    assert run(build_project(tmp_path, "CXX", how, *options)) == ROTATED


def environment_with(folder, *requirements, **variables):
    run(sys.executable, "-m", "venv", folder, PYTHONPATH=None)
    run(folder / "bin/pip", "install", "--no-compile", *requirements, PYTHONPATH=None, **variables)
    return folder / "bin"


def run_as_a_user(programs, *command):
    """With no compiler on the path, and a home that cannot be written."""
    home = programs.parent / "home"
    home.mkdir(stat.S_IRUSR | stat.S_IXUSR, exist_ok=True)
    printed = run(
        programs / command[0], *command[1:], cwd=home, PYTHONPATH=None, HOME=home, PATH=""
    )
    assert list(home.iterdir()) == []
    return printed


def assert_works(programs):
    assert run_as_a_user(programs, "python", "-c", NUMPY_PROGRAM) == ROTATED
    assert "baseline" in run_as_a_user(programs, "ropekit", "info")


@pytest.mark.slow
def test_pip_installs_from_git(tmp_path):
    source = f"git+{ROOT.as_uri()}"
    assert_works(environment_with(tmp_path / "env", source, CMAKE_ARGS="-DROPEKIT_CUDA=OFF"))


@pytest.mark.slow
def test_a_wheel_from_the_sdist_works_alone_and_under_two_torch_versions(tmp_path):
    """The wheel has CUDA kernels if nvcc is present, whether or not there is a driver."""
    builder = environment_with(tmp_path / "builder", "build")
    run(builder / "python", "-m", "build", "--outdir", tmp_path / "dist", ROOT, PYTHONPATH=None)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    programs = environment_with(tmp_path / "env", wheel)
    assert_works(programs)
    assert ("sm_90" in run_as_a_user(programs, "ropekit", "info")) == bool(shutil.which("nvcc"))

    # DLPack's exchange API came with torch 2.10.
    for version in ("2.4.*", "2.11.*"):
        run(programs / "pip", "install", "--no-compile", f"torch=={version}", PYTHONPATH=None)
        assert run_as_a_user(programs, "python", "-c", TORCH_PROGRAM) == ROTATED
