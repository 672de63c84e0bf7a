"""All that the runtime knows of a local language, such as TensorFlow or JAX."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from fedcore.types import SequenceType, Type
from fedcore.types.nests import Where

if TYPE_CHECKING:
    from fedcore.runtime.plan.scheduling import Pass
    from fedcore.runtime.plan.steps import Block, Slot
    from fedcore.runtime.sequences.chains import Link
    from fedcore.runtime.sequences.column import Draws, Record
    from fedcore.runtime.sequences.forms import Form
    from fedcore.runtime.sequences.recipes import Recipe
    from fedcore.runtime.values.columns import Column
    from fedcore.runtime.workers import Stopper
    from fedcore.types.arrays import Array

# One tensor or sequence: a NumPy array, or a language's own object for it.
Buffer: TypeAlias = Any
# The buffer of each single slot, and the column of each slot at the clients.
Values: TypeAlias = Mapping["Slot", Any]
# From leaves to a list of leaves.
Body: TypeAlias = Callable[..., list[Buffer]]


class Function(abc.ABC):
    """A traced function from one buffer for each of `parameters` to a list of buffers."""

    name: str
    parameters: tuple[Type, ...]
    language: Language

    # Whether equal arguments always give equal results. Then clients that share them run it once.
    is_pure: bool = False

    def moved_to(self, language: Language) -> Function:
        """The same function in that language if it is a formula, and otherwise itself."""
        return self

    @abc.abstractmethod
    def run(self, arguments: Sequence[Buffer], client: int | None = None) -> list[Buffer]:
        """Runs it once, on any language's buffers. An error names `client`."""


class CompiledPass(abc.ABC):
    """A pass over the clients, with whatever has been compiled for it."""

    def __init__(self, step: Pass) -> None:
        self.step = step

    @abc.abstractmethod
    def run(self, values: Values, clients: range, threads: int) -> list[Any]:
        """The state of each reduction after all `clients`, which it takes chunk by chunk."""

    @abc.abstractmethod
    def describe(self, values: Values, clients: int | None) -> Iterator[str]:
        """Lines for `explain` on the path that the pass's maps take."""

    @property
    def is_looped(self) -> bool:
        """Whether it does enough for each client that handing some to another worker can pay."""
        return False


class CompiledFold(Protocol):
    """A block whose outputs are its first parameters for the next client."""

    def fold(
        self,
        state: Sequence[Buffer],
        members: Sequence[Column],
        shared: Sequence[Buffer],
        clients: range,
        stopper: Stopper,
    ) -> list[Buffer]: ...

    def describe(self, members: Sequence[Column | None]) -> Iterator[str]: ...


class Language(abc.ABC):
    """Whatever runs for long must end when its `Stopper` is stopped."""

    name: str

    @abc.abstractmethod
    def from_formula(
        self, name: str, body: Body, parameters: Sequence[Type], is_pure: bool
    ) -> Function:
        """Code that is written with `xp`, as a function that fuses with this language's maps."""

    @abc.abstractmethod
    def hold(self, value: Buffer) -> Buffer:
        """`value` as this language's own buffer."""

    @abc.abstractmethod
    def compile_pass(self, step: Pass) -> CompiledPass: ...

    def compile_fold(self, block: Block) -> CompiledFold | None:
        """None has the runtime call the block for one client after another."""
        return None


class Datasets(Protocol):
    """The language whose objects sequences are. The runtime asks for it when it meets one."""

    language: Language

    def read(
        self,
        members: Sequence[Any],
        kind: SequenceType,
        place: Callable[[int], Where],
        read_listed: Callable[[int], Buffer],
    ) -> Column:
        """The column of users' datasets. `read_listed` reads a client that has none."""

    def column(self, kind: SequenceType, buffers: Sequence[Buffer]) -> Column: ...

    def buffer_of(self, one: Column) -> Buffer:
        """For the item of a column that is in no language."""

    def build(self, recipe: Recipe, words: Mapping[Any, Array], place: int) -> Buffer:
        """For one with the language's own steps, at that place in a call's cohort."""

    def draws(self, functions: Sequence[Any], has_seeds: bool) -> Draws:
        """New ones, for the functions of maps and filters, and for datasets with seeded ops."""

    def followed(self, given: Sequence[Record], compiles: bool) -> list[Recipe]:
        """Recipes of the same elements. Raises `CannotPackError`."""

    def conversion(self, form: Form, kind: SequenceType, where: Where) -> Sequence[Link]: ...

    def elements(self, buffer: Buffer, kind: SequenceType) -> Iterator[list[Array]]:
        """One pass, with each element's tensors in a dataset's order."""

    def to_dataset(self, buffer: Buffer, kind: SequenceType) -> object: ...

    def reorder(self, given: SequenceType, wanted: SequenceType) -> Function: ...

    def narrow(self, given: Sequence[Type], wanted: Sequence[Type]) -> Function: ...

    # After their own operands, the functions of these take what the block has captured.

    def map_elements(self, given: SequenceType, wanted: SequenceType, block: Block) -> Function: ...

    def select(self, keys: Type, wanted: SequenceType, block: Block) -> Function: ...

    def reduce_elements(
        self, given: SequenceType, zero: Sequence[Type], block: Block
    ) -> Function: ...

    def sum_elements(self, given: SequenceType) -> Function: ...

    def advice(self, cohort: Sequence[Any]) -> Iterator[str]:
        """Lines for `explain` on what making these clients' datasets has cost."""

    def mark_of(self, dataset: object, mark: str) -> object:
        """That attribute of the dataset, or of the nearest that it was made from; or None."""
