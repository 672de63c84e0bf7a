"""Examples to and from `tf.train.Example`, which holds only int64, float32 and strings."""

import collections
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from fedcore import checks
from fedcore.types.nests import Where

# A `tf.TensorSpec` for each field of an example.
Fields: TypeAlias = Mapping[str, Any]
# A float64 field is kept twice: as float32 for TFF, and as its bytes under its name and this.
_EXACT = "/fedcore:float64"


def check_fields(fields: Any, where: Where) -> None:
    if not isinstance(fields, Mapping) or not fields:
        raise where.mismatch("a mapping from names to `tf.TensorSpec`s", checks.brief(fields))
    for name, spec in fields.items():
        if not isinstance(name, str) or name.endswith(_EXACT):
            raise where.mismatch(f"fields named by strings, without {_EXACT}", checks.brief(name))
        if not isinstance(spec, tf.TensorSpec):
            raise where.field(name).mismatch("a `tf.TensorSpec`", checks.brief(spec))
        if not (spec.dtype.is_integer or spec.dtype.is_floating or spec.dtype == tf.string):
            raise where.field(name).mismatch("integers, floats or strings", spec.dtype.name)


def _stored_dtype(dtype: Any) -> Any:
    return tf.int64 if dtype.is_integer else tf.float32 if dtype.is_floating else tf.string


def parse(
    serialized: Any, fields: Fields, saved_dtypes: Mapping[str, str]
) -> collections.OrderedDict[str, Any]:
    """For each field, a tensor with a row for each of the serialised examples."""
    stored = {}
    for name, spec in fields.items():
        if saved_dtypes.get(name) == "float64" and spec.dtype.is_floating:
            stored[name + _EXACT] = tf.io.FixedLenFeature([], tf.string)
        stored[name] = tf.io.FixedLenFeature(spec.shape, _stored_dtype(spec.dtype))
    parsed = tf.io.parse_example(serialized, stored)
    result = collections.OrderedDict[str, Any]()
    for name, spec in fields.items():
        values = parsed[name]
        if name + _EXACT in parsed:
            exact = tf.io.decode_raw(parsed[name + _EXACT], tf.float64)
            values = tf.ensure_shape(tf.reshape(exact, tf.shape(values)), values.shape)
        result[name] = _as_wanted(values, saved_dtypes.get(name), spec.dtype, name)
    return result


def _as_wanted(values: Any, saved: str | None, wanted: Any, name: str) -> Any:
    """A narrower float is rounded to, since it was asked for. No number wraps or overflows."""
    cast = tf.cast(values, wanted)
    if saved == wanted.name or (saved != "uint64" and values.dtype == wanted):
        return cast
    if wanted.is_floating:
        fits = tf.math.is_inf(cast) == tf.math.is_inf(values)
    else:
        fits = tf.cast(cast, tf.int64) == values
        # A uint64 is stored as the int64 that has its bits.
        if saved is not None and tf.uint64 in (tf.as_dtype(saved), wanted):
            fits &= values >= 0
    complaint = (
        f"element_spec, field {name}: expected values that {wanted.name} holds, found others."
    )
    with tf.control_dependencies([tf.Assert(tf.reduce_all(fits), [complaint])]):
        return tf.identity(cast)


def serialize(example: Mapping[str, Any], fields: Fields) -> bytes:
    """`example` holds NumPy's values."""
    message = tf.train.Example()
    for name, spec in fields.items():
        feature, dtype = message.features.feature[name], _stored_dtype(spec.dtype)
        lists = {tf.int64: feature.int64_list, tf.float32: feature.float_list}
        values = np.asarray(example[name], object if dtype == tf.string else None)
        with np.errstate(over="ignore"):
            flat = values.astype(dtype.as_numpy_dtype).ravel().tolist()
        lists.get(dtype, feature.bytes_list).value.extend(flat)
        if spec.dtype == tf.float64:
            exact = message.features.feature[name + _EXACT]
            exact.bytes_list.value.append(values.astype("<f8").tobytes())
    return message.SerializeToString(deterministic=True)
