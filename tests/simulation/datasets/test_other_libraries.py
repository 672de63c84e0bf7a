"""What Arrow, Polars, Hugging Face and arrays on disk mean by their data is what clients get."""

import itertools
import os
import sys
import types

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute
import pytest
from PIL import Image

from fedcore.simulation.datasets import ClientData
from simulation.datasets.test_other_forms import Counted, everything


def rows_of(arrays, count=None):
    return everything(ClientData.from_arrays(arrays, [0] * (count or len(arrays))))[0]


def examples_of(frame, **roles):
    return everything(ClientData.from_dataframe(frame, "user", **roles))[0]


FRAME = pd.DataFrame({"user": 0, "x": [5.0, 6.0, 7.0], "y": [0, 0, 1]}).iloc[[0, 2, 1]]


@pytest.mark.parametrize(
    "frame",
    [
        pa.table(FRAME),
        pa.record_batch(FRAME.rename_axis("visit")),
        pa.table(FRAME.set_index("user", append=True)),
        pl.from_arrow(pa.table(FRAME)),
        pa.table(FRAME).to_pandas(ignore_metadata=True),
    ],
)
def test_a_pandas_index_is_no_feature(frame):
    assert examples_of(frame, label="y") == [([5], 0), ([7], 1), ([6], 0)]
    assert examples_of(frame)[1] == {"x": 7, "y": 1}


def test_an_index_is_no_column_of_a_matrix_nor_a_label():
    assert rows_of(pa.table(FRAME[["x", "y"]])) == [[5, 0], [7, 1], [6, 0]]
    with pytest.raises(ValueError, match=r"label: .* 'y'. It is an index"):
        examples_of(pa.table(FRAME.set_index("y")), label="y")


HOLDERS = {
    "array": lambda x: x,
    "chunks": lambda x: pa.chunked_array([x[:1], x[1:]]),
    "polars": pl.from_arrow,
    "pandas": lambda x: pd.Series(x, dtype=pd.ArrowDtype(x.type)),
}
BLOCK = np.arange(72).reshape(3, 2, 3, 4)


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 2, 1)])
def test_tensors_keep_their_shape_and_order(holder, axes):
    given = BLOCK.transpose(axes)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(given)[1:]
    assert rows_of(HOLDERS[holder](column)) == given[1:].tolist()
    assert examples_of(pa.table({"user": [0, 0], "x": column}), features="x") == given[1:].tolist()


def test_tensors_in_lists_and_with_axes_in_doubt():
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(BLOCK)
    found = rows_of(pa.ListArray.from_arrays([0, 1, 3], tensors))
    assert found == [BLOCK[:1].tolist(), BLOCK[1:].tolist()]
    with pytest.raises(ValueError, match=r"arrays: .* permutation \[.*ascontiguousarray"):
        rows_of(pa.FixedShapeTensorArray.from_numpy_ndarray(BLOCK.transpose(0, 3, 1, 2)))


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    "column",
    [
        pa.array([7, None]),
        pa.array([True, None]),
        pa.array(["a", None]).dictionary_encode(),
        pa.array([7, None]).dictionary_encode(),
        pa.array([[7], [8, None]]),
        pa.array([[7], [None]], pa.list_(pa.int8(), 1)),
    ],
)
def test_what_is_missing_is_refused(holder, column):
    with pytest.raises(ValueError, match=r"arrays, row 1: .* a missing value"):
        rows_of(HOLDERS[holder](column))
    if not pa.types.is_nested(column.type):
        with pytest.raises(ValueError, match=r"client_ids, row 1: .* a missing value"):
            ClientData.from_arrays([1, 2], HOLDERS[holder](column))


@pytest.mark.parametrize(
    "arrays",
    [
        pa.table({"a": [7, None]}),
        pl.DataFrame({"a": [7, None]}),
        pd.DataFrame({"a": pd.Categorical([7, None])}),
        [pa.array([7]), pa.array([None], pa.int64())],
        [np.ma.array([7]), np.ma.array([8], mask=True)],
    ],
)
def test_what_is_missing_in_a_matrix_is_refused(arrays):
    with pytest.raises(ValueError, match=r"row 1: .* a missing value"):
        rows_of(arrays)


def test_arrows_other_encodings():
    assert rows_of(pa.compute.run_end_encode(pa.array([2**60 + 1] * 2))) == [2**60 + 1] * 2
    assert rows_of(pa.array([0, 2], pa.int8()).cast(pa.bool8())) == [False, True]
    ids = pa.array(["b", "a"], pa.string_view())
    assert everything(ClientData.from_arrays([1, 2], ids)) == {"a": [2], "b": [1]}
    months = pd.DataFrame({"user": 0, "x": pd.period_range("2024-01", periods=2, freq="M")})
    with pytest.raises(TypeError, match=r"column 'x': .*period"):
        examples_of(pa.table(months))


class Scaled(Counted):
    """It declares the dtype on disk, as readers of NetCDF and NIfTI do."""

    def __getitem__(self, key):
        return self.change(super().__getitem__(key))


def scaled(change):
    array = Scaled(np.arange(4, dtype=np.int16))
    array.change = change
    return array


@pytest.mark.parametrize("dtype", ["U2", object, *["T"] * hasattr(np.dtypes, "StringDType")])
def test_a_lazy_array_of_strings(dtype):
    assert rows_of(Counted(np.array(["a", "bc"], dtype)), 2) == [b"a", b"bc"]


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["b", "a"])])
def test_ids_of_polars(dtype):
    data = ClientData.from_arrays([1, 2], pl.Series(["b", "a"], dtype=dtype))
    assert everything(data) == {"a": [2], "b": [1]}


def test_a_lazy_array_has_the_dtype_that_it_gives():
    data = ClientData.from_arrays(scaled(lambda rows: rows / 4), [0] * 4)
    assert data.element_type_structure.dtype == np.float64
    assert everything(data) == {0: [0, 0.25, 0.5, 0.75]}
    assert rows_of(scaled(lambda rows: rows if len(rows) == 1 else rows * 1.0), 4) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows if len(rows) == 1 else rows / 2, "row 1: .* int16.* the float 0.5"),
        (lambda rows: np.ma.masked_equal(rows, 2), "row 2: .* a missing value"),
        (lambda rows: np.where(rows == 3, None, "a"), "row 3: expected a string, found None"),
        (lambda rows: np.eye(len(rows)), r"row 0: .* shape \(4, 1\), found \(4, 4\)"),
    ],
)
def test_a_lazy_array_that_gives_something_else_later(change, message):
    with pytest.raises(ValueError, match=f"arrays, {message}"):
        everything_in_a_cohort(ClientData.from_arrays(scaled(change), [0] * 4))


def everything_in_a_cohort(data):
    return data.as_data_source().cohort([0]).padded()[0][0].tolist()


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Each has a file of one name with values of its own. The first is the current one."""
    for value in 2, 1:
        (tmp_path / str(value)).mkdir()
        monkeypatch.chdir(tmp_path / str(value))
        np.save("rows.npy", [value] * 2)
        with h5py.File("rows.h5", "w") as file:
            file["x"] = [value] * 2
    return tmp_path / "1", tmp_path / "2"


@pytest.mark.parametrize("leaves_early", [False, True] if sys.platform == "linux" else [False])
def test_an_hdf5_file_is_found_again_from_another_folder(folders, leaves_early):
    with h5py.File("rows.h5") as file:
        os.chdir(folders[leaves_early])
        data = ClientData.from_arrays(file["x"], [0, 0])
    os.chdir(folders[1])
    assert everything(data) == {0: [1, 1]}


def test_another_file_in_its_place_is_refused(folders):
    with h5py.File("rows.h5") as file:
        data = ClientData.from_arrays(file["x"], [0, 0])
    os.replace(folders[1] / "rows.h5", "rows.h5")
    with pytest.raises(ValueError, match=r"arrays: expected the data set /x that .*rows\.h5 held"):
        everything_in_a_cohort(data)


def test_any_array_that_follows_the_current_folder_is_refused(folders):
    data = ClientData.from_arrays(scaled(lambda rows: np.load("rows.npy")[rows % 2]), [0] * 4)
    os.chdir(folders[1])
    with pytest.raises(ValueError, match="absolute path"):
        everything_in_a_cohort(data)


def test_a_zarr_array_is_found_again_from_another_folder(folders):
    group = pytest.importorskip("zarr", "3").create_group("rows.zarr")
    data = ClientData.from_arrays(group.create_array("x", data=np.array([0, 7])), [0, 0])
    os.chdir(folders[1])
    assert everything(data) == {0: [0, 7]}


def test_a_dask_array_that_declares_another_dtype():
    whole = pytest.importorskip("dask.array").arange(4, chunks=2)
    assert rows_of(whole.map_blocks(lambda x: x / 2, dtype=int)) == [0, 0.5, 1, 1.5]


COLUMNS = {"user": [0, 0, 0], "x": [0.1, 0.2, 0.4], "other": [7, 8, 9], "y": [0, 1, 1]}


class Dataset:
    """The part of Hugging Face's class that a transform needs, for where that is not installed."""

    def __init__(self, columns, transform=None):
        self.table, self.transform = pa.table(columns), transform
        self.column_names, self.features = list(columns), dict.fromkeys(columns)
        self.format = {"type": "custom"}

    from_dict = classmethod(lambda cls, columns: cls(columns))

    def with_transform(self, transform):
        return Dataset(self.table.to_pydict(), transform)

    def with_format(self, type, columns):
        return {"arrow": self.table.select(columns)}[type]

    def __len__(self):
        return len(self.table)

    def __getitem__(self, row):
        batch = self.transform(self.table.take([row]).to_pydict())
        return {name: values[0] for name, values in batch.items()}


@pytest.fixture
def hugging_face(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    return pytest.importorskip("datasets", "4")


@pytest.mark.parametrize("is_real", [False, True])
def test_a_transform_is_applied_as_indexing_applies_it(is_real, request, monkeypatch):
    if is_real:
        stored = request.getfixturevalue("hugging_face").Dataset.from_dict(COLUMNS)
    else:
        monkeypatch.setitem(sys.modules, "datasets", types.SimpleNamespace(Dataset=Dataset))
        stored = Dataset(COLUMNS)
    data = stored.with_transform(lambda b: {"z": [x + sum(b["x"]) for x in b["x"]], "y": b["y"]})
    assert examples_of(data) == [data[row] for row in range(3)]
    assert examples_of(data, features="z", label="y") == [(0.2, 0), (0.4, 1), (0.8, 1)]
    with pytest.raises(ValueError, match=r"features: .* 'x'.* format leaves it out"):
        examples_of(data, features="x")
    draws = itertools.count()
    with pytest.raises(ValueError, match=r"frame, row 0: .* random transform"):
        examples_of(stored.with_transform(lambda batch: {"x": [next(draws)]}))


@pytest.mark.parametrize("kind", [None, "numpy", "pandas", "arrow", "tensorflow"])
def test_a_formats_columns_and_a_selection_of_rows(hugging_face, kind):
    data = hugging_face.Dataset.from_dict(COLUMNS).select([2, 0]).with_format(kind, ["x", "y"])
    number = np.float32 if kind in ("numpy", "tensorflow") else float
    assert examples_of(data) == [{"x": number(0.4), "y": 1}, {"x": number(0.1), "y": 0}]
    assert rows_of(data["y"]) == [1, 0]
    with pytest.raises(ValueError, match=r"column 'x', row 1: .* a missing value"):
        examples_of(
            hugging_face.Dataset.from_dict({"user": [0, 0], "x": [1, None]}).with_format(kind)
        )


def test_hugging_faces_own_kinds_of_column(hugging_face):
    pixels = BLOCK.astype(np.uint8)[..., :3]
    features = {
        "user": hugging_face.Value("int8"),
        "image": hugging_face.Image(),
        "block": hugging_face.Array3D((2, 3, 4), "int32"),
        "y": hugging_face.ClassLabel(names=["a", "b"]),
    }
    images = list(map(Image.fromarray, pixels))
    columns = {"user": [0] * 3, "image": images, "block": BLOCK, "y": [1, 0, -1]}
    data = hugging_face.Dataset.from_dict(columns, hugging_face.Features(features))
    assert examples_of(data)[1] == {"image": pixels[1].tolist(), "block": BLOCK[1].tolist(), "y": 0}
    assert rows_of(data["image"]) == pixels.tolist()
    with pytest.raises(ValueError, match=r"column 'y', row 2: expected a class other than -1"):
        examples_of(data, features="image", label="y")
    assert examples_of(hugging_face.Dataset.from_pandas(FRAME), label="y")[1] == ([7], 1)


def test_no_format_fills_an_integer_that_a_list_lacks(hugging_face):
    data = hugging_face.Dataset.from_dict({"user": [0, 0], "x": [[[1, 2]], [[3, None]]]})
    with pytest.raises(ValueError, match=r"column 'x', row 1: .* a missing value"):
        examples_of(data.with_format("numpy"))
