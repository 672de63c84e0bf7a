"""The splits of a standard data set, as `ClientData`."""

import collections
from pathlib import Path

import numpy as np
import tensorflow as tf

from fedcore import checks
from fedcore.simulation.datasets.client_data import ArrayClientData, ClientData
from fedcore.simulation.datasets.sql import examples, reading
from fedcore.simulation.datasets.sql.database import Split
from fedcore.simulation.datasets.standard import copies
from fedcore.simulation.datasets.storage.groups import Groups
from fedcore.simulation.datasets.storage.tables import Table
from fedcore.types.arrays import Array


class _StandardClientData(ArrayClientData):
    def _split(self, order: Array, wanted: int) -> tuple[ClientData, ClientData]:
        # Some clients have no examples, and programs rely on TFF's order of the ids.
        return ClientData._split(self, order, wanted)


def as_arrays(path: Path, name: str, fields: examples.Fields) -> ClientData:
    split = Split(path, name)
    _check_has_clients(split)
    # Strings cannot be mapped.
    has_text = any(spec.dtype == tf.string for spec in fields.values())
    rows = copies.in_memory(split, fields) if has_text else copies.mapped(split, fields)
    order = np.argsort(rows.owners, kind="stable")
    bounds = np.searchsorted(rows.owners[order], np.arange(len(rows.client_ids) + 1))
    groups = Groups(np.array(rows.client_ids, object), bounds[:-1], np.diff(bounds), order)
    table = Table.of(collections.OrderedDict(zip(fields, rows.fields, strict=True)))
    return _StandardClientData(groups, table)


def by_client(path: Path, name: str, fields: examples.Fields) -> ClientData:
    _check_has_clients(Split(path, name))
    return reading.load_and_parse_sql_client_data(path, fields, name)


def _check_has_clients(split: Split) -> None:
    split.check()
    if split.name not in split.split_names():
        advice = "Delete the file to have it downloaded again."
        raise checks.invalid(split.path, f"clients in the split {split.name!r}", "none", advice)
