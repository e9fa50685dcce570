"""Tianshou policies. These rows also run on Tianshou 0.5 and 1.2."""

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from tests.policies import Subject, policy
from tests.policies.environments import CHOICE, TORQUES, VECTOR, Toy
from tests.policies.tianshou_kinds import (
    MAJOR,
    categorical,
    collecting,
    gaussian,
    layer,
    make_policy,
    net,
    noisy_dueling,
    with_critic,
)

MASKED = spaces.Dict({"obs": VECTOR, "mask": spaces.MultiBinary(4)})
CLIPPED = {"action_scaling": True, "action_bound_method": "clip"}


def lively(network):
    """Weights large enough that actions vary, saturate and reach the bounds."""
    with torch.no_grad():
        for name, weight in network.named_parameters():
            if weight.ndim > 1 and "sigma" not in name:
                weight.normal_(0, 1.5 / weight[0].numel() ** 0.5)
    return network


def gaussian_actor(**arguments):
    return layer("ActorProb", preprocess_net=net(6), action_shape=2, unbounded=True, **arguments)


def discrete_actor(**arguments):
    return layer("DiscreteActor", preprocess_net=net(6), action_shape=4, **arguments)


def quantile_network(name):
    return layer(f"discrete.{name}", preprocess_net=net(6, 8), action_shape=4, num_cosines=8)


class Pixels(nn.Module):
    """A network as users write them, which converts only what is not a tensor yet."""

    def __init__(self):
        super().__init__()
        self.eye, self.head = nn.Conv2d(2, 4, 3, stride=2), nn.Linear(4 * 4 * 4 + 6, 4)

    def forward(self, obs, state=None, info=None):
        image, joints = (
            x if torch.is_tensor(x) else torch.tensor(x, dtype=torch.float) for x in (obs.image, obs.joints)
        )
        return self.head(torch.cat([self.eye(image).flatten(1).relu() / 255, joints], dim=1)), state


class InNumpy(Pixels):
    """Prepares its observation as the numpy arrays that a Collector passes."""

    def forward(self, obs, state=None, info=None):
        image = torch.from_numpy(obs.image.transpose(0, 3, 1, 2).astype(np.float32) / 255)
        joints = np.clip((np.array(obs.joints) - np.linspace(-1, 1, 6)) / 2, -1, 1)
        joints = torch.tensor(np.concatenate([np.tanh(joints[:, :2]), joints[:, 2:]], axis=1)).float()
        return self.head(torch.cat([self.eye(image).reshape(len(image), -1), joints], dim=1)), state


class Remembering(nn.Module):
    """Starts each episode from a state that it has learned."""

    def __init__(self):
        super().__init__()
        self.cell, self.start = nn.GRUCell(6, 4), nn.Parameter(torch.linspace(-2, 2, 4))

    def forward(self, obs, state=None, info=None):
        obs = torch.as_tensor(obs, dtype=torch.float32)
        hidden = self.cell(obs, self.start.expand(obs.shape[0], 4) if state is None else state)
        return hidden, hidden


def _row(name, kind, network, actions=CHOICE, observations=VECTOR, options=(), extra=dict, **arguments):
    @policy(f"tianshou-{name}")
    def build(folder):
        torch.manual_seed(0)
        made = make_policy(kind, lively(network()), actions, observations, **arguments, **extra())
        if kind in ("dqn", "bdqn"):
            made.eps = made.eps_inference = 0.3
        return Subject(
            made,
            {"example": observations.sample() if MAJOR == 0 else None, "normalizer": False, **dict(options)},
            collecting(made),
        )


_Q = {"outputs": ["q_values"]}
_row("dqn-dueling", "dqn", lambda: net(6, 4, dueling_param=({}, {})), options=_Q)
_row("dqn-masked", "dqn", lambda: net(6, 4), observations=MASKED, options=_Q)
_row(
    "dqn-recurrent",
    "dqn",
    lambda: layer("common.Recurrent", layer_num=2, state_shape=6, action_shape=4, hidden_layer_size=8),
)
_row("dqn-learned-start", "dqn", Remembering)
_row(
    "dqn-own-net",
    "dqn",
    Pixels,
    observations=spaces.Dict(image=spaces.Box(0, 255, (2, 9, 9), "u1"), joints=VECTOR),
)
_row(
    *("dqn-in-numpy", "dqn", InNumpy),
    observations=spaces.Dict(image=spaces.Box(0, 255, (9, 9, 2), "u1"), joints=VECTOR),
)
_row("c51-masked", "c51", lambda: net(6, 4, softmax=True, num_atoms=51), observations=MASKED)
_row("rainbow", "rainbow", lambda: noisy_dueling(6, 4), options=_Q)
_row("qrdqn", "qrdqn", lambda: net(6, 4, num_atoms=5), num_quantiles=5)
_row(
    *("fqf", "fqf", lambda: quantile_network("FullQuantileFunction")),
    options=_Q,
    extra=lambda: {
        "fraction_model": layer("discrete.FractionProposalNetwork", num_fractions=5, embedding_dim=8)
    },
)
_row(
    *("bdqn", "bdqn"),
    lambda: layer(
        "common.BranchingNet", state_shape=6, num_branches=3, action_per_branch=5, common_hidden_sizes=[16]
    ),
    actions=spaces.MultiDiscrete([5, 5, 5]),
)
_row("discrete-bcq", "discrete-bcq", lambda: net(6, 4), extra=lambda: {"imitator": lively(net(6, 4))})
_row("pg-probabilities", "pg", discrete_actor, dist_fn=torch.distributions.Categorical, action_scaling=False)
_row(
    "npg-tanh",
    "npg",
    gaussian_actor,
    TORQUES,
    dist_fn=gaussian,
    action_scaling=True,
    action_bound_method="tanh",
)
_row(
    *("ppo-recurrent", "ppo"),
    lambda: layer(
        "continuous.RecurrentActorProb", layer_num=1, state_shape=(6,), action_shape=(2,), hidden_layer_size=8
    ),
    actions=TORQUES,
    dist_fn=gaussian,
    **CLIPPED,
)
_row("sac", "sac", lambda: gaussian_actor(conditioned_sigma=True), TORQUES, action_scaling=True)
_row(
    "discrete-sac",
    "discrete-sac",
    lambda: discrete_actor(softmax_output=False),
    options={"outputs": ["logits", "log_prob"]},
)
_row("redq", "redq", gaussian_actor, TORQUES, **CLIPPED)
_row(
    "td3",
    "td3",
    lambda: layer("Actor", preprocess_net=net(6), action_shape=2, max_action=1.0),
    TORQUES,
    **CLIPPED,
)
_row("imitation-discrete", "imitation", lambda: net(6, 4))
_row(
    "imitation-continuous",
    "imitation",
    lambda: net(6, 2),
    TORQUES,
    action_scaling=False,
    action_bound_method="clip",
)
_row("sampling-sac", "sac", gaussian_actor, TORQUES, options={"sample": True}, action_scaling=True)
_row("sampling-masked-epsilon", "dqn", lambda: net(6, 4), observations=MASKED, options={"sample": True})
_row(
    "sampling-categorical",
    "ppo",
    lambda: discrete_actor(softmax_output=False),
    options={"sample": True},
    dist_fn=categorical,
    action_scaling=False,
)


@policy("tianshou-iqn")
def _(folder):
    from unittest import mock

    torch.manual_seed(0)
    made = make_policy("iqn", lively(quantile_network("ImplicitQuantileNetwork")), CHOICE, sample_size=4)

    def episode(steps):
        with mock.patch("torch.rand", return_value=torch.tensor([[0.125, 0.375, 0.625, 0.875]])):
            return list(collecting(made)(steps))

    return Subject(made, {"obs_shape": (6,), "normalizer": False}, episode)


@policy("tianshou-ppo-normalised")
def _(folder):
    from tianshou.env import DummyVectorEnv, VectorEnvNormObs

    torch.manual_seed(0)
    envs = VectorEnvNormObs(DummyVectorEnv([lambda: Toy(spaces.Box(3, 40, (6,)), TORQUES)] * 8))
    envs.reset(seed=0)
    made = make_policy("ppo", lively(gaussian_actor()), TORQUES, dist_fn=gaussian, **CLIPPED)
    agent = with_critic(made, layer("Critic", preprocess_net=net(6)))
    return Subject(
        agent, {"env": envs, "outputs": ["value", "log_prob"]}, collecting(made, envs.get_obs_rms().norm)
    )


if MAJOR > 1:  # before, the Atari networks were examples and not part of the package

    @policy("tianshou-atari")
    def _(folder):
        from tianshou.env.atari.atari_network import DQNet, ScaledObsInputActionReprNet

        torch.manual_seed(0)
        network = ScaledObsInputActionReprNet(lively(DQNet(c=4, h=44, w=44, action_shape=4)))
        made = make_policy("dqn", network, CHOICE, spaces.Box(0, 255, (4, 44, 44), np.uint8))
        return Subject(made, {"normalizer": False}, collecting(made))
