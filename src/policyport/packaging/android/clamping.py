"""Finding the infinite readings that a policy makes finite itself, before they can become NaN.

LiteRT drops a NaN at a ReLU, a clip or an argmax, and then gives an ordinary action. So an infinity is safe
there only where the policy clamps it.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from policyport.bundle.reading import Bundle
from policyport.contract.signature import Role
from policyport.contract.spaces import Box, leaves
from policyport.contract.trace import Arrays
from policyport.graph.primitives import FLOAT
from policyport.graph.program import PRODUCTS, Node, Program, Value
from policyport.packaging.base import read_policy
from policyport.targets.c.checks import allows_infinity
from policyport.verification.infinity import grow_by_halving

_MOST_TRIALS = 256  # for each input and sign; what they leave open counts as not clamped


def clamped_spaces(bundle: Bundle) -> dict[str, Box]:
    """Give the space of each input that allows infinity, with a finite bound where that is not clamped."""
    manifest, parts = bundle.manifest, leaves(bundle.manifest.observation_space)
    spaces = {spec.name: parts[spec.path] for spec in manifest.signature.having(Role.OBSERVATION)}
    endless = {name: x for name, x in spaces.items() if isinstance(x, Box) and allows_infinity(x)}
    if not endless:
        return {}
    kept = manifest.signature.having(Role.NEXT_STATE, Role.ACTION)
    program = read_policy(bundle).one_row()
    program = Program(program.inputs, {spec.name: program.outputs[spec.name] for spec in kept})
    row = {name: array[:1] for name, array in bundle.trace().inputs.items()}
    row = {name: np.nan_to_num(x, posinf=1, neginf=-1) for name, x in row.items()}
    row |= manifest.signature.initial_state(1)
    largest = np.finfo(FLOAT).max
    return {
        name: replace(
            space,
            low=np.where(_clamped(program, row, name, space.low, -np.inf), -np.inf, -largest),
            high=np.where(_clamped(program, row, name, space.high, np.inf), np.inf, largest),
        )
        for name, space in endless.items()
    }


def _clamped(program: Program, row: Arrays, name: str, bound: np.ndarray, infinity: float) -> np.ndarray:
    """Find, by halving, elements of the input `name` that may all hold `infinity` at once."""

    def flags(elements: np.ndarray) -> np.ndarray:
        return np.isin(np.arange(bound.size), elements).reshape(bound.shape)

    def are_clamped(elements: np.ndarray) -> bool:
        return _stays_sound(program, row | {name: np.where(flags(elements), infinity, row[name])})

    allowed = np.flatnonzero(bound == infinity)
    return flags(grow_by_halving(allowed[:0], allowed, are_clamped, _MOST_TRIALS))


def _stays_sound(program: Program, feeds: Arrays) -> bool:
    """Say whether no NaN arises on the way, and no infinity reaches a layer's weights or an output."""
    faults = []

    def observe(node: Node, read: Callable[[Value], np.ndarray]) -> None:
        is_fed_infinity = node.op in PRODUCTS and not all(np.isfinite(read(x)).all() for x in node.inputs)
        if is_fed_infinity or np.isnan(read(node.output)).any():
            faults.append(node)

    outputs = program.run(feeds, observe)
    return not faults and all(np.isfinite(x).all() for x in outputs.values())
