"""Federated data sets: your own (docs/client-data.md) and the standard ones.

A download shows its progress, and enters the cache only when it is whole. One that was cut starts
again from the beginning. Several threads or processes may download and load the same data set at
once. A database may also be put into the cache by hand, packed as `.lzma` or unpacked.

EMNIST and CIFAR-100 are read from a memory-mapped copy, which is built again if the database
changes; in a folder that cannot be written, each run builds a temporary one and warns. Shakespeare
is read into memory, and Stack Overflow a client at a time.
"""

from typing import TYPE_CHECKING

from fedcore._lazy import lazy_attributes

if TYPE_CHECKING:
    from fedcore.simulation.datasets import cifar100, emnist, shakespeare, stackoverflow
    from fedcore.simulation.datasets.client_data import ClientData
    from fedcore.simulation.datasets.file_per_user import FilePerUserClientData
    from fedcore.simulation.datasets.mixing import (
        build_dataset_mixture,
        build_single_label_dataset,
        build_synthethic_iid_datasets,
    )
    from fedcore.simulation.datasets.partitions import (
        dirichlet_partition,
        iid_partition,
        shard_partition,
    )
    from fedcore.simulation.datasets.sql.reading import (
        SqlClientData,
        load_and_parse_sql_client_data,
    )
    from fedcore.simulation.datasets.sql.saving import save_to_sql_client_data
    from fedcore.simulation.datasets.toy import TestClientData
    from fedcore.simulation.datasets.transforming import TransformingClientData

__all__ = [
    "ClientData",
    "FilePerUserClientData",
    "SqlClientData",
    "TestClientData",
    "TransformingClientData",
    "build_dataset_mixture",
    "build_single_label_dataset",
    "build_synthethic_iid_datasets",
    "cifar100",
    "dirichlet_partition",
    "emnist",
    "iid_partition",
    "load_and_parse_sql_client_data",
    "save_to_sql_client_data",
    "shakespeare",
    "shard_partition",
    "stackoverflow",
]

__getattr__, __dir__ = lazy_attributes(
    __name__,
    {
        "ClientData": f"{__name__}.client_data",
        "FilePerUserClientData": f"{__name__}.file_per_user",
        "SqlClientData": f"{__name__}.sql.reading",
        "TestClientData": f"{__name__}.toy",
        "TransformingClientData": f"{__name__}.transforming",
        "build_dataset_mixture": f"{__name__}.mixing",
        "build_single_label_dataset": f"{__name__}.mixing",
        "build_synthethic_iid_datasets": f"{__name__}.mixing",
        "cifar100": None,
        "dirichlet_partition": f"{__name__}.partitions",
        "emnist": None,
        "iid_partition": f"{__name__}.partitions",
        "load_and_parse_sql_client_data": f"{__name__}.sql.reading",
        "save_to_sql_client_data": f"{__name__}.sql.saving",
        "shakespeare": None,
        "shard_partition": f"{__name__}.partitions",
        "stackoverflow": None,
    },
)
