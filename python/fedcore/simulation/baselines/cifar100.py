"""The task of classifying small colour pictures."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from fedcore import checks
from fedcore._lazy import explain_missing_names
from fedcore.simulation.baselines import building, client_spec, resnets
from fedcore.simulation.baselines.client_spec import ClientSpec
from fedcore.simulation.baselines.task import BaselineTask
from fedcore.simulation.baselines.task_datasets import BaselineTaskDatasets
from fedcore.simulation.datasets import cifar100
from fedcore.simulation.datasets.standard.downloads import CacheDir

__all__ = [
    "DEFAULT_CROP_HEIGHT",
    "DEFAULT_CROP_WIDTH",
    "ResnetModel",
    "create_image_classification_task",
]

DEFAULT_CROP_HEIGHT = 24
DEFAULT_CROP_WIDTH = 24
_SIDE = 32
_DRAWS = 2**30


class ResnetModel(enum.Enum):
    """Residual networks by their depth, with group normalisation."""

    RESNET18 = "resnet18"
    RESNET34 = "resnet34"
    RESNET50 = "resnet50"
    RESNET101 = "resnet101"
    RESNET152 = "resnet152"


def create_image_classification_task(
    train_client_spec: ClientSpec,
    eval_client_spec: ClientSpec | None = None,
    model_id: str | ResnetModel = "resnet18",
    crop_height: int = DEFAULT_CROP_HEIGHT,
    crop_width: int = DEFAULT_CROP_WIDTH,
    distort_train_images: bool = False,
    cache_dir: CacheDir = None,
    use_synthetic_data: bool = False,
    debug_seed: int | None = None,
) -> BaselineTask:
    """Returns the task of telling which of 100 classes a cropped, standardised picture shows.

    Args:
        train_client_spec: How a client goes through its examples. By default it shuffles 500.
        eval_client_spec: The same in evaluation. By default: once, in order, in batches of 64.
        model_id: A `ResnetModel`, or its value.
        crop_height: How many of a picture's 32 rows are kept.
        crop_width: How many of its 32 columns are kept.
        distort_train_images: Whether training crops each picture at a random place and mirrors half
            of them. Otherwise it keeps the middle, as evaluation does.
        cache_dir: As for `datasets.cifar100.load_data`.
        use_synthetic_data: Whether both splits are `datasets.cifar100.get_synthetic()`.
        debug_seed: Fixes all that is random in the model and in the preprocessing.
    """
    specs = client_spec.for_training_and_evaluation(train_client_spec, eval_client_spec, 500, 64)
    depth = int(building.chosen_model(model_id, ResnetModel).value.removeprefix("resnet"))
    height = checks.integer(crop_height, "crop_height", 1, _SIDE)
    width = checks.integer(crop_width, "crop_width", 1, _SIDE)
    seed = building.checked_seed(debug_seed)
    crops = functools.partial(_anywhere, seed) if distort_train_images else _middle, _middle
    for_training, for_evaluation = (
        building.preprocessing(spec, functools.partial(_labelled, crop, height, width), seed)
        for spec, crop in zip(specs, crops, strict=True)
    )
    splits = (
        (cifar100.get_synthetic(),) * 2 if use_synthetic_data else cifar100.load_data(cache_dir)
    )
    return building.keras_task(
        BaselineTaskDatasets(*splits, None, for_training, for_evaluation, debug_seed=seed),
        lambda seeds: building.classifier(resnets.resnet(depth, (height, width, 3), 100, seeds)),
        seed,
    )


def _labelled(crop: Callable[[Any, int, int], Any], height: int, width: int, batch: Any) -> Any:
    images = crop(tf.cast(batch["image"], tf.float32), height, width)
    return tf.image.per_image_standardization(images), batch["label"]


def _middle(images: Any, height: int, width: int) -> Any:
    top, left = (_SIDE - height) // 2, (_SIDE - width) // 2
    return images[:, top : top + height, left : left + width]


def _anywhere(seed: int | None, images: Any, height: int, width: int) -> Any:
    """Each image has a place of its own, and is mirrored by a coin of its own."""
    shape = [3, tf.shape(images)[0], 1]
    if seed is None:
        draws = tf.random.uniform(shape, 0, _DRAWS, tf.int32)
    else:
        # An op with a seed keeps a position, which depends on what else has run.
        key = tf.bitcast(tf.fingerprint(tf.reshape(images, [1, -1]))[0], tf.int64)
        draws = tf.random.stateless_uniform(shape, tf.stack([key, seed]), 0, _DRAWS, tf.int32)
    rows = draws[0] % (_SIDE - height + 1) + tf.range(height)
    columns = draws[1] % (_SIDE - width + 1) + tf.range(width)
    columns = tf.where(draws[2] % 2 == 0, columns[:, ::-1], columns)
    return tf.gather(tf.gather(images, rows, axis=1, batch_dims=1), columns, axis=2, batch_dims=1)


explain_missing_names(__name__)
