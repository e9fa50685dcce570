"""Describing an algorithm: its spaces and scalers, and which kind of step acts for it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.manifest import Provenance, Stage
from policyport.contract.reference import InputStatistics
from policyport.contract.spaces import KeyPath
from policyport.environments.classes import kinds
from policyport.sources.base import LoadedPolicy, Options, versions
from policyport.sources.d3rlpy import q_learning, transformer
from policyport.sources.d3rlpy.loading import Agent
from policyport.steps.normalizer_choice import Evidence
from policyport.steps.preprocessing import plan_preprocessing


def describe_agent(agent: Agent, options: Options) -> LoadedPolicy:
    algo, scaler = agent.algo, agent.algo.observation_scaler
    if scaler and options.normalizer is not None:
        raise InputError(
            f"This algorithm has its own {type(scaler).__name__}, which is always built in. "
            f"Leave out {'--normalizer' if options.normalizer else '--no-normalizer'}."
        )
    parts = _observation_parts(algo)
    boxes = [spaces.box(shape, _dtype(own)) for shape, own in parts.values()]
    space = boxes[0] if () in parts else spaces.Tuple(tuple(boxes))
    preprocessing = plan_preprocessing(options, space, evidence=Evidence(where=agent.scaler_unknown))
    action_space = _action_space(algo, options)
    describe = transformer.describe if "TransformerAlgoBase" in kinds(algo) else q_learning.describe
    acting = describe(agent, options.request, [box.shape for box in boxes], action_space)
    if scaler:
        acting["stages"].insert(0, Stage("normalize", type(scaler).__name__))
    if algo.action_scaler:
        acting["stages"].append(Stage("rescale", f"{type(algo.action_scaler).__name__}, reversed"))
    statistics = {} if preprocessing.steps else dict(_statistics(parts))
    return LoadedPolicy(
        Provenance("d3rlpy", type(algo).__name__, versions=versions("d3rlpy", "torch")),
        preprocessing,
        action_space=action_space,
        statistics=statistics | acting.pop("statistics", {}),
        findings=[*agent.findings, *acting.pop("findings", ())],
        **acting,
    )


def _dtype(scaler: Any) -> str:
    return "uint8" if type(scaler).__name__ == "PixelObservationScaler" else "float32"


def _observation_parts(algo: Any) -> dict[KeyPath, tuple[Any, Any]]:
    """Return the shape and the scaler of each part of the observation."""
    shape, scaler = algo.observation_shape, algo.observation_scaler
    if not isinstance(shape[0], (list, tuple)):
        return {(): (shape, scaler)}
    scalers = dict(enumerate(getattr(scaler, "observation_scalers", ())))
    return {(index,): (part, scalers.get(index)) for index, part in enumerate(shape)}


def _statistics(parts: dict[KeyPath, tuple[Any, Any]]) -> Iterator[tuple[KeyPath, InputStatistics]]:
    """Tell verification where observations lie: in the range that the scaler maps to [-1, 1]."""
    for path, (shape, scaler) in parts.items():
        if type(scaler).__name__ in ("StandardObservationScaler", "MinMaxObservationScaler"):
            mean, above = (scaler.reverse_transform_numpy(np.full(shape, x)) for x in (0.0, 1.0))
            yield path, InputStatistics.of(mean, above - mean)


def _action_space(algo: Any, options: Options) -> spaces.Box | spaces.Discrete:
    if algo.get_action_type().name == "DISCRETE":
        return spaces.Discrete(int(algo.action_size), 0)
    shape = (algo.action_size,)
    if not algo.action_scaler:
        return spaces.box(shape, low=-1, high=1)
    bounds = algo.action_scaler.reverse_transform(torch.tensor([[-1.0], [1.0]]).repeat(1, *shape)).numpy()
    low, high = np.sort(bounds, axis=0)
    theirs: Any = options.env.action_space if options.env else None
    # A fitted scaler spans the dataset's actions, which may fall short of the environment's bounds.
    is_alike = isinstance(theirs, spaces.Box) and theirs.shape == shape
    if is_alike and np.all((theirs.low <= low) & (high <= theirs.high)):
        low, high = theirs.low, theirs.high
    return spaces.box(shape, low=low, high=high)
