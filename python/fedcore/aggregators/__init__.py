"""Factories of processes that aggregate values at the clients, and compose with each other."""

from fedcore._lazy import explain_missing_names
from fedcore.aggregators.centres import GeometricMedianFactory, KrumFactory
from fedcore.aggregators.compression import EncodedSumFactory
from fedcore.aggregators.concatenation import concat_factory
from fedcore.aggregators.declaring import declare_noise
from fedcore.aggregators.factory import (
    AggregationFactory,
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
    as_weighted_aggregator,
)
from fedcore.aggregators.means import MeanFactory, SumFactory, UnweightedMeanFactory
from fedcore.aggregators.measurements import add_measurements
from fedcore.aggregators.modular import SecureModularSumFactory
from fedcore.aggregators.privacy import DifferentiallyPrivateFactory
from fedcore.aggregators.quantiles import PrivateQuantileEstimationProcess
from fedcore.aggregators.quantized import secure_quantized_sum
from fedcore.aggregators.ranks import MedianFactory, TrimmedMeanFactory
from fedcore.aggregators.robust import clipping_factory, zeroing_factory
from fedcore.aggregators.rotations import DiscreteFourierTransformFactory, HadamardTransformFactory
from fedcore.aggregators.sampling import UnweightedReservoirSamplingFactory, federated_sample
from fedcore.aggregators.secure import SecureSumFactory
from fedcore.aggregators.transforming import transforming_factory

__all__ = [
    "AggregationFactory",
    "DifferentiallyPrivateFactory",
    "DiscreteFourierTransformFactory",
    "EncodedSumFactory",
    "GeometricMedianFactory",
    "HadamardTransformFactory",
    "KrumFactory",
    "MeanFactory",
    "MedianFactory",
    "PrivateQuantileEstimationProcess",
    "SecureModularSumFactory",
    "SecureSumFactory",
    "SumFactory",
    "TrimmedMeanFactory",
    "UnweightedAggregationFactory",
    "UnweightedMeanFactory",
    "UnweightedReservoirSamplingFactory",
    "WeightedAggregationFactory",
    "add_measurements",
    "as_weighted_aggregator",
    "clipping_factory",
    "concat_factory",
    "declare_noise",
    "federated_sample",
    "secure_quantized_sum",
    "transforming_factory",
    "zeroing_factory",
]
explain_missing_names(__name__)
