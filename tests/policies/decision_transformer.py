"""Hugging Face's Decision Transformer."""

import numpy as np
import torch

from tests.policies import Subject, policy

HOPPER = {"state_dim": 11, "act_dim": 3, "hidden_size": 128, "n_layer": 3, "n_head": 1, "max_ep_len": 1000}
SMALL = {"state_dim": 3, "act_dim": 1, "hidden_size": 16, "n_layer": 2, "n_head": 2, "max_ep_len": 8}


def transformer(kind=None, **settings):
    """With weights as large as training leaves them, so that every token bears on the action."""
    import transformers

    torch.manual_seed(0)
    model = (kind or transformers.DecisionTransformerModel)(
        transformers.DecisionTransformerConfig(**settings)
    )
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * (0.6 / settings["hidden_size"] ** 0.5)
    return model.eval()


def padded_loop(model, target, context=20, scale=1000, mean=0, std=1):
    """The usual evaluation loop: the whole episode so far, cut and padded on the left to the context."""

    def window(rows):
        recent = torch.tensor(np.array(rows[-context:]))
        return torch.cat([recent.new_zeros(context - len(recent), *recent.shape[1:]), recent])[None]

    def episode(steps):
        states, actions, returns = [], [], []
        for step in steps:
            states.append((step["obs"] - mean) / std)
            returns.append(returns[-1] - float(step["reward"]) / scale if returns else target / scale)
            with torch.no_grad():
                predicted = model(
                    states=window(states).float(),
                    actions=window([*actions, np.zeros(model.config.act_dim)]).float(),
                    returns_to_go=window(returns).float()[..., None],
                    timesteps=window(range(len(states))).clamp(max=model.config.max_ep_len - 1),
                    attention_mask=window([1] * len(states)),
                    return_dict=False,
                )[1]
            actions.append(predicted[0, -1].numpy())
        return actions

    return episode


@policy("decision-transformer-hopper")
def _(folder):
    model = transformer(**HOPPER | {"max_ep_len": 64})  # verification plays an episode that long
    model.save_pretrained(folder / "model")
    mean, std = np.linspace(-1, 1, 11), np.linspace(0.1, 3, 11)
    np.savez(folder / "states.npz", mean=mean, std=std)
    episode = padded_loop(model, 3600, mean=mean, std=std)
    options = {"normalizer": folder / "states.npz", "context": 20, "return_scale": 1000}
    return Subject(folder / "model", options, episode, {"target_return": 3600})


@policy("decision-transformer-past-its-context")
def _(folder):
    model = transformer(
        **SMALL, action_tanh=False, activation_function="gelu_new", scale_attn_by_inverse_layer_idx=True
    )
    options = {"context": 4, "return_scale": 50, "normalizer": False}
    return Subject(model, options, padded_loop(model, -30, context=4, scale=50), {"target_return": -30})
