"""The `tensorflow.computation` decorator."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from fedcore.arrays import using
from fedcore.ir import nodes
from fedcore.tensorflow import keras_hooks, namespace, specs, unrolling
from fedcore.tensorflow.data import sequences
from fedcore.tensorflow.language import TENSORFLOW
from fedcore.tensorflow.local import LocalFunction
from fedcore.tensorflow.typing import Tensor
from fedcore.tracing import computation as computations
from fedcore.tracing import local_results
from fedcore.tracing.context import SyncContext, get_context_stack
from fedcore.tracing.signatures import PythonFunction, Signature
from fedcore.types import (
    FunctionType,
    SequenceType,
    TensorType,
    Type,
    arrays,
    is_tensorflow_compatible_type,
    nests,
)
from fedcore.types.nests import Where


@computations.decorator
def computation(*args: object) -> object:
    """Traces TensorFlow code into a computation on unplaced data.

    Use it as `@computation(*types)` or as `computation(function, *types)`. Without types, a
    function that has parameters is traced for each type that it is called on. Variables and tables
    that the function creates are new in every call. As in TFF, Python's `if` and `for` work on
    tensors only inside a `tf.function`.

    - AutoGraph needs the source in a file and, on Python 3.13, that `DeprecationWarning` is no
      error. `next` on one iterator is unrolled at most 1,000 times.
    - A variable or table made outside can be read. Changing one is refused, as are queues and an
      iterator made outside.
    - A variable's first value is not computed if it is overwritten before any read, as when a model
      is made and then given weights.
    - Ctrl-C stops a computation wherever it runs. `tf.numpy_function` and `tf.py_function` work,
      but their Python should be quick to return, since it cannot be interrupted.
    - A process that was forked after TensorFlow's first op cannot run computations, and gets a
      `RuntimeError`. Start processes with the `spawn` method.

    Every client, call and computation draws its own numbers. After `tf.random.set_seed` or
    `keras.utils.set_random_seed` they still differ, and the whole run repeats on the same number of
    threads.

    - `tf.random`'s ops, with or without `seed=`, also in a dataset's `map`: new numbers.
    - A Keras layer or a generator that is made outside and used in a dataset's `map`: new numbers.
      Those with equal seeds stay alike, as for images and their masks.
    - `tf.random.stateless_*`: the numbers of its seed.
    - `shuffle`, Keras's random layers and `SeedGenerator` without a seed; `keras.random`;
      TensorFlow's global generator; a variable's random first value: new numbers.
    - `shuffle`, a Keras layer or a generator that is made inside with a seed: the numbers of that
      seed, as in eager TensorFlow.
    - Python's and NumPy's generators, and so the first weights of a Keras layer: the numbers that
      were drawn when the function was traced.
    - A dataset with a seeded `shuffle` that is passed in: its first order, as in TFF; a second pass
      in the same function gets its second.
    - A dataset with an unseeded `shuffle` that is passed in: a new order.

    A `shuffle` that is called after a global seed was set is seeded. For a new order in each round,
    make the dataset anew for each round, or use `as_data_source(shuffle=True)`.

    Args:
        *args: The function, unless this is used as a decorator, and then its parameters' types.

    Returns:
        A computation, to call directly or to give to `federated_map`.

    Examples:
        >>> add = tff.tensorflow.computation(lambda x, y: x + y, np.int32, np.int32)
        >>> print(add.type_signature, add(1, 2))
        (<x=int32,y=int32> -> int32) 3
    """
    return computations.wrap(_trace, args)


def deferred(
    result: Type, *types: object
) -> Callable[[Callable[..., object]], computations.Computation]:
    """As `computation(*types)`, for a function whose result is known, which is traced if used."""
    return computations.wrap(functools.partial(_trace, result=result), types)


def _trace(
    function: PythonFunction, signature: Signature, parameter: Any, result: Type | None = None
) -> nodes.Local:
    if not is_tensorflow_compatible_type(parameter):
        raise signature.where.mismatch(
            "tensors, sequences and structs of them",
            parameter,
            "Use federated_map to apply a local computation to a placed value.",
        )
    result_types = []

    def flat(*tensors: Tensor) -> list[Tensor]:
        argument = None if parameter is None else from_tensors(parameter, tensors)
        context = get_context_stack().install(_TensorFlowContext())
        guard, in_tensorflow = unrolling.guard(signature.name), using(namespace.TENSORFLOW)
        with context, guard, in_tensorflow, keras_hooks.surrounding_users_code():
            returned = function.call(signature, parameter, argument)
        outputs: list[Tensor] = []
        take, where = functools.partial(_take_leaf, outputs), Where(f"{signature.name}, result")
        result_types.append(local_results.result_type(returned, where, take))
        return outputs

    local = LocalFunction(signature.name, flat, nests.leaf_types(parameter))
    if result is None:
        local.concrete  # noqa: B018 - tracing finds the result's type
        result = result_types[-1]
    return nodes.Local(FunctionType(parameter, result), signature.name, lambda: local)


def from_tensors(kind: Type, tensors: Sequence[Tensor]) -> Any:
    """The value that TensorFlow code sees, from one tensor for each leaf of `kind`."""
    leaves = (
        specs.to_dataset(tensor, leaf) if isinstance(leaf, SequenceType) else tensor
        for tensor, leaf in zip(tensors, nests.leaf_types(kind), strict=True)
    )
    return nests.pack(kind, leaves)


def _take_leaf(outputs: list[Tensor], value: Any, where: Where) -> Type:
    if isinstance(value, tf.data.Dataset):
        outputs.append(specs.to_variant(value))
        return SequenceType(value.element_spec)
    tensor = _to_tensor(value, None, where)
    outputs.append(tensor)
    try:
        return TensorType(tensor.dtype, tensor.shape)
    except TypeError:
        raise where.mismatch("a boolean, numeric or string tensor", tensor.dtype.name) from None


def _to_tensor(value: Any, kind: TensorType | None, where: Where) -> Tensor:
    if tf.is_tensor(value) or hasattr(value, "__tf_tensor__"):
        return tf.convert_to_tensor(value)
    if any(tf.is_tensor(item) for item in tf.nest.flatten(value)):
        return tf.stack(value)
    wanted: Any = arrays.infer_type(value, where) if kind is None else kind
    if not isinstance(wanted, TensorType):
        raise where.mismatch("a tensor", wanted)
    return tf.constant(arrays.to_array(value, wanted, where), specs.tf_dtype(wanted.dtype))


def to_tensors(value: object, kind: Type, where: Where) -> Iterator[Tensor]:
    """One tensor for each leaf of `kind`, from a value that TensorFlow code holds."""
    for item, leaf, place in nests.flatten(value, kind, where):
        if isinstance(leaf, SequenceType):
            yield specs.to_variant(sequences.conform_dataset(item, leaf, place))
        else:
            tensor = _to_tensor(item, leaf, place)
            nests.check_assignable(leaf, TensorType(tensor.dtype, tensor.shape), place)
            yield tensor


class _TensorFlowContext(SyncContext):
    """Makes a call from one local computation to another part of the caller's graph."""

    def invoke(self, comp: computations.Computation, arg: Any) -> Any:
        node = computations.node_of(comp)
        signature = computations.signature_of(comp)
        function = node.traced().moved_to(TENSORFLOW) if isinstance(node, nodes.Local) else None
        if function is None or function.language is not TENSORFLOW:
            sort = "federated" if function is None else function.language.name
            raise ValueError(
                f"The {sort} computation {signature.name} cannot be called inside a "
                "tensorflow.computation; only other local computations in TensorFlow can."
            )
        assert isinstance(function, LocalFunction)
        parameter = node.type.parameter
        tensors = [] if parameter is None else to_tensors(arg, parameter, signature.where)
        return from_tensors(node.type.result, function.concrete(*tensors))
