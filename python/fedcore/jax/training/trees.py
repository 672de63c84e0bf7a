"""A user's pytree of parameters, and the nests of `ModelWeights` that hold its arrays."""

import enum
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedcore import checks, structure
from fedcore.jax.programs import is_key
from fedcore.learning.models.weights import ModelWeights
from fedcore.types import TensorType, nests, to_type
from fedcore.types.arrays import Array
from fedcore.types.nests import Where


class Role(enum.Enum):
    TRAINABLE = enum.auto()
    NON_TRAINABLE = enum.auto()
    # The key of one of NNX's random streams.
    STREAM = enum.auto()
    CONSTANT = enum.auto()


def is_instance(value: object, module: str, name: str) -> bool:
    """Whoever has an object of an optional library has imported that."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_variable(node: object) -> bool:
    return is_instance(node, "flax.nnx", "Variable")


class Tree:
    """With `has_collections`, `tree` is Flax's variables, of which only `params` are trained."""

    def __init__(self, tree: Any, has_collections: bool = False) -> None:
        found, self._definition = jax.tree.flatten_with_path(tree)
        self.paths = [path for path, _ in found]
        self._roles = list(_roles(tree))
        for index, path in enumerate(self.paths if has_collections else ()):
            if self._roles[index] is Role.TRAINABLE and path[0].key != "params":
                self._roles[index] = Role.NON_TRAINABLE
        # Each leaf is an index among the tree's leaves.
        self._nests = ModelWeights(
            *(
                _nest(tree, (x if own is role else None for x, own in enumerate(self._roles)))
                for role in (Role.TRAINABLE, Role.NON_TRAINABLE)
            )
        )
        self._nests = ModelWeights(*({} if nest is None else nest for nest in self._nests))
        self.trainable, self.non_trainable = map(structure.flatten, self._nests)
        self.streams = [x for x, role in enumerate(self._roles) if role is Role.STREAM]
        held = {*self.trainable, *self.non_trainable}
        self.constants = [None if x in held else leaf for x, (_, leaf) in enumerate(found)]
        kinds = {x: jax.typeof(found[x][1]) for x in held}
        types = structure.map_structure(
            lambda x: TensorType(kinds[x].dtype, kinds[x].shape), self._nests
        )
        self.weights_type = to_type(types)

    def weights_of(self, tree: Any) -> ModelWeights:
        """Copies, in the dtypes that JAX would give them."""
        leaves = jax.tree.leaves(tree)
        return structure.map_structure(
            lambda x: np.array(leaves[x], jax.typeof(leaves[x]).dtype), self._nests
        )

    def checked(self, weights: Any, where: Where) -> list[list[Array]]:
        """The flat trainable and non-trainable arrays of a user's `ModelWeights`."""
        found = []
        for value, kind, place in nests.flatten(weights, self.weights_type, where):
            found.append(array := np.asarray(value))
            nests.check_assignable(kind, TensorType(array.dtype, array.shape), place)
        return list(map(structure.flatten, nests.pack(self.weights_type, iter(found))))

    def leaves(self, trainable: Sequence[Any], non_trainable: Sequence[Any]) -> list[Any]:
        leaves = list(self.constants)
        indices = [*self.trainable, *self.non_trainable]
        for index, array in zip(indices, [*trainable, *non_trainable], strict=True):
            leaves[index] = array
        return leaves

    def build(self, leaves: Sequence[Any]) -> Any:
        return self._definition.unflatten(leaves)

    def only_trainable(self) -> Any:
        """The tree with each trainable leaf's place, and None for the other leaves."""
        places = {index: place for place, index in enumerate(self.trainable)}
        return self.build([places.get(index) for index in range(len(self.paths))])


def _roles(tree: Any, takes_numbers: bool = True) -> Iterator[Role]:
    """Equinox's modules hold settings, such as a dropout rate, as Python's numbers."""

    def is_special(node: object) -> bool:
        return is_variable(node) or (takes_numbers and is_instance(node, "equinox", "Module"))

    for path, node in jax.tree.leaves_with_path(tree, is_special):
        if is_variable(node):
            yield from (_variable_role(node, leaf) for leaf in jax.tree.leaves(node))
        elif is_special(node):
            yield from _roles(node, takes_numbers=False)
        elif takes_numbers and type(node) is float:
            yield Role.TRAINABLE
        elif hasattr(node, "shape") and not isinstance(node, np.ndarray | np.generic | jax.Array):
            subject = f"params{jax.tree_util.keystr(path)}"
            raise checks.mismatch(subject, "an array of JAX or NumPy", checks.brief(node))
        else:
            yield _role(node)


def _role(leaf: Any) -> Role:
    if not isinstance(leaf, np.ndarray | np.generic | jax.Array) or is_key(leaf):
        return Role.CONSTANT
    return Role.TRAINABLE if jnp.issubdtype(leaf.dtype, jnp.floating) else Role.NON_TRAINABLE


def _variable_role(variable: Any, leaf: Any) -> Role:
    if is_instance(variable, "flax.nnx", "RngState"):
        return Role.STREAM if is_key(leaf) else Role.CONSTANT
    role = _role(np.asarray(leaf) if isinstance(leaf, int | float) else leaf)
    is_trained = is_instance(variable, "flax.nnx", "Param")
    return Role.NON_TRAINABLE if role is Role.TRAINABLE and not is_trained else role


def _nest(node: Any, chosen: Iterator[int | None]) -> Any:
    """With the next of `chosen` for each leaf, and without those that are None.

    Tuples and lists that stay whole keep their class, and any other node becomes a dict.
    """
    if jax.tree_util.all_leaves([node]):
        return next(chosen)
    items = jax.tree.leaves_with_path(node, lambda child: child is not node)
    names = [jax.tree_util.keystr(path, simple=True) for path, _ in items]
    children = dict(zip(names, (_nest(child, chosen) for _, child in items), strict=True))
    kept = {name: child for name, child in children.items() if child is not None}
    if not kept or (is_variable(node) and len(kept) == 1):
        return next(iter(kept.values()), None)
    if isinstance(node, Mapping) and set(map(str, node)) == set(names):
        return {name: kept[name] for name in map(str, node) if name in kept}
    filled = itertools.compress(names, (jax.tree.leaves(child) for _, child in items))
    if (type(node) in (list, tuple) or hasattr(node, "_make")) and kept.keys() == set(filled):
        return getattr(node, "_make", type(node))(kept.get(name, ()) for name in names)
    return kept
