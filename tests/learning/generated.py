"""Seeded combinations of Keras's features, to train with fedcore and with `fit`.

For a long search: PYTHONPATH=tests python -m learning.generated FIRST_SEED LAST_SEED
"""

import contextlib
import dataclasses
import functools
import random
import sys
import warnings

import keras
import numpy as np
from keras import constraints, layers, losses, metrics, ops, optimizers, regularizers

from fedcore import learning
from learning.fitting import Training, assert_close, by_fedcore, by_fit
from learning.reference import clients, floats, ints


class Penalising(layers.Layer):
    supports_masking = True

    def call(self, x):
        self.add_loss(0.1 * ops.mean(ops.square(ops.cast(x, "float32"))))
        return x


class Warming(layers.Layer):
    """Changes a non-trainable weight in each training step."""

    def build(self, shape):
        self.steps = self.add_weight((), "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.steps.assign_add(0.25)
        return x * (1 + self.steps)


class OwnLoss(keras.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        usual = super().compute_loss(x, y, y_pred, sample_weight, training)
        size = ops.sum(ops.square(ops.cast(self.trainable_weights[-1], "float32")))
        return (2 if training else 3) * usual + 0.1 * size


class Totals(keras.Metric):
    """Returns its variable."""

    def __init__(self, name="totals"):
        super().__init__(name=name)
        self.total = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.total.assign_add(ops.sum(ops.abs(ops.cast(y_pred, "float32"))))

    def result(self):
        return self.total


def cubic(labels, predictions):
    return ops.mean(ops.abs(labels - predictions) ** 3, -1)


def one_hot(*shape):
    return lambda rng, n: np.eye(3, dtype=np.float32)[rng.integers(0, 3, (n, *shape))]


# The last layer's activation, a maker of labels of a given shape, losses, and makers of metrics.
TASKS = {
    "logits": (
        None,
        lambda *shape: ints(3, *shape),
        [
            losses.SparseCategoricalCrossentropy(True),
            losses.SparseCategoricalCrossentropy(True, ignore_class=0),
            losses.SparseCategoricalCrossentropy(True, reduction="sum"),
        ],
        [metrics.SparseCategoricalAccuracy, lambda: metrics.SparseTopKCategoricalAccuracy(2)],
    ),
    "softmax": (
        "softmax",
        lambda *shape: ints(3, *shape, dtype=np.int64),
        [losses.SparseCategoricalCrossentropy(), "sparse_categorical_crossentropy", "ce"],
        [metrics.SparseCategoricalAccuracy, metrics.SparseCategoricalCrossentropy],
    ),
    "one-hot": (
        "softmax",
        one_hot,
        [
            losses.CategoricalCrossentropy(label_smoothing=0.1),
            losses.CategoricalFocalCrossentropy(),
            losses.categorical_crossentropy,
            "kld",
        ],
        [metrics.CategoricalAccuracy, metrics.F1Score, lambda: metrics.FBetaScore("weighted", 2.0)],
    ),
    "binary": (
        "sigmoid",
        lambda *shape: ints(2, *shape, 3, dtype=np.float32),
        [losses.BinaryCrossentropy(), losses.Dice(), "bce", losses.BinaryFocalCrossentropy],
        [metrics.BinaryAccuracy, metrics.Precision, metrics.AUC, metrics.BinaryIoU],
    ),
    "regression": (
        None,
        lambda *shape: floats(*shape, 3),
        ["mse", cubic, losses.Huber(), losses.LogCosh(reduction="mean_with_sample_weight")],
        [metrics.R2Score, metrics.RootMeanSquaredError, metrics.MeanAbsoluteError],
    ),
}
# These turn rounding errors into large differences, unless epsilon is large.
ADAPTIVE = [
    "Adam",
    "AdamW",
    "Adamax",
    "Nadam",
    "RMSprop",
    "Adagrad",
    "Adadelta",
    "Lamb",
    "ScheduleFreeAdamW",
]
OPTIONS = [
    {"weight_decay": 0.3},
    {"clipnorm": 0.1},
    {"clipvalue": 0.05},
    {"global_clipnorm": 0.2},
    {"use_ema": True, "ema_momentum": 0.6},
    {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2},
    {"loss_scale_factor": 32.0},
    {"gradient_accumulation_steps": 2},
]


@dataclasses.dataclass
class Program:
    training: Training
    route: str
    method: str
    policy: str
    compares_loss: bool
    choices: list


class Chooser:
    """Draws, and keeps what it drew for the report of a failure."""

    def __init__(self, seed):
        self.random, self.choices = random.Random(seed), []

    def one(self, *items):
        self.choices.append(item := self.random.choice(items))
        return item

    def may(self, name, chance=0.2):
        if drawn := self.random.random() < chance:
            self.choices.append(name)
        return drawn


def draw_optimizer(draw):
    """A maker of a Keras optimizer, and fedcore's twin of it if that is to be used."""
    if draw.may("fedcore's optimizer", 0.15):
        momentum = draw.one(0.0, 0.5)
        twin = learning.optimizers.build_sgdm(0.05, momentum)
        return lambda: optimizers.SGD(0.05, momentum), twin
    known = [name for name in ADAPTIVE if hasattr(optimizers, name)]
    name = draw.one(*known, "SGD", "SGD", "SGD", "Ftrl", "Adafactor", "Muon")
    options = {"epsilon": 0.01} if name in [*ADAPTIVE, "Muon"] else {}
    if name == "SGD":
        options |= draw.one({}, {"momentum": 0.8}, {"momentum": 0.5, "nesterov": True})
    for _ in range(draw.one(0, 1, 1, 2)):
        option = draw.one(*OPTIONS)
        if not ("clip" in "".join(option) and "clip" in "".join(options)):
            options |= option
    rate = draw.one(0.05, np.float64(0.03), optimizers.schedules.ExponentialDecay(0.1, 1, 0.5))
    spares_biases = draw.may("biases do not decay", 0.4)
    wrapper = draw.one(None, None, None, "scaling", "multi")
    scale = draw.one(4.0, 2.0**17) if wrapper == "scaling" else None

    def make():
        optimizer = getattr(optimizers, name)(rate, **options)
        if spares_biases:
            optimizer.exclude_from_weight_decay(var_names=["bias"])
        if wrapper == "scaling":
            return optimizers.LossScaleOptimizer(optimizer, scale, 2)
        if wrapper == "multi" and hasattr(optimizers, "MultiOptimizer"):
            chosen = optimizers.OptimizerMap(optimizer, {".*head/.*": optimizers.SGD(0.02, 0.5)})
            return optimizers.MultiOptimizer(chosen)
        return optimizer

    return make, make() if draw.may("an instance", 0.5) else None


def draw_body(draw):
    """The input, a maker of data for it, makers of layers, and the shape of an example's labels."""
    kind = draw.one("vectors", "vectors", "images", "words", "tagged words", "padded series")
    if kind == "vectors":
        return {"shape": (4,)}, floats(4), [], ()
    if kind == "images":
        convolution = draw.one(layers.Conv2D, layers.SeparableConv2D)
        body = [lambda: convolution(2, 2, activation="tanh"), layers.Flatten]
        return {"shape": (3, 3, 2)}, floats(3, 3, 2), body, ()
    if kind == "padded series":

        def padded(rng, n):
            return floats(3, 2)(rng, n) * (np.arange(3)[:, None] <= rng.integers(0, 3, (n, 1, 1)))

        cell = draw.one(layers.GRU, layers.SimpleRNN)
        body = [layers.Masking, lambda: cell(3, return_sequences=True)]
        return {"shape": (3, 2)}, padded, body, (3,)
    masks = draw.may("masked", 0.6)
    body = [lambda: layers.Embedding(5, 3, "random_normal", mask_zero=masks)]
    if kind == "words":
        body.append(draw.one(layers.GlobalAveragePooling1D, functools.partial(layers.LSTM, 3)))
    return {"shape": (4,), "dtype": "int32"}, ints(5, 4), body, () if kind == "words" else (4,)


def draw_program(seed):
    draw = Chooser(seed)
    policy = draw.one(*["float32"] * 5, "mixed_float16", "mixed_bfloat16", "float64")
    source, inputs, body, label_shape = draw_body(draw)
    options = {}
    # Keras cannot add up penalties of several dtypes.
    if policy != "float64" and draw.may("regulariser"):
        activity = ["activity_regularizer"] * (policy == "float32")
        name = draw.one("kernel_regularizer", "bias_regularizer", *activity)
        options[name] = regularizers.L1L2(0.01, 0.05)
    has_penalties = bool(options)
    if draw.may("constraint"):
        options["kernel_constraint"] = draw.one(constraints.MaxNorm(0.7), constraints.NonNeg())
    if draw.may("frozen", 0.1):
        options["trainable"] = False
    elif not options and draw.may("LoRA", 0.1):
        options["lora_rank"] = 2
    has_float8 = not options and policy == "float32" and draw.may("float8", 0.15)
    body.append(lambda: layers.Dense(4, "tanh", name="hidden", **options))
    extra = draw.one(None, None, layers.LayerNormalization, layers.BatchNormalization, layers.PReLU)
    extra = extra or draw.one(None, None, Penalising, Warming, "spectral")
    if extra == "spectral":
        body.append(lambda: layers.SpectralNormalization(layers.Dense(3)))
    elif extra:
        body.append(extra)
    has_penalties |= extra is Penalising
    kind = OwnLoss if draw.may("compute_loss", 0.15) else keras.Model

    heads = [TASKS[draw.one(*TASKS)] for _ in range(2 if draw.may("two outputs") else 1)]
    form = draw.one(list, dict) if len(heads) == 2 else None

    def contained(items):
        if form is dict:
            return {"head": items[0], "also": items[1]}
        return tuple(items) if form else items[0]

    def network():
        y = x = keras.Input(**source)
        for make in body:
            y = make()(y)
        outputs = [
            layers.Dense(3, task[0], name=name, dtype="float32")(y)
            for name, task in zip(("head", "also"), heads, strict=False)
        ]
        model = kind(x, outputs if form is list else contained(outputs))
        if has_float8:
            model.get_layer("hidden").quantize("float8")
        return model

    loss = contained([draw.one(*task[2]) for task in heads])
    loss_weights = contained([0.5, 2.0]) if form and draw.may("weighted", 0.5) else None
    if form is list:
        loss, loss_weights = list(loss), loss_weights and list(loss_weights)
    makers = [] if form else [draw.one(*heads[0][3]), Totals]
    if label_shape and makers and not isinstance(makers[0](), metrics.MeanMetricWrapper):
        del makers[0]  # Some of these take no sequences.
    data = clients(inputs, contained([task[1](*label_shape) for task in heads]), sizes=(11, 6))
    optimizer, ours = draw_optimizer(draw)

    routes = ["pure", "pure"]
    if policy != "mixed_float16":  # A wrapped model has no policy to scale its loss by.
        routes.append("variables")
    if extra != "spectral" and loss_weights is None:
        routes.append("functional")
    route, method = draw.one(*routes), draw.one(*["fit"] * 7, "evaluate")
    with _policy(policy):
        keras.utils.set_random_seed(seed)
        training = Training(
            network, data, loss, optimizer, lambda: [m() for m in makers], loss_weights, ours
        )
    training.is_eager = not has_float8
    return Program(
        training, route, method, policy, kind is OwnLoss or not has_penalties, draw.choices
    )


@contextlib.contextmanager
def _policy(name):
    keras.config.set_dtype_policy(name)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        keras.config.set_dtype_policy("float32")


def check(seed):
    """Compares one program. Gives False if Keras itself cannot run it."""
    program = draw_program(seed)
    with _policy(program.policy):
        try:
            expected = by_fit(program.training, program.method)
        except Exception as error:
            print(f"Seed {seed} fails in Keras: {error!s:.200}", flush=True)
            return False
        try:
            found = by_fedcore(program.training, program.route, program.method)
            tolerance = {"mixed_float16": 1e-2, "mixed_bfloat16": 5e-2}.get(program.policy, 4e-4)
            assert_close(found, expected, tolerance, program.compares_loss)
        except Exception as error:
            raise AssertionError(f"Seed {seed}: {program.choices}\n{error!s:.900}") from error
    return True


if __name__ == "__main__":
    outcomes = {"agreed": [], "failed in Keras": [], "differed": []}
    for number in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        try:
            outcomes["agreed" if check(number) else "failed in Keras"].append(number)
        except AssertionError as failure:
            outcomes["differed"].append(number)
            print(failure, flush=True)
    print(f"{len(outcomes.pop('agreed'))} agreed;", outcomes)
    sys.exit(bool(outcomes["differed"]))
