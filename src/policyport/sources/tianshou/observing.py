"""What a Tianshou policy observes, and the normaliser ahead of it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tianshou.data import Batch

from policyport.sources.captured import SourceOptions
from policyport.sources.module import trees
from policyport.sources.normalizer import Normalizer
from policyport.sources.pipeline import Pipeline
from policyport.sources.preprocessing import start_pipeline
from policyport.sources.tianshou.agent import Agent
from policyport.sources.tianshou.statistics import saved_beside
from policyport.spec import spaces
from policyport.spec.spaces import Space


def start_observing(agent: Agent, options: SourceOptions) -> Pipeline:
    policy = agent.parts["policy"]
    space, guessed = _stated_space(policy, options), None
    if space is None and options.env is None and options.obs_shape is None:
        space = guessed = _first_layers_input(policy)
    if options.weights and options.normalizer is None and agent.normalizer is None:
        options = replace(options, normalizer=saved_beside(options.weights))
    pipeline = start_pipeline(options, space, agent.normalizer)
    if guessed:
        pipeline.notes.append(
            f"Took the observation to be {spaces.describe(guessed)}, from the first layer. "
            "If it has another shape, pass --env or --obs-shape."
        )
    if options.normalizer is None and not any(
        isinstance(step, Normalizer) for step in pipeline.preprocessors
    ):
        pipeline.notes.append(
            "No normaliser is built in. A Tianshou policy does not know whether it was trained under "
            "VectorEnvNormObs: if it was, pass that environment as env=, or its statistics as --normalizer."
        )
    return pipeline


def _stated_space(policy: Any, options: SourceOptions) -> Space | None:
    if options.example is not None:
        return trees.space_of(trees.with_arrays(_as_dicts(options.example)))
    if getattr(policy, "observation_space", None) is None:
        return None
    stated = spaces.from_gymnasium(policy.observation_space)
    # A masked policy is often given only the space of what its network sees.
    given = options.env.observation_space if options.env else None
    return None if isinstance(given, spaces.Dict) and not isinstance(stated, spaces.Dict) else stated


def _as_dicts(example: Any) -> Any:
    """An example from a replay buffer is a Batch, which also keeps each string in an array."""
    if isinstance(example, Batch):
        return {key: _as_dicts(part) for key, part in example.items()}
    return example.tolist() if isinstance(example, np.ndarray) and example.dtype == object else example


def _first_layers_input(policy: torch.nn.Module) -> Space | None:
    """Only where there is no doubt about which layer comes first."""
    layers = [
        layer
        for layer in policy.modules()
        if list(layer.parameters(recurse=False)) and not list(layer.children())
    ]
    recurrent = next((module for module in policy.modules() if type(module).__name__ == "Recurrent"), None)
    first = recurrent.fc1 if recurrent else next(iter(layers), None)
    width = getattr(first, "in_features", None) or getattr(first, "input_size", None)
    return spaces.box((width,)) if width else None
