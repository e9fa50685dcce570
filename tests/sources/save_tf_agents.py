"""Saves TF-Agents policies, each with a record of what the live policy did. It needs tf-agents.

    python save_tf_agents.py OUT [NAME ...]

OUT/NAME/policy is the PolicySaver folder. OUT/NAME/trace.npz has the live greedy policy's actions, under the
names of policyport's signature. For a policy that samples, draws.npz has many draws for the first step.
"""

import collections
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tf_agents import agents
from tf_agents.agents.categorical_dqn.categorical_dqn_agent import CategoricalDqnAgent
from tf_agents.agents.ddpg import actor_network, critic_network
from tf_agents.agents.ppo.ppo_clip_agent import PPOClipAgent
from tf_agents.agents.sac.tanh_normal_projection_network import TanhNormalProjectionNetwork
from tf_agents.bandits.agents.lin_ucb_agent import LinearUCBAgent
from tf_agents.bandits.agents.linear_thompson_sampling_agent import LinearThompsonSamplingAgent
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.networks.actor_distribution_rnn_network import ActorDistributionRnnNetwork
from tf_agents.networks.categorical_q_network import CategoricalQNetwork
from tf_agents.networks.q_network import QNetwork
from tf_agents.networks.q_rnn_network import QRnnNetwork
from tf_agents.networks.value_network import ValueNetwork
from tf_agents.policies import (
    actor_policy,
    gaussian_policy,
    greedy_policy,
    policy_saver,
    random_tf_policy,
    tf_policy,
)
from tf_agents.specs import BoundedTensorSpec as Bounded
from tf_agents.trajectories import policy_step
from tf_agents.trajectories import time_step as ts
from tf_agents.utils import common

STEPS, DRAWS, EPISODE_STARTS = 24, 4000, (0, 9, 10)
VECTOR = tf.TensorSpec((4,), tf.float32, "observation")
CHOICE = Bounded((), tf.int64, 0, 2, "action")
TORQUE = Bounded((2,), tf.float32, [-2, 0], [2, 0.5], "action")
MASKED = {"mask": Bounded((5,), tf.int32, 0, 1), "state": {"pos": VECTOR, "Vel": tf.TensorSpec((2,))}}
LAYERS = {"fc_layer_params": (16,)}

# `greedy` is the policy whose actions the export must take, and `saver` holds keywords for PolicySaver.
Case = collections.namedtuple("Case", "policy greedy saver", defaults=(None, {}))


def adam():
    return tf.compat.v1.train.AdamOptimizer()


def joining():
    return tf.keras.layers.Lambda(lambda parts: tf.concat(tf.nest.flatten(parts), axis=-1))


def dqn(observation=VECTOR, action=CHOICE, network=None, **keywords):
    network = network or QNetwork(observation, action, **LAYERS)
    return agents.DqnAgent(ts.time_step_spec(observation), action, network, adam(), **keywords)


def masked_dqn(**keywords):
    action, join = Bounded((), tf.int32, 0, 4), joining()
    network = QNetwork(MASKED["state"], action, preprocessing_combiner=join, **LAYERS)
    splitter = {"observation_and_action_constraint_splitter": lambda obs: (obs["state"], obs["mask"])}
    return dqn(MASKED, action, network, **splitter, **keywords)


def recurrent_dqn():
    layers = {"input_fc_layer_params": (8,), "lstm_size": (6, 5), "output_fc_layer_params": (8,)}
    agent = dqn(network=QRnnNetwork(VECTOR, CHOICE, activation_fn=tf.tanh, **layers))
    for variable in agent.policy.variables():  # so that the input still matters after five layers
        variable.assign(4 * variable if variable.shape.rank > 1 else variable)
    return agent


def convolutional_dqn():
    image = Bounded((12, 10, 3), tf.uint8, 0, 255)
    scale = tf.keras.layers.Lambda(lambda x: tf.cast(x, tf.float32) / 128 - 1)
    layers = {"preprocessing_layers": scale, "conv_layer_params": [(4, 3, 2), (4, 2, 1)], **LAYERS}
    return dqn(image, network=QNetwork(image, CHOICE, **layers))


def c51():
    network = CategoricalQNetwork(VECTOR, CHOICE, num_atoms=11, **LAYERS)
    return CategoricalDqnAgent(ts.time_step_spec(VECTOR), CHOICE, network, adam())


def critic():
    return critic_network.CriticNetwork((VECTOR, TORQUE))


def sac():
    actor = ActorDistributionNetwork(
        VECTOR, TORQUE, continuous_projection_net=TanhNormalProjectionNetwork, **LAYERS
    )
    return agents.SacAgent(ts.time_step_spec(VECTOR), TORQUE, critic(), actor, adam(), adam(), adam())


def deterministic(agent, actor=None, **keywords):
    actor = actor or actor_network.ActorNetwork(VECTOR, TORQUE, **LAYERS)
    return agent(ts.time_step_spec(VECTOR), TORQUE, actor, critic(), adam(), adam(), **keywords)


def ppo(actor=None, **keywords):
    actor, value = actor or ActorDistributionNetwork(VECTOR, TORQUE, **LAYERS), ValueNetwork(VECTOR, **LAYERS)
    agent = PPOClipAgent(ts.time_step_spec(VECTOR), TORQUE, adam(), actor, value, **keywords)
    agent._observation_normalizer.update(3 + 2 * tf.random.normal((256, 4)))
    return agent


def nested_actor():
    action = {"gear": Bounded((), tf.int32, 0, 2), "arm": (TORQUE, Bounded((2,), tf.int32, 0, 3))}
    observation = (VECTOR, {"speed": tf.TensorSpec((2,))})
    actor = ActorDistributionNetwork(observation, action, preprocessing_combiner=joining(), **LAYERS)
    return actor_policy.ActorPolicy(ts.time_step_spec(observation), action, actor, clip=False)


def recurrent_ppo():
    layers = {"input_fc_layer_params": (8,), "lstm_size": (6,), "output_fc_layer_params": (8,)}
    return ppo(actor=ActorDistributionRnnNetwork(VECTOR, TORQUE, **layers))


def float64_actor():
    observation, action = tf.TensorSpec((4,), tf.float64), Bounded((2,), tf.float64, -1, 3)
    tf.keras.backend.set_floatx("float64")
    actor = ActorDistributionNetwork(observation, action, dtype=tf.float64, **LAYERS)
    actor.create_variables()
    tf.keras.backend.set_floatx("float32")
    return actor_policy.ActorPolicy(ts.time_step_spec(observation), action, actor)


def reinforce():
    actor = ActorDistributionNetwork(VECTOR, CHOICE, **LAYERS)
    return agents.ReinforceAgent(ts.time_step_spec(VECTOR), CHOICE, actor, adam())


def bandit(kind, **keywords):
    """Train a linear agent a little, since with no data its solver has nothing to do."""
    agent = kind(ts.time_step_spec(VECTOR), Bounded((), tf.int32, 0, 2), **keywords)
    rng = np.random.default_rng(1)
    contexts = rng.standard_normal((3, 12, VECTOR.shape[0])).astype("f4")
    for seen, covariance, data in zip(contexts, agent.cov_matrix, agent.data_vector, strict=True):
        covariance.assign(seen.T @ seen)
        data.assign(seen.T @ rng.standard_normal(len(seen)).astype("f4"))
    return agent


class Remembering(tf_policy.TFPolicy):
    """Starts from a state that is not zero, and acts on the reward and on the step type."""

    def __init__(self):
        super().__init__(ts.time_step_spec(VECTOR), TORQUE, {"total": tf.TensorSpec((2,))})

    def _get_initial_state(self, batch_size):
        return {"total": tf.fill((batch_size, 2), 0.25)}

    def _action(self, time_step, policy_state, seed):
        total = (
            0.5 * policy_state["total"] + 0.2 * time_step.observation[:, :2] + time_step.reward[:, None] / 8
        )
        bonus = 0.1 * tf.cast(time_step.is_first(), tf.float32)[:, None]
        return policy_step.PolicyStep(total + bonus, {"total": total})


def evaluating(agent, **saver):
    return Case(agent.policy, saver=saver)


def collecting(agent, **saver):
    return Case(agent.collect_policy, agent.policy, saver)


def sampling(policy):
    return Case(policy, greedy_policy.GreedyPolicy(policy))


CASES = {
    "dqn": lambda: evaluating(dqn()),
    "dqn-epsilon": lambda: collecting(dqn(epsilon_greedy=0.6)),
    "dqn-boltzmann": lambda: collecting(dqn(epsilon_greedy=None, boltzmann_temperature=2.0)),
    "dqn-masked-epsilon": lambda: collecting(masked_dqn(epsilon_greedy=0.5)),
    "dqn-conv": lambda: evaluating(convolutional_dqn()),
    "dqn-rnn-batch-3": lambda: evaluating(recurrent_dqn(), batch_size=3),
    "dqn-named-specs": lambda: evaluating(
        dqn(action=Bounded((), tf.int32, 0, 2, "Move")), use_nest_path_signatures=False
    ),
    "c51": lambda: evaluating(c51()),
    "sac": lambda: sampling(sac().policy),
    "td3-gaussian": lambda: collecting(deterministic(agents.Td3Agent, exploration_noise_std=0.3)),
    "ddpg-ou": lambda: collecting(deterministic(agents.DdpgAgent)),
    "ppo-batch-1": lambda: collecting(ppo(compute_value_and_advantage_in_train=False), batch_size=1),
    "nested": lambda: sampling(nested_actor()),
    "ppo-rnn": lambda: evaluating(recurrent_ppo()),
    "float64": lambda: sampling(float64_actor()),
    "reinforce": lambda: collecting(reinforce()),
    "remembering": lambda: Case(Remembering()),
    "linucb": lambda: evaluating(bandit(LinearUCBAgent)),
    "linucb-eigendecomp": lambda: evaluating(bandit(LinearUCBAgent, use_eigendecomp=True)),
    "thompson": lambda: evaluating(bandit(LinearThompsonSamplingAgent)),
    "random": lambda: Case(random_tf_policy.RandomTFPolicy(ts.time_step_spec(VECTOR), CHOICE)),
}
# For the cases whose Q-values are recorded: the network's input, from the trace.
Q_INPUTS = {
    "dqn-boltzmann": lambda trace: trace["obs"],
    "dqn-masked-epsilon": lambda trace: {key: trace[f"obs_state_{key}"] for key in MASKED["state"]},
}


def named(prefix, nest):
    if not tf.nest.is_nested(nest):
        return {prefix: np.asarray(nest)}
    parts = nest.items() if isinstance(nest, dict) else enumerate(nest)
    return {name: x for key, part in parts for name, x in named(f"{prefix}_{key}", part).items()}


def observe(spec, rng):
    if spec.dtype.is_floating:
        return (2 * rng.standard_normal((1, *spec.shape))).astype("f4").astype(spec.dtype.as_numpy_dtype)
    values = rng.integers(spec.maximum + 1, size=(1, *spec.shape))
    values[..., rng.integers(spec.shape[-1])] = 1  # a mask needs one legal action
    return values.astype(spec.dtype.as_numpy_dtype)


def stir(policy, rng):
    """Untrained policies hardly respond to their input. This also leaves noise in an exploring one."""
    for variable in policy.variables():
        is_weight = variable.trainable or not variable.numpy().any()
        if is_weight and variable.dtype.is_floating and "normalize" not in variable.name:
            size = 0.8 / np.sqrt(np.prod(variable.shape[:-1])) if variable.shape.rank > 1 else 0.05
            variable.assign_add(tf.constant(size * rng.standard_normal(variable.shape), variable.dtype))


def record(policy, rng):
    act, state, steps, time_steps = tf.function(policy.action), policy.get_initial_state(1), [], []
    for index in range(STEPS):
        observation = tf.nest.map_structure(
            lambda spec: observe(spec, rng), policy.time_step_spec.observation
        )
        starts, reward = index in EPISODE_STARTS, rng.standard_normal(1).astype("f4")
        step = ts.restart(observation, 1) if starts else ts.transition(observation, reward, np.ones(1, "f4"))
        time_steps.append(tf.nest.map_structure(tf.convert_to_tensor, step))
        action, state, _ = act(time_steps[-1], state)
        given = {"episode_start": np.array([starts]), "reward": np.asarray(step.reward)}
        steps.append({**given, **named("obs", observation), **named("action", action)})
    return {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}, time_steps[0]


def draws(policy, time_step):
    if isinstance(
        policy, gaussian_policy.GaussianPolicy
    ):  # which adds the same noise to every row of a batch
        act = tf.function(policy.action)
        return named("action", np.concatenate([act(time_step).action for _ in range(DRAWS)]))
    rows = tf.nest.map_structure(lambda x: tf.repeat(x, DRAWS, axis=0), time_step)
    return named("action", policy.action(rows, policy.get_initial_state(DRAWS)).action)


def save(name, folder):
    tf.keras.utils.set_random_seed(0)  # Keras's initialisers draw their seeds from Python's generator
    rng, case = np.random.default_rng(0), CASES[name]()
    stir(case.policy, rng)
    policy_saver.PolicySaver(case.policy, **case.saver).save(str(folder / "policy"))
    trace, first_step = record(case.greedy or case.policy, rng)
    if name in Q_INPUTS:
        trace["q_values"] = case.greedy.wrapped_policy._q_network(Q_INPUTS[name](trace))[0]
    if name == "dqn":
        common.Checkpointer(str(folder / "checkpoint"), policy=case.policy).save(1)
    np.savez(folder / "trace.npz", **trace)
    if case.greedy:
        np.savez(folder / "draws.npz", **draws(case.policy, first_step))


if __name__ == "__main__":
    for chosen in sys.argv[2:] or CASES:
        save(chosen, Path(sys.argv[1]) / chosen)
