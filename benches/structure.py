"""Comparing, converting and flattening nests of about 100,000 leaves, beside dm-tree and optree.

Every call gets nests that were built for it alone, so nothing is timed on a second visit. The peers
know no Struct, so they get the same nest in dicts and lists.
"""

import itertools
from collections.abc import Callable
from typing import Any

import optree
import tree

from fedcore import structure
from fedcore.structure import Struct
from timing import race, report

REPEATS = 11

_numbers = itertools.count()


def leaf() -> float:
    """A new object each time, as real leaves are."""
    return float(next(_numbers))


def dicts(width: int, depth: int) -> Any:
    return {f"k{i}": dicts(width, depth - 1) for i in range(width)} if depth else leaf()


def lists(width: int, depth: int) -> Any:
    return [lists(width, depth - 1) for _ in range(width)] if depth else leaf()


def model() -> Any:
    """Transformer-like: blocks of small dicts, most of which hold two leaves."""

    def dense() -> Any:
        return {"kernel": leaf(), "bias": leaf()}

    def block() -> Any:
        return {
            "attention": {name: dense() for name in ("query", "key", "value", "output")},
            "mlp": [dense(), dense()],
            "norms": [{"scale": leaf(), "offset": leaf()} for _ in range(2)],
        }

    return {"embedding": leaf(), "blocks": [block() for _ in range(6250)]}


SHAPES: dict[str, Callable[[], Any]] = {
    "wide dict": lambda: dicts(100_000, 1),
    "wide list": lambda: lists(100_000, 1),
    "bushy dicts": lambda: dicts(10, 5),
    "bushy lists": lambda: lists(10, 5),
    "model": model,
}


def convert(nest: Any) -> Struct:
    return structure.from_container(nest, recursive=True)


def same(a: Struct, b: Struct) -> None:
    if not structure.is_same_structure(a, b):
        raise AssertionError("the nests should match")


def convert_and_compare(a: Any, b: Any) -> tuple[Struct, Struct]:
    """Returns the Structs, so that freeing them is as untimed as freeing every other nest."""
    pair = convert(a), convert(b)
    same(*pair)
    return pair


def optree_same(a: Any, b: Any) -> None:
    if optree.tree_structure(a) != optree.tree_structure(b):
        raise AssertionError("the nests should match")


def bench_compare(shape: str, build: Callable[[], Any]) -> None:
    def plain() -> tuple[Any, Any]:
        return build(), build()

    times = race(
        {
            "dm-tree": tree.assert_same_structure,
            "optree": optree_same,
            "structs": same,
            "inside": same,
            "convert": convert_and_compare,
            "free": lambda a, b: same(convert(a), convert(b)),
        },
        setups={
            "dm-tree": plain,
            "optree": plain,
            "structs": lambda: (convert(build()), convert(build())),
            "inside": lambda: (Struct.named(v=build()), Struct.named(v=build())),
            "convert": plain,
            "free": plain,
        },
        repeats=REPEATS,
    )
    peer = min(("dm-tree", "optree"), key=times.__getitem__)
    report(f"{shape}: compare Structs", times["structs"], peer, times[peer], 20)
    report(f"{shape}: compare, inside a Struct", times["inside"], peer, times[peer], 4)
    report(f"{shape}: convert both, then compare", times["convert"], peer, times[peer], 1)
    report(f"{shape}: the same, and free the Structs", times["free"], peer, times[peer], None)


def bench_flatten(shape: str, build: Callable[[], Any]) -> None:
    def plain() -> tuple[Any]:
        return (build(),)

    times = race(
        {
            "dm-tree": tree.flatten,
            "optree": optree.tree_leaves,
            "struct": structure.flatten,
            "plain": structure.flatten,
        },
        setups={
            "dm-tree": plain,
            "optree": plain,
            "struct": lambda: (convert(build()),),
            "plain": plain,
        },
        repeats=REPEATS,
    )
    peer = min(("dm-tree", "optree"), key=times.__getitem__)
    report(f"{shape}: flatten a Struct", times["struct"], peer, times[peer], 5)
    report(f"{shape}: flatten the plain nest", times["plain"], peer, times[peer], None)


def main() -> None:
    for shape, build in SHAPES.items():
        bench_compare(shape, build)
        bench_flatten(shape, build)


if __name__ == "__main__":
    main()
