"""Other libraries' arrays on disk, such as h5py's and Zarr's, which are read where selected."""

import copy
import math
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from fedcore import checks
from fedcore.simulation.datasets.storage import cells
from fedcore.simulation.datasets.storage.cells import Origin
from fedcore.types import tensors
from fedcore.types.arrays import Array

# Below this many consecutive rows on average, one scattered read beats a read for each run.
_MIN_RUN = 8
_MOST_SAMPLED_BYTES = 1 << 26
_REOPENING = threading.Lock()


def is_lazy(array: Any) -> bool:
    """Whether it is indexed as NumPy's arrays are, and does not say that it is in memory."""
    # Asked of the class, since such a property may read the whole array.
    members = set(dir(type(array)))
    is_indexed = {"__array__", "__getitem__"} <= members and bool(getattr(array, "shape", None))
    in_memory = members & {"__array_interface__", "__dlpack__", "isna", "numpy"}
    if not is_indexed or in_memory or not isinstance(getattr(array, "dtype", None), np.dtype):
        return False
    stored = _behind(array)
    return not _is_hdf5(stored) or stored.file.driver not in ("core", "fileobj")


class LazyRows:
    """Its dtype is the first row's, since an array that scales its values declares another."""

    def __init__(self, array: Any, origin: Origin) -> None:
        self._array, self._origin = _anchored(array), origin
        # Programs often close the file once they have made their data.
        self._reopen = _hdf5_opener(array, origin) if _is_hdf5(_behind(array)) else None
        is_small = math.prod(array.shape[1:]) * array.dtype.itemsize <= _MOST_SAMPLED_BYTES
        self.sample = np.array(array[: int(is_small)])
        self._folder = os.stat(os.curdir)
        self.dtype = np.dtype(object) if self.sample.dtype.kind in "SUT" else self.sample.dtype
        self.shape = (array.shape[0], *self.sample.shape[1:])
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize

    def take(self, rows: Array) -> Array:
        wanted, places = np.unique(rows, return_inverse=True)
        if not len(wanted):
            return cells.stored(np.empty((0, *self.shape[1:]), self.dtype))
        array, runs = self._opened(), np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
        if len(runs) > max(len(wanted) // _MIN_RUN, 1):
            found = [self._checked(array[wanted], wanted)]
        else:
            found = [self._checked(array[int(run[0]) : int(run[-1]) + 1], run) for run in runs]
        return cells.stored(np.concatenate(found)[places])

    def _checked(self, read: Any, rows: Array) -> Array:
        """What was read for `rows`, in this array's dtype, which must hold it."""
        given = np.asarray(read)

        def refuse(wrong: Array, expected: str, found: str = "") -> None:
            for place in np.argwhere(wrong)[:1]:
                found = found or cells.describe(given[tuple(place)])
                raise ValueError(self._origin.mismatch(int(rows[place[0]]), expected, found))

        if given.shape != (shape := (len(rows), *self.shape[1:])):
            refuse(np.ones(1), f"rows of the shape {shape}", str(given.shape))
        if np.ma.is_masked(read):
            refuse(np.ma.getmaskarray(read), "a value", "a missing value")
        if self.dtype.hasobject:
            encoded = np.frompyfunc(_encoded, 1, 1)(given.astype(object))
            refuse(np.equal(encoded, np.array(None)), "a string")
            return encoded
        if given.dtype == self.dtype:
            return given
        expected = f"a value of {self.dtype}, as in row 0"
        if tensors.to_dtype(given.dtype) == tensors.STRING:
            refuse(np.ones(given.shape), expected)
        with np.errstate(all="ignore"):
            cast = given.astype(self.dtype)
            refuse((cast.astype(object) != given.astype(object)) & (given == given), expected)
            refuse((cast == cast) != (given == given), expected)
        return cast

    def _opened(self) -> Any:
        with _REOPENING:
            if self._reopen is not None and not _behind(self._array).id.valid:
                self._array = self._reopen()
            if not os.path.samestat(folder := os.stat(os.curdir), self._folder):
                # Some libraries take a relative path anew, and give zeros for a missing file.
                again = np.asarray(self._array[: len(self.sample)])
                if not np.array_equal(again, self.sample, equal_nan=again.dtype.kind in "fc"):
                    expected = "the values that it had before the program changed folder"
                    advice = "Open it by an absolute path."
                    raise checks.invalid(self._origin.name, expected, "others", advice)
                self._folder = folder
            return self._array


def _encoded(item: object) -> bytes | None:
    return item.encode() if isinstance(item, str) else item if isinstance(item, bytes) else None


def _is_hdf5(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("h5py"), "Dataset", ()))


def _behind(array: Any) -> Any:
    """The data set of a view, such as h5py's `asstr()` or `astype(...)`."""
    return getattr(array, "_dset", array)


def _anchored(array: Any) -> Any:
    """A Zarr array in a relative folder, opened again by the absolute one."""
    zarr: Any = sys.modules.get("zarr")
    local = getattr(getattr(zarr, "storage", None), "LocalStore", ())
    if not isinstance(getattr(array, "store", None), local) or array.store.root.is_absolute():
        return array
    return zarr.open_array(array.store.root.resolve(), path=array.path, mode="r")


def _hdf5_opener(given: Any, origin: Origin) -> Callable[[], Any]:
    array = _behind(given)
    file, name, layout = array.file, array.name, (array.shape, array.dtype)
    path, identity = os.path.realpath(file.filename), None
    if file.driver == "sec2":
        descriptor = file.id.get_vfd_handle()
        identity = os.fstat(descriptor)
        # The program may have changed folder since it opened the file.
        if os.path.islink(link := f"/proc/self/fd/{descriptor}"):
            path = os.readlink(link)

    def reopen() -> Any:
        is_same = identity is None or os.path.samestat(identity, os.stat(path))
        found = sys.modules["h5py"].File(path, "r").get(name) if is_same else None
        if not _is_hdf5(found) or (found.shape, found.dtype) != layout:  # type: ignore[union-attr]
            expected = f"the data set {name} that {path} held when the data was made"
            raise checks.invalid(origin.name, expected, "another", "Make the data again.")
        if given is array:
            return found
        view = copy.copy(given)
        view._dset = found
        return view

    return reopen
