"""The secure modular sum, under the name that TFF gives it."""

from fedcore.tracing.intrinsics import federated_secure_modular_sum

__all__ = ["federated_secure_modular_sum"]
