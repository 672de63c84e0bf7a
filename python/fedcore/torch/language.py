"""PyTorch, on one device, as a local language of the runtime."""

import concurrent.futures
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from fedcore.runtime import workers
from fedcore.runtime.eager import EagerLanguage, Leaf, Pace
from fedcore.runtime.language import CompiledPass, Values
from fedcore.runtime.plan.scheduling import Pass
from fedcore.runtime.plan.steps import Slot
from fedcore.runtime.twins import PassWithTwins
from fedcore.torch import namespace

_setting_threads = threading.Lock()


class InTurn(Pace):
    """The pace of a function whose chunks must not run at the same time."""


class _Torch(EagerLanguage):
    def __init__(self, device: torch.device) -> None:
        super().__init__("PyTorch", namespace.on_device(device))
        self._device = device

    def __reduce__(self) -> tuple[Any, ...]:
        return on_device, (self._device,)

    def compile_pass(self, step: Pass) -> CompiledPass:
        return _TorchPass(step, self.library)


@functools.cache
def on_device(device: torch.device) -> EagerLanguage:
    return _Torch(device)


class _TorchPass(PassWithTwins):
    def run(self, values: Values, clients: range, threads: int) -> list[Any]:
        takes_turns = any(isinstance(function.pace, InTurn) for function in self._functions)
        return super().run(values, clients, 1 if takes_turns else threads)

    def _outputs(self, values: Values, rows: range) -> dict[Slot, Leaf]:
        _set_own_threads(max(workers.available_cores() // workers.busy_threads(), 1))
        return super()._outputs(values, rows)


def _set_own_threads(count: int) -> None:
    """For this thread's kernels. PyTorch also makes it the default of new threads; undo that."""
    with _setting_threads:
        if torch.get_num_threads() != count:
            default = _on_new_thread(torch.get_num_threads)
            torch.set_num_threads(count)
            _on_new_thread(torch.set_num_threads, default)


def _on_new_thread(function: Callable[..., Any], *args: Any) -> Any:
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return workers.result_of(pool.submit(function, *args))
