"""`ClientData` whose clients are changed copies of others."""

from collections.abc import Callable, Iterable
from typing import Any

from fedcore import checks
from fedcore.simulation.datasets import client_data
from fedcore.simulation.datasets.client_data import ClientData, Dataset, DatasetFn
from fedcore.simulation.datasets.storage import cells


class TransformingClientData(ClientData):
    """Maps each client's examples by a function of its own, and may make several clients of one.

    Args:
        base_client_data: The clients to start from.
        make_transform_fn: From a new client's id to the function that maps each of its examples.
        expand_client_id: From a base client's id to the ids of the clients that are made of it.
            By default the ids stay as they are. `client_ids` is sorted either way.
        reduce_client_id: From a new id back to the base client's; needed with `expand_client_id`.
            It and `make_transform_fn` get the id as a tensor wherever TensorFlow traces them.
    """

    def __init__(
        self,
        base_client_data: ClientData,
        make_transform_fn: Callable[[Any], Callable[..., Any]],
        expand_client_id: Callable[[Any], Iterable[Any]] | None = None,
        reduce_client_id: Callable[[Any], Any] | None = None,
    ) -> None:
        checks.instance(base_client_data, ClientData, "base_client_data")
        checks.function(make_transform_fn, "make_transform_fn")
        if (expand_client_id is None) != (reduce_client_id is None):
            raise checks.invalid("expand_client_id and reduce_client_id", "both or neither", "one")
        ids = client_data.listed_ids(base_client_data.client_ids, "base_client_data")
        if expand_client_id is not None:
            checks.function(reduce_client_id, "reduce_client_id")
            ids = _expanded(ids, expand_client_id)
        self._base = base_client_data
        self._make_transform = make_transform_fn
        self._reduce = reduce_client_id
        self._ids = sorted(ids)
        self._known = {cells.plain_id(client_id): client_id for client_id in ids}
        self._spec = self.create_tf_dataset_for_client(self._ids[0]).element_spec

    @property
    def client_ids(self) -> list[Any]:
        return self._ids

    @property
    def element_type_structure(self) -> Any:
        return self._spec

    @property
    def serializable_dataset_fn(self) -> DatasetFn:
        def dataset_of(client_id: Any) -> Dataset:
            base_id = client_id if self._reduce is None else self._reduce(client_id)
            return self._transformed(self._base.serializable_dataset_fn(base_id), client_id)

        return dataset_of

    def create_tf_dataset_for_client(self, client_id: Any) -> Dataset:
        try:
            client_id = self._known[cells.plain_id(client_id)]
        except KeyError:
            raise client_data.unknown_client(client_id) from None
        base_id = client_id if self._reduce is None else cells.plain_id(self._reduce(client_id))
        return self._transformed(self._base.create_tf_dataset_for_client(base_id), client_id)

    def _transformed(self, dataset: Dataset, client_id: Any) -> Dataset:
        transform = self._make_transform(client_id)
        checks.function(transform, "make_transform_fn, result")
        return dataset.map(transform)


def _expanded(base_ids: list[Any], expand: Callable[[Any], Iterable[Any]]) -> list[Any]:
    checks.function(expand, "expand_client_id")
    ids: list[Any] = []
    for base_id in base_ids:
        made = expand(base_id)
        if not isinstance(made, Iterable) or isinstance(made, str | bytes):
            subject = f"expand_client_id, client {base_id!r}"
            raise checks.mismatch(subject, "a list of ids", checks.brief(made))
        ids += map(cells.plain_id, made)
    return client_data.listed_ids(ids, "expand_client_id")
