"""Federated data sets, from your own arrays, frames and functions. See docs/client-data.md."""

from typing import TYPE_CHECKING

from fedcore._lazy import lazy_attributes

if TYPE_CHECKING:
    from fedcore.simulation.datasets.client_data import ClientData
    from fedcore.simulation.datasets.partitions import (
        dirichlet_partition,
        iid_partition,
        shard_partition,
    )
    from fedcore.simulation.datasets.toy import TestClientData

__all__ = [
    "ClientData",
    "TestClientData",
    "dirichlet_partition",
    "iid_partition",
    "shard_partition",
]

__getattr__, __dir__ = lazy_attributes(
    __name__,
    {
        "ClientData": f"{__name__}.client_data",
        "TestClientData": f"{__name__}.toy",
        "dirichlet_partition": f"{__name__}.partitions",
        "iid_partition": f"{__name__}.partitions",
        "shard_partition": f"{__name__}.partitions",
    },
)
