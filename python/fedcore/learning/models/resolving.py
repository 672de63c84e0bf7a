"""From whatever a user gives as a model to a `Model`, or to its weights' type."""

from fedcore import checks, structure
from fedcore.arrays import xp
from fedcore.learning import bridges, frameworks
from fedcore.learning.model import Model
from fedcore.learning.models.weights import ModelWeights
from fedcore.types import StructType, TensorType, to_type

_EXPECTED = "a function that returns a VariableModel, or a FunctionalModel"
_WRAPPERS = {"torch": "from_torch", "jax": "from_jax"}


def as_model(model_fn: object) -> Model:
    made = _call_if_model_fn(model_fn)
    if isinstance(made, Model):
        return made
    package = bridges.package_for(made)
    if package == "keras":
        return bridges.load(package).model_of(model_fn, made)
    if package is not None:
        advice = f"Wrap it with learning.models.{_WRAPPERS[package]}."
        expected = f"a model of {_WRAPPERS[package]}"
        raise checks.mismatch("model_fn", expected, f"a bare {type(made).__name__}", advice)
    advice = "For PyTorch or JAX, use learning.models.from_torch or from_jax."
    if made is model_fn:
        raise checks.mismatch("model_fn", _EXPECTED, checks.brief(made), advice)
    raise checks.mismatch("model_fn, result", "a VariableModel", checks.brief(made), advice)


def refuse_other_frameworks(given: object, argument: str, user: str) -> None:
    if isinstance(given, Model) or bridges.package_for(given) in _WRAPPERS:
        advice = f"{user} runs only TensorFlow code."
        raise checks.mismatch(argument, "a TensorFlow model", "one of PyTorch or JAX", advice)


def weights_type_from_model(model: object) -> StructType:
    """The type of the `ModelWeights` of a model, or of the one that a function returns."""
    made = _call_if_model_fn(model)
    if isinstance(made, Model):
        return made.weights_type
    weights = ModelWeights.from_model(made)
    return to_type(structure.map_structure(lambda x: TensorType(xp.dtype(x), x.shape), weights))


def _call_if_model_fn(given: object) -> object:
    """A framework's own model is callable too."""
    if not callable(given) or isinstance(given, Model) or bridges.package_for(given):
        return given
    with frameworks.without_model().outside_traces():
        return given()
