"""The examples that run a transformers model. Each checks its own results, on a GPU if any."""

import importlib.util
from pathlib import Path

import pytest

import ropekit

pytest.importorskip("transformers")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_example(name):
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)


def test_smollm2_matches_transformers_in_every_layer(capsys):
    example = load_example("smollm2")
    if not example.is_available(SMOLLM2):
        pytest.skip(f"{SMOLLM2} can't be downloaded")
    example.main()
    output = capsys.readouterr().out
    assert f"Model: {SMOLLM2}" in output
    assert "30 layers" in output


def test_smollm2_says_when_it_falls_back_to_random_weights(offline, capsys):
    load_example("smollm2").main()
    output = capsys.readouterr().out
    assert "random weights" in output
    assert "4 layers" in output


def test_smollm2_fails_on_a_wrong_rotation(offline, monkeypatch):
    monkeypatch.setattr(ropekit.Rope, "from_config", lambda _: ropekit.Rope(64, theta=9990.0))
    with pytest.raises(SystemExit, match="more than the rounding"):
        load_example("smollm2").main()


def test_paged_decode_gives_transformers_logits_with_one_call_per_layer(monkeypatch, capsys):
    calls = []
    call = ropekit.Rope.project

    def counted(self, *args, **kwargs):
        calls.append({"norm", "store"} <= kwargs.keys())
        return call(self, *args, **kwargs)

    monkeypatch.setattr(ropekit.Rope, "project", counted)
    load_example("paged_decode").main(steps=7)
    assert calls == [True] * 7 * 3
    assert "Decoded 7 tokens" in capsys.readouterr().out
