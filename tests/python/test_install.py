"""Every way to install ropekit gives something that works outside the checkout.

Those that build it again need the network and some minutes, so they run with --slow.
"""

import os
import re
import shutil
import stat
import sys
from pathlib import Path

import pytest
from programs import ROOT, run

import ropekit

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
CPP17_PROGRAM = """
#include <cstdio>
#include <ropekit/compat/aiter.hpp>
#include <ropekit/compat/ascend.hpp>
#include <ropekit/compat/cambricon.hpp>
#include <ropekit/device.hpp>
#include <vector>

static_assert(__cplusplus == 201703L);

int main() {
  using ropekit::DType, ropekit::Tensor;
  float x[4] = {1, 2, 3, 4};
  const float angles[2] = {1, 0.01F};
  const Tensor q(x, DType::float32, std::vector<int64_t>{1, 1, 1, 4});
  const Tensor freqs(angles, DType::float32, {1, 1, 1, 2});
  ropekit::compat::aiter::rope_fwd_impl(q, q, freqs, 0, true, false);
  std::printf("%.4f %.4f %.4f %.4f\\n", x[0], x[1], x[2], x[3]);
}
"""
CPP20_PROGRAM = """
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
y = rope(numpy.arange(1.0, 5).reshape(1, 1, 4), offsets=1, layout="thd")
print(*(f"{value:.4f}" for value in y.flat))
"""
TORCH_PROGRAM = """
import torch, ropekit
x = torch.arange(1.0, 5).reshape(1, 1, 4).requires_grad_()
y = ropekit.Rope(4)(x, offsets=1, layout="thd")
y.backward(y.detach())
assert torch.allclose(x.grad, x)
rope = ropekit.Rope(4)
rotate = lambda q: rope(q, offsets=1, layout="thd")
compiled = torch.compile(rotate, backend="aot_eager", fullgraph=True)
assert torch.equal(compiled(x), y)
print(*(f"{value:.4f}" for value in y.flatten().tolist()))
"""
PRINT_INCLUDE = "import ropekit; print(ropekit.get_include(), end='')"
ROTATED = "-1.9841 1.9599 2.4624 4.0198\n"  # (1, 2, 3, 4) at position 1
PROJECTS = {
    "c99": ("C", "main.c", C_PROGRAM),
    "cxx17": ("CXX", "main.cpp", CPP17_PROGRAM),
    "cxx20": ("CXX", "main.cpp", CPP20_PROGRAM),
}


def build_project(folder, standard, how, *options):
    language, name, program = PROJECTS[standard]
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(program)
    (folder / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.22)\nproject(outside {language})\n{how}\n"
        f"add_executable(main {name})\ntarget_link_libraries(main ropekit::ropekit)\n"
        f"set_property(TARGET main PROPERTY {language}_STANDARD {standard[-2:]})\n"
    )
    run(CMAKE, "-S", folder, "-B", folder / "build", *options)
    run(CMAKE, "--build", folder / "build", "--parallel", os.cpu_count())
    return folder / "build/main"


def install(tree, folder):
    run(CMAKE, "--install", tree, "--prefix", folder.with_name("before the move"))
    return folder.with_name("before the move").rename(folder)


def build_by_find_package(prefix, standard):
    folder = prefix.with_name(f"{prefix.name}-{standard}")
    how = "find_package(ropekit 0.1 REQUIRED)"
    return build_project(folder, standard, how, f"-DCMAKE_PREFIX_PATH={prefix}")


def assert_pkg_config_serves_plain_c99(prefix):
    if not shutil.which("pkg-config"):
        pytest.skip("needs pkg-config")
    (description,) = prefix.rglob("ropekit.pc")
    flags = run("pkg-config", "--cflags", "--libs", "ropekit", PKG_CONFIG_PATH=description.parent)
    (prefix / "main.c").write_text(C_PROGRAM)
    run("cc", "-std=c99", "-pedantic-errors", "main.c", *flags.split(), cwd=prefix)
    assert run(prefix / "a.out", LD_LIBRARY_PATH=description.parents[1]) == ROTATED


def test_the_shared_library_links_into_c_and_cpp_projects(library, tmp_path):
    prefix = install(library, tmp_path / "shared")
    for standard in PROJECTS:
        assert run(build_by_find_package(prefix, standard)) == ROTATED
    assert_pkg_config_serves_plain_c99(prefix)


def test_the_static_library_links_with_and_without_openmp(library, tmp_path):
    """It is archived from the shared library's objects. Make's `fast` targets compile nothing."""
    if not shutil.which("make"):
        pytest.skip("needs make")
    tree = tmp_path / "tree"
    ignored = shutil.ignore_patterns("*.make", "*.cmake", "*.d", "*.internal", "*.ts")
    for objects in library.glob("CMakeFiles/ropekit_*.dir"):
        shutil.copytree(objects, tree / "CMakeFiles" / objects.name, ignore=ignored)
    cache = (library / "CMakeCache.txt").read_text()
    inherited = re.findall(
        r"(?m)^(?:ROPEKIT_CU\w+|CMAKE_CUDA_ARCHITECTURES|Python_EXEC\w+):.*", cache
    )

    def build(*options, targets):
        options = *options, "-DBUILD_SHARED_LIBS=OFF", *(f"-D{entry}" for entry in inherited)
        run(CMAKE, "-S", ROOT, "-B", tree, "-G", "Unix Makefiles", *options)
        run("make", "-C", tree, *targets)

    build(targets=["ropekit/fast"])
    threaded = install(tree, tmp_path / "threaded")
    build("-DROPEKIT_OPENMP=OFF", targets=["src/cpu/threads.o", "ropekit/fast"])
    serial = install(tree, tmp_path / "serial")

    assert [path.name for path in threaded.rglob("libropekit*")] == ["libropekit.a"]
    for prefix, standard in [(threaded, "c99"), (threaded, "cxx17"), (serial, "c99")]:
        program = build_by_find_package(prefix, standard)
        assert run(program) == ROTATED
        symbols = run("nm", "--dynamic", program)
        assert ("omp_get_max_threads" in symbols) == (prefix is threaded)
    assert_pkg_config_serves_plain_c99(threaded)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "standard", "shared"),
    [("g++", "cxx20", "ON"), ("clang++", "cxx17", "ON"), ("g++", "cxx17", "OFF")],
)
def test_add_subdirectory(tmp_path, compiler, standard, shared):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    options = f"-DCMAKE_CXX_COMPILER={compiler}", f"-DBUILD_SHARED_LIBS={shared}"
    how = f'add_subdirectory("{ROOT}" ropekit)'
    assert run(build_project(tmp_path, standard, how, *options, "-DROPEKIT_CUDA=OFF")) == ROTATED


def files_in(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


def assert_serves_cpp17(include, folder):
    assert include.is_relative_to(folder)
    assert files_in(include) == files_in(ROOT / "include")
    (folder / "kernel.cpp").write_text(CPP17_PROGRAM)
    run(
        "c++",
        "-std=c++17",
        "-pedantic-errors",
        "-fsyntax-only",
        f"-I{include}",
        "kernel.cpp",
        cwd=folder,
    )


def test_get_include_finds_the_headers_in_a_checkout_and_in_a_wheels_files(library, tmp_path):
    assert Path(ropekit.get_include(), "ropekit/ropekit.h").is_file()
    run(CMAKE, "--install", library, "--component", "python", "--prefix", tmp_path)
    built = shutil.ignore_patterns("*.so")
    shutil.copytree(ROOT / "python/ropekit", tmp_path / "ropekit", ignore=built, dirs_exist_ok=True)
    include = run(sys.executable, "-c", PRINT_INCLUDE, cwd=tmp_path, PYTHONPATH=None)
    assert_serves_cpp17(Path(include), tmp_path)


@pytest.mark.parametrize(
    ("compiler", "options", "asks"),
    [
        (sys.executable, "", True),
        ("no-such-nvcc", "", False),
        (sys.executable, "-DROPEKIT_CUDA=OFF", False),
        (sys.executable, "-DROPEKIT_CUTLASS_DIR=/cutlass", False),
    ],
    ids=["nvcc", "no nvcc", "CPU only", "a path"],
)
def test_pip_fetches_cutlass_only_for_a_build_that_uses_it(compiler, options, asks):
    pytest.importorskip("scikit_build_core")
    code = "from scripts.build_backend import *; print(get_requires_for_build_wheel())"
    printed = run(sys.executable, "-c", code, cwd=ROOT, CUDACXX=compiler, CMAKE_ARGS=options)
    assert ("nvidia-cutlass" in printed) == asks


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
    include = run_as_a_user(programs, "python", "-c", PRINT_INCLUDE)
    assert_serves_cpp17(Path(include), programs.parent)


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
    facts = run_as_a_user(programs, "ropekit", "info")
    assert ("sm_90" in facts) == ("CUTLASS 4.2" in facts) == bool(shutil.which("nvcc"))

    # DLPack's exchange API came with torch 2.10.
    for version in ("2.4.*", "2.11.*"):
        run(programs / "pip", "install", "--no-compile", f"torch=={version}", PYTHONPATH=None)
        assert run_as_a_user(programs, "python", "-c", TORCH_PROGRAM) == ROTATED
