"""Building a saved model's policy anew, from any release since 1.0. Only what acting uses is needed."""

import inspect
import io
import re
from typing import Any

from stable_baselines3 import DQN

from policyport.contract.errors import InputError, as_input_error
from policyport.environments.spaces import read_space
from policyport.sources import torch_weights
from policyport.sources.base import Options
from policyport.sources.sb3.agent import Agent, exploring_space
from policyport.sources.sb3.checkpoint import Checkpoint
from policyport.sources.torch_weights import Weights, load_stream, state_dicts, without_wrappers

_ACTING_PARTS = ("actor.", "q_net.", "quantile_net.")  # of off-policy algorithms; the rest only trains
_SHARED = "mlp_extractor.shared_net."
_HIDDEN_LAYER = re.compile(r"mlp_extractor\.|\.latent_pi\.|\.(mu|q_net|quantile_net)\.[1-9]")


def rebuilt_agent(checkpoint: Checkpoint, options: Options) -> Agent:
    origin = f"policy.pth in {checkpoint.path}"
    names = ("policy_class", "policy_kwargs", "observation_space", "action_space")
    policy_class, settings, *policy_spaces = (checkpoint.field(name, options.trust) for name in names)
    found = state_dicts(load_stream(io.BytesIO(checkpoint.weights), origin, options.trust))
    saved = {without_wrappers(name): value for name, value in found[0].items()} if found else {}
    fix = "Check that Stable-Baselines3 loads it."
    with as_input_error(f"The policy in {checkpoint.path} cannot be built", fix):
        for space in policy_spaces:
            read_space(space)  # applies the limits before anything is allocated
        settings, saved = _modernised(dict(settings or {}), saved)
        ignored = _without_noise_network(settings, saved, options)
        check_widths(settings, sum(weight.numel() for weight in saved.values()))
        policy = _build(policy_class, policy_spaces, settings, checkpoint)
    prefixes = tuple(part for part in _ACTING_PARTS if hasattr(policy, part[:-1])) or ""
    spare = {name: value for name, value in policy.state_dict().items() if not name.endswith(ignored)}
    needed = {name: spare.pop(name) for name in list(spare) if name.startswith(prefixes)}
    unused = torch_weights.assign(needed, [saved], origin, _spellings, spare)
    torch_weights.refuse_unused([name for name in unused if name.startswith(prefixes)], origin)
    return Agent(
        policy.eval(),
        _predictor(policy, checkpoint),
        checkpoint.algorithm,
        checkpoint=checkpoint.path,
        record=checkpoint.record,
        zoo=checkpoint.zoo,
        versions={"saved by": checkpoint.version} if checkpoint.version else {},
    )


def _build(policy_class: Any, policy_spaces: Any, settings: dict[str, Any], checkpoint: Checkpoint) -> Any:
    accepted = {name for base in policy_class.__mro__ for name in inspect.signature(base.__init__).parameters}
    if "use_sde" in accepted and not checkpoint.is_off_policy:
        settings["use_sde"] = bool(checkpoint.settings.get("use_sde"))
    elif "use_sde" not in accepted and not settings.get("use_sde"):
        settings.pop("use_sde", None)
    schedule = [lambda _: 0.0] if "lr_schedule" in accepted else []
    # Old releases accepted squash_output without gSDE, and took it for rescaling with no tanh.
    only_rescales = settings.get("use_sde") is False and settings.pop("squash_output", False)
    policy = policy_class(*policy_spaces, *schedule, **settings)
    if only_rescales:
        policy._squash_output = True
    return policy


def check_widths(settings: Any, parameters: int) -> None:
    """Refuse settings that would allocate more than the weights that came with them."""
    if isinstance(settings, (dict, list, tuple)):
        for part in settings.values() if isinstance(settings, dict) else settings:
            check_widths(part, parameters)
    elif isinstance(settings, int) and settings > max(parameters, 2**16):
        raise ValueError(f"a layer of size {settings} does not fit its {parameters} weights")


def _modernised(settings: dict[str, Any], saved: Weights) -> tuple[dict[str, Any], Weights]:
    layers, has_hidden_layers = settings.get("net_arch"), any(map(_HIDDEN_LAYER.search, saved))
    if any(name.startswith(_SHARED) for name in saved):
        saved = _unshared(saved)
        actor, critic = (_widths(saved, f"mlp_extractor.{side}_net.") for side in ("policy", "value"))
        settings["net_arch"] = {"pi": actor, "vf": critic}
    elif isinstance(layers, list) and layers and isinstance(layers[0], dict):
        settings["net_arch"] = layers[0]
    elif layers is None and "features_extractor_class" in settings and not has_hidden_layers:
        settings["net_arch"] = []  # the default of 1.0 after any extractor but the flat one
    elif layers is None and any(".cnn." in name for name in saved):  # the default for images has changed
        if any(name.startswith("actor.log_std") for name in saved):
            settings["net_arch"] = _widths(saved, "actor.latent_pi.")
        elif "actor.mu.0.weight" in saved:
            settings["net_arch"] = _widths(saved, "actor.mu.")[:-1]
    return settings, saved


def _unshared(saved: Weights) -> Weights:
    """Give actor and critic each a copy of the first layers, which they could share before 1.8."""
    offset = 2 * len(_widths(saved, _SHARED))
    moved: Weights = {}
    for name, value in saved.items():
        if name.startswith(_SHARED):
            moved |= {name.replace("shared_net", side): value for side in ("policy_net", "value_net")}
        elif layer := re.fullmatch(r"(mlp_extractor\.\w+_net\.)(\d+)(\..*)", name):
            moved[f"{layer[1]}{int(layer[2]) + offset}{layer[3]}"] = value
        else:
            moved[name] = value
    return moved


def _widths(saved: Weights, prefix: str) -> list[int]:
    found = (re.fullmatch(rf"{re.escape(prefix)}(\d+)\.weight", name) for name in saved)
    layers = sorted((int(match[1]), saved[match[0]]) for match in found if match)
    return [len(weight) for _, weight in layers if weight.ndim == 2]


def _without_noise_network(settings: dict[str, Any], saved: Weights, options: Options) -> tuple[str, ...]:
    """Drop `sde_net_arch`, which later releases lack, and return the weights that then no longer fit."""
    if settings.pop("sde_net_arch", None) is None:
        return ()
    if options.request.sample or "log_prob" in options.request.outputs:
        raise InputError(
            "This model shapes its noise with sde_net_arch. Only its deterministic action can be exported."
        )
    for name in [name for name in saved if "sde_features_extractor." in name or name.endswith("log_std")]:
        del saved[name]
    return ("log_std",)


def _spellings(name: str) -> list[str]:
    # Before 1.7 there was only one features extractor, and ARS's linear policy had no Sequential.
    one_extractor = re.sub(r"^(pi|vf)_features_extractor", "features_extractor", name)
    return [name, one_extractor, name.replace("net.0.", "net.")]


def _predictor(policy: Any, checkpoint: Checkpoint) -> Any:
    """Return what to call `predict` on. Q-learning explores in the model's, not in the policy's."""
    if "exploration_rate" not in checkpoint.settings:
        return policy
    model = DQN.__new__(DQN)
    with as_input_error(f"{checkpoint.path} has no sound exploration_rate", "Save the model again."):
        model.exploration_rate = float(checkpoint.field("exploration_rate"))
    model.policy, model.action_space = policy, exploring_space(policy)
    return model
