"""One small policy for each objective, exported once in every target."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

import policyport
from tests.support import AVAILABLE


@dataclass(frozen=True)
class Exported:
    original: Any
    bundle: Path
    report: policyport.Report


def exported(factory, original, **options):
    bundle = factory.mktemp("learning") / "bundle"
    return Exported(original, bundle, policyport.export(original, bundle, **{"to": AVAILABLE, **options}))


@pytest.fixture(scope="session")
def dqn(tmp_path_factory):
    from stable_baselines3 import DQN

    return exported(tmp_path_factory, DQN("MlpPolicy", "CartPole-v1", buffer_size=8, seed=0), train="dqn")


@pytest.fixture(scope="session")
def ppo(tmp_path_factory):
    """Gaussian, behind a normaliser, with a layer that the actor and the critic share."""
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from torch import nn

    from tests.policies.sb3 import make, normalized

    class Shared(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 8)
            self.layers = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.ELU())

        def forward(self, obs):
            return self.layers(obs)

    model = make("PPO", env=normalized(), policy_kwargs={"features_extractor_class": Shared})
    return exported(tmp_path_factory, model, train="ppo", outputs=["value"])


@pytest.fixture(scope="session")
def imitation(tmp_path_factory):
    import torch
    from torch import nn

    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 6, 3, stride=2, padding=1), nn.GELU(), nn.AvgPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Dropout(), nn.Linear(24, 3)),
    )
    network(torch.randn(16, 2, 10, 10) * 2 + 1)  # gives the batch norm statistics of its own
    return exported(tmp_path_factory, network, train="imitation", obs_shape=(2, 10, 10), head="argmax")
