"""What `make demo` runs."""

import pathlib
import re
import subprocess
import sys

import pytest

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
