import json

import keras
import numpy as np
import pandas as pd
import pytest

import labelled_csv
import train_from_csv as example


def read(tmp_path, content, *options):
    path = tmp_path / "data.csv"
    path.write_bytes(content)
    clients, x, y = labelled_csv.read_examples(example.parse_options([str(path), *options]))
    return clients.tolist(), x.to_dict("list"), y.tolist()


@pytest.mark.slow
def test_it_trains_resumes_and_plots(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal([1000, 0], [100, 1], (600, 2))
    labels = np.where((x[:, 0] - 1000) / 100 > x[:, 1], "yes", "no")
    frame = pd.DataFrame({"user": rng.integers(0, 20, 600), "a": x[:, 0], "b": x[:, 1]})
    frame.assign(bought=labels).to_csv(tmp_path / "data.csv")
    output = tmp_path / "out"
    options = [str(tmp_path / "data.csv"), "--output", str(output)]
    options += ["--client-column", "user", "--label-column", "bought"]

    example.main([*options, "--rounds", "4"])
    first_rows = (output / "metrics.csv").read_bytes()
    example.main([*options, "--rounds", "15"])
    assert (output / "metrics.csv").read_bytes().startswith(first_rows)
    assert pd.read_csv(output / "metrics.csv")["key"].tolist() == list(range(16))
    assert (output / "metrics.png").read_bytes().startswith(b"\x89PNG")
    classes = np.array(json.loads((output / "settings.json").read_text())["classes"])
    logits = keras.saving.load_model(output / "model.keras")(x).numpy()
    assert np.mean(classes[logits.argmax(axis=1)] == labels) > 0.9
    with pytest.raises(SystemExit, match="holds a run with other"):
        example.main([*options, "--features", "a"])


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (b"client,x,label\n007,1.5,NA\n7,-2,b\n", []),
        (b"\xef\xbb\xbfclient , x,label,\r\n007, 1.5 ,NA,\r\n,,,\r\n\r\n7,-2,b,\r\n", []),
        (b"Title\nclient;x;label\n007;1,5;NA\n7;-2;b", ["--sep=;", "--decimal=,", "--skip-rows=1"]),
    ],
)
def test_files_as_people_save_them(tmp_path, content, options):
    assert read(tmp_path, content, *options) == (["007", "7"], {"x": [1.5, -2]}, ["NA", "b"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cannot read it"),
        (b"client,x,label\n", "found no rows"),
        (b"client;x;label\na;1;p\n", "--sep"),
        (b"client,x,label\n\xe9,1,p\n", "--encoding"),
        (b"client,x,x,label\na,1,1,p\n", "one column named 'x'"),
        (b"client,x,label\na,1,p\n\nb,n/a,q\n", "row 4, column 'x': expected a number"),
        (b"client,x,label\na,1,p\n,1,q\n", "row 3, column 'client'"),
        (b"client,x,label\na,1,p\nb,1\n", "row 3, column 'label'"),
        (b"client,x,label\na,1,p\nb,1,p\n", "2 to 100 classes"),
        (b"client,x,label\na,1,Yes\nb,1,yes\n", "one spelling"),
        (b"client,x,label\na,1,1\nb,1,1.0\n", "one spelling"),
        ("client,x,label\n\xe9,1,p\ne\u0301,1,q\n".encode(), "row 3, .* spelling of each client"),
        (b"client,x,label\na,1,p\nb,1,q\nTotal,2,p\n", "row 4, .* row of totals"),
        (b"client,x,Labels\na,1,p\n", "Did you mean 'Labels'"),
        (b"client\tx\tlabel\na\t1\tp\n", r"separator is probably '\\t'"),
        (b"client,x,label\na,1,p\na,1,q\n", "at least 2 clients"),
    ],
)
def test_an_unusable_file_gets_a_message_that_names_the_cause(tmp_path, content, message):
    with pytest.raises(labelled_csv.InputError, match=message):
        read(tmp_path, content)


def test_the_most_classes(tmp_path):
    rows = [b"client,x,label", *(b"%d,1,%d" % (row, row) for row in range(101))]
    assert len(read(tmp_path, b"\n".join(rows[:-1]))[2]) == 100
    with pytest.raises(labelled_csv.InputError, match="2 to 100 classes, found 101"):
        read(tmp_path, b"\n".join(rows))
