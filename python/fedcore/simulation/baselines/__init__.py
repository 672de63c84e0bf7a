"""The tasks that papers in this field compare on: data, its preprocessing and a model.

Each task takes a `ClientSpec` for training, and optionally one for evaluation. By default,
evaluation makes one pass in order. A task's `debug_seed` fixes its first weights, its dropout, the
order of its examples and its random crops.

The models are built with `tf.keras`, which is Keras 3 unless you have chosen Keras 2. Their weights
have TFF's shapes and order, and the tests hold their batches and results equal to TFF's. So, as
there:

- The text models' loss is the mean over all steps, padding included. Their other metrics leave
  padding out.
- The ResNets shrink a picture only in their first convolution and pooling.
- The Stack Overflow tasks look for the vocabularies in `~/.keras`, whatever their `cache_dir`.

Shakespeare's pipeline goes through `tf.data`, since one snippet becomes several sequences. The
other tasks' do not, once four or more clients have used them.
"""

from typing import TYPE_CHECKING

from fedcore._lazy import lazy_attributes

if TYPE_CHECKING:
    from fedcore.simulation.baselines import cifar100, emnist, shakespeare, stackoverflow
    from fedcore.simulation.baselines.client_spec import ClientSpec
    from fedcore.simulation.baselines.task import BaselineTask
    from fedcore.simulation.baselines.task_datasets import BaselineTaskDatasets

__all__ = [
    "BaselineTask",
    "BaselineTaskDatasets",
    "ClientSpec",
    "cifar100",
    "emnist",
    "shakespeare",
    "stackoverflow",
]

__getattr__, __dir__ = lazy_attributes(
    __name__,
    {
        "BaselineTask": f"{__name__}.task",
        "BaselineTaskDatasets": f"{__name__}.task_datasets",
        "ClientSpec": f"{__name__}.client_spec",
        "cifar100": None,
        "emnist": None,
        "shakespeare": None,
        "stackoverflow": None,
    },
)
