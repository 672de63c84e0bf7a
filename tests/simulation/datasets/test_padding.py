"""`cohort.padded()` holds what the cohort's own datasets give."""

import numpy as np
import pytest

from fedcore.simulation.datasets import ClientData
from fedcore.simulation.datasets.cohorts import padding

OWNERS = np.random.default_rng(0).permutation(np.repeat(np.arange(9), [1, 2, 3, 4, 5, 7, 8, 9, 2]))
ROWS = np.arange(1, len(OWNERS) + 1)
DATA = ClientData.from_arrays({"x": np.stack([ROWS, -ROWS], 1), "name": ROWS.astype(str)}, OWNERS)


@pytest.mark.parametrize(
    ("batch_size", "epochs", "shuffle", "max_batches"),
    # Every pair of values occurs.
    [
        (None, 1, False, None),
        (None, 3, True, 2),
        (None, 3, False, 5),
        (1, 3, True, None),
        (1, 1, False, 2),
        (1, 1, True, 5),
        (4, 3, False, None),
        (4, 1, True, 2),
        (4, 3, True, 5),
    ],
)
def test_it_matches_the_datasets(batch_size, epochs, shuffle, max_batches, monkeypatch):
    monkeypatch.setattr(padding, "_BLOCK_BYTES", 2000)
    source = DATA.as_data_source(
        batch_size, epochs=epochs, shuffle=shuffle, max_batches=max_batches, seed=1
    )
    cohort = source.iterator().select(7)
    arrays, mask = cohort.padded()
    assert mask.shape[1:] == source.cohort([0]).padded()[1].shape[1:] == arrays["name"].shape[1:]
    assert not arrays["x"][~mask].any() and not arrays["name"][~mask].any()
    for client, dataset in enumerate(cohort):
        elements = list(dataset.as_numpy_iterator())
        assert not mask[client, len(elements) :].any()
        for step, element in enumerate(elements):
            for name, array in arrays.items():
                taken = np.asarray(array[client, step])[mask[client, step]]
                np.testing.assert_array_equal(
                    taken, element[name] if batch_size else [element[name]]
                )


def test_lengths():
    source = DATA.as_data_source(4)
    assert source.cohort([0, 4]).padded()[1].shape == (2, 3, 4)
    assert source.cohort([0, 4]).padded(2)[1].shape == (2, 2, 4)
    assert source.cohort([]).padded()[0]["x"].shape == (0, 3, 4, 2)
    with pytest.raises(ValueError, match="at least 2, the elements of the cohort's largest"):
        source.cohort([0, 4]).padded(1)
    with pytest.raises(ValueError, match="at most 16 GiB"):
        source.cohort([0]).padded(10**10)
    with pytest.raises(TypeError, match="cannot be padded"):
        DATA.preprocess(lambda data: data).as_data_source(4).cohort([0]).padded()
