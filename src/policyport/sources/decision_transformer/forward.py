"""The model's own forward pass, whatever a subclass has made of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from transformers import DecisionTransformerModel

Forward = Callable[..., Mapping[str, torch.Tensor]]


def own_forward(model: DecisionTransformerModel) -> Forward:
    """Takes its inputs by name, without the rewards that the model ignores, and gives its outputs by name."""

    def call(method: Callable[..., Any]) -> Forward:
        return lambda **inputs: method(
            **inputs, rewards=torch.zeros_like(inputs["returns_to_go"]), return_dict=True
        )

    if returns_only_a_loss(model):
        return call(lambda **inputs: DecisionTransformerModel.forward(model, **inputs))
    if type(model).forward is DecisionTransformerModel.forward:
        return call(model)
    return lambda **inputs: _by_name(model(**inputs, rewards=torch.zeros_like(inputs["returns_to_go"])))


def returns_only_a_loss(model: DecisionTransformerModel) -> bool:
    """Whether it is a subclass for transformers' Trainer, which acts through the pass that it inherits."""
    if type(model).forward is DecisionTransformerModel.forward:
        return False
    config = model.config
    widths = {"states": config.state_dim, "actions": config.act_dim, "returns_to_go": 1, "rewards": 1}
    inputs = {name: torch.zeros(1, 2, width) for name, width in widths.items()}
    # What fails here fails again when it is traced, and is reported there.
    with suppress(Exception), torch.no_grad():
        result = model(
            **inputs, timesteps=torch.zeros(1, 2, dtype=torch.long), attention_mask=torch.ones(1, 2)
        )
        if isinstance(result, Mapping):
            return "action_preds" not in result
        return (result[0] if isinstance(result, tuple) else result).dim() == 0
    return False


def _by_name(result: Any) -> Mapping[str, torch.Tensor]:
    names = ("state_preds", "action_preds", "return_preds")
    return result if isinstance(result, Mapping) else dict(zip(names, result, strict=False))
