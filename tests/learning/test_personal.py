"""Weights that stay at the clients, attackers and skipped rounds, against loops in NumPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import fedcore as tff

algorithms, models, SGD = (
    tff.learning.algorithms,
    tff.learning.models,
    tff.learning.optimizers.build_sgdm(0.1),
)
IDS = np.repeat([f"user {i}" for i in range(20)], 1 + np.arange(20) % 5)
rng = np.random.default_rng(0)
X = rng.standard_normal((len(IDS), 2), np.float32)
Y = X[:, :1] + np.float32([[int(name[5:])] for name in IDS])
COHORTS = [np.unique(IDS)[part].tolist() for part in (slice(0, 17), slice(10, 19), slice(0, 18))]


def source(y=Y):
    data = tff.simulation.datasets.ClientData.from_arrays((X, y), IDS)
    return data.as_data_source(2, replace=False, seed=0)


SPEC = source().federated_type.member.element


def in_keras():
    dense = keras.layers.Dense(1, kernel_initializer="zeros", name="line")
    return models.from_keras_model(keras.Sequential([keras.Input((2,)), dense]), "mse", SPEC)


def in_torch():
    line = torch.nn.Linear(2, 1)
    torch.nn.utils.vector_to_parameters(torch.zeros(3), line.parameters())
    return models.from_torch(line, torch.nn.functional.mse_loss, SPEC)


def in_jax():
    first = {"line": {"kernel": np.zeros((2, 1), np.float32), "bias": np.zeros(1, np.float32)}}
    return models.from_jax(
        first,
        lambda params, x: x @ params["line"]["kernel"] + params["line"]["bias"],
        lambda outputs, y: ((outputs - y) ** 2).mean(-1),
        SPEC,
    )


MODELS = {"Keras": in_keras, "PyTorch": in_torch, "JAX": in_jax}


def as_vector(weights):
    """The kernel, and then the bias."""
    return np.concatenate(sorted(map(np.ravel, tff.structure.flatten(weights)), key=len)[::-1])


def descended(weights, client):
    rows = np.flatnonzero(client == IDS)
    for batch in np.split(rows, range(2, len(rows), 2)):
        x = np.c_[X[batch], np.ones(len(batch))]
        weights = weights - 0.1 * 2 * x.T @ (x @ weights - Y[batch, 0]) / len(batch)
    return weights


@pytest.mark.slow
@pytest.mark.parametrize("framework", MODELS)
def test_each_client_keeps_its_bias(framework, tmp_path):
    kernel, biases, sent = np.zeros(2), {}, []
    for cohort in COHORTS:
        ends = np.array([descended(np.r_[kernel, biases.get(c, 0)], c) for c in cohort])
        kernel = np.average(ends[:, :2], 0, [np.sum(c == IDS) for c in cohort])
        biases.update(zip(cohort, ends[:, 2], strict=True))

    watching = tff.aggregators.transforming_factory(lambda x, _: sent.append(as_vector(x)) or x)
    process = algorithms.build_weighted_fed_avg(
        MODELS[framework], SGD, model_aggregator=watching, local_weights=lambda x: "bias" in x
    )
    manager, data = tff.program.FileProgramStateManager(tmp_path), source()
    for rounds in (2, 3):
        state = tff.simulation.run_training_process(
            process, lambda n: data.cohort(COHORTS[n - 1]), rounds, program_state_manager=manager
        )
    assert set(map(len, sent)) == {2}
    np.testing.assert_allclose(as_vector(process.get_model_weights(state)), [*kernel, 0], 1e-4)
    everyone = np.unique(IDS).tolist()
    for client in everyone:
        own = as_vector(process.get_client_weights(state, client))
        np.testing.assert_allclose(own, [*kernel, biases.get(client, 0)], 1e-4)

    errors = (X @ kernel + [biases.get(c, 0) for c in IDS] - Y[:, 0]) ** 2
    assert process.evaluate(state, data.cohort(everyone))["loss"] == pytest.approx(
        errors.mean(), 1e-4
    )
    each = process.evaluate(state, data.cohort(everyone), per_client=True)["loss"]
    np.testing.assert_allclose(each, [errors[c == IDS].mean() for c in everyone], 1e-3)


def test_fed_bn_keeps_statistics_at_each_client_and_from_weight_decay():
    def normalising():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1))

    process = algorithms.build_unweighted_fed_prox(
        models.from_torch(normalising(), torch.nn.functional.mse_loss, SPEC),
        0.1,
        SGD,
        tff.learning.optimizers.build_adamw(0.1, weight_decay=0.5),
        local_weights=lambda path: path.startswith("0."),
    )
    state = process.initialize()
    for _ in range(2):
        state = process.next(state, source().cohort(["user 1", "user 3"])).state
    own, server = normalising(), normalising()
    process.get_client_weights(state, "user 1").assign_weights_to(own)
    process.get_model_weights(state).assign_weights_to(server)
    np.testing.assert_allclose(own[0].running_mean, 0.19 * X[IDS == "user 1"].mean(0), 1e-5)
    assert own[0].num_batches_tracked == 2
    torch.testing.assert_close(server[0].state_dict(), normalising()[0].state_dict())


def test_a_choice_of_nothing_lists_the_paths():
    with pytest.raises(ValueError, match=r"some of \['line/bias', 'line/kernel'\], found none"):
        algorithms.build_weighted_fed_avg(in_jax, SGD, local_weights=lambda path: path == "bias")


@pytest.mark.slow
@pytest.mark.parametrize("framework", MODELS)
def test_attackers_are_known_by_their_ids(framework):
    def attack(update, client_id):
        return tff.structure.map_structure(
            lambda x: x * (-3 if client_id == "user 12" else 1), update
        )

    factory = tff.aggregators.transforming_factory(attack, tff.aggregators.UnweightedMeanFactory())
    process = algorithms.build_unweighted_fed_avg(MODELS[framework], SGD, model_aggregator=factory)
    state = process.next(process.initialize(), source().cohort(COHORTS[0])).state
    ends = [descended(np.zeros(3), c) * (-3 if c == "user 12" else 1) for c in COHORTS[0]]
    np.testing.assert_allclose(as_vector(process.get_model_weights(state)), np.mean(ends, 0), 1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This round dropped")
@pytest.mark.parametrize("algorithm", ["FedAvg", "personal", "SCAFFOLD", "Keras"])
def test_a_round_with_too_few_survivors_is_skipped(algorithm):
    secure = {"model_aggregator": tff.learning.secure_aggregator(min_clients=3)}
    if algorithm == "SCAFFOLD":
        process = algorithms.build_scaffold(in_torch, 0.1, 20, **secure)
    else:
        local = (lambda path: "bias" in path) if algorithm == "personal" else None
        model = in_keras if algorithm == "Keras" else in_torch
        process = algorithms.build_weighted_fed_avg(model, SGD, local_weights=local, **secure)
    data = source(np.where(IDS[:, None] == "user 0", 3e38, Y).astype(np.float32))
    with tff.framework.get_context_stack().install(tff.backends.test.local_context()):
        first = process.initialize()
        with pytest.warns(RuntimeWarning, match=r"min_clients, found 2\. The round is skipped"):
            state, metrics = process.next(first, data.cohort(["user 0", "user 1", "user 2"]))
        assert metrics["skipped"] == 1 and np.isnan(metrics["client_work"]["train"]["loss"])
        assert repr(state) == repr(first)
        state, metrics = process.next(state, data.cohort(["user 3", "user 1", "user 2"]))
        assert metrics["skipped"] == 0 and as_vector(process.get_model_weights(state)).any()


def test_a_client_that_is_drawn_twice_is_one_survivor():
    secure = tff.learning.secure_aggregator(min_clients=3)
    process = algorithms.build_weighted_fed_avg(in_torch, SGD, model_aggregator=secure)
    with tff.framework.get_context_stack().install(tff.backends.test.local_context()):
        with pytest.warns(RuntimeWarning, match="min_clients, found 2"):
            state, _ = process.next(process.initialize(), source().cohort(COHORTS[0][:2]) * 2)
        assert not as_vector(process.get_model_weights(state)).any()
        assert process.next(state, source().cohort(COHORTS[0][:3]) * 2).metrics["skipped"] == 0


def test_patience_does_not_count_a_skipped_round():
    secure = tff.learning.secure_aggregator(min_clients=3)
    process = algorithms.build_weighted_fed_avg(in_torch, SGD, model_aggregator=secure)
    context, skipped = tff.backends.test.local_context(), []
    with tff.framework.get_context_stack().install(context), pytest.warns(RuntimeWarning):
        tff.simulation.run_training_process(
            process,
            lambda n: source().cohort(COHORTS[0][: 2 + n % 2]),
            3,
            metrics_managers=[lambda metrics, _: skipped.append(metrics["skipped"])],
            stop_when=tff.simulation.Patience("client_work/train/loss", "min", 1),
        )
    assert skipped == [0, 1, 0]


def test_a_dataset_has_its_index_in_its_source_for_an_id():
    seen = set()
    watching = tff.aggregators.transforming_factory(lambda x, i: seen.add(i) or x)
    process = algorithms.build_weighted_fed_avg(in_torch, SGD, model_aggregator=watching)
    datasets = [tf.data.Dataset.from_tensor_slices((X[:n], Y[:n])).batch(2) for n in range(1, 5)]
    with pytest.raises(ValueError, match="expected a cohort whose clients have ids"):
        process.next(process.initialize(), datasets[2:])
    tff.program.DatasetDataSource(datasets)
    process.next(process.initialize(), [datasets[3], datasets[2].take(1)])
    assert seen == {2, 3}
    tff.program.DatasetDataSource(datasets[1:])
    with pytest.raises(ValueError, match="expected a cohort whose clients have ids"):
        process.next(process.initialize(), datasets[2:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "path"), [("Keras", [0]), ("PyTorch", ["weight"]), ("JAX", ["line", "kernel"])]
)
def test_personal_rounds_on_devices_send_the_shared_part_in_its_own_form(framework, path):
    sent = []
    watching = tff.aggregators.transforming_factory(lambda x, _: sent.append(x) or x)
    personal = algorithms.build_weighted_fed_avg(
        MODELS[framework], SGD, model_aggregator=watching, local_weights=lambda x: "bias" in x
    )
    process = tff.simulation.SynchronousRounds(personal, tff.simulation.Devices(1.0))
    cohort = source().cohort(["user 3"])
    state, want = process.next(process.initialize(), cohort).state, descended(np.zeros(3), "user 3")
    (update,) = sent
    for key in path:
        assert len(update) == 1
        update = update[key]
    np.testing.assert_allclose(update.ravel(), -want[:2], 1e-4)
    np.testing.assert_allclose(as_vector(process.get_client_weights(state, "user 3")), want, 1e-4)
    errors = (X @ want[:2] + want[2] - Y[:, 0])[IDS == "user 3"] ** 2
    found = process.evaluate(state, cohort, per_client=True)["loss"]
    np.testing.assert_allclose(found, [errors.mean()], 1e-3)
