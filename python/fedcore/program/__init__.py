"""What a federated program needs around its computations: sources of clients."""

import importlib
from typing import TYPE_CHECKING, Any

from fedcore.program.client_ids import ClientIdDataSource, ClientIdDataSourceIterator
from fedcore.program.data_source import FederatedDataSource, FederatedDataSourceIterator

if TYPE_CHECKING:
    from fedcore.program.datasets import DatasetDataSource, DatasetDataSourceIterator

__all__ = [
    "ClientIdDataSource",
    "ClientIdDataSourceIterator",
    "DatasetDataSource",
    "DatasetDataSourceIterator",
    "FederatedDataSource",
    "FederatedDataSourceIterator",
]


def __getattr__(name: str) -> Any:
    # These load TensorFlow.
    if name in ("DatasetDataSource", "DatasetDataSourceIterator"):
        return getattr(importlib.import_module("fedcore.program.datasets"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
