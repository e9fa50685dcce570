"""What `model.policy.save` writes: a PyTorch file with a policy's settings and weights, but not its class."""

import math
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from policyport.contract.errors import InputError, as_input_error
from policyport.environments.spaces import read_space
from policyport.extras import require
from policyport.files.pickles import Inert, read_inert
from policyport.files.reading import open_archive, zip_members
from policyport.files.unpickling import NotAllowed, revive
from policyport.sources.base import Options

_UNUSED = ("lr_schedule", "optimizer_class", "optimizer_kwargs")
_SB3, _CONTRIB = "stable_baselines3", "sb3_contrib"
# By the start of a weight's name, and a setting, that tell it from those below it.
_CLASSES = (
    ("q_net.q_net.", "", f"{_SB3}.dqn.policies.DQNPolicy"),
    ("quantile_net.quantile_net.", "", f"{_CONTRIB}.qrdqn.policies.QRDQNPolicy"),
    ("actor_target.", "", f"{_SB3}.td3.policies.TD3Policy"),
    ("actor.", "batch_norm", f"{_CONTRIB}.crossq.policies.CrossQPolicy"),
    ("actor.", "n_quantiles", f"{_CONTRIB}.tqc.policies.TQCPolicy"),
    ("actor.", "", f"{_SB3}.sac.policies.SACPolicy"),
    ("lstm_actor.", "", f"{_CONTRIB}.common.recurrent.policies.RecurrentActorCriticPolicy"),
    ("value_net.", "use_sde", f"{_SB3}.common.policies.ActorCriticPolicy"),
    ("value_net.", "", f"{_CONTRIB}.common.maskable.policies.MaskableActorCriticPolicy"),
)


def is_policy_file(path: Path) -> bool:
    pickled = _pickle_in(path)
    if not all(word in pickled for word in (b"state_dict", b"observation_space", b"net_arch")):
        return False
    with _reading(path):
        saved = read_inert(pickled)
    return isinstance(saved, dict) and saved.keys() == {"state_dict", "data"}


def policy_file_agent(path: Path, options: Options) -> Any:
    """Build the policy as its class's `load` would, and return its Agent."""
    import torch

    from policyport.sources import torch_weights
    from policyport.sources.sb3.agent import Agent
    from policyport.sources.sb3.rebuild import check_widths

    with _reading(path):
        saved = read_inert(_pickle_in(path))
        try:
            settings = revive({k: v for k, v in saved["data"].items() if k not in _UNUSED}, str(path))
        except NotAllowed:
            if not options.trust:
                raise
            settings = torch_weights.load_file(path, trust=True)["data"]
        weights = {name: torch.from_numpy(_array(path, x)) for name, x in saved["state_dict"].items.items()}
    module, _, name = _policy_class(settings, weights).rpartition(".")
    fix = "Pass the zip that model.save writes, which names its class."
    if not name:
        raise InputError(f"{path} does not show which class of policy it holds. {fix}")
    with as_input_error(f"The policy in {path} cannot be built as a {name}", fix):
        for space in ("observation_space", "action_space"):
            read_space(settings[space])  # applies the limits before anything is allocated
        check_widths(settings, sum(weight.numel() for weight in weights.values()))
        settings |= {"lr_schedule": lambda _: 0.0, **_lstm_settings(weights)}
        policy = getattr(require(module, "sb3"), name)(**settings)
        policy.load_state_dict(weights)
    return Agent(policy.eval(), policy, name, checkpoint=path)


def _policy_class(settings: dict[str, Any], weights: dict[str, Any]) -> str:
    for start, setting, name in _CLASSES:
        if setting in ("", *settings) and any(key.startswith(start) for key in weights):
            return name
    return ""


def _lstm_settings(weights: dict[str, Any]) -> dict[str, Any]:
    """Read the LSTM's settings off its weights, since a recurrent policy leaves them out of the file."""
    layers = [weight for name, weight in weights.items() if name.startswith("lstm_actor.weight_hh")]
    if not layers:
        return {}
    has_own_critic = "lstm_critic.weight_hh_l0" in weights
    return {
        "lstm_hidden_size": layers[0].shape[1],
        "n_lstm_layers": len(layers),
        "enable_critic_lstm": has_own_critic,
        "shared_lstm": not has_own_critic and "critic.weight" not in weights,
    }


def _array(path: Path, tensor: Inert) -> np.ndarray:
    """Read a tensor of the inert pickle from its storage, which is a member of the archive."""
    assert tensor.arguments is not None
    (_, kind, key, *_), offset, shape, strides = tensor.arguments[:4]
    dtype = {"torch.FloatStorage": "<f4", "torch.DoubleStorage": "<f8", "torch.LongStorage": "<i8"}[kind.name]
    with open_archive(path) as archive:
        (member,) = (name for name in archive.namelist() if name.endswith(f"/data/{key}"))
        storage = np.frombuffer(archive.read(member), dtype)
    if math.prod(shape) > storage.size:
        raise ValueError("a tensor is larger than its storage")
    indices = np.indices(shape, sparse=True)
    places = sum(index * stride for index, stride in zip(indices, strides, strict=True))
    return np.array(storage[offset + places])


def _pickle_in(path: Path) -> bytes:
    names = [name for name in zip_members(path) if name.endswith("/data.pkl")]
    if len(names) != 1:
        return b""
    with _reading(path), open_archive(path) as archive:
        return archive.read(names[0])


def _reading(path: Path) -> AbstractContextManager[None]:
    return as_input_error(f"{path} is truncated or damaged", "Copy or download it again.")
