"""Local computations, written in PyTorch. They need the extra `torch`."""

from typing import TYPE_CHECKING

from fedcore._lazy import lazy_attributes

if TYPE_CHECKING:
    from fedcore.torch.tracing import computation

__all__ = ["computation"]
__getattr__, __dir__ = lazy_attributes(__name__, {"computation": f"{__name__}.tracing"}, "torch")
