"""A client's strings as tensors, with limits on what it contributes.

All work eagerly and inside a `tensorflow.computation`. Each `get_` function takes a dataset of
batches of strings, and cuts every string to `string_max_bytes`, if that is given, before counting.
"""

from typing import Any

import tensorflow as tf

from fedcore import checks, structure
from fedcore._lazy import explain_missing_names
from fedcore.analytics import reading

__all__ = [
    "get_all_elements",
    "get_capped_elements",
    "get_capped_elements_with_counts",
    "get_top_elements",
    "get_top_elements_with_counts",
    "get_top_multi_elements",
    "get_unique_elements",
    "get_unique_elements_with_counts",
    "to_stacked_tensor",
]
explain_missing_names(__name__)

_MAX_INT32 = 2**31 - 1


def get_all_elements(dataset: Any, string_max_bytes: int | None = None) -> Any:
    """Returns every string, in order, as one vector."""
    checks.instance(dataset, tf.data.Dataset, "dataset")
    spec = dataset.element_spec
    if not isinstance(spec, tf.TensorSpec) or spec.dtype != tf.string:
        raise checks.mismatch("dataset", "batches of strings", spec)
    if spec.shape.rank != 1:
        raise checks.invalid("dataset", "vectors of strings", spec, "Call its `batch`.")
    length = reading.limit(string_max_bytes, "string_max_bytes")
    words = reading.concatenated(dataset)
    return words if length is None else tf.strings.substr(words, 0, min(length, _MAX_INT32))


def get_capped_elements(
    dataset: Any,
    max_user_contribution: int,
    batch_size: int = 1,
    string_max_bytes: int | None = None,
) -> Any:
    """Returns the strings of the first `max_user_contribution // batch_size` batches.

    They are never more than `max_user_contribution`, even if the batches are larger than said.
    """
    checks.instance(dataset, tf.data.Dataset, "dataset")
    most = checks.integer(max_user_contribution, "max_user_contribution", 1)
    size = checks.integer(batch_size, "batch_size", 1)
    batches = reading.whole_batches(most, size, "max_user_contribution")
    return get_all_elements(dataset.take(batches), string_max_bytes)[: min(most, _MAX_INT32)]


def get_capped_elements_with_counts(
    dataset: Any,
    max_user_contribution: int,
    batch_size: int = 1,
    string_max_bytes: int | None = None,
) -> tuple[Any, Any]:
    """Returns the distinct strings of `get_capped_elements`, and their int64 counts."""
    words = get_capped_elements(dataset, max_user_contribution, batch_size, string_max_bytes)
    return _unique_with_counts(words)


def get_unique_elements(dataset: Any, string_max_bytes: int | None = None) -> Any:
    """Returns the distinct strings, in the order of their first appearance."""
    return get_unique_elements_with_counts(dataset, string_max_bytes)[0]


def get_unique_elements_with_counts(
    dataset: Any, string_max_bytes: int | None = None
) -> tuple[Any, Any]:
    """Returns `get_unique_elements`, and the int64 count of each."""
    return _unique_with_counts(get_all_elements(dataset, string_max_bytes))


def get_top_elements(
    dataset: Any, max_user_contribution: int, string_max_bytes: int | None = None
) -> Any:
    """Returns the `max_user_contribution` most frequent strings, once each and in no set order.

    Of equally frequent strings, the earlier are taken.
    """
    return get_top_elements_with_counts(dataset, max_user_contribution, string_max_bytes)[0]


def get_top_elements_with_counts(
    dataset: Any, max_user_contribution: int, string_max_bytes: int | None = None
) -> tuple[Any, Any]:
    """Returns `get_top_elements`, and the int64 count of each."""
    most = checks.integer(max_user_contribution, "max_user_contribution", 1)
    words, counts = get_unique_elements_with_counts(dataset, string_max_bytes)
    top = tf.math.top_k(counts, tf.minimum(min(most, _MAX_INT32), tf.size(counts)), sorted=False)
    kept = tf.where(tf.size(top.indices) < tf.size(counts), top.indices, tf.sort(top.indices))
    return tf.gather(words, kept), tf.gather(counts, kept)


def get_top_multi_elements(
    dataset: Any, max_user_contribution: int, string_max_bytes: int | None = None
) -> Any:
    """Returns each of `get_top_elements` as often as the dataset has it."""
    words, counts = get_top_elements_with_counts(dataset, max_user_contribution, string_max_bytes)
    return tf.repeat(words, counts)


def to_stacked_tensor(ds: Any) -> Any:
    """Undoes `from_tensor_slices`: each tensor of the elements, stacked along a new first axis.

    The elements' shapes must be known, so batches need `drop_remainder=True`.
    """
    checks.instance(ds, tf.data.Dataset, "ds")
    for spec in structure.flatten(ds.element_spec):
        if not isinstance(spec, tf.TensorSpec) or not spec.shape.is_fully_defined():
            advice = "Batch it with `drop_remainder=True`."
            raise checks.invalid("ds", "dense tensors of known shapes", spec, advice)
    return reading.stacked(ds)


def _unique_with_counts(words: Any) -> tuple[Any, Any]:
    distinct, _, counts = tf.unique_with_counts(words, tf.int64)
    return distinct, counts
