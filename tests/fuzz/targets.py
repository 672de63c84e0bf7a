"""The fuzz targets, and the mutations that reach past their formats' outer syntax.

A target is a function of bytes that raises only when fedcore is at fault. Its `seeds()` gives
inputs that fedcore accepts, and for which the function returns True.
"""

import copy
import importlib
import json

# Imported on demand, since TensorFlow is slow to load and few of them need it.
MODULES = {
    "client_ids": "iterators",
    "datasets": "iterators",
    "client_data": "iterators",
    "checkpoint_archive": "checkpoints",
    "checkpoint_members": "checkpoints",
    "csv_file": "metrics_files",
    "event_file": "metrics_files",
    "struct_pickle": "structs",
    "plain_nests": "structs",
    "hostile_nests": "hostile",
}

_VALUES = [
    *(None, True, False, 0, 1, 2, -1, 1.0, float("nan"), 2**31, 2**40, 2**63, -(2**63), 10**30),
    *("", "a", "_a", "-1", "\ud800", "string", "float32", "object", "tensor", "i4,,"),
    *([], [None], [[]], [0, 0], [-1], [2**40], ["a", "a"], {}, {"a": 1}),
]


def load(name):
    return getattr(importlib.import_module(f"fuzz.{MODULES[name]}"), name)


def seeded_by(seeds):
    def decorate(target):
        target.seeds = seeds
        return target

    return decorate


def mutated_json(data, rng):
    """`data` with one change to the JSON in its first line, or None if it has none."""
    line, newline, rest = data.partition(b"\n")
    try:
        root = [json.loads(line)]
        places = list(_places(root))
    except (ValueError, RecursionError):
        return None
    (parent, key), (other, other_key) = rng.choice(places), rng.choice(places)
    value = copy.deepcopy(rng.choice([other[other_key], rng.choice(_VALUES), rng.choice(_VALUES)]))
    change = rng.randrange(6) if parent is not root else None
    if change == 0:
        del parent[key]
    elif change == 1 and isinstance(parent, list):
        parent.insert(key, value)
    elif change == 1:
        parent[str(other_key)] = value
    else:
        parent[key] = value
    return json.dumps(root[0]).encode() + newline + rest


def _places(node):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _places(node[key])
