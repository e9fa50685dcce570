"""What stands between the environment and a model's policy: normaliser, frame stack and image layout."""

from dataclasses import replace

import numpy as np
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, left_to_user, note
from policyport.contract.reference import InputStatistics
from policyport.contract.spaces import Box, KeyPath, Space
from policyport.environments.spaces import read_space
from policyport.sources.base import Options
from policyport.sources.sb3.agent import Agent
from policyport.sources.sb3.normalizer import normalizer_evidence
from policyport.steps.base import Step
from policyport.steps.history import FrameStack
from policyport.steps.normalizer_choice import choose_steps
from policyport.steps.observations import ChannelsFirst, Normalize, move_channels
from policyport.steps.preprocessing import Preprocessing, as_in_environment, check_declared_bounds
from policyport.steps.wrappers.stepping import LEAVE

_HER_KEYS = ("observation", "desired_goal")
_HER = left_to_user("her-goals", "joining observation and desired_goal, in that order, into the one input")

_UNSEEN_WRAPPERS = left_to_user(
    "wrappers-unseen", "any Gymnasium wrapper of training, such as NormalizeObservation, which no zip shows"
)


def agent_preprocessing(agent: Agent, options: Options) -> Preprocessing:
    own = read_space(agent.policy.observation_space)
    steps, findings = choose_steps(options, normalizer_evidence(agent, options))
    if agent.algorithm == "HER":
        steps = [_for_joined_goals(step) if isinstance(step, Normalize) else step for step in steps]
    if steps and isinstance(steps[-1], ChannelsFirst):
        steps.pop()  # decided below, since `env` may lay images out differently from the model's own
    raw = _raw_space(agent, options, own, steps, findings)
    if agent.zoo.frames > 1 and not any(isinstance(step, FrameStack) for step in steps):
        if frame := _single_frame(agent.zoo.frames, options, raw, own, steps):
            raw, steps = frame, [*steps, FrameStack.of(frame, agent.zoo.frames)]
        elif not options.env:
            findings.append(
                left_to_user("wrappers-left-out", f"the wrappers VecFrameStack({agent.zoo.frames})")
            )

    stacked = Preprocessing(raw, [step for step in steps if not isinstance(step, Normalize)]).network_space
    shapes, wanted = spaces.leaves(stacked), spaces.leaves(own)
    turned = tuple(
        path
        for path in _images(agent)
        if (shape := shapes[path].shape) != wanted[path].shape
        and (*shape[-1:], *shape[:-1]) == wanted[path].shape
    )
    if turned:
        steps.append(ChannelsFirst(turned))
    if agent.algorithm == "HER":
        findings.append(_HER)
    if not (options.env or steps) and _is_unbounded(own):
        findings.append(_UNSEEN_WRAPPERS)
    planned = Preprocessing(raw, steps, findings=findings)
    if options.env and options.env.is_given:
        options.env.check_observations(move_channels(own, turned, 0, -1), stacked)
        check_declared_bounds(own, planned, options)
    return planned.completed(options)


def _is_unbounded(space: Space) -> bool:
    """As a wrapper that normalises leaves it."""
    return all(np.isinf([leaf.low, leaf.high]).all() for leaf in spaces.leaves(space).values())


def _for_joined_goals(by_key: Normalize) -> Normalize:
    """Release 1.0's HER normalises each key of a goal environment, and then joins two of them."""
    if not all((key,) in by_key.statistics for key in _HER_KEYS):
        return by_key
    first, second = (by_key.statistics[(key,)] for key in _HER_KEYS)
    joined = InputStatistics.of(
        np.append(first.mean, second.mean), np.append(first.std, second.std), first.clip
    )

    def original(observation: np.ndarray) -> np.ndarray:
        parts = {str(key): part.mean for (key,), part in by_key.statistics.items()}
        parts |= zip(_HER_KEYS, np.split(observation, [first.mean.size], axis=-1), strict=True)
        return np.concatenate([by_key.original(parts)[key] for key in _HER_KEYS], axis=-1)

    return replace(by_key, statistics={(): joined}, original=original)


def _single_frame(count: int, options: Options, raw: Space, own: Space, steps: list[Step]) -> Box | None:
    """Find one of the `count` frames that the RL Zoo stacks into `own`, unless they come stacked."""
    normalized = (spaces.box(x.mean.shape) for step in steps for x in step.usual_observations.values())
    frame = options.env.observation_space if options.env else next(normalized, None)
    if isinstance(frame, Box) and isinstance(own, Box) and frame.low.size * count == own.low.size:
        return frame
    if options.env or options.wrappers.are_left:
        return None
    if not isinstance(raw, Box) or raw.shape[-1] % count:
        raise InputError(f"The config stacks {count} frames, and --env must show what one frame is. {LEAVE}")
    low, high = (bound[..., ::count] for bound in (raw.low, raw.high))  # VecFrameStack repeats each bound
    return spaces.box(low.shape, raw.dtype, low, high)


def _raw_space(
    agent: Agent, options: Options, own: Space, steps: list[Step], findings: list[Finding]
) -> Space:
    """Work out the observation as the environment returns it."""
    if options.env and (options.env.is_given or steps or options.obs_shape is None):
        return as_in_environment(own, options.env.observation_space)
    images = _images(agent)
    if any(spaces.leaves(own)[path].shape == options.obs_shape for path in images):
        return own
    if images and options.obs_shape is None:
        text = "The export takes images channels-last, as Gymnasium returns them."
        findings.append(note("channels-last", text, "For channels-first, pass --env or --obs-shape."))
    return _before_normalizing(move_channels(own, images, 0, -1), steps)


def _before_normalizing(space: Space, steps: list[Step]) -> Space:
    """VecNormalize replaces the space of an image by one of floats between its clip limits."""
    statistics = {
        path: x for step in steps if isinstance(step, Normalize) for path, x in step.statistics.items()
    }

    def restored(path: KeyPath, leaf: spaces.Leaf) -> Space:
        was_image = path in statistics and len(leaf.shape) == 3 and (leaf.high == statistics[path].clip).all()
        return (
            spaces.box(leaf.shape, "uint8")
            if was_image and statistics[path].mean.max() > leaf.high.max()
            else leaf
        )

    return spaces.map_leaves(space, restored)


def _images(agent: Agent) -> list[KeyPath]:
    space = agent.policy.observation_space
    parts = {(key,): part for key, part in space.spaces.items()} if hasattr(space, "spaces") else {(): space}
    return [
        path for path, part in parts.items() if is_image_space(part) and is_image_space_channels_first(part)
    ]
