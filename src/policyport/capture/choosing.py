"""From a distribution or Q-values to scores, a mode or a sample, as graph ops."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from policyport.contract.manifest import Stage
from policyport.contract.training import FORBIDDEN
from policyport.frontends.step import Bernoulli, Categorical, Gaussian, Noise, StepOutput
from policyport.graph import stages
from policyport.graph.builder import Tensor, op


def choose(output: StepOutput, noise: Noise | None) -> tuple[StepOutput, list[Stage]]:
    """Give an action to a step that left the choice open: a draw from `noise`, or without it the mode.

    Returns the output with that action and its log-probability, and how the manifest lists the choice.
    """
    distribution = output.distribution
    log_prob: Tensor | None
    if isinstance(distribution, Gaussian):
        action, log_prob = _from_gaussian(distribution, noise)
    else:
        scores = scores_of(output.choices()[()], output.allowed, as_logits=True)
        is_drawn = noise is not None and distribution is not None  # Q-values explore by epsilon instead
        action = stages.argmax(
            scores + noise.gumbel("action", scores.shape) if noise and is_drawn else scores
        )
        log_prob = None if distribution is None else _log_prob_of_choice(scores, action)
    listed = [] if output.allowed is None else [Stage("mask", "forbidden actions are never chosen")]
    if distribution is None:
        listed.append(Stage("argmax", "the action with the highest score"))
    else:
        listed.append(Stage("sample" if noise else "mode", type(distribution).__name__))
    return replace(output, action=action, log_prob=log_prob), listed


def explore(output: StepOutput, greedy: Tensor, rate: float, noise: Noise, allowed: Tensor | None) -> Tensor:
    """With probability `rate`, replace the `greedy` action by any that is allowed."""
    draw = noise.uniform("explore", (1,) * len(greedy.shape), neutral=1.0)
    choice = noise.uniform("choice", (*greedy.shape, output.q_values.shape[-1]))
    return stages.epsilon_greedy(greedy, rate, draw, choice, allowed)


def scores_of(choice: Categorical | Bernoulli, allowed: Tensor | None, as_logits: bool = False) -> Tensor:
    """Lay out scores with the choices along the last axis, so that their argmax is the action.

    A Bernoulli's are its probabilities, in which a tie shows as one, unless `as_logits` asks otherwise.
    """
    if isinstance(choice, Bernoulli):
        pair = (choice.logits * 0, choice.logits) if as_logits else (1 - choice.probs, choice.probs)
        return op("Concat", *(op("Unsqueeze", x, [-1]) for x in pair), axis=-1)
    scores = choice.logits
    if allowed is not None:
        scores = stages.mask(scores, allowed.reshape(scores.shape))
    if choice.groups:
        places, exists = choice.layout()
        scores = op("Where", exists, op("Gather", scores, places, axis=1), np.float32(FORBIDDEN))
    return scores


def _from_gaussian(gaussian: Gaussian, noise: Noise | None) -> tuple[Tensor, Tensor]:
    mean, std = gaussian.mean, gaussian.std
    standard = noise.normal("action", mean.shape) if noise else mean * 0
    density = standard * standard * -0.5 - op("Log", std) - math.log(2 * math.pi) / 2
    return mean + std * standard if noise else mean, _row_sum(density)


def _log_prob_of_choice(scores: Tensor, action: Tensor) -> Tensor:
    is_taken = op("Equal", op("Unsqueeze", action, [-1]), np.arange(scores.shape[-1], dtype=np.int32))
    return _row_sum(op("Where", is_taken, op("LogSoftmax", scores, axis=-1), np.float32(0)))


def _row_sum(x: Tensor) -> Tensor:
    return op("ReduceSum", x.reshape((math.prod(x.shape),)), [1], keepdims=0)


def original_scores(
    choice: Categorical | Bernoulli, allowed: Any, library: Any, as_logits: bool = False
) -> Any:
    """Lay out scores as `scores_of` does, with no graph op, in numpy or a `library` like it."""
    if isinstance(choice, Bernoulli):
        pair = (choice.logits * 0, choice.logits) if as_logits else (1 - choice.probs, choice.probs)
        return library.stack(pair, -1)
    scores = choice.logits if allowed is None else library.where(allowed, choice.logits, FORBIDDEN)
    if choice.groups:
        places, exists = choice.layout()
        scores = library.where(library.asarray(exists), scores[:, places], FORBIDDEN)
    return scores
