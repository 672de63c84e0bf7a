"""TensorFlow under the names that formulas use."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from fedcore.arrays.namespace import REDUCTIONS, Namespace, Shape, Tensor
from fedcore.tensorflow import failures, specs
from fedcore.types import tensors
from fedcore.types.arrays import Array

_Result = TypeVar("_Result")

# Only up to this size is a function run for many clients at once.
_MAX_VECTORISED_ELEMENTS = 2048
_RENAMED = {
    "isfinite": tf.math.is_finite,
    "isnan": tf.math.is_nan,
    "log2": lambda x: tf.experimental.numpy.log2(x),
    "bitwise_and": tf.bitwise.bitwise_and,
    "bitwise_or": tf.bitwise.bitwise_or,
    "bitwise_xor": tf.bitwise.bitwise_xor,
    "bitwise_left_shift": tf.bitwise.left_shift,
    "bitwise_right_shift": tf.bitwise.right_shift,
    "permute_dims": tf.transpose,
}


class _TensorFlow(Namespace):
    def standard(self, name: str) -> Callable[..., Tensor]:
        name = f"reduce_{name}" if name in REDUCTIONS else name
        return _RENAMED.get(name) or getattr(tf.math, name, None) or getattr(tf, name)

    def native(self, dtype: Any) -> Any:
        return specs.tf_dtype(tensors.to_dtype(dtype))

    def dtype(self, x: Tensor) -> tensors.DType:
        dtype = x.dtype
        return tensors.to_dtype(tf.as_dtype(dtype) if isinstance(dtype, str) else dtype)

    def shape(self, x: Tensor) -> tuple[Any, ...]:
        """Sizes that are unknown are None, and an unknown rank is one such size."""
        shape = tf.TensorShape(x.shape)
        return (None,) if shape.rank is None else tuple(shape)

    def is_tensor(self, x: object) -> bool:
        return isinstance(x, tf.Tensor)

    def from_host(self, array: Array) -> Tensor:
        return tf.constant(array, self.native(array.dtype))

    def asarray(self, value: Any, dtype: Any = None) -> Tensor:
        if tf.is_tensor(value) or hasattr(value, "__tf_tensor__"):
            value = tf.convert_to_tensor(value)
        return super().asarray(value, dtype)

    def astype(self, x: Tensor, dtype: Any) -> Tensor:
        return tf.cast(x, self.native(dtype))

    def bitcast(self, x: Tensor, dtype: Any) -> Tensor:
        return tf.bitcast(x, self.native(dtype))

    def full(self, shape: Shape, value: Any, dtype: Any) -> Tensor:
        return tf.fill(list(shape), self.asarray(value, dtype))

    def zeros(self, shape: Shape, dtype: Any) -> Tensor:
        return tf.zeros(shape, self.native(dtype))

    def sum(self, x: Tensor, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> Tensor:
        return tf.reduce_sum(x if dtype is None else self.astype(x, dtype), axis, keepdims)

    def cumulative_sum(self, x: Tensor, axis: int = 0) -> Tensor:
        return tf.cumsum(x, axis)

    def concat(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        return tf.concat(list(parts), axis)

    def expand_dims(self, x: Tensor, axis: int = 0) -> Tensor:
        return tf.expand_dims(x, axis)

    def stack(self, parts: Sequence[Any], axis: int = 0) -> Tensor:
        """Parts that have just been unstacked cost no op."""
        if tf.is_symbolic_tensor(parts[0]) and (op := parts[0].op).type == "Unpack":
            is_whole = list(map(id, op.outputs)) == list(map(id, parts))
            if is_whole and op.get_attr("axis") == axis:
                return op.inputs[0]
        return tf.stack(parts, axis)

    def take(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        return tf.gather(x, indices, axis=axis)

    def number_from(self, function: Callable[[Any], Any], number: Tensor) -> Tensor:
        converted = function if tf.executing_eagerly() else tf.function(function)
        return super().number_from(converted, number)

    def clip(self, x: Tensor, lower: Any, upper: Any) -> Tensor:
        low, high = (self.matched(x, bound)[1] for bound in (lower, upper))
        is_large = (
            x.dtype == tf.float32 and (x.shape.num_elements() or 0) > _MAX_VECTORISED_ELEMENTS
        )
        if is_large and low.shape.rank == high.shape.rank == 0:
            # One pass, where tf.clip_by_value makes two.
            return tf.raw_ops.ClipByValue(t=x, clip_value_min=low, clip_value_max=high)
        return super().clip(x, low, high)

    def multiply_no_nan(self, x: Tensor, y: Tensor) -> Tensor:
        return tf.math.multiply_no_nan(x, y)

    def divide_no_nan(self, x: Tensor, y: Tensor) -> Tensor:
        return tf.math.divide_no_nan(x, y)

    def sum_of_squares(self, x: Tensor) -> Tensor:
        return 2 * tf.nn.l2_loss(x)

    def inner(self, x: Tensor, y: Tensor) -> Tensor:
        return tf.matmul(x, y, transpose_b=True)

    def fft(self, real: Tensor, imaginary: Tensor) -> list[Tensor]:
        found = tf.signal.fft(tf.complex(real, imaginary))
        return [tf.math.real(found), tf.math.imag(found)]

    def chances(self, x: Tensor, key: Any = None) -> Tensor:
        if key is None:
            return tf.random.uniform(x.shape, dtype=x.dtype)
        own = self.bitcast(tf.fingerprint(x[None])[0], np.int64)
        return tf.random.stateless_uniform(
            x.shape, [key[0] ^ own, key[1]], dtype=x.dtype, alg="philox"
        )

    def require(
        self, condition: Any, error: type[Exception], message: str, shown: Sequence[Any] = ()
    ) -> None:
        failures.require(condition, error, message, shown)

    def cond(
        self, condition: Tensor, if_true: Callable[[], _Result], if_false: Callable[[], _Result]
    ) -> _Result:
        return self.traced_cond(
            lambda *both: tf.nest.flatten(tf.cond(condition, *both)), if_true, if_false
        )


TENSORFLOW = _TensorFlow(tf)


def namespace_of(value: object) -> Namespace:
    return TENSORFLOW
