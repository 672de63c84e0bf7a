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
