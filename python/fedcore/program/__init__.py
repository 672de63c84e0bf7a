"""What a federated program needs around its computations: clients, checkpoints and metrics."""

from typing import TYPE_CHECKING

from fedcore._lazy import lazy_attributes
from fedcore.program.checkpoints import FileProgramStateManager
from fedcore.program.client_ids import ClientIdDataSource, ClientIdDataSourceIterator
from fedcore.program.csv_release import (
    CSVFileReleaseManager,
    CSVKeyFieldnameNotFoundError,
    CSVSaveMode,
)
from fedcore.program.data_source import FederatedDataSource, FederatedDataSourceIterator
from fedcore.program.release import (
    LoggingReleaseManager,
    MemoryReleaseManager,
    ReleasableStructure,
    ReleaseManager,
)
from fedcore.program.release_wrappers import (
    DelayedReleaseManager,
    FilteringReleaseManager,
    GroupingReleaseManager,
    NotFilterableError,
    PeriodicReleaseManager,
)
from fedcore.program.state_manager import (
    ProgramStateExistsError,
    ProgramStateManager,
    ProgramStateNotFoundError,
    ProgramStateStructure,
)
from fedcore.program.tensorboard_release import TensorBoardReleaseManager
from fedcore.program.values import materialize_value

if TYPE_CHECKING:
    from fedcore.program.datasets import DatasetDataSource, DatasetDataSourceIterator

__all__ = [
    "CSVFileReleaseManager",
    "CSVKeyFieldnameNotFoundError",
    "CSVSaveMode",
    "ClientIdDataSource",
    "ClientIdDataSourceIterator",
    "DatasetDataSource",
    "DatasetDataSourceIterator",
    "DelayedReleaseManager",
    "FederatedDataSource",
    "FederatedDataSourceIterator",
    "FileProgramStateManager",
    "FilteringReleaseManager",
    "GroupingReleaseManager",
    "LoggingReleaseManager",
    "MemoryReleaseManager",
    "NotFilterableError",
    "PeriodicReleaseManager",
    "ProgramStateExistsError",
    "ProgramStateManager",
    "ProgramStateNotFoundError",
    "ProgramStateStructure",
    "ReleasableStructure",
    "ReleaseManager",
    "TensorBoardReleaseManager",
    "materialize_value",
]
# These load TensorFlow.
_LAZY = dict.fromkeys(["DatasetDataSource", "DatasetDataSourceIterator"], f"{__name__}.datasets")
__getattr__, __dir__ = lazy_attributes(__name__, _LAZY)
