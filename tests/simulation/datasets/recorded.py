"""Programs that run on fedcore and on TFF alike, and the results that TFF 0.87 gave.

Run this file with a Python that has `tensorflow_federated` to record them again, and to have TFF
write the databases in `fixtures/written_by_tff`. Their examples are made up here.
"""

import collections
import hashlib
import io
import json
import lzma
import pathlib
import tarfile
import tempfile

import numpy as np
import tensorflow as tf

RESULTS = pathlib.Path(__file__).with_name("recorded.json")
PACKED = pathlib.Path(__file__).with_name("fixtures") / "written_by_tff"
Dataset, OrderedDict = tf.data.Dataset, collections.OrderedDict
COUNTS = {
    "stackoverflow.word_count": "the 9\ncafé\t7\n, 7\nloop 2\n",
    "stackoverflow.tag_count": '{"sql": 1, "rust": 5, "c": 3, "ada": 3}',
}


def pattern(numbers, *shape):
    return (numbers.reshape(-1, *[1] * len(shape)) + np.arange(np.prod(shape)).reshape(shape)) % 256


def texts(word, numbers):
    return np.array([f"{word} é{number}".encode() for number in numbers], object)


TRAIN_AND_TEST = {"9": "train", "10": "train", "b": "train", "none": "train", "B": "test"}
# For each file: its examples from their numbers, and each client's split.
DATABASES = {
    "emnist_all": (
        lambda n: {"pixels": (pattern(n, 28, 28) / 256).astype(np.float32), "label": n % 10},
        {f"f{kind[0]}{i}": f"{kind}_{part}" for kind in ("digits_only", "all")
         for i, part in zip((7, 10, 2), ("train", "train", "test"), strict=True)},
    ),
    "cifar100": (
        lambda n: {"image": pattern(n, 32, 32, 3), "label": n, "coarse_label": n // 5},
        TRAIN_AND_TEST,
    ),
    "shakespeare": (lambda n: {"snippets": texts("line", n)}, TRAIN_AND_TEST),
    "stackoverflow": (
        lambda n: {"score": 3 - n}
        | {name: texts(name, n) for name in ("type", "tokens", "title", "tags", "creation_date")},
        {**TRAIN_AND_TEST, "00000010": "heldout"},
    ),
}  # fmt: skip


def made_up(name, client):
    examples, splits = DATABASES[name]
    position = list(splits).index(client)
    numbers = 10 * position + np.array([5, 1, 3])[: 0 if client == "none" else 3 - position % 2]
    return Dataset.from_tensor_slices(examples(numbers))


def archive_of(name):
    content, packed = COUNTS[name].encode(), io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:bz2") as archive:
        member = tarfile.TarInfo(name)
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def fill_cache(folder):
    for packed in PACKED.iterdir():
        (folder / packed.stem).write_bytes(lzma.decompress(packed.read_bytes()))
    (folder / "datasets").mkdir()
    for name in COUNTS:
        (folder / "datasets" / f"{name}.tar.bz2").write_bytes(archive_of(name))


def plain(value):
    """As JSON, with its containers and dtypes. A large array becomes its hash."""
    if isinstance(value, Dataset):
        return [plain(element) for element in value]
    if isinstance(value, dict):
        return [type(value).__name__, *([key, plain(field)] for key, field in value.items())]
    if isinstance(value, tuple):
        return [plain(field) for field in value]
    if isinstance(value, tf.TensorSpec):
        return f"{value.dtype.name}{value.shape.as_list()}"
    if value.dtype == tf.string:
        return value.numpy().decode()
    array = value.numpy()
    shown = array.tolist() if array.size < 9 else hashlib.sha256(array.tobytes()).hexdigest()[:12]
    return f"{array.dtype}{list(array.shape)} {shown}"


def contents(data):
    ids = data.client_ids
    return {
        "ids": ids,
        "spec": plain(data.element_type_structure),
        "clients": [plain(data.create_tf_dataset_for_client(client)) for client in ids],
    }


def in_graphs(data):
    return {
        "type": str(data.dataset_computation.type_signature),
        "all": plain(data.create_tf_dataset_from_all_clients(seed=2)),
    }


def standard(tff, folder, name, **options):
    splits = getattr(tff.simulation.datasets, name).load_data(cache_dir=str(folder), **options)
    parts = tff.simulation.datasets.ClientData.train_test_client_split(splits[0], 1, seed=3)
    return [*map(contents, splits), in_graphs(splits[0]), [part.client_ids for part in parts]]


def counts(tff, folder):
    module = tff.simulation.datasets.stackoverflow
    words, tags = module.load_word_counts, module.load_tag_counts
    found = words(str(folder)), words(str(folder), 2), tags(str(folder))
    return [[type(each).__name__, *map(list, each.items())] for each in found]


def synthetic(tff, folder):
    modules = [getattr(tff.simulation.datasets, name.split("_")[0]) for name in DATABASES]
    found = [contents(module.get_synthetic()) for module in modules]
    return [[each["spec"], list(map(len, each["clients"]))] for each in found]


def sql(tff, folder):
    datasets, path = tff.simulation.datasets, str(folder / "stackoverflow.sqlite")
    wanted = {"type": tf.TensorSpec([], tf.string), "score": tf.TensorSpec([1], tf.int32)}
    whole = datasets.SqlClientData(path)
    return [
        plain(whole.element_type_structure),
        whole.client_ids,
        [len(bytes(example.numpy())) for example in whole.create_tf_dataset_for_client("9")],
        contents(datasets.load_and_parse_sql_client_data(path, wanted, "train")),
    ]


def saved(tff, folder):
    """What the library writes, as it reads it again."""

    def dataset_of(client):
        return Dataset.from_tensor_slices(
            OrderedDict(
                z=np.array([255, len(client)], np.uint8),
                a=np.array([[0.5, -2], [3, 0]], np.float16),
                s=[client, "ü"],
            )
        )

    datasets, path = tff.simulation.datasets, str(folder / "new" / "saved.sqlite")
    datasets.save_to_sql_client_data(["bb", "a"], dataset_of, path)
    spec = dataset_of("a").element_spec
    return contents(datasets.load_and_parse_sql_client_data(path, spec, "default_split"))


def files(tff, folder):
    (folder / "users").mkdir()
    for name in ("b", "a.txt", "C"):
        (folder / "users" / name).write_text(f"{name}\nlast\n")
    kind = tff.simulation.datasets.FilePerUserClientData
    data = kind.create_from_dir(str(folder / "users"), tf.data.TextLineDataset)
    return [contents(data), in_graphs(data), plain(data.serializable_dataset_fn(tf.constant("b")))]


def transformed(tff, folder):
    def make_transform(client):
        return lambda x: {"x": 100 * x + tf.strings.length(client)}

    datasets = tff.simulation.datasets
    base = datasets.TestClientData({"bb": [1, 2], "a": [3]})
    more = datasets.TransformingClientData(
        base, make_transform, lambda x: [f"{x}-2", f"{x}-10"], lambda y: tf.strings.split(y, "-")[0]
    )
    same = datasets.TransformingClientData(base, make_transform)
    return [contents(more), in_graphs(more), contents(same)]


def mixed(tff, folder):
    datasets = tff.simulation.datasets
    a, b = (Dataset.from_tensor_slices(OrderedDict(y=y)) for y in ([1, 2, 1, 3, 1], [7] * 6))
    mixture = datasets.build_dataset_mixture(a, b, 0.5, seed=3)
    one_client = datasets.TestClientData({"a": OrderedDict(x=[1, 2, 3])})
    dealt = datasets.build_synthethic_iid_datasets(one_client, 2, shuffle_buffer_size=1).take(3)
    return list(
        map(plain, [mixture, mixture, datasets.build_single_label_dataset(a, "y", 1), dealt])
    )


def composed(tff, folder):
    """The type that results for each type of parameter, or the kind of error."""
    number = tff.FederatedType(np.int64, tff.SERVER)
    longs, floats = tff.SequenceType(np.int64), tff.SequenceType(np.float32)
    data, other = tff.FederatedType(longs, tff.CLIENTS), tff.FederatedType(floats, tff.CLIENTS)
    make = tff.tensorflow.computation(lambda n: Dataset.range(tf.cast(n, tf.int64)), np.int32)
    errors = tff.simulation.SequenceTypeNotAssignableError, tff.simulation.SequenceTypeNotFoundError
    found = []
    for parameter in [
        data,
        (other, data),
        OrderedDict(a=number, b=OrderedDict(c=number, d=[data, number])),
        (data, data),
        (number, other),
        (number, number),
        (number, longs),
        (number, tff.FederatedType((longs, longs), tff.CLIENTS)),
    ]:
        body = tff.federated_computation(lambda x: tff.federated_value(1, tff.SERVER), parameter)
        try:
            result = tff.simulation.compose_dataset_computation_with_computation(make, body)
            found.append(str(result.type_signature))
        except TypeError as error:
            found.append(type(error).__name__ if isinstance(error, errors) else "TypeError")
    return found


PROGRAMS = {
    "emnist": lambda tff, folder: standard(tff, folder, "emnist"),
    "emnist_letters": lambda tff, folder: standard(tff, folder, "emnist", only_digits=False),
    "cifar100": lambda tff, folder: standard(tff, folder, "cifar100"),
    "shakespeare": lambda tff, folder: standard(tff, folder, "shakespeare"),
    "stackoverflow": lambda tff, folder: standard(tff, folder, "stackoverflow"),
    **{f.__name__: f for f in (counts, synthetic, sql, saved, files, transformed, mixed, composed)},
}


def keep_tff_offline(tff):
    def refuse(*args, **kwargs):
        raise AssertionError("Every file must come from the cache.")

    def from_the_cache(name, origin, file_hash, **options):
        return get_file(name, f"file:///nowhere/{name}", **options)

    get_file, tf.keras.utils.get_file = tf.keras.utils.get_file, from_the_cache
    tff.simulation.datasets.download._fetch_lzma_file = refuse


def record(tff, folder):
    keep_tff_offline(tff)
    for name, (_, splits) in DATABASES.items():
        path = folder / f"{name}.sqlite"
        tff.simulation.datasets.save_to_sql_client_data(
            list(splits), lambda client, name=name: made_up(name, client), str(path), False, splits
        )
        (PACKED / f"{path.name}.lzma").write_bytes(lzma.compress(path.read_bytes()))
    fill_cache(folder)
    lines = (f'"{name}": {json.dumps(run(tff, folder))}' for name, run in PROGRAMS.items())
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    import tensorflow_federated

    with tempfile.TemporaryDirectory() as scratch:
        record(tensorflow_federated, pathlib.Path(scratch))
