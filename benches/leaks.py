"""Calls each native function a million times, and fails if memory or references grow."""

import contextlib
import gc
import pickle
import sys

import numpy as np

from fedcore import _core, kernels, structure
from fedcore.analytics.heavy_hitters.iblt.tables import Table
from fedcore.program import ClientIdDataSource
from fedcore.runtime.values.layouts import take_rows
from processes import resident_mib

CALLS = 1_000_000
# One byte leaked in each call would show as about 1 MiB.
TOLERANCE_MIB = 1

leaf, rows = object(), np.ones((2, 3), np.int32)
listed = list(rows.copy())
nest = structure.Struct.named(a=[leaf, {"k": leaf}], b=structure.Struct.unnamed(leaf))
other = structure.Struct.named(a=[leaf], c=leaf)
sealed, ids = nest.b, ["one", "two", "three"]
cohorts = ClientIdDataSource(ids, seed=0).iterator()
distinct = ClientIdDataSource(ids, replace=False, seed=0).iterator()
places = np.arange(2, dtype=np.int64)
floats = [np.array([np.nan]), 0.5]
table, words, ends = Table(3, 4, 5, 1, 0), [b"oak", b"pine"], places + 1
watched = [floats[0], places, leaf, rows, rows.dtype, listed, listed[0], nest, sealed, other, *ids]
watched += [words, *words, ends]

JOBS = {
    "Struct with a new name": lambda n: structure.Struct([(f"field{n}", leaf)]),
    "a refused Struct": lambda n: structure.Struct([("a", leaf), ("a", leaf)]),
    "access, ==, hash, repr": lambda n: (
        nest.a,
        nest[0:1],
        nest == other,
        hash(sealed),
        repr(nest),
    ),
    "pickle": lambda n: pickle.loads(pickle.dumps(structure.Struct.named(a=n))),
    "is_same_structure": lambda n: _core.is_same_structure(nest, nest),
    "diff": lambda n: _core.find_differences(nest, other, 5, True),
    "validate": lambda n: _core.validate(nest, [other, rows], None, True, False),
    "validate values": lambda n: _core.validate(floats, [floats, listed], None, False, True),
    "flatten with paths": lambda n: _core.flatten_with_path(nest),
    "flatten and pack": lambda n: _core.pack_sequence_as(nest, _core.flatten(nest)),
    "map": lambda n: _core.map_leaves(id, nest),
    "convert": lambda n: _core.to_odict_or_tuple(_core.from_container(nest.a, recursive=True)),
    "fields": lambda n: _core.to_elements(_core.update_struct(nest, a=leaf)),
    "bounded_sum": lambda n: kernels.bounded_sum(rows, 1),
    "a refused bounded_sum": lambda n: kernels.bounded_sum(listed, 0),
    "modular_sum": lambda n: kernels.modular_sum(listed, 7),
    "uniform_arrays": lambda n: _core.uniform_arrays(listed),
    "shuffle and group": lambda n: (
        _core.shuffle_each(places.copy(), np.array([len(places), 2, 1, 2, n % 9])),
        _core.cut_runs(places, places, places),
        _core.group_by_shapes((places[:1], places[:1], None), places),
        _core.plan_turns((places[:1], places[:1], None), places, np.zeros(1, np.int64)),
        _core.draw_keyed("normal", np.ones(3, np.uint64), np.empty(5, np.uint32)),
    ),
    "client and table rows": lambda n: (
        _core.client_rows((places, places + 1, None), places[:1], 1, None, np.empty(1, np.int64)),
        take_rows(rows, places),
    ),
    "tally_words": lambda n: _core.tally_words(words, ends, 3, 2, 1),
    "fill and peel a table": lambda n: table.peel(
        *(tables[0] for tables in table.encode(words, places, ends))
    ),
    "a refused table": lambda n: table.encode([words[0], b"too long"], places, ends),
    "select": lambda n: cohorts.select(2),
    "select distinct": lambda n: distinct.select(2),
    "select by chance": ClientIdDataSource(ids, seed=0).poisson_selection_fn(0.5),
}


def repeat(job, numbers: range) -> tuple[float, list[int]]:
    for number in numbers:
        with contextlib.suppress(ValueError):
            job(number)
    gc.collect()
    return resident_mib(), [sys.getrefcount(item) for item in watched]


def main() -> None:
    leaky = []
    for name, job in JOBS.items():
        memory, references = repeat(job, range(-20_000, 0))
        memory_after, references_after = repeat(job, range(CALLS))
        gained = sum(abs(a - b) for a, b in zip(references, references_after, strict=True))
        print(f"{name:<28} {memory_after - memory:+6.2f} MiB, {gained} references", flush=True)
        if gained or memory_after - memory > TOLERANCE_MIB:
            leaky.append(name)
    if leaky:
        raise SystemExit(f"Leaks in: {', '.join(leaky)}")


if __name__ == "__main__":
    main()
