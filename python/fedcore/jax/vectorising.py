"""Whether `vmap` gives each client what it would get alone, and for how many clients it pays."""

from typing import Any

import jax
from jax.extend import core

from fedcore.jax import programs, windows

# What the clients of one `vmap` may take in all their arrays: a CPU's cache, or enough for a GPU.
_HOST_STEP_BYTES = 2 << 20
_DEVICE_STEP_BYTES = 2 << 30
# On a CPU, a few large clients are slower together than one after another.
_LEAST_HOST_LANES = 16
# Those that run until their operands tell them to stop.
_OPEN_ENDED = {"while", "random_gamma"}
_GUARDED_LOOP = "it has a loop that only some clients may enter"


def lanes_for(program: Any, factor: int = 1, is_guarded: bool = False) -> tuple[int, str]:
    """The most clients that should go through one `vmap` of `program`, and words for `explain`.

    If they are small enough for one, `factor` times the usual number do. If it
    `is_guarded`, it also runs for clients whose results are dropped.
    """
    budget = _HOST_STEP_BYTES if windows.is_on_host() else _DEVICE_STEP_BYTES
    lanes = budget // max(programs.bytes_made(program.jaxpr), 1)
    is_large = lanes < (_LEAST_HOST_LANES if windows.is_on_host() else 2)
    reason = _hazard(program, is_guarded) or (
        "clients are large" if is_large else _refusal(program)
    )
    return (1, f"looped, because {reason}") if reason else (factor * lanes, "vectorised")


def outside_reach(program: Any) -> str | None:
    """What in `program` could see, outside JAX, the values that are computed only to be dropped."""
    if program.effects:
        return "effects"
    has_calls = any("vmap_method" in item.params for item in programs.equations(program.jaxpr))
    return "calls of code outside JAX" if has_calls else None


def _hazard(program: Any, is_guarded: bool) -> str | None:
    """Why `vmap` might change a result, or never end."""
    if found := outside_reach(program):
        return f"it has {found}"
    if is_guarded and _may_not_end(program.jaxpr):
        return _GUARDED_LOOP
    for equation in programs.equations(program.jaxpr):
        name = equation.primitive.name
        if name == "custom_vmap_call":
            return "it has its own rule for vmap"
        if name in ("rng_bit_generator", "rng_uniform") or uses_other_keys(equation):
            return "vmap would change its random numbers"
        # Under `vmap` all clients run every branch, and a loop's body until the last one is done.
        is_guard = name in ("cond", "while") and "branches_platforms" not in equation.params
        if is_guard and any(map(_may_not_end, core.jaxprs_in_params(equation.params))):
            return _GUARDED_LOOP
    return None


def uses_other_keys(equation: Any) -> bool:
    """Whether it takes keys of another generator than JAX's default."""
    keys = (operand.aval for operand in equation.invars if programs.is_key(operand.aval))
    return any(str(key.dtype) != "key<fry>" for key in keys)


def _may_not_end(jaxpr: Any) -> bool:
    return any(item.primitive.name in _OPEN_ENDED for item in programs.equations(jaxpr))


def _refusal(program: Any) -> str | None:
    specs = [jax.ShapeDtypeStruct((2, *x.shape), x.dtype) for x in program.in_avals]
    try:
        jax.eval_shape(jax.vmap(core.jaxpr_as_fun(program), axis_size=2), *specs)
    except (NotImplementedError, TypeError, ValueError) as error:
        return f"vmap refuses it ({str(error).splitlines()[0]})"
    return None
