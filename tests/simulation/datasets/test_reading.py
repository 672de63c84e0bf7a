"""Arrays and frames as users hold them: the same data as clean input, or a named cause."""

import collections
import dataclasses
import io
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import shorthand
from fedcore.simulation.datasets import ClientData
from fedcore.types.nests import Where


def rows_by_client(ids):
    data = ClientData.from_arrays(np.arange(len(ids)), ids)
    cohort = data.as_data_source(len(ids), replace=False).iterator().select(len(data.client_ids))
    packed = shorthand.packed(
        cohort.column(data.as_data_source(1).federated_type.member, Where("cohort"))
    )
    rows = np.split(packed.parts[0], packed.parts[2][:-1, 0])
    found = dict(zip(cohort.client_ids, rows, strict=True))
    return [(client, found[client].tolist()) for client in data.client_ids]


def examples(data, client):
    (batch,) = data.create_tf_dataset_for_client(client).batch(1000).as_numpy_iterator()
    return batch


def column_read(column):
    frame = pd.DataFrame({"user": 0, "x": column})
    return examples(ClientData.from_dataframe(frame, "user"), 0)["x"]


NUMBERS = [10, 2, 10, -1]
WORDS = ["é", "B", "é", "A b"]


@pytest.mark.parametrize(
    "ids",
    [
        NUMBERS,
        tuple(NUMBERS),
        [10.0, 2, np.int8(10), -1],
        np.array(NUMBERS, np.int8),
        np.array(NUMBERS, ">i4"),
        np.array(NUMBERS, np.float16),
        np.array(NUMBERS, object),
        np.array(NUMBERS)[:, None],
        np.ma.array(NUMBERS),
        tf.constant(NUMBERS),
        pd.Series(NUMBERS, index=[3, 3, 1, 0], dtype="Int64"),
        pd.Series(NUMBERS, dtype="Float64"),
        pd.Categorical(NUMBERS, categories=[99, 10, 2, -1]),
        pd.Index(NUMBERS),
    ],
)
def test_integer_ids_in_any_form(ids):
    found = rows_by_client(ids)
    assert found == [(-1, [3]), (2, [1]), (10, [0, 2])]
    assert {type(client) for client, _ in found} == {int}


@pytest.mark.parametrize(
    "ids",
    [
        WORDS,
        list(np.array(WORDS)),
        [word.encode() for word in WORDS],
        np.array(WORDS),
        np.array(WORDS, ">U9"),
        np.repeat(WORDS, 2)[::2],
        np.char.encode(WORDS, "utf-8"),
        tf.constant(WORDS),
        pd.Series(WORDS),
        pd.Series(WORDS, dtype="string"),
        pd.Series(WORDS, dtype="category"),
        pd.Categorical(WORDS, categories=["é", "", "unused", "B", "A b"]),
        pd.CategoricalIndex(WORDS),
    ],
)
def test_string_ids_in_any_form(ids):
    found = rows_by_client(ids)
    assert found == [("A b", [3]), ("B", [1]), ("é", [0, 2])]
    assert {type(client) for client, _ in found} == {str}


@pytest.mark.parametrize("seed", range(30))
def test_grouping_agrees_with_a_dict(seed):
    random = np.random.default_rng(seed)
    letters = ["a", "b", "Z", "0", "é", "ß", "語", "\U0001f600"]
    pools = [
        random.integers(-5, 5, 20),
        random.integers(-(2**63), 2**63, 20),
        random.integers(2**64 - 50, 2**64, 20, dtype=np.uint64),
        np.array(["".join(random.choice(letters, random.integers(1, 15))) for _ in range(20)]),
        np.array([start * 12 + end for start in letters for end in letters]),
        np.array(["語a" * 9 + "".join(random.choice(letters, 5)) for _ in range(20)]),
    ]
    ids = random.choice(pools[seed % 6], random.integers(1, 200))
    expected = collections.defaultdict(list)
    for row, client in enumerate(ids.tolist()):
        expected[client].append(row)
    assert rows_by_client(ids) == rows_by_client(ids.tolist()) == sorted(expected.items())
    assert rows_by_client(list(ids)) == sorted(expected.items())


@pytest.mark.parametrize("last", ["1\0", "1\0a", "long" * 100])
def test_ids_that_only_look_alike_stay_apart(last):
    ids = ["1", "01", "1 1", "a ", "nan", "é", last]
    assert rows_by_client(ids) == sorted((name, [row]) for row, name in enumerate(ids))


@pytest.mark.parametrize(
    ("ids", "error", "text"),
    [
        (["a", None, "b"], ValueError, r"row 1: .* a missing value.*\(1 of 3 rows\)"),
        (["a", "b", np.nan], ValueError, "row 2: .* a missing value"),
        ([1, pd.NA, 2], ValueError, "row 1: .* a missing value"),
        (np.array([1, np.nan, np.nan]), ValueError, r"row 1: .*\(2 of 3 rows\)"),
        (np.ma.array([1, 2, 3], mask=[0, 0, 1]), ValueError, "row 2: .* a missing value"),
        (pd.Series([1, None, 2], [7, 8, 9], "Int64"), ValueError, r"row 1 \(index 8\): .* missing"),
        (pd.Categorical(["a", "b", None]), ValueError, "row 2: .* a missing value"),
        (["a", "", "b"], ValueError, "row 1: expected a string that is not blank"),
        (np.array(["a", "b", " "]), ValueError, "row 2: expected a string that is not blank"),
        ([1, 2, "1"], TypeError, "row 2: expected an integer, as in row 0, found the str '1'"),
        (["1", 1, 2], TypeError, "row 1: expected a string, as in row 0, found the int 1"),
        ([1, 2.5, 3], ValueError, "row 1: .* the float 2.5"),
        (np.array([1, 2, np.inf]), ValueError, "row 2: .* the float inf"),
        (np.array([1, 2**24, 3], np.float32), ValueError, "row 1: .* may have been rounded"),
        ([1, 2**64, 3], ValueError, "row 1: .* at most 64 bits"),
        ([1, True, 3], TypeError, "row 1: .* the bool True"),
        ([(1, 2), (3, 4), (5, 6)], TypeError, r"row 0: .* the tuple \(1, 2\)"),
        ([b"a", b"\xff", b"b"], ValueError, "row 1: expected UTF-8"),
        (np.zeros(3, "M8[D]"), TypeError, r"datetime64\[D\].*astype\(str\)"),
        (np.zeros((3, 2), int), ValueError, r"shape \(3, 2\)"),
        ("abc", TypeError, "expected an array"),
        ({1, 2, 3}, TypeError, "expected an array"),
        ([], ValueError, "at least one row"),
    ],
)
def test_bad_ids(ids, error, text):
    with pytest.raises(error, match=f"^client_ids.*{text}"):
        ClientData.from_arrays(np.arange(3), ids)


def test_nests_keep_their_containers_and_lists_are_rows():
    pair = collections.namedtuple("Pair", "z a")
    nest = {
        "t": (np.arange(3, dtype=np.uint8), pair([0.5, 1, 2], [[1, 2], [3, 4], [5, 6]])),
        "o": collections.OrderedDict(z=["x", "y", "é"], a=[True, False, True], b=[1, 2**40, 3]),
        "m": [np.ones(2, np.float16)] * 3,
    }
    data = ClientData.from_arrays(nest, ["u"] * 3)
    expected = tf.data.Dataset.from_tensor_slices(nest)
    assert repr(data.element_type_structure) == repr(expected.element_spec)
    np.testing.assert_equal(examples(data, "u"), next(expected.batch(3).as_numpy_iterator()))


def test_records_become_ordered_dicts():
    record = dataclasses.make_dataclass("Record", ["y", "x"])
    structured = np.array([(1, 0.5), (2, 1.5)], [("y", ">i4"), ("x", "f4")])
    for nest in structured, record(structured["y"], structured["x"]):
        found = examples(ClientData.from_arrays(nest, [0, 0]), 0)
        assert type(found) is collections.OrderedDict
        assert [(k, v.tolist()) for k, v in found.items()] == [("y", [1, 2]), ("x", [0.5, 1.5])]


@pytest.mark.parametrize(
    ("nest", "error", "text"),
    [
        ({"a": (np.ones(3), np.ones(2))}, ValueError, r"arrays.a\[1\]: expected 3 rows.*found 2"),
        ([np.ones(3), np.ones(3)], ValueError, "put several arrays in a tuple"),
        ({"a": [[1], [2], [[3]]]}, ValueError, r"arrays.a, row 2: expected the shape \(1,\)"),
        ({"a": [[1], [None], [3]]}, ValueError, "arrays.a, row 1: .* a missing value"),
        ({"a": [[[1], [2]], [[1], [2, 3]], [[1], [2]]]}, ValueError, "arrays.a, row 1: "),
        ({"a": [[[1], [2, 3]]] * 3}, TypeError, "arrays.a, row 0: .* the list"),
        ({"a": [1, "2", 3]}, ValueError, "arrays.a, row 1: expected a number, .* stored as text"),
        ({"a": [1, 2, 2**70]}, ValueError, "arrays.a, row 2: .* 64 bits"),
        ({"a": ["a", "\ud800", "b"]}, ValueError, "arrays.a, row 1: expected valid Unicode"),
        ({"a": np.ma.masked_equal([[1], [0], [1]], 0)}, ValueError, "arrays.a, row 1: .* missing"),
        ({"a": np.float32(1)}, TypeError, "arrays.a: .* a scalar"),
        ({"a": None}, TypeError, "arrays.a: .* None"),
        ({"a": tf.sparse.eye(3)}, TypeError, "arrays.a: expected a dense array"),
        ({1: np.ones(3)}, TypeError, "arrays: .* string keys"),
        ({}, ValueError, "at least one array"),
    ],
)
def test_bad_arrays(nest, error, text):
    with pytest.raises(error, match=text):
        ClientData.from_arrays(nest, [0, 1, 0])


def test_a_frame_from_a_file():
    text = "größe (cm),user,n,note\n1.5,zoë,1,=A1\n,al,2,b\n3,zoë,3,語\n"
    frame = pd.read_csv(io.StringIO(text)).set_axis(["r", "r", "q"])
    for given in frame, frame.set_index("user"), frame.convert_dtypes():
        data = ClientData.from_dataframe(given, "user")
        assert data.client_ids == ["al", "zoë"]
        assert [(name, x.tolist()) for name, x in examples(data, "zoë").items()] == [
            ("größe (cm)", [1.5, 3.0]),
            ("n", [1, 3]),
            ("note", [b"=A1", "語".encode()]),
        ]
        assert np.isnan(examples(data, "al")["größe (cm)"]).all()
        assert "größe (cm)=float64[?]" in str(data.as_data_source(2).federated_type)


def test_columns_without_a_header_are_named_by_number():
    data = ClientData.from_dataframe(pd.DataFrame([[5, 7, 9]]), 1)
    assert data.client_ids == [7] and list(data.element_type_structure) == ["0", "2"]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.array([1, 2**60 + 1], "Int64"), np.array([1, 2**60 + 1])),
        (pd.array([1, 2], "UInt8"), np.array([1, 2], np.uint8)),
        (pd.array([True, False], "boolean"), np.array([True, False])),
        (pd.array([1.5, None], "Float32"), np.array([1.5, np.nan], np.float32)),
        (pd.Categorical([30, 10]), np.array([30, 10])),
        (pd.Categorical(["b", "a"]), np.array([b"b", b"a"], object)),
        (pd.arrays.SparseArray([0, 4]), np.array([0, 4])),
        (pd.Series([1, 2], dtype=object), np.array([1, 2])),
        (pd.Series([1, 2**63], dtype=object), np.array([1, 2**63], np.uint64)),
        (pd.Series([0.1, np.nan], dtype=object), np.array([0.1, np.nan])),
        (pd.Series(["", "a\0"]), np.array([b"", b"a\0"], object)),
        (pd.Series([[1, 2], [3, 4.5]]), np.array([[1, 2], [3, 4.5]])),
        (pd.Series(list(np.eye(2, dtype=np.float32))), np.eye(2, dtype=np.float32)),
    ],
)
def test_columns_keep_their_values_and_dtypes(column, expected):
    found = column_read(column)
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("column", "error", "text"),
    [
        (pd.array([1, None], "Int64"), ValueError, ", row 1: .* a missing value"),
        (pd.Categorical([1, None]), ValueError, ", row 1: .* a missing value"),
        (pd.Series(["a", None], ["p", "q"]), ValueError, r", row 1 \(index 'q'\): .* missing"),
        (pd.Series([1, None], dtype=object), ValueError, ", row 1: .* a missing value"),
        (pd.Series([1.5, "n/a"]), ValueError, ", row 1: .* the str 'n/a'"),
        (pd.Series([{}, {}]), TypeError, ", row 0: .* the dict"),
        (pd.to_datetime(["2024-01-01"]), TypeError, ": .* datetime64"),
        (pd.to_datetime(["2024-01-01"], utc=True), TypeError, ", row 0: .* Timestamp"),
        (pd.to_timedelta([1], "s"), TypeError, ": .* timedelta64"),
    ],
)
def test_bad_columns(column, error, text):
    with pytest.raises(error, match=f"^column 'x'{text}"):
        column_read(column)


@pytest.mark.parametrize(
    ("labels", "error", "text"),
    [
        (["user", "x", "x"], ValueError, "one column named 'x', found 2"),
        (["user", "user"], ValueError, "one column named 'user', found 2"),
        (["user", 1, "1"], ValueError, "one column named '1', found 2"),
        (["user", ("a", "b")], TypeError, "the tuple"),
        (["user", ""], TypeError, "not empty"),
        (["User ", "x"], ValueError, r"one of \['User ', 'x'\], found 'user'"),
        (["user"], ValueError, "a column besides 'user'"),
    ],
)
def test_bad_frames(labels, error, text):
    with pytest.raises(error, match=text):
        ClientData.from_dataframe(pd.DataFrame([range(len(labels))], columns=labels), "user")


def test_a_missing_id_in_a_frame_names_its_column():
    frame = pd.read_csv(io.StringIO("user,x\n1,1\n,2\n"))
    with pytest.raises(ValueError, match=r"column 'user', row 1: .* a missing value"):
        ClientData.from_dataframe(frame, "user")
    with pytest.raises(ValueError, match="at least one row"):
        ClientData.from_dataframe(frame[:0], "user")
    with pytest.raises(TypeError, match="a Hugging Face Dataset, found str"):
        ClientData.from_dataframe("data.csv", "user")


def test_a_memory_map_is_read_only_where_it_is_selected(tmp_path):
    stored = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (4000, 4000))
    stored[:, 0] = np.arange(4000)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    ids = np.arange(4000) * 7 % 1000
    tracemalloc.start()
    try:
        data = ClientData.from_arrays((mapped[:, ::2], mapped), ids)
        source = ClientData.train_test_client_split(data, 10)[0].as_data_source(2, shuffle=True)
        iterator = source.iterator()
        cohort = iterator.select(500)
        column = cohort.column(source.federated_type.member, Where("cohort"))
        rows = shorthand.packed(column.chunk(3, 4)).parts[0][:, 0]
        iterator.to_bytes()
        next(iter(data.create_tf_dataset_from_all_clients()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sorted(rows) == np.flatnonzero(ids == cohort.client_ids[3]).tolist()
    assert peak < mapped.nbytes / 8


@pytest.mark.parametrize("dtype", [np.int64, "U6"])
def test_no_python_object_is_made_for_each_client(dtype):
    ids = np.arange(100_000, 200_000)[::-1].astype(dtype)
    before = sys.getallocatedblocks()
    data = ClientData.from_arrays(np.zeros(len(ids)), ids)
    train, _ = ClientData.train_test_client_split(data, 100)
    cohort = train.as_data_source(2).iterator().select(50_000)
    assert len(examples(data, ids[5])) == 1
    assert sys.getallocatedblocks() - before < len(cohort) / 2


def test_pandas_is_not_needed():
    program = (
        "import sys; sys.modules['pandas'] = None\n"
        "from fedcore.simulation import datasets\n"
        "ids = datasets.iid_partition(4, 2, seed=0)\n"
        "assert 'tensorflow' not in sys.modules\n"
        "assert datasets.ClientData.from_arrays([1, 2, 3, 4], ids).client_ids == [0, 1]"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


def test_the_deepest_nest_of_arrays():
    def nested(levels):
        return (nested(levels - 1),) if levels else np.arange(2)

    source = ClientData.from_arrays(nested(99), [0, 1]).as_data_source(2)
    assert len(source.iterator().select(1)) == 1
    with pytest.raises(ValueError, match="at most 100 levels"):
        ClientData.from_arrays(nested(100), [0, 1])
