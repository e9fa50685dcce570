"""A private copy of a policy, with its weights loaded and set up to act, whichever release it is from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tianshou.utils import RunningMeanStd

from policyport.contract.errors import InputError
from policyport.contract.settings import AGENT
from policyport.environments.classes import kinds
from policyport.frontends.pytorch.copies import private_copy
from policyport.sources import torch_weights
from policyport.sources.base import Options
from policyport.steps.normalizer_files import from_fields
from policyport.steps.observations import Normalize
from policyport.steps.wrappers.table import from_tianshou

_RANDOM = ("RandomPolicy", "RandomActionPolicy", "MARLRandomPolicy", "_Policy")
_REFUSED = {
    "BCQPolicy": "continuous BCQ draws candidate actions at random, one observation at a time",
    "PSRLPolicy": "PSRL acts from a table that it samples anew, and has no network",
    **dict.fromkeys(_RANDOM, "it acts at random"),
}
_MULTI_AGENT = {"MultiAgentPolicy", "MultiAgentPolicyManager"}
_ONLY_TRAINS = re.compile(r"(_?actor_critic|critic\w*|\w*_old|\w*target\w*|_?(log_)?alpha|disc_net)(\.|$)")
_OWNERS = re.compile(r"^((wrapped_algorithm|policy)\.)*")
_RENAMED = (("propose_model.", "fraction_model."), ("model.", "actor."))  # between releases


@dataclass(frozen=True)
class Agent:
    parts: torch.nn.ModuleDict  # "policy", and "critic" where its value is asked for
    algorithm: str
    normalizer: Normalize | None  # saved with the weights


def load_agent(source: Any, options: Options) -> Agent:
    owner, policy = _unwrapped(source)
    if kinds(policy) & _MULTI_AGENT:
        agents = {str(name): agent for name, agent in policy.policies.items()}
        where = f"Tianshou's {type(owner).__name__} dispatches between agents, each with its own policy."
        source = agents[options.facts.choose(AGENT, list(agents), where)]
        owner, policy = _unwrapped(source)
    elif AGENT.name in options.settings:
        raise InputError(f"A {type(policy).__name__} is one agent already. Leave out --set agent.")
    if reason := next((_REFUSED[kind] for kind in kinds(policy) if kind in _REFUSED), None):
        raise InputError(f"Tianshou's {type(source).__name__} cannot be exported: {reason}.")
    parts = torch.nn.ModuleDict({"policy": policy})
    if "value" in options.request.wanted and hasattr(policy, "dist_fn"):
        critic = getattr(policy, "critic", None) or getattr(owner, "critic", None)
        if critic is not None:
            parts["critic"] = critic
    parts = private_copy(parts)
    _set_up_for_acting(parts["policy"], options.request.sample)
    normalizer = _load_weights(parts, options.weights, options) if options.weights else None
    return Agent(parts, type(source).__name__, normalizer)


def _unwrapped(source: Any) -> tuple[Any, Any]:
    """Give the algorithm that holds the policy, or else the policy itself, and the policy."""
    owner = policy = source
    while "Algorithm" in kinds(policy) or "ICMPolicy" in kinds(policy):  # curiosity only changes rewards
        owner, policy = getattr(policy, "wrapped_algorithm", policy), policy.policy
    return owner, policy


def _set_up_for_acting(policy: Any, sample: bool) -> None:
    policy.is_within_training_step = False
    set_deterministic(policy, not sample)
    if "IQNPolicy" in kinds(policy):
        policy.model.embed_model.register_forward_pre_hook(_fixed_quantiles)


def set_deterministic(policy: Any, deterministic: bool) -> None:
    for name in {"deterministic_eval", "_deterministic_eval"} & vars(policy).keys():
        setattr(policy, name, deterministic)


def _fixed_quantiles(module: torch.nn.Module, drawn: tuple[torch.Tensor]) -> torch.Tensor:
    """Return the midpoints of equal intervals, in the place of IQN's random fractions."""
    rows, count = drawn[0].shape
    return ((torch.arange(count) + 0.5) / count).repeat(rows, 1)


def _load_weights(parts: torch.nn.ModuleDict, file: Path, options: Options) -> Normalize | None:
    with torch.serialization.safe_globals([RunningMeanStd]):  # Tianshou's examples save it beside the weights
        loaded = torch_weights.load_file(file, options.trust)
    needed = dict(parts["policy"].state_dict())
    spare = {name: needed.pop(name) for name in list(needed) if _ONLY_TRAINS.match(name)}
    if "critic" in parts:
        needed |= parts["critic"].state_dict(prefix="critic.")
    candidates = [
        {_OWNERS.sub("", torch_weights.without_wrappers(name)): value for name, value in found.items()}
        for found in torch_weights.state_dicts(loaded)
    ]
    unused = torch_weights.assign(needed, candidates, str(file), _spellings, spare)
    used_parts = {name.partition(".")[0] for name in needed}
    torch_weights.refuse_unused([name for name in unused if name.partition(".")[0] in used_parts], str(file))
    statistics = loaded.get("obs_rms") if isinstance(loaded, Mapping) else None
    if statistics is None or options.normalizer is not None:
        return None
    where = f"obs_rms in {file.name}"
    if hasattr(statistics, "norm") and hasattr(statistics, "clip_max"):
        return from_tianshou(statistics, where)
    return from_fields(statistics, where)


def _spellings(name: str) -> list[str]:
    pairs = (*_RENAMED, *(pair[::-1] for pair in _RENAMED))
    return [name, *(new + name.removeprefix(old) for old, new in pairs if name.startswith(old))]
