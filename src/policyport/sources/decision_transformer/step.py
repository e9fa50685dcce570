"""The Decision Transformer as a policy that is called once per step, with its context window as state."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from transformers import DecisionTransformerModel

from policyport.contract import spaces
from policyport.contract.manifest import Provenance, Stage
from policyport.frontends.pytorch.network import TorchNetwork
from policyport.frontends.step import StepInput, StepOutput
from policyport.processing.actions import Clip
from policyport.processing.normalizer_choice import Evidence
from policyport.processing.preprocessing import plan_preprocessing
from policyport.sources.base import LoadedPolicy, Options, versions
from policyport.sources.decision_transformer.last_action import is_standard, last_action
from policyport.sources.decision_transformer.options import (
    DEFAULT_CONTEXT,
    DEFAULT_RETURN_SCALE,
    TransformerOptions,
)
from policyport.sources.decision_transformer.reference import own_forward, plain_loop
from policyport.sources.decision_transformer.window import (
    LONGEST_CHECKED_EPISODE,
    SCALARS,
    Steps,
    Window,
    return_statistics,
)


def describe_step(model: DecisionTransformerModel, options: TransformerOptions) -> LoadedPolicy:
    config = model.config
    context, scale = (
        int(options.context or DEFAULT_CONTEXT),
        float(options.return_scale or DEFAULT_RETURN_SCALE),
    )
    window = Window(context, config.max_ep_len)
    evidence = Evidence(
        if_missing="No normaliser is built in. Most Decision Transformers are trained on normalised states: "
        "pass their mean and std as --normalizer."
    )
    reach = 1.0 if config.action_tanh else np.inf
    own_space = spaces.box((config.act_dim,), low=-reach, high=reach)
    bounded = _narrower_bounds(own_space, options)
    return LoadedPolicy(
        Provenance("transformers", "DecisionTransformer", versions=versions("transformers", "torch")),
        plan_preprocessing(options, spaces.box((config.state_dim,)), evidence=evidence),
        TorchNetwork(_LastAction(model), partial(_step, window=window, return_scale=scale)),
        plain_loop(model, context, scale, bounded or own_space),
        bounded or own_space,
        [Clip(bounded)] if bounded else [],
        stages=[
            Stage("return to go", f"target_return less the rewards so far, divided by {scale:g}"),
            Stage("context", f"the last {context} steps, with timesteps held at {config.max_ep_len - 1}"),
            Stage("network", type(model).__name__),
        ],
        initial_state=window.initial_state([(config.state_dim,)], (config.act_dim,)),
        scalars=SCALARS,
        statistics=return_statistics(scale),
        episode_length=window.episode_length,
        notes=list(_notes(options, config.max_ep_len)),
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


def _narrower_bounds(space: spaces.Box, options: Options) -> spaces.Box | None:
    """The model learnt the environment's own actions, so they are only clipped, never rescaled."""
    theirs = options.env.action_space if options.env else None
    if not isinstance(theirs, spaces.Box) or theirs.shape != space.shape:
        return None
    if (theirs.low <= space.low).all() and (theirs.high >= space.high).all():
        return None
    low, high = (np.clip(bound, theirs.low, theirs.high) for bound in (space.low, space.high))
    return spaces.box(space.shape, low=low, high=high)


def _notes(options: TransformerOptions, max_ep_len: int) -> Iterator[str]:
    defaults = {"--context 20": options.context, "--return-scale 1000": options.return_scale}
    if assumed := [flag for flag, given in defaults.items() if given is None]:
        yield f"Assumed {' and '.join(assumed)}: a checkpoint does not record what training used."
    if max_ep_len > LONGEST_CHECKED_EPISODE:
        yield f"Verification plays no made-up episode as long as max_ep_len, {max_ep_len}."
