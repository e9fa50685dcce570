"""Capturing a TF-Agents policy from its PolicySaver folder."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from policyport.graph import stages
from policyport.graph.builder import Tensor
from policyport.sources.captured import Captured, SourceOptions
from policyport.sources.memory import has_started
from policyport.sources.pipeline import Acted, Pipeline
from policyport.sources.preprocessing import start_pipeline
from policyport.sources.tensorflow import patterns
from policyport.sources.tensorflow.agent_reference import FIRST, MID, AgentReference, Inner
from policyport.sources.tensorflow.convert import embed, source_of
from policyport.sources.tensorflow.draws import Draws
from policyport.sources.tensorflow.learning import offer
from policyport.sources.tensorflow.saved_model import SavedModel
from policyport.sources.tensorflow.specs import SPECS_FILE, specs_file
from policyport.sources.tensorflow.traced_agent import VALUE_OUTPUT, Ends, TracedAgent
from policyport.sources.tensorflow.values import Value, ancestors, op, same_numbers, substitute
from policyport.spec import spaces
from policyport.spec.errors import InputError
from policyport.spec.signature import Role
from policyport.spec.spaces import Discrete, KeyPath, Leaf, MultiDiscrete, Space

_MOST_CHOICES = 2**16  # an integer with wider bounds is a quantity, not a choice


def capture_agent(saved: SavedModel, options: SourceOptions) -> Captured:
    agent = TracedAgent(saved, with_value="value" in options.outputs)
    env = options.env
    observations = spaces.map_leaves(agent.specs.observation.space, _observation_leaf)
    pipeline = start_pipeline(options, _as_in(env.observation_space if env else None, observations))
    action_space = spaces.map_leaves(agent.specs.action.space, lambda path, x: _action_leaf(agent, path, x))
    action_space = _as_in(env.action_space if env else None, action_space)
    feeds = {
        agent.inputs[key]: pipeline.observation[path] for path, key in agent.specs.observation.keys.items()
    }
    _describe_observation(agent, pipeline)
    inner = _inner_extras(agent, options)
    ends = _chosen_ends(agent, pipeline, feeds)
    ends |= {("scores", path): _by_row(x, agent.ends["action", path]) for path, x in agent.scores.items()}
    ends |= {
        ("extra", path): _by_row(x, agent.ends["action", next(iter(agent.scores))])
        for path, x in inner.items()
    }
    results = _with_memory(agent, pipeline, feeds, ends)
    action, extras, scores = (_part(results, name) for name in ("action", "extra", "scores"))
    if agent.samples:
        action = _clipped(pipeline, action_space, action)
    if specs_file(saved) is None:
        pipeline.notes.append(f"The folder has no {SPECS_FILE}, so it does not give the spaces' bounds.")
    reference = AgentReference(
        saved,
        agent.specs,
        action_space,
        agent.samples,
        {path: _place(x) for path, x in agent.scores.items()},
        {path: _place(inner[path]) if path in inner else VALUE_OUTPUT for path in extras},
    )
    source = source_of("tf-agents", _network_name(agent), saved)
    learning = partial(offer, pipeline, agent, _network_name(agent), action_space)
    return pipeline.finish(source, action_space, Acted(action, extras, scores), reference, learning=learning)


def _part(results: Mapping[tuple[str, KeyPath], Tensor], name: str) -> dict[KeyPath, Tensor]:
    return {path: tensor for (part, path), tensor in results.items() if part == name}


def _place(value: Value) -> Inner:
    assert value.node and value.node.site
    return value.node.site, value.index, value.sample.dtype


def _by_row(scores: Value, action: Value) -> Value:
    """Sampling flattens the scores of several choices into the batch axis."""
    if len(scores.sample) == len(action.sample):
        return scores
    shape = [-1, *action.sample.shape[1:], scores.sample.shape[-1]]
    return op("Reshape", scores, scores.constant(shape, np.int32))


def _network_name(agent: TracedAgent) -> str:
    """The folder does not record the agent, but a network names its variables after its class."""
    weights = (x.name for value in ancestors(agent.ends.values()) for x in value.inputs if not x.origins)
    parts = (part for name in weights for part in name.split("/") if "Network" in part)
    return next(parts, "policy")


def _describe_observation(agent: TracedAgent, pipeline: Pipeline) -> None:
    ends = agent.greedy.ends.values()
    masks = patterns.masks_among(ends)
    for path, key in agent.specs.observation.keys.items():
        name = "_".join(map(str, ("obs", *path)))
        if groups := masks.get(agent.inputs[key]):
            pipeline.mark_mask(path, groups)
            pipeline.stage("mask", f"the actions that {name} allows")
        elif spread := patterns.spread_of(agent.inputs[key], ends):
            pipeline.stage("normalize", f"{name}, by the policy's own statistics")
            if not pipeline.preprocessors:
                pipeline.spreads[path] = spread
    pipeline.stage("network", _network_name(agent))


def _inner_extras(agent: TracedAgent, options: SourceOptions) -> dict[KeyPath, Value]:
    if len(agent.specs.action.keys) > 1 or not agent.scores:
        return {}
    (scores,) = agent.scores.values()
    offered = {"logits": scores}
    if "Actor" not in _network_name(agent):
        offered["q_values"] = patterns.q_values_of(scores)
    return {(name,): value for name, value in offered.items() if name in options.outputs}


def _chosen_ends(agent: TracedAgent, pipeline: Pipeline, feeds: dict[Value, Tensor]) -> Ends:
    """The greedy policy, or with --sample the one that draws from noise inputs."""
    if not pipeline.options.sample:
        if agent.samples:
            pipeline.notes.append("The saved policy explores, and this is its greedy action.")
        if agent.scores:
            pipeline.stage("argmax", "the action with the best score")
        return dict(agent.greedy.ends)
    if agent.has_correlated_noise:
        raise InputError(
            "This policy explores with Ornstein-Uhlenbeck noise, which carries over between episodes. "
            "--sample does not cover that: leave it out, or save the actor in a GaussianPolicy."
        )
    draws = Draws(agent.ends, agent.batches, pipeline)
    feeds |= draws.noise
    pipeline.stage("sample", draws.description)
    return draws.ends


def _with_memory(
    agent: TracedAgent, pipeline: Pipeline, feeds: dict[Value, Tensor], ends: Ends
) -> dict[tuple[str, KeyPath], Tensor]:
    """Add the policy's graph, with its state and the rest of its time step supplied."""
    specs, initial = agent.specs, agent.initial_state
    scalars = {name: [agent.inputs[key] for key in keys] for name, keys in specs.scalars.items()}
    stored = {
        path: pipeline.state("_".join(map(str, path)) or "h", x.shape, spaces.contract_dtype(x.dtype))
        for path, x in initial.items()
    }
    for path, x in stored.items():  # the distance from the initial state, so that zeros start an episode
        moved = x.astype(np.int32) if x.dtype == bool else x
        feeds[agent.inputs[specs.state.keys[path]]] = _shifted(moved, initial[path], x.dtype, 1)
    fixed = {value: value.filled(1) for value in scalars["discount"]}
    (step_type,) = scalars["step_type"]
    if _first_step_differs(agent, step_type, ends):
        feeds[step_type] = has_started(pipeline)  # FIRST is 0 and MID is 1
    else:
        fixed[step_type] = step_type.filled(MID)
    ends = substitute(ends, fixed)
    if rewards := [x for x in scalars["reward"] if any(x in end.origins for end in ends.values())]:
        if len(scalars["reward"]) > 1 or rewards[0].sample.ndim > 1:
            raise InputError(
                "The action depends on a reward of several numbers. Put them in the observation."
            )
        feeds[rewards[0]] = pipeline.scalar(Role.REWARD)
    results = embed(pipeline, feeds, ends)
    for path, x in _part(results, "state").items():
        moved = x.astype(np.int32) if x.dtype == bool else x
        pipeline.carry(stored[path], _shifted(moved, initial[path], stored[path].dtype, -1))
    return results


def _shifted(x: Tensor, initial: np.ndarray, dtype: Any, sign: int) -> Tensor:
    return (x + sign * initial.astype(float) if initial.any() else x).astype(dtype)


def _first_step_differs(agent: TracedAgent, step_type: Value, ends: Ends) -> bool:
    """Most policies use the step type only to return to their initial state, as zeroing the state does."""
    state = {agent.inputs[key]: agent.initial_state[path] for path, key in agent.specs.state.keys.items()}
    start = {value: value.filled(initial) for value, initial in state.items()}
    first, later = (substitute(ends, start | {step_type: step_type.filled(kind)}) for kind in (FIRST, MID))
    return not all(same_numbers(first[key].sample, later[key].sample) for key in ends)


def _clipped(pipeline: Pipeline, space: Space, action: Mapping[KeyPath, Tensor]) -> dict[KeyPath, Tensor]:
    """TF-Agents' greedy policies keep to the bounds, but PPO's draws do not."""
    boxes = {path: x for path, x in spaces.leaves(space).items() if x.dtype == "float32"}
    bounded = {path: x for path, x in boxes.items() if np.isfinite([x.low, x.high]).any()}
    if bounded:
        pipeline.stage("clip", f"to {spaces.describe(space)}")
    return dict(action) | {path: stages.clip(action[path], x.low, x.high) for path, x in bounded.items()}


def _is_choice(leaf: Leaf) -> bool:
    return leaf.dtype == "int32" and bool((leaf.high - leaf.low < _MOST_CHOICES).all())


def _choices(low: np.ndarray, high: np.ndarray) -> Leaf:
    counts, start = (high - low + 1).astype(int), low.astype(int)
    return MultiDiscrete(counts, start) if low.ndim else Discrete(int(counts), int(start))


def _observation_leaf(_: KeyPath, leaf: Leaf) -> Leaf:
    return _choices(leaf.low, leaf.high) if _is_choice(leaf) and not leaf.shape else leaf


def _action_leaf(agent: TracedAgent, path: KeyPath, leaf: Leaf) -> Leaf:
    if _is_choice(leaf):
        return _choices(leaf.low, leaf.high)
    if path not in agent.scores or leaf.dtype != "int32":
        return leaf
    scores, action = agent.scores[path].sample, agent.greedy.ends["action", path].sample
    low = np.asarray((action - scores.argmax(axis=-1).reshape(action.shape))[0])
    return _choices(low, low + scores.shape[-1] - 1)


def _as_in(theirs: Space | None, ours: Space) -> Space:
    """Take the environment's space where it fits: specs do not tell its kinds apart, and may lack bounds."""
    known = spaces.leaves(theirs) if theirs else {}

    def adopt(path: KeyPath, leaf: Leaf) -> Leaf:
        other = known.get(path)
        if other is None or leaf.low.size != other.low.size:
            return leaf
        unbounded = np.isinf([leaf.low, leaf.high]).all()
        if "float32" in (leaf.dtype, other.dtype):
            return other if unbounded and (other.dtype, other.shape) == (leaf.dtype, leaf.shape) else leaf
        same = (np.ravel([leaf.low, leaf.high]) == np.ravel([other.low, other.high])).all()
        return other if same or unbounded else leaf

    return spaces.map_leaves(ours, adopt)
