"""Trains a DQN on CartPole with TF-Agents, and saves its policy: train.py FOLDER STEPS."""

import sys

import tensorflow as tf
from tf_agents.agents import DqnAgent
from tf_agents.drivers.dynamic_step_driver import DynamicStepDriver
from tf_agents.environments import TFPyEnvironment, suite_gym
from tf_agents.networks.q_network import QNetwork
from tf_agents.policies import PolicySaver
from tf_agents.replay_buffers import TFUniformReplayBuffer
from tf_agents.utils import common


def main(folder: str, steps: int) -> None:
    tf.keras.utils.set_random_seed(0)
    env = TFPyEnvironment(suite_gym.load("CartPole-v1"))
    agent = DqnAgent(
        env.time_step_spec(),
        env.action_spec(),
        QNetwork(env.observation_spec(), env.action_spec(), fc_layer_params=(100,)),
        tf.keras.optimizers.Adam(1e-3),
        td_errors_loss_fn=common.element_wise_squared_loss,
        gamma=0.99,
    )
    agent.initialize()
    buffer = TFUniformReplayBuffer(agent.collect_data_spec, batch_size=1, max_length=steps + 200)
    collect = common.function(DynamicStepDriver(env, agent.collect_policy, [buffer.add_batch]).run)
    for _ in range(200):
        collect()

    batches, train = iter(buffer.as_dataset(sample_batch_size=64, num_steps=2)), common.function(agent.train)
    for _ in range(steps):
        collect()
        train(next(batches)[0])
    PolicySaver(agent.policy).save(folder)
    print(f"Saved the policy in {folder}.")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
