"""The types of federated programs. Nothing here loads TensorFlow."""

from fedcore._lazy import explain_missing_names
from fedcore.types.conversions import (
    structure_from_tensor_type_tree,
    tensorflow_to_type,
    type_to_py_container,
    type_to_tf_tensor_specs,
)
from fedcore.types.core import (
    MAX_DEPTH,
    FederatedType,
    FunctionType,
    PlacementType,
    SequenceType,
    StructType,
    StructWithPythonType,
    TensorType,
    Type,
    to_type,
)
from fedcore.types.errors import (
    TypeNotAssignableError,
    TypesNotEquivalentError,
    TypesNotIdenticalError,
)
from fedcore.types.placements import CLIENTS, SERVER
from fedcore.types.predicates import (
    contains,
    contains_only,
    count,
    is_structure_of_floats,
    is_structure_of_integers,
    is_structure_of_tensors,
    is_tensorflow_compatible_type,
)
from fedcore.types.tensors import ArrayShape, is_shape_fully_defined, num_elements_in_shape

__all__ = [
    "CLIENTS",
    "MAX_DEPTH",
    "SERVER",
    "ArrayShape",
    "FederatedType",
    "FunctionType",
    "PlacementType",
    "SequenceType",
    "StructType",
    "StructWithPythonType",
    "TensorType",
    "Type",
    "TypeNotAssignableError",
    "TypesNotEquivalentError",
    "TypesNotIdenticalError",
    "contains",
    "contains_only",
    "count",
    "is_shape_fully_defined",
    "is_structure_of_floats",
    "is_structure_of_integers",
    "is_structure_of_tensors",
    "is_tensorflow_compatible_type",
    "num_elements_in_shape",
    "structure_from_tensor_type_tree",
    "tensorflow_to_type",
    "to_type",
    "type_to_py_container",
    "type_to_tf_tensor_specs",
]
explain_missing_names(__name__)
