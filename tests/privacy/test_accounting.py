import math
import sys

import dp_accounting
import pytest
from scipy import optimize, stats

from fedcore.privacy import epsilon, noise_multiplier

PLAN = {"sampling_rate": 0.02, "rounds": 300, "delta": 1e-5}


def exact_gaussian_epsilon(sigma, delta):
    """Balle and Wang (2018), theorem 8."""

    def excess(eps):
        upper, lower = (stats.norm.cdf(sign / (2 * sigma) - eps * sigma) for sign in (1, -1))
        return upper - math.exp(eps) * lower - delta

    return optimize.brentq(excess, 0, 100)


def test_without_sampling_pld_is_exact_and_rdp_is_above_it():
    plan = {"noise_multiplier": 8.0, "sampling_rate": 1, "rounds": 16, "delta": 1e-6}
    exact = exact_gaussian_epsilon(8 / math.sqrt(16), 1e-6)
    assert exact <= epsilon(**plan, accountant="pld") < exact * 1.002
    assert exact < epsilon(**plan) < exact * 1.15


@pytest.mark.parametrize(
    ("name", "accountant"),
    [("rdp", dp_accounting.rdp.RdpAccountant), ("pld", dp_accounting.pld.PLDAccountant)],
)
def test_the_accountants_own_composition(name, accountant):
    event = dp_accounting.PoissonSampledDpEvent(0.02, dp_accounting.GaussianDpEvent(2.0))
    expected = accountant().compose(event, 300).get_epsilon(1e-5)
    assert epsilon(noise_multiplier=2, **PLAN, accountant=name) == pytest.approx(expected, 1e-4)


def test_the_ends():
    assert epsilon(noise_multiplier=0, **PLAN) == math.inf
    assert epsilon(noise_multiplier=1, **PLAN | {"rounds": 0}) == 0
    assert epsilon(noise_multiplier=0, **PLAN | {"sampling_rate": 0}) == 0
    # PLD would need gigabytes here.
    tiny = {"noise_multiplier": 0.01, **PLAN}
    assert epsilon(**tiny, accountant="pld") == epsilon(**tiny) > 1000


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("noise_multiplier", -1, ValueError),
        ("sampling_rate", 50, ValueError),
        ("rounds", 1.5, TypeError),
        ("rounds", 10**9 + 1, ValueError),
        ("delta", 0, ValueError),
        ("accountant", "moments", ValueError),
    ],
)
def test_bad_arguments(name, value, error):
    with pytest.raises(error, match=f"^{name}: expected"):
        epsilon(**{"noise_multiplier": 1, **PLAN, name: value})


def test_the_multiplier_is_the_least_that_is_enough():
    found = noise_multiplier(epsilon=1.5, **PLAN)
    assert epsilon(noise_multiplier=found, **PLAN) <= 1.5
    assert epsilon(noise_multiplier=found * 0.999, **PLAN) > 1.5


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    with pytest.raises(ImportError, match=r"\.\[privacy\]"):
        epsilon(noise_multiplier=1, **PLAN)


@pytest.mark.slow
@pytest.mark.parametrize("accountant", ["rdp", "pld"])
@pytest.mark.parametrize(("rate", "budget"), [(0.001, 2.0), (0.1, 15.0), (1e-6, 0.5)])
def test_calibration_is_silent_and_tight(caplog, accountant, rate, budget):
    plan = {"sampling_rate": rate, "rounds": 1000, "delta": 1e-6, "accountant": accountant}
    found = noise_multiplier(epsilon=budget, **plan)
    assert epsilon(noise_multiplier=found, **plan) <= budget
    assert epsilon(noise_multiplier=found * 0.9998, **plan) > budget
    assert not caplog.records


@pytest.mark.slow
def test_pld_is_asked_a_few_times_and_never_of_very_little_noise(monkeypatch):
    losses, asked = dp_accounting.pld.privacy_loss_distribution, []
    real = losses.from_gaussian_mechanism
    monkeypatch.setattr(
        losses, "from_gaussian_mechanism", lambda z, **rest: asked.append(z) or real(z, **rest)
    )
    found = noise_multiplier(epsilon=3.0, **PLAN, accountant="pld")
    assert 2 < len(asked) <= 12 and min(asked) > 0.7 * found


@pytest.mark.parametrize("accountant", ["rdp", "pld"])
def test_rounding_gives_no_epsilon_of_zero(caplog, accountant):
    """The outputs' total variation is about 1e-10 here, which is far above delta."""
    plan = {"sampling_rate": 1e-6, "rounds": 1000, "delta": 1e-14, "accountant": accountant}
    assert epsilon(noise_multiplier=1e5, **plan) > 0
    with pytest.raises(ValueError, match="epsilon: expected a budget"):
        noise_multiplier(epsilon=1e-12, **plan)
    assert not caplog.records
