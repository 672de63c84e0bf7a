"""The shapes of a learning process and of its parts."""

import collections
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from fedcore.arrays.typing import Metrics, State, Weights
from fedcore.learning.templates.traffic import Traffic
from fedcore.runtime.formulas import with_result
from fedcore.templates import IterativeProcess, MeasuredProcess
from fedcore.templates.measured import check_placed
from fedcore.tracing import reordering
from fedcore.tracing.computation import Computation, node_of
from fedcore.types import CLIENTS, SERVER, SequenceType, StructType, Type, nests, to_type
from fedcore.types.core import member_of
from fedcore.types.nests import Where
from fedcore.types.placements import PlacementLiteral


class ClientResult(NamedTuple):
    """What a client sends to the aggregator."""

    update: Weights
    update_weight: Any


class LearningProcessOutput(NamedTuple):
    """What a round gives."""

    state: State
    metrics: Metrics


def _check_placements(
    initialize_fn: Computation,
    next_fn: Computation,
    parameters: Mapping[str, PlacementLiteral],
    results: Mapping[str, PlacementLiteral],
) -> None:
    """Both mappings give placements by name, without the state, which is at the server."""
    check_placed(initialize_fn.type_signature.result, SERVER, Where("initialize_fn, result"))
    signature = next_fn.type_signature
    parameters = {"state": SERVER, **parameters}
    if not isinstance(signature.parameter, StructType) or len(signature.parameter) != len(
        parameters
    ):
        raise Where("next_fn").mismatch(f"the parameters {', '.join(parameters)}", signature)
    for kind, (name, placement) in zip(signature.parameter, parameters.items(), strict=True):
        check_placed(kind, placement, Where(f"next_fn, parameter {name}"))
    for name, placement in results.items():
        check_placed(getattr(signature.result, name), placement, Where("next_fn, result", (name,)))


def _check_container(kind: Type, container: type, where: Where) -> None:
    if getattr(kind, "python_container", None) is not container:
        raise where.mismatch(f"a {container.__name__}", kind)


def _check_getter(getter: Computation, state: Type, argument: str) -> None:
    signature = node_of(getter, argument).type
    if signature.parameter is None or not reordering.fits(signature.parameter, state):
        raise Where(argument).mismatch(f"a computation on the unplaced state {state}", signature)


def _check_setter(setter: Computation, state: Type, argument: str) -> None:
    signature = node_of(setter, argument).type
    taken = signature.parameter
    takes_state = (
        isinstance(taken, StructType) and len(taken) == 2 and reordering.fits(taken[0], state)
    )
    if not takes_state or not reordering.fits(state, signature.result):
        expected = f"a computation from the unplaced state {state} and a value to a new state"
        raise Where(argument).mismatch(expected, signature)


class _Tunable(IterativeProcess):
    """A process with hyperparameters in its state; by default, none."""

    def _offer_hparams(self, getter: Computation | None, setter: Computation | None) -> None:
        if getter is not None:
            _check_getter(getter, member_of(self.state_type), "get_hparams_fn")
        if setter is not None:
            _check_setter(setter, member_of(self.state_type), "set_hparams_fn")
        self._getter, self._setter = getter, setter

    @functools.cached_property
    def get_hparams(self) -> Computation:
        """The computation from a state to its hyperparameters."""
        if self._getter is not None:
            return self._getter
        empty = to_type(collections.OrderedDict())
        return with_result(empty, member_of(self.state_type))(
            lambda state: collections.OrderedDict()
        )

    @functools.cached_property
    def set_hparams(self) -> Computation:
        """The computation from a state and hyperparameters to a state that has them."""
        if self._setter is not None:
            return self._setter
        state_type, hparams_type = (
            member_of(self.state_type),
            self.get_hparams.type_signature.result,
        )
        return with_result(state_type, state_type, hparams_type)(lambda state, hparams: state)


class DistributionProcess(MeasuredProcess):
    """`next(state, value)` brings a value from the server to the clients."""

    def __init__(self, initialize_fn: Computation, next_fn: Computation) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        results = {"result": CLIENTS, "measurements": SERVER}
        _check_placements(initialize_fn, next_fn, {"value": SERVER}, results)


class ClientWorkProcess(MeasuredProcess, _Tunable):
    """`next(state, weights, client_data)` gives a `ClientResult` at each client."""

    # Only built-in work may take tensors beside a client's data.
    _takes_only_sequences = True

    def __init__(
        self,
        initialize_fn: Computation,
        next_fn: Computation,
        *,
        get_hparams_fn: Computation | None = None,
        set_hparams_fn: Computation | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        parameters = {"weights": CLIENTS, "client_data": CLIENTS}
        results = {"result": CLIENTS, "measurements": SERVER}
        _check_placements(initialize_fn, next_fn, parameters, results)
        signature = next_fn.type_signature
        data = signature.parameter[2].member
        are_sequences = (isinstance(leaf, SequenceType) for leaf in nests.leaf_types(data))
        if self._takes_only_sequences and not all(are_sequences):
            where = Where("next_fn, parameter client_data")
            raise where.mismatch("a sequence, or a struct of sequences", data)
        where = Where("next_fn, result", ("result",))
        _check_container(signature.result.result.member, ClientResult, where)
        self._offer_hparams(get_hparams_fn, set_hparams_fn)


class FinalizerProcess(MeasuredProcess, _Tunable):
    """`next(state, weights, update)` gives the server's new weights."""

    def __init__(
        self,
        initialize_fn: Computation,
        next_fn: Computation,
        *,
        get_hparams_fn: Computation | None = None,
        set_hparams_fn: Computation | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        results = {"result": SERVER, "measurements": SERVER}
        _check_placements(initialize_fn, next_fn, {"weights": SERVER, "update": SERVER}, results)
        signature = next_fn.type_signature
        where = Where("next_fn, new weights")
        reordering.check_fits(signature.parameter[1], signature.result.result, where)
        self._offer_hparams(get_hparams_fn, set_hparams_fn)


class LearningProcess(_Tunable):
    """`next(state, client_data)` gives a `LearningProcessOutput`; the state holds a model."""

    # Known only of a composed process.
    _traffic: Traffic | None = None
    # Its round, to trace within another, which also gives the clients' results.
    _round: Any = None

    def __init__(
        self,
        initialize_fn: Computation,
        next_fn: Computation,
        get_model_weights: Computation,
        set_model_weights: Computation,
        *,
        get_hparams_fn: Computation | None = None,
        set_hparams_fn: Computation | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn)
        result = next_fn.type_signature.result
        _check_container(result, LearningProcessOutput, Where("next_fn, result"))
        _check_placements(initialize_fn, next_fn, {"client_data": CLIENTS}, {"metrics": SERVER})
        _check_getter(get_model_weights, member_of(self.state_type), "get_model_weights")
        _check_setter(set_model_weights, member_of(self.state_type), "set_model_weights")
        self._get_model_weights = get_model_weights
        self._set_model_weights = set_model_weights
        self._offer_hparams(get_hparams_fn, set_hparams_fn)

    @property
    def get_model_weights(self) -> Computation:
        """The computation from a state to the model's weights."""
        return self._get_model_weights

    @property
    def set_model_weights(self) -> Computation:
        """The computation from a state and weights to a state that has them."""
        return self._set_model_weights
