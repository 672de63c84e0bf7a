"""What a private run may claim: its epsilon, and the noise that a budget needs.

This needs the extra `privacy`, which is Google's `dp-accounting`. It loads no TensorFlow.
"""

from fedcore._lazy import explain_missing_names
from fedcore.privacy.accounting import (
    correlated_epsilon,
    correlated_noise_multiplier,
    epsilon,
    epsilon_by_round,
    noise_multiplier,
)
from fedcore.privacy.sampling import declare_sampling

__all__ = [
    "correlated_epsilon",
    "correlated_noise_multiplier",
    "declare_sampling",
    "epsilon",
    "epsilon_by_round",
    "noise_multiplier",
]
explain_missing_names(__name__)
