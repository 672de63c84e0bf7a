"""A user's `params` and `apply_fn` as one pure function: plain JAX, Flax's linen or its NNX."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fedcore import checks
from fedcore.jax.training import keys
from fedcore.jax.training.trees import Tree, is_instance

# By their names, the parameters of a user's function that get True in training, False, and a key.
_IN_TRAINING = ("train", "training", "is_training")
_IN_EVALUATION = ("deterministic", "use_running_average", "inference")
_KEYS = ("key", "rng", "rng_key", "dropout_key", "dropout_rng")


class Network:
    """For `apply_fn(params, inputs)`, where `params` is any pytree."""

    def __init__(self, tree: Tree, function: Callable[..., Any], names: Sequence[str]) -> None:
        self.tree, self._function, self._names = tree, function, names

    def apply(
        self,
        trainable: Sequence[Any],
        others: Sequence[Any],
        inputs: Any,
        words: Any,
        training: bool,
    ) -> tuple[Any, list[Any]]:
        """The outputs, and the non-trainable weights afterwards. `words` are a key's."""
        tree, leaves = self.tree, self.tree.leaves(trainable, others)
        for number, index in enumerate(tree.streams):
            seeds = [jnp.uint32(number), jax.random.key_data(leaves[index])]
            key = keys.key_of(keys.after(words, seeds))
            leaves[index] = jax.random.split(key, leaves[index].shape)
        outputs, after = self._run(tree.build(leaves), inputs, keys.key_of(words), training)
        found = dict(jax.tree.leaves_with_path(after))
        return outputs, [found.get(tree.paths[x], leaves[x]) for x in tree.non_trainable]

    def _run(self, params: Any, inputs: Any, key: Any, training: bool) -> tuple[Any, Any]:
        """The outputs, and a tree with whichever leaves may have changed."""
        return self._call(params, inputs, key, training), params

    def _call(self, params: Any, inputs: Any, key: Any, training: bool, **more: Any) -> Any:
        offered = dict.fromkeys(_IN_TRAINING, training) | dict.fromkeys(
            _IN_EVALUATION, not training
        )
        offered |= dict.fromkeys(_KEYS, key) | more
        if "rngs" in self._names:
            offered["rngs"] = self._streams(key)
        options = {name: offered[name] for name in self._names if name in offered}
        return self._function(params, inputs, **options)

    def _streams(self, key: Any) -> Any:
        # Linen takes any stream that it is not given from `params`.
        return dict(zip(("params", "dropout"), jax.random.split(key), strict=True))

    def as_optimized(self) -> Any:
        """The tree that an optimizer would get in a plain loop, with the weights' places."""
        return self.tree.only_trainable()

    def filled(self, trainable: Sequence[Any], others: Sequence[Any]) -> Any:
        """What the user gave as `params`, with these weights."""
        return self.tree.build(self.tree.leaves(trainable, others))


class _Linen(Network):
    """For Flax's variables. The function may give a pair of its outputs and changed collections."""

    def _run(self, params: Any, inputs: Any, key: Any, training: bool) -> tuple[Any, Any]:
        collections = [name for name in params if name != "params"]
        call = functools.partial(self._call, params, inputs, key, training)
        try:
            result = call(mutable=(training and collections) or False)
        except Exception as error:
            # Some modules write to a variable in evaluation too.
            if training or not is_instance(error, "flax.errors", "ModifyScopeVariableError"):
                raise
            result = call(mutable=collections)
        is_pair = type(result) is tuple and len(result) == 2 and isinstance(result[1], Mapping)
        if is_pair and (not result[1] or not params.keys().isdisjoint(result[1])):
            return result
        return result, {}

    def as_optimized(self) -> Any:
        tree = super().as_optimized()
        return tree if len(tree) == 1 else tree["params"]


class _Nnx(Network):
    def __init__(self, module: Any, function: Callable[..., Any], names: Sequence[str]) -> None:
        nnx = sys.modules["flax.nnx"]
        self._given, state = nnx.split(own := nnx.clone(module))
        super().__init__(Tree(state), function, names)
        own.eval()
        self._graphs = {False: nnx.graphdef(own)}
        own.train()
        self._graphs[True] = nnx.graphdef(own)

    def _run(self, params: Any, inputs: Any, key: Any, training: bool) -> tuple[Any, Any]:
        nnx = sys.modules["flax.nnx"]
        module = nnx.merge(self._graphs[training], params)
        return self._call(module, inputs, key, training), nnx.state(module)

    def _streams(self, key: Any) -> Any:
        return sys.modules["flax.nnx"].Rngs(key)

    def as_optimized(self) -> Any:
        nnx = sys.modules["flax.nnx"]
        return nnx.filter_state(super().as_optimized(), nnx.Param)

    def filled(self, trainable: Sequence[Any], others: Sequence[Any]) -> Any:
        return sys.modules["flax.nnx"].merge(self._given, super().filled(trainable, others))


def is_module(value: object) -> bool:
    return is_instance(value, "flax.nnx", "Module")


def arrays_of(params: Any) -> Any:
    """The pytree that holds them."""
    return sys.modules["flax.nnx"].state(params) if is_module(params) else params


def network_of(params: Any, apply_fn: Any, runs_linen: bool = False) -> Network:
    """`runs_linen` says that `apply_fn` has been seen to call a module of linen."""
    if is_instance(apply_fn, "flax.linen", "Module"):
        apply_fn = apply_fn.apply
    if apply_fn is None or apply_fn is params:
        if not callable(params):
            raise checks.mismatch("apply_fn", "a function of the params and the inputs", apply_fn)
        apply_fn = type(params).__call__
    elif getattr(apply_fn, "__self__", None) is params:
        apply_fn = apply_fn.__func__
    checks.function(apply_fn, "apply_fn")
    names = _parameters(apply_fn)
    if is_module(params):
        return _Nnx(params, apply_fn, names[2:])
    is_variables = isinstance(params, Mapping) and "params" in params
    if (own := _linen_parameters(apply_fn)) is not None:
        if is_variables:
            return _Linen(Tree(params, has_collections=True), apply_fn, own)
        return Network(Tree(params), functools.partial(_on_params_alone, apply_fn), own)
    if len(names) > 2 and names[1] in _KEYS:
        apply_fn, names = functools.partial(_key_first, apply_fn), [*names[:2], "key", *names[3:]]
    if is_variables and (runs_linen or "batch_stats" in params or "mutable" in names):
        return _Linen(Tree(params, has_collections=True), apply_fn, names[2:])
    return Network(Tree(params), apply_fn, names[2:])


def may_hide_linen(network: Network, params: Any) -> bool:
    """Whether only a run can tell if `params` is linen's variables, or a dict of the user's."""
    is_like = isinstance(params, Mapping) and "params" in params and len(params) > 1
    return is_like and type(network) is Network and "flax.linen" in sys.modules


@contextlib.contextmanager
def watching_linen() -> Iterator[list[str]]:
    """Gives the methods of linen's modules that are called in the block."""
    calls: list[str] = []

    def note(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        calls.append(context.method_name)
        return method(*args, **kwargs)

    with sys.modules["flax.linen"].intercept_methods(note):
        yield calls


def _on_params_alone(apply: Callable[..., Any], params: Any, inputs: Any, **options: Any) -> Any:
    return apply({"params": params}, inputs, **options)


def _key_first(apply: Callable[..., Any], params: Any, inputs: Any, key: Any, **more: Any) -> Any:
    """The order of Haiku's transformed functions."""
    return apply(params, key, inputs, **more)


def _parameters(function: Any) -> list[str]:
    """Their names, without those that a `partial` has fixed."""
    try:
        names = inspect.signature(function).parameters
    except ValueError:
        return []
    return [name for name in names if name not in getattr(function, "keywords", ())]


def _linen_parameters(function: Any) -> list[str] | None:
    """For a linen module's `apply`, or a `partial` of it: the names that it can be given."""
    fixed = getattr(function, "keywords", {})
    apply = function.func if isinstance(function, functools.partial) else function
    module = getattr(apply, "__self__", None)
    if not is_instance(module, "flax.linen", "Module") or apply.__name__ != "apply":
        return None
    method = fixed.get("method") or "__call__"
    names = _parameters(getattr(module, method) if isinstance(method, str) else method)
    return [name for name in ("rngs", "mutable", *names[1:]) if name not in fixed]
