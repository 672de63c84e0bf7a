"""Says how the fused evaluator runs a computation."""

from collections.abc import Iterator
from typing import Any

from fedcore import _providers
from fedcore.backends.secure_rewrite import replace_secure_nodes
from fedcore.runtime import optimisations, workers
from fedcore.runtime.context import ExecutionContext
from fedcore.runtime.language import CompiledPass, Values
from fedcore.runtime.plan.steps import Apply
from fedcore.runtime.reducers.base import Collect
from fedcore.runtime.reducers.folding import Fold
from fedcore.runtime.reducers.ranking import Gather
from fedcore.runtime.values.arguments import Arguments
from fedcore.tracing.computation import Computation, node_of, signature_of
from fedcore.tracing.context import get_context_stack
from fedcore.types import FunctionType, contains, tensors


def explain(comp: Computation, /, *args: Any, **kwargs: Any) -> str:
    """Text that lists the steps of `comp`, the path that each takes, and why a slow one was chosen.

    Given the arguments of a call too, it says which path their datasets take, and why.
    The computation is not run. Secure intrinsics are shown as the test context runs them.

    A TensorFlow map takes one of these paths:

    - Vectorised: a client's tensors are of fixed shape and at most 16 KiB, with common ops and no
      control flow.
    - In lockstep: there are at least 16 clients, and the function loops over each one's dataset
      with such tensors and ops. All clients that have a batch of one shape take that step together,
      and each draws its own random numbers. A loop over `iter(dataset)` needs many clients of equal
      size. Clients whose loops end early, as after a `break`, are run again one by one.
    - Looped in one graph: otherwise.
    - One thread: the function calls Python or has seeded random ops, as all are after a global
      seed; or a dataset's `map` that goes through `tf.data` changes a variable or a generator.
    - Keep: a client value is a result, or is needed after an aggregation; only this takes memory
      for every client.

    These datasets go through `tf.data`, and so do the clients that share a chunk with one. Each is
    given with its remedy:

    - From files or a generator: load it into arrays.
    - Other steps, such as `zip`, `unbatch` or `flat_map`. A small one of `zip` or `concatenate`
      that never changes is read once, and its copy kept. Otherwise do that work on the arrays.
    - Shuffled, and read more than 128 times by one function, or several times by one that calls
      Python: use `repeat`.
    - A step inside the computation whose size or seed is a tensor, or follows from a global seed:
      apply the step outside.
    - A `map` that calls Python, writes a variable, or has a seeded random op in a loop.
    - A random or shuffled dataset with a `map` that few of the cohort's clients share: keep what
      differs between clients in their data.
    - `cache` after a shuffle; two `repeat`s after a seeded shuffle, or one and a loop over epochs;
      an unseeded shuffle with `reshuffle_each_iteration=False`; a `filter` of an endless dataset:
      cache first; repeat once; give a seed; filter first.
    - The result of another computation: apply the steps outside, or in the function that reads it.
    - One of over 64 MiB with all its epochs, or of other steps and over 10,000 elements. Copies
      that are read once and kept may take 2 GiB together.

    Args:
        comp: A computation, such as a process's `next`.
        *args: The arguments of a call, if any.
        **kwargs: The same, by name.

    Returns:
        Text to print.
    """
    node, signature = node_of(comp), signature_of(comp)
    parameter = node.type.parameter
    arguments = Arguments(None, None, signature.where)
    if args or kwargs:
        arguments = Arguments(signature.pack(parameter, args, kwargs), parameter, signature.where)
    elif parameter is not None and contains(parameter, lambda kind: isinstance(kind, FunctionType)):
        raise TypeError(f"{signature.name} takes a computation, so explain needs its arguments.")
    current = get_context_stack().current
    is_plain = getattr(current, "evaluator", None) == "plain"
    disabled: frozenset[str] = (
        frozenset() if is_plain else getattr(current, "disabled_passes", frozenset())
    )
    context = ExecutionContext(
        replace_secure_nodes, 0, -1, "fused", getattr(current, "use_kernels", True), disabled
    )
    plan = context.plan(node, arguments)
    values = plan.bind(arguments, arguments.clients or 0)

    lines = [f"{signature.name}: {node.type}"]
    if is_plain:
        lines.append("The current context runs client by client. The fused evaluator would run:")
    for number, item in enumerate(plan.order, start=1):
        if isinstance(item, Apply):
            lines.append(f"{number}. once: {item.function.name}")
            continue
        lines.append(f"{number}. a pass over the clients, in chunks")
        with workers.compiling, optimisations.disabling(disabled):
            found = _describe(plan.compiled[item], values, arguments.clients)
            lines += [f"   {line}" for line in found]
    listed = [x for cohort in arguments.cohorts if isinstance(cohort, list) for x in cohort]
    if any(tensors.is_tensorflow(x, "data.Dataset") for x in listed):
        lines += _providers.datasets().advice(listed)
    return "\n".join(lines)


def _describe(compiled: CompiledPass, values: Values, clients: int | None) -> Iterator[str]:
    yield from compiled.describe(values, clients)
    for reduction in compiled.step.reductions:
        reducer = reduction.reducer
        kinds = ", ".join(str(slot.type) for slot in reduction.members)
        if isinstance(reducer, Collect):
            yield f"keep {kinds} for a result or a later pass: memory grows with the cohort"
        elif isinstance(reducer, Gather):
            yield f"{reducer.name} {reduction.members[0].type}: memory grows with the cohort"
        elif isinstance(reducer, Fold) and reducer.loop:
            yield f"{reducer.name}: looped in one graph, client after client"
            yield from reducer.loop.describe([values.get(slot) for slot in reduction.members])
        elif isinstance(reducer, Fold):
            yield f"{reducer.name}: a call for each client, because it is not in one language"
        else:
            yield f"{reducer.name}: {kinds}, streamed"
