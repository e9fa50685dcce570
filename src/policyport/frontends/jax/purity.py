"""Refuse a JAX function whose action rests on Python's memory, clocks or random draws."""

from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from policyport.frontends import trees
from policyport.frontends.purity.examining import examine
from policyport.frontends.purity.trials import Trial
from policyport.frontends.purity.values import contents


def require_pure(function: Any, call: Callable[[Any], Any], inputs: Any) -> None:
    """Compare what JAX traces of `call`, which acts with the user's `function` on the nested `inputs`."""
    arrays = {path: jax.numpy.asarray(x) for path, x in trees.arrays(inputs).items()}

    def flat(*given: Any) -> list[Any]:
        return list(trees.arrays(call(trees.filled(inputs, dict(zip(arrays, given, strict=True))))).values())

    def outcome(trial: Trial) -> Any:
        traced = jax.make_jaxpr(lambda *given: flat(*given))(*arrays.values())  # JAX caches by the function
        program, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
        used = {id(x) for part in program.eqns for x in part.invars} | set(map(id, program.outvars))
        constants = zip(program.constvars, traced.consts, strict=True)
        return str(program), [contents(x) for at, x in constants if id(at) in used]

    examine(function, lambda: flat(*arrays.values()), outcome).require_pure()
