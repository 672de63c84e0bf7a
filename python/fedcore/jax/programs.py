"""Reading and rewriting traced programs."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core


def equations(jaxpr: Any) -> Iterator[Any]:
    """Those of `jaxpr`, and of every program inside it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def bytes_made(jaxpr: Any) -> int:
    """The size of all arrays that one call makes, with each loop's body counted once."""
    made = (output.aval for equation in equations(jaxpr) for output in equation.outvars)
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in made if hasattr(x, "shape"))


def with_own_constants(program: Any) -> Any:
    """`program` with copies of the arrays that it closed over, which their owner may change."""
    done: dict[int, Any] = {}

    def owned(item: Any) -> Any:
        if id(item) not in done:
            done[id(item)] = _rebuilt(item, owned)
        return done[id(item)]

    with jax.ensure_compile_time_eval():
        return owned(program)


def _rebuilt(item: Any, owned: Callable[[Any], Any]) -> Any:
    if isinstance(item, core.ClosedJaxpr):
        return item.replace(jaxpr=owned(item.jaxpr), consts=list(map(owned, item.consts)))
    if isinstance(item, core.Jaxpr):
        eqns, outvars = list(map(owned, item.eqns)), list(map(owned, item.outvars))
        return item.replace(eqns=eqns, outvars=outvars)
    if isinstance(item, core.JaxprEqn):
        params = {name: owned(setting) for name, setting in item.params.items()}
        return item.replace(invars=list(map(owned, item.invars)), params=params)
    if isinstance(item, core.Literal):
        return core.Literal(owned(item.val), item.aval)
    if isinstance(item, tuple) and any(isinstance(x, core.ClosedJaxpr) for x in item):
        return getattr(type(item), "_make", tuple)(map(owned, item))
    # One of JAX's arrays may share the memory of the NumPy array that it was made from.
    if isinstance(item, np.ndarray | jax.Array) and not isinstance(item, jax.core.Tracer):
        return copy.copy(item)
    return item


def is_key(value: Any) -> bool:
    """Whether an array, or an abstract one, holds random keys."""
    dtype = getattr(value, "dtype", None)
    return dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
