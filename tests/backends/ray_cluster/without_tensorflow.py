"""Clients' data on a cluster where nothing loads TensorFlow. `test_ray.py` runs this file."""

import collections
import os
import sys

import numpy as np
import pytest

import fedcore as tff
from fedcore.arrays import namespace_of
from fedcore.arrays.stacked import Stacked
from fedcore.runtime import formulas
from fedcore.runtime.eager import NUMPY
from fedcore.runtime.sequences.reading import ClientBatches

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
    "ignore:Tip. In future versions of Ray:FutureWarning",
)
ClientData = tff.simulation.datasets.ClientData
OWNERS = np.arange(400) % 10


def map_style(rows):
    class Noisy:
        def __len__(self):
            return len(OWNERS)

        def __getitem__(self, row):
            return collections.OrderedDict(y=rows["y"][row] + np.random.random(), x=rows["x"][row])

    return ClientData.from_dataset(Noisy(), OWNERS)


@pytest.mark.parametrize("make", [lambda rows: ClientData.from_arrays(rows, OWNERS), map_style])
def test_workers_read_the_batches_that_the_driver_does(context, make):
    rows = collections.OrderedDict(y=np.arange(400.0), x=np.ones((400, 500)))
    source = make(rows).as_data_source(8, shuffle=True, max_batches=2, replace=False, seed=0)
    driver = os.getpid()

    @formulas.in_language(NUMPY, source.federated_type.member)
    def add_up(column):
        totals = [sum(y.sum() for y, _ in client) for client in ClientBatches(column).each()]
        is_apart = os.getpid() != driver and "tensorflow" not in sys.modules
        return Stacked(namespace_of(), np.array(totals, np.float64) * is_apart)

    each = tff.federated_computation(lambda x: tff.federated_map(add_up, x), source.federated_type)
    select, stored = source.selection_fn(6), []
    for cohort in map(select, range(2)):
        wanted = [sum(batch["y"].sum() for batch in client) for client in cohort.as_numpy()]
        for given in (cohort, cohort.as_numpy(), list(map(list, cohort.as_numpy()))):
            assert each(given) == wanted
        stored.append(context.traffic.stored)
    assert stored[1] - stored[0] < rows["x"].nbytes
    assert "tensorflow" not in sys.modules
