"""Flattens a computation into steps, and says how each intrinsic is evaluated."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fedcore import _providers
from fedcore.ir import nodes
from fedcore.runtime import language
from fedcore.runtime.eager import NUMPY
from fedcore.runtime.formulas import Formula
from fedcore.runtime.plan import arithmetic, quorums
from fedcore.runtime.plan.dropping import Dropped
from fedcore.runtime.plan.exposure import Release
from fedcore.runtime.plan.scheduling import bytes_of
from fedcore.runtime.plan.steps import Apply, Block, Reduce, Slot, Step
from fedcore.runtime.reducers import elementwise
from fedcore.runtime.reducers.base import AnyReducer, Collect
from fedcore.runtime.reducers.by_key import SumByKey
from fedcore.runtime.reducers.folding import Fold
from fedcore.runtime.reducers.integer_sum import IntegerSum, Tally
from fedcore.runtime.reducers.ranking import Gather, TrimmedMean
from fedcore.runtime.reducers.sampling import Sample
from fedcore.runtime.reducers.secure_sum import SecureSum
from fedcore.runtime.values import layouts
from fedcore.runtime.values.columns import Column
from fedcore.types import (
    CLIENTS,
    FederatedType,
    SequenceType,
    TensorType,
    Type,
    containers,
    nests,
    tensors,
)
from fedcore.types.arrays import Array
from fedcore.types.core import LeafType

# A value is the list of its leaves: slots, and Python callables for functions.
Leaves: TypeAlias = list[Any]
Function: TypeAlias = Callable[[Leaves], Leaves]
# A local function's `check_data`, and the slot that it is to see.
DataCheck: TypeAlias = tuple[Callable[[Column], None], Slot]

MAX_CALL_DEPTH = 100
"""How deeply federated computations may call each other. Lowering is recursive."""


def flat_types(kind: Type | None) -> list[Any]:
    """The types of the leaves of a value, whatever their placements."""
    return [
        inner
        for leaf in nests.leaf_types(kind)
        for inner in (nests.leaf_types(leaf.member) if isinstance(leaf, FederatedType) else [leaf])
    ]


class Lowering:
    """Evaluates nodes symbolically, and collects the steps that a real evaluation would take."""

    def __init__(self, use_kernels: bool) -> None:
        self.use_kernels = use_kernels
        self.steps: list[Step] = []
        self.constants: dict[Slot, Any] = {}
        # The outputs of steps that must run although nothing reads them.
        self.effects: list[Slot] = []
        # For each quorum, the count of its clients and the least that it takes.
        self.quorums: list[tuple[Slot, int]] = []
        # Whether the first so many of those have fallen short, once something has asked.
        self.shortfall: tuple[Slot | None, int] = None, 0
        self.client_ids: list[Slot] = []
        self.first_places: Slot | None = None
        self.data_checks: list[DataCheck] = []
        self.frozen: set[Slot] = set()
        self.releases: list[Release] = []
        self.counts_clients_once = False
        self.dropped = Dropped()
        self._at_clients = False
        self._depth = 0
        # The language of the map that makes each slot at the clients.
        self._makers: dict[Slot, language.Language] = {}
        # That of the block that is being lowered, in which its formulas run.
        self._block_language: language.Language | None = None
        self._kept: dict[Slot, Slot] = {}
        self._offsets: dict[nodes.Node, list[int]] = {}

    def evaluate(self, node: nodes.Node, scope: MutableMapping[nodes.Node, Leaves]) -> Leaves:
        match node:
            case nodes.Reference():
                if node not in scope:
                    raise ValueError(
                        f"A value of {node.type} is used outside the federated computation that "
                        "made it. Pass it in as an argument."
                    )
                return scope[node]
            case nodes.Literal():
                return [self.constant(node.value)]
            case nodes.Tuple():
                return [leaf for item in node.elements for leaf in self.evaluate(item, scope)]
            case nodes.Selection():
                offsets = self._field_offsets(node.source)
                source = self.evaluate(node.source, scope)
                return source[offsets[node.index] : offsets[node.index + 1]]
            case nodes.Call():
                (function,) = self.evaluate(node.function, scope)
                return function(
                    [] if node.argument is None else self.evaluate(node.argument, scope)
                )
            case nodes.Local():
                return [functools.partial(self._call_local, node)]
            case nodes.Lambda():
                return [functools.partial(self._enter, node, scope)]
            case nodes.Intrinsic():
                return [functools.partial(_RULES[node.name], self, node)]
        raise AssertionError(type(node))

    def _field_offsets(self, source: nodes.Node) -> list[int]:
        if source not in self._offsets:
            sizes = [len(flat_types(field)) for field in nodes.struct_of(source.type) or ()]
            self._offsets[source] = [0, *np.cumsum(sizes).tolist()]
        return self._offsets[source]

    def _call_local(self, node: nodes.Local, leaves: Leaves) -> Leaves:
        if node.check_data:
            data = (x for x in leaves if x.per_client and isinstance(x.type, SequenceType))
            self.data_checks += [(node.check_data, slot) for slot in data]
        return self.apply(node.traced(), leaves, flat_types(node.type.result))

    def _enter(self, node: nodes.Lambda, outer: Any, argument: Leaves) -> Leaves:
        if self._depth == MAX_CALL_DEPTH:
            raise ValueError(
                f"A call: expected at most {MAX_CALL_DEPTH} levels of federated computations that "
                f"call each other, found {node.name} below them. Call them in turn from one "
                "computation."
            )
        self._depth += 1
        scope: Any = collections.ChainMap({node.parameter: argument}, outer)
        with self.dropped.within(argument):
            for local, value in node.bindings:
                scope[local] = self.evaluate(value, scope)
            result = self.evaluate(node.result, scope)
        self._depth -= 1
        return result

    def constant(self, value: Array) -> Slot:
        slot = Slot(TensorType(value.dtype, value.shape))
        self.constants[slot] = value
        return slot

    def apply(
        self, function: language.Function, inputs: Leaves, results: Sequence[LeafType]
    ) -> Leaves:
        handed_on = function.handed_on if isinstance(function, Formula) else {}
        if isinstance(function, Formula):
            function = function.moved_to(self._block_language or self.language_of(inputs))
        elif self._block_language:
            self._block_language = function.language
        given = self.fit(inputs, function.parameters)
        inputs = self._made_in(function.language, given)
        varies = any(slot.per_client for slot in inputs)
        # The same pure work on the same inputs is done once for all clients.
        at_clients = varies or (self._at_clients and not function.is_pure)
        outputs = [Slot(kind, at_clients) for kind in results]
        self.steps.append(Apply(function, tuple(inputs), tuple(outputs), at_clients))
        self._makers.update(dict.fromkeys(outputs if at_clients else (), function.language))
        self.dropped.follow(given, outputs)
        for result, parameter in () if at_clients else handed_on.items():
            if inputs[parameter].type == results[result]:
                outputs[result] = inputs[parameter]
        return outputs

    def apply_formula(
        self, name: str, body: language.Body, inputs: Leaves, results: Sequence[LeafType]
    ) -> Leaves:
        return self.apply(Formula(name, body, _types(inputs)), inputs, results)

    def language_of(self, slots: Leaves) -> language.Language:
        """The one that makes the most of them at the clients, so that the least is kept."""
        made: collections.Counter[language.Language] = collections.Counter()
        for slot in slots:
            if slot in self._makers:
                made[self._makers[slot]] += bytes_of(slot)
        return max(made, key=made.__getitem__, default=NUMPY)

    def _made_in(self, wanted: language.Language, slots: Leaves) -> Leaves:
        """A pass is in one language, so what another makes at the clients is kept for it."""
        for slot in slots:
            if self._makers.get(slot, wanted) is not wanted and slot not in self._kept:
                self._kept[slot] = kept = Slot(slot.type, per_client=True)
                self.steps.append(Reduce(Collect(slot.type), (slot,), (), (kept,)))
        return [x if self._makers.get(x, wanted) is wanted else self._kept[x] for x in slots]

    def fit(self, slots: Leaves, kinds: Sequence[Type]) -> Leaves:
        """`slots`, with each sequence's tensors in the order that its new type gives them."""
        fitted = list(slots)
        for index, (slot, kind) in enumerate(zip(slots, kinds, strict=True)):
            if isinstance(kind, SequenceType) and not layouts.same_layout(slot.type, kind):
                reorder = _providers.datasets().reorder(slot.type, kind)
                (fitted[index],) = self.apply(reorder, [slot], [kind])
        return fitted

    def reduce(
        self,
        reducer: AnyReducer,
        members: Leaves,
        parameters: Leaves,
        results: Sequence[LeafType],
    ) -> Leaves:
        members = self._made_in(self.language_of(members), members)
        outputs = [Slot(kind) for kind in results]
        self.steps.append(Reduce(reducer, tuple(members), tuple(parameters), tuple(outputs)))
        return outputs

    def among_kept(self, members: Leaves, fills: Sequence[Any] | None = None) -> Leaves:
        """The members of one aggregation, with `fills` or zeros for the clients that it drops."""
        flags = self.dropped.left_out_of(members)
        places = [
            i for i, x in enumerate(members) if fills or not self.dropped.are_zero([x], flags)
        ]
        if not flags or not places:
            return members
        chosen = [members[i] for i in places]
        neutralise = functools.partial(arithmetic.neutralise, len(flags), fills)
        changed = self.apply_formula(
            "leave_out_dropped", neutralise, [*flags, *chosen], _types(chosen)
        )
        by_place = dict(zip(places, changed, strict=True))
        return [by_place.get(place, slot) for place, slot in enumerate(members)]

    def judge_quorums(self, raises: bool) -> Slot | None:
        """Whether any quorum so far is not met. Each is judged once, by a warning or an error."""
        earlier, judged = self.shortfall
        if new := self.quorums[judged:]:
            inputs = [*(count for count, _ in new), earlier or self.constant(np.zeros((), bool))]
            body = functools.partial(quorums.is_short, [least for _, least in new], raises)
            function = NUMPY.each_client("min_clients", body, _types(inputs))
            self.effects += self.apply(function, inputs, [TensorType(np.bool_)])
            self.shortfall = self.effects[-1], len(self.quorums)
        return self.shortfall[0]

    def placed(self, kind: FederatedType, function: Function, argument: Leaves) -> Leaves:
        """Calls `function` at the placement of `kind`."""
        outer, self._at_clients = self._at_clients, kind.placement is CLIENTS
        result = function(argument)
        self._at_clients = outer
        return result

    def block(
        self,
        function: Function,
        kinds: Sequence[LeafType],
        results: Sequence[LeafType],
        wanted: language.Language,
    ) -> Block:
        """`function` as a unit that a loop can call. Its first formulas are in `wanted`."""
        outer, self.steps = self.steps, []
        outer_language, self._block_language = self._block_language, wanted
        parameters = [Slot(kind) for kind in kinds]
        outputs = self.fit(function(parameters), results)
        steps, self.steps, self._block_language = self.steps, outer, outer_language
        return Block.of(parameters, steps, outputs)

    def element_block(
        self,
        intrinsic: str,
        function: Function,
        kinds: Sequence[LeafType],
        results: Sequence[LeafType],
    ) -> Block:
        """`function` as a step of a dataset."""
        wanted = _providers.datasets().language
        block = self.block(function, kinds, results, wanted)
        for step in block.steps:
            if step.function.language is not wanted:
                raise TypeError(
                    f"{intrinsic}: expected a function in {wanted.name}, as sequences are; found "
                    f"{step.function.name}, which is in {step.function.language.name}."
                )
        return block


_Rule: TypeAlias = Callable[[Lowering, nodes.Intrinsic, Leaves], Leaves]
_RULES: dict[str, _Rule] = {}


def _rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _operands(node: nodes.Intrinsic, leaves: Leaves) -> list[Leaves]:
    remaining = iter(leaves)
    return [[next(remaining) for _ in flat_types(kind)] for kind in node.type.parameter]


def _types(slots: Sequence[Slot]) -> list[Any]:
    return [slot.type for slot in slots]


@_rule("federated_value", "federated_broadcast", "federated_zip")
def _move(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    return leaves


@_rule("federated_map", "federated_eval")
def _map(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    return lowering.placed(node.type.result, leaves[0], leaves[1:])


@_rule("federated_sum")
def _sum(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    reducers = (
        IntegerSum(kind, containers.path_text(path))
        if tensors.is_integer(kind.dtype)
        else elementwise.Sum(kind)
        for path, kind in nests.leaves(node.type.result.member, ("value",))
    )
    pairs = zip(reducers, lowering.among_kept(leaves), strict=True)
    return [lowering.reduce(reducer, [slot], [], [slot.type])[0] for reducer, slot in pairs]


@_rule("federated_sum_by_key")
def _sum_by_key(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    *values, keys = lowering.among_kept(leaves)
    results = nests.leaves(node.type.result.member, ("value",))
    return [
        lowering.reduce(SumByKey(kind, containers.path_text(path)), [slot, keys], [], [kind])[0]
        for (path, kind), slot in zip(results, values, strict=True)
    ]


@_rule("federated_min", "federated_max")
def _extreme(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    reducer = elementwise.Min if node.name == "federated_min" else elementwise.Max
    leaves = lowering.among_kept(leaves, [reducer(slot.type).neutral() for slot in leaves])
    return [lowering.reduce(reducer(slot.type), [slot], [], [slot.type])[0] for slot in leaves]


@_rule("federated_warn")
def _warn(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    flag, message = leaves
    text = lowering.constants[message].item().decode()
    lowering.effects += lowering.reduce(Tally(flag.type, text), [flag], [], [flag.type])
    return []


@_rule("federated_without")
def _without(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    *values, flag = leaves
    lowering.dropped.mark(values, flag)
    return values


@_rule("federated_keeps_zeros")
def _keeps_zeros(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    after, before = _operands(node, leaves)
    lowering.dropped.keep_zeros(before, after)
    return after


@_rule("federated_frozen")
def _frozen(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    lowering.frozen.update(leaves)
    return leaves


@_rule("federated_once")
def _once(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    lowering.counts_clients_once = True
    return leaves


@_rule("federated_private")
def _private(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    values, (multiplier,), key, (mechanism,), stream = _operands(node, leaves)
    name = lowering.constants[mechanism].item().decode()
    lowering.releases.append(Release(values, multiplier, key[0] if key else None, name, stream))
    return _once(lowering, node, values)


@_rule("federated_trimmed_mean")
def _trimmed_mean(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    *values, votes, fraction = leaves
    share = float(lowering.constants[fraction])
    with lowering.dropped.within(values):
        (votes,) = lowering.among_kept([votes])
    return [
        lowering.reduce(TrimmedMean(slot.type, share), [slot, votes], [], [slot.type])[0]
        for slot in values
    ]


@_rule("federated_gather")
def _gather(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    with lowering.dropped.within(leaves):
        (votes,) = lowering.among_kept([lowering.constant(np.ones((), bool))])
    pairs = zip(leaves, flat_types(node.type.result), strict=True)
    return [
        lowering.reduce(Gather(slot.type), [slot, votes], [], [kind])[0] for slot, kind in pairs
    ]


@_rule("federated_client_ids")
def _client_ids(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    spans, text = flat_types(node.type.result)
    lowering.client_ids = lowering.client_ids or [Slot(spans, per_client=True), Slot(text)]
    return lowering.client_ids


@_rule("federated_quorum")
def _quorum(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    *values, least = leaves
    lowering.first_places = lowering.first_places or Slot(TensorType(np.int64), per_client=True)
    with lowering.dropped.within(values):
        (ones,) = lowering.among_kept([lowering.first_places])
    (count,) = lowering.reduce(IntegerSum(ones.type, "clients"), [ones], [], [ones.type])
    lowering.quorums.append((count, int(lowering.constants[least])))
    return []


@_rule("federated_unless_short")
def _unless_short(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    usual, instead = _operands(node, leaves)
    is_short = lowering.judge_quorums(raises=False)
    places = [i for i, (a, b) in enumerate(zip(usual, instead, strict=True)) if a is not b]
    if is_short is None or not places:
        return usual
    given = [is_short, *(part[i] for part in (usual, instead) for i in places)]
    kinds = [instead[i].type for i in places]
    chosen = lowering.apply_formula("skip", quorums.unless_short, given, kinds)
    by_place = dict(zip(places, chosen, strict=True))
    return [by_place.get(place, slot) for place, slot in enumerate(usual)]


@_rule("federated_reservoir")
def _reservoir(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    *values, key, size = leaves
    reducer = Sample(_types(values), int(lowering.constants[size]))
    flags = lowering.dropped.left_out_of(values) or [lowering.constant(np.zeros((), np.int32))]
    return lowering.reduce(reducer, [*values, *flags], [key], flat_types(node.type.result))


@_rule("federated_mean")
def _mean(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    return _divided_sums(lowering, node, [*leaves, lowering.constant(np.ones(()))])


@_rule("federated_weighted_mean")
def _weighted_mean(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    kinds = arithmetic.weighed_types(_types(leaves[:-1]))
    weighed = lowering.apply_formula(
        "weigh", functools.partial(arithmetic.weigh, kinds), leaves, kinds
    )
    return _divided_sums(lowering, node, weighed)


def _divided_sums(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    """The sum of each leaf over the sum of the last one."""
    leaves = lowering.among_kept(leaves)
    sums = [elementwise.Sum(slot.type, keep_wide=True) for slot in leaves]
    totals = [
        lowering.reduce(reducer, [slot], [], [reducer.result_type])[0]
        for reducer, slot in zip(sums, leaves, strict=True)
    ]
    kinds = flat_types(node.type.result)
    return lowering.apply_formula(
        "divide", functools.partial(arithmetic.divide, kinds), totals, kinds
    )


@_rule("federated_aggregate")
def _aggregate(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    members, zero, (accumulate,), (merge,), (report,) = _operands(node, leaves)
    if node.kernel and lowering.use_kernels:
        reducer = SecureSum(node.kernel, _types(members))
        members = lowering.among_kept(members)
        return lowering.reduce(reducer, members, zero[: len(members)], _types(members))
    step_type, report_type = node.type.parameter[2], node.type.parameter[4]
    state = flat_types(step_type.parameter[0])
    # A loop's state must have one type, but the later functions may ask for what `accumulate`
    # gives, which can be narrower.
    given = flat_types(step_type.result)

    def narrow(slots: Leaves, wanted: Type) -> Leaves:
        kinds = given * (len(slots) // max(len(given), 1))
        if all(
            a.is_assignable_from(s.type) for a, s in zip(flat_types(wanted), slots, strict=True)
        ):
            return slots
        fitted = lowering.fit(slots, kinds)
        return lowering.apply(_providers.datasets().narrow(_types(fitted), kinds), fitted, kinds)

    flags = list(lowering.dropped.left_out_of(members))

    def unless_dropped(slots: Leaves) -> Leaves:
        own, before = slots[len(slots) - len(flags) :], slots[: len(state)]
        after = lowering.fit(accumulate(slots[: len(slots) - len(flags)]), state)
        undo = functools.partial(arithmetic.undo, len(own))
        return lowering.apply_formula("leave_out_dropped", undo, [*own, *after, *before], state)

    members = [*members, *flags]
    merge_parameter = node.type.parameter[3].parameter
    add, wanted = unless_dropped if flags else accumulate, lowering.language_of(members)
    fold = Fold(
        lowering.block(add, state + _types(members), state, wanted),
        lowering.block(lambda both: merge(narrow(both, merge_parameter)), state * 2, state, wanted),
    )
    parameters = [*lowering.fit(zero, state), *fold.captured]
    return report(narrow(lowering.reduce(fold, members, parameters, state), report_type.parameter))


@_rule("federated_select")
def _select(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    keys, _, table, (function,) = _operands(node, leaves)
    kind = node.type.result.member
    block = lowering.element_block(
        node.name,
        lambda key: function(table + key),
        [TensorType(np.int32)],
        flat_types(kind.element),
    )
    select = _providers.datasets().select(keys[0].type, kind, block)
    return lowering.apply(select, [*keys, *block.captured], [kind])


@_rule("sequence_map")
def _sequence_map(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    function, items = leaves
    given, wanted = items.type, node.type.result
    elements = flat_types(given.element), flat_types(wanted.element)
    block = lowering.element_block(node.name, function, *elements)
    mapping = _providers.datasets().map_elements(given, wanted, block)
    return lowering.apply(mapping, [items, *block.captured], [wanted])


@_rule("sequence_reduce")
def _sequence_reduce(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    (items,), zero, (function,) = _operands(node, leaves)
    state = flat_types(node.type.parameter[2].parameter[0])
    block = lowering.element_block(
        node.name, function, state + flat_types(items.type.element), state
    )
    zero = lowering.fit(zero, state)
    reducing = _providers.datasets().reduce_elements(items.type, _types(zero), block)
    return lowering.apply(reducing, [items, *zero, *block.captured], flat_types(node.type.result))


@_rule("sequence_sum")
def _sequence_sum(lowering: Lowering, node: nodes.Intrinsic, leaves: Leaves) -> Leaves:
    summing = _providers.datasets().sum_elements(leaves[0].type)
    return lowering.apply(summing, leaves, flat_types(node.type.result))
