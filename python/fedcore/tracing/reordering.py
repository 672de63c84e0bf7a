"""Dicts whose keys have changed places, as JAX sorts those of every dict that it maps over."""

from collections import OrderedDict
from collections.abc import Mapping

from fedcore.ir import nodes
from fedcore.tracing import values
from fedcore.tracing.computation import node_of
from fedcore.tracing.federated import federated_computation
from fedcore.types import FederatedType, FunctionType, StructType, Type, core, nests


def in_order_of(target: Type, source: Type) -> Type:
    """`source`, with the keys of its dicts in the order that they have in `target`."""
    if isinstance(target, FederatedType) and isinstance(source, FederatedType):
        member = in_order_of(target.member, source.member)
        return FederatedType(member, source.placement, source.all_equal)
    if not isinstance(target, StructType) or not isinstance(source, StructType):
        return source
    names = nests.names_of(source)
    order = nests.align(target, names)
    is_free = _is_unordered(target) or _is_unordered(source)
    if order is None or not (is_free or order == range(len(source))):
        return source
    children = [in_order_of(child, source[at]) for child, at in zip(target, order, strict=True)]
    return core.struct_type(tuple(names[at] for at in order), children, nests.form_of(source))


def _is_unordered(struct: StructType) -> bool:
    container = struct.python_container or tuple
    return issubclass(container, Mapping) and not issubclass(container, OrderedDict)


def fits(target: Type, source: Type) -> bool:
    """Whether `target` is assignable from `source`, but for the order of keys."""
    return target.is_assignable_from(source) or target.is_assignable_from(
        in_order_of(target, source)
    )


def check_fits(target: Type, source: Type, where: nests.Where) -> None:
    nests.check_assignable(target, in_order_of(target, source), where)


def in_order(function: nodes.Node[FunctionType], target: Type) -> nodes.Node[FunctionType]:
    """`function`, with the keys of its result in the order that they have in `target`."""
    parameter, result = function.type.parameter, function.type.result
    if target.is_assignable_from(result) or (ordered := in_order_of(target, result)) == result:
        return function
    call = values.Value(function)
    if parameter is None:
        return node_of(federated_computation(lambda: values.to_value(call(), ordered)))
    return node_of(federated_computation(lambda x: values.to_value(call(x), ordered), parameter))
