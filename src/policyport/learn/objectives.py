"""The three losses. Each gives the inputs that it adds to a batch of observations, and the loss."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np

from policyport.contract.signature import Role
from policyport.contract.spaces import Leaf, leaves
from policyport.contract.training import action_unit
from policyport.graph import ops
from policyport.graph.primitives import FLOAT
from policyport.graph.program import Value
from policyport.learn.distributions import chosen, distribution_of
from policyport.learn.network import Network, Values

Inputs = list[tuple[str, Value]]
Settings = Mapping[str, float]

_ADAM = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-5}
# What is built into the step of each objective.
SETTINGS: dict[str, dict[str, float]] = {
    "dqn": {**_ADAM, "max_gradient_norm": 10.0, "target_rate": 0.01},
    "ppo": {**_ADAM, "max_gradient_norm": 0.5, "clip": 0.2, "value_weight": 0.5, "entropy_weight": 0.001},
    "imitation": {**_ADAM, "max_gradient_norm": 1.0},
}


def _rows(observation: Values) -> int:
    return next(iter(observation.values())).shape[0]


def _mean(x: Value) -> Value:
    return ops.reshape(ops.reduce_mean(x), [1])


def _numbers(rows: int, *names: str) -> Values:
    return {name: Value((rows,), FLOAT) for name in names}


def _choice_behind(action: Value, leaf: Leaf, network: Network) -> Value:
    """Count from zero which choice gives `action`, or behind a wrapper the action that is nearest to it."""
    if network.choices is None:
        return action - leaf.low
    rows, table = action.shape[0], network.choices.reshape(len(network.choices), -1).astype(FLOAT)
    offsets = ops.reshape(ops.cast(action, FLOAT), (rows, 1, -1)) - table
    return ops.argmax(-ops.reduce_sum(offsets * offsets, [2], keepdims=False))


def dqn(
    network: Network, weights: Values, target: Values, observation: Values, settings: Settings
) -> tuple[Inputs, Value]:
    """Double DQN with the Huber loss. The branches of a multi-discrete action share one target."""
    rows, (spec,) = _rows(observation), network.manifest.signature.having(Role.ACTION)
    action, after = Value((rows, *spec.shape), np.dtype(spec.dtype)), network.observation(rows)
    numbers = _numbers(rows, "reward", "discount")
    reward, discount = (ops.reshape(x, (rows, 1)) for x in numbers.values())
    head, leaf = ("scores", *spec.path), leaves(network.manifest.action_space)[spec.path]
    choice = _choice_behind(action, leaf, network)

    best = ops.argmax(network(weights, after)[head])
    future = ops.reduce_mean(ops.reshape(chosen(network(target, after)[head], best), (rows, -1)), [1])
    aim = reward + ops.select(discount > 0, discount * future, 0)
    error = ops.reshape(chosen(network(weights, observation)[head], choice), (rows, -1)) - aim
    near = ops.clip(error, -1, 1)
    inputs = [(spec.name, action), *numbers.items(), *((f"next_{name}", x) for name, x in after.items())]
    return inputs, _mean(near * (error - near * 0.5))


def ppo(
    network: Network, weights: Values, target: Values, observation: Values, settings: Settings
) -> tuple[Inputs, Value]:
    heads = network(weights, observation)
    distribution = distribution_of(heads)
    sample = distribution.new_sample()
    numbers = _numbers(_rows(observation), "log_prob", "advantage", "returns")
    log_prob, advantage, returns = numbers.values()

    ratio = ops.exp(distribution.log_prob(sample) - log_prob)
    near = ops.clip(ratio, 1 - settings["clip"], 1 + settings["clip"])
    surrogate = ops.minimum(ratio * advantage, near * advantage)
    miss = heads["value",] - returns
    costs = miss * miss * settings["value_weight"] - distribution.entropy() * settings["entropy_weight"]
    return [("sample", sample), *numbers.items()], _mean(costs - surrogate)


def imitation(
    network: Network, weights: Values, target: Values, observation: Values, settings: Settings
) -> tuple[Inputs, Value]:
    """Cross-entropy for a discrete action and squared error for a continuous one, summed over its leaves."""
    heads, spaces = network(weights, observation), leaves(network.manifest.action_space)
    inputs, losses = [], []
    for spec in network.manifest.signature.having(Role.ACTION):
        shown, leaf = Value((_rows(observation), *spec.shape), np.dtype(spec.dtype)), spaces[spec.path]
        inputs.append((spec.name, shown))
        if ("action", *spec.path) in heads:
            losses.append(_squared_error(heads[("action", *spec.path)], shown, leaf))
        else:
            scores = heads[("scores", *spec.path)]
            losses.append(-_mean(chosen(ops.log_softmax(scores), _choice_behind(shown, leaf, network))))
    return inputs, reduce(operator.add, losses)


def _squared_error(action: Value, shown: Value, leaf: Leaf) -> Value:
    """Going beyond a bound at which the demonstration lies is no error: the policy is clipped to it."""
    beyond = ((action > leaf.high) & (shown >= leaf.high)) | ((action < leaf.low) & (shown <= leaf.low))
    error = ops.select(beyond, 0, (action - shown) / action_unit(leaf))
    return _mean(error * error)


LOSSES: dict[str, Callable[..., tuple[Inputs, Value]]] = {"dqn": dqn, "ppo": ppo, "imitation": imitation}
