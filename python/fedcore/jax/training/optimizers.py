"""optax's optimizers as fedcore's."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fedcore import structure
from fedcore.jax.programs import is_key
from fedcore.learning.optimizers.base import Optimizer, with_hparams


def is_optax(value: object) -> bool:
    return callable(getattr(value, "init", None)) and callable(getattr(value, "update", None))


def _key(words: Any, dtype: Any) -> Any:
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(jnp.zeros((), dtype)))


class Optax(Optimizer[Any, Any, Any]):
    """Its state is optax's arrays by their paths, and by name what `inject_hyperparams` holds.

    `places` is the tree that optax is to see, with the flat weights' places for leaves. `first`
    are the weights for `initialize`, since optax's first state may depend on their values.
    """

    def __init__(self, transformation: Any, places: Any, first: Any, is_wide: bool) -> None:
        self._transformation, self._first, self._is_wide = transformation, first, is_wide
        self._places, self._definition = jax.tree.flatten(places)
        with jax.enable_x64(is_wide):
            state = jax.eval_shape(transformation.init, self._tree(first))
        found, self._state_definition = jax.tree.flatten_with_path(state)
        injected = getattr(state, "hyperparams", {})
        scheduled = getattr(state, "hyperparams_states", {})
        self._hparams = [name for name in injected if name not in scheduled]
        short = {f"hyperparams/{name}": name for name in self._hparams}
        names = (jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in found)
        # The dtype of each that is a random key, which the state holds as its words.
        self._key_dtypes = {
            short.get(name, name or "state"): leaf.dtype if is_key(leaf) else None
            for name, (_, leaf) in zip(names, found, strict=True)
        }
        self._compiled: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None}

    def initialize(self, specs: Any) -> Any:
        with jax.enable_x64(self._is_wide):
            return jax.jit(self.state_for)(self._first)

    def state_for(self, weights: Any) -> Any:
        return self._arrays(self._transformation.init(self._tree(weights)))

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        self._compiled = self._compiled or jax.jit(self.step)
        old, flat = dict(state), map(structure.flatten, (weights, gradients))
        with jax.enable_x64(self._is_wide):
            new, stepped = self._compiled(old, *flat)
        kept = collections.OrderedDict((name, x.astype(old[name].dtype)) for name, x in new.items())
        return kept, structure.pack_sequence_as(weights, stepped)

    def step(
        self,
        state: Any,
        weights: Any,
        gradients: Any,
        value: Any = None,
        objective: Callable[[list[Any]], Any] | None = None,
    ) -> tuple[Any, list[Any]]:
        """Inside a trace, on flat weights. A line search needs the `objective` and its `value`."""
        import optax

        params, slopes, extra = self._tree(weights), self._tree(gradients), {}
        if objective and isinstance(self._transformation, optax.GradientTransformationExtraArgs):
            extra = {"value": value, "grad": slopes, "value_fn": lambda x: objective(self._flat(x))}
        own = self._state_definition.unflatten(
            state[name] if dtype is None else _key(state[name], dtype)
            for name, dtype in self._key_dtypes.items()
        )
        updates, own = self._transformation.update(slopes, own, params, **extra)
        return self._arrays(own), self._flat(optax.apply_updates(params, updates))

    def get_hparams(self, state: Any) -> Any:
        return collections.OrderedDict((name, state[name]) for name in self._hparams)

    def set_hparams(self, state: Any, hparams: Any) -> Any:
        return with_hparams(state, self._hparams, hparams)

    def _tree(self, flat: Any) -> Any:
        return self._definition.unflatten(flat[place] for place in self._places)

    def _flat(self, tree: Any) -> list[Any]:
        by_place = dict(zip(self._places, jax.tree.leaves(tree), strict=True))
        return [by_place[place] for place in range(len(by_place))]

    def _arrays(self, state: Any) -> Any:
        leaves = (jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(state))
        return collections.OrderedDict(zip(self._key_dtypes, map(jnp.asarray, leaves), strict=True))
