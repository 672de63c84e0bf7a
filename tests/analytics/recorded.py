"""Programs that run on fedcore and on TFF alike, and the results that TFF 0.87 gave.

To record them again, run this file with a Python that has `tensorflow_federated`.
"""

import collections
import functools
import json
import pathlib
import random

import numpy as np
import tensorflow as tf

RESULTS = pathlib.Path(__file__).with_name("recorded.json")
TREES = ["yew", "oak", "elm", "oak", "fir", "elm", "ash", "elm", "fir", "pine", "pines", "érable"]


def batches(words, size=1):
    return tf.data.Dataset.from_tensor_slices(tf.constant(words, tf.string)).batch(size)


def pairs(keys, values):
    columns = collections.OrderedDict(key=keys, value=np.array(values, np.int64))
    return tf.data.Dataset.from_tensor_slices(columns)


def crowd(vocabulary, clients=6, words=20):
    draw = random.Random(vocabulary).random
    return [[f"w{int(vocabulary * draw() ** 2)}" for _ in range(words)] for _ in range(clients)]


def plain(value):
    if isinstance(value, dict):
        return [[name, plain(item)] for name, item in value.items()]
    if isinstance(value, tuple | list):
        return list(map(plain, value))
    if isinstance(value, bytes):
        return value.decode("latin-1")
    value = np.asarray(value).tolist()
    return plain(value) if isinstance(value, list | bytes) else value


def heavy_hitters(tff, clients, **options):
    find = tff.analytics.heavy_hitters.iblt.build_iblt_computation(**{"capacity": 40, **options})
    found = find([batches(words, options.get("batch_size", 1)) for words in clients])
    rows = found.heavy_hitters, found.heavy_hitters_counts, found.heavy_hitters_unique_counts
    counted = sorted(zip(*rows, strict=True))
    return [str(find.type_signature), *plain([found.clients, found.num_not_decoded, counted])]


def aggregated(factory, kind, clients):
    process = factory.create(kind)
    output = process.next(process.initialize(), clients)
    found = output.result
    counted = sorted(zip(found.output_strings, plain(found.string_values), strict=True))
    numbers = [counted, found.num_not_decoded, output.state, output.measurements]
    return [str(process.next.type_signature), *plain(numbers)]


def by_key(tff, secure):
    sums = {
        "sketch_agg_factory": tff.aggregators.SecureSumFactory(2**32 - 1),
        "value_tensor_agg_factory": tff.aggregators.SecureSumFactory(100),
    }
    factory = tff.analytics.IbltFactory(
        capacity=10, string_max_bytes=4, repetitions=3, **(sums if secure else {})
    )
    clients = [
        pairs(["oak", "elm", "oak", "yew"], [[1, 2], [3, -4], [5, 6], [0, 0]]),
        pairs(["oak", "pine"], [[9, 1], [7, 8]]),
    ]
    element = collections.OrderedDict(key=np.str_, value=tff.TensorType(np.int64, [2]))
    return aggregated(factory, tff.SequenceType(element), clients)


def clipped(tff, **options):
    inner = tff.analytics.IbltFactory(capacity=30, string_max_bytes=10, repetitions=4, seed=3)
    iblt = tff.analytics.heavy_hitters.iblt
    factory = iblt.ClippingIbltFactory(inner, unique_counts=True, batch_size=2, **options)
    kind = tff.SequenceType(tff.TensorType(np.str_, [None]))
    return aggregated(factory, kind, [batches(words, 2) for words in (TREES, TREES[::-1], [])])


def data_processing(tff):
    module, data = tff.analytics.data_processing, batches(TREES, 2)
    found = [
        module.get_all_elements(data, 4),
        module.get_unique_elements(data),
        module.get_unique_elements_with_counts(data, 4),
        module.get_capped_elements(data, 5, 2),
        module.get_capped_elements_with_counts(data, 11, 2, 4),
        module.get_top_elements(data, 2),
        module.get_top_elements(batches([]), 2),
        module.get_top_elements_with_counts(data, 4),
        module.get_top_elements_with_counts(data, 50, 4),
        module.get_top_multi_elements(data, 3, 4),
        module.to_stacked_tensor(pairs(["oak", "elm"], [[1, 2], [3, 4]])),
    ]
    thresholded = tff.analytics.histogram_processing.threshold_histogram(TREES[:3], [3, 1, 2.0], 2)
    return plain([*found, thresholded])


def count_distinct(tff, use_secagg):
    module = tff.analytics.count_distinct
    count = module.create_federated_hyperloglog_computation(use_secagg=use_secagg)
    return [str(count.type_signature)]


def sketches(tff):
    module = tff.analytics.count_distinct
    sketch = module.build_client_hyperloglog_computation()
    greatest = module.build_federated_secure_max_computation()
    each = [sketch(hashes) for hashes in ([], [1, 96, 2**31 + 8], [2**26, 2**32 - 1, 3 << 27 | 5])]
    types = [str(sketch.type_signature), str(greatest.type_signature)]
    return [*types, *plain([each, greatest(each), sketch([0])])]


ROUNDS = {
    "whole": ([TREES, TREES[:4], []], {"string_max_bytes": 4}),
    "first_batches": (crowd(30), {"max_words_per_user": 7, "batch_size": 3}),
    "top_words": (
        crowd(30),
        {"max_words_per_user": 4, "multi_contribution": False, "secure_sum_bitwidth": 32},
    ),
    "anonymous": (crowd(30), {"k_anonymity": 4, "multi_contribution": False}),
    "postprocessed": ([TREES], {"max_heavy_hitters": 1, "string_postprocessor": tf.strings.upper}),
    "overfull": (crowd(200), {"seed": 11}),
    "overfull_in_five_rows": (crowd(500), {"repetitions": 5, "seed": -2}),
}
PROGRAMS = {
    **{
        name: functools.partial(heavy_hitters, clients=clients, **options)
        for name, (clients, options) in ROUNDS.items()
    },
    "by_key": lambda tff: by_key(tff, secure=False),
    "by_key_secure": lambda tff: by_key(tff, secure=True),
    "clipped_first": lambda tff: clipped(tff, max_words_per_user=7),
    "clipped_top": lambda tff: clipped(
        tff, max_words_per_user=4, multi_contribution=False, string_max_bytes=4
    ),
    "data_processing": data_processing,
    "count_distinct": lambda tff: count_distinct(tff, use_secagg=False),
    "count_distinct_secure": lambda tff: count_distinct(tff, use_secagg=True),
    "sketches": sketches,
}


if __name__ == "__main__":
    import tensorflow_federated as tff

    tff.backends.test.set_sync_test_cpp_execution_context()
    lines = (f"{json.dumps(name)}: {json.dumps(run(tff))}" for name, run in PROGRAMS.items())
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
