"""The context that runs computations in this process."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

from fedcore import checks
from fedcore._forking import refuse_after_fork
from fedcore.ir import nodes, secure
from fedcore.privacy import observing
from fedcore.runtime import optimisations, plain, repeats, workers
from fedcore.runtime.calls import Call
from fedcore.runtime.plan import plans
from fedcore.runtime.plan.plans import Plan
from fedcore.runtime.plan.scheduling import Pass
from fedcore.runtime.plan.steps import Apply, Slot
from fedcore.runtime.values import frozen
from fedcore.runtime.values.arguments import Arguments
from fedcore.runtime.values.columns import host_array
from fedcore.runtime.values.results import Results
from fedcore.tracing.computation import Computation, node_of, signature_of
from fedcore.tracing.context import SyncContext
from fedcore.types import FunctionType, tensors

Evaluator: TypeAlias = Literal["fused", "plain"]
Rewrite: TypeAlias = Callable[[nodes.Node[FunctionType]], nodes.Node[FunctionType]]

# Shared by all contexts, so that a new context compiles nothing again.
_plans: weakref.WeakKeyDictionary[nodes.Node, dict[Any, Plan]] = weakref.WeakKeyDictionary()


def refuse_secure_intrinsics(root: nodes.Node[FunctionType]) -> nodes.Node[FunctionType]:
    for node in nodes.walk(root):
        if isinstance(node, nodes.Intrinsic) and node.name in secure.INTRINSICS:
            raise NotImplementedError(
                f"This context does not run {node.name}, because it cannot keep clients' values "
                "private. To simulate it, pass the computation through "
                "backends.test.replace_secure_intrinsics_with_bodies, or use the test context: "
                "backends.test.set_sync_test_cpp_execution_context()."
            )
    return root


class ExecutionContext(SyncContext):
    """Runs computations synchronously. `rewrite` deals with their secure intrinsics."""

    def __init__(
        self,
        rewrite: Rewrite,
        default_num_clients: int,
        max_concurrent_computation_calls: int,
        evaluator: Evaluator,
        use_kernels: bool,
        disabled_passes: frozenset[str] = frozenset(),
    ) -> None:
        self._default_clients = checks.integer(default_num_clients, "default_num_clients")
        if self._default_clients < 0:
            raise ValueError(
                f"default_num_clients: expected 0 or more, found {default_num_clients}."
            )
        if evaluator not in ("fused", "plain"):
            raise ValueError(f"evaluator: expected 'fused' or 'plain', found {evaluator!r}.")
        limit = checks.integer(max_concurrent_computation_calls, "max_concurrent_computation_calls")
        cores = workers.available_cores()
        self.threads = min(limit, cores) if limit > 0 else cores
        self.evaluator = evaluator
        self.rewrite = rewrite
        self.use_kernels = bool(use_kernels)
        self.disabled_passes = optimisations.EVERY if evaluator == "plain" else disabled_passes

    def plan(self, node: nodes.Node[FunctionType], arguments: Arguments) -> Plan:
        functions = tuple(leaf for leaf in arguments.leaves if isinstance(leaf, nodes.Node))
        plan = self._plan(node, functions, frozenset())
        shared = plan.shared_sequences if arguments.leaves else ()
        copied = frozenset(filter(arguments.counts_passes, shared))
        return self._plan(node, functions, copied) if copied else plan

    def _plan(
        self,
        node: nodes.Node[FunctionType],
        functions: tuple[nodes.Node[FunctionType], ...],
        copied: frozenset[int],
    ) -> Plan:
        key = (functions, self.rewrite, self.use_kernels, copied, self.disabled_passes)
        if (plan := _plans.get(node, {}).get(key)) is not None:
            return plan
        with workers.compiling:
            made = _plans.setdefault(node, {})
            if key not in made:
                # Of the plans that hold other computations, only the latest is worth its memory.
                for stale in [old for old in made if old[0] != functions]:
                    del made[stale]
                root, *rewritten = map(self.rewrite, (node, *functions))
                made[key] = plans.make_plan(root, rewritten, self.use_kernels, copied)
            return made[key]

    def invoke(self, comp: Computation, arg: Any) -> Any:
        with optimisations.disabling(self.disabled_passes):
            return self._invoke(comp, arg)

    def _invoke(self, comp: Computation, arg: Any) -> Any:
        node, signature = node_of(comp), signature_of(comp)
        refuse_after_fork(signature.name)
        is_eager = tensors.tensorflow_class("executing_eagerly")
        if is_eager and not is_eager():
            raise RuntimeError(
                f"{signature.name} was called while TensorFlow was building a graph. Call it "
                "eagerly, or wrap the calling code in tensorflow.computation."
            )
        arguments = Arguments(arg, node.type.parameter, signature.where)
        plan = self.plan(node, arguments)
        places = repeats.leave_out(plan, arguments) if plan.counts_clients_once else None
        clients = self._default_clients if arguments.clients is None else arguments.clients
        values = plan.bind(arguments, clients) | repeats.spelt_ids(plan, arguments, clients)
        values |= repeats.first_places(plan, arguments, clients)
        for check, slot in plan.data_checks:
            check(values[slot])
        _freeze(plan, values)
        for item, spent in zip(plan.order, plan.spent, strict=True):
            _hold_inputs(item, values, plan)
            if isinstance(item, Apply):
                results = item.function.run([values[slot] for slot in item.inputs])
            else:
                states = self.run_pass(plan, item, values, range(clients))
                results = [
                    result
                    for reduction, state in zip(item.reductions, states, strict=True)
                    for result in reduction.reducer.finish(state)
                ]
            values.update(zip(item.outputs, results, strict=True))
            for slot in spent:
                del values[slot]
        _freeze(plan, values)
        leaves = [values[slot] for slot in plan.outputs]
        owners = plan, arguments.datasets
        result = Results(leaves, clients, owners, places).build(node.type.result)
        observing.tell(Call(node.type, arg, result, plan, arguments, values))
        return result

    def run_pass(
        self, plan: Plan, step: Pass, values: Mapping[Slot, Any], clients: range
    ) -> list[Any]:
        """The state of each of the pass's reductions after all `clients`."""
        if self.evaluator == "plain":
            return plain.run_pass(step, values, clients)
        return plan.compiled[step].run(values, clients, self.threads)


def _freeze(plan: Plan, values: dict[Slot, Any]) -> None:
    for slot in plan.frozen.intersection(values):
        values[slot] = frozen.freeze(host_array(values[slot]))


def _hold_inputs(item: Apply | Pass, values: dict[Slot, Any], plan: Plan) -> None:
    """Converts what a step reads in place, so that later steps of its language need not."""
    languages = [item.function.language] if isinstance(item, Apply) else item.block.languages
    for language in languages:
        for slot in item.inputs if isinstance(item, Apply) else item.block.captured:
            if not frozen.is_frozen(values[slot]):
                values[slot] = language.hold(values[slot])
            if slot in plan.constants:
                plan.constants[slot] = values[slot]
