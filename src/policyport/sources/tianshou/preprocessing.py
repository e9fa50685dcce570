"""What a Tianshou policy observes, and the normaliser ahead of it."""

from typing import Any

import numpy as np
import torch
from tianshou.data import Batch

from policyport.contract import spaces
from policyport.contract.findings import note
from policyport.contract.spaces import Space
from policyport.environments.drivers import as_tianshou_hands_it
from policyport.environments.spaces import read_space
from policyport.frontends import trees
from policyport.sources.base import Options
from policyport.sources.tianshou.agent import Agent
from policyport.steps.normalizer_choice import Evidence
from policyport.steps.normalizer_files import tianshou_statistics_beside
from policyport.steps.preprocessing import Preprocessing, plan_preprocessing


def agent_preprocessing(agent: Agent, options: Options, from_pettingzoo: bool = False) -> Preprocessing:
    policy = agent.parts["policy"]
    space, findings = _stated_space(policy, options, from_pettingzoo), []
    is_declared = space is not None and options.example is None
    if not (space or options.env or options.obs_shape is not None) and (space := _first_layers_input(policy)):
        text = f"The export takes {spaces.describe(space)}, as the first layer does."
        findings.append(note("shape-from-first-layer", text, "For another shape, pass --env or --obs-shape."))
    evidence = Evidence(
        "VectorEnvNormObs",
        saved=agent.normalizer,
        own_file=tianshou_statistics_beside(options.weights) if options.weights else None,
        is_live=True,
        where="A Tianshou policy does not know whether its environment was a VectorEnvNormObs: see the "
        "training script, or pass that environment.",
    )
    return plan_preprocessing(options, space, evidence=evidence, is_declared=is_declared).telling(*findings)


def _stated_space(policy: Any, options: Options, from_pettingzoo: bool) -> Space | None:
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
