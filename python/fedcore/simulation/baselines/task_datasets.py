"""`BaselineTaskDatasets`: a task's splits, and how each is preprocessed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore import checks
from fedcore.simulation.datasets.client_data import ClientData, Dataset, DatasetFn


class BaselineTaskDatasets:
    """The data of a task. Each split is `ClientData`, or one `tf.data.Dataset` without clients.

    Args:
        train_data: The examples to train on.
        test_data: The examples to test on.
        validation_data: More examples like those of `test_data`, or None.
        train_preprocess_fn: From a dataset of training examples to the model's batches.
        eval_preprocess_fn: The same for the test and validation examples.
        debug_seed: Fixes the order of the clients in `get_centralized_test_data`.
    """

    def __init__(
        self,
        train_data: ClientData | Dataset,
        test_data: ClientData | Dataset,
        validation_data: ClientData | Dataset | None = None,
        train_preprocess_fn: DatasetFn | None = None,
        eval_preprocess_fn: DatasetFn | None = None,
        *,
        debug_seed: int | None = None,
    ) -> None:
        self._seed = (
            None if debug_seed is None else checks.integer(debug_seed, "debug_seed") % 2**32
        )
        _example_spec(train_data, "train_data")
        test_spec = _example_spec(test_data, "test_data")
        if validation_data is not None:
            found = _example_spec(validation_data, "validation_data")
            if found != test_spec:
                expected = f"examples like those of test_data, {test_spec}"
                raise checks.invalid("validation_data", expected, found)
        for kind, function in ("train", train_preprocess_fn), ("eval", eval_preprocess_fn):
            if function is not None and not callable(function):
                subject, found = f"{kind}_preprocess_fn", checks.brief(function)
                raise checks.invalid(subject, "a function or None", found)
        self._train, self._test, self._validation = train_data, test_data, validation_data
        self._train_preprocess_fn = train_preprocess_fn
        self._eval_preprocess_fn = eval_preprocess_fn
        if train_preprocess_fn is None:
            self._preprocessed = train_data
        elif isinstance(train_data, ClientData):
            self._preprocessed = train_data.preprocess(train_preprocess_fn)
        else:
            self._preprocessed = train_preprocess_fn(train_data)
        self._spec = _example_spec(self._preprocessed, "train_preprocess_fn, result")

    @property
    def train_data(self) -> Any:
        """The training split, before preprocessing."""
        return self._train

    @property
    def test_data(self) -> Any:
        """The test split, before preprocessing."""
        return self._test

    @property
    def validation_data(self) -> Any:
        """The validation split before preprocessing, or None."""
        return self._validation

    @property
    def train_preprocess_fn(self) -> DatasetFn | None:
        """From a dataset of training examples to the model's batches."""
        return self._train_preprocess_fn

    @property
    def eval_preprocess_fn(self) -> DatasetFn | None:
        """From a dataset of test or validation examples to the model's batches."""
        return self._eval_preprocess_fn

    @property
    def element_type_structure(self) -> Any:
        """The `element_spec` of a training dataset after preprocessing."""
        return self._spec

    def sample_train_clients(
        self, num_clients: int, replace: bool = False, random_seed: int | None = None
    ) -> list[Dataset]:
        """Returns the preprocessed datasets of training clients that are drawn uniformly.

        Args:
            num_clients: How many to draw.
            replace: Whether a client may come more than once.
            random_seed: Fixes the clients, as those that TFF draws. A task's `debug_seed` fixes
                their shuffling.
        """
        checks.instance(self._train, ClientData, "train_data", "It has no clients to draw.")
        ids = self._train.client_ids
        count = checks.integer(num_clients, "num_clients", 0, None if replace else len(ids))
        if random_seed is not None:
            random_seed = checks.integer(random_seed, "random_seed", 0, 2**32 - 1)
        drawn = np.random.RandomState(random_seed).choice(len(ids), count, replace)
        return [self._preprocessed.create_tf_dataset_for_client(ids[index]) for index in drawn]

    def get_centralized_test_data(self) -> Dataset:
        """Returns all test examples as one preprocessed dataset. Clients come in a random order."""
        pooled = self._test
        if isinstance(pooled, ClientData):
            pooled = pooled.create_tf_dataset_from_all_clients(self._seed)
        return pooled if self._eval_preprocess_fn is None else self._eval_preprocess_fn(pooled)

    def summary(self, print_fn: Callable[[str], object] = print) -> None:
        """Prints a table of the splits, by calling `print_fn` with each line."""
        rows = [("Split", "Dataset Type", "Number of Clients")]
        splits = {"Train": self._train, "Test": self._test, "Validation": self._validation}
        for name, data in splits.items():
            if isinstance(data, ClientData):
                rows.append((name, "Federated", str(len(data.client_ids))))
            elif data is not None:
                rows.append((name, "Centralized", "N/A"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        header, *body = (" |".join(map(str.ljust, row, widths)) + " |" for row in rows)
        for line in header, "=" * len(header), *body, "_" * len(header):
            print_fn(line)
        print_fn(f"Train Preprocess Function: {self._train_preprocess_fn is not None}")
        print_fn(f"Eval Preprocess Function: {self._eval_preprocess_fn is not None}")


def _example_spec(data: Any, argument: str) -> Any:
    checks.instance(data, ClientData | tf.data.Dataset, argument)
    return data.element_type_structure if isinstance(data, ClientData) else data.element_spec
