"""Small federated data sets, written out by hand."""

import copy
import functools
from collections.abc import Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.runtime.sequences.forms import Form
from fedcore.runtime.sequences.recipes import Recipe, Recipes
from fedcore.runtime.sequences.tensors import Tensors
from fedcore.runtime.values import columns
from fedcore.simulation.datasets import client_data
from fedcore.simulation.datasets.client_data import ClientData, DatasetFn
from fedcore.simulation.datasets.cohorts import populations
from fedcore.tensorflow.data import lazy, parsing
from fedcore.tensorflow.data.lazy import LazyDataset


class TestClientData(ClientData):
    """A toy `ClientData`, whose traced functions hold every client's examples.

    Args:
        tensor_slices_dict: For each client's id, what `tf.data.Dataset.from_tensor_slices` takes:
            all lists, all plain tuples or all dicts, of Python or NumPy values. It is copied.
    """

    # pytest would collect the class for its name.
    __test__ = False

    def __init__(self, tensor_slices_dict: dict[Any, Any]) -> None:
        _check(tensor_slices_dict)
        self._slices = copy.deepcopy(tensor_slices_dict)
        self._sources: dict[Any, Recipe | None] = {}
        self._forms: dict[Hashable, Form] = {}
        self._spec = self.create_tf_dataset_for_client(self._first_id()).element_spec

    @property
    def client_ids(self) -> list[Any]:
        return list(self._slices)

    @property
    def element_type_structure(self) -> Any:
        return self._spec

    @functools.cached_property
    def serializable_dataset_fn(self) -> DatasetFn:
        @tf.function(autograph=False)
        def dataset_of(client_id: Any) -> Any:
            matches = tf.equal(client_id, self.client_ids)
            tf.Assert(
                tf.reduce_any(matches),
                ["client_id: expected one of `client_ids`, found", client_id],
            )
            datasets = [tf.data.Dataset.from_tensor_slices(x) for x in self._slices.values()]
            first, *others = map(tf.data.DatasetSpec.from_value, datasets)
            # Clients may differ in the shapes of their examples.
            common = first.most_specific_common_supertype(others)
            if common is None:
                found = sorted({str(dataset.element_spec) for dataset in datasets})
                raise TypeError(
                    f"tensor_slices_dict: expected one element type for all clients, found {found}."
                )
            variants = tf.stack([tf.data.experimental.to_variant(x) for x in datasets])
            chosen = tf.gather(variants, tf.argmax(matches))
            return tf.data.experimental.from_variant(chosen, common.element_spec)

        return dataset_of

    def create_tf_dataset_for_client(self, client_id: Any) -> tf.data.Dataset:
        """Returns one client's examples. As in TFF, an unknown id raises KeyError."""
        if client_id not in self._slices:
            raise KeyError(*client_data.unknown_client(client_id).args)
        if not self._slices[client_id]:
            raise ValueError(
                f"tensor_slices_dict, client {client_id!r}: expected examples, found none."
            )
        slices = self._slices[client_id]
        if tf.executing_eagerly() and client_id not in self._sources:
            self._sources[client_id] = self._source_of(slices)
        source = self._sources[client_id] if tf.executing_eagerly() else None
        made = tf.data.Dataset.from_tensor_slices(slices) if source is None else LazyDataset(source)
        return columns.mark_client(made, client_id, self)

    def _as_population(self) -> populations.Population:
        # A subclass may make its datasets in its own way.
        is_plain = type(self) is TestClientData and all(self._slices.values())
        create, recipes = self.create_tf_dataset_for_client, self._recipes if is_plain else None
        ids = tuple(client_data.listed_ids(self.client_ids))
        return populations.DatasetPopulation(ids, self._spec, create, recipes)

    @functools.cached_property
    def _recipes(self) -> Recipes | None:
        """All the clients' rows, if they are alike."""
        each: Any = [lazy.recipe_of(self.create_tf_dataset_for_client(x)) for x in self._slices]
        return Recipes.of(each) if all(each) and len({x.chain for x in each}) == 1 else None

    def _source_of(self, slices: Any) -> Recipe | None:
        """TensorFlow reads the first client of each layout, and the others need only be alike."""
        layout = _layout(slices)
        if (form := self._forms.get(layout)) is not None:
            return Recipe.of_rows(form, [Tensors([x]) for x in tf.nest.flatten(slices)])
        source = parsing.source_of(tf.data.Dataset.from_tensor_slices(slices))
        if source is not None and layout is not None:
            self._forms[layout] = source.form
        return source


def _layout(slices: Any) -> Hashable:
    """All that decides the element type of a dict or tuple of numeric arrays; else None."""
    if isinstance(slices, list):
        return None
    fields = list(slices.items() if isinstance(slices, dict) else enumerate(slices))
    if not all(type(x) is np.ndarray and x.dtype.kind in "biufc" and x.ndim for _, x in fields):
        return None
    if len({len(x) for _, x in fields}) > 1 or not all(x.dtype.isnative for _, x in fields):
        return None
    return type(slices), *((name, x.dtype, x.shape[1:]) for name, x in fields)


def _check(clients: Any) -> None:
    if not isinstance(clients, dict):
        raise TypeError(f"tensor_slices_dict: expected a dict, found {type(clients).__name__}.")
    if not clients:
        raise ValueError("tensor_slices_dict: expected at least one client, found none.")
    client_data.listed_ids(clients, "tensor_slices_dict")
    first = type(next(iter(clients.values())))
    for client_id, slices in clients.items():
        subject, found = f"tensor_slices_dict[{client_id!r}]", type(slices).__name__
        if not isinstance(slices, list | tuple | dict) or hasattr(slices, "_fields"):
            raise TypeError(f"{subject}: expected a list, a plain tuple or a dict, found {found}.")
        if not isinstance(slices, first):
            raise TypeError(
                f"{subject}: expected a {first.__name__}, like the first, found {found}."
            )
        if any(map(tf.is_tensor, tf.nest.flatten(slices))):
            raise TypeError(f"{subject}: expected Python or NumPy values, found a tensor.")
