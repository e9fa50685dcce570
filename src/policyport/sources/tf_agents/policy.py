"""Describing a policy from its PolicySaver folder."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.branches import LoopLimit, Steering
from policyport.contract.errors import InputError
from policyport.contract.findings import note
from policyport.contract.manifest import Stage
from policyport.contract.reference import InputStatistics
from policyport.contract.signature import Role
from policyport.contract.spaces import KeyPath, Leaf, Space
from policyport.contract.training import FORBIDDEN
from policyport.frontends import trees
from policyport.frontends.step import Categorical, StepInput, StepOutput
from policyport.frontends.tensorflow import patterns, values
from policyport.frontends.tensorflow.draws import Draws
from policyport.frontends.tensorflow.functions import trace_signature
from policyport.frontends.tensorflow.network import TensorFlowNetwork
from policyport.frontends.tensorflow.saved_model import SavedModel
from policyport.frontends.tensorflow.values import Value, op, substitute
from policyport.frontends.ways import loop_limit
from policyport.sources.base import LoadedPolicy, Options
from policyport.sources.tensorflow.files import provenance
from policyport.sources.tf_agents.reference import FIRST, MID, Inner, agent_reference, initial_state
from policyport.sources.tf_agents.specs import SPECS_FILE, read_specs, specs_file
from policyport.steps.actions import Clip
from policyport.steps.preprocessing import plan_preprocessing

_MOST_CHOICES = 2**16  # an integer with wider bounds is a quantity, not a choice
VALUE_OUTPUT = "info/value_prediction"
_Masks = dict[KeyPath, list[int]]


class TracedAgent:
    def __init__(self, saved: SavedModel, limit: LoopLimit, with_value: bool = False) -> None:
        self.saved, self.specs = saved, read_specs(saved)
        self.batches = values.batch_sizes(self.specs.rows)
        self.initial_state = initial_state(saved, self.specs)
        self.state_names = trees.state_names(self.specs.state.keys)
        self.inputs = self._probes()
        keys = {("action", path): key for path, key in self.specs.action.keys.items()}
        keys |= {("state", path): key for path, key in self.specs.next_state.items()}
        if with_value and VALUE_OUTPUT in saved.outputs("action"):
            keys["extra", ("value",)] = VALUE_OUTPUT
        names = list(keys.values())
        traced, self.has_correlated_noise = trace_signature(
            saved, "action", self.inputs, self.batches, names, limit
        )
        # Each is under "action", "state" or "extra", and then its path within that.
        self.outputs = {place: traced[key] for place, key in keys.items()}
        self.greedy = Draws(self.outputs, self.batches, None)
        found = {at: patterns.scores_of(self.greedy.outputs["action", at]) for at in self.specs.action.keys}
        self.scores = {path: scores for path, scores in found.items() if scores is not None}
        self.samples = bool(self.greedy.kinds) or self.has_correlated_noise

    def _probes(self) -> dict[str, Value]:
        ports, observed, rng = self.saved.inputs("action"), self.specs.observation, np.random.default_rng(0)
        leaves: dict[str, Leaf] = {key: spaces.box(port.row_shape, port.dtype) for key, port in ports.items()}
        leaves |= {observed.keys[path]: x for path, x in spaces.leaves(observed.space).items()}
        return {key: values.probe(key, x, ports[key].dtype, self.batches, rng) for key, x in leaves.items()}


def describe_agent(saved: SavedModel, options: Options) -> LoadedPolicy:
    request, env = options.request, options.env
    agent = TracedAgent(saved, loop_limit(options.facts), with_value="value" in request.outputs)
    steering = Steering()
    specs, name = agent.specs, _network_name(agent)
    if request.sample and agent.has_correlated_noise:
        raise InputError(
            "This policy explores with Ornstein-Uhlenbeck noise, which carries over between episodes. "
            "--sample does not cover that: leave it out, or save the actor in a GaussianPolicy."
        )
    observations = spaces.map_leaves(specs.observation.space, _observation_leaf)
    observations = _as_in(env.observation_space if env else None, observations)
    preprocessing = plan_preprocessing(options, observations, is_declared=True)
    space = spaces.map_leaves(specs.action.space, lambda path, x: _action_leaf(agent, path, x))
    space = _as_in(env.action_space if env else None, space)
    inner = _inner_outputs(agent, name)
    inputs, output = _step(agent, inner, request.sample)
    masks, statistics, stages = _read_observation(agent)

    stages.append(Stage("network", name))
    if request.sample:
        stages.append(Stage("sample", agent.greedy.description))
    elif agent.scores:
        stages.append(Stage("argmax", "the action with the best score"))
    findings = []
    if agent.samples and not request.sample:
        findings.append(note("greedy-action", "The saved policy explores, and this is its greedy action."))
    if specs_file(saved) is None:
        text = f"The folder has no {SPECS_FILE}, so it does not give the spaces' bounds."
        findings.append(note("no-specs", text))

    extras: dict[str, Inner | str] = {key: _place(x) for key, x in inner.items() if key in request.outputs}
    extras |= dict.fromkeys(output.extras, VALUE_OUTPUT)
    scores = {path: _place(x) for path, x in agent.scores.items()}
    floats = (leaf for leaf in spaces.leaves(space).values() if leaf.dtype == "float32")
    return LoadedPolicy(
        provenance("tf-agents", name, saved),
        preprocessing,
        TensorFlowNetwork(inputs, output, agent.batches, has_named_parameters=True, steering=steering),
        agent_reference(saved, specs, space, agent.samples, scores, extras, steering),
        space,
        # Greedy policies keep to the bounds, but PPO's draws do not.
        [Clip(space)] if agent.samples and any(np.isfinite([x.low, x.high]).any() for x in floats) else [],
        stages=stages,
        initial_state={name: agent.initial_state[path] for path, name in agent.state_names.items()},
        reads_started=inputs.started is not None,
        scalars=[] if inputs.reward is None else [Role.REWARD],
        observation_masks=masks,
        statistics={} if preprocessing.steps else statistics,
        findings=findings,
    )


def _step(agent: TracedAgent, inner: Mapping[str, Value], sample: bool) -> tuple[StepInput, StepOutput]:
    """Supply the parts of the time step that the policy does not depend on, and name the others."""
    specs, names = agent.specs, agent.state_names
    outputs = agent.outputs if sample else agent.greedy.outputs
    scores = {path: _by_row(x, outputs["action", path]) for path, x in agent.scores.items()}
    output = StepOutput(
        spaces.nest(specs.action.space, {path: outputs["action", path] for path in specs.action.keys}),
        {name: outputs["state", path] for path, name in names.items()},
        {path: Categorical(x) for path, x in scores.items()},
        extras={"value": outputs["extra", ("value",)]} if ("extra", ("value",)) in outputs else {},
    )
    if "q_values" in inner:
        ((path, masked),) = scores.items()
        allowed = op("Greater", masked, masked.constant(FORBIDDEN / 2))
        q_values = _by_row(inner["q_values"], outputs["action", path])
        output = replace(output, q_values=q_values, allowed=allowed)

    (step_type,), rewards, discounts = (
        [agent.inputs[key] for key in specs.scalars[name]] for name in ("step_type", "reward", "discount")
    )
    if any(x in value.origins for x in discounts for value in trees.arrays(output).values()):
        raise InputError(
            "The action depends on the discount, which an export lacks. Put it in the observation."
        )
    fixed = {discount: discount.filled(1) for discount in discounts}
    if not (reads_started := _first_step_differs(agent, step_type)):
        fixed[step_type] = step_type.filled(MID)
    results = substitute(trees.arrays(output), fixed)
    reads_reward = any(reward in value.origins for reward in rewards for value in results.values())
    if reads_reward and (len(rewards) > 1 or rewards[0].sample.ndim > 1):
        raise InputError("The action depends on a reward of several numbers. Put them in the observation.")
    observed = {path: agent.inputs[key] for path, key in specs.observation.keys.items()}
    inputs = StepInput(
        spaces.nest(specs.observation.space, observed),
        {name: agent.inputs[specs.state.keys[path]] for path, name in names.items()},
        started=step_type if reads_started else None,  # FIRST is 0 and MID is 1
        reward=rewards[0] if reads_reward else None,
    )
    return inputs, trees.filled(output, results)


def _read_observation(agent: TracedAgent) -> tuple[_Masks, dict[Any, InputStatistics], list[Stage]]:
    """Find the parts of the observation that the policy takes as masks, and those that it normalises."""
    outputs = agent.greedy.outputs.values()
    among, masks, statistics, stages = patterns.masks_among(outputs), {}, {}, []
    for path, key in agent.specs.observation.keys.items():
        name = "_".join(map(str, ("obs", *path)))
        if groups := among.get(agent.inputs[key]):
            masks[path] = groups
            stages.append(Stage("mask", f"the actions that {name} allows"))
        elif found := patterns.statistics_of(agent.inputs[key], outputs):
            statistics[path] = found
            stages.append(Stage("normalize", f"{name}, by the policy's own statistics"))
    return masks, statistics, stages


def _inner_outputs(agent: TracedAgent, network: str) -> dict[str, Value]:
    if len(agent.specs.action.keys) > 1 or not agent.scores:
        return {}
    (scores,) = agent.scores.values()
    if "Actor" in network:
        return {"logits": scores}
    return {"logits": scores, "q_values": patterns.q_values_of(scores)}


def _place(value: Value) -> Inner:
    assert value.node and value.node.site
    return value.node.site, value.index, value.dtype


def _by_row(scores: Value, action: Value) -> Value:
    """Give each row its own scores: sampling flattens those of several choices into the batch axis."""
    if len(scores.sample) == len(action.sample):
        return scores
    shape = [-1, *action.sample.shape[1:], scores.sample.shape[-1]]
    return op("Reshape", scores, scores.constant(shape, np.int32))


def _network_name(agent: TracedAgent) -> str:
    """Name the network after its variables, since the folder does not record the agent's class."""
    used = values.ancestors(agent.outputs.values())
    weights = (x.name for value in used for x in value.inputs if not x.origins)
    parts = (part for name in weights for part in name.split("/") if "Network" in part)
    return next(parts, "policy")


def _first_step_differs(agent: TracedAgent, step_type: Value) -> bool:
    """Say whether the step type does more than restore the initial state, which a reset does anyway."""
    outputs = agent.greedy.outputs
    state = {agent.inputs[key]: agent.initial_state[path] for path, key in agent.specs.state.keys.items()}
    start = {value: value.filled(initial) for value, initial in state.items()}
    first, later = (substitute(outputs, start | {step_type: step_type.filled(kind)}) for kind in (FIRST, MID))
    return not all(values.same_numbers(first[key].sample, later[key].sample) for key in outputs)


def _is_choice(leaf: Leaf) -> bool:
    return leaf.dtype == "int32" and bool((leaf.high - leaf.low < _MOST_CHOICES).all())


def _observation_leaf(_: KeyPath, leaf: Leaf) -> Leaf:
    return spaces.choices(leaf.high - leaf.low + 1, leaf.low) if _is_choice(leaf) and not leaf.shape else leaf


def _action_leaf(agent: TracedAgent, path: KeyPath, leaf: Leaf) -> Leaf:
    if _is_choice(leaf):
        return spaces.choices(leaf.high - leaf.low + 1, leaf.low)
    if path not in agent.scores or leaf.dtype != "int32":
        return leaf
    scores, action = agent.scores[path].sample, agent.greedy.outputs["action", path].sample
    low = np.asarray((action - scores.argmax(axis=-1).reshape(action.shape))[0])
    return spaces.choices(scores.shape[-1], low)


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
