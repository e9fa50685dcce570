"""The Decision Transformer as a policy that is called once per step, with its context window as state."""

from __future__ import annotations

import math
import numbers

import numpy as np
import torch
from transformers import DecisionTransformerModel

from policyport.graph import stages
from policyport.sources.captured import Captured, SourceOptions, versions
from policyport.sources.decision_transformer.forward import own_forward
from policyport.sources.decision_transformer.last_action import is_standard, last_action
from policyport.sources.decision_transformer.reference import plain_loop
from policyport.sources.pipeline import Acted, Pipeline
from policyport.sources.preprocessing import start_pipeline
from policyport.sources.pytorch.tracing import traced
from policyport.spec import spaces
from policyport.spec.errors import InputError
from policyport.spec.manifest import Source
from policyport.spec.reference import Spread
from policyport.spec.signature import Role

DEFAULT_CONTEXT = 20
DEFAULT_RETURN_SCALE = 1000.0
_LONGEST_CONTEXT = 2048  # attention takes memory by its square
_LONGEST_CHECKED_EPISODE = 1024

Tensors = dict[str, torch.Tensor]


def capture_step(model: DecisionTransformerModel, options: SourceOptions) -> Captured:
    config, context, scale = model.config, _context(options), _return_scale(options)
    pipeline = start_pipeline(options, spaces.box((config.state_dim,)))
    shapes = {
        "observations": (context, config.state_dim),
        "actions": (context, config.act_dim),
        "returns_to_go": (context,),
        "timestep": (),
    }
    state = {name: pipeline.state(name, shape) for name, shape in shapes.items()}
    inputs = pipeline.observation[()], pipeline.scalar(Role.REWARD), pipeline.scalar(Role.TARGET_RETURN)
    step = _Step(model, context, scale)
    action, next_state = traced(pipeline, step, step, *inputs, state)
    for name, x in next_state.items():
        pipeline.carry(state[name], x)
    pipeline.stage("return to go", f"target_return less the rewards so far, divided by {scale:g}")
    pipeline.stage("context", f"the last {context} steps, with timesteps held at {config.max_ep_len - 1}")
    pipeline.stage("network", type(model).__name__)
    reach = 1.0 if config.action_tanh else np.inf
    space = spaces.box((config.act_dim,), low=-reach, high=reach)
    if bounded := _narrower_bounds(space, options):
        space, action = bounded, stages.clip(action, bounded.low, bounded.high)
        pipeline.stage("clip", f"to {spaces.describe(space)}")
    pipeline.spreads[Role.REWARD] = Spread(np.array(0.001 * scale), np.array(0.02 * scale))
    pipeline.spreads[Role.TARGET_RETURN] = Spread(np.array(1.5 * scale), np.array(scale))
    _explain(pipeline, config.max_ep_len)
    episode = config.max_ep_len if config.max_ep_len <= _LONGEST_CHECKED_EPISODE else context
    return pipeline.finish(
        Source("transformers", "DecisionTransformer", versions=versions("transformers", "torch")),
        space,
        Acted({(): action}, {}, {}),
        plain_loop(model, context, scale, space),
        episode_length=episode + context + 8,
    )


class _Step(torch.nn.Module):
    """The window is padded on the left, so the newest step is always its last."""

    def __init__(self, model: DecisionTransformerModel, context: int, return_scale: float) -> None:
        super().__init__()
        self.model, self.context, self.return_scale = model, context, return_scale
        self.own_forward = None if is_standard(model) else own_forward(model)

    def forward(
        self, obs: torch.Tensor, reward: torch.Tensor, target_return: torch.Tensor, past: Tensors
    ) -> tuple[torch.Tensor, Tensors]:
        now, latest = past["timestep"], self.model.config.max_ep_len - 1
        to_go = torch.where(now > 0, past["returns_to_go"][:, -1] - reward, target_return)
        observations = _shifted(past["observations"], obs.float())
        returns_to_go = _shifted(past["returns_to_go"], to_go)
        times = now[:, None] + torch.arange(1.0 - self.context, 1.0)
        action = self._act(
            states=observations,
            actions=torch.nn.functional.pad(past["actions"], (0, 0, 0, 1))[:, 1:],
            returns_to_go=returns_to_go[:, :, None] / self.return_scale,
            timesteps=times.clamp(0, latest).long(),
            attention_mask=(times >= 0).float(),
        )
        return action, {
            "observations": observations,
            "actions": _shifted(past["actions"], action),
            "returns_to_go": returns_to_go,
            "timestep": (now + 1).clamp(max=latest + self.context),  # past this, nothing changes
        }

    def _act(self, **window: torch.Tensor) -> torch.Tensor:
        if self.own_forward is None:
            return last_action(self.model, **window)
        return self.own_forward(**window)["action_preds"][:, -1]


def _shifted(window: torch.Tensor, newest: torch.Tensor) -> torch.Tensor:
    return newest[:, None] if window.shape[1] == 1 else torch.cat([window[:, 1:], newest[:, None]], dim=1)


def _context(options: SourceOptions) -> int:
    context = DEFAULT_CONTEXT if options.context is None else options.context
    if not isinstance(context, numbers.Integral) or not 1 <= context <= _LONGEST_CONTEXT:
        raise InputError(
            f"--context must be a whole number from 1 to {_LONGEST_CONTEXT}, not {context!r}. "
            "Pass the number of steps that the model saw in training."
        )
    return int(context)


def _return_scale(options: SourceOptions) -> float:
    scale = DEFAULT_RETURN_SCALE if options.return_scale is None else options.return_scale
    if not isinstance(scale, numbers.Real) or not (math.isfinite(scale) and scale > 0):
        raise InputError(
            f"--return-scale must be a number above zero, not {scale!r}. "
            "Pass what returns were divided by in training."
        )
    return float(scale)


def _narrower_bounds(space: spaces.Box, options: SourceOptions) -> spaces.Box | None:
    """The model learnt the environment's own actions, so they are only clipped, never rescaled."""
    theirs = options.env.action_space if options.env else None
    if not isinstance(theirs, spaces.Box) or theirs.shape != space.shape:
        return None
    if (theirs.low <= space.low).all() and (theirs.high >= space.high).all():
        return None
    low, high = (np.clip(bound, theirs.low, theirs.high) for bound in (space.low, space.high))
    return spaces.box(space.shape, low=low, high=high)


def _explain(pipeline: Pipeline, max_ep_len: int) -> None:
    options = pipeline.options
    defaults = {"--context 20": options.context, "--return-scale 1000": options.return_scale}
    if assumed := [flag for flag, given in defaults.items() if given is None]:
        pipeline.notes.append(
            f"Assumed {' and '.join(assumed)}: a checkpoint does not record what training used."
        )
    if not pipeline.preprocessors and options.normalizer is None:
        pipeline.notes.append(
            "No normaliser is built in. Most Decision Transformers are trained on normalised states: "
            "pass their mean and std as --normalizer."
        )
    if max_ep_len > _LONGEST_CHECKED_EPISODE:
        pipeline.notes.append(f"Verification plays no made-up episode as long as max_ep_len, {max_ep_len}.")
