"""Trains the demo's policy with Tianshou 2, and writes policy.pth beside this file."""

from pathlib import Path

import gymnasium
import numpy as np
import torch
from policy import ENV_ID, make_policy, make_trunk
from tianshou.algorithm import PPO
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, VectorEnvNormObs
from tianshou.trainer import OnPolicyTrainerParams
from tianshou.utils.net.continuous import ContinuousCritic

ENVS, ROLLOUT = 16, 3200


def main() -> None:
    np.random.seed(0)
    torch.manual_seed(0)
    envs = VectorEnvNormObs(DummyVectorEnv([lambda: gymnasium.make(ENV_ID)] * ENVS))
    envs.seed(0)
    policy = make_policy()
    ppo = PPO(
        policy=policy,
        critic=ContinuousCritic(preprocess_net=make_trunk()),
        optim=AdamOptimizerFactory(lr=1e-3),
        gamma=0.9,
        ent_coef=0.0,
        max_grad_norm=0.5,
        return_scaling=True,
    )
    ppo.run_training(
        OnPolicyTrainerParams(
            training_collector=Collector(ppo, envs, VectorReplayBuffer(ROLLOUT, ENVS)),
            max_epochs=1,
            epoch_num_steps=50 * ROLLOUT,
            collection_step_num_env_steps=ROLLOUT,
            update_step_num_repetitions=10,
            batch_size=200,
        )
    )
    # The policy is useless without the statistics that it was trained under, so they share a file.
    torch.save(
        {"model": policy.state_dict(), "obs_rms": envs.get_obs_rms()}, Path(__file__).with_name("policy.pth")
    )


if __name__ == "__main__":
    main()
