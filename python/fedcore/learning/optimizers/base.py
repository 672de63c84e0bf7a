"""What an optimizer is."""

import abc
import collections
from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from fedcore import checks, structure
from fedcore.arrays import namespace_of, xp
from fedcore.arrays.typing import Nest
from fedcore.arrays.typing import Scalar as Scalar
from fedcore.types import containers, tensors
from fedcore.types.nests import Where

LEARNING_RATE_KEY = "learning_rate"

State = TypeVar("State")
Weights = TypeVar("Weights")
Hparams = TypeVar("Hparams")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def unconverted(function: _Function) -> _Function:
    """Keeps out the AutoGraph of a user's `tf.function`, which is slow and fails on `structure`."""
    vars(function)["autograph_info__"] = None
    return function


class Optimizer(abc.ABC, Generic[State, Weights, Hparams]):
    """An optimizer that holds no variables: its state goes in and comes out of `next`."""

    @abc.abstractmethod
    def initialize(self, specs: Nest) -> State:
        """The first state, for weights given as a nest of things with a `shape` and a `dtype`."""

    @abc.abstractmethod
    def next(self, state: State, weights: Weights, gradients: Nest) -> tuple[State, Weights]:
        """The state and weights after one step. A gradient of None leaves its weight alone."""

    def get_hparams(self, state: State) -> Nest:
        """The hyperparameters in `state`, by name."""
        return collections.OrderedDict()

    def set_hparams(self, state: State, hparams: Hparams) -> State:
        """`state` with these hyperparameters."""
        return state


AnyOptimizer: TypeAlias = Optimizer[Nest, Nest, Nest]


@unconverted
def with_hparams(state: Nest, known: Collection[str], hparams: object) -> dict[str, Nest]:
    """`state` with the values of `hparams`, whose names must be among `known`."""
    found = containers.fields(hparams)
    if found is None:
        raise Where("hparams").mismatch("a mapping from names to values", repr(hparams))
    state = as_mapping(state)
    for name, value in zip(*found, strict=True):
        if name not in known:
            raise KeyError(f"hparams: expected some of {list(known)}, found {name!r}.")
        # As a Python float does, this must leave a float32 field of the state float32.
        is_wide = getattr(state[name], "dtype", None) == np.float64
        state[name] = float(value) if isinstance(value, np.float64) and not is_wide else value
    return state


def with_learning_rate(state: Nest, rate: Scalar, argument: str) -> dict[str, Nest]:
    """`state` with this rate, in the dtype of its old one."""
    names, _ = containers.fields(state) or ((), ())
    if LEARNING_RATE_KEY not in names:
        expected = f"a state with the key {LEARNING_RATE_KEY!r}"
        raise KeyError(checks.message(argument, expected, f"the keys {list(names)}"))
    state = as_mapping(state)
    state[LEARNING_RATE_KEY] = namespace_of(rate).asarray(rate, xp.dtype(state[LEARNING_RATE_KEY]))
    return state


@unconverted
def as_mapping(state: Nest) -> collections.OrderedDict[str, Nest]:
    """A copy of an optimizer's state, which a computation may have handed over as a `Struct`."""
    if isinstance(state, structure.Struct):
        return structure.to_odict(state)
    return collections.OrderedDict(state)


def _contained_as(template: Nest, value: Nest) -> Nest:
    """`value` in the containers of `template`, where either has a `Struct` with the same fields.

    A type without containers gives Structs inside a computation, and dicts and tuples outside.
    """
    if isinstance(template, Mapping) and isinstance(value, Mapping):
        return {key: _contained_as(template.get(key), item) for key, item in value.items()}
    ours, theirs = _fields(template), _fields(value)
    has_struct = isinstance(template, structure.Struct) or isinstance(value, structure.Struct)
    if ours is None or theirs is None or not (has_struct or type(template) is type(value)):
        return value
    if ours.keys() != theirs.keys():
        return value
    names = tuple(key if isinstance(key, str) else None for key in ours)
    build = containers.builder(dict if isinstance(template, Mapping) else type(template), names)
    return build([_contained_as(item, theirs[key]) for key, item in ours.items()])


def _fields(value: object) -> dict[Any, Nest] | None:
    if isinstance(value, Mapping):
        return dict(value)
    found = None if xp.is_tensor(value) else containers.fields(value)
    return found and {name or i: item for i, (name, item) in enumerate(zip(*found, strict=True))}


def flatten_like_weights(weights: Nest, others: Nest, name: str) -> list[Any]:
    """One of `others` for each of the flat `weights`, which it must be like, or None."""
    if structure.diff(weights, others, 1):
        others = _contained_as(weights, others)
        if differences := structure.diff(weights, others, 1):
            raise ValueError(
                f"{name}: expected the weights' structure, found a difference at {differences[0]}."
            )
    flat = structure.flatten(others)
    pairs = zip(structure.flatten(weights), flat, strict=True)
    for index, (weight, other) in enumerate(pairs):
        if other is None:
            continue
        dtype, shape = xp.dtype(weight), xp.shape(weight)
        found_dtype, found_shape = xp.dtype(other), xp.shape(other)
        if dtype != found_dtype or not _may_be_equal(shape, found_shape):
            raise ValueError(
                f"{name}, tensor {index}: expected {dtype.name} of shape {shape} like its weight, "
                f"found {found_dtype.name} of shape {found_shape}."
            )
    return flat


def _may_be_equal(a: tuple[int | None, ...], b: tuple[int | None, ...]) -> bool:
    if a == b or (None,) in (a, b):
        return True
    return len(a) == len(b) and all(x == y or None in (x, y) for x, y in zip(a, b, strict=True))


@unconverted
def check_weights_gradients_match(weights: Nest, gradients: Nest) -> None:
    """Raises a ValueError unless the two agree in structure, shapes and dtypes."""
    flatten_like_weights(weights, gradients, "gradients")


@unconverted
def handle_indexed_slices_gradients(gradients: Nest) -> Nest:
    """`gradients` with each `tf.IndexedSlices` made dense."""
    return structure.map_structure(
        lambda g: xp.asarray(g) if tensors.is_tensorflow(g, "IndexedSlices") else g, gradients
    )
