"""The `torch.computation` decorator."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fedcore import checks
from fedcore.arrays import namespace_of, using
from fedcore.arrays.namespace import Namespace
from fedcore.arrays.stacked import Stacked, StackedNamespace
from fedcore.ir import nodes
from fedcore.runtime import workers
from fedcore.runtime.eager import EagerFunction, Leaf
from fedcore.runtime.sequences.reading import ClientBatches
from fedcore.runtime.values.columns import Column, host_array
from fedcore.torch import language, made_up, randomness, undoing
from fedcore.tracing import computation as computations
from fedcore.tracing import local_results
from fedcore.tracing.context import SyncContext, get_context_stack
from fedcore.tracing.signatures import PythonFunction, Signature
from fedcore.types import FunctionType, SequenceType, TensorType, Type, arrays, nests
from fedcore.types.nests import Where

# Threads would share the modules that the function closes over, and PyTorch's generator.
_PACE = language.InTurn("looped, in PyTorch on one thread", is_looped=True)


@computations.decorator
def computation(*args: object) -> object:
    """Makes a PyTorch function a computation on unplaced tensors and sequences.

    Use it as `@computation(*types)` or as `computation(function, *types)`. Without types, a
    function that has parameters takes those of each call. It runs eagerly, for one client after
    another, on copies of its arguments on PyTorch's default device. A sequence arrives as an
    iterable of its elements. It first runs on made-up values, to find the type of its result.

    A size of the result that differs between those runs is unknown.
    """
    return computations.wrap(_trace, args)


def _trace(function: PythonFunction, signature: Signature, parameter: Type | None) -> nodes.Local:
    _check_parameter(parameter, signature.where)
    own = language.on_device(torch.get_default_device())

    def call(*leaves: Any) -> Any:
        argument = None if parameter is None else nests.pack(parameter, iter(leaves))
        with get_context_stack().install(_TorchContext(own.library)), using(own.library):
            return function.call(signature, parameter, argument)

    kinds, where = nests.leaf_types(parameter), Where(f"{signature.name}, result")
    body = _Body(call, _result_type(call, kinds, own.library, where), where)
    local = EagerFunction(own, signature.name, body, tuple(kinds), is_pure=False, pace=_PACE)
    return nodes.Local(FunctionType(parameter, body.result), signature.name, lambda: local)


def _check_parameter(parameter: Type | None, where: Where) -> None:
    for kind in nests.leaf_types(parameter):
        for leaf in nests.leaf_types(kind.element if isinstance(kind, SequenceType) else kind):
            made_up.check_numeric(leaf, where)


def _result_type(
    call: Callable[..., Any], kinds: Sequence[Any], library: Namespace, where: Where
) -> Type:
    """A size is unknown if it differs between runs on other values, and other unknown sizes."""

    def run(make: made_up.Maker, length: int) -> Any:
        def value(kind: Any) -> Any:
            if isinstance(kind, TensorType):
                return library.from_host(make(kind))
            leaves = nests.leaf_types(kind.element)
            return [nests.pack(kind.element, map(value, leaves)) for _ in range(length)]

        with undoing.writes_undone():
            return call(*map(value, kinds))

    returned, errors = [], []
    with randomness.keeping_global_generators(library.device):
        for size, fill, length in ((8, None, 2), (9, 1, 3), (32, 0, 1)):
            try:
                returned.append(run(made_up.maker(size, fill), length))
            except Exception as error:  # The function may refuse some values.
                errors.append(error)
    if not returned:
        raise errors[0]

    def leaf_type(value: Any, place: Where) -> TensorType:
        tensor = _to_tensor(value, None, library, place)
        return TensorType(library.dtype(tensor), tensor.shape)

    first = local_results.result_type(returned[0], where, leaf_type)
    runs = zip(*(nests.flatten(value, first, where) for value in returned), strict=True)

    def common_type(_: Any, place: Where) -> Type:
        found = [leaf_type(value, place) for value, _, _ in next(runs)]
        shapes = [cast(tuple[int, ...], kind.shape) for kind in found]
        if len(set(map(len, shapes))) > 1:
            return TensorType(found[0].dtype, None)
        sizes = (x[0] if len(set(x)) == 1 else None for x in zip(*shapes, strict=True))
        return TensorType(found[0].dtype, list(sizes))

    return local_results.result_type(returned[0], where, common_type)


def _to_tensor(value: Any, kind: Any, library: Namespace, where: Where) -> Tensor:
    if isinstance(value, torch.Tensor):
        return value.to_dense().to(library.device)
    wanted: Any = arrays.infer_type(value, where) if kind is None else kind
    made_up.check_numeric(wanted, where)
    return library.from_host(np.array(arrays.to_array(value, wanted, where)))


def _checked(value: Any, kind: Any, library: Namespace, where: Where) -> Tensor:
    tensor = _to_tensor(value, kind, library, where)
    if (dtype := library.dtype(tensor)) != kind.dtype or tensor.shape != kind.shape:
        nests.check_assignable(kind, TensorType(dtype, tensor.shape), where)
    return tensor


@dataclasses.dataclass(frozen=True)
class _Body:
    """`call` takes one client's leaves."""

    call: Callable[..., Any]
    result: Type
    where: Where

    def __call__(self, *leaves: Leaf) -> list[Stacked]:
        space, rows = cast(StackedNamespace, namespace_of()), []
        given = [x.for_all() if isinstance(x, Stacked) else x for x in leaves]
        for client in range(space.count):
            workers.check_stopped()
            own = (_of_client(x, client, space.library) for x in given)
            results = nests.flatten(self.call(*own), self.result, self.where)
            # A result may be a module's parameter, which the next client changes.
            rows.append(
                [_checked(x, kind, space.library, at).detach().clone() for x, kind, at in results]
            )
        return [Stacked(space, torch.stack(each)) for each in zip(*rows, strict=True)]


def _of_client(leaf: Any, client: int, library: Namespace) -> Any:
    if isinstance(leaf, Column):
        return _Elements(leaf.chunk(client, client + 1), library)
    return leaf[client].clone()


class _Elements:
    """One client's sequence. Each loop over it is another pass."""

    def __init__(self, column: Column, library: Namespace) -> None:
        self._batches, self._library = ClientBatches(column), library
        self._element = cast(SequenceType, column.kind).element

    def __iter__(self) -> Iterator[Any]:
        for leaves in next(self._batches.each()):
            workers.check_stopped()
            yield nests.pack(self._element, map(self._library.from_host, leaves))


class _TorchContext(SyncContext):
    """Calls a local computation. Gradients pass through one in PyTorch."""

    def __init__(self, library: Namespace) -> None:
        self._library = library

    def invoke(self, comp: computations.Computation, arg: Any) -> Any:
        node, signature = computations.node_of(comp), computations.signature_of(comp)
        if not isinstance(node, nodes.Local):
            raise ValueError(
                f"The federated computation {signature.name} cannot be called inside a "
                "torch.computation; only local computations can."
            )
        function, parameter, library = node.traced(), node.type.parameter, self._library
        body = getattr(function, "body", None)
        leaves = () if parameter is None else nests.flatten(arg, parameter, signature.where)
        given = [self._argument(*leaf, isinstance(body, _Body)) for leaf in leaves]
        if isinstance(body, _Body):
            return body.call(*given)
        results = function.run(list(map(library.to_host, given)))
        copies = (library.from_host(np.array(host_array(x))) for x in results)
        return nests.pack(node.type.result, copies)

    def _argument(self, value: Any, kind: Type, where: Where, takes_sequences: bool) -> Any:
        if not isinstance(kind, SequenceType):
            return _checked(value, kind, self._library, where).clone()
        if not (takes_sequences and isinstance(value, Iterable)):
            raise where.mismatch("a sequence for another torch.computation", checks.brief(value))
        return value
