"""A file as people save it gives what the clean one gives, or an error with the likely cause."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest

from fedcore.simulation.datasets import ClientData
from simulation.datasets.test_other_forms import everything

CLEAN = "user,x,w,y\nal,0.5,1,0\nbo,1.5,2,1\nal,2.5,3,1\nbo,3.5,4,0\n"
WANTED = {"al": [([0.5, 1], 0), ([2.5, 3], 1)], "bo": [([1.5, 2], 1), ([3.5, 4], 0)]}
READERS = {"pandas": pd.read_csv, "polars": pl.read_csv, "arrow": pa.csv.read_csv}


def read(library, text, **roles):
    frame = READERS[library](io.BytesIO(text.encode()))
    return everything(ClientData.from_dataframe(frame, "user", **roles))


def with_cell(cell):
    return CLEAN.replace("2.5", f'"{cell}"')


@pytest.mark.parametrize("library", READERS)
@pytest.mark.parametrize(
    "text",
    [CLEAN, pd.read_csv(io.StringIO(CLEAN)).to_csv(), CLEAN.replace("\n", ",\n")],
    ids=["clean", "index", "separator at the end"],
)
def test_what_holds_no_data_is_no_feature(library, text):
    assert read(library, text, label="y") == WANTED


@pytest.mark.parametrize("library", READERS)
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_cell("?"), r"column 'x', row 2: .* '\?'.* marks a missing value"),
        (with_cell("2,5"), "column 'x', row 2: .* '2,5'.* decimal comma"),
        (with_cell("2.5 kg"), "column 'x', row 2: .* a unit"),
        (with_cell("\u22122.5"), "column 'x', row 2: .* a plain -"),
        (with_cell("2\uff0e5"), "column 'x', row 2: .* Unicode"),
        (with_cell("1/2/2024"), "column 'x', row 2: .* a date"),
        (with_cell("ask Bo"), "column 'x', row 2: .* 'ask Bo'.* a note"),
        (with_cell("inf"), "column 'x', row 2: expected a finite number"),
        (CLEAN.replace("3,1", "3,"), "column 'y', row 2: .* a missing value.* an empty cell"),
        (CLEAN.replace("3,1", "3,yes"), "column 'y', row 2: .* 'yes'.* a boolean"),
        (
            CLEAN.replace(",0\n", ",cat\n").replace(",1\n", ",dog\n"),
            "'y', row 0: .*'cat'.*factorize",
        ),
        (CLEAN + CLEAN, "column 'x', row 4: .* header is probably repeated"),
        (CLEAN + "Total,8,10,2\n", "column 'user', row 4: .* 'Total'.* adds up the others"),
        (CLEAN + ",,,\n", "column 'user', row 4: .* empty line"),
        (CLEAN.replace(",", ";"), "client_column: .* wrong separator.* sep=';'"),
        (CLEAN.replace(",", "\t"), r"client_column: .* sep='\\t'"),
        (CLEAN.replace("user", "User "), "client_column: .* Did you mean 'User '"),
        (CLEAN.replace("user", "users"), "client_column: .* Did you mean 'users'"),
        (CLEAN.replace(",y", ",Y"), "label: .* found 'y'. Did you mean 'Y'"),
        ("Report,a,b,c\n" + CLEAN, "client_column: .* in row 0.*skiprows"),
        (CLEAN.partition("\n")[2], "client_column: .* no header"),
    ],
)
def test_the_cause_is_named(library, text, message):
    with pytest.raises(ValueError, match=message):
        read(library, text, label="y")


@pytest.mark.parametrize("library", READERS)
@pytest.mark.parametrize(
    "roles", [{"features": "x"}, {"label": "x"}, {"label": "y", "sample_weight": "x"}]
)
@pytest.mark.parametrize("cell", ["", "-"])
def test_a_gap_is_refused_in_every_role(library, roles, cell):
    with pytest.raises(ValueError, match=r"column 'x', row 2: .* missing value"):
        read(library, CLEAN.replace("2.5", cell), **roles)


def test_a_missing_label_among_arrays():
    frame = pd.read_csv(io.StringIO(CLEAN.replace("3,1", "3,")))
    x, y = frame[["x", "w"]], frame["y"]
    for arrays, subject in [((x, y), r"\[1\]"), ({"x": x, "y": frame[["y"]].to_numpy()}, r"\.y")]:
        with pytest.raises(ValueError, match=f"arrays{subject}, row 2: expected a label"):
            ClientData.from_arrays(arrays, frame["user"])
    masked = ClientData.from_arrays((x, frame[["w", "y"]]), frame["user"])
    np.testing.assert_equal(everything(masked)["al"][1][1], [3, np.nan])


@pytest.mark.parametrize("library", READERS)
def test_a_second_column_of_the_label_is_no_feature(library):
    with pytest.raises(ValueError, match="one column named 'y'"):
        read(library, "user,x,y,y\nal,1,2,2\n", label="y")


def test_a_dirty_cell_by_other_routes():
    frame = pd.read_csv(io.StringIO(with_cell("?"))).set_axis(list("pqrs"))
    with pytest.raises(ValueError, match=r"column 'x', row 2 \(index 'r'\): .* as bytes"):
        ClientData.from_dataframe(frame, "user")
    for arrays, subject in [
        (frame["x"], "arrays"),
        (frame[["w", "x"]], "arrays, column 'x'"),
        (frame[["w", "x"]].to_numpy(), "arrays"),
        (frame["x"].to_numpy(str), "arrays"),
    ]:
        with pytest.raises(ValueError, match=rf"^{subject}, row 2.* '\?'"):
            ClientData.from_arrays(arrays, frame["user"])


@pytest.mark.parametrize("text", [["07", "8", "K1A", "9"], [b"1", b"2", b"?", b"3"], list("ab?c")])
def test_text_that_is_meant_stays_text(text):
    data = ClientData.from_dataframe(pd.DataFrame({"user": 0, "x": text}), "user", features="x")
    assert everything(data) == {0: np.array(text, "S").tolist()}


def test_lines_with_more_cells_than_the_header():
    with pytest.raises(ValueError, match=r"column 'y': .*index_col=False"):
        read("pandas", "user,x,y\nal,1,2,\nbo,3,4,\n")


@pytest.mark.parametrize("library", READERS)
def test_a_client_may_be_called_total(library):
    assert read(library, CLEAN + "Total,7,2,1\n", label="y") == {**WANTED, "Total": [([7, 2], 1)]}
    for totals in ("Total,8,,\n", "Total,,,\n"):
        with pytest.raises(ValueError, match="adds up the others"):
            read(library, CLEAN + totals)


def test_codes_categories_and_lists_of_digits_are_text():
    rooms = ["1", "2", "none"]
    for text, column in [
        (["0150", "5003", "-"], pd.Series),
        (rooms, pd.Categorical),
        (rooms, lambda x: pa.array(x).dictionary_encode()),
        (list("3.1"), list),
    ]:
        data = ClientData.from_arrays(column(text), [0] * 3)
        assert everything(data) == {0: np.array(text, "S").tolist()}
    frame = pd.DataFrame({"user": 0, "x": 1.0, "y": pd.Categorical(rooms)})
    for given in (frame, pa.table(frame)):
        with pytest.raises(ValueError, match=r"column 'y', row 2: .* 'none'"):
            ClientData.from_dataframe(given, "user", label="y")


def test_an_empty_last_column_is_not_always_a_shift():
    files = pd.read_csv(io.StringIO(CLEAN.replace("\n", ",\n")))
    joined = pd.concat([files[:2], files[2:].reset_index(drop=True)])
    dated = pd.read_csv(io.StringIO(CLEAN)).set_axis(pd.date_range("2024", periods=4))
    for frame in (joined, dated.assign(note=np.nan)):
        data = ClientData.from_dataframe(frame, "user", features=["x", "w"], label="y")
        assert everything(data) == WANTED


def test_a_files_index_is_no_feature_after_a_column_is_put_before_it():
    frame = pd.read_csv(io.StringIO(pd.read_csv(io.StringIO(CLEAN)).to_csv()))
    frame.insert(0, "user", frame.pop("user"))
    assert everything(ClientData.from_dataframe(frame, "user", label="y")) == WANTED


def test_dummies_beside_numbers_are_one_matrix():
    frame = pd.get_dummies(pd.DataFrame({"x": [0.5, 2], "town": ["a", "b"]}))
    assert everything(ClientData.from_arrays(frame, [0, 0])) == {0: [[0.5, 1, 0], [2, 0, 1]]}
