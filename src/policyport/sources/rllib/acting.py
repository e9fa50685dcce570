"""Describing a network of either API stack, together with its connectors."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from policyport.contract import spaces
from policyport.contract.errors import InputError, calling_user_code
from policyport.contract.manifest import Provenance, Stage
from policyport.contract.reference import ReferenceInput
from policyport.environments.spaces import read_space
from policyport.frontends import trees
from policyport.frontends.pytorch.copies import check_finite
from policyport.frontends.pytorch.distributions import describe_distribution
from policyport.frontends.pytorch.network import TorchNetwork
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.base import LoadedPolicy, Options, versions
from policyport.sources.rllib.connectors import Connectors, statistics_before_flattening


@dataclass(frozen=True)
class Actor(ABC):
    """How the network of one API stack is called. Observations and states are nested as RLlib has them."""

    network: Any
    name: str
    initial_state: Any
    wanted: Collection[str]
    epsilon: float | None  # of Q-learning

    @abstractmethod
    def step(self, network: Any, observation: Any, state: Any, sample: bool) -> StepOutput:
        """Act on tensors, with a copy of the network that is being traced."""

    @abstractmethod
    def act(self, observation: Any, state: Any, sample: bool) -> StepOutput:
        """Act on one row, by RLlib's own means."""

    def outputs(self, distribution: Any, action: Any) -> dict[str, Any]:
        log_prob = distribution.logp(action) if "log_prob" in self.wanted else None
        return {"distribution": _described(distribution), "log_prob": log_prob}


def _described(distribution: Any) -> Any:
    """Describe a distribution of either stack, which hold PyTorch's under different names."""
    held = {name.lstrip("_"): x for name, x in vars(distribution).items()}
    if parts := held.get("flat_child_distributions"):
        paths = sorted(trees.leaves(held.get("original_struct") or held["action_space_struct"]))
        return {path: x for path, part in zip(paths, parts, strict=True) if (x := _described(part))}
    if "cats" in held:
        return describe_distribution([getattr(part, "_dist", part) for part in held["cats"]])
    return describe_distribution(held.get("dist"))


def describe_actor(actor: Actor, connectors: Connectors, options: Options) -> LoadedPolicy:
    check_finite(actor.network)
    preprocessing, sample = connectors.preprocessing(options), options.request.sample
    action_steps = list(connectors.action_steps())
    start = trees.map_arrays(lambda x: trees.as_numpy(x).astype(np.float32), actor.initial_state)
    names = trees.state_names(trees.arrays(start))

    def step(network: Any, inputs: StepInput) -> StepOutput:
        state = trees.filled(start, {path: inputs.state[name] for path, name in names.items()})
        obs = trees.map_arrays(lambda x: x.long() if x.dtype == torch.int32 else x, inputs.observation)
        output = actor.step(network, obs, state, inputs.sample and actor.epsilon is None)
        return replace(output, next_state={x: spaces.pick(output.next_state, at) for at, x in names.items()})

    def reference(query: ReferenceInput) -> StepOutput:
        obs = trees.map_arrays(lambda x: x.astype(int if x.dtype == "i4" else x.dtype), query.observation)
        state = trees.map_arrays(lambda x: x[None], start) if query.state is None else query.state
        with torch.no_grad():
            output = actor.act(obs, trees.map_arrays(np.copy, state), query.sample)
        action, state = trees.map_arrays(trees.as_numpy, (output.action, output.next_state))
        return replace(output, action=connectors.for_the_environment(action), next_state=state)

    problem = f"{actor.name} fails on observations of {spaces.describe(preprocessing.network_space)}"
    with calling_user_code(problem, "Pass the Algorithm's whole checkpoint, which has its connectors."):
        reference(ReferenceInput(preprocessing.network_row()))
    if sample and actor.epsilon == 0:
        raise InputError("This policy is deterministic, because its epsilon is 0. Leave out --sample.")
    draws = sample and actor.epsilon is None
    last = Stage("sample", "from its distribution") if draws else Stage("choose", "its deterministic action")
    return LoadedPolicy(
        Provenance("rllib", actor.name, versions=versions("ray", "torch")),
        preprocessing,
        TorchNetwork(actor.network, step),
        reference,
        read_space(connectors.action_space),
        action_steps,
        counts_from_zero=True,
        stages=[Stage("network", f"{actor.name}, with its state" if names else actor.name), last],
        initial_state={names[path]: x for path, x in trees.arrays(start).items()},
        exploration_rate=actor.epsilon if sample else None,
        is_distributional=getattr(actor.network, "num_atoms", 1) > 1,
        statistics=statistics_before_flattening(preprocessing),
    )


def load_weights(network: Any, weights: Any, origin: str, spare: tuple[str, ...] = ()) -> None:
    """Load every tensor but those under `spare`. RLlib itself passes over missing and unused ones."""
    missing, unused = network.load_state_dict(convert_to_torch_tensor(dict(weights)), strict=False)
    missing = [name for name in missing if not name.endswith("log_std_clip_param_const")]  # from the config
    for problem, found in (("lacks", missing), ("has no place for", unused)):
        if found := [name for name in found if not name.startswith(spare)]:
            raise InputError(
                f"{origin} does not fit the network of its config: it {problem} {', '.join(found[:8])}. "
                "Restore it with the release of Ray that saved it, and pass the live object."
            )
