"""Types, states, results and measurements, over several rounds, against those that TFF gave."""

import json

import pytest

import fedcore as tff
from aggregators import recorded, recorded_toolkit

EXPECTED = json.loads(recorded.RESULTS.read_text())
EXPECTED_OF_TOOLKIT = json.loads(recorded_toolkit.RESULTS.read_text())
# TFF clips the metrics that were given no range. These are their true totals.
EXPECTED_OF_TOOLKIT["secure_sum_then_finalize"][1]["loss"] = (1.5 + 260 - 1) / (3 + 8 + 2)
for _, totals, _ in EXPECTED_OF_TOOLKIT["secure_metrics"][1:]:
    totals["seen"], totals["loss"][0] = 3 + 9 - 2, 1.5 + 260 - 1


def assert_close(found, expected, rel, path="result"):
    if isinstance(expected, dict):
        assert list(found) == list(expected), path
        for name, item in expected.items():
            assert_close(found[name], item, rel, f"{path}.{name}")
    elif isinstance(expected, list):
        assert isinstance(found, list) and len(found) == len(expected), path
        for index, item in enumerate(expected):
            assert_close(found[index], item, rel, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=rel, abs=rel / 10), path
    else:
        assert found == expected, path


@pytest.mark.parametrize("name", recorded.factories(tff))
def test_a_process_gives_what_tff_gave_in_one_streamed_pass(name):
    process = recorded.create(tff, name)
    rel = 2e-8 if name == "secure_float64" else 5e-6
    assert_close(recorded.run_process(tff, name, process), EXPECTED[name], rel)
    plan = tff.explain(process.next)
    assert plan.count("a pass over the clients") == 1
    assert "memory grows" not in plan
    assert "federated_aggregate" not in plan
    assert ("Rust kernel" in plan) == any(x in name for x in ("secure", "modular", "clip_adaptive"))


@pytest.mark.parametrize("name", recorded.PROGRAMS)
def test_a_program_gives_what_tff_gave(name):
    rel = 2e-9 if "float64" in name else 2e-6
    assert_close(recorded.PROGRAMS[name](tff), EXPECTED[name], rel)


@pytest.mark.parametrize("name", recorded_toolkit.PROGRAMS)
def test_the_wider_toolkit_gives_what_tff_gave(name):
    # A rotation's rounding errors are random.
    rel = 2e-4 if name == "hadamard" else 1e-5
    assert_close(recorded_toolkit.PROGRAMS[name](tff), EXPECTED_OF_TOOLKIT[name], rel)
