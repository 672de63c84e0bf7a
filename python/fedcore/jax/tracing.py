"""The `jax.computation` decorator."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedcore.ir import nodes
from fedcore.jax.language import JAX
from fedcore.jax.local import JaxFunction, check_version, is_wide, wide_numbers
from fedcore.runtime.values import layouts
from fedcore.tracing import computation as computations
from fedcore.tracing import local_results
from fedcore.tracing.context import SyncContext, get_context_stack
from fedcore.tracing.signatures import PythonFunction, Signature
from fedcore.types import FunctionType, TensorType, Type, arrays, core, nests, tensors
from fedcore.types.nests import Where


@computations.decorator
def computation(*args: object) -> object:
    """Traces JAX code into a computation on unplaced arrays of known shapes.

    Use it as `@computation(*types)` or as `computation(function, *types)`. Without types, a
    function that has parameters is traced for each type that it is called on. A function with a
    64-bit parameter is traced with `jax_enable_x64`, and any other with your own setting.

    A map is compiled with `jit`, together with the sums, means, minima, maxima and secure sums
    after it, on JAX's default device. Cohorts of any size share at most ten compiled programs.
    Results come back as NumPy arrays.

    In maps and in training, small clients go through `vmap`, and on a CPU large ones go one after
    another. So do those for whom `vmap` might change a result or never end: with effects or
    callbacks, a `custom_vmap`, keys other than the default threefry, or a `while_loop` in a model,
    in a branch or in another `while_loop`.

    - 64-bit values: with a 64-bit parameter, `jnp.zeros(3)` is float64 too. A computation's
      arguments, results and totals are never narrowed.
    - Closed-over arrays: a computation keeps copies, from when it was traced.
    - The order of keys: JAX sorts a dict's keys. A process's state and a custom aggregation's keep
      their own order.
    - Random numbers in a computation: give each client a seed, or a key as its
      `jax.random.key_data`.
    - Indices out of range: as everywhere in JAX, they are clamped or dropped, with no error.
    - Effects, such as `jax.debug.print`: in a map they happen once for each client, on one thread.
    - Ctrl-C: it returns at once, but the call that JAX is computing runs to its end.
    - Several languages: one federated computation may use several, in different steps. What a map
      in one language hands to another is kept for all clients. A local computation calls only those
      of its own language.
    - Sequences: `sequence_map`, `sequence_reduce` and `federated_select` refuse a JAX function.
    - Ray: a model's clients run on the workers. A map of a `jax.computation` runs in the driver,
      with a warning.
    """
    check_version()
    return computations.wrap(_trace, args)


def _trace(function: PythonFunction, signature: Signature, parameter: Type | None) -> nodes.Local:
    kinds = nests.leaf_types(parameter)
    for kind in kinds:
        _check_parameter(kind, signature.where)
    result_types: list[Type] = []

    def flat(*leaves: Any) -> list[Any]:
        argument = None if parameter is None else nests.pack(parameter, iter(leaves))
        with get_context_stack().install(_JaxContext()):
            returned = function.call(signature, parameter, argument)
        outputs: list[Any] = []
        take, where = functools.partial(_take_leaf, outputs), Where(f"{signature.name}, result")
        result_types.append(local_results.result_type(returned, where, take))
        return outputs

    with wide_numbers() if any(map(is_wide, kinds)) else contextlib.nullcontext():
        local = JaxFunction(signature.name, flat, kinds)
    return nodes.Local(FunctionType(parameter, result_types[-1]), signature.name, lambda: local)


def _check_parameter(kind: Type, where: Where) -> None:
    if isinstance(kind, TensorType) and layouts.is_fixed(kind) and kind.dtype != tensors.STRING:
        return
    advice = {
        core.SequenceType: "A cohort's `padded()` gives its data as arrays with a mask.",
        core.FederatedType: "Use federated_map to apply a local computation to a placed value.",
    }
    expected = "numeric or boolean arrays of known shapes, and structs of them"
    raise where.mismatch(expected, kind, advice.get(type(kind), ""))


def _take_leaf(outputs: list[Any], value: Any, where: Where) -> Type:
    outputs.append(array := _to_array(value, None, where))
    return TensorType(array.dtype, array.shape)


def _to_array(value: Any, kind: Type | None, where: Where) -> Any:
    if isinstance(value, jax.Array):
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            raise where.mismatch("an array", "a random key", "Pass its `jax.random.key_data`.")
        return value
    wanted = arrays.infer_type(value, where) if kind is None else kind
    if not isinstance(wanted, TensorType) or wanted.dtype == tensors.STRING:
        raise where.mismatch("a numeric or boolean array", wanted)
    with wide_numbers():
        return jnp.asarray(np.array(arrays.to_array(value, wanted, where)))


class _JaxContext(SyncContext):
    """Makes a call from one local computation to another part of the caller's trace."""

    def invoke(self, comp: computations.Computation, arg: Any) -> Any:
        node, signature = computations.node_of(comp), computations.signature_of(comp)
        function = node.traced().moved_to(JAX) if isinstance(node, nodes.Local) else None
        if not isinstance(function, JaxFunction):
            sort = "federated" if function is None else function.language.name
            raise ValueError(
                f"The {sort} computation {signature.name} cannot be called inside a "
                "jax.computation; only other local computations in JAX can."
            )
        parameter = node.type.parameter
        given = [] if parameter is None else list(_arguments(arg, parameter, signature.where))
        with wide_numbers():
            results = function.call(*given)
        return nests.pack(node.type.result, iter(results))


def _arguments(value: Any, kind: Type, where: Where) -> Iterator[Any]:
    for item, leaf, place in nests.flatten(value, kind, where):
        array = _to_array(item, leaf, place)
        nests.check_assignable(leaf, TensorType(array.dtype, array.shape), place)
        yield array
