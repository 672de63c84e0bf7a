"""What a private run may claim: its epsilon, and the noise that a budget needs.

This needs the extra `privacy`, which is Google's `dp-accounting`. It loads no TensorFlow.

With a `delta`, `simulation.run_training_process` accounts for a round so:

- The cohort is all of one new draw of `poisson_selection_fn`, made in that round. The account
  counts its rate, which is higher for a client that is listed twice. You may preprocess the
  datasets, or make them from the drawn ids with a `ClientData`.
- `SynchronousRounds` loses some of such a cohort to their devices. The account counts the same
  rate.
- Any other cohort: of a fixed size, filtered, extended, or used before. The account counts it as if
  every client had come, unless the noise is correlated. If you draw by chance in a way of your own,
  say so with `privacy.declare_sampling(selection_fn, rate)`.
- Several private aggregators, as in Mime Lite. The account counts one Gaussian of `sum(z**-2) **
  -0.5`. Two of `z` are `z / sqrt(2)`.
- Something reaches the state without noise: a plain sum, a count of clients, their weights, a norm
  that adapts around the private factory, or what a `next` of your own puts there after the private
  call. The loop raises `ValueError`, and names that part of the state.
- The checkpoint has no record of it, as one of version 0.1, or from a state manager without notes.
  The account counts the state's noise, as if every client had come, and noise that you declare as
  none, unless `declare_sampling` vouches for the run. With distributed noise or version 0.1's
  zeroing, epsilon is infinite.

One id in two `ClientData` is refused. So is a round in which a draw with replacement gave a client
twice, as datasets that were built separately.

Correlated noise gets nothing for chance. Its account is exact for `buffered_toeplitz`, and a close
upper bound for a tree. A round whose data is not a `ClientData`'s counts for every client, with a
warning. Each round must get the aggregator's state from the round before. A first state starts a
new stream of noise, which is charged on top. Any other state is refused, as is a checkpoint without
a record. Without a seed, neither the state nor the record tells of noise to come.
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
