"""Local computations in no language. Each is written with `xp`, and joins the map before it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fedcore.arrays import Tensor, namespace_of, using, xp
from fedcore.arrays.stacked import Stacked, StackedNamespace
from fedcore.ir import nodes
from fedcore.runtime.eager import NUMPY, EagerFunction, EagerLanguage, Leaf, Pace
from fedcore.runtime.language import Body, Function, Language
from fedcore.runtime.values import columns
from fedcore.tracing import computation as computations
from fedcore.tracing import local_results
from fedcore.tracing.context import Context, SyncContext, get_context_stack
from fedcore.tracing.signatures import PythonFunction, Signature
from fedcore.types import FunctionType, SequenceType, TensorType, Type, arrays, nests, tensors
from fedcore.types.nests import Where


class Formula(EagerFunction):
    """It runs in NumPy, unless lowering moves it to another language."""

    def __init__(
        self, name: str, body: Body, parameters: Sequence[Type], is_pure: bool = True
    ) -> None:
        super().__init__(NUMPY, name, body, tuple(parameters), is_pure)
        # For each result that is just a parameter, the positions of the two.
        self.handed_on: dict[int, int] = {}
        self._moved: dict[Language, Function] = {NUMPY: self}

    def moved_to(self, language: Language) -> Function:
        if language not in self._moved:
            made = language.from_formula(self.name, self.body, self.parameters, self.is_pure)
            self._moved[language] = made
        return self._moved[language]

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, (self.name, self.body, self.parameters, self.is_pure)


@computations.decorator
def formula(*args: object) -> object:
    """Used as `tensorflow.computation` is. The function's Python runs many times, on any thread."""
    return computations.wrap(_trace, args)


def with_result(
    result: Type, *types: object
) -> Callable[[Callable[..., object]], computations.Computation]:
    """As `formula(*types)`, for a pure function whose result's type is known."""
    return computations.wrap(functools.partial(_trace, result=result), types)


def in_language(language: EagerLanguage, *args: object, pace: Pace | None = None) -> Any:
    """As `formula`, for one that stays in this language, and may take sequences."""
    return computations.wrap(functools.partial(_trace, pin=(language, pace or Pace())), args)


def _trace(
    function: PythonFunction,
    signature: Signature,
    parameter: Type | None,
    result: Type | None = None,
    pin: tuple[EagerLanguage, Pace] | None = None,
) -> nodes.Local:
    kinds = nests.leaf_types(parameter)
    for kind in kinds:
        if not isinstance(kind, TensorType | SequenceType):
            raise signature.where.mismatch("unplaced tensors and structs of them", kind)
    where = Where(f"{signature.name}, result")

    def call(*leaves: Tensor) -> Any:
        argument = None if parameter is None else nests.pack(parameter, iter(leaves))
        stack = get_context_stack()
        with stack.install(_FormulaContext(stack.current)):
            return function.call(signature, parameter, argument)

    def body(*leaves: Tensor) -> list[Tensor]:
        assert result is not None
        return list(_conformed(call(*leaves), result, where))

    made = EagerFunction(NUMPY, signature.name, body, tuple(kinds))
    made.language, made.pace = pin or (NUMPY, Pace())
    handed_on: dict[int, int] = {}
    if result is None:
        # With no clients there is no arithmetic, and no value to be refused.
        space = StackedNamespace(made.language.library, 1 if pin else 0, is_trial=True)
        result, handed_on = _try_out(call, kinds, space, where)
        made.is_pure = not space.has_drawn
    if not pin:
        made = Formula(made.name, body, kinds, made.is_pure)
        made.handed_on = handed_on
    return nodes.Local(FunctionType(parameter, result), signature.name, lambda: made)


def _try_out(
    call: Callable[..., Any], kinds: Sequence[Any], space: StackedNamespace, where: Where
) -> tuple[Type, dict[int, int]]:
    """The result's type, and what is handed on. A size is unknown if it follows an unknown one."""

    def trial(size: int, earlier: Iterator[Type] | None) -> tuple[Type, dict[int, int]]:
        given = [_blank(space, kind, size) for kind in kinds]
        places, results = {id(leaf): place for place, leaf in enumerate(given)}, []

        def take(value: Any, _: Where) -> Type:
            results.append(value)
            if isinstance(value, columns.Column):
                return value.kind
            tensor = space.asarray(value)
            kind = TensorType(tensor.dtype, tensor.shape)
            return kind if earlier is None else _common_type(next(earlier), kind)

        with using(space), np.errstate(all="ignore"):
            kind = local_results.result_type(call(*given), where, take)
        return kind, {at: places[id(x)] for at, x in enumerate(results) if id(x) in places}

    first = trial(2, None)
    if all(tensors.is_shape_fully_defined(x.shape) for x in kinds if isinstance(x, TensorType)):
        return first
    return trial(3, (x for x in nests.leaf_types(first[0]) if isinstance(x, TensorType)))


def _common_type(a: Any, b: Any) -> TensorType:
    if len(a.shape) != len(b.shape):
        return TensorType(a.dtype, None)
    sizes = zip(a.shape, b.shape, strict=True)
    return TensorType(a.dtype, [x if x == y else None for x, y in sizes])


def _blank(space: StackedNamespace, kind: Any, size: int = 1) -> Leaf:
    """Zeros, or an empty sequence. Unknown sizes, and an unknown rank, are `size`."""
    if isinstance(kind, SequenceType):
        return columns.ListedSequences(kind, [[]] * space.count)
    shape = [size] * size if kind.shape is None else [size if x is None else x for x in kind.shape]
    zero = np.full((), b"", object) if kind.dtype == tensors.STRING else np.zeros((), kind.dtype)
    library = space.library
    return Stacked(space, library.broadcast_to(library.from_host(zero), (space.count, *shape)))


def _conformed(value: Any, kind: Type, where: Where) -> Iterator[Tensor]:
    for item, leaf, place in nests.flatten(value, kind, where):
        if isinstance(leaf, TensorType) and not namespace_of(item).is_tensor(item):
            is_constant = isinstance(item, np.ndarray | np.generic) or not hasattr(item, "dtype")
            item = xp.asarray(arrays.to_array(item, leaf, place) if is_constant else item)
        yield item


class _FormulaContext(SyncContext):
    """A formula can call another. At the server it can also call any local computation."""

    def __init__(self, outer: Context) -> None:
        self._outer = outer

    def invoke(self, comp: computations.Computation, arg: Any) -> Any:
        node, where = computations.node_of(comp), computations.signature_of(comp).where
        function = node.traced() if isinstance(node, nodes.Local) else None
        space, kind = namespace_of(), node.type
        if function is None or not (
            isinstance(function, Formula) or isinstance(space, StackedNamespace)
        ):
            return self._outer.invoke(comp, arg)
        given = [] if kind.parameter is None else list(_conformed(arg, kind.parameter, where))
        if isinstance(function, Formula):
            return nests.pack(kind.result, iter(function.body(*given)))
        assert isinstance(space, StackedNamespace)
        if space.is_trial:
            space.has_drawn |= not function.is_pure
            blanks = (_blank(space, leaf) for leaf in nests.leaf_types(kind.result))
            return nests.pack(kind.result, blanks)
        assert space.count == 1
        own = [space.library.to_host(space.asarray(x).data)[0, ...] for x in given]
        results = function.run(own)
        return nests.pack(kind.result, (space.from_host(columns.host_array(x)) for x in results))
