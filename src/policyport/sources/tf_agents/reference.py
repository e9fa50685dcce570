"""Acting with a PolicySaver folder's own `action` signature, as TF-Agents' drivers do."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.reference import ReferenceInput
from policyport.contract.spaces import KeyPath, Space
from policyport.contract.trace import Arrays
from policyport.frontends.step import Categorical, StepOutput
from policyport.frontends.tensorflow import greedy
from policyport.frontends.tensorflow.saved_model import SavedModel
from policyport.sources.tf_agents.specs import PolicySpecs

FIRST, MID = 0, 1  # TF-Agents' step types

# A tensor inside the graph: the site of its node, which output of that node it is, and its type.
Inner = tuple[tuple[str, ...], int, Any]


def initial_state(saved: SavedModel, specs: PolicySpecs) -> dict[KeyPath, np.ndarray]:
    """Ask the policy for the state that starts an episode, without a batch axis."""
    if not specs.initial_state:
        return {}
    state = saved.function("get_initial_state")(dict.fromkeys(saved.inputs("get_initial_state"), 1))
    return {path: state[key][0] for path, key in specs.initial_state.items()}


@dataclass(frozen=True)
class AgentReference:
    saved: SavedModel
    specs: PolicySpecs
    action_space: Space
    samples: bool  # whether the policy draws random numbers
    scores: Mapping[KeyPath, Inner]
    extras: Mapping[str, Inner | str]  # or the key of an output

    def __call__(self, query: ReferenceInput) -> StepOutput:
        specs, rows = self.specs, self.specs.rows or 1
        state = self._start if query.state is None else query.state
        given = {key: spaces.pick(query.observation, path)[0] for path, key in specs.observation.keys.items()}
        given |= {key: state[path] for path, key in specs.state.keys.items()}
        scalars = {
            "step_type": FIRST if query.state is None else MID,
            "reward": 0 if query.reward is None else query.reward[0],
            "discount": 1,
        }
        given |= {key: scalars[name] for name, keys in specs.scalars.items() for key in keys}
        act, names = self._sampling if query.sample else self._greedy
        result = act(
            {key: np.broadcast_to(given[key], (rows, *shape)) for key, shape in self._shapes.items()}
        )
        row = {key: array[: len(array) // rows] for key, array in result.items() if array.ndim}
        action = {path: row[key] for path, key in specs.action.keys.items()}
        bounds = spaces.leaves(self.action_space)
        if self.samples:  # PPO leaves it to the environment's wrapper to clip what it draws
            action = {path: np.clip(x, bounds[path].low, bounds[path].high) for path, x in action.items()}
        chosen_by = {
            path: Categorical(_confirmed(row[names[inner]], action[path] - bounds[path].low))
            for path, inner in self.scores.items()
        }
        return StepOutput(
            spaces.nest(self.action_space, action),
            {path: row[key][0] for path, key in specs.next_state.items()},
            chosen_by,
            extras={name: row[at if isinstance(at, str) else names[at]] for name, at in self.extras.items()},
        )

    @cached_property
    def _start(self) -> dict[KeyPath, np.ndarray]:
        return initial_state(self.saved, self.specs)

    @cached_property
    def _shapes(self) -> dict[str, Any]:
        return {key: (port.shape or ())[1:] for key, port in self.saved.inputs("action").items()}

    @cached_property
    def _sampling(self) -> tuple[Callable[[Any], Arrays], dict[Any, str]]:
        return self._signature(greedy.seeded(self.saved.meta.graph_def))

    @cached_property
    def _greedy(self) -> tuple[Callable[[Any], Arrays], dict[Any, str]]:
        return self._signature(
            (greedy.without_exploration if self.samples else greedy.seeded)(self.saved.meta.graph_def)
        )

    def _signature(self, graph: Any) -> tuple[Callable[[Any], Arrays], dict[Any, str]]:
        inner = dict.fromkeys(
            x for x in (*self.scores.values(), *self.extras.values()) if not isinstance(x, str)
        )
        names = {place: greedy.expose(graph, *place) for place in inner}
        return self.saved.with_graph(graph).function("action", also=list(names.values())), names


def _confirmed(scores: np.ndarray, choice: np.ndarray) -> np.ndarray:
    """Tracing found the scores, so they may excuse a near-tie only where the signature did act on them."""
    scores = scores.reshape(*choice.shape, -1)
    if (scores.argmax(axis=-1) == choice).all():
        return scores
    return (np.arange(scores.shape[-1]) == choice[..., np.newaxis]).astype(np.float32)
