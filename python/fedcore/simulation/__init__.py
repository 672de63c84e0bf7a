"""Running simulations, and data to run them on."""

from fedcore._lazy import lazy_attributes

__all__ = ["datasets"]
__getattr__, __dir__ = lazy_attributes(__name__, dict.fromkeys(__all__))
