"""Which operations keep a batch's rows apart.

An equation is given as it was traced for two sizes of batch. An array's row axis is the one whose
size differs. Along it, all entries of the first row come before those of the second, and so on.
"""

import math
from collections.abc import Sequence
from typing import Any

_ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp clz complex conj convert_element_type copy cos cosh
    device_put digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac imag
    integer_pow is_finite le le_to lgamma log log1p logistic lt lt_to max min mul name ne neg
    nextafter not or polygamma pow random_fold_in random_seed random_unwrap random_wrap real
    reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical
    sign sin sinh sqrt square stage stop_gradient sub tan tanh xor
    """.split()  # noqa: SIM905
)
# The setting that names the axes along which each works.
_ALONG = {
    **dict.fromkeys(["argmax", "argmin", "reduce_and", "reduce_or", "reduce_prod"], "axes"),
    **dict.fromkeys(["reduce_max", "reduce_min", "reduce_sum"], "axes"),
    **dict.fromkeys(["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"], "axis"),
    **dict.fromkeys(["split", "top_k", "unstack"], "axis"),
    **dict.fromkeys(["concatenate", "sort"], "dimension"),
    "rev": "dimensions",
}
# Those that only run the programs inside them.
CALLS = frozenset(
    ["jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "cond", "while"]
)
# The settings that may follow the size of the batch.
SIZES = frozenset(["shape", "new_sizes", "limit_indices", "slice_sizes"])

Axes = list[int | None]


class MixedError(Exception):
    """Padding might change the result. The message says where."""


def row_axis(large: Any, small: Any, sizes: tuple[int, int]) -> int | None:
    """That of one array's two abstract values, at those sizes of batch."""
    if large == small:
        return None
    a, b = getattr(large, "shape", ()), getattr(small, "shape", ())
    if len(a) == len(b) and large.dtype == small.dtype:
        axes = [axis for axis in range(len(a)) if a[axis] != b[axis]]
        if len(axes) == 1 and divmod(a[axes[0]], sizes[0]) == (b[axes[0]] / sizes[1], 0):
            return axes[0]
    raise MixedError(f"an array of shape {list(a)}")


def sums_rows(equation: Any, given: Axes) -> bool:
    """Whether it reduces its first operand's rows, which a neutral value in the padding mends."""
    name, settings = equation.primitive.name, equation.params
    if name == "dot_general":
        return given[0] in settings["dimension_numbers"][0][0]
    return name in ("reduce_sum", "reduce_max", "reduce_min") and given[0] in settings["axes"]


def picks_rows(equation: Any, given: Axes, width: int) -> bool:
    """Whether it takes single rows of its first operand by their numbers."""
    if (
        equation.primitive.name != "gather"
        or given[0] is None
        or not _takes_repeats(equation, given)
    ):
        return False
    settings, rows = equation.params, equation.invars[0].aval.shape[given[0]]
    is_indexed = given[0] in settings["dimension_numbers"].start_index_map
    return is_indexed and settings["slice_sizes"][given[0]] == 1 and rows == width


def keeps_apart(equation: Any, given: Axes, made: Axes) -> bool:
    """Whether each row of its results depends on that row of its operands, and on no other."""
    name, settings = equation.primitive.name, equation.params
    if name in CALLS:
        return True
    if name == "scan":
        first = settings["num_consts"] + settings["num_carry"]
        return 0 not in given[first:]
    axis, result = next((x for x in given if x is not None), None), made[0]
    if result is None:
        return False
    is_alike = all(x in (None, axis) for x in given)
    if name in _ELEMENTWISE or name in ("transpose", "squeeze", "stack", "broadcast_in_dim"):
        return is_alike
    if name in _ALONG:
        along = settings.get(_ALONG[name], -1)
        along = along if isinstance(along, tuple) else [along % equation.invars[0].aval.ndim]
        return is_alike and axis not in along
    if name == "iota":
        return settings["dimension"] != result
    after = equation.outvars[0].aval.shape
    if name in ("random_bits", "random_split"):
        # A number follows from its place in the array, so the first rows' do not change.
        return axis is not None or math.prod(after[:result]) == 1
    before = equation.invars[0].aval.shape
    if name == "reshape":
        return not settings["dimensions"] and math.prod(before[:axis]) == math.prod(after[:result])
    if name == "dot_general":
        return not sums_rows(equation, given)
    if name == "conv_general_dilated":
        is_batch = given == [settings["dimension_numbers"].lhs_spec[0], None]
        return is_batch and settings["batch_group_count"] == 1
    if name == "gather":
        return _gathers_within_rows(equation, given)
    is_whole = axis is not None and given[0] == result and before[axis] == after[result]
    if name in ("slice", "dynamic_slice", "tile"):
        return is_whole
    if name == "dynamic_update_slice":
        return is_whole and given[1] == axis and equation.invars[1].aval.shape[axis] == before[axis]
    if name in ("scatter", "scatter-add"):
        return is_whole and _scatters_within_rows(equation, given)
    if name == "pad":
        return is_whole and not any(settings["padding_config"][axis])
    if name in ("reduce_window_max", "reduce_window_min", "reduce_window_sum"):
        is_single = settings["window_dimensions"][result] == 1
        return is_whole and is_single and not any(settings["padding"][result])
    return False


def _takes_repeats(gather: Any, given: Axes) -> bool:
    """Whether its indices may have padding."""
    has_promise = gather.params["unique_indices"] or gather.params["indices_are_sorted"]
    return not has_promise and given[1] != gather.invars[1].aval.ndim - 1


def _gathers_within_rows(equation: Any, given: Axes) -> bool:
    numbers, (table, indices) = equation.params["dimension_numbers"], given
    if table is None:
        return _takes_repeats(equation, given)
    if table in numbers.operand_batching_dims:
        return True
    is_whole = equation.params["slice_sizes"][table] == equation.invars[0].aval.shape[table]
    return indices is None and is_whole and table not in numbers.start_index_map


def _scatters_within_rows(equation: Any, given: Sequence[Any]) -> bool:
    numbers, (table, indices, updates) = equation.params["dimension_numbers"], given
    if table in numbers.operand_batching_dims:
        return True
    if indices is not None or updates is None or table in numbers.scatter_dims_to_operand_dims:
        return False
    shapes = [operand.aval.shape for operand in equation.invars]
    return updates in numbers.update_window_dims and shapes[2][updates] == shapes[0][table]
