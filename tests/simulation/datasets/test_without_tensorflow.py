"""Clients have the same rows, order and shuffles whether or not TensorFlow is installed."""

import json
import subprocess
import sys

import pytest

from simulation.datasets import without_tensorflow


@pytest.mark.slow
def test_clients_data_is_the_same_without_tensorflow():
    command = [sys.executable, without_tensorflow.__file__]
    printed = subprocess.run(command, check=True, timeout=300, stdout=subprocess.PIPE).stdout
    assert json.loads(printed) == without_tensorflow.seen()


@pytest.mark.slow
def test_reading_as_numpy_does_not_load_tensorflow():
    script = """
import sys
import fedcore as tff
data = tff.simulation.datasets.ClientData.from_arrays([5, 6, 7], ["bo", "al", "bo"])
assert list(data.as_numpy("bo")) == [5, 7]
assert [x.tolist() for x in data.as_data_source(8).cohort(["bo"]).as_numpy()[0]] == [[5, 7]]
assert not {"tensorflow", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
