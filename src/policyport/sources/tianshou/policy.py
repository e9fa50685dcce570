"""Describing a policy: its forward pass is the step, and what `map_action` does follows as action steps."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.findings import note
from policyport.contract.manifest import Provenance, Stage
from policyport.contract.spaces import Box, Leaf
from policyport.environments.classes import kinds
from policyport.environments.drivers import is_pettingzoo_space
from policyport.environments.spaces import read_space
from policyport.frontends import trees
from policyport.frontends.pytorch.network import TorchNetwork
from policyport.frontends.step import Bernoulli, StepOutput
from policyport.sources.base import LoadedPolicy, Options, versions
from policyport.sources.tianshou.agent import Agent
from policyport.sources.tianshou.forward import (
    Rehearsal,
    has_bcq_fault,
    mask_groups,
    rehearse,
    tensor_patches,
)
from policyport.sources.tianshou.preprocessing import agent_preprocessing
from policyport.sources.tianshou.reference import collecting, honours_mask, is_q_learning
from policyport.steps.actions import Clip, Rescale, Squash
from policyport.steps.base import Step
from policyport.steps.preprocessing import Preprocessing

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
    preprocessing, (forward, output, starts_at_zero) = _rehearsed(agent, options)
    space = _action_space(policy, output, options)
    state = {name: np.zeros(x.shape[1:], np.float32) for name, x in output.next_state.items()}
    mask = spaces.leaves(preprocessing.network_space).get(("mask",)) if honours_mask(policy) else None
    explores = request.sample and is_q_learning(policy)

    stages = [
        Stage("network", f"{type(policy).__name__}, with its state" if state else type(policy).__name__)
    ]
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
        collecting(agent.parts, request.wanted, forward.mask_key),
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


def _rehearsed(agent: Agent, options: Options) -> tuple[Preprocessing, Rehearsal]:
    """Rehearse on the space that the policy declares or, if that is PettingZoo's, on what it really gets."""
    try:
        preprocessing = agent_preprocessing(agent, options)
        return preprocessing, rehearse(agent.parts, preprocessing, options)
    except InputError:
        if not is_pettingzoo_space(getattr(agent.parts["policy"], "observation_space", None)):
            raise
    preprocessing = agent_preprocessing(agent, options, from_pettingzoo=True)
    text = "As in Tianshou's PettingZooEnv, `observation` is passed as obs, and `action_mask` as mask."
    return preprocessing.telling(note("pettingzoo-keys", text)), rehearse(agent.parts, preprocessing, options)


def _action_space(policy: Any, output: StepOutput, options: Options) -> Leaf:
    """Take the policy's own space, or the environment's, where that fits what the policy returns."""
    action = trees.as_numpy(output.action)[0]
    known = [read_space(policy.action_space)] if policy.action_space is not None else []
    for space in known + ([options.env.action_space] if options.env else []):
        if isinstance(space, Leaf) and math.prod(space.shape) == action.size:
            if not isinstance(space, Box):
                return space
            if action.dtype.kind == "f":
                return replace(space, dtype="float32")
    choice = output.choices().get(())
    if choice is None:
        return spaces.box(action.shape, action.dtype)
    return spaces.choices(
        np.full(action.shape, 2 if isinstance(choice, Bernoulli) else choice.logits.shape[-1])
    )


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
    if not getattr(policy, name):
        raise InputError(
            f"This policy is deterministic, because its {name} is 0. Set it, or leave out --sample."
        )
    return float(getattr(policy, name))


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
