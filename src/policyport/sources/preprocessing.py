"""Choosing what to build in ahead of the network, from an environment's wrappers and the user's options."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyport.environments import Layers
from policyport.graph import stages
from policyport.graph.builder import op
from policyport.sources import normalizer
from policyport.sources.captured import SourceOptions
from policyport.sources.normalizer import Normalizer
from policyport.sources.pipeline import Pipeline, Preprocessor
from policyport.spec import spaces
from policyport.spec.errors import InputError
from policyport.spec.spaces import Box, KeyPath, Leaf, Space


@dataclass(frozen=True)
class ChannelsFirst:
    """Images from (height, width, channels) to (channels, height, width)."""

    paths: tuple[KeyPath, ...]

    def build(self, pipeline: Pipeline) -> None:
        for path in self.paths:
            pipeline.observation[path] = stages.channels_first(pipeline.observation[path])
        pipeline.space = move_channels(pipeline.space, self.paths, source=-1, destination=0)
        pipeline.stage("transpose", "images from channels-last to channels-first")

    def apply(self, observation: Any, memory: None) -> tuple[Any, None]:
        from stable_baselines3.common.vec_env import VecTransposeImage

        if not isinstance(observation, dict):
            return VecTransposeImage.transpose_image(observation), None
        images = {key: VecTransposeImage.transpose_image(observation[key]) for (key,) in self.paths}
        return observation | images, None


def move_channels(space: Space, paths: Sequence[KeyPath], source: int, destination: int) -> Space:
    def moved(path: KeyPath, leaf: Leaf) -> Leaf:
        if path not in paths:
            return leaf
        low, high = (np.moveaxis(bound, source, destination) for bound in (leaf.low, leaf.high))
        return spaces.box(low.shape, leaf.dtype, low, high)

    return spaces.map_leaves(space, moved)


@dataclass(frozen=True)
class FrameStack:
    """Stable-Baselines3's VecFrameStack, with the earlier frames as state."""

    stack: Any  # its StackedObservations

    @classmethod
    def of(cls, frame: Box, count: int) -> FrameStack:
        from gymnasium import spaces as gymnasium_spaces
        from stable_baselines3.common.vec_env import StackedObservations

        return cls(
            StackedObservations(1, count, gymnasium_spaces.Box(frame.low, frame.high, dtype=frame.dtype))
        )

    def build(self, pipeline: Pipeline) -> None:
        by_key = getattr(self.stack, "sub_stacked_observations", None)
        parts = {(key,): part for key, part in by_key.items()} if by_key else {(): self.stack}
        for path, part in parts.items():
            frame = pipeline.observation[path]
            axis = 0 if part.channels_first else len(frame.shape) - 1
            depth, shape = frame.shape[axis], list(frame.shape)
            shape[axis] *= part.n_stack - 1
            earlier = pipeline.state("_".join(("frames", *map(str, path))), shape)
            stacked = op("Concat", earlier, frame.astype(np.float32), axis=axis + 1)
            pipeline.carry(earlier, stages.window(stacked, axis + 1, depth, depth * part.n_stack))
            pipeline.observation[path] = stacked
        pipeline.space = spaces.from_gymnasium(self.stack.stacked_observation_space)
        pipeline.stage("stack frames", f"the last {self.stack.n_stack} observations")
        pipeline.notes.append(
            "Built in VecFrameStack: pass one frame at a time, and the state holds the rest."
        )

    def apply(self, observation: Any, memory: Any) -> tuple[Any, Any]:
        if memory is None:
            by_key = getattr(self.stack, "sub_stacked_observations", None)
            order = {key: _order(part) for key, part in by_key.items()} if by_key else _order(self.stack)
            stack = type(self.stack)(1, self.stack.n_stack, self.stack.observation_space, order)
            return copy.deepcopy(stack.reset(observation)), stack
        stack = copy.deepcopy(memory)
        return copy.deepcopy(stack.update(observation, np.array([False]), [{}])[0]), stack


def _order(stack: Any) -> str:
    return "first" if stack.channels_first else "last"


def _from_transpose(wrapper: Any) -> ChannelsFirst | None:
    keys = vars(wrapper).get("image_space_keys")
    paths = ((),) if keys is None else tuple((key,) for key in keys)
    return ChannelsFirst(paths) if paths and not wrapper.skip else None


_FROM_WRAPPER: dict[str, Callable[[Any], Preprocessor | None]] = {
    "VecNormalize": lambda wrapper: normalizer.from_vec_normalize(wrapper, "the environment's VecNormalize"),
    "VectorEnvNormObs": lambda wrapper: normalizer.from_tianshou(
        wrapper.obs_rms, "the environment's VectorEnvNormObs"
    ),
    "NormalizeObservation": lambda wrapper: normalizer.from_gymnasium(
        wrapper, "the environment's NormalizeObservation"
    ),
    "VecFrameStack": lambda wrapper: (
        FrameStack(wrapper.stacked_obs) if wrapper.stacked_obs.n_stack > 1 else None
    ),
    "VecTransposeImage": _from_transpose,
}


def wrapper_steps(layers: Layers | None) -> list[Preprocessor]:
    steps = (_FROM_WRAPPER[type(wrapper).__name__](wrapper) for wrapper in layers.built_in) if layers else ()
    return [step for step in steps if step is not None]


def with_chosen_normalizer(steps: Sequence[Preprocessor], options: SourceOptions) -> list[Preprocessor]:
    """`steps`, with --normalizer in the place of their own normaliser, or with none for --no-normalizer."""
    if options.normalizer is None:
        return list(steps)
    chosen = normalizer.read_normalizer(options.normalizer, options.trust) if options.normalizer else None
    return with_normalizer(steps, chosen)


def with_normalizer(steps: Sequence[Preprocessor], chosen: Normalizer | None) -> list[Preprocessor]:
    place = next((index for index, step in enumerate(steps) if isinstance(step, Normalizer)), 0)
    others = [step for step in steps if not isinstance(step, Normalizer)]
    return others if chosen is None else [*others[:place], chosen, *others[place:]]


def report_left_out(pipeline: Pipeline, *all_layers: Layers | None) -> None:
    names = dict.fromkeys(name for layers in all_layers if layers for name in layers.left_out)
    if names:
        pipeline.warnings.append(
            f"Not built in: {', '.join(names)}. What these wrappers do to observations and actions remains "
            "your job: the export takes what they return, and gives what they accept."
        )
    if pipeline.options.normalizer is False:
        pipeline.notes.append("No normaliser is built in, as asked. Any normalising remains your job.")


def start_pipeline(
    options: SourceOptions, own_space: Space | None = None, saved: Normalizer | None = None
) -> Pipeline:
    """A pipeline with the environment's wrappers and the normaliser built in, ready for the network.

    `own_space` is what the source says that it takes. The environment's, or --obs-shape, serves without one.
    `saved` is a normaliser that came with the weights, and counts before the environment's.
    """
    env = options.env
    steps = wrapper_steps(env.layers if env else None)
    steps = with_chosen_normalizer(with_normalizer(steps, saved) if saved else steps, options)
    reshapes = any(not isinstance(step, Normalizer) for step in steps)
    if env and (own_space is None or reshapes):
        space = env.observation_space
    elif own_space is not None:
        space = as_in_environment(own_space, env.observation_space) if env else own_space
    elif options.obs_shape is not None:
        space = spaces.box(options.obs_shape)
    else:
        raise InputError(
            "The source does not say what observations it takes. Pass --obs-shape or --env, "
            "or in Python example=, one observation without a batch axis."
        )
    pipeline = Pipeline(space, options)
    pipeline.preprocess(steps)
    if env and own_space is not None:
        env.check_observations(own_space, pipeline.space if reshapes else None)
    report_left_out(pipeline, env.layers if env else None)
    return pipeline


def as_in_environment(space: Space, env_space: Space) -> Space:
    """`space`, with each leaf as the environment describes it."""
    theirs = spaces.leaves(env_space)
    return spaces.map_leaves(space, lambda path, leaf: theirs.get(path, leaf))
