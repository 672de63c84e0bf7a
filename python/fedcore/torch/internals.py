"""All of PyTorch's private API that fedcore uses. The tests of randomness hold it to its word."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

# PyTorch registers nothing under this key, and it comes before vmap and autograd.
_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = torch._C._parse_dispatch_key(_KEY_NAME)
_OWN_KEYS = torch._C.DispatchKeySet(_KEY)

_registering = threading.Lock()
_intercepted: set[str] = set()
_stand_ins: list[object] = []

transform_level = torch._C._functorch.maybe_current_level
outside_transforms = torch._C._DisableFuncTorch
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
copy_all = torch._foreach_copy_
add_all = torch._foreach_add_


@functools.cache
def _libraries() -> tuple[Any, Any]:
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    return torch.library.Library("aten", "IMPL"), others


def intercept(name: str, kernel: Callable[..., Any]) -> None:
    """While `intercepting`, `kernel(proceed, *args, **kwargs)` stands in for an aten overload."""
    operation = functools.reduce(getattr, name.split("."), torch.ops.aten)

    def with_keys(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return kernel(functools.partial(operation.redispatch, keys - _OWN_KEYS), *args, **kwargs)

    with _registering:
        if name not in _intercepted:
            _libraries()[0].impl(operation, with_keys, _KEY_NAME, with_keyset=True)
            _intercepted.add(name)


def intercepting() -> Any:
    """A context for this thread alone."""
    return torch._C._IncludeDispatchKeyGuard(_KEY)


def outside_step() -> Any:
    """A context in which this thread neither intercepts nor autocasts."""
    return torch._C._ExcludeDispatchKeyGuard(_OWN_KEYS.add(torch._C.DispatchKey.AutocastCPU))


@contextlib.contextmanager
def generator_as(stand_in: object) -> Iterator[None]:
    """While any thread is in such a block, the functions of `torch.random` call a stand-in.

    No dispatch key sees them. `torch.default_generator` and the kernels are not affected.
    """
    with _registering:
        _stand_ins.append(stand_in)
        torch.random.default_generator = stand_in
    try:
        yield
    finally:
        with _registering:
            _stand_ins.pop()
            if not _stand_ins:
                torch.random.default_generator = torch.default_generator


def operations_with_generators() -> dict[str, int | None]:
    """Each with the place of its generator, or None if that is a keyword."""
    return {
        f"{schema.name.removeprefix('aten::')}.{schema.overload_name or 'default'}": (
            None if argument.kwarg_only else place
        )
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::")
        for place, argument in enumerate(schema.arguments)
        if argument.name == "generator"
    }


def batched(tensor: Tensor, level: int) -> Tensor:
    """Inside the `vmap` of that level: each client's row."""
    return torch._C._functorch._add_batch_dim(tensor, 0, level)


def attention_by_products(*args: Any, **kwargs: Any) -> Tensor:
    """`scaled_dot_product_attention`, in operations that `vmap` has rules for."""
    query, key, value, mask, *others = (*args, None) if len(args) == 3 else args
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(query.dtype)
    return torch._scaled_dot_product_attention_math(query, key, value, mask, *others, **kwargs)[0]


def stores_of(module: torch.nn.Module) -> Iterator[tuple[str, Any, str]]:
    """For each parameter, and then each buffer: its name, the mapping it is in, and its key."""
    modules = list(module.named_modules(remove_duplicate=False))
    for kind in ("_parameters", "_buffers"):
        for prefix, owner in modules:
            for key, tensor in (store := getattr(owner, kind)).items():
                if tensor is not None:
                    yield f"{prefix}.{key}" if prefix else key, store, key


def writes_to(tensor: Tensor) -> int:
    """A count that rises with operations in place, but for those through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def has_step_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def is_summed(metric: Any, state: str) -> bool:
    """Whether torchmetrics joins that state of several processes by adding."""
    return getattr(metric._reductions[state], "__name__", None) == "dim_zero_sum"


def mark_updated(metric: Any) -> None:
    metric._update_count, metric._computed = 1, None


def is_batch_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def is_view(tensor: Tensor) -> bool:
    return bool(tensor._is_view())
