import numpy as np
import pytest

from fedcore.simulation import Devices


def test_draws_depend_on_the_seed_and_not_on_each_other():
    def uniform(rng, count):
        return rng.uniform(0.1, 1, count)

    a, b, c = (Devices(uniform, uniform, population=1_000_000, seed=seed) for seed in (0, 0, 1))
    assert np.array_equal(a.seconds, b.seconds) and not np.array_equal(a.seconds, c.seconds)
    assert abs(np.corrcoef(a.seconds, a.availability)[0, 1]) < 0.005
    assert Devices(uniform, dropout=[0, 0.5, 1]).seconds.shape == (3,)


def test_arrays_are_copied():
    given = np.ones(3)
    devices = Devices(given)
    given[0] = -1
    assert devices.seconds.tolist() == [1, 1, 1] and not devices.seconds.flags.writeable


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"seconds": [1, 0]}, r"seconds\[1\]: expected a positive"),
        ({"seconds": [1, np.nan]}, r"seconds\[1\].*found nan"),
        ({"seconds": np.ma.array([1, 2], mask=[0, 1])}, r"seconds\[1\].*found nan"),
        ({"seconds": np.inf}, "seconds: expected a positive, finite"),
        ({"seconds": "1"}, "seconds: expected a number"),
        ({"seconds": []}, "seconds: expected a number"),
        ({"seconds": {"al": 1}}, "seconds: expected a number"),
        ({"seconds": 1, "dropout": 5}, "dropout: expected a number from 0 to 1, found 5"),
        ({"seconds": [1, 2], "availability": [1]}, "availability: expected 2 clients, found 1"),
        ({"seconds": lambda rng, count: 1}, "population: expected the number of seconds"),
    ],
)
def test_refusals(arguments, text):
    with pytest.raises((TypeError, ValueError), match=text):
        Devices(**arguments)
