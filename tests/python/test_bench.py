import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from bench import __main__ as command
from bench.cases import CASES, cases_on
from bench.records import Log, Record, Results
from bench.targets import targets_of

torch = pytest.importorskip("torch")

from bench import reference  # noqa: E402
from bench.call import Call, Unsupported  # noqa: E402
from bench.implementations import own, pytorch  # noqa: E402

GPU_CASES = cases_on("cuda")
# Cases that differ only in their size become one call once they are cut.
CALLS = {
    replace(case.cut(), name="", device="cpu", all_threads=False): f"{case.device}-{case.name}"
    for case in CASES
    if case.op in ("rope", "train", "shift", "muls")
}


def only_case(op):
    (case,) = (case for case in CASES if case.op == op)
    return case.cut()


@pytest.mark.parametrize("case", CALLS, ids=CALLS.values())
def test_every_case_matches_the_float64_reference(case, device):
    written = torch.float8_e4m3fn if case.fp8 else getattr(torch, case.dtype)
    rounding = max(torch.finfo(written).eps / 2, 1e-6)
    errors = {}
    for name, trial in own.VARIANTS.items():
        try:
            errors[name] = trial.error(case, device)
        except Unsupported:
            continue
    # Rounded tables add up to sqrt(2) roundings, and the manual form rounds one product more.
    assert errors.pop("ropekit") <= 1.01 * rounding
    assert all(error <= 3.5 * rounding for error in errors.values()), errors
    assert "ropekit/tables" in errors or case.op in ("muls", "shift")
    assert "ropekit/adapter" in errors or not case.adapter


@pytest.mark.parametrize("case", [c for c in CALLS if c.op != "shift"], ids=CALLS.get)
def test_eager_pytorch_passes_the_check(case):
    assert pytorch.VARIANTS["eager"].error(case, "cpu") <= reference.tolerance(case)


@pytest.mark.parametrize(
    "name",
    ["qwen3-0.6b-decode-4", "gemma3-4b-training-8192", "flux-training-4608", "wan-5b-forward-8190"],
)
def test_a_whole_model_runs_stock_patched_and_at_the_floor(name, device, monkeypatch):
    pytest.importorskip("diffusers" if name.startswith(("flux", "wan")) else "transformers")
    from bench.implementations import model

    for constant, value in {"_TURN_S": 1e-3, "_MIN_ROUNDS": 2, "_MIN_TOTAL_S": 0}.items():
        monkeypatch.setattr(model, constant, value)
    case = GPU_CASES[name].cut()
    trials = [model.VARIANTS[f"model/{each}"] for each in ("stock", "patched", "floor")]
    assert all(trial.error(case, device) <= reference.tolerance(case) for trial in trials)
    seen = model._steps[case]._seen
    assert not torch.equal(seen["floor"], seen["stock"])
    assert all(trial.measure(case)["us"] > 0 for trial in trials)


@pytest.mark.parametrize("name", ["llama3-1b-qkv-1024", "gemma3-12b-qkv-512"])
def test_each_way_to_project_matches_float64(name, device):
    from bench.implementations import projection

    case = GPU_CASES[name].cut()
    for trial in projection.VARIANTS.values():
        assert 0 < trial.error(case, device) <= reference.tolerance(case)


def test_a_prefill_is_the_same_either_way(device):
    from bench.implementations import projection

    step, rope, x = projection._start(GPU_CASES["qwen3-0.6b-prefill-2048"].cut(), device)
    block = projection._Block(step, rope)
    assert reference.relative_error(block.run("project", x), block.run("two_steps", x)) < 2**-6


def test_the_share_is_of_the_way_from_stock_to_the_floor():
    name, times = "qwen3-8b-forward-8192", {"stock": 30.0, "patched": 27.0, "floor": 26.0}
    records = [Record(name, f"model/{v}", "ok", figures={"us": us}) for v, us in times.items()]
    share = next(targets_of(GPU_CASES[name]))
    assert share.value(Results("cuda", {}, records), GPU_CASES[name]) == 0.75
    assert not share.is_met(0.75)


def test_the_diagnosis_case_is_diagnosed():
    from bench.implementations import diagnosis

    figures = diagnosis.VARIANTS["diagnosis"].measure(only_case("diagnose"))
    assert figures["peak_bytes"] > 0


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("qwen3-16", lambda layer, results: results[1][-1, -1, -1].add_(1)),
        ("qwen3-16", lambda layer, results: results[0][0, 0, 0].fill_(torch.nan)),
        ("phi2-8192", lambda layer, results: results[0][..., -1].zero_()),
        ("norm-store-16", lambda layer, results: layer.caches[1].zero_()),
        ("train-norm-8192", lambda layer, results: results[-1].neg_()),
    ],
    ids=["one element", "NaN", "outside the window", "v cache", "weight gradient"],
)
def test_the_check_catches_a_wrong_result(name, spoil):
    def prepare(layer):
        def run():
            results = pytorch.VARIANTS["eager"].prepare(layer).run()
            spoil(layer, results)
            return results

        return Call(run)

    case = GPU_CASES[name].cut()
    assert not reference.error_of(prepare, case, "cpu") <= reference.tolerance(case)


def test_the_cases_and_the_report_need_no_pytorch():
    script = "import sys, bench.__main__; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def test_names_are_unique_and_targets_refer_to_real_cases():
    assert len({(case.device, case.name) for case in CASES}) == len(CASES)
    for case in CASES:
        for target in targets_of(case):
            assert target.rival_case in (None, *cases_on(case.device))


def test_a_log_cut_by_a_kill_keeps_its_whole_lines(tmp_path):
    log = Log(tmp_path / "log")
    log.write(Record("case", "eager", "failed"))
    log.write(Record("case", "eager", "ok"))
    log.path.write_text(log.path.read_text() + '{"case": "ot')
    assert [record.status for record in log.read().values()] == ["ok"]


@pytest.fixture
def saved(tmp_path):
    times = {"ropekit": 50.0, "ceiling": 48.0, "liger": 80.0, "liger/strided": 62.5}
    records = [Record("qwen3-4096", name, "ok", figures={"us": us}) for name, us in times.items()]
    records.append(Record("qwen3-4096", "flashinfer", "wrong", "relative error 0.5"))
    records.append(Record("*", "vllm", "unavailable", "No module named 'vllm'"))
    machine = {"hardware": "Some GPU", "date": "today", "versions": {"torch": "2"}}
    Results("cuda", machine, records).save(tmp_path / "cuda.json")
    return str(tmp_path / "cuda.json")


def test_saved_results_give_verdicts_reasons_and_a_chart(saved, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    chart = tmp_path / "speed.svg"
    assert command.main(["show", saved]) == command.main(["chart", saved, "--to", str(chart)]) == 0
    text = capsys.readouterr().out
    assert "qwen3-4096 50.0 48.0 62.5 wrong 0.960 0.800" in " ".join(text.split())
    assert "met: time / best peer 0.800 (<= 1.02); MISSED: of ceiling 0.960 (>= 0.98)" in text
    assert "1 met, 1 missed, 1 not measured" in text
    assert "No module named 'vllm'" in text
    assert "Some GPU" in chart.read_text()


def test_a_run_survives_a_peer_that_crashes_and_one_that_is_missing(tmp_path, monkeypatch):
    # Python imports sitecustomize in each worker, where it plants the two faults.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "sys.modules['onnxruntime'] = None\n"
        "if 'eager' in sys.argv:\n"
        "    import torch\n"
        "    cat = torch.cat\n"
        "    torch.cat = lambda xs, dim=0: os._exit(9) if xs[0].itemsize == 4 else cat(xs, dim)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    filters = "--device cpu --case float32-1 float16-1 --impl eager onnxruntime"
    subprocess.run(
        [sys.executable, "-m", "bench", *filters.split(), "--out", tmp_path],
        cwd=Path(__file__).parents[2],
        check=True,
    )
    records = json.loads((tmp_path / "cpu.json").read_text())["records"]
    assert {(r["variant"], r["case"]): r["status"] for r in records} == {
        ("eager", "float32-1"): "failed",
        ("eager", "float16-1"): "ok",
        ("onnxruntime", "*"): "unavailable",
    }
