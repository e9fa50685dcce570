"""Whether the order of equal values in a sort changes a policy's action."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.findings import note
from policyport.contract.reference import ReferenceInput
from policyport.contract.settings import ANY_TIE_ORDER
from policyport.contract.spaces import Leaf
from policyport.frontends import trees
from policyport.frontends.patches import own_randomness
from policyport.frontends.step import StepOutput
from policyport.sources.base import LoadedPolicy
from policyport.steps.base import Originals

_PYTORCH = ("policyport.frontends.pytorch", "policyport.frontends.torchscript")  # others define the order
_SPREADS = (1, 2, 4, 0, 1, 10, 2, 100, 4, 1, 3, 2, 10_000)  # of the whole numbers in each episode
_STEPS = 8
_ROUNDING = 1e-5  # a sum over the same values in another order differs by this much


def settle_ties(policy: LoadedPolicy, facts: Facts) -> bool:
    """Say whether the action depends on an order of ties that the policy's library leaves open.

    If it does, the user is asked whether any order will do.

    Raises:
        InputError: The user has said that it will not.
    """
    is_open = policy.may_sort and type(policy.network).__module__.startswith(_PYTORCH)
    if not is_open or not (op := _deciding_op(policy)):
        return False
    problem = (
        f"The action depends on how {op} orders equal values, which PyTorch leaves open. An export takes "
        "the first of equals first. To settle that in the policy itself, use torch.sort(..., stable=True)."
    )
    if not facts.settle(ANY_TIE_ORDER, problem, usual="true"):
        raise InputError(problem)
    return True


def in_stable_order(policy: LoadedPolicy) -> LoadedPolicy:
    """Make the reference take the first of equals too, so that the export can be verified on ties."""
    from policyport.frontends.pytorch.ties import TieOrder

    def reference(query: ReferenceInput) -> StepOutput:
        with TieOrder():
            return policy.reference(query)

    text = "Of equal values the export takes the first, and it was checked against the policy doing the same."
    return replace(policy, reference=reference, findings=[*policy.findings, note("first-of-equals", text)])


def _deciding_op(policy: LoadedPolicy) -> str | None:
    """Play episodes that are full of ties in two orders, and name an op for which the outputs differ."""
    from policyport.frontends.pytorch.ties import TieOrder

    def play(episode: Sequence[Any], order: TieOrder) -> list[np.ndarray]:
        with own_randomness(0), order:
            return list(_outputs(policy, episode))

    rng, is_tried = np.random.default_rng(0), False
    for spread in _SPREADS:
        # Two steps show whether there is any such op, since the first of an episode may run other code.
        episode, first = list(_tied_observations(policy, spread, _STEPS if is_tried else 2, rng)), TieOrder()
        usual = play(episode, first)
        if usual and not first.used and not is_tried:
            return None
        is_tried = is_tried or bool(usual)
        for op in (op for op, met_ties in first.used.items() if met_ties):
            pairs = zip(usual, play(episode, TieOrder(reversed_in=op)), strict=False)
            if not all(np.allclose(a, b, _ROUNDING, _ROUNDING, equal_nan=True) for a, b in pairs):
                return {"sort": "sort (or argsort)"}.get(op, op)
    return None


def _outputs(policy: LoadedPolicy, episode: Sequence[Any]) -> Iterator[np.ndarray]:
    query = ReferenceInput(
        None,
        action_mask=np.ones((1, sum(policy.action_mask)), bool) if policy.action_mask else None,
        **{role.value: np.zeros(1, np.float32) for role in policy.scalars},  # type: ignore[arg-type]
    )
    steps = None
    with suppress(Exception):  # not every policy takes every input, and verification reports a real fault
        for given in episode:
            steps = Originals(policy.preprocessing.steps, steps)
            output = policy.reference(replace(query, observation=steps.observe(given)))
            query = replace(query, state=output.next_state)
            yield from map(trees.as_numpy, trees.arrays(replace(output, next_state=None)).values())


def _tied_observations(
    policy: LoadedPolicy, spread: int, steps: int, rng: np.random.Generator
) -> Iterator[Any]:
    """Make observations as grids and padding do: of few whole numbers, with some entities all zeros."""
    space, example = policy.preprocessing.space, policy.preprocessing.example

    def drawn(leaf: Leaf) -> np.ndarray:
        shape = (1, *leaf.shape)
        values = np.clip(0, leaf.low, leaf.high) + rng.integers(-spread, spread + 1, shape)
        values[rng.random(shape[:-1]) < 0.1] = 0
        return np.clip(values, leaf.low, leaf.high).astype(leaf.dtype)

    for step in range(steps):
        parts = {path: drawn(leaf) for path, leaf in spaces.leaves(space).items()}
        parts |= {path: np.ones_like(parts[path]) for path in policy.observation_masks if path in parts}
        yield spaces.nest(space, {**parts, **example} if step == 0 else parts)
