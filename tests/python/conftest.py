import json
import shlex
import sys
from pathlib import Path

import pytest
from kits import Kit

import ropekit

HAS_GPU = ropekit.info()["cuda_devices"] > 0


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the long sweeps")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="runs with --slow"))


def pytest_runtest_setup():
    """Several processes share the GPU, so none keeps the gigabytes of an earlier test."""
    torch = sys.modules.get("torch")
    if HAS_GPU and torch and torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()


@pytest.fixture
def library():
    """The folder of the shared library that `make test` built."""
    folder = Path(__file__).parents[2] / "build/release"
    if not (folder / "libropekit.so").exists():
        pytest.skip("needs the library that `make test` builds")
    return folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def kit(device):
    """PyTorch, on each device. A fault that the test leaves on the GPU fails it."""
    yield Kit("torch", device)
    ropekit.synchronize()


@pytest.fixture(
    params=[
        "numpy-cpu",
        "torch-cpu",
        pytest.param("torch-cuda", marks=pytest.mark.gpu),
        pytest.param("cupy-cuda", marks=pytest.mark.gpu),
    ]
)
def any_kit(request):
    yield Kit(*request.param.split("-"))
    ropekit.synchronize()


@pytest.fixture
def command_line(tmp_path, monkeypatch, capsys):
    """Runs `ropekit LINE` in an empty folder, and gives its status and what it printed."""
    from ropekit._cli import main

    monkeypatch.chdir(tmp_path)

    def run(line):
        status = main(shlex.split(line))
        output, message = capsys.readouterr()
        if status == 2:
            assert not output and message.count("\n") == 1
            return status, message
        return status, json.loads(output) if "--json" in line else output

    return run
