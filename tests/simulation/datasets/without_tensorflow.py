"""Clients' data in a process that cannot import TensorFlow. It prints what it has read."""

import asyncio
import collections
import json
import sys
import tempfile
import warnings

import numpy as np
import pandas as pd

import fedcore as tff

ClientData = tff.simulation.datasets.ClientData
X = np.arange(120, dtype=np.float32).reshape(60, 2)
Y = np.arange(60)
OWNERS = tff.simulation.datasets.dirichlet_partition(Y % 3, 9, alpha=1.0, seed=0)


def plain(clients):
    return [
        [[repr(np.asarray(x).tolist()) for x in tff.structure.flatten(e)] for e in client]
        for client in clients
    ]


def seen():
    """The same with TensorFlow and without."""
    frame = pd.DataFrame({"user": OWNERS.astype(str), "a": X[:, 0], "b": X[:, 1], "y": Y})
    uneven = {"words": [list(range(y % 4)) for y in Y], "name": [f"n{y}" for y in Y]}
    found = []
    for whole in (
        ClientData.from_arrays(uneven, OWNERS),
        ClientData.from_dataframe(frame, "user", label="y"),
        ClientData.from_dataset(list(zip(X, Y, strict=True)), OWNERS),
    ):
        data = ClientData.train_test_client_split(whole.split_rows(0.25)[0], 2, seed=0)[0]
        source = data.as_data_source(3, epochs=2, shuffle=True, replace=False, seed=4)
        stream = source.iterator()
        stream.select(2)
        cohorts = [
            source.iterator().from_bytes(stream.to_bytes()).select(3),
            source.selection_fn(4)(9)[::-2],
            source.poisson_selection_fn(0.5)(1),
            source.cohort(data.client_ids[:2], round_number=3),
        ]
        found += [str(source.federated_type), stream.to_bytes().hex()]
        found += [[x.client_ids, plain(c.as_numpy_iterator() for c in x)] for x in cohorts]
        found.append(plain(x.as_numpy_iterator() for x in data.datasets(2, seed=1)))
        assert all(plain(x) == plain(x.as_numpy()) for x in cohorts)
    return found


def adding_up(kind):
    """A computation that adds up each client's labels."""
    from fedcore.arrays import namespace_of
    from fedcore.arrays.stacked import Stacked
    from fedcore.runtime import formulas
    from fedcore.runtime.eager import NUMPY
    from fedcore.runtime.sequences.reading import ClientBatches

    @formulas.in_language(NUMPY, kind)
    def add_up(column):
        totals = np.zeros(len(column), np.float32)
        for members, (_, labels) in ClientBatches(column).turns():
            totals[members] += labels.sum(axis=1)
        return Stacked(namespace_of(), totals)

    return add_up


def check_calls(source):
    import torch

    kind, cohort = source.federated_type, source.cohort([4, 0, 7])
    add_up, wanted = adding_up(kind.member), [Y[client == OWNERS].sum() for client in (4, 0, 7)]
    each = tff.federated_computation(lambda data: tff.federated_map(add_up, data), kind)
    identity = tff.federated_computation(lambda data: data, kind)
    tensors = [[tuple(map(torch.tensor, batch)) for batch in client] for client in cohort]
    for evaluator in ("fused", "plain"):
        context = tff.backends.native.local_context(evaluator=evaluator)
        with tff.framework.get_context_stack().install(context):
            for given in (cohort, list(cohort), list(map(list, cohort)), tensors):
                assert each(given) == [*map(add_up, given)] == each(identity(given)) == wanted
                assert plain(identity(given)) == plain(cohort)
                assert "add_up" in tff.explain(each, given)
    assert each([cohort[0], *tensors[1:]]) == wanted
    assert each(cohort[:0]) == []

    count = tff.torch.computation(lambda batches: sum(y.sum() for _, y in batches))
    assert count(cohort[0]) == wanted[0]


def private_process(kind, multiplier):
    add_up = adding_up(kind.member)
    factory = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(multiplier, 1.0, 1e4)
    mean = factory.create(tff.TensorType(np.float32))

    @tff.federated_computation(mean.state_type, kind)
    def next_round(state, data):
        output = mean.next(state, tff.federated_map(add_up, data))
        return output.state, collections.OrderedDict(total=output.result)

    return tff.templates.IterativeProcess(mean.initialize, next_round)


def check_repeats(source):
    process = private_process(source.federated_type, 0.0)
    cohort = source.cohort([4, 0, 4])
    first, second = map(list, cohort[:2])
    for given in (cohort, list(cohort), cohort.as_numpy(), [first, second, first]):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            _, metrics = process.next(process.initialize(), given)
        assert "same client more than once" in str(caught[0].message)
        assert metrics["total"] == Y[np.isin(OWNERS, [0, 4])].sum()


def check_a_run(source):
    process = private_process(source.federated_type, 1.0)
    with tempfile.TemporaryDirectory() as folder:
        released = tff.program.MemoryReleaseManager()
        for rounds in (2, 4):
            tff.simulation.run_training_process(
                process,
                source.poisson_selection_fn(0.5),
                rounds,
                program_state_manager=tff.program.FileProgramStateManager(folder),
                metrics_managers=[released, tff.program.CSVFileReleaseManager(f"{folder}/m.csv")],
                delta=1e-5,
            )
        assert asyncio.run(tff.program.FileProgramStateManager(folder).get_versions())[-1] == 4
    wanted = tff.privacy.epsilon(noise_multiplier=1.0, sampling_rate=0.5, rounds=4, delta=1e-5)
    np.testing.assert_allclose(released.values()[4]["epsilon"], wanted)


if __name__ == "__main__":
    sys.modules["tensorflow"] = sys.modules["keras"] = None
    rows = list(zip(X, Y, strict=True))
    for data in (ClientData.from_arrays((X, Y), OWNERS), ClientData.from_dataset(rows, OWNERS)):
        for check in (check_calls, check_repeats, check_a_run):
            check(data.as_data_source(4, shuffle=True, seed=0))
        assert (
            tff.to_type(data.element_type_structure)
            == data.as_data_source().federated_type.member.element
        )
    print(json.dumps(seen()))
