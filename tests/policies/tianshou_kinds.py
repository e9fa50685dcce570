"""Each kind of Tianshou policy, built the way that the installed release wants."""

import importlib
import inspect
from importlib.metadata import version

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal

MAJOR = int(version("tianshou").split(".")[0])
# The class of the policy in 2.x, and before.
_CLASSES = {
    "dqn": ("modelfree.dqn.DiscreteQLearningPolicy", "DQNPolicy"),
    "c51": ("modelfree.c51.C51Policy", "C51Policy"),
    "rainbow": ("modelfree.c51.C51Policy", "RainbowPolicy"),
    "qrdqn": ("modelfree.qrdqn.QRDQNPolicy", "QRDQNPolicy"),
    "iqn": ("modelfree.iqn.IQNPolicy", "IQNPolicy"),
    "fqf": ("modelfree.fqf.FQFPolicy", "FQFPolicy"),
    "bdqn": ("modelfree.bdqn.BDQNPolicy", "BranchingDQNPolicy"),
    "discrete-bcq": ("imitation.discrete_bcq.DiscreteBCQPolicy", "DiscreteBCQPolicy"),
    **{
        name: ("modelfree.reinforce.ProbabilisticActorPolicy", f"{name.upper()}Policy")
        for name in ("pg", "ppo", "npg")
    },
    "sac": ("modelfree.sac.SACPolicy", "SACPolicy"),
    "discrete-sac": ("modelfree.discrete_sac.DiscreteSACPolicy", "DiscreteSACPolicy"),
    "redq": ("modelfree.redq.REDQPolicy", "REDQPolicy"),
    **{
        name: ("modelfree.ddpg.ContinuousDeterministicPolicy", f"{name.upper()}Policy")
        for name in ("ddpg", "td3")
    },
    "imitation": ("imitation.imitation_base.ImitationPolicy", "ImitationPolicy"),
    "bcq": ("imitation.bcq.BCQPolicy", "BCQPolicy"),
}
_LAYERS = {
    "Actor": ("continuous.ContinuousActorDeterministic", "continuous.Actor"),
    "ActorProb": ("continuous.ContinuousActorProbabilistic", "continuous.ActorProb"),
    "DiscreteActor": ("discrete.DiscreteActor", "discrete.Actor"),
    "Critic": ("continuous.ContinuousCritic", "continuous.Critic"),
}


def _find(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def layer(name, **arguments):
    """A network of tianshou.utils.net, such as "common.Net"."""
    return _find("tianshou.utils.net." + _LAYERS.get(name, (name, name))[MAJOR < 2])(**arguments)


def net(inputs, outputs=0, hidden=(16, 16), **arguments):
    return layer(
        "common.Net", state_shape=inputs, action_shape=outputs, hidden_sizes=list(hidden), **arguments
    )


def gaussian(*parameters):
    return Independent(Normal(*(parameters[0] if len(parameters) == 1 else parameters)), 1)


def categorical(logits):
    return Categorical(logits=logits)


def make_policy(kind, network, actions, observations=None, **given):
    """Passes what the constructor takes of `given`, and fills in what only training needs."""
    cls = _find(
        "tianshou.algorithm." + _CLASSES[kind][0] if MAJOR > 1 else "tianshou.policy." + _CLASSES[kind][1]
    )
    named = {
        name: p
        for base in cls.__mro__[::-1]
        for name, p in inspect.signature(base.__init__).parameters.items()
    }
    own = inspect.signature(cls.__init__).parameters
    accepted = named if any(p.kind is p.VAR_KEYWORD for p in own.values()) else own
    arguments = {"action_space": actions, "observation_space": observations, **given}
    arguments = {name: value for name, value in arguments.items() if name in accepted}
    arguments[next(name for name in ("model", "actor", "actor_perturbation") if name in own)] = network
    for name, parameter in own.items():
        if parameter.default is parameter.empty and name not in ("self", "kwargs", *arguments):
            arguments[name] = torch.optim.Adam(network.parameters()) if "optim" in name else nn.Linear(1, 1)
    return cls(**arguments)


def with_critic(policy, critic):
    """A PPO agent: in 2.x the critic belongs to the algorithm, and before that to the policy."""
    if MAJOR < 2:
        policy.critic = critic
        return policy
    from tianshou.algorithm import PPO
    from tianshou.algorithm.optim import AdamOptimizerFactory

    return PPO(policy=policy, critic=critic, optim=AdamOptimizerFactory())


def collecting(policy, prepare=lambda obs: obs):
    """Plays an episode by forward and map_action."""
    from tianshou.data import Batch, to_numpy

    def episode(steps):
        policy.eval()
        policy.deterministic_eval = policy._deterministic_eval = True
        state = None
        for step in steps:
            with torch.no_grad():
                result = policy(Batch([{"obs": prepare(step["obs"]), "info": {}}]), state)
            state = result.get("state")
            yield policy.map_action(to_numpy(result.act))[0]

    return episode


def corpus_policy(kind):
    """The untrained twin of a checkpoint in the corpus."""
    two, torque = gymnasium.spaces.Discrete(2), gymnasium.spaces.Box(-2, 2, (1,), np.float32)
    scaled = {"action_scaling": True, "action_bound_method": "clip"}
    if kind == "dqn":
        return make_policy(kind, net(4, 2, [128] * 4), two)
    if kind == "rainbow":
        return make_policy(kind, noisy_dueling(4, 2, [128] * 4), two)
    if kind == "npg":
        actor = layer(
            "ActorProb",
            preprocess_net=net(3, 0, [64, 64], activation=nn.Tanh),
            action_shape=1,
            unbounded=True,
        )
        return make_policy(kind, actor, torque, dist_fn=gaussian, **scaled)
    actor = layer("Actor", preprocess_net=net(3, 0, [128, 128]), action_shape=1, max_action=2)
    return make_policy(kind, actor, torque, **scaled)


def rounding_ties(policy, weights, observations):
    from tianshou.data import Batch

    policy.load_state_dict(torch.load(weights, map_location="cpu"), strict=False)
    with torch.no_grad():
        q_values = policy.compute_q_value(
            policy.eval()(Batch(obs=observations, info={})).logits, None
        ).numpy()
    return np.ptp(q_values, axis=1) <= 4 * np.spacing(q_values.max(axis=1))


def noisy_dueling(inputs, outputs, hidden=(16, 16)):
    noisy = {"linear_layer": lambda a, b: layer("discrete.NoisyLinear", in_features=a, out_features=b)}
    return net(inputs, outputs, hidden, softmax=True, num_atoms=51, dueling_param=(noisy, dict(noisy)))
