"""The two distributions that PPO draws from. Each method sums over the parts of an action."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from policyport.contract.training import Head
from policyport.graph import ops
from policyport.graph.primitives import FLOAT, INT
from policyport.graph.program import Value

_LOG_ROOT_TAU = math.log(math.tau) / 2


def chosen(scores: Value, choice: Value) -> Value:
    """The score of each choice. A select, so that no other score can spoil it."""
    picked = ops.equal(ops.reshape(choice, (*choice.shape, 1)), range(scores.shape[-1]))
    return ops.reduce_sum(ops.select(picked, scores, 0), [-1], keepdims=False)


def _per_row(x: Value) -> Value:
    return ops.reduce_sum(x, range(1, x.rank), keepdims=False)


@dataclass(frozen=True)
class Categorical:
    logits: Value  # [rows, *shape, choices]

    def new_noise(self) -> Value:
        return Value(self.logits.shape, FLOAT)

    def new_sample(self) -> Value:
        return Value(self.logits.shape[:-1], INT)

    def draw(self, uniform: Value) -> Value:
        """Gumbel-max. Noise of all zeros, or any other one number, gives the mode."""
        gumbel = -ops.log(-ops.log(ops.clip(uniform, 1e-30, 1 - 2**-24)))
        return ops.argmax(self.logits + (gumbel - ops.reduce_max(gumbel, [-1])))

    def log_prob(self, sample: Value) -> Value:
        return _per_row(chosen(ops.log_softmax(self.logits), sample))

    def entropy(self) -> Value:
        logs = ops.log_softmax(self.logits)
        return -_per_row(ops.exp(logs) * logs)


@dataclass(frozen=True)
class Gaussian:
    mean: Value
    std: Value

    def new_noise(self) -> Value:
        return Value(self.mean.shape, FLOAT)

    new_sample = new_noise

    def draw(self, normal: Value) -> Value:
        return self.mean + self.std * normal

    def log_prob(self, sample: Value) -> Value:
        distance = (sample - self.mean) / self.std
        return _per_row(distance * distance * -0.5 - ops.log(self.std) - _LOG_ROOT_TAU)

    def entropy(self) -> Value:
        return _per_row(ops.log(self.std) + (0.5 + _LOG_ROOT_TAU))


def distribution_of(heads: Mapping[Head, Value]) -> Categorical | Gaussian:
    return Gaussian(heads["mean",], heads["std",]) if ("mean",) in heads else Categorical(heads["scores",])
