"""What stands between the environment and a model's policy: normaliser, frame stack and image layout."""

from __future__ import annotations

from dataclasses import replace

from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first

from policyport.environments import Layers
from policyport.sources.captured import SourceOptions
from policyport.sources.normalizer import Normalizer, read_normalizer
from policyport.sources.pipeline import Pipeline, Preprocessor
from policyport.sources.preprocessing import (
    ChannelsFirst,
    FrameStack,
    as_in_environment,
    move_channels,
    report_left_out,
    with_chosen_normalizer,
    with_normalizer,
    wrapper_steps,
)
from policyport.sources.sb3.agent import Agent
from policyport.sources.sb3.vec_normalize import normalizer_candidates
from policyport.spec import spaces
from policyport.spec.errors import InputError
from policyport.spec.spaces import Box, KeyPath, Space


def start_observing(agent: Agent, options: SourceOptions) -> Pipeline:
    """A pipeline whose observation is what the policy's network takes."""
    notes: list[str] = []
    own = spaces.from_gymnasium(agent.policy.observation_space)
    steps = _steps(agent, options, notes)
    if steps and isinstance(steps[-1], ChannelsFirst):
        steps.pop()  # decided below, since `env` may lay images out differently from the model's own
    if frame := _single_frame(agent, options, own, steps):
        steps.append(FrameStack.of(frame, agent.zoo.frames))
    raw = frame or _raw_space(agent, options, own, steps, notes)
    geometry = Pipeline(raw, options)
    geometry.preprocess([step for step in steps if not isinstance(step, Normalizer)])
    shapes, wanted = spaces.leaves(geometry.space), spaces.leaves(own)
    turned = tuple(
        path
        for path in _images(agent)
        if (shape := shapes[path].shape) != wanted[path].shape
        and (*shape[-1:], *shape[:-1]) == wanted[path].shape
    )
    if options.env:
        options.env.check_observations(move_channels(own, turned, 0, -1), geometry.space)
    pipeline = Pipeline(raw, options)
    pipeline.notes += notes
    if agent.algorithm == "HER":
        pipeline.warnings.append(
            "This release's HER joins `observation` and `desired_goal` ahead of the policy, in that order. "
            "That remains your job: the export takes the joined array."
        )
    pipeline.preprocess(steps + [ChannelsFirst(turned)] * bool(turned))
    report_left_out(
        pipeline, agent.trained_in, options.env.layers if options.env else _zoo_layers(agent, frame)
    )
    return pipeline


def _single_frame(agent: Agent, options: SourceOptions, own: Space, steps: list[Preprocessor]) -> Box | None:
    """One frame of the RL Zoo's stack, where `env` or the normaliser shows that frames come one at a time."""
    if agent.zoo.frames == 1 or any(isinstance(step, FrameStack) for step in steps):
        return None
    normalized = (
        spaces.box(x.mean.shape)
        for step in steps
        if isinstance(step, Normalizer)
        for x in step.spreads.values()
    )
    frame = options.env.observation_space if options.env else next(normalized, None)
    if isinstance(frame, Box) and isinstance(own, Box) and frame.low.size * agent.zoo.frames == own.low.size:
        return frame
    return None


def _zoo_layers(agent: Agent, frame: Box | None) -> Layers:
    stack = (f"VecFrameStack({agent.zoo.frames})",) * (agent.zoo.frames > 1 and frame is None)
    return Layers(None, (), agent.zoo.wrappers + stack)


def _steps(agent: Agent, options: SourceOptions, notes: list[str]) -> list[Preprocessor]:
    """The statistics that came with the model count before those of `env`, which may have been made anew."""
    given = wrapper_steps(options.env.layers if options.env else None)
    steps = wrapper_steps(agent.trained_in) or given
    if options.normalizer is not None:
        return with_chosen_normalizer(steps, options)
    own, theirs = ([step for step in part if isinstance(step, Normalizer)] for part in (steps, given))
    has_file = agent.checkpoint is not None and len(normalizer_candidates(agent.checkpoint)) == 1
    if not has_file and any(not step.is_blank for step in own):
        return steps
    if not has_file and (trained := next((step for step in theirs if not step.is_blank), None)):
        return with_normalizer(steps, trained)
    blank = next(iter(own + theirs), None)
    return with_normalizer(steps, _from_file(agent, options, notes, blank))


def _from_file(
    agent: Agent, options: SourceOptions, notes: list[str], blank: Normalizer | None
) -> Normalizer | None:
    """`blank` is from a VecNormalize that was made anew, as a training script's factory makes it."""
    layers = [part for part in (agent.trained_in, options.env.layers if options.env else None) if part]
    if any("VecNormalize" in name for part in layers for name in part.left_out):
        return None  # it remains the caller's job, and must not happen twice
    candidates = normalizer_candidates(agent.checkpoint) if agent.checkpoint else []
    if len(candidates) > 1:
        raise InputError(
            f"Several files could be this model's VecNormalize: {', '.join(map(str, candidates))}. "
            "Choose one with --normalizer FILE, or none with --no-normalizer."
        )
    if candidates and agent.checkpoint:
        name = candidates[0].relative_to(agent.checkpoint.parent).as_posix()
        found = read_normalizer(candidates[0], options.trust)
        notes += [f"Found {name}, which normalises only rewards."] * (found is None)
        return found and replace(found, origin=name)
    wrappers = [type(wrapper).__name__ for part in layers for wrapper in part.built_in]
    if agent.shows_normalizer and (blank or "VecNormalize" not in wrappers):
        raise InputError(
            "This model was trained under VecNormalize, but its statistics were not found, and it would act "
            "wrongly without them. Pass them with --normalizer FILE. If only rewards were normalised, or you "
            "normalise observations yourself, pass --no-normalizer."
        )
    if agent.trained_in is None and not blank:
        notes.append(
            "No VecNormalize was found, so no normaliser is built in. If there was one, pass --normalizer."
        )
    return blank


def _raw_space(
    agent: Agent, options: SourceOptions, own: Space, steps: list[Preprocessor], notes: list[str]
) -> Space:
    """The observation as the environment returns it."""
    if options.env:
        return as_in_environment(own, options.env.observation_space)
    images = _images(agent)
    if agent.trained_in and (steps or options.obs_shape is None):
        return as_in_environment(own, spaces.from_gymnasium(agent.trained_in.inner.observation_space))
    if any(spaces.leaves(own)[path].shape == options.obs_shape for path in images):
        return own
    if images and options.obs_shape is None:
        notes.append(
            "Assumed that images come channels-last, as Gymnasium returns them. "
            "If yours are channels-first, say so with --env or --obs-shape."
        )
    return _before_normalizing(move_channels(own, images, 0, -1), steps)


def _before_normalizing(space: Space, steps: list[Preprocessor]) -> Space:
    """VecNormalize replaces the space of an image by one of floats between its clip limits."""
    spreads = {path: x for step in steps if isinstance(step, Normalizer) for path, x in step.spreads.items()}

    def restored(path: KeyPath, leaf: spaces.Leaf) -> Space:
        was_image = path in spreads and len(leaf.shape) == 3 and (leaf.high == spreads[path].clip).all()
        return (
            spaces.box(leaf.shape, "uint8")
            if was_image and spreads[path].mean.max() > leaf.high.max()
            else leaf
        )

    return spaces.map_leaves(space, restored)


def _images(agent: Agent) -> list[KeyPath]:
    space = agent.policy.observation_space
    parts = {(key,): part for key, part in space.spaces.items()} if hasattr(space, "spaces") else {(): space}
    return [
        path for path, part in parts.items() if is_image_space(part) and is_image_space_channels_first(part)
    ]
