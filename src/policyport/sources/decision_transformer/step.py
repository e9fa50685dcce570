"""The Decision Transformer as a policy that is called once per step, with its context window as state."""

from functools import partial

import numpy as np
import torch
from transformers import DecisionTransformerModel

from policyport.contract import spaces
from policyport.contract.manifest import Provenance, Stage
from policyport.frontends.pytorch.network import TorchNetwork
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.base import LoadedPolicy, versions
from policyport.sources.decision_transformer.last_action import is_standard, last_action
from policyport.sources.decision_transformer.options import (
    COMMON_CONTEXTS,
    COMMON_RETURN_SCALES,
    CONTEXT,
    RETURN_SCALE,
    TransformerOptions,
)
from policyport.sources.decision_transformer.reference import own_forward, plain_loop
from policyport.sources.decision_transformer.window import SCALARS, Steps, Window, return_statistics
from policyport.steps.actions import Clip
from policyport.steps.normalizer_choice import Evidence
from policyport.steps.preprocessing import plan_preprocessing


def describe_step(
    model: DecisionTransformerModel, options: TransformerOptions, is_live: bool
) -> LoadedPolicy:
    config = model.config
    where = "A checkpoint does not record it: see `{}` in the training script or its data collator."
    context = options.facts.settle(CONTEXT, where.format("max_len` or `K"), 20, COMMON_CONTEXTS)
    scale = options.facts.settle(RETURN_SCALE, where.format("scale"), 1000, COMMON_RETURN_SCALES)
    window = Window(context, config.max_ep_len)
    normalized_by = (
        "Most are trained on normalised states: see `state_mean` and `state_std` in the training script."
    )
    evidence = Evidence(is_live=is_live, where=normalized_by)
    reach = 1.0 if config.action_tanh else np.inf
    own_space = spaces.box((config.act_dim,), low=-reach, high=reach)
    # The model learnt the environment's own actions, so they are only clipped, never rescaled.
    theirs, space = options.env.action_space if options.env else None, own_space
    if isinstance(theirs, spaces.Box) and theirs.shape == space.shape:
        space = spaces.box(space.shape, low=theirs.low, high=theirs.high)
    is_narrower = bool(np.any(space.low > own_space.low) or np.any(space.high < own_space.high))
    return LoadedPolicy(
        Provenance("transformers", "DecisionTransformer", versions=versions("transformers", "torch")),
        plan_preprocessing(options, spaces.box((config.state_dim,)), evidence=evidence),
        TorchNetwork(_LastAction(model), partial(_step, window=window, return_scale=scale)),
        plain_loop(model, context, scale, space),
        space,
        [Clip(space)] if is_narrower else [],
        stages=[
            Stage("return to go", f"target_return less the rewards so far, divided by {scale:g}"),
            Stage("context", f"the last {context} steps, with timesteps held at {config.max_ep_len - 1}"),
            Stage("network", type(model).__name__),
        ],
        initial_state=window.initial_state([(config.state_dim,)], (config.act_dim,)),
        scalars=SCALARS,
        statistics=return_statistics(scale),
        episode_length=window.episode_length,
        findings=window.findings,
    )


class _LastAction(torch.nn.Module):
    """Gives the action for the last step of a window."""

    def __init__(self, model: DecisionTransformerModel) -> None:
        super().__init__()
        self.model, self.is_standard = model, is_standard(model)
        self.act = own_forward(model)

    def forward(self, **window: torch.Tensor) -> torch.Tensor:
        if self.is_standard:
            return last_action(self.model, **window)
        return self.act(self.model, **window)["action_preds"][:, -1]


def _step(network: _LastAction, inputs: StepInput, window: Window, return_scale: float) -> StepOutput:
    def act(steps: Steps) -> StepOutput:
        action = network(
            states=steps.observations[0],
            actions=steps.actions,
            returns_to_go=steps.returns_to_go / return_scale,
            timesteps=steps.times.clamp(0, window.timesteps - 1).long(),
            attention_mask=(steps.times >= 0).float(),
        )
        return StepOutput(action)

    return window.step(inputs, act)
