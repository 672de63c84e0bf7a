"""The task of predicting the next character of a line in a play."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore import checks
from fedcore._lazy import explain_missing_names
from fedcore.simulation.baselines import building, client_spec, token_layers, token_metrics
from fedcore.simulation.baselines.client_spec import ClientSpec
from fedcore.simulation.baselines.task import BaselineTask
from fedcore.simulation.baselines.task_datasets import BaselineTaskDatasets
from fedcore.simulation.datasets import shakespeare
from fedcore.simulation.datasets.client_data import Dataset
from fedcore.simulation.datasets.standard.downloads import CacheDir

__all__ = ["DEFAULT_SEQUENCE_LENGTH", "VOCAB_LENGTH", "create_character_prediction_task"]

DEFAULT_SEQUENCE_LENGTH = 80
# Their tokens count from 1, in the order that models trained with TFF expect.
_CHARACTERS = (
    b"dhlptx@DHLPTX $(,048cgkoswCGKOSW[_#'/37;?bfjnrvzBFJNRVZ\"&*.26:\naeimquyAEIMQUY]!%)-159\r"
)
_UNKNOWN, _START, _END = range(len(_CHARACTERS) + 1, len(_CHARACTERS) + 4)
VOCAB_LENGTH = _END + 1
_TOKEN_OF_BYTE = np.array([_CHARACTERS.find(byte) + 1 or _UNKNOWN for byte in range(256)], np.int64)


def create_character_prediction_task(
    train_client_spec: ClientSpec,
    eval_client_spec: ClientSpec | None = None,
    sequence_length: int = DEFAULT_SEQUENCE_LENGTH,
    cache_dir: CacheDir = None,
    use_synthetic_data: bool = False,
    debug_seed: int | None = None,
) -> BaselineTask:
    """Returns the task of predicting each next character, by two LSTMs of 256 units.

    Each snippet is cut into sequences. A spec's `batch_size` counts sequences, and its other sizes
    count snippets.

    Args:
        train_client_spec: How a client goes through its examples. By default it shuffles 50.
        eval_client_spec: The same in evaluation. By default: once, in order, in batches of 32.
        sequence_length: How many tokens the model reads at a time.
        cache_dir: As for `datasets.shakespeare.load_data`.
        use_synthetic_data: Whether both splits are `datasets.shakespeare.get_synthetic()`.
        debug_seed: Fixes all that is random in the model and in the preprocessing.
    """
    specs = client_spec.for_training_and_evaluation(train_client_spec, eval_client_spec, 50, 32)
    length = checks.integer(sequence_length, "sequence_length", minimum=1)
    seed = building.checked_seed(debug_seed)
    for_training, for_evaluation = (
        functools.partial(_batches, spec, length, seed) for spec in specs
    )
    if use_synthetic_data:
        train = test = shakespeare.get_synthetic()
    else:
        train, test = shakespeare.load_data(cache_dir)
    datasets = BaselineTaskDatasets(
        train, test, None, for_training, for_evaluation, debug_seed=seed
    )
    return building.keras_task(datasets, functools.partial(_predictor, length), seed)


def _batches(spec: ClientSpec, length: int, seed: int | None, dataset: Dataset) -> Dataset:
    snippets = client_spec.chosen_examples(spec, dataset, seed)
    return snippets.map(functools.partial(_sequences, length)).unbatch().batch(spec.batch_size)


def _sequences(length: int, example: Any) -> Any:
    """One snippet's inputs and targets, with a row for each sequence."""
    codes = tf.cast(tf.io.decode_raw(example["snippets"], tf.uint8), tf.int32)
    tokens = tf.concat([[_START], tf.gather(_TOKEN_OF_BYTE, codes), [_END]], 0)
    padded = tf.pad(tokens, [[0, -tf.size(tokens) % (length + 1)]])
    rows = tf.reshape(padded, [-1, length + 1])
    return rows[:, :-1], rows[:, 1:]


def _predictor(length: int, seeds: building.Seeds) -> building.Parts:
    keras = tf.keras
    model = keras.Sequential(
        [
            keras.Input((length,), dtype="int64"),
            token_layers.embedding(VOCAB_LENGTH, 8, seeds),
            token_layers.lstm(256, keras.initializers.HeNormal(next(seeds)), seeds),
            token_layers.lstm(256, keras.initializers.HeNormal(next(seeds)), seeds),
            token_layers.Logits(VOCAB_LENGTH, kernel_initializer=building.glorot(seeds)),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return model, loss, [token_metrics.TokenCounter(), token_metrics.TokenAccuracy()]


explain_missing_names(__name__)
