"""`ClientData`: a federated data set, as client ids and a dataset for each."""

import abc
import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from fedcore import checks, structure
from fedcore.program.sources import spellings
from fedcore.runtime.sequences.numpy_datasets import NumpyDataset, has_tensorflow
from fedcore.runtime.values import columns
from fedcore.simulation.datasets.cohorts import populations, sources
from fedcore.simulation.datasets.cohorts.batching import Batching
from fedcore.simulation.datasets.row_splits import RowSplit, check_repeatable
from fedcore.simulation.datasets.storage import cells, frames, groups, indexed, tables
from fedcore.tracing.computation import Computation, PolymorphicComputation, node_of, signature_of
from fedcore.types import TensorType, tensors
from fedcore.types.arrays import Array, to_array
from fedcore.types.nests import Where

Seed: TypeAlias = int | Sequence[int] | None
# A `tf.data.Dataset`. TensorFlow is loaded only where one is made.
Dataset: TypeAlias = Any
DatasetFn: TypeAlias = Callable[[Any], Dataset]


class ClientData(abc.ABC):
    """A federated data set: client ids, and a dataset of examples for each.

    Make one with `from_arrays`, `from_dataframe`, `from_dataset` or `from_clients_and_tf_fn`. A
    subclass defines `client_ids`, `serializable_dataset_fn` and `element_type_structure`.

    Ids are treated so:

    - Integers of up to 64 bits, or strings; plain, nullable or categorical: kept as they are: `"1"`
      and `"01"` are two clients, and so are `"al"` and `"Al"`.
    - Two that differ only by outer spaces or Unicode form (NFKC): `ValueError`, in every kind of
      `ClientData` and among a partitioner's labels.
    - Floats that are whole numbers: integers. Those large enough to have been rounded (2^53 for
      float64) are refused.
    - Bytes: decoded as UTF-8.
    - `None`, NaN, `pd.NA`, masked entries, empty or blank strings: `ValueError`.
    - Strings mixed with integers; fractions, booleans, dates: refused. Convert them with
      `.astype(str)`.

    A client's dataset from data in memory is a `tf.data.Dataset` that only notes the common steps,
    so it costs microseconds to make. Its `map` and `filter` run your function once, as TensorFlow
    does, and reuse the last trace if the function asked for the same ops. A function that has
    control flow on tensors, calls `set_shape` or calls Python is traced each time, which takes
    milliseconds.

    The seeds of `datasets`, `create_tf_dataset_from_all_clients` and `train_test_client_split` are
    32-bit integers or sequences of them, and give TFF's orders and splits.
    """

    @property
    @abc.abstractmethod
    def client_ids(self) -> list[Any]:
        """The id of each client."""

    @property
    @abc.abstractmethod
    def serializable_dataset_fn(self) -> DatasetFn:
        """A function from a client's id to its dataset, which TensorFlow can trace."""

    @property
    @abc.abstractmethod
    def element_type_structure(self) -> Any:
        """The `element_spec` of every client's dataset."""

    @classmethod
    def from_arrays(cls, arrays: Any, client_ids: Any) -> "ClientData":
        """Clients that own the rows of some arrays, which are neither copied nor reordered.

        The nest may have 99 levels. As in `tf.data`, a list holds rows and not fields. A dataclass
        or structured array gives an `OrderedDict`. Rows are matched by position, never by a pandas
        index. A lazy array has the dtype that its first row is read in, and an HDF5 file may be
        closed. Rows of unequal length are padded in each batch, with zeros or empty strings.
        Columns become tensors so:

        - Numbers and booleans; plain, nullable or categorical: the same dtype: float64 stays
          float64. NaN is kept, unless the column is named as a feature, label or weight, or is a
          vector `y` in the arrays `(x, y)` or `{"x": x, "y": y}`.
        - Strings: UTF-8 `tf.string`. Numbers that are strings only because of a mark such as `?` or
          `#N/A` are refused; give such text as categories or bytes. Codes such as `007` are text.
        - A Python list: as in TensorFlow: int32 and float32, or 64 bits where the values need them.
        - An object column of numbers: int64 or float64.
        - Lists, arrays, images or Arrow's tensors in each cell: their shape, with an unknown size
          where they differ.
        - Missing integers, booleans or strings; any null of Arrow's or Polars': `ValueError`.
        - Dates, durations, other objects, mixed kinds, cells of differing ranks: refused. Convert
          or drop the column.

        Args:
            arrays: An array or tensor of any library, or a nest of dicts and tuples of them, with
                one row for each example. They must not change afterwards. Memory-mapped, HDF5 and
                other lazy arrays are read only where clients are selected. A list of rows may have
                rows of any length.
            client_ids: The owner of each row: all strings or all integers, in any order.

        Returns:
            Data whose `client_ids` are sorted. Each client has its rows in their given order.

        Raises:
            ValueError: For a missing id or value, two spellings of one id, or unequal lengths.
            TypeError: For values that cannot be ids or tensors.

        Examples:
            >>> data = tff.simulation.datasets.ClientData.from_arrays([5, 6, 7], ["bo", "al", "bo"])
            >>> print(data.client_ids, *data.as_numpy("bo"))
            ['al', 'bo'] 5 7
        """
        owners = groups.group_rows(client_ids, cells.Origin.of("client_ids", client_ids))
        return ArrayClientData(owners, tables.read_arrays(arrays, int(owners.counts.sum())))

    @classmethod
    def from_dataframe(
        cls,
        frame: Any,
        client_column: str | int,
        *,
        features: str | int | Sequence[str | int] | None = None,
        label: str | int | None = None,
        sample_weight: str | int | None = None,
    ) -> "ClientData":
        """Clients that own the rows of a data frame.

        Values are read as by `from_arrays`. Integer column names become strings, and a column with
        neither a name nor values is left out. A `Dataset` gives what indexing it gives, with its
        format, its transform and its decoded images, and is read into memory. For a random
        transform, use `from_dataset`.

        Args:
            frame: A pandas or Polars frame, an Arrow table or a Hugging Face `Dataset`. All but the
                first need the extra `arrow`.
            client_column: The column, or the level of a pandas index, with each row's owner.
            features: One column, which is taken as it is; or a list of numeric columns, which
                become one float32 vector. With a `label`, the default is all the other columns.
                A pandas index is not among them, though a file or a table has made it a column.
            label: The column to predict: numbers or booleans.
            sample_weight: The column of each row's weight in the loss.

        Returns:
            Data whose examples are `(x, y)`, as Keras takes them; `(x, y, sample_weight)`; or `x`
            without a `label`. If no column is named, each is an `OrderedDict` of all the others.

        Raises:
            ValueError: For an unknown column, or a missing or infinite number in a named one.
            TypeError: For text where numbers are needed.

        Examples:
            >>> frame = pd.DataFrame({"user": ["al", "bo"], "age": [31, 58], "bought": [0, 1]})
            >>> ClientData = tff.simulation.datasets.ClientData
            >>> data = ClientData.from_dataframe(frame, "user", label="bought")
            >>> print(data.as_data_source(batch_size=8).federated_type)
            {<float32[?,1],int64[?]>*}@CLIENTS
        """
        roles = frames.Roles(features, label, sample_weight)
        return ArrayClientData(*frames.split_frame(frame, client_column, roles))

    @classmethod
    def from_dataset(cls, dataset: Any, client_ids: Any) -> "ClientData":
        """Clients that own the rows of a map-style data set, which is read as rounds need it.

        Random transforms draw anew for each epoch of each round, and the source's seed fixes what
        they draw from the global generators of `torch`, `numpy.random` and `random`.

        Rows are read on one thread at a time, and batched as a `DataLoader` collates them. The
        first item is read a few times at the start.

        Args:
            dataset: Anything with `__len__` and `__getitem__`, such as a `torch.utils.data.Dataset`
                or Hugging Face's. An item is a tensor, a number or text, or a tuple or dict of
                those, and has the dtypes and shapes of the first. A list of numbers is one tensor.
            client_ids: The owner of each row: all strings or all integers, in any order.

        Raises:
            ValueError: For unequal lengths, or a transform that has a generator of its own. A round
                raises it for an item of another shape.
            TypeError: For an iterable-style data set, or items that cannot be tensors.

        Examples:
            >>> rows = [(np.float32([1, 2]), 0), (np.float32([3, 4]), 1)]
            >>> data = tff.simulation.datasets.ClientData.from_dataset(rows, ["al", "bo"])
            >>> print(data.as_data_source(batch_size=8).federated_type)
            {<float32[?,2],int64[?]>*}@CLIENTS
        """
        owners = groups.group_rows(client_ids, cells.Origin.of("client_ids", client_ids))
        return ArrayClientData(*indexed.read(dataset, owners))

    @classmethod
    def from_clients_and_tf_fn(
        cls, client_ids: Iterable[Any], serializable_dataset_fn: DatasetFn
    ) -> "ClientData":
        """Clients whose datasets come from a function of their id that TensorFlow can trace."""
        check_function("serializable_dataset_fn", serializable_dataset_fn)
        ids = listed_ids(client_ids)
        spec = element_spec_of("serializable_dataset_fn", serializable_dataset_fn(ids[0]))
        return _FromFunctions(ids, serializable_dataset_fn, serializable_dataset_fn, spec)

    def create_tf_dataset_for_client(self, client_id: Any) -> Dataset:
        """Returns one client's examples. An id that is not in `client_ids` raises ValueError."""
        if client_id not in self.client_ids:
            raise unknown_client(client_id)
        return _deferred(self.serializable_dataset_fn(client_id), client_id, self)

    def as_numpy(self, client_id: Any) -> NumpyDataset:
        """Returns an iterable of one client's examples as NumPy values.

        Data from arrays, a frame or a map-style data set does not load TensorFlow for this.
        """
        examples = NumpyDataset(self.create_tf_dataset_for_client(client_id))
        return columns.mark_client(examples, cells.plain_id(client_id), self)

    @functools.cached_property
    def dataset_computation(self) -> Any:
        """A computation from a client's id to its dataset.

        For array-backed data it calls back into Python, so it works only in this process.
        """
        from fedcore.tensorflow import computation

        def dataset_computation(client_id: Any) -> Any:
            return self.serializable_dataset_fn(client_id)

        traced = computation(dataset_computation, self._id_dtype())
        return _DatasetOfClient(node_of(traced), signature_of(traced))

    def datasets(self, limit_count: int | None = None, seed: Seed = None) -> Iterator[Dataset]:
        """Yields the clients' datasets in a random order, up to `limit_count` of them."""
        ids = self.client_ids
        count = None if limit_count is None else max(limit_count, 0)
        order = shuffled_positions(len(ids), seed)[:count]
        create = self.create_tf_dataset_for_client if has_tensorflow() else self.as_numpy
        return (create(ids[position]) for position in order)

    def create_tf_dataset_from_all_clients(self, seed: Seed = None) -> Dataset:
        """Returns every example: client after client, with the clients in a random order."""
        import tensorflow as tf

        from fedcore.tensorflow import specs

        ids, id_list = self.client_ids, TensorType(self._id_dtype(), [None])
        shuffled = [ids[position] for position in shuffled_positions(len(ids), seed)]
        clients = tf.data.Dataset.from_tensor_slices(
            specs.to_tensor(to_array(shuffled, id_list, Where("client_ids")))
        )
        return clients.flat_map(self.serializable_dataset_fn)

    def preprocess(self, preprocess_fn: DatasetFn) -> "ClientData":
        """Returns the same clients, with `preprocess_fn` applied to each one's dataset.

        A data source calls it once for a whole cohort, unless it reads its dataset or its length.

        What it reads from Python, or draws from NumPy, is the same for all the cohort's clients.
        """
        check_function("preprocess_fn", preprocess_fn)
        return _Preprocessed(self, preprocess_fn)

    @classmethod
    def train_test_client_split(
        cls, client_data: "ClientData", num_test_clients: int, seed: Seed = None
    ) -> tuple["ClientData", "ClientData"]:
        """Splits the clients at random into (train, test). No test client is without examples.

        Raises:
            ValueError: If no client would be left for training, or too few have examples.
        """
        wanted = checks.integer(num_test_clients, "num_test_clients", minimum=1)
        count = client_data._count()
        if wanted >= count:
            raise ValueError(
                f"num_test_clients: expected fewer than all the clients, {count}, found {wanted}."
            )
        return client_data._split(shuffled_positions(count, seed), wanted)

    def split_rows(
        self, test_fraction: float, *, shuffle: bool = True, seed: int = 0
    ) -> tuple["ClientData", "ClientData"]:
        """Splits each client's examples into (train, test). Both have all the clients.

        A client with several examples has at least one on each side; a single one is for training.
        Array-backed data stays array-backed, and shares its arrays.

        Args:
            test_fraction: The share of each client's examples to test on, to the nearest one.
            shuffle: If False, each client's last examples are the test, as for a time series.
            seed: An integer of at least 0 that fixes the split.
        """
        return self._split_rows(RowSplit.checked(test_fraction, shuffle, seed))

    def _split_rows(self, split: RowSplit) -> tuple["ClientData", "ClientData"]:
        check_repeatable(self.create_tf_dataset_for_client, self.client_ids)
        train, test = (functools.partial(split.of_dataset, is_test=side) for side in (False, True))
        return self.preprocess(train), self.preprocess(test)

    def as_data_source(
        self,
        batch_size: int | None = None,
        *,
        epochs: int = 1,
        shuffle: bool = False,
        replace: bool | None = None,
        seed: int | None = None,
        max_batches: int | None = None,
    ) -> sources.ClientDataSource:
        """Returns a source that draws cohorts of these clients, uniformly.

        A selected client has `dataset.shuffle(all of it).batch(batch_size).repeat(epochs)`. Data
        from arrays or a frame goes to the runtime with no `tf.data` object for any client.

        No batch spans two epochs. Data that is not array-backed shuffles in another order.
        `list(cohort)` gives the same results as the cohort, up to rounding, and costs some
        microseconds for each client. So does a cohort that you change in place as a list, which
        loses its `client_ids`.

        An iterator's `to_bytes` gives a few hundred bytes, with no examples. To resume, build the
        data again and call `from_bytes` on any iterator over it. The seed, `replace`, `batch_size`,
        `epochs`, `shuffle` and `max_batches` come from the bytes. Data with other client ids, or
        array-backed data with other numbers of rows, raises `ValueError`. Changed values are not
        detected.

        Args:
            batch_size: The most examples in a batch. None leaves the elements as they are.
            epochs: How many times a round goes over each client's examples, at most 10,000.
            shuffle: Whether each epoch of each round takes the examples in a new order.
            replace: Whether a client may come more than once in a cohort. By default it may.
            seed: An integer of at least 0 that fixes the cohorts and the shuffling.
            max_batches: The most elements that a client has in a round, over all its epochs.

        Examples:
            >>> data = tff.simulation.datasets.ClientData.from_arrays([5, 6, 7], ["bo", "al", "bo"])
            >>> source = data.as_data_source(batch_size=8, replace=False)
            >>> sorted(source.selection_fn(2)(round_number=1).client_ids)
            ['al', 'bo']
        """
        plan = Batching.checked(batch_size, epochs, shuffle, max_batches)
        return sources.ClientDataSource(self._as_population(), plan, replace, seed)

    def _as_population(self) -> populations.Population:
        ids = tuple(listed_ids(self.client_ids))
        create = self.create_tf_dataset_for_client
        return populations.DatasetPopulation(ids, self.element_type_structure, create)

    def _count(self) -> int:
        return len(self.client_ids)

    def _first_id(self) -> Any:
        return next(iter(self.client_ids))

    def _id_dtype(self) -> Any:
        import tensorflow as tf

        is_text = isinstance(self._first_id(), str | bytes)
        return tf.string if is_text else tf.constant(self.client_ids).dtype

    def _split(self, order: Array, wanted: int) -> tuple["ClientData", "ClientData"]:
        """Takes the test clients from the end of `order`."""
        ids = listed_ids(self.client_ids)
        train = [ids[position] for position in order]
        test: list[Any] = []
        empty: list[Any] = []
        while train and len(test) < wanted:
            client_id = train.pop()
            has_examples = any(True for _ in self.create_tf_dataset_for_client(client_id))
            (test if has_examples else empty).append(client_id)
        if len(test) < wanted:
            raise ValueError(
                f"num_test_clients: expected at least {wanted} clients with examples, "
                f"found {len(test)}."
            )
        rest = self.serializable_dataset_fn, self.create_tf_dataset_for_client
        spec = self.element_type_structure
        return _FromFunctions(train + empty, *rest, spec), _FromFunctions(test, *rest, spec)


class ArrayClientData(ClientData):
    """What `ClientData.from_arrays`, `from_dataframe` and `from_dataset` give."""

    def __init__(self, owners: groups.Groups, table: tables.Table) -> None:
        self._groups = owners
        self._table = table
        self._population = populations.ArrayPopulation(owners, table)

    @functools.cached_property
    def client_ids(self) -> list[Any]:
        return self._groups.keys.tolist()

    @property
    def element_type_structure(self) -> Any:
        if has_tensorflow():
            return self._population.datasets.element_spec
        return structure.map_structure(lambda kind: kind, self._table.example_form.example)

    @property
    def serializable_dataset_fn(self) -> DatasetFn:
        return self._population.datasets.traceable(self._position_of)

    def create_tf_dataset_for_client(self, client_id: Any) -> Dataset:
        dataset = self._population.datasets.of_client(self._position_of(client_id))
        return columns.mark_client(dataset, cells.plain_id(client_id), self._population)

    def as_numpy(self, client_id: Any) -> NumpyDataset:
        examples = NumpyDataset(self._population.recipe_of(self._position_of(client_id)))
        return columns.mark_client(examples, cells.plain_id(client_id), self._population)

    def create_tf_dataset_from_all_clients(self, seed: Seed = None) -> Dataset:
        rows = self._groups.rows(shuffled_positions(len(self._groups), seed))
        return self._population.datasets.of_many_rows(rows)

    def _position_of(self, client_id: Any) -> int:
        position = self._groups.find(cells.plain_id(client_id))
        if position is None:
            raise unknown_client(client_id)
        return position

    def _as_population(self) -> populations.Population:
        return self._population

    def _count(self) -> int:
        return len(self._groups)

    def _first_id(self) -> Any:
        return self._groups.keys[:1].item()

    def _id_dtype(self) -> Any:
        return self._groups.keys.dtype if self._groups.has_integer_keys else np.str_

    def _split_rows(self, split: RowSplit) -> tuple[ClientData, ClientData]:
        train, test = split.of_groups(self._groups)
        return ArrayClientData(train, self._table), ArrayClientData(test, self._table)

    def _split(self, order: Array, wanted: int) -> tuple[ClientData, ClientData]:
        tested = order[self._groups.counts[order] > 0][-wanted:]
        if len(tested) < wanted:
            raise checks.invalid(
                "num_test_clients", f"at least {wanted} clients with examples", len(tested)
            )
        train, test = map(self._groups.subset, (np.setdiff1d(order, tested), tested))
        return ArrayClientData(train, self._table), ArrayClientData(test, self._table)


class _FromFunctions(ClientData):
    def __init__(self, ids: list[Any], traceable: DatasetFn, create: DatasetFn, spec: Any) -> None:
        self._ids = ids
        self._known = frozenset(ids)
        self._traceable = traceable
        self._create = create
        self._spec = spec

    @property
    def client_ids(self) -> list[Any]:
        return self._ids

    @property
    def serializable_dataset_fn(self) -> DatasetFn:
        return self._traceable

    @property
    def element_type_structure(self) -> Any:
        return self._spec

    def create_tf_dataset_for_client(self, client_id: Any) -> Dataset:
        if cells.plain_id(client_id) not in self._known and client_id not in self._ids:
            raise unknown_client(client_id)
        return _deferred(self._create(client_id), client_id, self)


class _Preprocessed(ClientData):
    def __init__(self, base: ClientData, preprocess_fn: DatasetFn) -> None:
        self._base = base
        self._preprocess_fn = preprocess_fn
        example = self.create_tf_dataset_for_client(base._first_id())
        self._spec = element_spec_of("preprocess_fn", example)

    @property
    def client_ids(self) -> list[Any]:
        return self._base.client_ids

    @property
    def serializable_dataset_fn(self) -> DatasetFn:
        return lambda client_id: self._preprocess_fn(self._base.serializable_dataset_fn(client_id))

    @property
    def element_type_structure(self) -> Any:
        return self._spec

    def create_tf_dataset_for_client(self, client_id: Any) -> Dataset:
        return self._preprocess_fn(self._base.create_tf_dataset_for_client(client_id))

    def _as_population(self) -> populations.Population:
        base = self._base._as_population()
        return populations.PreprocessedPopulation(base, self._spec, self._preprocess_fn)

    def _first_id(self) -> Any:
        return self._base._first_id()

    def _id_dtype(self) -> Any:
        return self._base._id_dtype()


class _DatasetOfClient(Computation):
    """Notes whose dataset a call gives, so that a private round can tell."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        import tensorflow as tf

        dataset = super().__call__(*args, **kwargs)
        if tf.executing_eagerly() and isinstance(dataset, tf.data.Dataset):
            columns.mark_client(dataset, cells.plain_id(*args, *kwargs.values()))
        return dataset


def _deferred(dataset: Dataset, client_id: object, data: ClientData) -> Dataset:
    from fedcore.tensorflow.data import lazy

    return columns.mark_client(lazy.deferred(dataset), cells.plain_id(client_id), data)


def listed_ids(client_ids: Iterable[Any], subject: str = "client_ids") -> list[Any]:
    """At least one id, none of which comes twice, in the same spelling or another."""
    if not isinstance(client_ids, Iterable) or isinstance(client_ids, str | bytes):
        raise checks.mismatch(subject, "a list of ids", repr(client_ids))
    ids = list(client_ids)
    if not ids:
        raise checks.invalid(subject, "at least one id", "none")
    keys = ids if set(map(type, ids)) <= {str, int} else list(map(cells.plain_id, ids))
    check_distinct((key for key in keys if isinstance(key, str | int)), subject)
    spellings.check(keys, subject)
    return ids


def check_distinct(client_ids: Iterable[Any], subject: str) -> None:
    for client_id, count in collections.Counter(client_ids).most_common(1):
        if count > 1:
            raise checks.invalid(subject, "distinct ids", f"{client_id!r} {count} times")


def unknown_client(client_id: Any) -> ValueError:
    found = cells.describe(client_id)
    return ValueError(f"client_id: expected one of `client_ids`, found {found}.")


def shuffled_positions(count: int, seed: Seed) -> Array:
    """The order that TFF gives clients for this seed. NumPy never changes `RandomState`."""
    words = seed if isinstance(seed, Sequence) else [] if seed is None else [seed]
    if not all(isinstance(word, int | np.integer) and 0 <= word < 2**32 for word in words):
        raise TypeError(
            "seed: expected None, an integer from 0 to 2**32 - 1 or a sequence of them, "
            f"found {seed!r}."
        )
    return np.random.RandomState(seed).permutation(count)


def check_function(name: str, function: Any) -> None:
    if isinstance(function, Computation | PolymorphicComputation) or not callable(function):
        raise TypeError(
            f"{name}: expected a Python function or a `tf.function`, "
            f"found a {type(function).__name__}."
        )


def element_spec_of(name: str, dataset: Any) -> Any:
    if not tensors.is_tensorflow(dataset, "data.Dataset"):
        raise TypeError(
            f"{name}, result: expected a `tf.data.Dataset`, found {type(dataset).__name__}."
        )
    return dataset.element_spec
