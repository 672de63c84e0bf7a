"""What fedcore uses of Keras's objects, for mypy. They may be Keras 3's or Keras 2's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

from fedcore.arrays.typing import Nest as Nest
from fedcore.arrays.typing import Specs as Specs
from fedcore.tensorflow.typing import Spec, Tensor, Variable
from fedcore.types.arrays import Array

Config: TypeAlias = dict[str, Any]
# None where the loss does not depend on a weight. A `tf.IndexedSlices` passes for a tensor.
Gradient: TypeAlias = Tensor | None
Training: TypeAlias = bool | Tensor
Constraint: TypeAlias = Callable[[Tensor], Tensor]
Finalizer: TypeAlias = Callable[[Nest], Nest]
# Of labels, predictions and maybe sample weights.
LossFunction: TypeAlias = Callable[..., Tensor]
# Initialize, update and finalize.
MetricsFns: TypeAlias = tuple[Callable[[], Nest], Callable[..., Nest], Finalizer]
# What `seeds.key_of` gives. It is empty or None for a model that draws no random numbers.
Key: TypeAlias = Tensor | tuple[()] | None


class Graph(Protocol):
    """A `tf.Graph`, or that of a `tf.function`."""

    variables: Sequence[Variable]
    as_graph_def: Callable[[], Any]
    as_default: Callable[[], Any]


class TypeSpec(Spec, Protocol):
    """The spec of a dense, ragged or sparse tensor."""

    is_compatible_with: Callable[[object], bool]


class Tape(Protocol):
    """A `tf.GradientTape`."""

    watch: Callable[[Nest], None]
    gradient: Callable[[Nest, Sequence[Spec], Nest], list[Gradient]]

    def __enter__(self) -> Tape: ...

    def __exit__(self, *error: object) -> None: ...


class Weight(Spec, Protocol):
    """A variable of Keras's or of TensorFlow's."""

    name: str
    trainable: bool
    constraint: Constraint | None
    numpy: Callable[[], Array]
    assign: Callable[..., Any]
    assign_add: Callable[..., Any]
    # The rest is Keras 3's. `value` is a `tf.Variable`, or in a stateless scope a tensor.
    value: Any
    path: str
    overwrite_with_gradient: bool


class PlainVariable(Variable, Weight, Protocol):
    """A `tf.Variable`."""

    _constraint: Constraint | None


class Policy(Protocol):
    name: str


class Layer(Protocol):
    name: str
    built: bool
    trainable: bool
    supports_masking: bool
    dtype: str
    dtype_policy: Policy
    output: Nest
    weights: Sequence[Weight]
    trainable_weights: Sequence[Weight]
    non_trainable_weights: Sequence[Weight]
    call: Callable[..., Nest]
    get_config: Callable[[], Config]


class Normalization(Layer, Protocol):
    finalize_state: Callable[[], None]


class RecurrentCell(Layer, Protocol):
    """An `LSTMCell` or a `GRUCell`."""

    units: int
    use_bias: bool
    reset_after: bool
    implementation: int
    dropout: float
    recurrent_dropout: float
    kernel: Weight
    recurrent_kernel: Weight
    bias: Weight
    activation: object
    recurrent_activation: object
    activity_regularizer: object
    get_dropout_mask: Callable[[Tensor], Tensor]


class RecurrentLayer(Layer, Protocol):
    cell: RecurrentCell
    state_size: Sequence[int]
    unroll: bool
    go_backwards: bool
    zero_output_for_mask: bool
    return_sequences: bool


class Model(Layer, Protocol):
    input: Nest
    layers: Sequence[Layer]
    variables: Sequence[Weight]
    metrics: Sequence[Metric]
    losses: Sequence[Tensor]
    compute_loss: Callable[..., Tensor | None]

    def __call__(self, inputs: Nest, training: Training = ...) -> Nest: ...


class Loss(Protocol):
    name: str
    get_config: Callable[[], Config]

    def __call__(self, labels: Nest, predictions: Nest, sample_weight: Nest = None) -> Tensor: ...

    @classmethod
    def from_config(cls, config: Config) -> Loss: ...


class Metric(Protocol):
    name: str
    dtype: str
    variables: Sequence[Weight]
    stateless_reset_state: Callable[[], Sequence[Tensor]]

    def __init__(self, name: str = ..., dtype: str = ...) -> None: ...

    def update_state(self, *batch: Nest, **weighting: Nest) -> None: ...

    def result(self) -> Nest: ...

    def reset_state(self) -> None: ...


class StatefulOptimizer(Protocol):
    """One of Keras's, which keeps its state in variables."""

    name: str
    iterations: Weight
    # A list, which in Keras 2 has to be called.
    variables: Any
    ema_overwrite_frequency: int | None
    loss_scale_factor: float | None
    build: Callable[[Sequence[Weight]], None]
    scale_loss: Callable[[Tensor], Tensor]
    apply: Callable[[Sequence[Gradient], Sequence[Weight]], None]
    apply_gradients: Callable[[Iterable[tuple[Gradient, Weight]]], None]
    finalize_variable_values: Callable[[Sequence[Weight]], None]
    exclude_from_weight_decay: Callable[..., None]
    get_config: Callable[[], Config]
    # A `LossScaleOptimizer`'s.
    inner_optimizer: StatefulOptimizer
    initial_scale: float
    dynamic_growth_steps: int

    def __init__(self, *settings: object, **named: object) -> None: ...

    def __hash__(self) -> int: ...

    @classmethod
    def from_config(cls, config: Config) -> StatefulOptimizer: ...
