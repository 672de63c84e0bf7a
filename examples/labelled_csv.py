"""Reads a CSV file of examples for train_from_csv.py, and names any cell that is of no use."""

import argparse
import difflib
from pathlib import Path

import numpy as np
import pandas as pd

MAX_CLASSES = 100
READING_ADVICE = "If the file is laid out otherwise, see --sep, --skip-rows and --encoding."


class InputError(Exception):
    """The file or the options cannot be used."""


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path)
    add("--client-column", default="client", help="who owns each row (default: client)")
    add("--label-column", default="label", help="the class to predict (default: label)")
    add("--features", nargs="+", metavar="COLUMN", help="numeric inputs (default: all the others)")
    add("--sep", default=",", help=r"what separates cells, such as ';' or '\t' (default: ,)")
    add("--decimal", default=".", choices=".,", help="the decimal mark (default: .)")
    add("--skip-rows", type=int, default=0, help="lines above the header (default: 0)")
    add("--encoding", default="utf-8", help="such as cp1252 or utf-16 (default: utf-8)")


def read_cells(options: argparse.Namespace) -> pd.DataFrame:
    """The file as text, so that the ids 007 and 7 stay apart, indexed by spreadsheet row."""
    try:
        cells = pd.read_csv(
            options.file,
            sep=options.sep,
            encoding=options.encoding,
            skiprows=options.skip_rows,
            header=None,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}.") from error
    except (ValueError, LookupError) as error:
        raise InputError(f"cannot read it: {str(error).strip()}. {READING_ADVICE}") from error
    cells.index += 1 + options.skip_rows
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    is_filled = cells != ""
    cells = cells.loc[is_filled.any(axis=1), is_filled.any(axis=0)]
    if len(cells) < 2:
        raise InputError("expected a header and rows below it, found no rows.")
    return cells.iloc[1:].set_axis(cells.iloc[0].tolist(), axis=1)


def refuse_cells(column: pd.Series, is_bad: pd.Series, expected: str, advice: str) -> None:
    if is_bad.any():
        row = is_bad.idxmax()
        raise InputError(
            f"row {row}, column {column.name!r}: expected {expected}, found {column[row]!r} "
            f"({is_bad.sum()} of {len(column)} rows). {advice}"
        )


def likely_cause(wanted: str, names: list[str]) -> str:
    """Why no column has the name `wanted`, if that can be seen."""
    for separator in ";\t|,":
        if any(wanted in name.split(separator) and name != wanted for name in names):
            return f"The separator is probably {separator!r}. "
    others = {name.casefold(): name for name in names if wanted not in names}
    close = difflib.get_close_matches(wanted.casefold(), others, 1)
    return f"Did you mean {others[close[0]]!r}? " if close else ""


def refuse_respelled(column: pd.Series, meanings: pd.Series, thing: str) -> None:
    meanings = meanings.str.normalize("NFKC").str.strip(" \u200b\u200e\u200f\u2060\ufeff")
    is_respelled = column != column.groupby(meanings, sort=False).transform("first")
    advice = "Spell them alike, in Unicode form too."
    refuse_cells(column, is_respelled, f"one spelling of each {thing}", advice)


def read_examples(options: argparse.Namespace) -> tuple[pd.Series, pd.DataFrame, pd.Series]:
    """Each row's client, features and label."""
    cells = read_cells(options)
    names = cells.columns.tolist()
    roles = [options.client_column, options.label_column]
    # A column with no name is the index that pandas writes.
    features = options.features or [name for name in names if name and name not in roles]
    for name in roles + features:
        if names.count(name) != 1:
            raise InputError(
                f"expected one column named {name!r}, found the columns {names}. "
                f"{likely_cause(name, names)}Name them with --client-column, --label-column and "
                f"--features. {READING_ADVICE}"
            )
    if not features or len({*roles, *features}) < len(roles + features):
        raise InputError("expected different columns for the client, the label and the features.")
    for name in roles:
        refuse_cells(cells[name], cells[name] == "", "a value", "Fill or remove those rows.")
    numbers = {}
    swapped_marks = str.maketrans(".,", ",." if options.decimal == "," else ".,")
    for name in features:
        numbers[name] = pd.to_numeric(cells[name].str.translate(swapped_marks), errors="coerce")
        advice = "Fill or remove those rows, leave the column out of --features, or see --decimal."
        refuse_cells(cells[name], ~(numbers[name].abs() < 1e18), "a number below 1e18", advice)
    clients, labels = (cells[name] for name in roles)
    if not 2 <= labels.nunique() <= MAX_CLASSES:
        raise InputError(
            f"column {labels.name!r}: expected 2 to {MAX_CLASSES} classes, "
            f"found {labels.nunique()}."
        )
    # Labels such as Yes and yes, or 1 and 1.0, are most likely one class.
    as_numbers = pd.to_numeric(labels, errors="coerce")
    meanings = labels.str.casefold().where(as_numbers.isna(), as_numbers.astype(str))
    refuse_respelled(labels, meanings, "class")
    refuse_respelled(clients, clients, "client")
    is_total = clients.str.fullmatch("(grand )?totals?:?", case=False) & ~clients.duplicated()
    is_total &= clients.index == clients.index[-1]
    refuse_cells(clients, is_total, "a client", "Remove the row of totals.")
    if clients.nunique() < 2:
        raise InputError(f"column {clients.name!r}: expected at least 2 clients, found 1.")
    return clients, pd.DataFrame(numbers, dtype=np.float32), labels
