"""What `make demo` runs."""

import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from shorthand import needs_jax

pytestmark = pytest.mark.slow

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("script", "options", "picture"),
    [
        ("digits_secure_sums.py", [], "mean_digits.png"),
        ("digits_training.py", ["--rounds", "25"], "accuracy.png"),
    ],
)
def test_demo(script, options, picture, tmp_path):
    command = [sys.executable, EXAMPLES / script, "--out", tmp_path, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"Held-out accuracy.*: ([\d.]+)%", done.stdout)[1]) > 85
    assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG")


def test_the_bad_updates_are_those_that_were_spoilt():
    command = [sys.executable, EXAMPLES / "find_bad_updates.py", "--clients", "1000"]
    printed = subprocess.check_output(command, text=True, timeout=600)
    found, spoilt = re.search(r"^(\d+) of 1,000.*; (\d+) were spoilt", printed, re.S).groups()
    assert found == spoilt != "0" and "nan" not in printed


@needs_jax
def test_fed_avg_in_jax_learns_the_digits():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "digits_jax.py"], timeout=600)
    assert float(re.search(rb"accuracy: ([\d.]+)%", printed)[1]) > 93


def test_robust_aggregators_withstand_the_poisoned_clients(capsys, monkeypatch):
    import unreliable_clients as example

    monkeypatch.setattr(example, "TROUBLES", {"all three": example.TROUBLES["all three"]})
    example.main(["--rounds", "25"])
    mean, *robust = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert mean < 40 and len(robust) == 4 and min(robust) > 70


def test_fed_buff_is_ahead_of_synchronous_rounds_in_simulated_time(capsys, tmp_path):
    pytest.importorskip("torch")
    import million_devices as example

    example.main(["--devices", "5000", "--minutes", "4", "--out", str(tmp_path)])
    *synchronous, fed_buff = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert len(synchronous) == 3 and fed_buff > max(*synchronous, 75)
    assert (tmp_path / "fleets.png").read_bytes().startswith(b"\x89PNG")


def test_the_comparison_of_algorithms_learns_and_plots(capsys, monkeypatch, tmp_path):
    import compare_algorithms as example

    labels = np.arange(2000, dtype=np.int32) % 10
    images = np.eye(10, dtype=np.float32).repeat(79, 1)[labels, :784]
    monkeypatch.setattr(example, "load", lambda folder: ((images, labels), None))
    example.main(["--rounds", "8", "--epsilons", "50", "--out", str(tmp_path)])
    tf.random.set_seed(None)
    printed = capsys.readouterr().out
    scores = dict(re.findall(r"(\w+): ([\d.]+)% held out", printed))
    assert list(scores) == ["FedAvg", "FedProx", "FedAdam", "SCAFFOLD"]
    assert min(map(float, scores.values())) > 60 and printed.count("% at 50") == 3
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")
