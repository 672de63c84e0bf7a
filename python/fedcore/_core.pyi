from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import GenericAlias
from typing import Any, Final, Generic, SupportsIndex, TypeAlias, final, overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self, TypeVar, disjoint_base

__all__ = [
    "DEBUG_BUILD",
    "IBLT_MODULUS",
    "MAX_DEPTH",
    "ROW_BITS",
    "OutOfRange",
    "RowTables",
    "Struct",
    "__version__",
    "add_by_key",
    "bounded_sum",
    "checked_sum",
    "client_rows",
    "cut_runs",
    "draw_each",
    "draw_in_turn",
    "draw_indices",
    "draw_keyed",
    "draw_poisson",
    "find_differences",
    "find_leaves",
    "flatten",
    "flatten_with_path",
    "format_path",
    "from_container",
    "group_by_shapes",
    "has_field",
    "iblt_cell_width",
    "iblt_encode",
    "iblt_peel",
    "is_same_structure",
    "iter_elements",
    "live_layouts",
    "map_leaves",
    "measure_distance",
    "modular_sum",
    "name_list",
    "name_list_with_nones",
    "name_to_index_map",
    "pack_sequence_as",
    "plan_turns",
    "register_container",
    "registered",
    "restore_struct",
    "shuffle_each",
    "take_items",
    "tally_words",
    "to_elements",
    "to_odict",
    "to_odict_or_tuple",
    "uniform_arrays",
    "update_struct",
    "validate",
]

__version__: Final[str]
DEBUG_BUILD: Final[bool]

# Structures

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True, default=Any)

MAX_DEPTH: Final[int]

@disjoint_base
class Struct(Generic[_T_co]):
    def __init__(self, elements: Iterable[tuple[str | None, _T_co]]) -> None: ...
    @classmethod
    def named(cls, /, **kwargs: Any) -> Self: ...
    @classmethod
    def unnamed(cls, /, *args: Any) -> Self: ...
    @classmethod
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    def _asdict(self, recursive: bool = False) -> OrderedDict[str, Any]: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[_T_co]: ...
    def __dir__(self) -> list[str]: ...
    @overload
    def __getitem__(self, key: SupportsIndex | str, /) -> _T_co: ...
    @overload
    def __getitem__(self, key: slice, /) -> tuple[_T_co, ...]: ...
    def __getattribute__(self, name: str, /) -> _T_co: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...
    def __copy__(self) -> Self: ...
    def __deepcopy__(self, memo: dict[int, Any]) -> Self: ...

def find_differences(
    a: object,
    b: object,
    limit: int,
    check_leaves: bool,
) -> list[tuple[tuple[Hashable, ...], str, str, str]]: ...
def find_leaves(nest: object) -> list[tuple[tuple[Hashable, ...], Any]]: ...
def flatten(struct: object) -> list[Any]: ...
def flatten_with_path(struct: object) -> list[tuple[tuple[Hashable, ...], Any]]: ...
def format_path(path: tuple[object, ...]) -> str: ...
def from_container(value: object, recursive: bool = False) -> Struct: ...
def has_field(structure: Struct, field: str | None) -> bool: ...
def is_same_structure(a: Struct, b: Struct) -> bool: ...
def iter_elements(struct: Struct[_T]) -> Iterator[tuple[str | None, _T]]: ...
def live_layouts() -> int: ...
def map_leaves(function: Callable[..., object], first: object, *others: object) -> Any: ...
def measure_distance(
    a: tuple[str, Any], b: tuple[str, Any], relative: float, absolute: float
) -> tuple[int, float, list[bool], list[bool]]: ...
def name_list(struct: Struct) -> list[str]: ...
def name_list_with_nones(struct: Struct) -> list[str | None]: ...
def name_to_index_map(structure: Struct) -> dict[str, int]: ...
def pack_sequence_as(structure: object, flat_sequence: Sequence[object]) -> Any: ...
def register_container(
    class_: type, to_fields: Callable[[Any], Any], from_fields: Callable[[Any], Any], /
) -> None: ...
def registered(class_: type, /) -> tuple[Callable[[Any], Any], Callable[[Any], Any]] | None: ...
def restore_struct(version: int, codes: list[int], items: list[Any]) -> Struct: ...
def to_elements(struct: Struct[_T]) -> list[tuple[str | None, _T]]: ...
def to_odict(struct: Struct, recursive: bool = False) -> OrderedDict[str, Any]: ...
def to_odict_or_tuple(
    struct: Struct, recursive: bool = True
) -> OrderedDict[str, Any] | tuple[Any, ...]: ...
def update_struct(structure: _T, **kwargs: object) -> _T: ...
def validate(
    reference: object,
    candidates: Iterable[object],
    are_held: bool,
    any_float: bool,
    wishes: tuple[bool, bool, bool, int] | None,
) -> dict[str, Any]: ...

# Sums and sampling

class OutOfRange(Exception): ...

def bounded_sum(
    values: object, max_input: int, convert: Callable[[object, int | None], NDArray[Any]]
) -> NDArray[Any]: ...
def checked_sum(
    values: object, convert: Callable[[object, int | None], NDArray[Any]]
) -> NDArray[Any]: ...
def modular_sum(
    values: object, modulus: int, convert: Callable[[object, int | None], NDArray[Any]]
) -> NDArray[Any]: ...
def uniform_arrays(items: list[Any]) -> bool: ...
def draw_indices(key: bytes, population: int, k: int, replace: bool) -> NDArray[np.uint64]: ...
def draw_in_turn(
    key: bytes, population: int, k: int, separation: int, round: int
) -> NDArray[np.uint64]: ...
def draw_each(key: bytes, population: int, rate: float) -> NDArray[np.uint64]: ...
def take_items(items: tuple[Any, ...], indices: NDArray[np.uint64]) -> list[Any]: ...

# Rows

ROW_BITS: Final[int]
_Indices: TypeAlias = NDArray[np.int64]
_Runs: TypeAlias = tuple[_Indices, _Indices, _Indices | None]

def shuffle_each(items: _Indices, settings: _Indices) -> None: ...
def client_rows(
    population: _Runs,
    clients: _Indices,
    most: int,
    streams: NDArray[np.uint64] | None,
    out: _Indices,
) -> None: ...
def cut_runs(firsts: _Indices, counts: _Indices, sizes: _Indices) -> list[_Indices]: ...
def group_by_shapes(elements: _Runs, shapes: _Indices) -> list[_Indices]: ...
def plan_turns(elements: _Runs, shapes: _Indices, clients: _Indices) -> list[_Indices]: ...

@final
class RowTables:
    @staticmethod
    def of(tables: Sequence[object]) -> RowTables | None: ...
    def take_runs(
        self,
        width: int,
        order: _Indices | None,
        starts: _Indices,
        stops: _Indices | None,
        out: NDArray[np.uint8],
    ) -> None: ...

def add_by_key(
    keys: NDArray[Any], rows: NDArray[Any], width: int, totals: NDArray[Any]
) -> int | None: ...
def draw_keyed(distribution: str, streams: NDArray[np.uint64], out: NDArray[np.uint32]) -> None: ...
def draw_poisson(stream: Sequence[int], rate: float, out: NDArray[np.int64]) -> None: ...

# Words and their tables

IBLT_MODULUS: Final[int]

def tally_words(
    words: Sequence[bytes], ends: NDArray[np.int64], max_bytes: int, first: int, top: int
) -> tuple[list[bytes], NDArray[np.int64], NDArray[np.int64]]: ...
def iblt_cell_width(max_bytes: int) -> int: ...
def iblt_encode(
    dimensions: tuple[int, int, int, int, int],
    keys: Sequence[bytes],
    values: NDArray[np.int64],
    ends: NDArray[np.int64],
    sketches: NDArray[np.int64],
    sums: NDArray[np.int64],
) -> None: ...
def iblt_peel(
    dimensions: tuple[int, int, int, int, int], sketch: NDArray[np.int64], sums: NDArray[np.int64]
) -> tuple[list[bytes], NDArray[np.int64], NDArray[np.int64], int]: ...
