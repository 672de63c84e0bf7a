"""Tasks on Stack Overflow's sentences: predicting the next word, and the question's tags."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from fedcore import checks
from fedcore._lazy import explain_missing_names
from fedcore.simulation.baselines import building, client_spec, token_layers
from fedcore.simulation.baselines.client_spec import ClientSpec
from fedcore.simulation.baselines.task import BaselineTask
from fedcore.simulation.baselines.task_datasets import BaselineTaskDatasets
from fedcore.simulation.baselines.token_metrics import PADDING, TokenAccuracy, TokenCounter
from fedcore.simulation.datasets import stackoverflow
from fedcore.simulation.datasets.standard.downloads import CacheDir

__all__ = [
    "DEFAULT_SEQUENCE_LENGTH",
    "DEFAULT_TAG_VOCAB_SIZE",
    "DEFAULT_WORD_VOCAB_SIZE",
    "create_tag_prediction_task",
    "create_word_prediction_task",
]

DEFAULT_SEQUENCE_LENGTH = 20
DEFAULT_TAG_VOCAB_SIZE = 500
DEFAULT_WORD_VOCAB_SIZE = 10000


def create_word_prediction_task(
    train_client_spec: ClientSpec,
    eval_client_spec: ClientSpec | None = None,
    sequence_length: int = DEFAULT_SEQUENCE_LENGTH,
    vocab_size: int = DEFAULT_WORD_VOCAB_SIZE,
    num_out_of_vocab_buckets: int = 1,
    cache_dir: CacheDir = None,
    use_synthetic_data: bool = False,
    debug_seed: int | None = None,
) -> BaselineTask:
    """Returns the task of predicting each next word of a sentence, by an LSTM of 670 units.

    Token 0 is padding. The words follow, then the buckets, a sentence's start, and its end.

    Args:
        train_client_spec: How a client goes through its examples. By default it shuffles 1,000.
        eval_client_spec: The same in evaluation. By default: once, in order, in batches of 64.
        sequence_length: How many tokens each sentence is cut or padded to.
        vocab_size: How many of the commonest words have a token of their own, at most.
        num_out_of_vocab_buckets: How many tokens the other words are hashed to.
        cache_dir: As for `datasets.stackoverflow.load_data`. The counts stay in their default one.
        use_synthetic_data: Whether all splits are `datasets.stackoverflow.get_synthetic()`.
        debug_seed: Fixes all that is random in the model and in the preprocessing.
    """
    seed = building.checked_seed(debug_seed)
    specs = client_spec.for_training_and_evaluation(train_client_spec, eval_client_spec, 1000, 64)
    length = checks.integer(sequence_length, "sequence_length", minimum=1)
    buckets = checks.integer(num_out_of_vocab_buckets, "num_out_of_vocab_buckets", minimum=1)
    words = _words(checks.integer(vocab_size, "vocab_size", minimum=1), use_synthetic_data)
    unknown = range(1 + len(words), 1 + len(words) + buckets)
    start, end = unknown.stop, unknown.stop + 1
    to_batch = functools.partial(_sentences, _table(words, buckets), length, start, end)
    datasets = _datasets(specs, to_batch, cache_dir, use_synthetic_data, seed)
    return building.keras_task(datasets, functools.partial(_word_predictor, unknown, end), seed)


def create_tag_prediction_task(
    train_client_spec: ClientSpec,
    eval_client_spec: ClientSpec | None = None,
    word_vocab_size: int = DEFAULT_WORD_VOCAB_SIZE,
    tag_vocab_size: int = DEFAULT_TAG_VOCAB_SIZE,
    cache_dir: CacheDir = None,
    use_synthetic_data: bool = False,
    debug_seed: int | None = None,
) -> BaselineTask:
    """Returns the task of predicting tags from the words of a sentence and its question's title.

    The model is a logistic regression for each tag, on each word's share of the known words.

    Args:
        train_client_spec: How a client goes through its examples. By default it shuffles 1,000.
        eval_client_spec: The same in evaluation. By default: once, in order, in batches of 100.
        word_vocab_size: How many of the commonest words are known, at most.
        tag_vocab_size: How many of the commonest tags are predicted, at most.
        cache_dir: As for `datasets.stackoverflow.load_data`. The counts stay in their default one.
        use_synthetic_data: Whether all splits are `datasets.stackoverflow.get_synthetic()`.
        debug_seed: Fixes all that is random in the model and in the preprocessing.
    """
    seed = building.checked_seed(debug_seed)
    specs = client_spec.for_training_and_evaluation(train_client_spec, eval_client_spec, 1000, 100)
    most_words = checks.integer(word_vocab_size, "word_vocab_size", minimum=1)
    most_tags = checks.integer(tag_vocab_size, "tag_vocab_size", minimum=1)
    words = _words(most_words, use_synthetic_data)
    if use_synthetic_data:
        tags = list(stackoverflow.get_synthetic_tag_counts())[:most_tags]
    else:
        tags = list(stackoverflow.load_tag_counts())[:most_tags]
    sizes = len(words), len(tags)
    to_batch = functools.partial(_bags, _table(words, 1), _table(tags, 1), *sizes)
    datasets = _datasets(specs, to_batch, cache_dir, use_synthetic_data, seed)
    return building.keras_task(datasets, functools.partial(_tag_predictor, *sizes), seed)


def _words(most: int, is_synthetic: bool) -> list[str]:
    if is_synthetic:
        return list(stackoverflow.get_synthetic_word_counts())[:most]
    return list(stackoverflow.load_word_counts(vocab_size=most))


def _table(known: list[str], buckets: int) -> Any:
    """Gives each known text its position, and any other one of the next `buckets` numbers."""
    positions = tf.lookup.KeyValueTensorInitializer(known, tf.range(len(known), dtype=tf.int64))
    return tf.lookup.StaticVocabularyTable(positions, buckets)


def _datasets(
    specs: Iterable[ClientSpec],
    to_model_batch: Callable[[Any], Any],
    cache_dir: CacheDir,
    is_synthetic: bool,
    seed: int | None,
) -> BaselineTaskDatasets:
    if is_synthetic:
        train = held_out = test = stackoverflow.get_synthetic()
    else:
        train, held_out, test = stackoverflow.load_data(cache_dir)
    for_training, for_evaluation = (
        building.preprocessing(spec, to_model_batch, seed) for spec in specs
    )
    return BaselineTaskDatasets(
        train, test, held_out, for_training, for_evaluation, debug_seed=seed
    )


def _sentences(table: Any, length: int, start: int, end: int, batch: Any) -> Any:
    words = tf.strings.split(batch["tokens"], " ")
    tokens = words.with_values(table.lookup(words.values) + 1).to_tensor(shape=[None, length])
    is_end = tf.range(length, dtype=tf.int64) == words.row_lengths()[:, None]
    targets = tf.where(is_end, tf.constant(end, tf.int64), tokens)
    return tf.pad(targets[:, :-1], [[0, 0], [1, 0]], constant_values=start), targets


def _bags(word_table: Any, tag_table: Any, words: int, tags: int, batch: Any) -> Any:
    text = tf.strings.join([batch["tokens"], batch["title"]], " ")
    counts = _counts(tf.strings.split(text), word_table, words)
    shares = tf.math.divide_no_nan(counts, tf.reduce_sum(counts, 1, keepdims=True))
    return shares, _counts(tf.strings.split(batch["tags"], "|"), tag_table, tags)


def _counts(texts: Any, table: Any, known: int) -> Any:
    """How often each row of ragged `texts` has each of the known ones."""
    places = tf.stack([texts.value_rowids(), table.lookup(texts.values)], 1)
    ones = tf.ones_like(places[:, 0], tf.float32)
    counts = tf.scatter_nd(places, ones, [texts.nrows(), known + 1])[:, :known]
    return tf.ensure_shape(counts, [None, known])


def _word_predictor(unknown: range, end: int, seeds: building.Seeds) -> building.Parts:
    keras = tf.keras
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int64"),
            token_layers.embedding(end + 1, 96, seeds),
            token_layers.lstm(670, building.glorot(seeds), seeds),
            keras.layers.Dense(96, kernel_initializer=building.glorot(seeds)),
            token_layers.Logits(end + 1, kernel_initializer=building.glorot(seeds)),
        ]
    )
    name = "accuracy_without_out_of_vocab"
    metrics = [
        TokenCounter(),
        TokenAccuracy(),
        TokenAccuracy(name, masked_tokens=[PADDING, *unknown]),
        TokenAccuracy(f"{name}_or_end_of_sentence", masked_tokens=[PADDING, *unknown, end]),
    ]
    return model, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics


def _tag_predictor(words: int, tags: int, seeds: building.Seeds) -> building.Parts:
    keras = tf.keras
    regressions = keras.layers.Dense(tags, "sigmoid", kernel_initializer=building.glorot(seeds))
    model = keras.Sequential([keras.Input((words,)), regressions])
    metrics = [
        keras.metrics.Precision(name="precision"),
        keras.metrics.Recall(top_k=min(5, tags), name="recall_at_5"),
    ]
    return model, keras.losses.BinaryCrossentropy(reduction="sum"), metrics


explain_missing_names(__name__)
