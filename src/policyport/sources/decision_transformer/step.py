"""The Decision Transformer as a policy that is called once per step, with its context window as state."""

from functools import partial

import numpy as np
from transformers import DecisionTransformerModel

from policyport.contract import spaces
from policyport.contract.manifest import Provenance, Stage
from policyport.frontends.pytorch.network import TorchNetwork
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.base import LoadedPolicy, Options, versions
from policyport.sources.decision_transformer.last_action import is_standard, last_action
from policyport.sources.decision_transformer.options import (
    COMMON_CONTEXTS,
    COMMON_RETURN_SCALES,
    CONTEXT,
    RETURN_SCALE,
)
from policyport.sources.decision_transformer.reference import Forward, own_forward, plain_loop
from policyport.steps.actions import Clip
from policyport.steps.normalizer_choice import Evidence
from policyport.steps.preprocessing import plan_preprocessing
from policyport.steps.window import SCALARS, ContextWindow, return_statistics


def describe_step(model: DecisionTransformerModel, options: Options, is_live: bool) -> LoadedPolicy:
    config = model.config
    where = "A checkpoint does not record it: see `{}` in the training script or its data collator."
    context = options.facts.settle(CONTEXT, where.format("max_len` or `K"), 20, COMMON_CONTEXTS)
    scale = options.facts.settle(RETURN_SCALE, where.format("scale"), 1000, COMMON_RETURN_SCALES)
    how = (f", divided by {scale:g}", f"held at {config.max_ep_len - 1}")
    window = ContextWindow(context, config.max_ep_len, (config.act_dim,), *how)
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
        TorchNetwork(
            model, partial(_step, is_plain=is_standard(model), forward=own_forward(model), scale=scale)
        ),
        plain_loop(model, context, scale, space),
        space,
        [window, Clip(space)] if is_narrower else [window],
        stages=[Stage("network", type(model).__name__)],
        scalars=SCALARS,
        statistics=return_statistics(scale),
    )


def _step(
    model: DecisionTransformerModel, inputs: StepInput, is_plain: bool, forward: Forward, scale: float
) -> StepOutput:
    window = inputs.observation
    arguments = {
        "states": window["observations"],
        "actions": window["actions"],
        "returns_to_go": window["returns_to_go"] / scale,
        "timesteps": window["times"].clamp(0, model.config.max_ep_len - 1).long(),
        "attention_mask": (window["times"] >= 0).float(),
    }
    if is_plain:
        return StepOutput(last_action(model, **arguments))
    return StepOutput(forward(model, **arguments)["action_preds"][:, -1])
