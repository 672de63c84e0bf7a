"""TensorFlow Federated's programming model on a Rust core: `import fedcore as tff`."""

import importlib
from typing import TYPE_CHECKING

from fedcore import _forking as _forking
from fedcore import _providers
from fedcore._lazy import lazy_attributes

if TYPE_CHECKING:
    from fedcore import aggregators as aggregators
    from fedcore import analytics as analytics
    from fedcore import backends as backends
    from fedcore import framework as framework
    from fedcore import jax as jax
    from fedcore import kernels as kernels
    from fedcore import learning as learning
    from fedcore import privacy as privacy
    from fedcore import program as program
    from fedcore import simulation as simulation
    from fedcore import structure as structure
    from fedcore import templates as templates
    from fedcore import tensorflow as tensorflow
    from fedcore import test as test
    from fedcore import torch as torch
    from fedcore import types as types
    from fedcore.backends.explaining import explain as explain
    from fedcore.runtime.language import Datasets
    from fedcore.tracing.computation import Computation as Computation
    from fedcore.tracing.computation import TypedObject as TypedObject
    from fedcore.tracing.context import SyncContext
    from fedcore.tracing.federated import federated_computation as federated_computation
    from fedcore.tracing.intrinsics import federated_aggregate as federated_aggregate
    from fedcore.tracing.intrinsics import federated_broadcast as federated_broadcast
    from fedcore.tracing.intrinsics import federated_eval as federated_eval
    from fedcore.tracing.intrinsics import federated_map as federated_map
    from fedcore.tracing.intrinsics import federated_max as federated_max
    from fedcore.tracing.intrinsics import federated_mean as federated_mean
    from fedcore.tracing.intrinsics import federated_min as federated_min
    from fedcore.tracing.intrinsics import federated_secure_select as federated_secure_select
    from fedcore.tracing.intrinsics import federated_secure_sum as federated_secure_sum
    from fedcore.tracing.intrinsics import (
        federated_secure_sum_bitwidth as federated_secure_sum_bitwidth,
    )
    from fedcore.tracing.intrinsics import federated_select as federated_select
    from fedcore.tracing.intrinsics import federated_sum as federated_sum
    from fedcore.tracing.intrinsics import federated_sum_by_key as federated_sum_by_key
    from fedcore.tracing.intrinsics import federated_value as federated_value
    from fedcore.tracing.intrinsics import federated_zip as federated_zip
    from fedcore.tracing.intrinsics import sequence_map as sequence_map
    from fedcore.tracing.intrinsics import sequence_reduce as sequence_reduce
    from fedcore.tracing.intrinsics import sequence_sum as sequence_sum
    from fedcore.tracing.values import Value as Value
    from fedcore.tracing.values import to_value as to_value
    from fedcore.types import CLIENTS as CLIENTS
    from fedcore.types import SERVER as SERVER
    from fedcore.types import FederatedType as FederatedType
    from fedcore.types import FunctionType as FunctionType
    from fedcore.types import SequenceType as SequenceType
    from fedcore.types import StructType as StructType
    from fedcore.types import StructWithPythonType as StructWithPythonType
    from fedcore.types import TensorType as TensorType
    from fedcore.types import Type as Type
    from fedcore.types import to_type as to_type

_NAMES = {
    None: """
        aggregators analytics backends framework jax kernels learning privacy program
        simulation structure templates tensorflow test torch types
    """,
    "fedcore.tracing.intrinsics": """
        federated_aggregate federated_broadcast federated_eval federated_map federated_max
        federated_mean federated_min federated_secure_select federated_secure_sum
        federated_secure_sum_bitwidth federated_select federated_sum federated_sum_by_key
        federated_value federated_zip sequence_map sequence_reduce sequence_sum
    """,
    "fedcore.tracing.federated": "federated_computation",
    "fedcore.tracing.values": "Value to_value",
    "fedcore.tracing.computation": "Computation TypedObject",
    "fedcore.types": """
        CLIENTS SERVER FederatedType FunctionType SequenceType StructType StructWithPythonType
        TensorType Type to_type
    """,
    "fedcore.backends.explaining": "explain",
}
_SOURCES = {name: module for module, names in _NAMES.items() for name in names.split()}
_SOURCES["__version__"] = "fedcore._core"

__all__ = [name for name in _SOURCES if not name.startswith("_")]
__getattr__, __dir__ = lazy_attributes(__name__, _SOURCES)


def _default_context() -> "SyncContext":
    from fedcore.backends import native

    return native.local_context()


def _datasets() -> "Datasets":
    from fedcore.tensorflow import datasets

    return datasets


_providers.default_context, _providers.datasets = _default_context, _datasets
_providers.tensorflow = lambda: importlib.import_module("fedcore.tensorflow.for_users_code")
