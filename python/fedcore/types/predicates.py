"""Questions about what a type holds."""

from collections.abc import Callable

from fedcore.types import core, tensors
from fedcore.types.core import FederatedType, SequenceType, StructType, TensorType, Type


def count(type_signature: Type, predicate: Callable[[Type], bool]) -> int:
    """How many types in `type_signature`, itself included, satisfy `predicate`."""
    return sum(bool(predicate(kind)) for kind in core.walk(type_signature))


def contains(type_signature: Type, predicate: Callable[[Type], bool]) -> bool:
    """Whether any type in `type_signature`, itself included, satisfies `predicate`."""
    return any(map(predicate, core.walk(type_signature)))


def contains_only(type_signature: Type, predicate: Callable[[Type], bool]) -> bool:
    """Whether every type in `type_signature`, itself included, satisfies `predicate`."""
    return all(map(predicate, core.walk(type_signature)))


def is_structure_of_tensors(type_spec: Type) -> bool:
    """Whether the type is made of structs and tensors alone."""
    return contains_only(type_spec, lambda kind: isinstance(kind, StructType | TensorType))


def is_tensorflow_compatible_type(type_spec: Type | None) -> bool:
    """Whether a local computation can take and return values of the type."""
    return type_spec is None or contains_only(
        type_spec, lambda kind: isinstance(kind, StructType | TensorType | SequenceType)
    )


def is_structure_of_floats(type_spec: Type) -> bool:
    """Whether the type, placed or not, holds floating-point tensors alone."""
    return _is_structure_of(type_spec, tensors.is_floating)


def is_structure_of_integers(type_spec: Type) -> bool:
    """Whether the type, placed or not, holds integer tensors alone."""
    return _is_structure_of(type_spec, tensors.is_integer)


def _is_structure_of(type_spec: Type, accepts: Callable[[tensors.DType], bool]) -> bool:
    return contains_only(
        type_spec,
        lambda kind: (
            accepts(kind.dtype)
            if isinstance(kind, TensorType)
            else isinstance(kind, StructType | FederatedType)
        ),
    )
