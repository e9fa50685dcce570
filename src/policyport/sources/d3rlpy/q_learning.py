"""The algorithms that act on one observation. Their own code is the step, and `predict` the reference."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from d3rlpy.models.torch import build_gaussian_distribution, build_squashed_gaussian_distribution

from policyport.contract.errors import InputError
from policyport.contract.manifest import Stage
from policyport.contract.reference import ReferenceInput
from policyport.contract.spaces import Discrete, Leaf
from policyport.environments.classes import kinds
from policyport.frontends import trees
from policyport.frontends.patches import Patch
from policyport.frontends.pytorch.greedy import neutral_draws
from policyport.frontends.pytorch.network import TorchNetwork
from policyport.frontends.step import Categorical, StepInput, StepOutput
from policyport.sources.base import Request
from policyport.sources.d3rlpy.loading import Agent


def describe(agent: Agent, request: Request, shapes: Any, space: Leaf) -> dict[str, Any]:
    """Give the fields of a LoadedPolicy that say how it acts."""
    algo, name = agent.algo, type(agent.algo).__name__
    stages = [Stage("network", name)]
    if _picks_among_draws(algo.impl):
        if not request.sample:
            raise InputError(
                f"{name} has no deterministic action: its `predict` draws {algo.config.n_action_samples} "
                "actions, and picks one by their values. Pass --sample, which makes the draws noise inputs."
            )
        stages.append(Stage("sample", f"one of {algo.config.n_action_samples} draws, by their values"))
    elif request.sample:
        stages.append(Stage("sample", "as `sample_action` does"))
    elif isinstance(space, Discrete):
        if "DiscreteBCQImpl" in kinds(algo.impl):
            stages.append(Stage("mask", "only actions that the imitator finds likely"))
        stages.append(Stage("argmax", "the action with the highest score"))
    is_bcq = "BCQImpl" in kinds(algo.impl)
    patches = [Patch(torch, "randn", partial(_latents, algo.config.n_action_samples))] if is_bcq else []
    critic = getattr(algo.config, "q_func_factory", None)
    return {
        "network": TorchNetwork(agent, partial(_step, wanted=request.wanted), patches),
        "reference": partial(_predict, algo, request.wanted),
        "stages": stages,
        "is_distributional": "DQNImpl" in kinds(algo.impl) and getattr(critic, "n_quantiles", 0) > 0,
    }


def scaled(algo: Any, observation: Any) -> Any:
    """Scale an observation into what the networks take: a float tensor, or a list of them."""
    is_nested = isinstance(observation, (list, tuple))
    x = [part.float() for part in observation] if is_nested else observation.float()
    return algo.observation_scaler.transform(x) if algo.observation_scaler else x


def _picks_among_draws(impl: Any) -> bool:
    return bool(kinds(impl) & {"BCQImpl", "BEARImpl", "CRRImpl"})


def _latents(draws: int, rows: int, width: int, **_: Any) -> torch.Tensor:
    """Draw BCQ's latents, which it folds into the batch, with one row of noise for each observation."""
    return torch.randn_like(torch.empty(rows // draws, draws, width)).flatten(0, 1)


def _step(agent: Agent, inputs: StepInput, wanted: Collection[str]) -> StepOutput:
    algo, impl = agent.algo, agent.algo.impl
    x, sample = scaled(algo, inputs.observation), inputs.sample and not _picks_among_draws(impl)
    if sample and "log_prob" in wanted and (gaussian := _gaussian(impl, x)):
        action, log_prob = gaussian.sample_with_log_prob()  # undoing a saturated tanh would lose the draw
        output = StepOutput(action, log_prob=log_prob[:, 0])
    else:
        action = impl.sample_action(x) if sample else impl.predict_best_action(x)
        output = _with_other_outputs(impl, x, action, wanted)
    scaler = algo.action_scaler
    return replace(output, action=scaler.reverse_transform(action)) if scaler else output


def _predict(algo: Any, wanted: Collection[str], query: ReferenceInput) -> StepOutput:
    is_random = _picks_among_draws(algo.impl)
    if query.sample:
        return StepOutput((algo.predict if is_random else algo.sample_action)(query.observation))
    with neutral_draws(is_random), torch.no_grad():
        action = algo.predict(query.observation)
        x = scaled(algo, trees.map_arrays(torch.tensor, query.observation))
        return _with_other_outputs(algo.impl, x, torch.from_numpy(action), wanted)


def _gaussian(impl: Any, x: Any) -> Any:
    """Return the distribution that `sample_action` draws a continuous action from, if the export does."""
    if kinds(impl) & {"AWACImpl", "IQLImpl"}:
        return build_gaussian_distribution(impl.policy(x))
    is_squashed = "SACImpl" in kinds(impl) and not _picks_among_draws(impl)
    return build_squashed_gaussian_distribution(impl.policy(x)) if is_squashed else None


def _with_other_outputs(impl: Any, x: Any, action: torch.Tensor, wanted: Collection[str]) -> StepOutput:
    found: dict[str, Any] = {}
    is_soft = "DiscreteSACImpl" in kinds(impl)
    if "DQNImpl" in kinds(impl) or (is_soft and "q_values" in wanted):
        found["q_values"] = impl._q_func_forwarder.compute_expected_q(x)
    if "DiscreteBCQImpl" in kinds(impl):
        logits = impl.modules.imitator(x).logits
        found["allowed"] = logits - logits.amax(1, keepdim=True) > float(np.log(impl._action_flexibility))
    if is_soft or "DiscreteBCImpl" in kinds(impl):
        found |= choice_outputs((impl.policy if is_soft else impl.modules.imitator)(x).logits, action)
    if "log_prob" in wanted and (gaussian := _gaussian(impl, x)):
        found["log_prob"] = gaussian.mean_with_log_prob()[1][:, 0]
    return StepOutput(action, **found)


def choice_outputs(logits: torch.Tensor, action: torch.Tensor) -> dict[str, Any]:
    is_taken = action[:, None] == torch.arange(logits.shape[1])
    return {"distribution": Categorical(logits), "log_prob": (logits.log_softmax(1) * is_taken).sum(1)}
