import itertools
import json
import os

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.simulation import baselines
from fedcore.simulation.baselines import ClientSpec, resnets, token_layers, token_metrics
from simulation.baselines import recorded


def roughly(expected):
    if isinstance(expected, dict):
        return {key: roughly(value) for key, value in expected.items()}
    if isinstance(expected, list):
        return list(map(roughly, expected))
    return pytest.approx(expected, rel=2e-3, abs=1e-4) if isinstance(expected, float) else expected


# `BASELINES=all` adds the largest model, and the rounds that take seconds to trace.
IS_FULL = os.environ.get("BASELINES") == "all"
SLOW_ROUNDS = ("cnn_dropout", "autoencoder", "resnet18", "characters")


def skip_trial_model(monkeypatch):
    monkeypatch.setattr(baselines.BaselineTask, "__post_init__", lambda self: None)


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in recorded.PROGRAMS if IS_FULL or x != "resnet50"])
def test_a_program_gives_what_it_gave_on_tff(name, cache, monkeypatch):
    expected = json.loads(recorded.RESULTS.read_text())[name]
    if name not in ("errors", "tags") and not IS_FULL:
        skip_trial_model(monkeypatch)
    if name in SLOW_ROUNDS and not IS_FULL:
        monkeypatch.setattr(recorded, "UNTRAINED", SLOW_ROUNDS)
        expected["round"] = False
    assert recorded.PROGRAMS[name](tff, cache) == roughly(expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["2nn", "words", "tags"])
def test_clients_are_packed_and_can_be_made_from_their_ids(name, monkeypatch):
    skip_trial_model(monkeypatch)
    data = recorded.creator(tff, name)(ClientSpec(2, 2), use_synthetic_data=True).datasets
    clients = data.train_data.preprocess(data.train_preprocess_fn)
    ids = clients.client_ids * 2
    cohort = list(map(clients.create_tf_dataset_for_client, ids))

    def total(batch):
        return tf.reduce_sum(tf.cast(batch[1], tf.float32))

    @tff.tensorflow.computation(tff.SequenceType(data.element_type_structure))
    def add_up(dataset):
        return dataset.reduce(0.0, lambda sum, batch: sum + total(batch))

    each = tff.federated_computation(
        lambda x: tff.federated_map(add_up, x),
        tff.FederatedType(add_up.type_signature.parameter, tff.CLIENTS),
    )
    by_id = tff.simulation.compose_dataset_computation_with_computation(
        clients.dataset_computation, each
    )
    assert each(cohort) == by_id(ids) == [sum(map(total, dataset)) for dataset in cohort]
    assert "datasets: as packed arrays" in tff.explain(each, cohort)


def test_training_alone_crops_anywhere_and_mirrors_each_picture(monkeypatch):
    skip_trial_model(monkeypatch)
    data = baselines.cifar100.create_image_classification_task(
        ClientSpec(400, 400), None, "resnet18", 30, 31, True, use_synthetic_data=True
    ).datasets
    image = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    one = tf.data.Dataset.from_tensors({"image": image, "label": 3})
    crops = [
        image[top : top + 30, left : left + 31][:, ::step]
        for top, left, step in itertools.product(range(3), range(2), (1, -1))
    ]
    possible = np.stack([(crop - crop.mean()) / crop.std() for crop in crops])

    def kinds(preprocess):
        ((images, _),) = preprocess(one).as_numpy_iterator()
        found = [np.flatnonzero(abs(possible - x).max((1, 2, 3)) < 1e-3).item() for x in images]
        return set(found)

    assert kinds(data.train_preprocess_fn) == set(range(12))
    assert kinds(data.eval_preprocess_fn) == {4}


TASKS = ["cnn_dropout", "autoencoder", "resnet18", "characters", "words", "tags"]


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_only_a_debug_seed_fixes_the_weights_and_the_batches(name, monkeypatch):
    skip_trial_model(monkeypatch)
    monkeypatch.setitem(resnets._BLOCKS, 18, (1, 1))
    lstm = token_layers.lstm
    monkeypatch.setattr(token_layers, "lstm", lambda _, *rest: lstm(4, *rest))
    options = {"distort_train_images": True} if name == "resnet18" else {}

    def outcome(seed):
        task = recorded.creator(tff, name)(
            ClientSpec(4, 2),
            ClientSpec(1, 2, shuffle_buffer_size=5),
            use_synthetic_data=True,
            debug_seed=seed,
            **options,
        )
        clients = task.datasets.sample_train_clients(2, random_seed=0)
        batches = [
            b"".join(x.tobytes() for dataset in group for x, _ in dataset.as_numpy_iterator())
            for group in (clients, [task.datasets.get_centralized_test_data()])
        ]
        return [
            b"".join(x.numpy().tobytes() for x in task.model_fn().trainable_variables),
            *batches,
        ]

    first, again, other, unseeded = map(outcome, (0, 0, 1, None))
    assert first == again
    for part in 0, 1:
        assert len({first[part], other[part], unseeded[part]}) == 3


@pytest.mark.slow
def test_a_debug_seed_repeats_a_round_with_dropout_in_tensorflows_order(monkeypatch):
    skip_trial_model(monkeypatch)

    def trained():
        create = recorded.creator(tff, "cnn_dropout")
        task = create(ClientSpec(2, 10), use_synthetic_data=True, debug_seed=5)
        data = task.datasets
        labels = [y for _, y in data.sample_train_clients(1, random_seed=0)[0].unbatch()]
        assert labels == list(
            tf.data.Dataset.range(10, output_type=tf.int32).shuffle(418, 5).repeat(2)
        )
        optimizer = tff.learning.optimizers.build_sgdm(0.1)
        process = tff.learning.algorithms.build_weighted_fed_avg(task.model_fn, optimizer)
        output = process.next(process.initialize(), data.sample_train_clients(2, random_seed=0))
        return process.get_model_weights(output.state).trainable

    np.testing.assert_equal(trained(), trained())


def test_token_metrics_weigh_tokens_or_rows():
    targets, scores = tf.constant([[1, 2, 0]], tf.int64), tf.one_hot([[1, 1, 0]], 3)
    for weights, tokens, share in ([[2.0, 3, 4]], 5, 0.4), ([3.0], 6, 0.5):
        counter, accuracy = token_metrics.TokenCounter(), token_metrics.TokenAccuracy()
        assert counter(targets, scores, tf.constant(weights)) == tokens
        assert float(accuracy(targets, scores, tf.constant(weights))) == pytest.approx(share)
    config = token_metrics.TokenAccuracy(masked_tokens=[0, 2]).get_config()
    assert token_metrics.TokenAccuracy.from_config(config)(targets, scores) == 1


def test_there_may_be_fewer_than_five_tags():
    create = baselines.stackoverflow.create_tag_prediction_task
    task = create(ClientSpec(1, 9), tag_vocab_size=2, use_synthetic_data=True)
    model = task.model_fn()
    model.forward_pass(next(iter(task.datasets.get_centralized_test_data())))
    values = model.report_local_unfinalized_metrics()["recall_at_5"]
    assert model.metric_finalizers()["recall_at_5"](values) == 1


def test_the_compiled_cnn_takes_its_output_for_logits():
    model = tff.simulation.models.mnist.create_keras_model(compile_model=True)
    assert float(model.loss(tf.zeros([1]), tf.constant([[-1.0, 2.0]]))) == pytest.approx(
        np.log(1 + np.e**3)
    )


def test_a_spec_takes_whole_numbers_in_any_form_and_rounds_none():
    assert ClientSpec(2.0, "3", np.int64(4)) == ClientSpec(2, 3, 4)
    with pytest.raises(ValueError, match=r"num_epochs: expected a positive integer, found 1\.5"):
        ClientSpec(1.5, 3)


@pytest.mark.parametrize("name", ["2nn", "autoencoder", "resnet18", "characters", "words", "tags"])
def test_bad_specs_are_refused_before_any_download(name, tmp_path):
    create = recorded.creator(tff, name)
    with pytest.raises(TypeError, match="train_client_spec: expected an instance of ClientSpec"):
        create({"batch_size": 3}, cache_dir=tmp_path)
    with pytest.raises(TypeError, match="eval_client_spec: expected"):
        create(ClientSpec(1, 1), 64, cache_dir=tmp_path)
