"""Reads the steps of a `tf.data.Dataset`, and makes one that costs nothing until it is used."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore import _core
from fedcore.tensorflow.internals.assumptions import assumption
from fedcore.tensorflow.internals.tensors import array_view
from fedcore.tensorflow.typing import Concrete, Dataset, Tensor


def dataset_class(dataset: Dataset) -> str:
    """The name of a built-in dataset's class, such as `BatchDataset`.

    It is empty for users' classes, and for a step that fedcore would misread. Those are left to
    TensorFlow.
    """
    name = _class_name(dataset)
    if not listed_inputs.holds() or (name in _EXAMPLES and not readable_step.holds(name)):
        return ""
    is_seeded = name == "ShuffleDataset" and any(dataset_seeds(dataset))
    return "" if is_seeded and not seeded_order.holds() else name


def _class_name(dataset: Dataset) -> str:
    kind = type(dataset)
    return kind.__name__.lstrip("_") if kind.__module__.startswith("tensorflow.") else ""


def dataset_inputs(dataset: Dataset) -> list[Dataset]:
    """What a dataset is known to be made of. To rely on having all, require `listed_inputs`."""
    return dataset._inputs() if listed_inputs.holds() else []


@assumption("how a tf.data.Dataset lists its inputs")
def listed_inputs() -> bool:
    source = tf.data.Dataset.range(1)
    return dataset_inputs(source) == [] and dataset_inputs(source.take(1)) == [source]


def dataset_functions(dataset: Dataset) -> list[Concrete]:
    """The concrete functions that one step calls, if `dataset_class` knows it."""
    if _class_name(dataset) not in _CALLING:
        return []
    return [wrapper.function for wrapper in dataset._functions()]


def dataset_seeds(dataset: Dataset) -> list[int]:
    """The two seeds of a random step, which are 0 if it is unseeded; none for another step."""
    if not readable_step.holds("ShuffleDataset"):
        return [1, 1]  # Any step may be seeded.
    seeds = (vars(dataset).get(name) for name in ("_seed", "_seed2"))
    return [int(array_view(x)) for x in seeds if tf.is_tensor(x) and not tf.is_symbolic_tensor(x)]


def dataset_settings(dataset: Dataset) -> Callable[[str], Any]:
    """Gives what a step that `dataset_class` knows was made with, by the name of its argument."""
    return lambda name: getattr(dataset, f"_{name}")


@tf.autograph.experimental.do_not_convert
def _is_odd(number: Tensor) -> object:
    return tf.equal(number % 2, 1)


# For each step whose settings are read: one made of a range, and what they must then be.
_EXAMPLES: dict[str, tuple[Callable[[Dataset], Any], dict[str, Any]]] = {
    "TensorSliceDataset": (lambda d: d.from_tensor_slices([4, 5]), {"tensors": [[4, 5]]}),
    "TensorDataset": (lambda d: d.from_tensors([4, 5]), {"tensors": [[4, 5]]}),
    "RangeDataset": (lambda d: d.range(1, 9, 2), {"start": 1, "stop": 9, "step": 2}),
    "RepeatDataset": (lambda d: d.repeat(3), {"count": 3}),
    "TakeDataset": (lambda d: d.take(3), {"count": 3}),
    "SkipDataset": (lambda d: d.skip(3), {"count": 3}),
    "ShardDataset": (lambda d: d.shard(3, 2), {"num_shards": 3, "index": 2}),
    "PrefetchDataset": (lambda d: d.prefetch(3), {"buffer_size": 3}),
    "CacheDataset": (lambda d: d.cache(), {"filename": b""}),
    "ShuffleDataset": (
        lambda d: d.shuffle(3, 5, reshuffle_each_iteration=False),
        {"buffer_size": 3, "seed2": 5, "reshuffle_each_iteration": False},
    ),
    "BatchDataset": (lambda d: d.batch(3, True), {"batch_size": 3, "drop_remainder": True}),
    "ParallelBatchDataset": (
        lambda d: d.batch(3, True, num_parallel_calls=2),
        {"batch_size": 3, "drop_remainder": True},
    ),
    "PaddedBatchDataset": (
        lambda d: d.batch(2).padded_batch(3, [4], np.int64(7), True),
        {"batch_size": 3, "padded_shapes": [4], "padding_values": 7, "drop_remainder": True},
    ),
    "MapDataset": (lambda d: d.map(_is_odd), {}),
    "ParallelMapDataset": (
        lambda d: d.map(_is_odd, num_parallel_calls=2, deterministic=True),
        {"num_parallel_calls": 2, "deterministic": "true"},
    ),
    "FilterDataset": (lambda d: d.filter(_is_odd), {}),
}
# The setting that holds a step's function.
_CALLING = {
    "MapDataset": "map_func",
    "ParallelMapDataset": "map_func",
    "FilterDataset": "predicate",
}


@assumption("how a tf.data.Dataset keeps its settings")
def readable_step(name: str) -> bool:
    make, settings = _EXAMPLES[name]
    step = make(tf.data.Dataset.range(4))
    get = dataset_settings(step)
    if name in _CALLING and dataset_functions(step) != [get(_CALLING[name]).function]:
        return False
    if name == "ShuffleDataset" and dataset_seeds(step) != [*tf.compat.v1.random.get_seed(5)]:
        return False
    return _class_name(step) == name and all(
        np.asarray(get(key)).tolist() == value for key, value in settings.items()
    )


@assumption("the order of tf.data's seeded shuffle")
def seeded_order() -> bool:
    """Whether the Rust shuffle gives TensorFlow's order: once for all, and pass after pass."""
    rows, seeds = tf.data.Dataset.range(12), tf.compat.v1.random.get_seed(5)
    both = rows.shuffle(5, 5, False).concatenate(rows.shuffle(5, 5, True).repeat(2))
    found = untuned(both.batch(36)).get_single_element()
    own = np.tile(np.arange(12, dtype=np.int64), 3)
    _core.shuffle_each(own, np.array([[12, 5, *seeds, n] for n in (-1, 0, 1)], np.int64).ravel())
    return np.array_equal(found, own)


def dataset_attrs(dataset: Any) -> dict[str, Any]:
    """The `output_types` and `output_shapes` of the op that made a dataset."""
    specs = tf.nest.flatten(dataset.element_spec)
    if all(isinstance(spec, tf.TensorSpec) for spec in specs):
        return {"output_types": [s.dtype for s in specs], "output_shapes": [s.shape for s in specs]}
    encoded_composites.require()
    return dataset._flat_structure


@assumption("how a tf.data.Dataset holds sparse and ragged tensors")
def encoded_composites() -> bool:
    dataset = tf.data.Dataset.from_tensors(tf.SparseTensor([[0]], [1], [1]))
    return dataset_attrs(dataset)["output_types"] == [tf.variant]


def untuned(dataset: Dataset) -> Dataset:
    """Without autotuning and the default rewrites."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return dataset.with_options(options)


@functools.cache
def untuned_options() -> bytes:
    """Those of an `untuned` dataset, serialised."""
    with tf.init_scope():
        variant = tf.data.experimental.to_variant(untuned(tf.data.Dataset.range(0)))
        return tf.raw_ops.GetOptions(input_dataset=variant).numpy()


class DeferredDataset(tf.data.Dataset):
    """A dataset whose variant is made when it is first asked for.

    It has the attributes that its base's constructor would set. If TensorFlow asks for another,
    that constructor runs after all.
    """

    _name = None
    _is_constructed = False

    def __init__(self) -> None:
        pass

    @property
    def has_variant(self) -> bool:
        return "_variant_tensor_attr" in vars(self) or self._is_constructed

    def make_variant(self) -> Tensor:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not self._is_constructed and not deferred_datasets.holds():
            self._is_constructed = True
            with tf.init_scope():
                super().__init__(self.make_variant())
        return object.__getattribute__(self, name)

    @functools.cached_property
    def _variant_tensor_attr(self) -> Tensor:
        return self.make_variant()

    @functools.cached_property
    def _graph_attr(self) -> Any:
        with tf.init_scope():
            return tf.compat.v1.get_default_graph()

    @functools.cached_property
    def _options_attr(self) -> Any:
        return _default_options()

    def _inputs(self) -> list[Dataset]:
        return []


@functools.cache
def _default_options() -> Any:
    """As datasets hold them, which is frozen."""
    with tf.init_scope():
        return tf.data.Dataset.range(0).options()


@assumption("the attributes of a tf.data.Dataset")
def deferred_datasets() -> bool:
    class Range(DeferredDataset):
        element_spec = tf.TensorSpec([], tf.int64)

        def make_variant(self) -> Tensor:
            return tf.data.experimental.to_variant(tf.data.Dataset.range(3))

    deferred, constructed = Range(), Range()
    tf.data.Dataset.__init__(constructed, constructed.make_variant())
    has_all = all(hasattr(deferred, name) for name in vars(constructed))
    return has_all and int(deferred.skip(1).cardinality()) == 2
