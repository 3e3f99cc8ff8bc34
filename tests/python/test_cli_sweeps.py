"""Seeded sweeps of ports with one planted mistake, and of honest ports, through the commands."""

from dataclasses import replace

import numpy as np
import planted
import pytest
from porting import cast

pytestmark = pytest.mark.filterwarnings("error")

# Findings that claim no mistake. Any other must be the planted one.
NEUTRAL = {"open", "assumed_width", "several_axes", "at_origin", "permuted_weights", "noise"}
NEUTRAL |= {"nothing_fits", "unexplained_angles", "unconfirmed", "per_pair_frequencies"}
# What is also true of a port with each mistake.
CONSEQUENCES = {
    "reversed": {"sign"},
    "reciprocal_frequencies": {"theta", "scaling"},
    "position_axes_swapped": {"axes"},
    "wrong_sections": {"axes", "frequency"},
    "one_axis": {"frequency", "first_position"},
    "partly_rotated": {"no_rotation"},  # of k, which is the last head
}


def false_statements(found, mistake, name, has_positions):
    port = replace(mistake.port, first_position=found["first_position"])
    if mistake.port.positions is None:
        port = mistake.port
    wrong = port.mistakes_in(found)
    said = {f["kind"] for f in found["findings"]} | {
        d["setting"] for d in found.get("differences", [])
    }
    wrong += sorted(said - NEUTRAL - {name} - CONSEQUENCES.get(name, set()))
    seen = {
        (a, b) for a, b in zip(port.axes or [], found["axes"] or [], strict=False) if b is not None
    }
    is_one_to_one = len(seen) == len({a for a, _ in seen}) == len({b for _, b in seen})
    if not is_one_to_one or (has_positions and any(a != b for a, b in seen)):
        wrong.append("axes")
    if found["widths"] and found["widths"] != list(port.widths):
        wrong.append("widths")
    return wrong, name in said


def judge_planted(run, seed, several_axes):
    """The mistake, what was said wrongly, and whether the mistake was named."""
    kinds = planted.SEVERAL_AXES if several_axes else planted.ONE_AXIS
    kind, model = kinds[seed % len(kinds)], planted.random_model(seed, several_axes)
    mistake = planted.plant(model, kind)
    planted.write_model(model)
    np.save("a.npy", mistake.before.astype(np.float32))
    np.save("b.npy", mistake.after.astype(np.float32))
    flags = "--config config.json" + " --positions positions.npy" * several_axes
    found = run(f"diagnose a.npy b.npy {flags} --json")[1]
    wrong, named = false_statements(found, mistake, mistake.name, several_axes)
    dump = planted.write_dump("dump", model.port, mistake.before, mistake.after)
    status, checked = run(f"check {dump} {flags} --json")
    wrong += ["check passes"] * (status != 1)
    true = NEUTRAL | {"unexplained", mistake.name} | CONSEQUENCES.get(mistake.name, set())
    wrong += [f"check: {x['message']}" for x in checked["causes"] if x["kind"] not in true]
    return kind, wrong, named


def judge_honest(run, seed, several_axes):
    model = planted.random_model(seed, several_axes)
    if not several_axes and seed % 2:
        model.port.first_position = int(np.random.default_rng(seed).integers(100_000))
    port = model.port
    before = port.inputs()
    after = planted.HONEST[seed % len(planted.HONEST)](port, before)
    planted.write_model(model)
    dump = planted.write_dump("dump", port, before, after)
    flags = ["", "--config config.json", "--config config.json --positions positions.npy"]
    wrong = [x for x in flags if run(f"check {dump} {x} --json")[0] != 0]
    np.save("a.npy", before.astype(np.float32))
    np.save("b.npy", cast(after, port.dtype).astype(np.float32))
    flags += ["--positions positions.npy"]
    found = run(f"diagnose a.npy b.npy {flags[seed // 5 % 4]} --json")[1]
    right = planted.Mistake(port, "", before, after)
    wrong += false_statements(found, right, "", seed // 5 % 4 > 1)[0]
    return wrong, found["explained"]


@pytest.mark.parametrize(
    ("judge", "seed", "several_axes"),
    [
        pytest.param(judge_planted, 188, True, id="half pairing and a first axis that stays at 0"),
        pytest.param(judge_planted, 265, True, id="a norm whose weights are barely known"),
        pytest.param(judge_planted, 297, True, id="a faint channel that FP8 flushes to zero"),
        pytest.param(judge_honest, 241, False, id="Llama 3's ramp at late positions"),
        pytest.param(judge_honest, 282, False, id="float16 input rotated in bfloat16"),
    ],
)
def test_hard_cases_get_an_answer_and_no_false_statement(command_line, judge, seed, several_axes):
    assert judge(command_line, seed, several_axes)[-2:] == ([], True)


SEEDS = [range(20), pytest.param(range(100, 300), marks=pytest.mark.slow)]


@pytest.mark.parametrize("seeds", SEEDS, ids=["short", "long"])
@pytest.mark.parametrize("several_axes", [False, True])
def test_no_planted_mistake_passes_none_is_misnamed_and_90_percent_are_named(
    command_line, several_axes, seeds
):
    results = {seed: judge_planted(command_line, seed, several_axes) for seed in seeds}
    assert {seed: result for seed, result in results.items() if result[1]} == {}
    assert np.mean([named for _, _, named in results.values()]) >= 0.9


@pytest.mark.parametrize("seeds", SEEDS, ids=["short", "long"])
@pytest.mark.parametrize("several_axes", [False, True])
def test_no_honest_port_fails_or_is_blamed(command_line, several_axes, seeds):
    results = {seed: judge_honest(command_line, seed, several_axes) for seed in seeds}
    assert {seed: wrong for seed, (wrong, _) in results.items() if wrong} == {}
    assert np.mean([explained for _, explained in results.values()]) >= 0.9
