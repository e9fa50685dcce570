"""What a Tianshou policy observes, and the normaliser ahead of it."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tianshou.data import Batch

from policyport.contract import spaces
from policyport.contract.spaces import Space
from policyport.environments.drivers import as_tianshou_hands_it
from policyport.environments.spaces import read_space
from policyport.frontends import trees
from policyport.processing.normalizer_choice import Evidence
from policyport.processing.normalizer_files import tianshou_statistics_beside
from policyport.processing.preprocessing import Preprocessing, plan_preprocessing
from policyport.sources.base import WeightsOptions
from policyport.sources.tianshou.agent import Agent


def agent_preprocessing(
    agent: Agent, options: WeightsOptions, from_pettingzoo: bool = False
) -> Preprocessing:
    policy = agent.parts["policy"]
    space, notes = _stated_space(policy, options, from_pettingzoo), []
    if not (space or options.env or options.obs_shape is not None) and (space := _first_layers_input(policy)):
        notes.append(
            f"Took the observation to be {spaces.describe(space)}, from the first layer. "
            "If it has another shape, pass --env or --obs-shape."
        )
    evidence = Evidence(
        "VectorEnvNormObs",
        saved=agent.normalizer,
        files=tianshou_statistics_beside(options.weights) if options.weights else {},
        if_missing="No normaliser is built in. A Tianshou policy does not know whether it was trained under "
        "VectorEnvNormObs: if it was, pass that environment as env=, or its statistics as --normalizer.",
    )
    planned = plan_preprocessing(options, space, evidence=evidence)
    return replace(planned, notes=[*planned.notes, *notes])


def _stated_space(policy: Any, options: WeightsOptions, from_pettingzoo: bool) -> Space | None:
    if options.example is not None:
        return trees.space_of(trees.with_arrays(_as_dicts(options.example)))
    if getattr(policy, "observation_space", None) is None:
        return None
    declared = policy.observation_space
    stated = read_space(as_tianshou_hands_it(declared) if from_pettingzoo else declared)
    # A masked policy is often given only the space of what its network sees.
    given = options.env.observation_space if options.env else None
    return None if isinstance(given, spaces.Dict) and not isinstance(stated, spaces.Dict) else stated


def _as_dicts(example: Any) -> Any:
    """An example from a replay buffer is a Batch, which also keeps each string in an array."""
    if isinstance(example, Batch):
        return {key: _as_dicts(part) for key, part in example.items()}
    return example.tolist() if isinstance(example, np.ndarray) and example.dtype == object else example


def _first_layers_input(policy: torch.nn.Module) -> Space | None:
    """Read the observation's width off the first layer, where there is no doubt which that is."""
    layers = [
        layer
        for layer in policy.modules()
        if list(layer.parameters(recurse=False)) and not list(layer.children())
    ]
    recurrent = next((module for module in policy.modules() if type(module).__name__ == "Recurrent"), None)
    first = recurrent.fc1 if recurrent else next(iter(layers), None)
    width = getattr(first, "in_features", None) or getattr(first, "input_size", None)
    return spaces.box((width,)) if width else None
