"""State the training losses in PyTorch, for its autograd to differentiate on the original network."""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.distributions import Categorical, Independent, Normal
from torch.nn import functional

from policyport.contract.errors import calling_user_code
from policyport.contract.trace import Arrays
from policyport.contract.training import FORBIDDEN, Head, action_unit
from policyport.frontends import trees
from policyport.frontends.patches import patched
from policyport.frontends.pytorch.substitutes import UNVALIDATED_DISTRIBUTIONS
from policyport.frontends.step import (
    HeadsOf,
    StepInput,
    StepOutput,
    TracedStep,
    TrainableNetwork,
    TrainingBatch,
)
from policyport.graph.builder import Builder
from policyport.graph.parameters import adopt_parameters

Heads = dict[Head, torch.Tensor]
Evaluate = Callable[[Arrays, StepInput], Heads]


def trainable_network(
    objective: str, parameters: list[str], module: torch.nn.Module, run: Callable[[StepInput], Heads]
) -> TrainableNetwork:
    """Differentiate `objective` of the heads that `run` computes with `module`, which is ours to change."""
    by_name = dict(module.named_parameters())

    def evaluate(weights: Arrays, inputs: StepInput) -> Heads:
        with torch.no_grad():
            for name, array in weights.items():
                by_name[name].requires_grad_().copy_(torch.tensor(array))
        found = run(trees.map_arrays(_tensor, inputs)).items()
        return {head: (x.clamp(min=FORBIDDEN) if head[0] == "scores" else x).float() for head, x in found}

    def loss_and_gradients(batch: TrainingBatch) -> tuple[float, Arrays]:
        fix = "Its forward pass must work with gradients on, so take out torch.no_grad() and in-place writes."
        with calling_user_code("PyTorch cannot differentiate the policy", fix), torch.enable_grad():
            with patched(UNVALIDATED_DISTRIBUTIONS):
                loss = _LOSSES[objective](evaluate, batch)
            gradients = torch.autograd.grad(loss, [by_name[x] for x in batch.weights], materialize_grads=True)
        return loss.item(), {name: x.numpy() for name, x in zip(batch.weights, gradients, strict=True)}

    return TrainableNetwork(parameters, f"PyTorch {torch.__version__}", loss_and_gradients)


def name_parameters(builder: Builder, traced: torch.nn.Module, copy: Any, original: Any) -> list[str]:
    """Name the initializers that tracing `traced` made of the parameters of `copy`, as `original` has them.

    What the user froze stays frozen, unless that is everything, as it often is for inference.
    """
    learning = [name for name, weight in original.named_parameters() if weight.requires_grad]
    names = {x.data_ptr(): name for name, x in copy.named_parameters() if name in learning or not learning}

    def name_of(initializer: str) -> str | None:
        with suppress(AttributeError):
            return names.get(operator.attrgetter(initializer.removeprefix("policy."))(traced).data_ptr())
        return None

    return sorted(adopt_parameters(builder, name_of), key=list(names.values()).index)


def run_heads(step: Callable[..., StepOutput], traced: TracedStep, of: HeadsOf, inputs: StepInput) -> Heads:
    """Run `step` on a batch, row by row if it must be, and take the heads of its outputs as traced."""
    rows = len(next(iter(trees.arrays(inputs).values())))
    parts = [slice(at, at + 1) for at in range(rows)] if traced.one_row_only else [slice(None)]
    outputs = [trees.arrays(step(trees.map_arrays(operator.itemgetter(part), inputs))) for part in parts]
    joined = {
        path: torch.cat([output[path].reshape(-1, *like.shape) for output in outputs])
        for path, like in trees.arrays(traced.output).items()
    }
    return of(trees.filled(traced.output, joined), torch)


def _tensor(array: Any) -> torch.Tensor:
    tensor = torch.tensor(np.ascontiguousarray(array))
    return tensor.float() if tensor.is_floating_point() else tensor


def _dqn(evaluate: Evaluate, batch: TrainingBatch) -> torch.Tensor:
    ((path, action),) = batch.action.items()
    reward, discount = (_tensor(batch.arrays[name]) for name in ("reward", "discount"))

    def q_values(weights: Arrays, inputs: Any) -> torch.Tensor:
        scores = evaluate(weights, inputs)[("scores", *path)]
        return scores.reshape(len(scores), -1, scores.shape[-1])

    with torch.no_grad():
        best = q_values(batch.weights, batch.next_inputs).argmax(dim=2, keepdim=True)
        future = q_values(batch.target_weights, batch.next_inputs).gather(2, best).mean(dim=(1, 2))
        aim = reward + discount * future
    taken = q_values(batch.weights, batch.inputs).gather(2, _tensor(action).long().reshape(best.shape))
    return functional.smooth_l1_loss(taken, aim.reshape(-1, 1, 1).expand_as(taken))


def _ppo(evaluate: Evaluate, batch: TrainingBatch) -> torch.Tensor:
    heads, settings = evaluate(batch.weights, batch.inputs), batch.settings
    sample, before, advantage, returns = (
        _tensor(batch.arrays[name]) for name in ("sample", "log_prob", "advantage", "returns")
    )
    if ("mean",) in heads:
        distribution = Independent(Normal(heads["mean",], heads["std",]), sample.ndim - 1)
    else:
        distribution = Independent(Categorical(logits=heads["scores",]), sample.ndim - 1)
    ratio = (distribution.log_prob(sample) - before).exp()
    clipped = ratio.clamp(1 - settings["clip"], 1 + settings["clip"])
    surrogate = torch.min(ratio * advantage, clipped * advantage)
    return (
        settings["value_weight"] * functional.mse_loss(heads["value",], returns)
        - settings["entropy_weight"] * distribution.entropy().mean()
        - surrogate.mean()
    )


def _imitation(evaluate: Evaluate, batch: TrainingBatch) -> torch.Tensor:
    heads, loss = evaluate(batch.weights, batch.inputs), torch.zeros(())
    for path, array in batch.action.items():
        shown, leaf = _tensor(array), batch.spaces[path]
        if not shown.is_floating_point():
            scores, labels = heads[("scores", *path)], shown.long().flatten()
            loss = loss + functional.cross_entropy(scores.reshape(-1, scores.shape[-1]), labels)
            continue
        action, unit = heads[("action", *path)].reshape(shown.shape), _tensor(action_unit(leaf))
        past_low = (shown <= _tensor(leaf.low)) & (action < shown)
        at_bound = past_low | ((shown >= _tensor(leaf.high)) & (action > shown))
        loss = loss + functional.mse_loss(torch.where(at_bound, shown, action) / unit, shown / unit)
    return loss


_LOSSES = {"dqn": _dqn, "ppo": _ppo, "imitation": _imitation}
