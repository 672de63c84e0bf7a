"""What lower layers need from higher ones, which `fedcore/__init__.py` fills in.

Each is a function that imports its module when it is first called.
"""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedcore.runtime.language import Datasets
    from fedcore.tracing.context import SyncContext

default_context: Callable[[], "SyncContext"]
datasets: Callable[[], "Datasets"]
# `fedcore.tensorflow.for_users_code`
tensorflow: Callable[[], ModuleType]
