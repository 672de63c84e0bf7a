"""One id that is written in two ways is refused, wherever ids come in."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.simulation import datasets
from fedcore.simulation.datasets import ClientData

PAIRS = [
    ("al", "al ", "outer spaces"),
    (" al", "al\t", "outer spaces"),
    ("al", "\xa0al", "outer spaces"),
    ("al", "\ufeffal", "outer spaces"),
    ("zo\xeb", "zoe\u0308", "Unicode form"),
    ("7", "\uff17", "Unicode form"),
]


def one_row(_):
    return tf.data.Dataset.from_tensors({"x": 1})


class Subclass(ClientData):
    client_ids = None
    serializable_dataset_fn = staticmethod(one_row)
    element_type_structure = one_row(0).element_spec

    def __init__(self, ids):
        self.client_ids = ids


ROUTES = {
    "list": lambda ids: ClientData.from_arrays([1, 2, 3], ids),
    "numpy": lambda ids: ClientData.from_arrays([1, 2, 3], np.array(ids)),
    "bytes": lambda ids: ClientData.from_arrays([1, 2, 3], [x.encode() for x in ids]),
    "categories": lambda ids: ClientData.from_arrays([1, 2, 3], pd.Categorical(ids)),
    "pandas": lambda ids: ClientData.from_dataframe(pd.DataFrame({"u": ids, "x": 1}), "u"),
    "arrow": lambda ids: ClientData.from_dataframe(pa.table({"u": ids, "x": [1, 2, 3]}), "u"),
    "function": lambda ids: ClientData.from_clients_and_tf_fn(ids, one_row),
    "tensors": lambda ids: ClientData.from_clients_and_tf_fn([x.encode() for x in ids], one_row),
    "toy": lambda ids: datasets.TestClientData({x: [1] for x in ids}),
    "files": lambda ids: datasets.FilePerUserClientData(dict.fromkeys(ids, "f"), one_row),
    "expanded": lambda ids: datasets.TransformingClientData(
        Subclass(["a"]), lambda _: lambda x: x, lambda _: ids, lambda _: "a"
    ),
    "subclass": lambda ids: Subclass(ids).as_data_source(),
    "split": lambda ids: ClientData.train_test_client_split(Subclass(ids), 1),
    "sql": lambda ids: datasets.save_to_sql_client_data(ids, one_row, "clients.sqlite"),
    "source": tff.program.ClientIdDataSource,
    "iterator": tff.program.ClientIdDataSourceIterator,
    "dirichlet": lambda labels: datasets.dirichlet_partition(labels, 1, alpha=1, seed=0),
    "shards": lambda labels: datasets.shard_partition(labels, 1, seed=0),
}


@pytest.mark.parametrize("route", ROUTES)
def test_two_spellings_are_refused_and_one_is_taken(route, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for first, second, cause in PAIRS:
        with pytest.raises(ValueError, match=f"differ only by {cause}") as caught:
            ROUTES[route]([second, "bo", first])
        assert ascii(first) in str(caught.value) and ascii(second) in str(caught.value)
    ROUTES[route](["al ", "Al", "zoe\u0308"])


def test_both_rows_are_named():
    frame = pd.DataFrame({"user": ["bo", "al", "bo", "al "], "x": 1}, index=list("pqrs"))
    text = r"column 'user', row 3 \(index 's'\): expected 'al', as in row 1 .*, found 'al '"
    with pytest.raises(ValueError, match=text):
        ClientData.from_dataframe(frame, "user")


def test_a_client_is_listed_once():
    with pytest.raises(ValueError, match="expected distinct ids, found 'al' 2 times"):
        ClientData.from_clients_and_tf_fn(["al", "bo", b"al"], one_row)
