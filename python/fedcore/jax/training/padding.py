"""Runs the program for a full batch on a short one, and gives what the short one's program would.

The two traces are compared, equation by equation. The padding repeats the batch's first row, so it
holds no value that the model would not meet anyway, and it is left out of every sum over the rows.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fedcore.jax import vectorising
from fedcore.jax.programs import is_key
from fedcore.jax.training import rows
from fedcore.jax.training.rows import MixedError

# An equation's number in each of the nested `jit`s around it, and in the innermost.
_Path: TypeAlias = tuple[int, ...]
# Their values follow from their places, so their padding is made to repeat the first row too.
_BY_PLACE = ("iota", "random_bits")


@dataclasses.dataclass
class _Differences:
    # The row axis of the operand that is reduced or picked from, or of a result of `_BY_PLACE`.
    masked: dict[_Path, int] = dataclasses.field(default_factory=dict)
    # The short batch's value of each operand that is a constant such as the batch's size.
    constants: dict[_Path, Any] = dataclasses.field(default_factory=dict)


class Padded:
    """`program` is for `width` rows, and `shorter` for one fewer. Raises a `MixedError`."""

    def __init__(self, program: Any, shorter: Any, width: int) -> None:
        self._program, self._width = program, width
        self._edits = _Comparison((width, width - 1)).of(program, shorter)
        self._opened = {
            path[:depth]
            for path in (*(p[:-1] for p in self._edits.constants), *self._edits.masked)
            for depth in range(len(path))
        }
        # For each of the constants, its value at each size of batch that has been admitted.
        self.constants = [
            np.full(width + 1, np.asarray(literal.val), literal.aval.dtype)
            for literal in map(self._literal, self._edits.constants)
        ]

    def _literal(self, path: _Path) -> Any:
        jaxpr = self._program.jaxpr
        for number in path[:-2]:
            jaxpr = jaxpr.eqns[number].params["jaxpr"].jaxpr
        return jaxpr.eqns[path[-2]].invars[path[-1]]

    def admit(self, program: Any, size: int) -> bool:
        """Whether `call` can stand for this program, of fewer rows. If so, it now does."""
        try:
            found = _Comparison((self._width, size)).of(self._program, program)
        except MixedError:
            return False
        if found.masked != self._edits.masked or found.constants.keys() - self._edits.constants:
            return False
        for table, path in zip(self.constants, self._edits.constants, strict=True):
            table[size] = found.constants.get(path, table[-1])
        return True

    def call(self, constants: Sequence[Any], size: Any, *inputs: Any) -> list[Any]:
        """Inside a trace: the results for `size` rows, with padding after them."""
        own = {path: x[size] for path, x in zip(self._edits.constants, constants, strict=True)}
        return self._run(self._program, inputs, (), own, size)

    def _run(self, program: Any, inputs: Any, at: _Path, own: Any, size: Any) -> list[Any]:
        if at not in self._opened:
            return core.jaxpr_as_fun(program)(*inputs)
        jaxpr = program.jaxpr
        known = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *inputs], strict=True)
        )

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else known[atom]

        for number, equation in enumerate(jaxpr.eqns):
            path, name = (*at, number), equation.primitive.name
            given = [own.get((*path, i), read(atom)) for i, atom in enumerate(equation.invars)]
            if name == "jit":
                made = self._run(equation.params["jaxpr"], given, path, own, size)
            elif path in self._edits.masked:
                made = self._masked(jaxpr, equation, given, self._edits.masked[path], size)
            else:
                made = _applied(jaxpr, equation, given)
            known.update(zip(equation.outvars, made, strict=True))
        return list(map(read, jaxpr.outvars))

    def _masked(self, jaxpr: Any, equation: Any, given: Any, axis: int, size: Any) -> list[Any]:
        name, settings = equation.primitive.name, equation.params
        if name in _BY_PLACE:
            (made,) = _applied(jaxpr, equation, given)
            by_row = made.reshape(self._width, -1)
            return [
                jnp.where(self._is_real(by_row, 0, size), by_row, by_row[:1]).reshape(made.shape)
            ]
        (table, *rest), modes = given, jax.lax.GatherScatterMode
        if name != "gather":
            filler = _neutral(name, table.dtype)
        elif settings["mode"] == modes.FILL_OR_DROP:
            is_row = np.array(settings["dimension_numbers"].start_index_map) == axis
            indices = jnp.where(is_row & (rest[0] >= size), self._width, rest[0])
            return _applied(jaxpr, equation, [table, indices])
        else:
            # An index past the last row reads that row, and unless it is clipped has no gradient.
            filler = jax.lax.dynamic_index_in_dim(table, size - 1, axis)
            filler = filler if settings["mode"] == modes.CLIP else jax.lax.stop_gradient(filler)
        kept = jnp.where(self._is_real(table, axis, size), table, filler)
        return _applied(jaxpr, equation, [kept, *rest])

    def _is_real(self, array: Any, axis: int, size: Any) -> Any:
        places = jax.lax.broadcasted_iota(np.int32, array.shape, axis)
        return places < size * (array.shape[axis] // self._width)


def _neutral(name: str, dtype: Any) -> Any:
    if name not in ("reduce_max", "reduce_min"):
        return np.zeros((), dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        return np.array(-np.inf if name == "reduce_max" else np.inf, dtype)
    return np.array(np.iinfo(dtype).min if name == "reduce_max" else np.iinfo(dtype).max, dtype)


def _applied(jaxpr: Any, equation: Any, given: Sequence[Any]) -> list[Any]:
    operands = [core.Var(atom.aval) for atom in equation.invars]
    alone = jaxpr.replace(
        constvars=[],
        invars=operands,
        outvars=equation.outvars,
        eqns=[equation.replace(invars=operands)],
    )
    return jax.core.eval_jaxpr(alone, [], *given)


class _Comparison(NamedTuple):
    sizes: tuple[int, int]

    def of(self, large: Any, small: Any) -> _Differences:
        # A callback or an effect would see the padding.
        if reason := vectorising.outside_reach(large):
            raise MixedError(reason)
        found = _Differences()
        self._programs(large, small, (), found)
        return found

    def _programs(self, large: Any, small: Any, at: _Path | None, found: _Differences) -> None:
        """`at` is None inside a loop or the like, where nothing can be edited."""
        consts = zip(getattr(large, "consts", ()), getattr(small, "consts", ()), strict=False)
        large, small = getattr(large, "jaxpr", large), getattr(small, "jaxpr", small)
        if list(_wiring(large)) != list(_wiring(small)) or not all(_same(*x) for x in consts):
            raise MixedError("Python code that depends on their number")
        for number, pair in enumerate(zip(large.eqns, small.eqns, strict=True)):
            self._equations(*pair, None if at is None else (*at, number), found)
        if any(_changed_literals(large.outvars, small.outvars)):
            raise MixedError("their number")

    def _equations(self, large: Any, small: Any, at: _Path | None, found: _Differences) -> None:
        name = large.primitive.name
        for operand, value in _changed_literals(large.invars, small.invars):
            if at is None or np.ndim(value):
                raise MixedError("their number")
            found.constants[(*at, operand)] = value
        given, made = (
            self._axes(large.invars, small.invars),
            self._axes(large.outvars, small.outvars),
        )
        for key, setting in large.params.items():
            other = small.params[key]
            if programs := list(zip(_programs_in(setting), _programs_in(other), strict=False)):
                for pair in programs:
                    self._programs(*pair, at if name == "jit" else None, found)
            elif key not in rows.SIZES and not _is_alike(setting, other):
                raise MixedError(name)
        if all(axis is None for axis in (*given, *made)):
            if any(large.params.get(key) != small.params.get(key) for key in rows.SIZES):
                raise MixedError(name)
        elif at is not None and (
            rows.sums_rows(large, given) or rows.picks_rows(large, given, self.sizes[0])
        ):
            found.masked[at] = given[0]
        elif at is not None and name == "iota" and made[0] == large.params["dimension"] == 0:
            found.masked[at] = 0
        elif not rows.keeps_apart(large, given, made):
            raise MixedError(name)
        elif name.startswith("random_") and not _draws_by_place(large):
            raise MixedError("their random numbers")
        elif name == "random_bits" and at is not None and made[0] == 0:
            found.masked[at] = 0

    def _axes(self, large: Sequence[Any], small: Sequence[Any]) -> list[Any]:
        return [
            rows.row_axis(a.aval, b.aval, self.sizes) for a, b in zip(large, small, strict=True)
        ]


def _draws_by_place(equation: Any) -> bool:
    return jax.config.jax_threefry_partitionable and not vectorising.uses_other_keys(equation)


def _programs_in(setting: Any) -> list[Any]:
    items = setting if isinstance(setting, tuple) else (setting,)
    return [item for item in items if isinstance(item, core.Jaxpr | core.ClosedJaxpr)]


def _is_alike(setting: Any, other: Any) -> bool:
    """Each trace wraps its rules for derivatives anew, and a NaN does not equal itself."""
    is_code = callable(setting) or hasattr(setting, "call_wrapped")
    return is_code or setting == other or (isinstance(setting, float) and _same(setting, other))


def _wiring(jaxpr: Any) -> Iterator[object]:
    """All of a program but its shapes, settings and constants."""
    numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def named(atoms: Sequence[Any]) -> list[int | None]:
        return [None if isinstance(atom, core.Literal) else numbers[atom] for atom in atoms]

    yield len(jaxpr.constvars), len(jaxpr.invars)
    for equation in jaxpr.eqns:
        yield equation.primitive, sorted(equation.params), named(equation.invars)
        yield [numbers.setdefault(var, len(numbers)) for var in equation.outvars]
    yield named(jaxpr.outvars)


def _changed_literals(large: Sequence[Any], small: Sequence[Any]) -> list[tuple[int, Any]]:
    pairs = enumerate(zip(large, small, strict=True))
    return [
        (index, np.asarray(b.val))
        for index, (a, b) in pairs
        if isinstance(a, core.Literal) and not _same(a.val, b.val)
    ]


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    a, b = (np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in (a, b))
    return a.shape == b.shape and a.tobytes() == b.tobytes()
