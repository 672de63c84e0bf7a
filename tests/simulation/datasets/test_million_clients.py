"""The example, run small. It checks each round against NumPy."""

import pathlib
import runpy

import pytest

EXAMPLE = pathlib.Path(__file__).parents[3] / "examples" / "million_clients.py"


@pytest.mark.slow
def test_the_example_runs(capsys):
    runpy.run_path(str(EXAMPLE))["main"](["--clients", "5000", "--rounds", "2"])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2 and all("of 5,000 clients" in line for line in lines)
