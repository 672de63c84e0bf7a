"""A network with its loss and metrics, traced for each shape of batch."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fedcore import checks, structure
from fedcore.jax import programs
from fedcore.jax.training import padding, rows
from fedcore.jax.training.networks import Network
from fedcore.learning.model import label_key
from fedcore.types import Type, containers, nests
from fedcore.types.nests import Where

# Those of a batch's arrays, in the order of the element type's.
Shapes: TypeAlias = tuple[tuple[int, ...], ...]
# Operations that only make keys from keys.
_DERIVING = ("random_wrap", "random_split", "random_fold_in", "random_seed", "random_clone")


def inputs_and_labels(batch: Any) -> tuple[Any, Any]:
    """A batch in which no labels can be told apart is both."""
    names, items = containers.fields(batch) or ((), ())
    key = label_key(names)
    if len(items) < 2 or (key is None and isinstance(batch, Mapping)):
        return batch, batch
    rest = dict(zip(range(len(items)) if key is None else names, items, strict=True))
    labels = rest.pop(key or len(items) - 1)
    if len(rest) == 1:
        return *rest.values(), labels
    return rest if key else tuple(rest.values()), labels


@dataclasses.dataclass(eq=False)
class Objective:
    network: Network
    # The loss, and then the metrics, by their names in errors.
    measures: Mapping[str, Callable[[Any, Any], Any]]
    element: Type

    def __post_init__(self) -> None:
        kinds = nests.leaf_types(self.element)
        self.dtypes = [np.dtype(jax.dtypes.canonicalize_dtype(kind.dtype)) for kind in kinds]
        places = inputs_and_labels(nests.pack_result(self.element, iter(range(len(kinds)))))
        # The array whose first size is the number of examples: the labels' first, if there is one.
        self.counted = next((x for x in structure.flatten(places[::-1]) if kinds[x].shape), -1)
        if self.counted < 0 or not _are_batches(kinds):
            advice = "Give the data source a `batch_size`."
            raise Where("input_spec").mismatch("batches of examples", self.element, advice)
        self.is_batched = all(kind.shape[:1] == (None,) for kind in kinds)
        weights = self.network.tree.weights_type
        self.weights = [
            [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in structure.flatten(nest)]
            for nest in nests.pack(weights, iter(nests.leaf_types(weights)))
        ]

    def trace(self, shapes: Shapes, training: bool) -> Any:
        """From the weights, a key's words and a batch to each example's measures, and the
        non-trainable weights afterwards."""

        def run_on_batch(trainable: Any, others: Any, words: Any, batch: Any) -> list[Any]:
            inputs, labels = inputs_and_labels(nests.pack_result(self.element, iter(batch)))
            outputs, after = self.network.apply(trainable, others, inputs, words, training)
            count = shapes[self.counted][0]
            values = [_each(f(outputs, labels), count, name) for name, f in self.measures.items()]
            pairs = zip(after, others, self.network.tree.non_trainable, strict=True)
            return [*values, *(self._like(*each) for each in pairs)]

        batch = list(map(jax.ShapeDtypeStruct, shapes, self.dtypes))
        words = jax.ShapeDtypeStruct((2,), np.uint32)
        return jax.make_jaxpr(run_on_batch)(*self.weights, words, batch)

    def _like(self, new: Any, old: Any, index: int) -> Any:
        if jnp.shape(new) != old.shape:
            subject = f"apply_fn, params{jax.tree_util.keystr(self.network.tree.paths[index])}"
            raise checks.invalid(subject, f"its shape {old.shape} afterwards", jnp.shape(new))
        return new if new is old else jnp.asarray(new, old.dtype)

    def reads_weights(self, program: Any) -> bool:
        read = {id(atom) for equation in program.jaxpr.eqns for atom in equation.invars}
        return any(id(x) in read for x in program.jaxpr.invars[: len(self.weights[0])])

    def moved(self, program: Any) -> list[int]:
        """The places of the non-trainable weights that `program` changes."""
        before = program.jaxpr.invars[len(self.weights[0]) :]
        after = program.jaxpr.outvars[len(self.measures) :]
        return [place for place, new in enumerate(after) if new is not before[place]]


def _are_batches(kinds: Sequence[Any]) -> bool:
    """Of any size, or all of one size."""
    sizes = {kind.shape[:1] for kind in kinds}
    return (None,) in sizes or len(sizes) == 1


def _each(values: Any, count: int, name: str) -> Any:
    """One number for each example: the mean of all that it has."""
    if not isinstance(values, jax.Array | np.ndarray):
        raise checks.mismatch(f"{name}, result", "an array", checks.brief(values))
    # A `squeeze` leaves nothing of a batch of one.
    if values.shape[:1] != (count,) and (count, values.shape) != (1, ()):
        expected = f"a value for each of the batch's {count} examples"
        advice = "Leave the mean over the batch to fedcore."
        raise checks.invalid(f"{name}, result", expected, f"the shape {values.shape}", advice)
    values = jnp.asarray(values, float)
    return values.mean(range(1, values.ndim)) if values.ndim > 1 else jnp.atleast_1d(values)


class Measured(NamedTuple):
    loss: Any
    # Each measure's sum over the batch.
    totals: Any
    others: list[Any]


class Forward:
    """The objective for batches of `shapes`, and for the shorter ones that it has admitted."""

    def __init__(self, objective: Objective, shapes: Shapes, training: bool, pads: bool) -> None:
        self.objective, self.shapes, self._training = objective, shapes, training
        self.width = shapes[objective.counted][0]
        self.program = objective.trace(shapes, training)
        self.moved = objective.moved(self.program)
        names = (item.primitive.name for item in programs.equations(self.program.jaxpr))
        self.draws = any(x.startswith("random_") and x not in _DERIVING for x in names)
        # Why it takes no shorter batches, if it takes none.
        self.obstacle: str | None = None
        self._padded: padding.Padded | None = None
        if pads:
            try:
                self._padded = padding.Padded(self.program, self._trace(self.width - 1), self.width)
            except rows.MixedError as error:
                self.obstacle = str(error)
        self.is_padded = self._padded is not None

    def admits(self, size: int) -> bool:
        if size == self.width or self._padded is None:
            return size == self.width
        try:
            return self._padded.admit(self._trace(size), size)
        except rows.MixedError:
            return False

    def _trace(self, size: int) -> Any:
        try:
            return self.objective.trace(with_rows(self.shapes, size), self._training)
        except Exception:
            # If a client has such a batch, its own trace raises this again.
            raise rows.MixedError("code that fails for some sizes of batch") from None

    @property
    def constants(self) -> list[Any]:
        """For `call`. Admitting a size changes them."""
        return [] if self._padded is None else [table.copy() for table in self._padded.constants]

    def call(
        self, constants: Any, size: Any, trainable: Any, others: Any, words: Any, batch: Any
    ) -> Measured:
        """Inside a trace, for a batch whose first `size` rows are real."""
        run = core.jaxpr_as_fun(self.program)
        if self._padded is not None:
            run = functools.partial(self._padded.call, constants, size)
        results: Sequence[Any] = run(*trainable, *others, words, *batch)
        count, is_real = len(self.objective.measures), np.arange(self.width, dtype=np.int32) < size
        totals = [jnp.where(is_real, values, 0).sum() for values in results[:count]]
        return Measured(totals[0] / size, jnp.stack(totals), list(results[count:]))


def with_rows(shapes: Shapes, size: int) -> Shapes:
    return tuple((size, *shape[1:]) for shape in shapes)
