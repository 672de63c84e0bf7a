"""FedRecon's two stages share no example, however the client's data is shuffled."""

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff


@pytest.mark.parametrize(
    ("options", "examples"),
    [({}, 12), ({"recon_steps_max": 1}, 8), ({"recon_steps_max": 2, "post_recon_steps_max": 1}, 6)],
)
def test_the_halves_of_a_shuffled_dataset_do_not_overlap(options, examples):
    build = tff.learning.models.ReconstructionModel.build_dataset_split_fn
    split = build(split_dataset=True, **options)

    @tff.tensorflow.computation(tff.SequenceType(tff.TensorType(np.int64, [None])))
    def count_uses(dataset):
        def add(uses, batch):
            return uses + tf.reduce_sum(tf.one_hot(batch, 12), 0)

        return sum(half.reduce(tf.zeros([12]), add) for half in split(dataset))

    uses = count_uses(tf.data.Dataset.range(12).shuffle(12, seed=1).batch(2))
    assert uses.max() == 1 and uses.sum() == examples
