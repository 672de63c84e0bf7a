"""A state, and the two computations that make and advance it."""

from fedcore.tracing import reordering
from fedcore.tracing.computation import Computation, checked, node_of, signature_of
from fedcore.types import StructType, Type, core, nests
from fedcore.types.nests import Where


class IterativeProcess:
    """`initialize()` gives the first state, and `next(state, ...)` gives the one after.

    `next` may take more arguments after the state, and may return more results after it.
    `next_is_multi_arg` says whether it takes more; by default its type decides.

    Args:
        initialize_fn: A computation without parameters that gives the first state.
        next_fn: A computation whose first parameter and first result are the state.
        next_is_multi_arg: Whether `next_fn` takes more than the state.

    Examples:
        >>> start = tff.tensorflow.computation(lambda: 0)
        >>> count = tff.tensorflow.computation(lambda state: state + 1, np.int32)
        >>> process = tff.templates.IterativeProcess(start, count)
        >>> print(process.next(process.initialize()))
        1
    """

    def __init__(
        self,
        initialize_fn: Computation,
        next_fn: Computation,
        next_is_multi_arg: bool | None = None,
    ) -> None:
        start = checked(initialize_fn, "initialize_fn").type_signature
        step = checked(next_fn, "next_fn").type_signature
        if start.parameter is not None:
            raise Where("initialize_fn").mismatch("a computation without parameters", start)
        readings = _whole_or_first(step.parameter)
        if next_is_multi_arg is not None:
            readings = readings[1:] if next_is_multi_arg else readings[:1]
        state = next((kind for kind in readings if reordering.fits(kind, start.result)), None)
        if state is None:
            expected = f"a computation whose first parameter takes the state {start.result}"
            raise Where("next_fn").mismatch(expected, step)
        if not any(reordering.fits(state, kind) for kind in _whole_or_first(step.result)):
            expected = f"a computation whose first result is the state {state}"
            raise Where("next_fn").mismatch(expected, step)
        self._initialize_fn = _keeping_order(initialize_fn, state)
        self._next_fn = _keeping_order(next_fn, state)
        self._state_type = state

    @property
    def initialize(self) -> Computation:
        """The computation that gives the first state."""
        return self._initialize_fn

    @property
    def next(self) -> Computation:
        """The computation of one round."""
        return self._next_fn

    @property
    def state_type(self) -> Type:
        """The type of the state."""
        return self._state_type


def _keeping_order(comp: Computation, state: Type) -> Computation:
    """`comp`, whose result is or starts with a state, with that state's keys in their order."""
    result, wanted = comp.type_signature.result, state
    if not reordering.fits(state, result):
        wanted = core.struct_type(nests.names_of(result), [state, *list(result)[1:]], None)
    if wanted.is_assignable_from(result):
        return comp
    return Computation(reordering.in_order(node_of(comp), wanted), signature_of(comp))


def _whole_or_first(kind: Type | None) -> list[Type]:
    if kind is None:
        return []
    return [kind, kind[0]] if isinstance(kind, StructType) and len(kind) else [kind]
