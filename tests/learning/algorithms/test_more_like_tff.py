"""Signatures, types, states and metrics are those that TFF 0.87 gave for the same programs."""

import json

import pytest

import fedcore
from learning.algorithms import more_programs
from learning.programs import plain
from learning.test_like_tff import assert_same

RECORDED = json.loads(more_programs.RESULTS.read_text())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This round dropped")
@pytest.mark.parametrize("name", more_programs.PROGRAMS)
def test_program_gives_what_tff_gave(name):
    assert_same(plain(more_programs.PROGRAMS[name](fedcore)), RECORDED[name], name)
