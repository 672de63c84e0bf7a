"""The secure modular sum, under the name that TFF gives it."""

from fedcore._lazy import explain_missing_names
from fedcore.tracing.intrinsics import federated_secure_modular_sum

__all__ = ["federated_secure_modular_sum"]
explain_missing_names(__name__)
