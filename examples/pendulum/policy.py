"""A small PPO policy for Pendulum-v1, as both training and export build it."""

import gymnasium
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal

ENV_ID = "Pendulum-v1"


def make_trunk() -> Net:
    return Net(state_shape=(3,), hidden_sizes=[64, 64], activation=nn.Tanh)


def gaussian(mean_and_std: tuple[Tensor, Tensor]) -> Distribution:
    return Independent(Normal(*mean_and_std), 1)


def make_policy() -> ProbabilisticActorPolicy:
    env = gymnasium.make(ENV_ID)
    return ProbabilisticActorPolicy(
        actor=ContinuousActorProbabilistic(preprocess_net=make_trunk(), action_shape=(1,), unbounded=True),
        dist_fn=gaussian,
        observation_space=env.observation_space,
        action_space=env.action_space,
        action_scaling=True,
        action_bound_method="clip",
    )
