"""Trains a Keras classifier by federated averaging on a CSV file with one row for each example.

    python examples/train_from_csv.py data.csv --client-column user --label-column bought

Stop it at any moment: the same command goes on from the last checkpoint, and a larger --rounds
trains further. The labels may have 2 to 100 classes. It needs pandas and matplotlib.
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import fedcore as tff

MAX_CLASSES = 100
MAX_EVALUATED_CLIENTS = 1000
READING_ADVICE = "If the file is laid out otherwise, see --sep, --skip-rows and --encoding."


class InputError(Exception):
    """The file or the options cannot be used."""


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise ValueError(text)
        return int(text)

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("file", type=Path)
    add("--client-column", default="client", help="who owns each row (default: client)")
    add("--label-column", default="label", help="the class to predict (default: label)")
    add("--features", nargs="+", metavar="COLUMN", help="numeric inputs (default: all the others)")
    add("--output", type=Path, default=Path("run"), help="the folder to write (default: run)")
    add("--rounds", type=positive, default=50, help="the last round (default: 50)")
    add("--clients-per-round", type=positive, default=10, help="(default: 10)")
    add("--seed", type=positive, default=1, help="(default: 1)")
    add("--sep", default=",", help=r"what separates cells, such as ';' or '\t' (default: ,)")
    add("--decimal", default=".", choices=".,", help="the decimal mark (default: .)")
    add("--skip-rows", type=int, default=0, help="lines above the header (default: 0)")
    add("--encoding", default="utf-8", help="such as cp1252 or utf-16 (default: utf-8)")
    return parser.parse_args(arguments)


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
                f"expected one column named {name!r}, found the columns {names}. Name them with "
                f"--client-column, --label-column and --features. {READING_ADVICE}"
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
    is_respelled = labels != labels.groupby(meanings, sort=False).transform("first")
    refuse_cells(labels, is_respelled, "one spelling of each class", "Spell them alike.")
    if clients.nunique() < 2:
        raise InputError(f"column {clients.name!r}: expected at least 2 clients, found 1.")
    return clients, pd.DataFrame(numbers, dtype=np.float32), labels


def claim_output(folder: Path, settings: dict) -> None:
    """Refuses to go on from the checkpoints of other data or options."""
    path = folder / "settings.json"
    if not any(folder.glob("checkpoints/*.npz")):
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings, indent=2))
    earlier = json.loads(path.read_text())
    if changed := [name for name in settings if settings[name] != earlier.get(name)]:
        raise InputError(f"{folder} holds a run with other {changed}. Give another --output.")


def train(options, clients: pd.Series, x: np.ndarray, y: np.ndarray, classes: int):
    """The trained Keras model."""
    import keras  # Slow, so not before the file is known to be good.

    # The dataset of a client has batches of the pair (x, y).
    data = tff.simulation.datasets.ClientData.from_arrays((x, y), clients)
    training, held_out = data.train_test_client_split(
        data, max(len(data.client_ids) // 5, 1), options.seed
    )
    source = training.as_data_source(16, shuffle=True, replace=False, seed=options.seed)
    evaluation_source = held_out.as_data_source(256, replace=False, seed=options.seed)
    # A simulation's shortcut: real clients would have to agree on these by a federated sum.
    seen = x[clients.isin(training.client_ids).to_numpy()].astype(np.float64)
    mean, variance = seen.mean(axis=0), np.where(np.ptp(seen, axis=0) > 0, seen.var(axis=0), 1)

    def build_network():
        def initializer(offset):
            return keras.initializers.GlorotUniform(options.seed + offset)

        return keras.Sequential(
            [
                keras.Input(x.shape[1:]),
                keras.layers.Normalization(mean=mean.tolist(), variance=variance.tolist()),
                keras.layers.Dense(32, "relu", kernel_initializer=initializer(0)),
                keras.layers.Dense(classes, kernel_initializer=initializer(1)),
            ]
        )

    def model_fn():
        return tff.learning.models.from_keras_model(
            build_network(),
            loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            input_spec=source.federated_type.member.element,
            metrics=[keras.metrics.SparseCategoricalAccuracy(name="accuracy")],
        )

    process = tff.learning.algorithms.build_weighted_fed_avg(
        model_fn, client_optimizer_fn=tff.learning.optimizers.build_sgdm(0.1)
    )
    evaluator = tff.learning.algorithms.build_fed_eval(model_fn)
    blank = evaluator.initialize()

    def evaluate(state, cohort):
        ready = evaluator.set_model_weights(blank, process.get_model_weights(state))
        return evaluator.next(ready, cohort).metrics["client_work"]["eval"]["current_round_metrics"]

    state = tff.simulation.run_training_process(
        process,
        source.selection_fn(min(options.clients_per_round, len(training.client_ids))),
        options.rounds,
        evaluation_fn=evaluate,
        evaluation_selection_fn=evaluation_source.selection_fn(
            min(MAX_EVALUATED_CLIENTS, len(held_out.client_ids))
        ),
        rounds_per_evaluation=5,
        program_state_manager=tff.program.FileProgramStateManager(options.output / "checkpoints"),
        metrics_managers=[tff.program.CSVFileReleaseManager(options.output / "metrics.csv")],
    )
    network = build_network()
    process.get_model_weights(state).assign_weights_to(network)
    return network


def plot(metrics: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ["loss", "accuracy"], strict=True):
        axes.plot(metrics[f"client_work/train/{name}"].dropna(), label="training clients")
        axes.plot(metrics[f"evaluation/{name}"].dropna(), "o-", ms=4, label="held-out clients")
        axes.set(xlabel="round", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=120)


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    try:
        clients, features, labels = read_examples(options)
        codes, classes = pd.factorize(labels, sort=True)
        x, y = features.to_numpy(), codes.astype(np.int32)
        content = json.dumps(clients.tolist()).encode() + x.tobytes() + y.tobytes()
        settings = {
            "version": 1,
            "features": features.columns.tolist(),
            "classes": classes.tolist(),
            "data": hashlib.sha256(content).hexdigest(),
            "clients_per_round": options.clients_per_round,
            "seed": options.seed,
        }
        claim_output(options.output, settings)
    except (InputError, OSError) as error:
        sys.exit(f"{options.file}: {error}")
    print(f"{len(x):,} rows of {clients.nunique():,} clients")
    print("Rows by class:", labels.value_counts().to_dict())
    print("Features:", ", ".join(features.columns))

    train(options, clients, x, y, len(classes)).save(options.output / "model.keras")
    metrics = pd.read_csv(options.output / "metrics.csv", index_col="key")
    plot(metrics, options.output / "metrics.png")
    accuracy = metrics["evaluation/accuracy"].dropna()
    print(f"Accuracy on held-out clients at round {accuracy.index[-1]}: {accuracy.iloc[-1]:.1%}")
    print(f"Wrote model.keras, settings.json, metrics.csv and metrics.png to {options.output}")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")
    main()
