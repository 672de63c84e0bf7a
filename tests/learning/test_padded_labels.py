"""`ClientData` pads uneven rows with zeros, which a loss must not take for labels."""

import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import fedcore as tff

algorithms, models = tff.learning.algorithms, tff.learning.models
ROWS = [np.array(row) for row in ([1, 2, 3], [2], [3, 1], [1, 1, 2])]
TABLE = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
REFUSAL = "labels: expected rows of one length"


def source_of(arrays, batch_size=2, **options):
    data = tff.simulation.datasets.ClientData.from_arrays(arrays, [0, 0, 1, 1])
    source = data.as_data_source(batch_size, **options)
    return source.cohort([0, 1]), source.federated_type.member.element


def first_loss(model, cohort):
    process = algorithms.build_weighted_fed_avg(model, tff.learning.optimizers.build_sgdm(0.0))
    return process.next(process.initialize(), cohort).metrics["client_work"]["train"]["loss"]


def token_losses(tokens):
    return -scipy.special.log_softmax(TABLE, axis=1)[tokens, tokens]


BY_BATCH = np.mean([token_losses(np.concatenate(ROWS[at : at + 2])).mean() for at in (0, 2)])
BY_ROW = np.mean([token_losses(row).mean() for row in ROWS])


def in_keras(spec, table=TABLE, mask_zero=False, **options):
    def model_fn():
        layer = keras.layers.Embedding(4, 4, mask_zero=mask_zero, weights=[table])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)
        network = keras.Sequential([keras.Input([None], dtype="int64"), layer])
        return models.from_keras_model(network, loss, spec)

    return model_fn


def in_torch(spec, pick=lambda labels: labels, **options):
    torch = pytest.importorskip("torch")

    def loss(logits, labels):
        return torch.nn.functional.cross_entropy(logits.mT, pick(labels), **options)

    module = torch.nn.Embedding.from_pretrained(torch.tensor(TABLE), freeze=False)
    return models.from_torch(module, loss, spec)


def in_jax(spec, is_masked=False):
    optax = pytest.importorskip("optax")

    def loss(logits, labels):
        each = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return each.mean(-1, where=labels > 0) if is_masked else each

    return models.from_jax(TABLE, lambda table, tokens: table[tokens], loss, spec)


@pytest.mark.parametrize("framework", [in_keras, in_torch, in_jax])
def test_a_loss_that_counts_padding_is_refused_in_every_call(framework):
    cohort, spec = source_of((ROWS, ROWS), shuffle=True)
    process = algorithms.build_fed_eval(framework(spec))
    for clients in (cohort, list(cohort)):
        with pytest.raises(ValueError, match=REFUSAL):
            process.next(process.initialize(), clients)
    with pytest.raises(ValueError, match=REFUSAL):
        first_loss(framework(spec), cohort)


@pytest.mark.parametrize(
    ("framework", "options", "wanted"),
    [
        (in_keras, {"mask_zero": True}, BY_BATCH),
        (in_keras, {"ignore_class": 0}, BY_BATCH),
        (in_torch, {"ignore_index": 0}, BY_BATCH),
        (in_jax, {"is_masked": True}, BY_ROW),
    ],
)
def test_a_loss_that_leaves_padding_out_is_that_of_the_real_labels(framework, options, wanted):
    cohort, spec = source_of({"y": ROWS, "x": ROWS})
    assert first_loss(framework(spec, **options), cohort) == pytest.approx(wanted, rel=1e-5)


def test_sample_weights_leave_padding_out():
    cohort, spec = source_of((ROWS, ROWS, [np.ones(len(row), np.float32) for row in ROWS]))
    wanted = token_losses(np.concatenate(ROWS)).sum() / 2
    assert first_loss(in_keras(spec, reduction="sum"), cohort) == pytest.approx(wanted, rel=1e-5)


def test_first_weights_of_zero_do_not_hide_it():
    cohort, spec = source_of((ROWS, ROWS))
    with pytest.raises(ValueError, match=REFUSAL):
        first_loss(in_keras(spec, table=0 * TABLE), cohort)


def test_labels_in_a_nest_and_rows_that_are_their_own_labels_are_checked():
    cohort, spec = source_of((ROWS, {"tags": ROWS, "topic": np.arange(4)}))
    with pytest.raises(ValueError, match=REFUSAL):
        first_loss(in_torch(spec, lambda labels: labels["tags"]), cohort)
    cohort, spec = source_of(ROWS)
    with pytest.raises(ValueError, match=REFUSAL):
        first_loss(in_torch(spec), cohort)


@pytest.mark.slow
@pytest.mark.parametrize("framework", [in_keras, in_torch, in_jax])
@pytest.mark.parametrize("options", [{}, {"shuffle": True, "epochs": 2, "max_batches": 3}])
def test_labels_that_a_map_makes_of_padded_rows_are_checked(framework, options):
    cohort, _ = source_of({"tokens": ROWS}, **options)
    clients = [x.map(lambda row: (row["tokens"][:, :-1], row["tokens"][:, 1:])) for x in cohort]
    with pytest.raises(ValueError, match=REFUSAL):
        first_loss(framework(clients[0].element_spec), clients)


def test_a_map_that_marks_padding_for_the_loss_trains():
    cohort, _ = source_of(ROWS)
    clients = [x.map(lambda row: (row, tf.where(row > 0, row, -100))) for x in cohort]
    found = first_loss(in_torch(clients[0].element_spec), clients)
    assert found == pytest.approx(BY_BATCH, rel=1e-5)


def test_a_mask_of_the_inputs_does_not_cover_next_tokens():
    cohort, _ = source_of(ROWS)
    clients = [x.map(lambda row: (row[:, :-1], row[:, 1:])) for x in cohort]
    with pytest.raises(ValueError, match=REFUSAL):
        first_loss(in_keras(clients[0].element_spec, mask_zero=True), clients)


def tagger(is_packed):
    """Its outputs depend on the padding, unless it is packed. Then it takes no empty row."""
    torch = pytest.importorskip("torch")
    nn, rnn = torch.nn, torch.nn.utils.rnn

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(4, 3)
            self.lstm = nn.LSTM(3, 2, batch_first=True, bidirectional=True)

        def forward(self, tokens):
            if not is_packed:
                return self.lstm(self.table(tokens))[0]
            packed = rnn.pack_padded_sequence(self.table(tokens), (tokens > 0).sum(1), True, False)
            return rnn.pad_packed_sequence(self.lstm(packed)[0], True)[0]

    torch.manual_seed(0)
    return nn.Sequential(Tagger(), nn.Linear(4, 4))


def test_a_model_that_masks_its_inputs_still_needs_a_loss_that_ignores_padding():
    cohort, spec = source_of((ROWS, ROWS))
    entropy = pytest.importorskip("torch").nn.functional.cross_entropy
    model = models.from_torch(tagger(is_packed=True), lambda x, y: entropy(x.mT, y), spec)
    with pytest.raises(ValueError, match=REFUSAL):
        first_loss(model, cohort)


@pytest.mark.parametrize("name", ["by_lengths", "with_penalty", "ctc"])
def test_outputs_that_see_padded_inputs_are_not_taken_for_padded_labels(name):
    torch = pytest.importorskip("torch")
    functional, module = torch.nn.functional, tagger(is_packed=False)

    def loss(logits, labels):
        tags, lengths = labels
        if name == "ctc":
            scores = logits.log_softmax(-1).transpose(0, 1)
            return functional.ctc_loss(scores, tags, lengths, (tags > 0).sum(1))
        each = functional.cross_entropy(logits.mT, tags, reduction="none")
        if name == "with_penalty":
            return each[tags > 0].sum() + 0.5
        return each[torch.arange(tags.shape[1]) < lengths[:, None]].mean()

    tokens = [np.tile(row, 2) for row in ROWS]
    tags, lengths = ROWS if name == "ctc" else tokens, np.array([len(row) for row in tokens])
    cohort, spec = source_of((tokens, (tags, lengths)))
    wanted = [
        loss(module(torch.tensor(x)), map(torch.tensor, y)).item()
        for client in cohort.as_numpy()
        for x, y in client
    ]
    found = first_loss(models.from_torch(module, loss, spec), cohort)
    assert found == pytest.approx(np.mean(wanted), rel=1e-5)


def test_padding_that_has_no_error_may_not_thin_a_mean():
    nn = pytest.importorskip("torch").nn
    steps = [np.float32(row)[:, None] for row in ROWS]
    cohort, spec = source_of((steps, steps))
    with pytest.raises(ValueError, match=REFUSAL):
        first_loss(models.from_torch(nn.Linear(1, 1, bias=False), nn.MSELoss(), spec), cohort)


def test_a_model_that_is_random_in_evaluation_is_not_refused():
    torch = pytest.importorskip("torch")

    def loss(logits, labels):
        tags, lengths = labels
        each = torch.nn.functional.cross_entropy(logits.mT, tags, reduction="none")
        return each[torch.arange(tags.shape[1]) < lengths[:, None]].mean() + torch.rand(()) / 10

    cohort, spec = source_of((ROWS, (ROWS, np.array([len(row) for row in ROWS]))))
    module = torch.nn.Embedding.from_pretrained(torch.tensor(TABLE), freeze=False)
    assert 0 < first_loss(models.from_torch(module, loss, spec), cohort) - BY_BATCH < 0.1


def test_a_client_with_even_rows_does_not_end_the_search():
    rows = [ROWS[0], ROWS[3], ROWS[1], ROWS[2]]
    cohort, spec = source_of((rows, rows))
    with pytest.raises(ValueError, match=REFUSAL):
        first_loss(in_torch(spec), cohort)


def test_rows_of_text_are_checked():
    words = [np.array([" abc"[token] for token in row]) for row in ROWS]
    cohort, _ = source_of(words)
    clients = [x.map(lambda row: (tf.strings.to_hash_bucket_fast(row, 4),) * 2) for x in cohort]
    with pytest.raises(ValueError, match=REFUSAL):
        first_loss(in_keras(clients[0].element_spec), clients)


def test_batches_of_one_row_have_no_padding():
    cohort, spec = source_of((ROWS, ROWS), batch_size=1)
    assert first_loss(in_torch(spec), cohort) == pytest.approx(BY_ROW, rel=1e-5)


def test_a_loss_that_is_given_the_lengths_trains():
    torch = pytest.importorskip("torch")

    def loss(logits, labels):
        tags, lengths = labels
        each = torch.nn.functional.cross_entropy(logits.mT, tags, reduction="none")
        return each[torch.arange(tags.shape[1]) < lengths[:, None]].mean()

    cohort, spec = source_of((ROWS, (ROWS, np.array([len(row) for row in ROWS]))))
    module = torch.nn.Embedding.from_pretrained(torch.tensor(TABLE), freeze=False)
    found = first_loss(models.from_torch(module, loss, spec), cohort)
    assert found == pytest.approx(BY_BATCH, rel=1e-5)


def test_uneven_inputs_beside_even_labels_train():
    torch = pytest.importorskip("torch")
    module = torch.nn.EmbeddingBag.from_pretrained(torch.tensor(TABLE), False, padding_idx=0)
    cohort, spec = source_of({"x": ROWS, "label": (labels := np.array([0, 1, 1, 0]))})
    found = first_loss(models.from_torch(module, torch.nn.CrossEntropyLoss(), spec), cohort)
    outputs = scipy.special.log_softmax([TABLE[row].mean(0) for row in ROWS], axis=1)
    assert found == pytest.approx(-outputs[np.arange(4), labels].mean(), rel=1e-5)
