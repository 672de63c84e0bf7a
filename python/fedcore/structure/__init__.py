"""`Struct`, and functions on nests of Structs and Python's containers.

The containers are Structs, mappings, lists, tuples, namedtuples, attrs and dataclass instances,
other sequences that are not text or bytes, mapping views and registered classes. Everything else
is a leaf. A nest that contains itself, or has more than 4,000,000 levels, raises `ValueError`.
"""

from collections.abc import Callable
from typing import Any

from fedcore import _core, checks
from fedcore._core import Struct, update_struct
from fedcore._lazy import explain_missing_names
from fedcore.structure.comparison import compare
from fedcore.structure.differences import (
    Difference,
    StructureError,
    assert_same_structure,
    diff,
    require_same,
)
from fedcore.structure.files.checkpoint import Checkpoint, open_checkpoint
from fedcore.structure.pytrees import register_container, register_struct_with_jax
from fedcore.structure.reports import (
    Comparison,
    DifferenceGroup,
    Skipped,
    ValidationReport,
    ValueDifference,
)
from fedcore.structure.struct_types import also_for_types
from fedcore.structure.validation import validate

__all__ = [
    "Checkpoint",
    "Comparison",
    "Difference",
    "DifferenceGroup",
    "Skipped",
    "Struct",
    "StructureError",
    "ValidationReport",
    "ValueDifference",
    "assert_same_structure",
    "compare",
    "diff",
    "flatten",
    "flatten_with_path",
    "from_container",
    "has_field",
    "is_same_structure",
    "iter_elements",
    "map_structure",
    "name_list",
    "name_list_with_nones",
    "name_to_index_map",
    "open_checkpoint",
    "pack_sequence_as",
    "register_container",
    "register_struct_with_jax",
    "to_elements",
    "to_odict",
    "to_odict_or_tuple",
    "update_struct",
    "validate",
]
explain_missing_names(__name__)

flatten = also_for_types(_core.flatten)
flatten_with_path = also_for_types(_core.flatten_with_path)
is_same_structure = also_for_types(_core.is_same_structure)
pack_sequence_as = also_for_types(_core.pack_sequence_as)
to_odict_or_tuple = also_for_types(_core.to_odict_or_tuple)
from_container = also_for_types(_core.from_container, deep=False)
has_field = also_for_types(_core.has_field, deep=False)
iter_elements = also_for_types(_core.iter_elements, deep=False)
name_list = also_for_types(_core.name_list, deep=False)
name_list_with_nones = also_for_types(_core.name_list_with_nones, deep=False)
name_to_index_map = also_for_types(_core.name_to_index_map, deep=False)
to_elements = also_for_types(_core.to_elements, deep=False)
to_odict = also_for_types(_core.to_odict, deep=False)


@also_for_types
def map_structure(fn: Callable[..., object], *structures: object) -> Any:
    """Returns a nest like the first, holding `fn` of the nests' leaves at each place.

    Raises `StructureError`, before any call of `fn`, if the nests differ in structure.
    """
    if not structures:
        raise ValueError("structures: expected at least one nest, found none.")
    checks.function(fn, "fn")
    for index, other in enumerate(structures[1:], 1):
        require_same(f"`structures[0]` and `structures[{index}]`", structures[0], other)
    return _core.map_leaves(fn, *structures)
