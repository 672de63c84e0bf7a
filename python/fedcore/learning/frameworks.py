"""How the server runs a user's own code: schedules, optimizers, finalizers and rules."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fedcore import checks, structure
from fedcore.arrays import namespace_of, using
from fedcore.arrays.namespace import NUMPY
from fedcore.arrays.stacked import Stacked, StackedNamespace
from fedcore.arrays.typing import Hparams, Nest, Specs, State, Weights
from fedcore.learning import bridges
from fedcore.learning.optimizers.base import AnyOptimizer as AnyOptimizer
from fedcore.learning.optimizers.base import Optimizer
from fedcore.learning.optimizers.rules import Rule
from fedcore.runtime.formulas import formula
from fedcore.tracing.computation import Computation
from fedcore.types import Type
from fedcore.types.arrays import Array

Function: TypeAlias = Callable[..., Any]


class Framework:
    """This one runs it as plain Python. Keras's traces it as TensorFlow code, with AutoGraph."""

    def server_computation(self, function: Function, *types: object) -> Computation:
        """A function that is written with `xp`, and may call what the other methods give."""
        return formula(function, *types)

    def user_function(self, function: Function) -> Function:
        """A user's code for the server, such as a finalizer, so that a formula can call it.

        It runs eagerly on nests of NumPy arrays, first on zeros to find its result's type.
        """
        return on_arrays(function)

    def user_schedule(self, schedule: Function) -> Function:
        """The same for a function of the round's number, which it gets as Python's integer."""
        return on_arrays(lambda number: schedule(int(number)))

    def server_optimizer(self, given: object, argument: str) -> AnyOptimizer:
        """What a user gave. A subclass adapts its framework's, and passes the others on.

        It takes `weights.trainable` in its containers, and its state must be a nest of arrays of
        fixed shapes. Unless it is one of `learning.optimizers`, its methods run as
        `user_function`s.
        """
        return pure(given, argument)

    def callable_optimizer(self, optimizer: AnyOptimizer) -> AnyOptimizer:
        """`optimizer` for a `server_computation`. Its `initialize` takes `TensorType`s."""
        return optimizer if isinstance(optimizer, Rule) else _Wrapped(optimizer, self.user_function)

    def outside_traces(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a user's code that must run now, whatever is being traced."""
        return contextlib.nullcontext()


EAGER = Framework()


def without_model(trainable_type: Type | None = None) -> Framework:
    """For code that comes with no model. It is TensorFlow's, in a program that has loaded that."""
    if "tensorflow" not in sys.modules:
        return EAGER
    return bridges.load("keras").framework_for(trainable_type)


def pure(given: object, argument: str) -> AnyOptimizer:
    """`given`, if it is an `Optimizer`, or else the one that it returns."""
    made = given() if callable(given) else given
    if not isinstance(made, Optimizer):
        expected = "one of learning.optimizers, or an optimizer of the model's framework"
        raise checks.mismatch(argument, expected, checks.brief(made))
    return made


def on_arrays(function: Function) -> Function:
    """Eager code on one client's nests of NumPy arrays, so that a formula can call it."""

    def for_each_client(*arguments: Nest) -> Nest:
        space = namespace_of()
        if not isinstance(space, StackedNamespace):
            return function(*arguments)
        leaves = [space.asarray(leaf) for leaf in structure.flatten(arguments)]
        with using(NUMPY):
            rows = _rows(space, leaves)
            results = [function(*structure.pack_sequence_as(arguments, row)) for row in rows]

        def joined(*values: object) -> Stacked | None:
            if values[0] is None:
                return None
            arrays: list[Any] = [NUMPY.asarray(value) for value in values]
            stack = arrays[0][None] if len(arrays) == 1 else np.stack(arrays)
            return Stacked(space, space.library.from_host(stack))

        return structure.map_structure(joined, *results)

    return for_each_client


def _rows(space: StackedNamespace, leaves: Sequence[Stacked]) -> list[list[Array]]:
    """Each client's arrays. They are copies, since a user's code may write to them."""
    if space.is_trial or not space.count:
        return [[np.zeros(leaf.shape, leaf.dtype) for leaf in leaves]]
    columns = [space.library.to_host(leaf.for_all()) for leaf in leaves]
    return [[column[client, ...].copy() for column in columns] for client in range(space.count)]


@dataclasses.dataclass(frozen=True, eq=False)
class _Wrapped(Optimizer[State, Weights, Hparams]):
    inner: AnyOptimizer
    wrap: Callable[[Function], Function]

    def initialize(self, specs: Specs) -> State:
        return self.wrap(lambda: self.inner.initialize(specs))()

    def next(self, state: State, weights: Weights, gradients: Weights) -> tuple[State, Weights]:
        return self.wrap(self.inner.next)(state, weights, gradients)

    def get_hparams(self, state: State) -> Hparams:
        return self.wrap(self.inner.get_hparams)(state)

    def set_hparams(self, state: State, hparams: Hparams) -> State:
        return self.wrap(self.inner.set_hparams)(state, hparams)
