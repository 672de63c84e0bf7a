"""Tensors and map-style data sets as clients' data. Nothing here needs TensorFlow."""

import collections
import concurrent.futures
import random
import time

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils import data as torch_data

import fedcore as tff
from fedcore.runtime.sequences import tensors
from fedcore.runtime.sequences.reading import ClientBatches
from fedcore.torch.model import from_torch
from fedcore.types.nests import Where

datasets = tff.simulation.datasets
ClientData = datasets.ClientData
OWNERS = np.random.default_rng(0).permutation(np.repeat(np.arange(4), [1, 5, 7, 11]))
X = torch.arange(24 * 3, dtype=torch.float32).reshape(24, 3)
Y = torch.arange(24)
Pair = collections.namedtuple("Pair", "b a")


class Items(torch_data.Dataset):
    def __init__(self, item):
        self.item, self.read = item, []

    def __len__(self):
        return len(OWNERS)

    def __getitem__(self, row):
        assert type(row) is int
        self.read.append(row)
        return self.item(row)


def plain(nest):
    return [(str(x.dtype), x.tolist()) for x in map(np.asarray, tff.structure.flatten(nest))]


def read(cohort):
    return [list(map(plain, client)) for client in cohort.as_numpy()]


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int16", "uint32", "float16", "bfloat16", "float64", "complex64"]
)
def test_tensors_keep_their_dtype(dtype):
    wanted = X.numpy().astype(getattr(ml_dtypes, dtype, dtype))
    given = X.T.contiguous().T.to(getattr(torch, dtype))
    given.requires_grad_(given.is_floating_point())
    for column in (given, list(given)):
        found = list(ClientData.from_arrays(column, OWNERS).as_numpy(2))
        assert plain(np.stack(found)) == plain(wanted[OWNERS == 2])


def test_nests_of_any_library_s_arrays_are_as_numpy_s():
    def nest(x, y):
        return {"in": collections.UserDict(p=x, q=Pair(y, x[:, 0])), "out": (y,)}

    def batches(arrays, owners):
        source = ClientData.from_arrays(arrays, owners).as_data_source(4, shuffle=True, seed=1)
        return source.federated_type, read(source.cohort(owners[:3]))

    x, y = X.numpy(), Y.numpy().astype(np.int32)
    wanted = batches(nest(x, y), OWNERS)
    for convert in (torch.as_tensor, jnp.asarray):
        for owners in (convert(OWNERS), list(convert(OWNERS))):
            assert batches(nest(convert(x), convert(y)), owners) == wanted


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16])
def test_labels_may_be_tensors(dtype):
    labels = (Y % 3).to(dtype).requires_grad_(dtype.is_floating_point)
    for partition, options in (
        (datasets.shard_partition, {"seed": 0}),
        (datasets.dirichlet_partition, {"alpha": 0.5, "seed": 0}),
    ):
        wanted = partition(np.arange(24) % 3, 4, **options).tolist()
        assert partition(labels, 4, **options).tolist() == wanted
        assert partition(list(labels), 4, **options).tolist() == wanted


@pytest.mark.parametrize(
    "dataset",
    [
        torch_data.TensorDataset(X, Y),
        torch_data.Subset(
            torch_data.Subset(torch_data.TensorDataset(X.repeat(2, 1)), range(47, 9, -1)), Y - 30
        ),
        torch_data.ConcatDataset([torch_data.TensorDataset(X[:12], Y[12:])] * 2),
        Items(lambda row: (X[row], row, row / 3, row > 4)),
        Items(lambda row: {"y": np.int16(row), "x": Pair(X[row].numpy(), [Y[row], X[row]])}),
        Items(lambda row: X[row]),
    ],
)
def test_batches_are_a_data_loader_s(dataset):
    source = ClientData.from_dataset(dataset, OWNERS).as_data_source(4, epochs=2)
    for client, found in enumerate(read(source.cohort(range(4)))):
        own = torch_data.Subset(dataset, np.flatnonzero(client == OWNERS).tolist())
        assert found == list(map(plain, torch_data.DataLoader(own, batch_size=4))) * 2


def test_cohorts_shuffles_and_splits_are_those_of_arrays():
    def everything(data):
        parts = [data, *data.split_rows(0.3), *ClientData.train_test_client_split(data, 1, seed=0)]
        options = {"epochs": 3, "shuffle": True, "max_batches": 5, "replace": True, "seed": 2}
        return [read(x.as_data_source(2, **options).selection_fn(3)(7)) for x in parts]

    dataset = Items(lambda row: (X[row].bfloat16(), row, f"row {row}", [row, -row]))
    arrays = X.bfloat16(), Y, [f"row {row}" for row in range(24)], torch.stack([Y, -Y], 1)
    wanted = everything(ClientData.from_arrays(arrays, OWNERS))
    assert everything(ClientData.from_dataset(dataset, OWNERS)) == wanted


def test_a_row_is_read_once_and_only_when_a_round_reaches_it():
    dataset = Items(lambda row: (X[row], row))
    source = ClientData.from_dataset(dataset, OWNERS).as_data_source(2, shuffle=True, max_batches=2)
    clients = source.cohort([1, 3]).as_numpy()
    assert set(dataset.read) == {0}
    dataset.read.clear()
    assert [row for client in clients for _, rows in client for row in rows] == dataset.read
    assert len(dataset.read) == 8


def noisy(row):
    time.sleep(0)
    return row, torch.rand(()), np.random.random(), random.random()


def global_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


def test_random_transforms_are_live_and_the_seed_fixes_them(monkeypatch):
    def cohort(seed, round_number):
        data = ClientData.from_dataset(Items(noisy), OWNERS)
        source = data.as_data_source(4, epochs=2, seed=seed)
        return source.cohort([3, 2, 3], round_number=round_number)

    before = global_states()
    cohorts = [cohort(0, 0), cohort(0, 1), cohort(1, 0)]
    drawn = [
        number
        for client in (client for one in cohorts for client in one.as_numpy())
        for batch in client
        for number in np.concatenate(batch[1:]).round(12)
    ]
    assert len(set(drawn)) == len(drawn) == 3 * 29 * 2 * 3
    assert global_states() == before

    wanted = read(cohorts[1])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: read(cohort(0, 1)), range(8))) == [wanted] * 8
    assert read(cohorts[1][2:]) == wanted[2:]
    kind = ClientData.from_dataset(Items(noisy), OWNERS).as_data_source(4).federated_type.member
    # Together, or as a client that is too large to hold.
    for limit in (tensors.MAX_BYTES, 100):
        monkeypatch.setattr(tensors, "MAX_BYTES", limit)
        clients = ClientBatches(cohorts[1].column(kind, Where("cohort"))).each()
        assert [list(map(plain, client)) for client in clients] == wanted


@pytest.mark.slow
@pytest.mark.parametrize("draws_globally", [False, True])
def test_training_on_random_transforms_resumes_exactly(draws_globally, tmp_path):
    class Network(torch.nn.Linear):
        def forward(self, x):
            scale = np.random.random() if draws_globally else 1
            return super().forward(torch.nn.functional.dropout(x.mul_(scale), 0.5))

    def run(folder, rounds):
        dataset = Items(lambda row: (X[row] / 72 + sum(noisy(row)[1:]), row % 2))
        data = ClientData.from_dataset(dataset, OWNERS)
        source = data.as_data_source(2, epochs=2, shuffle=True, replace=True, seed=0)
        torch.manual_seed(0)
        spec = source.federated_type.member.element
        model = from_torch(Network(3, 2), torch.nn.functional.cross_entropy, spec)
        optimizer = tff.learning.optimizers.build_sgdm(0.1)
        process = tff.learning.algorithms.build_weighted_fed_avg(model, optimizer)
        manager = tff.program.FileProgramStateManager(tmp_path / folder)
        state = tff.simulation.run_training_process(
            process, source.selection_fn(12), rounds, program_state_manager=manager
        )
        return plain(process.get_model_weights(state).trainable)

    assert run("stopped", 1) != run("stopped", 3) == run("whole", 3)


def test_outside_a_round_transforms_draw_as_they_would_alone():
    examples = ClientData.from_dataset(Items(lambda _: torch.rand(())), OWNERS).as_numpy(1)
    torch.manual_seed(5)
    found = [*examples, *examples]
    torch.manual_seed(5)
    assert found == [torch.rand(()).item() for _ in range(10)]


def test_a_hugging_face_data_set_is_read_as_it_is_indexed():
    library = pytest.importorskip("datasets")
    stored = library.Dataset.from_dict({"ids": X.long().tolist(), "label": Y.tolist()})
    doubled = stored.with_transform(lambda rows: {**rows, "label": [2 * y for y in rows["label"]]})
    for dataset, labels in ((stored, Y), (stored.with_format("torch"), Y), (doubled, 2 * Y)):
        found, wanted = (
            read(data.as_data_source(4).cohort(range(4)))
            for data in (
                ClientData.from_dataset(dataset, OWNERS),
                ClientData.from_arrays({"ids": X.long(), "label": labels}, OWNERS),
            )
        )
        assert found == wanted


class Stream(torch_data.IterableDataset):
    def __len__(self):
        return 24

    def __iter__(self):
        return iter(X)


OWN = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("dataset", "error", "message"),
    [
        (Stream(), TypeError, "dataset: expected a map-style data set.*Stream"),
        (torch_data.DataLoader(X), TypeError, "dataset: expected a map-style data set"),
        (torch_data.TensorDataset(X[:5]), ValueError, "dataset: expected 24 rows.*found 5"),
        (Items(lambda _: OWN.random()), ValueError, r"dataset\[0\]: .*generator of its own"),
        (Items(lambda row: {"x": row, "y": None}), TypeError, r"dataset\[0\], field y: .*None"),
        (Items(lambda _: X.to_sparse()), TypeError, r"dataset\[0\]: expected a dense tensor"),
        (
            Items(lambda row: {"x": X[: 1 + (row == 9)]}),
            ValueError,
            r"dataset\[9\], field x: expected the shape \(1, 3\), as in row 0, found \(2, 3\)",
        ),
        (Items(lambda row: 0.5 if row == 9 else 1), TypeError, r"dataset\[9\]: expected int64"),
        (Items(lambda row: {"xy"[row == 9]: 1}), TypeError, r"dataset\[9\]: .*the fields y"),
        (Items(lambda row: 1 / (row - 9)), ZeroDivisionError, "division"),
    ],
)
def test_a_bad_data_set_is_refused_by_name(dataset, error, message):
    before = global_states()
    with pytest.raises(error, match=message):
        read(ClientData.from_dataset(dataset, OWNERS).as_data_source(4).cohort(range(4)))
    assert global_states() == before


def test_from_arrays_says_where_other_things_go():
    with pytest.raises(TypeError, match=r"arrays: .*`ClientData\.from_dataset`"):
        ClientData.from_arrays(torch_data.TensorDataset(X), OWNERS)
    with pytest.raises(TypeError, match=r"arrays\.x: expected a dense tensor"):
        ClientData.from_arrays({"x": X.to_sparse()}, OWNERS)
