"""Checks the names of the optimisations that a context is to do without."""

from collections.abc import Collection

from fedcore import checks


def checked_passes(names: Collection[str]) -> frozenset[str]:
    if isinstance(names, str) or not isinstance(names, Collection):
        raise checks.mismatch("disabled_passes", "a list of names", repr(names))
    for name in names:
        from fedcore.tensorflow.compile import OPTIONAL

        if not isinstance(name, str) or name not in OPTIONAL:
            raise checks.invalid("disabled_passes", f"some of {list(OPTIONAL)}", repr(name))
    return frozenset(names)
