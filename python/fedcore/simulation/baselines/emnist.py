"""Tasks on handwritten characters: recognising them, and reproducing them from 30 numbers."""

import enum
import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from fedcore._lazy import explain_missing_names
from fedcore.simulation.baselines import building, client_spec
from fedcore.simulation.baselines.client_spec import ClientSpec
from fedcore.simulation.baselines.task import BaselineTask
from fedcore.simulation.baselines.task_datasets import BaselineTaskDatasets
from fedcore.simulation.datasets import emnist
from fedcore.simulation.datasets.standard.downloads import CacheDir

__all__ = [
    "CharacterRecognitionModel",
    "create_autoencoder_task",
    "create_character_recognition_task",
]


class CharacterRecognitionModel(enum.Enum):
    """Two 3 by 3 convolutions with dropout; two 5 by 5 ones; or two dense layers of 200 units."""

    CNN_DROPOUT = "cnn_dropout"
    CNN = "cnn"
    TWO_LAYER_DNN = "2nn"


def create_character_recognition_task(
    train_client_spec: ClientSpec,
    eval_client_spec: ClientSpec | None = None,
    model_id: str | CharacterRecognitionModel = "cnn_dropout",
    only_digits: bool = False,
    cache_dir: CacheDir = None,
    use_synthetic_data: bool = False,
    debug_seed: int | None = None,
) -> BaselineTask:
    """Returns the task of telling which character an image shows.

    Args:
        train_client_spec: How a client goes through its examples. By default it shuffles 418.
        eval_client_spec: The same in evaluation. By default: once, in order, in batches of 64.
        model_id: A `CharacterRecognitionModel`, or its value.
        only_digits: Whether there are 10 classes, and not 62.
        cache_dir: As for `datasets.emnist.load_data`.
        use_synthetic_data: Whether both splits are `datasets.emnist.get_synthetic()`.
        debug_seed: Fixes all that is random in the model and in the preprocessing.
    """
    kind = building.chosen_model(model_id, CharacterRecognitionModel)
    seed = building.checked_seed(debug_seed)
    datasets = _datasets(
        train_client_spec,
        eval_client_spec,
        only_digits,
        cache_dir,
        use_synthetic_data,
        _labelled,
        seed,
    )
    return building.keras_task(
        datasets,
        lambda seeds: building.classifier(_recogniser(kind, 10 if only_digits else 62, seeds)),
        seed,
    )


def create_autoencoder_task(
    train_client_spec: ClientSpec,
    eval_client_spec: ClientSpec | None = None,
    only_digits: bool = False,
    cache_dir: CacheDir = None,
    use_synthetic_data: bool = False,
    debug_seed: int | None = None,
) -> BaselineTask:
    """Returns the task of reproducing an image, as a row of 784 pixels in which 1 is ink.

    The arguments are those of `create_character_recognition_task`.
    """
    seed = building.checked_seed(debug_seed)
    datasets = _datasets(
        train_client_spec,
        eval_client_spec,
        only_digits,
        cache_dir,
        use_synthetic_data,
        _ink_twice,
        seed,
    )
    return building.keras_task(datasets, _autoencoder, seed)


def _datasets(
    train: ClientSpec,
    evaluation: ClientSpec | None,
    only_digits: bool,
    cache_dir: CacheDir,
    is_synthetic: bool,
    to_model_batch: Callable[[Any], Any],
    seed: int | None,
) -> BaselineTaskDatasets:
    specs = client_spec.for_training_and_evaluation(train, evaluation, 418, 64)
    splits = (
        (emnist.get_synthetic(),) * 2 if is_synthetic else emnist.load_data(only_digits, cache_dir)
    )
    for_training, for_evaluation = (
        building.preprocessing(spec, to_model_batch, seed) for spec in specs
    )
    return BaselineTaskDatasets(*splits, None, for_training, for_evaluation, debug_seed=seed)


def _labelled(batch: Any) -> Any:
    return tf.expand_dims(batch["pixels"], -1), batch["label"]


def _ink_twice(batch: Any) -> Any:
    ink = 1 - tf.reshape(batch["pixels"], [-1, 784])
    return ink, ink


def _recogniser(kind: CharacterRecognitionModel, classes: int, seeds: building.Seeds) -> Any:
    layers = tf.keras.layers

    def weighted(layer: Any, *sizes: int, activation: str = "relu", **options: str) -> Any:
        initializer = building.glorot(seeds)
        return layer(*sizes, activation=activation, kernel_initializer=initializer, **options)

    if kind is CharacterRecognitionModel.CNN_DROPOUT:
        # Apart, since the four kernels have the first four seeds, as in TFF.
        seeds, later = itertools.tee(seeds)
        dropout_seeds = itertools.islice(later, 4, None)
        hidden = [
            weighted(layers.Conv2D, 32, 3),
            weighted(layers.Conv2D, 64, 3),
            layers.MaxPooling2D(),
            layers.Dropout(0.25, seed=next(dropout_seeds)),
            layers.Flatten(),
            weighted(layers.Dense, 128),
            layers.Dropout(0.5, seed=next(dropout_seeds)),
        ]
    elif kind is CharacterRecognitionModel.CNN:
        hidden = [
            weighted(layers.Conv2D, 32, 5, padding="same"),
            layers.MaxPooling2D(padding="same"),
            weighted(layers.Conv2D, 64, 5, padding="same"),
            layers.MaxPooling2D(padding="same"),
            layers.Flatten(),
            weighted(layers.Dense, 512),
        ]
    else:
        hidden = [layers.Flatten(), weighted(layers.Dense, 200), weighted(layers.Dense, 200)]
    last = weighted(layers.Dense, classes, activation="softmax")
    return tf.keras.Sequential([tf.keras.Input((28, 28, 1)), *hidden, last])


def _autoencoder(seeds: building.Seeds) -> building.Parts:
    keras = tf.keras
    layers = [
        keras.layers.Dense(
            units, None if units == 30 else "sigmoid", kernel_initializer=building.glorot(seeds)
        )
        for units in (1000, 500, 250, 30, 250, 500, 1000, 784)
    ]
    metrics = [keras.metrics.MeanSquaredError(), keras.metrics.MeanAbsoluteError()]
    model = keras.Sequential([keras.Input((784,)), *layers])
    return model, keras.losses.MeanSquaredError(), metrics


explain_missing_names(__name__)
