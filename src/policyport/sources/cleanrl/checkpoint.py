"""Rebuilding the networks of CleanRL's scripts. Sizes come from the tensors, since forks change them."""

import itertools
from pathlib import Path

from torch import nn

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.sources.cleanrl import PIXEL_RANGE, STRIDES
from policyport.sources.foreign import refuse_other_jax
from policyport.sources.rebuilding import heads, layers
from policyport.sources.rebuilding.actions import Actions
from policyport.sources.rebuilding.actor import Actor
from policyport.sources.rebuilding.convolutions import convolution
from policyport.sources.rebuilding.networks import ActorCritic, Trunk
from policyport.sources.rebuilding.run import Run
from policyport.sources.rebuilding.tensors import SavedTensors
from policyport.sources.torch_weights import load_file, some

_IN_SCRIPT = "CleanRL does not save it: see the network in the script that you ran."


def read(path: Path, trust: bool) -> SavedTensors:
    """Take the actor's tensors from a state dict, a tuple of them, or {model_weights, args}."""
    refuse_other_jax(path)
    saved = load_file(path, trust)
    saved = saved[0] if isinstance(saved, (tuple, list)) and saved else saved  # the rest are critics
    return SavedTensors.of(saved.get("model_weights", saved) if isinstance(saved, dict) else None, str(path))


def rebuild(run: Run) -> Actor:
    tensors = read(run.checkpoint, run.options.trust)
    if tensors["fc_mu"] and tensors["action_scale"]:
        actor = _deterministic(run, tensors)
    elif tensors["critic"] and tensors.first("actor_mean", "actor"):
        actor = _ppo(run, tensors)
    elif tensors["network.0.weight"]:
        actor = _q_learning(run, tensors)
    if (leftovers := [name for name in tensors.by_name if name not in tensors.used]) or not tensors:
        raise InputError(
            f"{run.checkpoint} is no DQN, C51, PPO, DDPG or TD3 as CleanRL builds them. Not understood: "
            f"{some(leftovers)}. Build the network in a function, and export file.py:function with --weights."
        )
    return actor


def _deterministic(run: Run, tensors: SavedTensors) -> Actor:
    hidden = itertools.takewhile(bool, (tensors[f"fc{index}"] for index in itertools.count(1)))
    stack = layers.mlp([*hidden, tensors["fc_mu"]], run.activations(None, _IN_SCRIPT, "relu"))
    scale, bias = (tensors[name].take().double().numpy().ravel() for name in ("action_scale", "action_bias"))
    actions = Actions.within(layers.widths(stack)[-1], 1).rescaled((bias - scale, bias + scale))
    network = ActorCritic(Trunk(stack), heads.Head(nn.Tanh()))
    return Actor("DDPG or TD3", network, observed(run, stack), actions)


def _ppo(run: Run, tensors: SavedTensors) -> Actor:
    names = run.activations(None, _IN_SCRIPT, "relu" if tensors["network"] else "tanh")
    shared = _stack(run, tensors["network"], names, True) if tensors["network"] else nn.Sequential()
    stack, critic = (_stack(run, x, names) for x in (tensors.first("actor_mean", "actor"), tensors["critic"]))
    size, head = layers.widths(stack)[-1], heads.Head()
    if tensors["actor_mean"]:
        log_std = tensors["actor_logstd"]
        log_std.by_name[log_std.name] = log_std.take().flatten()
        head, actions = heads.GaussianHead(spread=layers.Vector(log_std), is_log=True), Actions.within(size)
    else:
        head, actions = heads.CategoricalHead(), Actions(spaces.Discrete(size))
    value = Trunk(shared + critic) if run.wants("value") else None
    network = ActorCritic(Trunk(shared + stack), head, value)
    return Actor("PPO", network, observed(run, shared + stack), actions)


def _q_learning(run: Run, tensors: SavedTensors) -> Actor:
    stack = _stack(run, tensors["network"], run.activations(None, _IN_SCRIPT, "relu"))
    count, head = layers.widths(stack)[-1], heads.QHead()
    if tensors["atoms"]:
        atoms = tensors["atoms"].take(1)
        count //= max(len(atoms), 1)
        head = heads.QHead(layers.Lambda(lambda x: (x.unflatten(1, (count, -1)).softmax(2) * atoms).sum(2)))
    name = "C51" if tensors["atoms"] else "DQN"
    return Actor(name, ActorCritic(Trunk(stack), head), observed(run, stack), Actions(spaces.Discrete(count)))


def _stack(
    run: Run, tensors: SavedTensors, names: tuple[str, ...], activate_last: bool = False
) -> nn.Sequential:
    """Build a lone linear layer, or a Sequential of any convolutions, Flatten and linear layers."""
    places = [tensors] if tensors["weight"] else layers.numbered(tensors)
    if places[0]["weight"].take().ndim != 4:
        return layers.mlp(places, names, activate_last=activate_last)
    shapes = [place["weight"].take(4).shape for place in places]
    is_atari = [shape[-1] for shape in shapes] == [8, 4, 3] and shapes[0][1] == 4
    strides = (run.known(STRIDES) or (4, 2, 1)) if is_atari else run.fact(STRIDES, None, _IN_SCRIPT, "4,2,1")
    top = run.fact(PIXEL_RANGE, None, _IN_SCRIPT, 255, (255, 1))
    if len(strides) != len(places):
        raise InputError(f"{run.checkpoint} has {len(places)} convolutions. Give each one's like {STRIDES}.")
    later = itertools.takewhile(bool, (tensors[index] for index in itertools.count(2 * len(places) + 1, 2)))
    stack = nn.Sequential(layers.Lambda(lambda x: x / top))
    for place, stride, after in zip(places, strides, layers.activations(names, len(places)), strict=True):
        stack.extend([convolution(place, stride=stride), after])
    return stack.append(nn.Flatten()) + layers.mlp(list(later), names, activate_last=activate_last)


def observed(run: Run, network: nn.Module) -> spaces.Space:
    first = next((x for x in network.modules() if isinstance(x, (nn.Linear, nn.Conv2d))), None)
    if isinstance(first, nn.Linear):
        return spaces.box((first.in_features,))
    channels, given = getattr(first, "in_channels", 4), run.given_observation()
    shape = given.shape if isinstance(given, spaces.Box) and given.shape[:1] == (channels,) else None
    dtype = "uint8" if run.known(PIXEL_RANGE) in (None, 255) else "float32"
    return spaces.box(shape or (channels, 84, 84), dtype)
