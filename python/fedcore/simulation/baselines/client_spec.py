"""`ClientSpec`: how a client goes through its examples."""

import dataclasses

from fedcore import checks
from fedcore.simulation.datasets.client_data import Dataset


@dataclasses.dataclass(frozen=True)
class ClientSpec:
    """A client shuffles its examples, repeats them, takes the first few, and makes batches.

    Args:
        num_epochs: How many times it goes over its examples.
        batch_size: The most examples in a batch.
        max_elements: The most examples that it takes, over all its epochs. None takes all.
        shuffle_buffer_size: How many examples are shuffled at a time. 1 keeps their order, and
            None leaves the size to the task.
    """

    num_epochs: int
    batch_size: int
    max_elements: int | None = None
    shuffle_buffer_size: int | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, is_optional = getattr(self, field.name), field.default is None
            if value is None and is_optional:
                continue
            # TFF takes 2.0 and "2" for the first two.
            if not is_optional and isinstance(value, float | str):
                whole = str(value).removesuffix(".0")
                if not whole.isdecimal():
                    raise checks.invalid(field.name, "a positive integer", checks.brief(value))
                value = int(whole)
            object.__setattr__(self, field.name, checks.integer(value, field.name, minimum=1))


def for_training_and_evaluation(
    train: ClientSpec, evaluation: ClientSpec | None, buffer_size: int, eval_batch_size: int
) -> tuple[ClientSpec, ClientSpec]:
    """A task's two arguments, with its own sizes for what they leave open."""
    checks.instance(train, ClientSpec, "train_client_spec")
    checks.instance(evaluation, ClientSpec | None, "eval_client_spec")
    first, second = (
        dataclasses.replace(spec, shuffle_buffer_size=spec.shuffle_buffer_size or buffer_size)
        for spec in (train, evaluation or ClientSpec(1, eval_batch_size, shuffle_buffer_size=1))
    )
    return first, second


def chosen_examples(spec: ClientSpec, dataset: Dataset, seed: int | None) -> Dataset:
    """Every step of `spec` but the batching."""
    if spec.shuffle_buffer_size != 1:
        dataset = dataset.shuffle(spec.shuffle_buffer_size, seed)
    if spec.num_epochs > 1:
        dataset = dataset.repeat(spec.num_epochs)
    return dataset if spec.max_elements is None else dataset.take(spec.max_elements)
