"""Rebuilding Brax's policy from its saved parameters, with no JAX and none of their code run."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import softplus, softsign

from policyport.contract import spaces
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.settings import YES_OR_NO, text
from policyport.files import orbax
from policyport.files.pickles import MAX_PICKLE_BYTES, read_inert
from policyport.files.reading import head
from policyport.files.unpickling import NotAllowed, revive
from policyport.sources.brax import ALGORITHM, MEAN_CLIP, NORMALIZE, OBSERVATION_KEY, keys
from policyport.sources.rebuilding import heads, networks
from policyport.sources.rebuilding.actions import Actions
from policyport.sources.rebuilding.actor import Actor
from policyport.sources.rebuilding.keys import check_keys
from policyport.sources.rebuilding.layers import Lambda, Vector, input_width, linear, mlp, norm, widths
from policyport.sources.rebuilding.normalizers import read_statistics
from policyport.sources.rebuilding.run import Run
from policyport.sources.rebuilding.saved import SavedPolicy
from policyport.sources.rebuilding.tensors import SavedTensors

_USUAL_ACTIVATIONS: dict[str | None, str] = {"ppo": "swish", "sac": "relu"}
_LEAST_STD = 0.001
_IN_FACTORY = "It is an argument of the network factory."
_RECORDS = (
    "brax.training.acme.running_statistics.RunningStatisticsState",
    "brax.training.agents.ppo.losses.PPONetworkParams",
    "brax.training.types.UInt64",
)
_MODE = "brax.training.acme.running_statistics.NormalizationMode"  # of how the statistics were gathered
_ARRAYS = ("jax._src.array._reconstruct_array", "jax._src.device_array.reconstruct_device_array")


def _array(value: Any, inner: Callable[[Any], Any]) -> Any:
    """Rebuild an array, which JAX pickles as numpy's function, its arguments and its state."""
    function, arguments, state, _ = value.arguments
    array = function(*arguments)
    array.state = state
    return inner(array)


def _mode_by_name(value: Any, inner: Callable[[Any], Any]) -> None:
    """Early releases of Python 3.11 pickle an enum's member as an attribute of its class."""
    if getattr(value.arguments[0], "name", None) != _MODE:
        raise ValueError("it looks up an attribute, which Brax's parameters never do")


_PLAIN = {
    **dict.fromkeys(_RECORDS, lambda value, inner: inner(value.state)),
    **dict.fromkeys(_ARRAYS, _array),
    "flax.core.frozen_dict.FrozenDict": lambda value, inner: inner(value.arguments[0]),
    _MODE: lambda value, inner: None,
    "builtins.getattr": _mode_by_name,
}


def _read_parameters(path: Path) -> tuple[Any, Any, Any]:
    """Return the normaliser's state, the policy's parameters, and the critic's or None."""
    with as_input_error(f"{path} is truncated, damaged or not Brax's parameters", "Copy or save it again."):
        normalizer, policy, *others = orbax.read_tree(path).values() if path.is_dir() else _unpickled(path)
        value = others[0] if others else None
        if isinstance(policy, dict) and "policy" in policy:
            policy, value = policy["policy"], policy.get("value")
        return {name: normalizer[name] for name in ("mean", "std")}, policy, value


def _unpickled(path: Path) -> Any:
    try:
        return revive(read_inert(head(path, MAX_PICKLE_BYTES + 1)), str(path), _PLAIN)
    except NotAllowed as error:
        raise InputError(
            f"{path} is a pickle that would run code when loaded: it names {error.names}. Brax's parameters "
            "need none, so it is not run, even with --trust. Export the inference function as a live object."
        ) from None


def _as_tensors(tree: Any) -> Any:
    """Name and lay out Flax's parameters as PyTorch does."""
    if not isinstance(tree, dict):
        return None if tree is None else torch.from_numpy(np.array(tree))
    # JAX sorts keys as text. The layers ran in the order of their numbers, with any head last.
    order = sorted(tree, key=lambda key: (key.startswith("Dense_"), len(key), key))
    renamed = {"weight" if key in ("kernel", "scale") else key: tree[key] for key in order}
    return {key: _as_tensors(part.T if key == "weight" else part) for key, part in renamed.items()}


def read(run: Run) -> SavedPolicy:
    if not run.options.is_normalizer:  # before the tensors, which an option may have laid out otherwise
        check_keys(run, (keys.CONFIG, run.config))
    normalizer, policy, value = _read_parameters(run.checkpoint)
    if not isinstance(policy, dict) or "params" not in policy:
        fix = "Export its inference function."
        raise InputError(f"{run.checkpoint} is no policy of Brax's PPO or SAC. {fix}")
    is_dict = isinstance(normalizer["mean"], dict)
    if is_dict:
        normalizer = {key: {x: normalizer[x][key] for x in normalizer} for key in normalizer["mean"]}
    content = {"by_key" if is_dict else "normalizer": normalizer, "policy": policy, "value": value}
    tensors = SavedTensors.of(_as_tensors(content), str(run.checkpoint))
    own = tensors["by_key"][_observation_key(run, tensors)] if is_dict else tensors["normalizer"]
    statistics = read_statistics(own) if _normalizes(run, own) else None
    return SavedPolicy(tensors, tensors["policy.params"], own, statistics, "value|normalizer|by_key")


def _normalizes(run: Run, statistics: SavedTensors) -> bool:
    stated = run.config["normalize_observations"]
    changes_nothing = not statistics["mean"].take().any() and bool((statistics["std"].take() == 1).all())
    if run.options.normalizer is not None or run.options.is_normalizer or changes_nothing:
        return run.known(NORMALIZE, stated) is not False
    where = (
        "Brax gathers them even where it does not use them. It is an argument of `train`: false by default, "
        "and true in MuJoCo Playground and most examples."
    )
    return run.fact(NORMALIZE, stated, where, "true", YES_OR_NO)


def _observation_key(run: Run, tensors: SavedTensors) -> str:
    names, policy = list(tensors["by_key"]), tensors["policy.params"]
    if key := run.known(OBSERVATION_KEY, run.config["network_factory_kwargs.policy_obs_key"]):
        if key not in names:
            held = ", ".join(names)
            raise InputError(f"policy_obs_key is {key}, but {run.checkpoint} holds {held}. Choose one.")
        return key
    width = policy.first("MLP_0.hidden_0", "hidden_0")["weight"].take(2).shape[1]
    fitting = [key for key in names if tensors["by_key"][key]["mean"].take().numel() == width] or names
    return run.facts.choose(OBSERVATION_KEY, fitting, _IN_FACTORY, "state" if "state" in fitting else None)


def rebuild(run: Run, saved: SavedPolicy) -> Actor:
    options, policy = run.config["network_factory_kwargs"], saved.policy
    is_normal, names = bool(policy["MLP_0"]), _activations(run, saved)
    body = _mlp(policy["MLP_0"] if is_normal else policy, names, activate_last=is_normal)
    hidden = widths(body)[: None if is_normal else -1]
    run.expect(options.first("policy_hidden_layer_sizes", "hidden_layer_sizes"), list, hidden)
    run.expect(options["distribution_type"], text, "normal" if is_normal else "tanh_normal")
    head = _normal_head(run, policy) if is_normal else heads.SquashedHead(lambda x: softplus(x) + _LEAST_STD)
    actions = Actions.within(widths(head)[0]) if is_normal else Actions.within(widths(body)[-1] // 2, 1)
    run.expect(run.config["action_size"], int, actions.space.shape[0])
    key, critic, vector = saved.normalizer.name.partition(".")[2], None, spaces.box((input_width(body),))
    if run.wants("value"):
        run.need_critic(saved.tensors["value"] and key in ("", options["value_obs_key"].value("state")))
        run.need_critic(not options["use_distributional_critic"].flag())
        critic = networks.Trunk(networks.Joined(), after=_mlp(saved.tensors["value.params"], names))
    whole = networks.ActorCritic(networks.Trunk(networks.Joined(), after=body), head, critic)
    space = spaces.Dict({key: vector}) if key else vector
    return Actor(_algorithm(run, saved) or "policy", whole, space, actions)


def _algorithm(run: Run, saved: SavedPolicy) -> str | None:
    """Tell PPO from SAC, if the files show it. SAC saves no critic, and neither did older PPO."""
    options = run.config["network_factory_kwargs"]
    is_ppo = saved.tensors["value"] or "policy_hidden_layer_sizes" in options
    return run.known(ALGORITHM) or ("ppo" if is_ppo else "sac" if "hidden_layer_sizes" in options else None)


def _activations(run: Run, saved: SavedPolicy) -> list[str]:
    stated = run.config["network_factory_kwargs.activation"]
    usual = _USUAL_ACTIVATIONS.get(_algorithm(run, saved))
    where = "It is an argument of the network factory, whose default is swish for PPO and relu for SAC."
    names = run.activations(stated, where, usual)
    return ["gelu_tanh" if name == "gelu" else name for name in names]  # as JAX computes it


def _mlp(tensors: SavedTensors, names: Sequence[str], activate_last: bool = False) -> nn.Module:
    count = max(sum(name.startswith("hidden_") for name in tensors), 1)
    norms = [norm(tensors[f"LayerNorm_{index}"], epsilon=1e-6) for index in range(count)]
    linears = [tensors[f"hidden_{index}"] for index in range(count)]
    return mlp(linears, names, activate_last=activate_last, norms=norms)


def _normal_head(run: Run, policy: SavedTensors) -> heads.Head:
    options, mean = run.config["network_factory_kwargs"], [linear(policy["Dense_0"])]
    stated = options["mean_clip_scale"]
    scale = run.known(MEAN_CLIP, stated) if options else run.fact(MEAN_CLIP, stated, _IN_FACTORY, 0)
    if scale:
        mean.append(Lambda(lambda x: scale * softsign(x)))
    if policy["Dense_1"]:
        is_log = run.is_log_std(options["noise_std_type"])
        return heads.GaussianHead(*mean, spread=linear(policy["Dense_1"]), is_log=is_log)
    std = policy.first("std_param.value", "std_logparam.log_value")
    return heads.GaussianHead(*mean, spread=Vector(std), is_log="log" in std.name)
