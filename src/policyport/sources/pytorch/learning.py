"""The training losses in PyTorch's own terms, for its autograd to differentiate on the original network."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.distributions import Categorical, Independent, Normal
from torch.nn import functional

from policyport.graph.builder import Tensor
from policyport.sources.learning import Differentiate, Lesson, Offer, Seen, adopt_parameters
from policyport.sources.pipeline import Pipeline
from policyport.sources.pytorch.stand_ins import unvalidated_distributions
from policyport.sources.pytorch.tracing import traced
from policyport.spec import spaces
from policyport.spec.errors import InputError, as_input_error
from policyport.spec.signature import Role
from policyport.spec.spaces import KeyPath, Leaf
from policyport.spec.trace import Arrays
from policyport.spec.training import FORBIDDEN, SETTINGS, Head, action_unit

Heads = dict[Head, torch.Tensor]
# From a network, the observation by path, and the action mask if there is one.
Forward = Callable[[Any, dict[KeyPath, torch.Tensor], torch.Tensor | None], Heads]
Evaluate = Callable[[Arrays, Seen], Heads]


def offer(
    pipeline: Pipeline,
    heads: Mapping[Head, Tensor],
    parameters: list[str],
    original: torch.nn.Module,
    forward: Forward,
    notes: tuple[str, ...] = (),
) -> Offer:
    """`original` is a copy that is ours to change."""
    differentiate = _autograd(str(pipeline.options.train), original, forward, pipeline.space)
    return Offer(parameters, heads, f"PyTorch {torch.__version__}", differentiate, notes)


def trace_heads(pipeline: Pipeline, model: torch.nn.Module, forward: Forward) -> dict[Head, Tensor]:
    """Add the heads to the graph, beside the policy that was traced from the same `model`."""

    def heads(observation: dict[KeyPath, torch.Tensor], masks: list[torch.Tensor]) -> Heads:
        return forward(model, observation, masks[0] if masks else None)

    return traced(pipeline, model, heads, pipeline.observation, pipeline.inputs_for(Role.ACTION_MASK))


def parameters_in(pipeline: Pipeline, model: torch.nn.Module, twin: Any, original: Any) -> list[str]:
    """Name the initializers that tracing `model` made of the parameters of `twin`, a copy of `original`.

    What the user froze stays frozen, unless that is everything, as it often is for inference.
    """
    learning = [name for name, weight in original.named_parameters() if weight.requires_grad]
    names = {x.data_ptr(): name for name, x in twin.named_parameters() if name in learning or not learning}

    def name_of(initializer: str) -> str | None:
        with suppress(AttributeError):
            return names.get(operator.attrgetter(initializer.removeprefix("policy."))(model).data_ptr())
        return None

    order = list(names.values())
    return sorted(adopt_parameters(pipeline.builder, name_of), key=order.index)


def distribution_heads(distribution: Any, shape: tuple[int, ...]) -> Heads:
    """The heads that PPO needs of a distribution over actions of `shape`, beside any scores."""
    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    if isinstance(distribution, Normal):
        return {("mean",): distribution.loc, ("std",): distribution.scale}
    if isinstance(distribution, torch.distributions.Bernoulli):
        logits = distribution.logits.reshape(-1, *shape)
        return {("scores",): torch.stack([torch.zeros_like(logits), logits], dim=-1)}
    return {}


def check_distribution(objective: str, heads: Heads, distribution: Any) -> None:
    if objective == "ppo" and not heads.keys() & {("mean",), ("scores",)}:
        name = type(getattr(distribution, "base_dist", distribution)).__name__
        raise InputError(
            f"--train ppo covers Normal, Categorical and Bernoulli, but this policy has a {name}."
        )


def rescaled(action: torch.Tensor, space: Leaf) -> torch.Tensor:
    """From [-1, 1] to the space."""
    low, high = (torch.tensor(np.array(bound), dtype=action.dtype) for bound in (space.low, space.high))
    return low + (action + 1) * (high - low) / 2


def _autograd(
    objective: str, network: torch.nn.Module, forward: Forward, space: spaces.Space
) -> Differentiate:
    parameters = dict(network.named_parameters())

    def evaluate(weights: Arrays, seen: Seen) -> Heads:
        with torch.no_grad():
            for name, array in weights.items():
                parameters[name].requires_grad_().copy_(torch.tensor(array))
        parts = {path: _tensor(x) for path, x in spaces.flatten(space, seen.observation).items()}
        heads = forward(network, parts, None if seen.action_mask is None else _tensor(seen.action_mask))
        return {head: x.clamp(min=FORBIDDEN) if head[0] == "scores" else x for head, x in heads.items()}

    def differentiate(lesson: Lesson) -> tuple[float, Arrays]:
        fix = "Its forward pass must work with gradients on, so take out torch.no_grad() and in-place writes."
        with as_input_error("PyTorch cannot differentiate the policy", fix), torch.enable_grad():
            with unvalidated_distributions():
                loss = _LOSSES[objective](evaluate, lesson)
            slopes = torch.autograd.grad(
                loss, [parameters[name] for name in lesson.weights], materialize_grads=True
            )
        return loss.item(), {name: x.numpy() for name, x in zip(lesson.weights, slopes, strict=True)}

    return differentiate


def _tensor(array: Any) -> torch.Tensor:
    tensor = torch.tensor(np.ascontiguousarray(array))
    return tensor.float() if tensor.is_floating_point() else tensor


def _dqn(evaluate: Evaluate, lesson: Lesson) -> torch.Tensor:
    ((path, action),) = lesson.action.items()
    reward, discount = (_tensor(lesson.batch[name]) for name in ("reward", "discount"))

    def q_values(weights: Arrays, seen: Any) -> torch.Tensor:
        scores = evaluate(weights, seen)[("scores", *path)]
        return scores.reshape(len(scores), -1, scores.shape[-1])

    with torch.no_grad():
        best = q_values(lesson.weights, lesson.after).argmax(dim=2, keepdim=True)
        aim = reward + discount * q_values(lesson.target, lesson.after).gather(2, best).mean(dim=(1, 2))
    taken = q_values(lesson.weights, lesson.seen).gather(2, _tensor(action).long().reshape(best.shape))
    return functional.smooth_l1_loss(taken, aim.reshape(-1, 1, 1).expand_as(taken))


def _ppo(evaluate: Evaluate, lesson: Lesson) -> torch.Tensor:
    heads, settings = evaluate(lesson.weights, lesson.seen), SETTINGS["ppo"]
    sample, before, advantage, returns = (
        _tensor(lesson.batch[name]) for name in ("sample", "log_prob", "advantage", "returns")
    )
    each = (
        Normal(heads["mean",], heads["std",]) if ("mean",) in heads else Categorical(logits=heads["scores",])
    )
    distribution = Independent(each, sample.ndim - 1)
    ratio = (distribution.log_prob(sample) - before).exp()
    surrogate = torch.min(
        ratio * advantage, ratio.clamp(1 - settings["clip"], 1 + settings["clip"]) * advantage
    )
    return (
        settings["value_weight"] * functional.mse_loss(heads["value",], returns)
        - settings["entropy_weight"] * distribution.entropy().mean()
        - surrogate.mean()
    )


def _imitation(evaluate: Evaluate, lesson: Lesson) -> torch.Tensor:
    heads, loss = evaluate(lesson.weights, lesson.seen), torch.zeros(())
    for path, array in lesson.action.items():
        shown, leaf = _tensor(array), lesson.spaces[path]
        if not shown.is_floating_point():
            scores = heads[("scores", *path)]
            loss = loss + functional.cross_entropy(
                scores.reshape(-1, scores.shape[-1]), shown.long().flatten()
            )
            continue
        action, unit = heads[("action", *path)].reshape(shown.shape), _tensor(action_unit(leaf))
        at_bound = (shown <= _tensor(leaf.low)) & (action < shown) | (shown >= _tensor(leaf.high)) & (
            action > shown
        )
        loss = loss + functional.mse_loss(torch.where(at_bound, shown, action) / unit, shown / unit)
    return loss


_LOSSES = {"dqn": _dqn, "ppo": _ppo, "imitation": _imitation}
