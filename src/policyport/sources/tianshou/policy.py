"""Describing a policy: what it observes, its forward pass as the step, and `map_action` as action steps."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from tianshou.data import Batch

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.findings import note
from policyport.contract.manifest import Provenance, Stage
from policyport.contract.spaces import Box, Leaf, Space
from policyport.environments.classes import kinds
from policyport.environments.drivers import as_tianshou_hands_it, is_pettingzoo_space
from policyport.environments.spaces import read_space
from policyport.frontends import trees
from policyport.frontends.pytorch.network import TorchNetwork
from policyport.frontends.step import Bernoulli, StepOutput
from policyport.sources.base import LoadedPolicy, Options, versions
from policyport.sources.tianshou.agent import Agent
from policyport.sources.tianshou.forward import DryRun, dry_run, has_bcq_fault, mask_groups, tensor_patches
from policyport.sources.tianshou.reference import collect, honours_mask, is_q_learning
from policyport.steps.actions import Clip, Rescale, Squash
from policyport.steps.base import Step
from policyport.steps.normalizer_choice import Evidence
from policyport.steps.normalizer_files import tianshou_statistics_beside
from policyport.steps.preprocessing import Preprocessing, plan_preprocessing

_FIXED_QUANTILES = (
    "IQN draws its quantile fractions at random. The export uses fixed quantiles, evenly spaced, "
    "and was checked against the original with the same ones."
)
_BCQ_FAULT = (
    "In this release of Tianshou, discrete BCQ takes the first action that its imitator allows, "
    "whatever the Q-values. The export does the same. Tianshou 1 and later take the best one."
)


def describe_agent(agent: Agent, options: Options) -> LoadedPolicy:
    policy, request = agent.parts["policy"], options.request
    _check_trainable(agent.parts, request.train)
    preprocessing, (forward, output, starts_at_zero) = _find_inputs(agent, options)
    space = _action_space(policy, output, options)
    state = {name: np.zeros(x.shape[1:], np.float32) for name, x in output.next_state.items()}
    mask = spaces.leaves(preprocessing.network_space).get(("mask",)) if honours_mask(policy) else None
    explores = request.sample and is_q_learning(policy)

    name = type(policy).__name__
    stages = [Stage("network", f"{name}, with its state" if state else name)]
    if request.sample and not explores:
        stages.append(Stage("sample", "from its distribution"))
    else:
        stages.append(Stage("choose", "its deterministic action"))
    if mask:
        stages.append(Stage("mask", "actions that obs['mask'] forbids are never chosen"))
    if forward.mask_key:
        stages.append(Stage("mask", f"action_mask goes to the network as info[{forward.mask_key!r}]"))
    findings = []
    if "IQNPolicy" in kinds(policy):
        findings.append(note("fixed-quantiles", _FIXED_QUANTILES))
    if has_bcq_fault(policy):
        findings.append(note("tianshou-bcq", _BCQ_FAULT))
    return LoadedPolicy(
        Provenance("tianshou", agent.algorithm, versions=versions("tianshou", "torch")),
        preprocessing,
        TorchNetwork(agent.parts, forward, tensor_patches(policy)),
        partial(collect, agent.parts, request.wanted, forward.mask_key),
        space,
        list(_action_steps(policy, space)),
        counts_from_zero=True,
        stages=stages,
        initial_state=state,
        reads_started=not starts_at_zero,
        action_mask=mask_groups(policy) if forward.mask_key else (),
        observation_masks={("mask",): [mask.shape[-1]] * math.prod(mask.shape[:-1])} if mask else {},
        exploration_rate=_epsilon(policy) if explores else None,
        is_distributional=bool(kinds(policy) & {"C51Policy", "QRDQNPolicy"}),
        findings=findings,
    )


def _find_inputs(agent: Agent, options: Options) -> tuple[Preprocessing, DryRun]:
    """Try the space that the policy declares or, if that is PettingZoo's, what it really gets."""
    try:
        preprocessing = _preprocessing(agent, options)
        return preprocessing, dry_run(agent.parts, preprocessing, options)
    except InputError:
        if not is_pettingzoo_space(getattr(agent.parts["policy"], "observation_space", None)):
            raise
    preprocessing = _preprocessing(agent, options, from_pettingzoo=True)
    text = "As in Tianshou's PettingZooEnv, `observation` is passed as obs, and `action_mask` as mask."
    return preprocessing.telling(note("pettingzoo-keys", text)), dry_run(agent.parts, preprocessing, options)


def _action_space(policy: Any, output: StepOutput, options: Options) -> Leaf:
    """Take the policy's own space, or the environment's, where that fits what the policy returns."""
    action = trees.as_numpy(output.action)[0]
    own = None if policy.action_space is None else read_space(policy.action_space)
    for space in (own, options.env.action_space if options.env else None):
        if isinstance(space, Leaf) and math.prod(space.shape) == action.size:
            if not isinstance(space, Box):
                return space
            if action.dtype.kind == "f":
                return replace(space, dtype="float32")
    choice = output.choices().get(())
    if choice is None:
        return spaces.box(action.shape, action.dtype)
    count = 2 if isinstance(choice, Bernoulli) else choice.logits.shape[-1]
    return spaces.choices(np.full(action.shape, count))


def _action_steps(policy: Any, space: Leaf) -> Iterator[Step]:
    if isinstance(space, Box) and "Box" in kinds(policy.action_space):
        if policy.action_bound_method == "clip":
            yield Clip(spaces.box(space.shape, low=-1, high=1), "[-1, 1]")
        elif policy.action_bound_method == "tanh":
            yield Squash()
        if policy.action_scaling:
            yield Rescale(space)


def _epsilon(policy: Any) -> float:
    name = "eps_inference" if hasattr(policy, "eps_inference") else "eps"
    if epsilon := getattr(policy, name):
        return float(epsilon)
    raise InputError(f"This policy is deterministic, because its {name} is 0. Set it, or leave out --sample.")


def _check_trainable(parts: Any, objective: str | None) -> None:
    kind = kinds(parts["policy"])
    if objective == "ppo" and kind & {"SACPolicy", "DiscreteSACPolicy"}:
        raise InputError(
            "--train ppo needs an actor-critic, but SAC has no critic of state values. Use --train imitation."
        )
    if objective == "ppo" and "critic" not in parts and hasattr(parts["policy"], "dist_fn"):
        raise InputError(
            "--train ppo needs an actor-critic, but this policy has no critic of state values. "
            "Since Tianshou 2 the Algorithm holds it, so pass that."
        )
    if objective and "FQFPolicy" in kind:
        raise InputError(
            "--train cannot train FQF soundly: its fraction network learns by a loss of its own. "
            "Train a DQN, QRDQN or IQN instead."
        )
    if objective == "dqn" and "DiscreteBCQPolicy" in kind:
        raise InputError(
            "--train dqn cannot train discrete BCQ soundly: its imitator, not its Q-values, decides which "
            "actions it may take. Use --train imitation."
        )


def _preprocessing(agent: Agent, options: Options, from_pettingzoo: bool = False) -> Preprocessing:
    policy = agent.parts["policy"]
    space, findings = _stated_space(policy, options, from_pettingzoo), []
    is_declared = space is not None and options.example is None
    if not (space or options.env or options.obs_shape is not None) and (space := _first_layers_input(policy)):
        text = f"The export takes {spaces.describe(space)}, as the first layer does."
        findings.append(note("shape-from-first-layer", text, "For another shape, pass --env or --obs-shape."))
    evidence = Evidence(
        "VectorEnvNormObs",
        saved=agent.normalizer,
        own_file=tianshou_statistics_beside(options.weights) if options.weights else None,
        is_live=True,
        where="A Tianshou policy does not know whether its environment was a VectorEnvNormObs: see the "
        "training script, or pass that environment.",
    )
    return plan_preprocessing(options, space, evidence=evidence, is_declared=is_declared).telling(*findings)


def _stated_space(policy: Any, options: Options, from_pettingzoo: bool) -> Space | None:
    if options.example is not None:
        return trees.space_of(trees.with_arrays(_as_dicts(options.example)))
    if getattr(policy, "observation_space", None) is None:
        return None
    declared = policy.observation_space
    stated = read_space(as_tianshou_hands_it(declared) if from_pettingzoo else declared)
    # A masked policy is often given only the space of what its network sees.
    given = options.env.observation_space if options.env else None
    return None if isinstance(given, spaces.Dict) and not isinstance(stated, spaces.Dict) else stated


def _as_dicts(example: Any) -> Any:
    """Unpack an example from a replay buffer, which is a Batch and keeps each string in an array."""
    if isinstance(example, Batch):
        return {key: _as_dicts(part) for key, part in example.items()}
    return example.tolist() if isinstance(example, np.ndarray) and example.dtype == object else example


def _first_layers_input(policy: torch.nn.Module) -> Space | None:
    """Read the observation's width off the first layer, where there is no doubt which that is."""
    innermost = (module for module in policy.modules() if not list(module.children()))
    layers = (module for module in innermost if list(module.parameters()))
    recurrent = next((module for module in policy.modules() if type(module).__name__ == "Recurrent"), None)
    first = recurrent.fc1 if recurrent else next(layers, None)
    width = getattr(first, "in_features", None) or getattr(first, "input_size", None)
    return spaces.box((width,)) if width else None
