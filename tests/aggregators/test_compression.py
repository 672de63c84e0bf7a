"""Quantised sums, encoders of users' own, and the bytes that a client would send."""

import enum

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from aggregators.running import aggregate, create, first_round

quantized = tff.aggregators.EncodedSumFactory.quantize_above_threshold


def test_each_client_rounds_by_itself_and_without_bias():
    # With one bit between 0 and 1, an element's sum is a binomial number.
    clients, chances = 400, np.linspace(0, 1, 500, dtype=np.float32)
    process = create(quantized(1, 0), shape=[500])
    total = first_round(process, np.tile(chances, (clients, 1))).result
    assert (total == np.round(total)).all()
    assert (total[0], total[-1]) == (0, clients)
    scores = (total - clients * chances)[1:-1] / np.sqrt(clients * chances * (1 - chances))[1:-1]
    assert abs(scores.mean()) < 0.25
    assert 0.8 < scores.std() < 1.2
    assert "vectorised" in tff.explain(process.next)


def test_a_nan_is_never_rounded_away_and_a_constant_is_kept():
    process = create(quantized(4, 0), shape=[3])
    assert np.isnan(first_round(process, [[1, np.nan, 3], [1, 2, 3]]).result).all()
    assert first_round(process, [[2.5] * 3, [0.0] * 3]).result.tolist() == [2.5] * 3
    assert first_round(process, []).result.tolist() == [0] * 3


@pytest.mark.parametrize(("options", "extremes"), [({}, 2 * 4 + 2 * 8), ({"min_max": (0, 1)}, 0)])
def test_the_bytes_are_those_of_packed_levels_and_of_the_small_tensors(options, extremes):
    value = [np.ones(101, np.float32), {"wide": np.ones(11), "small": np.ones(10, np.int16)}]
    kind = tff.to_type(
        [(np.float32, [101]), {"wide": (np.float64, [11]), "small": (np.int16, [10])}]
    )
    process = quantized(3, 10, measure_bytes=True, **options).create(kind)
    packed = sum(np.packbits(np.ones(3 * size, bool)).nbytes for size in (101, 11))
    assert first_round(process, [value] * 3).measurements == {
        "client_bytes": packed + extremes + value[1]["small"].nbytes,
        "uncompressed_client_bytes": sum(x.nbytes for x in tff.structure.flatten(value)),
    }


class Nonzeros:
    """Sends the places and values that are not zero. Its state is the most that a client sent."""

    state_update_aggregation_modes = (enum.Enum("Mode", ["MAX"]).MAX,)

    def __init__(self, spec):
        self.shape = spec.shape

    def initial_state(self):
        return 0

    def get_params(self, state):
        return (), (), ()

    def encode(self, tensor, params):
        places = tf.where(tensor != 0)
        return (places, tf.gather_nd(tensor, places)), [tf.shape(places)[0]]

    def decode_before_sum(self, encoded, params):
        return tf.scatter_nd(*encoded, self.shape)

    def decode_after_sum(self, total, params, count):
        return total

    def update_state(self, state, updates):
        return tf.maximum(state, updates[0])


def test_an_encoder_of_ones_own_has_a_state_and_the_clients_mean_size():
    values = np.float32([[0, 0, 5, 0], [1, 2, 0, 3]])
    output = aggregate(tff.aggregators.EncodedSumFactory(Nonzeros, measure_bytes=True), values)
    assert output.result.tolist() == values.sum(0).tolist()
    assert output.state == 3
    assert output.measurements["client_bytes"] == np.count_nonzero(values) / 2 * (8 + 4)


def test_distributed_noise_adds_up_to_the_promised_variance():
    size, clients, multiplier = 4000, 10, 0.6
    factory = tff.learning.model_update_aggregator.ddp_secure_aggregator(
        multiplier, clients, bits=14, zeroing=False, measure_bytes=True
    )
    value = np.zeros(size, np.float32)
    value[0] = 50
    output = aggregate(factory, np.tile(value, (clients, 1)))
    measured = output.measurements["mean_value"]
    # The count of clipped clients has a deviation of `clients / 20` and a sensitivity of 1/2.
    for_values = (multiplier**-2 - (clients / 10) ** -2) ** -0.5
    deviation = for_values * float(measured["l2_clip"]) / clients
    assert output.result[1:].std() == pytest.approx(deviation, rel=0.06)
    assert output.result[0] == pytest.approx(measured["l2_clip"], abs=5 * deviation)
    assert measured["client_bytes"] == 4096 * 14 / 8
    assert measured["uncompressed_client_bytes"] == value.nbytes


def test_a_misspelt_option_is_refused():
    with pytest.raises(TypeError, match="no argument quantisation_bits"):
        quantized(quantisation_bits=4)
