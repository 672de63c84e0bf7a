"""The `federated_computation` decorator."""

from fedcore.ir import nodes
from fedcore.tracing import computation, values
from fedcore.tracing.context import get_context_stack
from fedcore.tracing.signatures import PythonFunction, Signature
from fedcore.types import FunctionType, Type
from fedcore.types.nests import Where


@computation.decorator
def federated_computation(*args: object) -> object:
    """Traces a Python function of federated intrinsics and other computations.

    Use it as `@federated_computation(*types)` or as `federated_computation(function, *types)`.
    The body runs once, on symbolic `Value`s. Without types, a function that has parameters is
    traced for each type that it is called on.

    Computations take keyword arguments, and can be called from any thread and inside a running
    event loop. They may call each other, and types may nest, to 100 levels. A slice of a placed
    struct stays placed and keeps its names; an unplaced one is a list.

    Nothing is converted at a loss. An array must have the declared dtype or one that NumPy casts to
    it safely, so float64 is refused for float32, and so is an int64 that float64 would round.
    Python numbers take the declared dtype's nearest value if they are in its range; a float never
    becomes an integer. A NumPy float64 scalar goes wherever a Python float goes, and stays float64
    where no type says otherwise. `str` becomes UTF-8 `bytes`. A sequence given as a Python iterable
    may have 10,000,000 elements.

    Args:
        *args: The function, unless this is used as a decorator, and then its parameters' types.

    Returns:
        A computation. Call it with a list for a value at the clients, and a plain value for one
        at the server.

    Examples:
        >>> @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
        ... def mean(readings):
        ...     return tff.federated_mean(readings)
        >>> print(mean.type_signature, mean([1.0, 2.0]))
        ({float32}@CLIENTS -> float32@SERVER) 1.5
    """
    return computation.wrap(_trace, args)


def _trace(
    function: PythonFunction, signature: Signature, parameter_type: Type | None
) -> nodes.Lambda:
    parameter = None
    if parameter_type is not None:
        parameter = nodes.Reference(parameter_type, signature.parameter_name or "args")
    context = values.FederatedContext()
    with get_context_stack().install(context):
        returned = function.call(signature, parameter_type, parameter and values.Value(parameter))
        result = values.to_node(returned, Where(f"{signature.name}, result"))
    kind = FunctionType(parameter_type, result.type)
    return nodes.Lambda(kind, signature.name, parameter, tuple(context.bindings), result)
