"""The action for a window's last step, without the work that only the model's other outputs need."""

from typing import Any

import torch
from transformers import DecisionTransformerModel

from policyport.sources.decision_transformer.reference import returns_only_a_loss

_HIDDEN = -1e30  # finite, also when added twice, so that a padded slot's softmax is no NaN
# The parts whose forward pass is replaced here. All others are called as they are.
_REPLACED = {
    "encoder": "DecisionTransformerGPT2Model",
    "encoder.h.{}": "DecisionTransformerGPT2Block",
    "encoder.h.{}.attn": "DecisionTransformerGPT2Attention",
    "encoder.h.{}.attn.c_attn": "Conv1D",
    "predict_action": "Sequential",
}


def is_standard(model: DecisionTransformerModel) -> bool:
    """Say whether `last_action` applies: nothing that it stands in for is overridden or hooked."""
    parts = dict(model.named_modules())
    return (
        (type(model).forward is DecisionTransformerModel.forward or returns_only_a_loss(model))
        and not any(part._forward_hooks or part._forward_pre_hooks for part in parts.values())
        and all(
            type(parts.get(name.format(layer))).__name__ == kind
            for name, kind in _REPLACED.items()
            for layer in range(max(model.config.n_layer, 1))
        )
    )


def last_action(
    model: DecisionTransformerModel,
    states: torch.Tensor,
    actions: torch.Tensor,
    returns_to_go: torch.Tensor,
    timesteps: torch.Tensor,
    attention_mask: torch.Tensor,
) -> torch.Tensor:
    """Compute `model(...).action_preds[:, -1]`."""
    parts = [model.embed_return(returns_to_go), model.embed_state(states), model.embed_action(actions)]
    tokens = torch.stack(parts, dim=2) + model.embed_timestep(timesteps).unsqueeze(2)
    # The last action is a placeholder, which no earlier token sees. Every token has position 0.
    x = model.embed_ln(tokens.flatten(1, 2)[:, :-1]) + model.encoder.wpe.weight[0]
    padding = torch.stack([(1 - attention_mask) * _HIDDEN] * 3, dim=2).flatten(1)[:, None, :-1]
    causal = torch.full((x.shape[1], x.shape[1]), _HIDDEN).triu(1)
    bias = (padding + causal).unsqueeze(1)
    *blocks, last = model.encoder.h
    for block in blocks:
        x = x + _attention(block.attn, block.ln_1(x), bias)
        x = x + block.mlp(block.ln_2(x))
    x = x[:, -1] + _last_attention(last.attn, last.ln_1(x), padding)
    x = x + last.mlp(last.ln_2(x))
    return model.predict_action(model.encoder.ln_f(x))


def _attention(layer: Any, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    query, key, value = (
        (x @ weight + offset).unflatten(-1, (layer.num_heads, layer.head_dim)).transpose(1, 2)
        for weight, offset in _projections(layer)
    )
    attention = torch.softmax(query @ key.transpose(2, 3) * _scale(layer) + bias, dim=-1)
    return layer.c_proj((attention @ value).transpose(1, 2).flatten(2))


def _last_attention(layer: Any, x: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
    """Attend from the last token, forming no keys or values: q·(xK) = (qKᵀ)·x, and Σp(xV) = (Σpx)V.

    The keys' offset shifts all scores alike, which softmax ignores.
    """
    (to_query, query_offset), (to_key, _), (to_value, value_offset) = _projections(layer)
    head_of_feature = torch.arange(layer.embed_dim) // layer.head_dim
    heads = (head_of_feature == torch.arange(layer.num_heads)[:, None]).float()
    queries = (x[:, -1:] @ to_query + query_offset) * heads
    attention = torch.softmax(queries @ to_key.T @ x.transpose(1, 2) * _scale(layer) + padding, dim=-1)
    return layer.c_proj((attention @ x @ to_value * heads).sum(dim=1) + value_offset)


def _projections(layer: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Return the weights and offsets that give queries, keys and values."""
    parts = [slice(index * layer.embed_dim, (index + 1) * layer.embed_dim) for index in range(3)]
    return [(layer.c_attn.weight[:, part], layer.c_attn.bias[part]) for part in parts]


def _scale(layer: Any) -> float:
    scale = layer.head_dim**-0.5 if layer.scale_attn_weights else 1.0
    return scale / (layer.layer_idx + 1) if layer.scale_attn_by_inverse_layer_idx else scale
