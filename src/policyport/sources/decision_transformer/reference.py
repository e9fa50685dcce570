"""The model's own forward pass, and the plain loop that one writes around it, which is the reference."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from transformers import DecisionTransformerModel

from policyport.contract.reference import ReferenceInput
from policyport.contract.spaces import Box
from policyport.frontends.step import StepOutput

Forward = Callable[..., Mapping[str, torch.Tensor]]
PREDICTIONS = ("state_preds", "action_preds", "return_preds")


def own_forward(model: DecisionTransformerModel) -> Forward:
    """Choose how to call `model` or a copy of it, with inputs and outputs by name. It ignores rewards."""
    is_inherited = returns_only_a_loss(model)
    is_usual = is_inherited or type(model).forward is DecisionTransformerModel.forward
    keywords = {"return_dict": True} if is_usual else {}

    def forward(module: DecisionTransformerModel, **inputs: torch.Tensor) -> Mapping[str, torch.Tensor]:
        call = partial(DecisionTransformerModel.forward, module) if is_inherited else module
        result = call(**inputs, rewards=torch.zeros_like(inputs["returns_to_go"]), **keywords)
        return result if isinstance(result, Mapping) else dict(zip(PREDICTIONS, result, strict=False))

    return forward


def returns_only_a_loss(model: DecisionTransformerModel) -> bool:
    """Say whether `model` is a subclass for transformers' Trainer, which acts by its inherited pass."""
    if type(model).forward is DecisionTransformerModel.forward:
        return False
    config = model.config
    widths = {"states": config.state_dim, "actions": config.act_dim, "returns_to_go": 1, "rewards": 1}
    inputs = {name: torch.zeros(1, 2, width) for name, width in widths.items()}
    # What fails here fails again when it is traced, and is reported there.
    with suppress(Exception), torch.no_grad():
        result = model(**inputs, timesteps=torch.zeros(1, 2).long(), attention_mask=torch.ones(1, 2))
        if isinstance(result, Mapping):
            return "action_preds" not in result
        return (result[0] if isinstance(result, tuple) else result).dim() == 0
    return False


class _Step(NamedTuple):
    state: np.ndarray
    action: np.ndarray
    return_to_go: float
    time: int


def plain_loop(
    model: DecisionTransformerModel, context: int, return_scale: float, space: Box
) -> Callable[[ReferenceInput], StepOutput]:
    forward, config = own_forward(model), model.config

    def act(query: ReferenceInput) -> StepOutput:
        assert query.reward is not None and query.target_return is not None
        past: list[_Step] = query.state or []
        left = past[-1].return_to_go - query.reward.item() if past else query.target_return.item()
        now = _Step(query.observation[0], np.zeros(config.act_dim), left, past[-1].time + 1 if past else 0)
        window = [*past, now][-context:]
        with torch.no_grad():
            outputs = forward(
                model,
                states=_floats([step.state for step in window]),
                actions=_floats([step.action for step in window]),
                returns_to_go=_floats([[step.return_to_go / return_scale] for step in window]),
                timesteps=torch.tensor([[min(step.time, config.max_ep_len - 1) for step in window]]),
                attention_mask=torch.ones(1, len(window)),
            )
        action = outputs["action_preds"][0, -1].numpy()
        return StepOutput(np.clip(action, space.low, space.high), [*window[:-1], now._replace(action=action)])

    return act


def _floats(steps: list[object]) -> torch.Tensor:
    return torch.tensor(np.array([steps]), dtype=torch.float32)
