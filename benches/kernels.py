"""Sums by key and secure sums, beside NumPy doing the same, and beside one read of the data."""

from functools import partial

import numpy as np

import fedcore as tff
from fedcore import kernels
from timing import race, report

MAX_INPUT = 200
MODULUS = 2_000_000_011


def numpy_bounded(values):
    values = np.asarray(values)
    if values.min() < 0 or values.max() > MAX_INPUT:
        raise ValueError("out of range")
    totals = values.sum(axis=0, dtype=np.int64)
    if totals.max() > np.iinfo(values.dtype).max:
        raise OverflowError
    return totals.astype(values.dtype)


def numpy_modular(values):
    # Reducing only the totals is NumPy's fastest way, and exact for inputs as small as these.
    values = np.asarray(values)
    return (values.sum(axis=0, dtype=np.int64) % MODULUS).astype(values.dtype)


def compare(work, values, bar=None):
    contenders = {
        "bounded": partial(kernels.bounded_sum, values, MAX_INPUT),
        "modular": partial(kernels.modular_sum, values, MODULUS),
        "NumPy bounded": partial(numpy_bounded, values),
        "NumPy modular": partial(numpy_modular, values),
        # `max` is vectorised and writes nothing, so it runs at one core's reading speed.
        "read": np.asarray(values).max,
    }
    times = race(contenders, repeats=15 if bar else 5)
    for kind in ("bounded", "modular"):
        np.testing.assert_array_equal(contenders[kind](), contenders[f"NumPy {kind}"]())
        report(f"{kind} sum, {work}", times[kind], "NumPy", times[f"NumPy {kind}"], bar)
        if bar:
            report(f"{kind} sum, {work}", times[kind], "one read", times["read"], None)


def by_key(value_dtype, key_dtype):
    rng = np.random.default_rng(0)
    values = rng.integers(0, MAX_INPUT, 1_000_000).astype(value_dtype)
    keys = rng.integers(0, 1000, len(values), key_dtype)
    totals = tff.federated_computation(
        lambda values, keys: tff.federated_sum_by_key(values, keys, 1000),
        *(tff.FederatedType(x.dtype, tff.CLIENTS) for x in (values, keys)),
    )
    contenders = {"ours": partial(totals, values, keys), "peer": partial(np.bincount, keys, values)}
    np.testing.assert_array_equal(contenders["ours"](), contenders["peer"]())
    times = race(contenders, repeats=31)
    work = f"1,000,000 {values.dtype} into 1,000 {keys.dtype} keys"
    report(work, times["ours"], "np.bincount", times["peer"], 1)


def main():
    for dtypes in ("f4", "i4"), ("f8", "i8"), ("i4", "i4"), ("i8", "i8"):
        by_key(*dtypes)
    flat = np.random.default_rng(0).integers(0, MAX_INPUT, 10_000_000, np.int32, endpoint=True)
    stacked = flat.reshape(10_000, 1_000)
    compare("10,000 x 1,000 int32", stacked, bar=4)
    compare("the same as separate arrays", [row.copy() for row in stacked])
    compare("the same in Fortran order", np.asfortranarray(stacked))
    compare("the same as int64", stacked.astype(np.int64))
    compare("every other column", stacked[:, ::2])
    compare("10,000,000 scalars", flat)
    compare("2,500,000 x 4", flat.reshape(-1, 4))
    compare("4 x 2,500,000", flat.reshape(4, -1))
    compare("4 x 2,500,000 in Fortran order", flat.reshape(-1, 4).T)
    compare("500 x 1,000", stacked[:500])


if __name__ == "__main__":
    main()
