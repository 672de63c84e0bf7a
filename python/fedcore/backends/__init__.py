"""Where and how computations run."""

from typing import TYPE_CHECKING

from fedcore._lazy import lazy_attributes

if TYPE_CHECKING:
    from fedcore.backends import mapreduce, native, ray, test

__all__ = ["mapreduce", "native", "ray", "test"]
__getattr__, __dir__ = lazy_attributes(__name__, dict.fromkeys(__all__))
