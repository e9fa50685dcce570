"""A live player: its own network is traced, and its own `get_action` is the reference."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from policyport.contract import spaces
from policyport.environments.spaces import read_space
from policyport.frontends.step import Gaussian, StepInput, StepOutput
from policyport.sources.rebuilding import heads, layers, live
from policyport.sources.rebuilding.actions import Actions
from policyport.sources.rebuilding.actor import Actor, Live
from policyport.sources.rebuilding.normalizers import read_statistics
from policyport.sources.rebuilding.recurrent import from_rnn
from policyport.sources.rebuilding.run import Run
from policyport.sources.rebuilding.saved import SavedPolicy
from policyport.sources.rebuilding.tensors import SavedTensors

_SCALER = "running_mean_std"


def take(original: Any, run: Run, saved: SavedPolicy | None) -> Actor:
    bounds = {name: x.cpu() for name, x in vars(original).items() if name in ("actions_low", "actions_high")}
    player = live.with_attributes(live.cpu_copy(original), has_batch_dimension=True, **bounds)
    model, is_sac = player.model, hasattr(player.model, "sac_network")
    if saved:
        saved.load_into(*(model.sac_network.actor, getattr(model, _SCALER, None)) if is_sac else (model,))
    space, start = read_space(player.observation_space), _initial_state(player)
    # Its normalisers are TorchScript that updates itself, so they are traced by their statistics.
    tensors, leaves = SavedTensors.of(model, "The player"), spaces.leaves(space)
    statistics = {
        at: read_statistics(tensors[".".join(map(str, (_SCALER, *[_SCALER] * len(at), *at)))])
        for at in leaves
    }
    denormalize = layers.Denormalize(read_statistics(tensors["value_mean_std"]))

    def each(change: Callable[[Any, Any], Any], observation: Any) -> Any:
        return spaces.nest(space, {at: change(at, x) for at, x in spaces.flatten(space, observation).items()})

    def step(network: Any, inputs: StepInput) -> StepOutput:
        seen = inputs.observation
        if not is_sac:
            seen = each(lambda at, x: x / 255 if leaves[at].dtype == "uint8" else x, seen)
        seen = each(lambda at, x: layers.normalized(x, statistics[at]), seen)
        if is_sac:
            normal = network(seen).base_dist
            return heads.SquashedHead(torch.abs)(torch.cat([normal.loc, normal.scale], 1), inputs)
        given = {"obs": seen, "rnn_states": tuple(live.as_hidden(inputs.state)) or None}
        centre, *spread, value, memory = network(given)
        if spread:
            is_log = re.search("LogStd|AMP", type(model).__qualname__)
            output = StepOutput(distribution=Gaussian(centre, spread[0].exp() if is_log else spread[0]))
        else:
            branches = [] if torch.is_tensor(centre) else [part.shape[-1] for part in centre]
            output = heads.CategoricalHead(branches=branches)(live.flat(centre), inputs)
        value = denormalize(value) if run.wants("value") else None
        return replace(output, next_state=from_rnn(memory or (), start), value=value)

    def inference(observation: Any, state: Any, sample: bool) -> tuple[Any, Any]:
        player.states = state or live.as_hidden(start) or None
        given = each(lambda at, x: x.byte() if leaves[at].dtype == "uint8" and not is_sac else x, observation)
        return player.get_action(given, not sample), player.states

    network = model.sac_network.actor if is_sac else model.a2c_network
    acting = Live(step, inference, [getattr(model, _SCALER, None)], start)
    return Actor(type(player).__name__, network, space, _actions(player, is_sac), acting)


def _initial_state(player: Any) -> dict[str, np.ndarray]:
    """Name the player's recurrent state, in which a separate critic's comes after the actor's."""
    sizes = [part.shape for part in player.model.get_default_rnn_state()] if player.is_rnn else []
    is_separate = bool(sizes) and getattr(player.model.a2c_network, "separate", False)
    own = ["h", "c", *map(str, range(2, len(sizes)))][: len(sizes) // 2 if is_separate else len(sizes)]
    return live.zero_state(sizes, [*own, *(f"critic_{name}" for name in own)])


def _actions(player: Any, is_sac: bool) -> Actions:
    space = read_space(player.action_space)
    if not isinstance(space, spaces.Box):
        return Actions(spaces.choices(player.actions_num))
    if is_sac and hasattr(player, "rescale_actions"):  # after 1.6.5
        return Actions.within(space.shape[0], 1).rescaled((space.low, space.high))
    if is_sac:
        return Actions.within(space.shape[0], 1).clipped(tuple(player.action_range))
    free = Actions.within(space.shape[0])
    return free.rescaled((space.low, space.high)) if player.clip_actions else free
