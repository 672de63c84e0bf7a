"""The names and keywords that are gone, each with what to write instead.

`docs/coming-from-tff.md` shows these tables. `tests/project/migration.py` writes them there,
and a test runs every line. In a line, NAME stands for the old name.
"""

from typing import NamedTuple


class Names(NamedTuple):
    # A module or a class, below `tff`.
    within: str
    # Separated by spaces. `*` stands for any text; the first row that fits is taken.
    names: str
    line: str = ""
    note: str = ""


class Keywords(NamedTuple):
    # Separated by spaces, with `*` as above.
    functions: str
    keywords: str
    argument: str = ""
    note: str = ""


_FED_AVG = (
    "tff.learning.algorithms.build_weighted_fed_avg(model_fn, client_optimizer_fn, "
    "server_optimizer_fn)"
)
_NEW_SHAPES = (
    "The weights are then `process.get_model_weights(state)`, and the metrics are in "
    "`metrics['client_work']['train']`."
)
_EVALUATION = (
    "evaluation = tff.learning.algorithms.build_fed_eval(model_fn); "
    "metrics = evaluation.next(evaluation.set_model_weights(evaluation.initialize(), weights), "
    "data).metrics['client_work']['eval']['current_round_metrics']"
)
_PRIVATE_MEAN = (
    "tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(noise_multiplier, "
    "clients_per_round, clip)"
)
_AS_AGGREGATOR = "Pass it as `model_aggregator=`."
_LOCAL = "tff.backends.native.set_sync_local_cpp_execution_context()"
_RELEASE = "Await its `release(metrics, round_number)`."
_DEFAULT = "That is the default."
_RAY = "tff.backends.ray.set_ray_execution_context"
_NO_COMPILER = "There is no compiler. `print(comp)` shows a computation too."
_NO_PROTOS = "Nothing is serialised. Import the module that defines it."
_AT_CLIENTS = "tff.FederatedType(member, tff.CLIENTS)"
_AT_SERVER = "tff.FederatedType(member, tff.SERVER)"
_TYPE_OF = (
    "tff.tensorflow.to_type(tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), "
    "tensors))"
)
_FROM_FUNCTION = "tff.simulation.datasets.ClientData.from_clients_and_tf_fn(client_ids, dataset_fn)"
_FROM_ARRAYS = "tff.simulation.datasets.ClientData.from_arrays(arrays, owners)"

RENAMED = (
    # The core.
    Names("", "tf_computation tf2_computation experimental_tf_fn_computation",
          "tff.tensorflow.computation"),
    Names("", "jax_computation", "tff.jax.computation"),
    Names("experimental", "jax_computation", "tff.jax.computation"),
    Names("", "type_at_clients", _AT_CLIENTS),
    Names("", "type_at_server", _AT_SERVER),
    Names("types", "at_clients", _AT_CLIENTS),
    Names("types", "at_server", _AT_SERVER),
    Names("types", "type_from_tensors infer_unplaced_type", _TYPE_OF),
    Names("framework", "type_from_tensors infer_type", _TYPE_OF),
    Names("framework", "type_to_tf_tensor_specs type_to_py_container", "tff.types.NAME"),
    Names("framework", "type_contains", "tff.types.contains"),
    Names("", "structure_from_tensor_type_tree", "tff.types.NAME"),
    Names("", "NamedTupleType", "tff.StructType"),
    Names("", "NamedTupleTypeWithPyContainerType", "tff.StructWithPythonType"),
    Names("Type", "is_tensor is_struct is_struct_with_python is_federated is_sequence is_function "
          "check_tensor check_struct check_federated check_sequence check_function",
          "isinstance(type_spec, tff.TensorType)", "Likewise for the other classes of types."),
    Names("", "federated_apply", "tff.federated_map"),
    Names("", "federated_average", "tff.federated_mean"),
    Names("", "federated_reduce federated_collect", "tff.federated_aggregate",
          "Or return the clients' values, which come back as a list."),
    Names("", "federated_secure_modular_sum", "tff.backends.mapreduce.NAME"),
    Names("aggregators", "federated_min federated_max", "tff.NAME"),
    Names("", "check_returns_type check_return_type",
          "tff.test.assert_types_equivalent(comp.type_signature.result, type_spec)"),
    Names("structure", "to_container_recursive",
          "tff.types.type_to_py_container(tensors, type_spec)"),
    Names("test", "TestCase", "tf.test.TestCase", "Its assertions are functions of `tff.test`."),
    Names("test", "main", "tf.test.main"),
    Names("", "async_utils", "asyncio"),
    Names("", "profiler", "tf.profiler"),
    Names("", "python", "import fedcore as tff", "Use the public names below `tff`."),
    Names("utils", "IterativeProcess", "tff.templates.NAME"),
    Names("utils", "update_state", "tff.structure.update_struct"),
    Names("utils", "federated_min federated_max", "tff.NAME"),
    Names("utils", "federated_sample secure_quantized_sum", "tff.aggregators.NAME"),
    Names("utils", "StatefulFn StatefulAggregateFn StatefulBroadcastFn",
          "tff.templates.MeasuredProcess"),
    Names("utils", "build_dp_query build_dp_aggregate build_dp_aggregate_process", _PRIVATE_MEAN,
          _AS_AGGREGATOR),
    Names("utils", "build_encoded_*", "tff.learning.compression_aggregator()", _AS_AGGREGATOR),
    Names("utils", "create_variables get_variables", "tf.nest.map_structure(tf.Variable, tensors)"),
    Names("utils", "assign",
          "tf.nest.map_structure(lambda variable, x: variable.assign(x), variables, tensors)"),
    Names("utils", "identity", "tf.nest.map_structure(tf.identity, tensors)"),
    Names("aggregators", "AggregationProcessFactory", "tff.aggregators.WeightedAggregationFactory",
          "Or `UnweightedAggregationFactory`."),
    Names("aggregators", "ClippingFactory", "tff.aggregators.clipping_factory"),
    Names("aggregators", "ZeroingFactory", "tff.aggregators.zeroing_factory"),
    Names("aggregators", "EliasGammaEncodedSumFactory",
          "tff.aggregators.EncodedSumFactory.quantize_above_threshold(8)"),
    # Learning.
    Names("learning", "from_keras_model BatchOutput ModelWeights weights_type_from_model",
          "tff.learning.models.NAME"),
    Names("learning", "from_compiled_keras_model",
          "tff.learning.models.from_keras_model(keras_model, loss, input_spec)",
          "The optimizer goes to the algorithm."),
    Names("learning", "Model TrainableModel", "tff.learning.models.VariableModel"),
    Names("learning.models", "Model", "tff.learning.models.VariableModel"),
    Names("learning.models.VariableModel", "report_local_outputs federated_output_computation",
          "tff.learning.models.VariableModel.report_local_unfinalized_metrics",
          "Define `metric_finalizers` and `reset_metrics` too."),
    Names("learning.models.FunctionalModel", "forward_pass",
          "tff.learning.models.FunctionalModel.predict_on_batch", "Then call `loss`."),
    Names("learning", "build_federated_averaging_process", _FED_AVG, _NEW_SHAPES),
    Names("learning", "build_federated_sgd_process",
          "tff.learning.algorithms.build_fed_sgd(model_fn, server_optimizer_fn)", _NEW_SHAPES),
    Names("learning", "build_federated_evaluation build_local_evaluation", _EVALUATION),
    Names("learning", "build_personalization_eval",
          "tff.learning.algorithms.build_personalization_eval_computation"),
    Names("learning.algorithms", "build_personalization_eval",
          "tff.learning.algorithms.build_personalization_eval_computation"),
    Names("learning.algorithms", "build_fed_prox",
          "tff.learning.algorithms.build_weighted_fed_prox"),
    Names("learning.algorithms", "build_mime_lite",
          "tff.learning.algorithms.build_weighted_mime_lite"),
    Names("learning", "state_with_new_model_weights",
          "state = process.set_model_weights(state, "
          "tff.learning.models.ModelWeights.from_model(keras_model))"),
    Names("learning", "assign_weights_to_keras_model keras_weights_from_tff_weights",
          "process.get_model_weights(state).assign_weights_to(keras_model)"),
    Names("learning.templates.LearningAlgorithmState", "model", "process.get_model_weights(state)"),
    Names("learning.templates.LearningAlgorithmState", "optimizer_state", "state.finalizer"),
    Names("learning.templates.LearningAlgorithmState", "delta_aggregate_state", "state.aggregator"),
    Names("learning.templates.LearningAlgorithmState", "model_broadcast_state",
          "state.distributor"),
    Names("learning", "federated_aggregate_keras_metric", "tff.learning.metrics.sum_then_finalize"),
    Names("learning", "MetricsFinalizersType MetricFinalizersType",
          "tff.learning.metrics.MetricFinalizersType"),
    Names("learning", "entropy_compression_aggregator", "tff.learning.compression_aggregator"),
    Names("learning", "model_utils keras_utils", "tff.learning.models"),
    Names("learning.algorithms", "build_federated_averaging_process", _FED_AVG, _NEW_SHAPES),
    Names("learning", "ClientFedAvg", "tff.learning.templates.build_model_delta_client_work"),
    Names("learning.framework", "ModelWeights weights_type_from_model", "tff.learning.models.NAME"),
    Names("learning.framework", "ServerState", "tff.learning.templates.LearningAlgorithmState"),
    Names("learning.framework", "build_model_delta_optimizer_process",
          "tff.learning.templates.compose_learning_process"),
    Names("learning.framework", "ClientDeltaFn", "tff.learning.templates.ClientWorkProcess"),
    Names("learning.framework", "ClientOutput", "tff.learning.templates.ClientResult"),
    Names("learning.framework", "EnhancedModel EnhancedTrainableModel enhance",
          "tff.learning.models.ModelWeights.from_model(model_fn())", "That is its `weights`."),
    Names("learning.framework", "build_stateless_mean", "tff.aggregators.MeanFactory()"),
    Names("learning.framework", "build_stateless_broadcaster build_encoded_broadcast_*",
          "tff.learning.templates.build_broadcast_process", "It does not compress."),
    Names("learning.framework", "build_encoded_mean_* build_encoded_sum_*",
          "tff.learning.compression_aggregator()", _AS_AGGREGATOR),
    Names("learning.framework", "parameter_count_from_model", "keras_model.count_params()"),
    Names("learning.reconstruction", "Model", "tff.learning.models.ReconstructionModel"),
    Names("learning.reconstruction", "from_keras_model",
          "tff.learning.models.ReconstructionModel.from_keras_model_and_layers"),
    Names("learning.models.ReconstructionModel", "from_keras_model",
          "tff.learning.models.ReconstructionModel.from_keras_model_and_layers"),
    Names("learning.reconstruction", "build_dataset_split_fn simple_dataset_split_fn "
          "get_global_variables get_local_variables",
          "tff.learning.models.ReconstructionModel.NAME"),
    Names("learning.reconstruction", "BatchOutput", "tff.learning.models.NAME"),
    Names("learning.reconstruction", "DatasetSplitFn",
          "tff.learning.models.ReconstructionDatasetSplitFn"),
    Names("learning.reconstruction", "build_training_process",
          "tff.learning.algorithms.build_fed_recon"),
    Names("learning.reconstruction", "build_federated_evaluation*",
          "tff.learning.algorithms.build_fed_recon_eval"),
    # Simulation.
    Names("simulation", "ClientData FilePerUserClientData TransformingClientData SqlClientData",
          "tff.simulation.datasets.NAME"),
    Names("simulation", "client_data", "tff.simulation.datasets.ClientData"),
    Names("simulation.datasets", "ConcreteClientData",
          "tff.simulation.datasets.ClientData.from_clients_and_tf_fn(client_ids, dataset_fn)"),
    Names("simulation", "FromTensorSlicesClientData from_tensor_slices_client_data",
          "tff.simulation.datasets.TestClientData"),
    Names("simulation.datasets", "FromTensorSlicesClientData",
          "tff.simulation.datasets.TestClientData"),
    Names("simulation", "HDF5ClientData hdf5_client_data", _FROM_ARRAYS,
          "The arrays may be h5py's."),
    Names("simulation.datasets.ClientData", "from_clients_and_fn", _FROM_FUNCTION,
          "The function must work on a tensor; for data in memory, use `from_arrays`."),
    Names("simulation.datasets.ClientData", "output_types output_shapes",
          "client_data.element_type_structure"),
    Names("simulation.datasets.emnist", "get_infinite",
          "tff.simulation.datasets.TransformingClientData"),
    Names("simulation", "build_uniform_client_sampling_fn",
          "sample = tff.simulation.build_uniform_sampling_fn(client_data.client_ids)",
          "Call it as `sample(round_number, size)`."),
    Names("simulation", "run_simulation run_simulation_with_callbacks run_stateless_simulation",
          "tff.simulation.run_training_process"),
    Names("simulation", "FileCheckpointManager", "tff.program.FileProgramStateManager",
          "Await its `save(state, round_number)` and `load_latest(state)`."),
    Names("simulation", "CSVMetricsManager", "tff.program.CSVFileReleaseManager", _RELEASE),
    Names("simulation", "TensorBoardManager", "tff.program.TensorBoardReleaseManager", _RELEASE),
    Names("simulation", "MetricsManager", "tff.program.ReleaseManager"),
    Names("simulation", "SaveMode", "tff.program.CSVSaveMode"),
    Names("simulation", "TRAIN_STEP_TIME_KEY", "tff.simulation.TRAINING_TIME_KEY"),
    Names("simulation", "VALIDATION_METRICS_PREFIX", "tff.simulation.EVALUATION_METRICS_PREFIX"),
    Names("simulation", "VALIDATION_TIME_KEY", "tff.simulation.EVALUATION_TIME_KEY"),
    Names("program", "TensorboardReleaseManager", "tff.program.TensorBoardReleaseManager"),
    Names("program", "CoroValueReference AwaitableValueReference",
          "tff.program.NativeValueReference"),
    Names("program", "PrefetchingDataSource*", "tff.program.DatasetDataSource"),
    Names("program", "ProgramStateManagerStateAlreadyExistsError",
          "tff.program.ProgramStateExistsError"),
    Names("program", "ProgramStateManagerStateNotFoundError",
          "tff.program.ProgramStateNotFoundError"),
    Names("program.ProgramStateManager", "versions",
          "tff.program.ProgramStateManager.get_versions"),
    # Contexts.
    Names("backends.native", "set_local_async_*",
          "tff.backends.native.set_async_local_cpp_execution_context"),
    Names("backends.native", "create_local_async_*",
          "tff.backends.native.create_async_local_cpp_execution_context"),
    Names("backends.native", "set_local* set_sizing_* set_thread_debugging_*", _LOCAL, _DEFAULT),
    Names("backends.native", "create_local* create_sizing_* create_thread_debugging_*",
          "tff.backends.native.create_sync_local_cpp_execution_context()"),
    Names("backends.test", "set_test_*", "tff.backends.test.set_sync_test_cpp_execution_context()"),
    Names("backends.test", "create_test_*",
          "tff.backends.test.create_sync_test_cpp_execution_context()"),
    Names("backends", "reference iree", _LOCAL, _DEFAULT),
    Names("framework", "set_default_executor create_local_executor local_executor_factory "
          "local_cpp_executor_factory sizing_executor_factory thread_debugging_executor_factory",
          _LOCAL, _DEFAULT),
    Names("framework", "ExecutionContext SyncExecutionContext",
          "tff.backends.native.create_sync_local_cpp_execution_context()"),
    Names("framework", "AsyncExecutionContext",
          "tff.backends.native.create_async_local_cpp_execution_context()"),
    Names("framework", "Context", "tff.framework.SyncContext"),
    # TFF 0.88 and `federated_language`.
    Names("tensorflow", "structure_from_tensor_type_tree type_to_tf_tensor_specs",
          "tff.types.NAME"),
    Names("", "ArrayShape PlacementType TypeNotAssignableError TypesNotEquivalentError "
          "TypesNotIdenticalError", "tff.types.NAME"),
    Names("", "array_shape_is_fully_defined", "tff.types.is_shape_fully_defined"),
    Names("", "num_elements_in_array_shape", "tff.types.num_elements_in_shape"),
    Names("framework", "type_contains_only", "tff.types.contains_only"),
    Names("framework", "is_structure_of_floats is_structure_of_integers is_structure_of_tensors "
          "is_tensorflow_compatible_type", "tff.types.NAME"),
    Names("StructType", "items", "tff.structure.iter_elements(type_spec)"),
)  # fmt: skip

MISSING = (
    Names("framework", "*Executor* *executor* *Strategy Mergeable* *Cardinal* merge_cardinalities "
          "*DataDescriptor DataBackend Ingestable RetryableError", _RAY,
          "There are no executors. Ray spreads a round over machines."),
    Names("backends.native", "*remote* *mergeable*", _RAY),
    Names("simulation", "run_server server_context", _RAY),
    Names("framework", "*serialize_*", "", _NO_PROTOS),
    Names("types", "*serialize_type", "", _NO_PROTOS),
    Names("framework", "Block Call CompiledComputation ComputationBuildingBlock "
          "ConcreteComputation Data Intrinsic Lambda Literal Placement* Reference Selection Struct "
          "FEDERATED_* UnexpectedBlockError transform_* to_call_dominant unique_name_generator "
          "replace_intrinsics_with_bodies", "tff.explain(comp)", _NO_COMPILER),
    Names("backends.native", "*transform_to_native*", "tff.explain(comp)", _NO_COMPILER),
    Names("backends.mapreduce", "*Form *_form* get_state_initialization_computation "
          "consolidate_and_extract_local_processing parse_tff_to_tf", "tff.explain(comp)",
          _NO_COMPILER),
    Names("tensorflow", "replace_intrinsics_with_bodies",
          "tff.backends.test.replace_secure_intrinsics_with_bodies"),
    Names("backends", "xla", "tff.jax.computation", "Any context runs it."),
    Names("types", "AbstractType TypeRelation UnexpectedTypeError type_mismatch_error_message",
          "type_spec.check_assignable_from(other_type)", "It raises a TypeError."),
    Names("analytics", "*ierarchical*", "tff.federated_secure_sum", "Sum the clients' histograms."),
    Names("analytics.heavy_hitters.iblt", "Iblt*coder *Hasher create_chunker decode_iblt_* "
          "DEFAULT_REPETITIONS", "tff.analytics.heavy_hitters.iblt.build_iblt_computation",
          "Or `tff.analytics.IbltFactory`."),
    Names("analytics.count_distinct", "HLL_ALPHA HLL_BIT_INDEX_HEAD",
          "tff.analytics.count_distinct.create_federated_hyperloglog_computation"),
    Names("learning.programs", "train_model_with_vizier", "tff.learning.programs.train_model",
          "Call it for each trial."),
    Names("simulation.datasets", "celeba flair gldv2 inaturalist", _FROM_ARRAYS,
          "Or `FilePerUserClientData`, on your own copy."),
    Names("simulation.baselines", "landmark", "tff.simulation.baselines.BaselineTask",
          "Make it from your own copy."),
    Names("simulation.datasets.stackoverflow", "create_synthetic_data_dictionary",
          "tff.simulation.datasets.stackoverflow.get_synthetic"),
    Names("templates", "errors", "TypeError"),
)  # fmt: skip

_BUILDERS = "learning.algorithms.build_*weighted_* learning.algorithms.build_fed_sgd"

KEYWORDS = (
    Keywords(f"{_BUILDERS} learning.algorithms.build_mime_lite_* "
             "learning.algorithms.build_fed_eval learning.templates.build_*_client_work",
             "use_experimental_simulation_loop",
             "loop_implementation=tff.learning.LoopImplementation.DATASET_ITERATOR",
             "Or leave it out."),
    Keywords(_BUILDERS, "model_update_aggregation_factory aggregation_process "
             "stateful_delta_aggregate_fn", "model_aggregator=factory",
             "It takes a factory of `tff.aggregators`, not a process."),
    Keywords(f"{_BUILDERS} learning.algorithms.build_fed_eval learning.algorithms.build_fed_recon*",
             "broadcast_process stateful_model_broadcast_fn",
             "model_distributor=tff.learning.templates.build_broadcast_process(weights_type)",
             _DEFAULT),
    Keywords("learning.algorithms.build_weighted_fed_avg learning.algorithms.build_fed_recon",
             "client_weight_fn", "client_weighting=tff.learning.ClientWeighting.UNIFORM",
             "The default is `NUM_EXAMPLES`."),
    Keywords("learning.algorithms.build_fed_recon", "aggregation_factory",
             "model_aggregator_factory=factory"),
    Keywords("learning.algorithms.build_fed_eval", "metrics_aggregator",
             "metrics_aggregation_process=None", "That default sums the metrics."),
    Keywords("learning.algorithms.build_personalization_eval_computation", "max_num_samples",
             "max_num_clients=100"),
    Keywords("learning.algorithms.build_personalization_eval_computation", "context_tff_type", "",
             "Leave it out: a personalisation function takes no context."),
    Keywords("learning.models.from_keras_model", "dummy_batch", "input_spec=dataset.element_spec"),
    Keywords("learning.models.from_keras_model", "optimizer", "",
             "Give it to the algorithm, as `client_optimizer_fn`."),
    Keywords("federated_secure_sum", "bitwidth", "",
             "Call `tff.federated_secure_sum_bitwidth(value, bitwidth)`."),
    Keywords("simulation.build_uniform_sampling_fn", "size", "",
             "Give it to the result, as `sample(round_number, size)`."),
    Keywords("backends.native.*_execution_context", "num_clients", "default_num_clients=10"),
    Keywords("backends.native.*_execution_context", "max_fanout clients_per_thread "
             "server_tf_device client_tf_devices reference_resolving_clients", "",
             "Leave it out: the runtime divides the clients among its threads."),
)  # fmt: skip
