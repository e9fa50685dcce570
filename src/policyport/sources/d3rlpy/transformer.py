"""d3rlpy's transformers as step policies. The reference is its stateful wrapper."""

import copy
from collections import deque
from functools import partial
from typing import Any

import numpy as np
import torch
from d3rlpy.algos import GreedyTransformerActionSampler, SoftmaxTransformerActionSampler

from policyport.contract.errors import InputError
from policyport.contract.manifest import Stage
from policyport.contract.reference import ReferenceInput
from policyport.contract.spaces import Discrete, Leaf
from policyport.frontends import trees
from policyport.frontends.pytorch.network import TorchNetwork
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.base import Request
from policyport.sources.d3rlpy.loading import Agent
from policyport.sources.d3rlpy.q_learning import choice_outputs, scaled
from policyport.steps.window import SCALARS, ContextWindow, return_statistics

_SAMPLERS = [f"{kind}TransformerActionSampler" for kind in ("Identity", "Greedy", "Softmax")]
_USUAL_RETURN = 100.0


def describe(agent: Agent, request: Request, shapes: Any, space: Leaf) -> dict[str, Any]:
    """Give the fields of a LoadedPolicy that say how it acts."""
    algo, config = agent.algo, agent.algo.config
    if agent.sampler is not None and type(agent.sampler).__name__ not in _SAMPLERS:
        raise InputError(
            f"The wrapper chooses actions with a {type(agent.sampler).__name__}, which cannot be built in. "
            "Pass its `algo`, and apply the sampler to what the export gives."
        )
    temperature = getattr(agent.sampler, "_temperature", 1.0) if isinstance(space, Discrete) else None
    stages = [Stage("network", type(algo).__name__)]
    scaling = f", through {type(config.reward_scaler).__name__}" if config.reward_scaler else ""
    counting = f"from 1 to {config.max_timestep}"
    if isinstance(space, Discrete):
        stages.append(Stage("sample" if request.sample else "mode", "Categorical"))
    return {
        "network": TorchNetwork(
            agent, partial(_step, timesteps=config.max_timestep, temperature=temperature)
        ),
        "reference": partial(_predict, algo, temperature),
        "steps": [ContextWindow(config.context_size, config.max_timestep, space.shape, scaling, counting)],
        "stages": stages,
        "scalars": SCALARS,
        "statistics": return_statistics(_return_scale(config.reward_scaler)),
    }


def _return_scale(scaler: Any) -> float:
    slope = abs(float(scaler.transform(torch.tensor([0.0, 1.0])).diff())) if scaler else 0.0
    return 1 / slope if 0 < slope < np.inf else _USUAL_RETURN


def _step(agent: Agent, inputs: StepInput, timesteps: int, temperature: float | None) -> StepOutput:
    """Act on a window, whose padding d3rlpy scales too. Continuous actions have no `temperature`."""
    algo, window = agent.algo, inputs.observation
    actions, rewards = algo.action_scaler, algo.reward_scaler
    for part in trees.arrays(
        window
    ).values():  # else the exporter takes d3rlpy's reshapes for a mixing of rows
        torch._check(part.shape[0] == window["times"].shape[0])
    predicted = algo.impl.modules.transformer(
        scaled(algo, window["observations"]),
        actions.transform(window["actions"]) if actions else window["actions"],
        rewards.transform(window["returns_to_go"]) if rewards else window["returns_to_go"],
        (window["times"] + 1).clamp(0, timesteps).long(),
        (window["times"] < 0).float(),
    )
    if temperature is None:
        return StepOutput(actions.reverse_transform(predicted[:, -1]) if actions else predicted[:, -1])
    logits = predicted[1][:, -1] / temperature
    action = torch.distributions.Categorical(logits=logits).sample() if inputs.sample else logits.argmax(1)
    return StepOutput(action, **choice_outputs(logits, action))


def _predict(algo: Any, temperature: float | None, query: ReferenceInput) -> StepOutput:
    assert query.reward is not None and query.target_return is not None
    wrapper = copy.copy(query.state or algo.as_stateful_wrapper(query.target_return.item()))
    vars(wrapper).update({name: x.copy() for name, x in vars(wrapper).items() if isinstance(x, deque)})
    logits = []

    def choose(output: np.ndarray) -> Any:
        logits.append(torch.from_numpy(output)[None] / temperature)
        sampler = (
            SoftmaxTransformerActionSampler(temperature) if query.sample else GreedyTransformerActionSampler()
        )
        return sampler(output)

    if temperature is not None:
        wrapper._action_sampler = choose
    observation = trees.map_arrays(lambda x: np.array(x[0]), query.observation)
    action = np.array([wrapper.predict(observation, query.reward.item() if query.state else 0.0)])
    return StepOutput(
        action, wrapper, **(choice_outputs(logits[0], torch.from_numpy(action)) if logits else {})
    )
