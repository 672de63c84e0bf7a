"""Krum, the geometric median, a user's function of each value, and `min_clients`."""

import numpy as np
import pytest
import scipy.optimize

import fedcore as tff

agg = tff.aggregators
POINT = {"a": tff.TensorType(np.float32, [2, 2]), "b": tff.TensorType(np.float64)}


def aggregated(factory, points):
    process = factory.create(tff.to_type(POINT))
    values = [{"a": np.float32(x[:4]).reshape(2, 2), "b": x[4]} for x in points]
    found = process.next(process.initialize(), values).result
    assert found["a"].dtype == np.float32
    return np.append(found["a"], found["b"])


def crowd(seed):
    """Nine honest clients far from the origin, and three attackers."""
    points = 1000 + np.random.default_rng(seed).standard_normal((12, 5))
    points[[2, 7, 8]] *= [[-1], [1e25], [1.01]]
    return points.astype(np.float32).astype(np.float64)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("selected", [1, 4])
def test_krum_as_in_its_paper(seed, selected):
    points = crowd(seed)
    scores = [sum(sorted(((x - y) ** 2).sum() for y in points)[1:8]) for x in points]
    want = points[np.argsort(scores)[:selected]].mean(0)
    np.testing.assert_allclose(aggregated(agg.KrumFactory(3, selected), points), want, 1e-7)
    points[7, 0] = np.nan
    np.testing.assert_allclose(aggregated(agg.KrumFactory(3, selected), points), want, 1e-7)


def test_krum_needs_enough_clients():
    with pytest.raises(ValueError, match=r"at least 9 clients, for num_attackers=3 .* found 8"):
        aggregated(agg.KrumFactory(3), crowd(0)[:8])
    assert np.isnan(aggregated(agg.KrumFactory(3), [])).all()


@pytest.mark.parametrize("seed", range(3))
def test_the_geometric_median_is_where_the_clients_pulls_cancel(seed):
    points = crowd(seed)

    def pull(centre):
        return ((points - centre) / np.linalg.norm(points - centre, axis=1)[:, None]).sum(0)

    want = scipy.optimize.root(pull, np.full(5, 1000.0)).x
    np.testing.assert_allclose(aggregated(agg.GeometricMedianFactory(), points), want, 0, 1e-3)
    points[:7] = points[0]
    np.testing.assert_array_equal(aggregated(agg.GeometricMedianFactory(), points), points[0])


def test_a_client_without_weight_has_no_vote():
    scalar = tff.TensorType(np.float32)
    process = agg.as_weighted_aggregator(agg.GeometricMedianFactory()).create(scalar, scalar)
    assert process.next(process.initialize(), [0.0, 0.0, 5.0], [0.0, 0.0, 1.0]).result == 5


def test_each_client_and_round_has_its_own_generator():
    def draws(seed):
        seen = []

        def noisy(value, client_id, rng):
            seen.append(rng.normal())
            return value + seen[-1]

        factory = agg.transforming_factory(noisy, agg.SumFactory(), seed=seed)
        process = factory.create(tff.TensorType(np.float32))
        first = process.next(process.initialize(), [0.0] * 3)
        assert first.result == pytest.approx(sum(seen))
        process.next(first.state, [0.0] * 3)
        return set(seen)

    assert len(draws(1)) == 6 and draws(1) == draws(1) and draws(None).isdisjoint(draws(None))


def test_a_result_of_another_shape_names_the_client():
    factory = agg.transforming_factory(lambda x, i: x[:1] if i == 1 else x, agg.SumFactory())
    process = factory.create(tff.TensorType(np.float32, [2]))
    with pytest.raises(TypeError, match=r"for the client 1: expected float32\[2\], found"):
        process.next(process.initialize(), [[1.0, 2.0]] * 2)


@pytest.mark.parametrize(
    ("make", "dtype", "sent"),
    [
        # Of 63 bits each: a digit for every number, and four counts.
        (lambda **x: agg.SecureSumFactory(5.0, **x), np.float32, -(-(10 + 4) * 63 // 8)),
        (lambda **x: agg.SecureModularSumFactory(16, **x), np.int32, 5),
    ],
)
def test_a_secure_sum_releases_nothing_of_too_few(make, dtype, sent):
    process = make(min_clients=3, measure_bytes=True).create(tff.TensorType(dtype, [10]))
    with tff.framework.get_context_stack().install(tff.backends.test.local_context()):
        output = process.next(process.initialize(), np.ones((3, 10), dtype))
        with pytest.raises(
            ValueError, match="expected 3 distinct clients, its min_clients, found 2"
        ):
            process.next(process.initialize(), np.ones((2, 10), dtype))
    np.testing.assert_allclose(output.result, 3, 1e-6)
    assert output.measurements["client_bytes"] == sent
    assert output.measurements["uncompressed_client_bytes"] == 40


def test_single_precision_noise_goes_with_half_precision():
    factory = agg.transforming_factory(lambda x, _: x + np.ones(2, np.float32), agg.SumFactory())
    process = factory.create(tff.TensorType(np.float16, [2]))
    assert process.next(process.initialize(), np.ones((2, 2), np.float16)).result.tolist() == [4, 4]
