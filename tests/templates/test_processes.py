import numpy as np
import pytest

import fedcore as tff
from fedcore import templates
from fedcore.templates import MeasuredProcessOutput as Output

AT_SERVER = tff.FederatedType(np.int32, tff.SERVER)
AT_CLIENTS = tff.FederatedType(np.int32, tff.CLIENTS)
federated = tff.federated_computation
add = tff.tensorflow.computation(lambda a, b: a + b)
start = federated(lambda: tff.federated_value(1, tff.SERVER))
keep = federated(lambda state: state, AT_SERVER)


def running_total(value_type):
    """Adds its input to the state, gives the new state, and measures the old one."""

    @federated(AT_SERVER, value_type)
    def step(state, value):
        value = tff.federated_sum(value) if value_type is AT_CLIENTS else value
        total = tff.federated_map(add, (state, value))
        return Output(total, total, state)

    return templates.MeasuredProcess(start, step)


SUMMING, ADDING = running_total(AT_CLIENTS), running_total(AT_SERVER)


def test_the_state_is_the_whole_parameter_or_its_first_field():
    assert templates.IterativeProcess(start, keep).state_type == AT_SERVER
    process = templates.IterativeProcess(start, SUMMING.next)
    assert process.state_type == AT_SERVER
    assert process.next(process.initialize(), [2, 3]).state == 6


def test_the_state_may_be_more_general_than_the_first_one():
    vector = tff.TensorType(np.int32, [None])
    first = tff.tensorflow.computation(lambda: np.int32([1]))
    assert templates.IterativeProcess(first, federated(lambda x: x, vector)).state_type == vector


def test_a_chain_feeds_each_result_to_the_next_process():
    process = templates.chain_measured_processes({"z": SUMMING, "a": ADDING})
    assert str(process.next.type_signature) == (
        "(<state=<z=int32,a=int32>@SERVER,values={int32}@CLIENTS> -> <state=<z=int32,a=int32>"
        "@SERVER,result=int32@SERVER,measurements=<z=int32,a=int32>@SERVER>)"
    )
    output = process.next(process.next(process.initialize(), [2, 3]).state, [10])
    assert (output.state, output.result) == ({"z": 16, "a": 23}, 23)
    assert output.measurements == {"z": 6, "a": 7}


def test_a_concatenation_gives_each_process_its_own_value():
    process = templates.concatenate_measured_processes({"z": SUMMING, "a": ADDING})
    output = process.next(process.initialize(), {"z": [2, 3], "a": 10})
    assert output.state == output.result == {"z": 6, "a": 11}
    assert output.measurements == {"z": 1, "a": 1}


def test_map_changes_only_the_report():
    double = federated(lambda x: tff.federated_map(add, (x, x)), AT_SERVER)
    process = templates.EstimationProcess(start, double, keep)
    mapped = process.map(double).map(double)
    state = mapped.next(mapped.initialize())
    assert (state, process.report(state), mapped.report(state)) == (2, 2, 8)


def aggregation(body, *extra):
    return templates.AggregationProcess(start, federated(body, AT_SERVER, AT_CLIENTS, *extra))


def test_an_aggregation_is_weighted_if_it_takes_a_third_argument():
    assert not aggregation(lambda s, v: Output(s, s, s)).is_weighted
    assert aggregation(lambda s, v, w: Output(s, s, s), AT_CLIENTS).is_weighted


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: templates.IterativeProcess(lambda: 1, keep), "initialize_fn: expected a comp"),
        (lambda: templates.IterativeProcess(keep, keep), "without parameters"),
        (lambda: templates.IterativeProcess(start, add), "Give it its parameter types"),
        (lambda: templates.IterativeProcess(start, start), "first parameter"),
        (lambda: templates.IterativeProcess(start, keep, True), "first parameter"),
        (lambda: templates.IterativeProcess(start, ADDING.next, False), "first parameter"),
        (lambda: templates.IterativeProcess(start, federated(lambda s: 1, AT_SERVER)), "first res"),
        (lambda: templates.MeasuredProcess(start, keep), "expected a MeasuredProcessOutput"),
        (lambda: templates.AggregationProcess(start, ADDING.next), "second parameter"),
        (lambda: aggregation(lambda s, v: Output(s, v, s)), "field result: expected a value at"),
        (lambda: aggregation(lambda s, v: Output(s, s, ())), "field measurements"),
        (lambda: aggregation(lambda s, v, w: Output(s, s, s), np.int32), "field w: expected a pl"),
        (lambda: templates.EstimationProcess(start, keep, start), "report_fn"),
        (lambda: templates.EstimationProcess(start, keep, keep).map(start), "map_fn"),
        (lambda: templates.chain_measured_processes({"a": ADDING, "b": SUMMING}), r"\['b'\], inp"),
        (lambda: templates.chain_measured_processes([ADDING]), "a mapping"),
        (lambda: templates.concatenate_measured_processes({"a": keep}), "a MeasuredProcess"),
    ],
)
def test_computations_that_do_not_fit_are_refused(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_no_processes_are_refused():
    with pytest.raises(TypeError, match="at least one"):
        templates.chain_measured_processes({})
