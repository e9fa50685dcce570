"""Acting with a PolicySaver folder's own `action` signature, as TF-Agents' drivers do."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.branches import Steering
from policyport.contract.reference import ReferenceInput
from policyport.contract.spaces import KeyPath, Space
from policyport.contract.trace import Arrays
from policyport.frontends.step import Categorical, StepOutput
from policyport.frontends.tensorflow import greedy
from policyport.frontends.tensorflow.branches import with_sides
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


def agent_reference(
    saved: SavedModel,
    specs: PolicySpecs,
    action_space: Space,
    samples: bool,  # whether the policy draws random numbers
    scores: Mapping[KeyPath, Inner],
    extras: Mapping[str, Inner | str],  # or the key of an output
    steering: Steering,
) -> Callable[[ReferenceInput], StepOutput]:
    start, rows, bounds = initial_state(saved, specs), specs.rows or 1, spaces.leaves(action_space)
    ports = saved.inputs("action")
    shapes: dict[str, Any] = {key: (rows, *(port.shape or ())[1:]) for key, port in ports.items()}
    inner = dict.fromkeys(x for x in (*scores.values(), *extras.values()) if not isinstance(x, str))

    @cache
    def signature(
        sample: bool, forced: tuple[tuple[str, int], ...]
    ) -> tuple[Callable[[Any], Arrays], dict[Any, str]]:
        edit = greedy.without_exploration if samples and not sample else greedy.seeded
        graph = with_sides(edit(saved.meta.graph_def), forced)
        names = {place: greedy.expose(graph, *place) for place in inner}
        return saved.with_graph(graph).function("action", also=list(names.values())), names

    def act(query: ReferenceInput) -> StepOutput:
        state, step_type = (start, FIRST) if query.state is None else (query.state, MID)
        reward = 0 if query.reward is None else query.reward[0]
        scalars = {"step_type": step_type, "reward": reward, "discount": 1}
        given = {key: spaces.pick(query.observation, path)[0] for path, key in specs.observation.keys.items()}
        given |= {key: state[path] for path, key in specs.state.keys.items()}
        given |= {key: scalars[name] for name, keys in specs.scalars.items() for key in keys}
        function, names = signature(query.sample, steering.forced)
        result = function({key: np.broadcast_to(given[key], shape) for key, shape in shapes.items()})
        row = {key: array[: len(array) // rows] for key, array in result.items() if array.ndim}
        action = {path: row[key] for path, key in specs.action.keys.items()}
        if samples:  # PPO leaves it to the environment's wrapper to clip what it draws
            action = {path: np.clip(x, bounds[path].low, bounds[path].high) for path, x in action.items()}
        return StepOutput(
            spaces.nest(action_space, action),
            {path: row[key][0] for path, key in specs.next_state.items()},
            {at: _confirmed(row[names[x]], action[at] - bounds[at].low) for at, x in scores.items()},
            extras={name: row[at if isinstance(at, str) else names[at]] for name, at in extras.items()},
        )

    return act


def _confirmed(scores: np.ndarray, choice: np.ndarray) -> Categorical:
    """Keep the scores that tracing found only if the signature acted on them, since they excuse ties."""
    scores = scores.reshape(*choice.shape, -1)
    if (scores.argmax(axis=-1) == choice).all():
        return Categorical(scores)
    return Categorical((np.arange(scores.shape[-1]) == choice[..., np.newaxis]).astype(np.float32))
