"""The errors that the `check_*` methods of types raise."""

from typing import Any


class _MismatchError(TypeError):
    _relation: str

    def __str__(self) -> str:
        first, second = self.args
        # Types that differ only in their containers print alike.
        show = repr if str(first) == str(second) else str
        return f"The type {show(first)} is not {self._relation} {show(second)}."


class TypeNotAssignableError(_MismatchError):
    """A value of `source_type` cannot stand where `target_type` is expected."""

    _relation = "assignable to"

    def __init__(self, source_type: Any, target_type: Any) -> None:
        super().__init__(source_type, target_type)
        self.source_type, self.target_type = source_type, target_type


class _PairError(_MismatchError):
    def __init__(self, first_type: Any, second_type: Any) -> None:
        super().__init__(first_type, second_type)
        self.first_type, self.second_type = first_type, second_type


class TypesNotEquivalentError(_PairError):
    """One of the two types is not assignable from the other."""

    _relation = "equivalent to"


class TypesNotIdenticalError(_PairError):
    """The two types are not equal."""

    _relation = "identical to"
