"""The whole original policy, from the environment's observation on. No graph op is shared with the export."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from policyport.capture.heads import ActionHead
from policyport.contract import spaces
from policyport.contract.reference import Reference, ReferenceInput, ReferenceOutput
from policyport.contract.training import FORBIDDEN
from policyport.frontends import trees
from policyport.frontends.step import Bernoulli, Categorical
from policyport.sources.base import LoadedPolicy


def whole_reference(policy: LoadedPolicy, head: ActionHead, wanted: Collection[str]) -> Reference:
    def act(query: ReferenceInput) -> ReferenceOutput:
        memories, state = query.state or (None, None)
        observation, memories = policy.preprocessing.apply(query.observation, memories)
        given = policy.reference(replace(query, observation=observation, state=state))
        output = head.read(trees.map_arrays(trees.as_numpy, replace(given, next_state=None)), wanted)
        action = output.action
        for step in head.steps:
            action = {path: step.apply(x, path, np) for path, x in action.items()}
        scores = {path: scores_of(choice, output.allowed, np) for path, choice in output.choices().items()}
        return ReferenceOutput(
            spaces.nest(head.space, action),
            (memories, given.next_state),
            output.extras,
            {path: np.where(x <= FORBIDDEN / 2, -np.inf, x) for path, x in scores.items()},
        )

    return act


def scores_of(choice: Categorical | Bernoulli, allowed: Any, library: Any, as_logits: bool = False) -> Any:
    """Lay out scores as `choosing.scores_of` does, for the arrays of numpy or of a module like it."""
    if isinstance(choice, Bernoulli):
        pair = (choice.logits * 0, choice.logits) if as_logits else (1 - choice.probs, choice.probs)
        return library.stack(pair, -1)
    scores = choice.logits if allowed is None else library.where(allowed, choice.logits, FORBIDDEN)
    if choice.groups:
        places, exists = choice.layout()
        scores = library.where(library.asarray(exists), scores[:, places], FORBIDDEN)
    return scores
