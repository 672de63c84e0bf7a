"""Keras 2 programs give the results that TFF gave."""

import json

import pytest
import tensorflow as tf

import fedcore as tff
from keras2 import recorded


@pytest.mark.parametrize("name", recorded.PROGRAMS)
def test_program(name):
    expected = json.loads(recorded.RESULTS.read_text())[name]
    found = recorded.PROGRAMS[name](tff)
    assert tf.nest.flatten(found) == [
        leaf if isinstance(leaf, str) else pytest.approx(leaf, rel=2e-4, abs=2e-5)
        for leaf in tf.nest.flatten(expected)
    ]
