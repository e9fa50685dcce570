"""A model, live or rebuilt, as the rest of this source sees it."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.policies import BasePolicy

from policyport.environments.classes import kinds
from policyport.frontends.pytorch.copies import private_copy
from policyport.sources.sb3.checkpoint import TrainingRecord
from policyport.sources.sb3.run_folder import ZooRun


@dataclass(frozen=True)
class Agent:
    policy: BasePolicy  # our own copy
    predictor: Any  # whose `predict` is the public way of acting with `policy`
    algorithm: str
    checkpoint: Path | None = None
    record: TrainingRecord = field(default_factory=TrainingRecord)
    zoo: ZooRun = field(default_factory=ZooRun)
    versions: dict[str, str] = field(default_factory=dict)


def live_agent(source: Any) -> Agent:
    given = source if isinstance(source, BasePolicy) else source.policy
    policy = private_copy(given)
    if source is given:
        return Agent(policy, policy, type(policy).__name__)
    # The model's own class stays in charge, since a subclass may act differently from its policy.
    model = copy.copy(source)
    model.policy, model.action_space, model.device = policy, exploring_space(policy), torch.device("cpu")
    return Agent(policy, model, type(source).__name__, record=TrainingRecord.of(vars(source)))


def exploring_space(policy: Any) -> Any:
    """Return the space that DQN explores in, counted from zero as the policy's greedy action is."""
    space = copy.deepcopy(policy.action_space)
    if "Discrete" in kinds(space):
        space.start = type(space.n)(0)
    space.seed(0)
    return space
