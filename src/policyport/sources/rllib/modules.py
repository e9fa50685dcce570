"""The new API stack: an RLModule."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from ray.rllib.connectors.module_to_env import GetActions
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from policyport.contract.errors import InputError
from policyport.contract.findings import note
from policyport.environments.classes import kinds
from policyport.files.unpickling import NotAllowed, revive
from policyport.frontends import trees
from policyport.frontends.pytorch.copies import private_copy
from policyport.frontends.step import StepOutput
from policyport.sources.base import LoadedPolicy, Options
from policyport.sources.rllib import checkpoint, choose
from policyport.sources.rllib.acting import Actor, describe_actor, load_weights
from policyport.sources.rllib.checkpoint import CONSTRUCTOR, MODULE_STATE, read, reading
from policyport.sources.rllib.pipelines import read_connectors

# In earlier releases the names of these modules had no "Default", and DQN's had "Rainbow".
_OWN_CLASS = re.compile(
    r"ray\.rllib\.algorithms\.[\w.]+\.(?:Default)?(PPO|APPO|DQN|SAC|BC|CQL|IQL|TQC)"
    r"(?:Rainbow)?(TorchRLModule|Catalog)"
)
_TARGET_NETWORKS: tuple[str, ...] = ("target_", "_target_", "_old_")
_CRITICS = ("qf.", "qf_")
_LONG_AFTER_TRAINING = 10**15  # in steps, at which a schedule has its last value
_NO_TANH = "When it does not explore, RLlib takes this policy's mean without the tanh that training applied."
_HAS_TANH = "This export draws, and so has the tanh even without noise."


def load(folder: Path, options: Options) -> LoadedPolicy:
    if (folder.parent / CONSTRUCTOR).is_file() and (folder.parent / MODULE_STATE).is_file():
        with reading(folder.parent):
            _check_container(read(folder.parent / CONSTRUCTOR)["class"].name)
    weights_file, file = checkpoint.weights_of(folder), folder / CONSTRUCTOR
    weights = read(weights_file)
    with reading(folder):
        try:
            module = _built(read(file), str(file))
        except NotAllowed:
            if not options.trust:
                raise
            saved = checkpoint.read_trusted(file)
            module = saved["class"](*saved["ctor_args_and_kwargs"][0], **saved["ctor_args_and_kwargs"][1])
        origin = str(weights_file)
        weights, spare = revive(weights, origin), _TARGET_NETWORKS
        if type(module).__name__ == "DefaultSACTorchRLModule":  # whose critics differ between releases
            weights = {name: x for name, x in weights.items() if not name.startswith(_CRITICS)}
            spare += _CRITICS
        load_weights(module, weights, origin, spare)
    return _described(module.eval(), folder.name, checkpoint.top_of(folder), options)


def load_live(module: Any, options: Options) -> LoadedPolicy:
    found = {"default_policy": module}
    if "MultiRLModule" in kinds(module):
        _check_container(f"{type(module).__module__}.{type(module).__name__}")
        found = {str(name): part for name, part in module.items()}
    return _described(private_copy(choose(found, options).unwrapped()), "", None, options)


def _check_container(name: str) -> None:
    if not name.startswith("ray.rllib.core."):
        raise InputError(
            "These modules are held by a MultiRLModule of your own, which may change how they act. "
            "Wrap what one agent needs in a single RLModule, and pass that."
        )


def _built(saved: Any, origin: str) -> Any:
    arguments, keywords = saved["ctor_args_and_kwargs"]
    if arguments and getattr(arguments[0], "name", "").endswith(".RLModuleConfig"):
        keywords, arguments = _as_keywords(arguments[0]), arguments[1:]
    keywords = dict(keywords)
    config, catalog = keywords.pop("model_config"), keywords.pop("catalog_class", None)
    return _class(saved["class"], origin)(
        *revive(arguments, origin),
        **revive(keywords, origin),
        model_config=checkpoint.model_config(config, origin),
        catalog_class=catalog and _class(catalog, origin),
    )


def _as_keywords(config: Any) -> dict[str, Any]:
    """Restate the one RLModuleConfig that earlier releases built a module from."""
    keywords = checkpoint.fields(config)
    earlier = checkpoint.fields(keywords.pop("model_config_dict"))
    renamed = {key.replace("post_fcnet_", "head_fcnet_"): x for key, x in earlier.items()}
    return keywords | {"model_config": {"log_std_clip_param": math.inf, **renamed}}  # they had no such clip


def _class(saved: Any, origin: str) -> Any:
    if not (found := _OWN_CLASS.fullmatch(saved.name)):
        return revive(saved, origin)
    name, package = found[1], f"ray.rllib.algorithms.{found[1].lower()}"
    if found[2] == "Catalog":
        return resolve_name(f"{package}.{name.lower()}_catalog:{name}Catalog")
    return resolve_name(f"{package}.torch.default_{name.lower()}_torch_rl_module:Default{name}TorchRLModule")


def _described(module: Any, module_id: str, top: Path | None, options: Options) -> LoadedPolicy:
    if "DreamerV3RLModule" in kinds(module):
        raise InputError("DreamerV3 cannot be exported: it draws its latent state at random at every step.")
    epsilon = None
    if hasattr(module, "epsilon_schedule"):
        module.epsilon_schedule.update(_LONG_AFTER_TRAINING)
        epsilon = float(module.epsilon_schedule.get_current_value())
    request, forgets = options.request, _forgets_tanh(module.action_dist_cls)
    name, start = type(module).__name__, module.get_initial_state()
    actor = _Module(module, name, start, request.wanted, epsilon, forgets and request.sample)
    loaded = describe_actor(actor, read_connectors(top, module, module_id, options), options)
    text = f"{_NO_TANH} {_HAS_TANH if request.sample else 'So does the export.'}"
    return replace(loaded, findings=[note("mean-without-tanh", text)]) if forgets else loaded


def _forgets_tanh(kind: Any) -> bool:
    is_squashed = getattr(kind, "__name__", "") == "TorchSquashedGaussian"
    return is_squashed and bool(kind.from_logits(torch.full((1, 2), 2.0)).to_deterministic().sample() > 1)


@dataclass(frozen=True)
class _Module(Actor):
    squashes_mean: bool  # an export that draws is compared, at zero noise, with the draw that has none

    def step(self, network: Any, observation: Any, state: Any, sample: bool) -> StepOutput:
        batch = self._batch(observation, state)
        names = [f"{x}forward_{'exploration' if sample else 'inference'}" for x in ("", "_")]
        # Unless they are overridden, these only turn gradients off, which --train needs.
        is_plain = all(getattr(type(network), name) is getattr(TorchRLModule, name) for name in names)
        result = getattr(network, "_forward" if is_plain else names[0])(dict(batch))
        return self._output(network, batch, result, sample)

    def act(self, observation: Any, state: Any, sample: bool) -> StepOutput:
        module, batch = self.network, self._batch(*convert_to_torch_tensor((observation, state)))
        if sample:
            result = module.forward_exploration(dict(batch), t=_LONG_AFTER_TRAINING)
        else:
            result = module.forward_inference(dict(batch))
        result = GetActions()(rl_module=module, batch=result, episodes=[SingleAgentEpisode()], explore=sample)
        return self._output(module, batch, result, sample)

    def _batch(self, observation: Any, state: Any) -> dict[str, Any]:
        if not state:
            return {"obs": observation}
        return {"obs": trees.map_arrays(lambda x: x.unsqueeze(1), observation), "state_in": state}

    def _output(self, module: Any, batch: dict[str, Any], result: Any, sample: bool) -> StepOutput:
        def without_time(tree: Any) -> Any:
            return trees.map_arrays(lambda x: x[:, 0], tree) if "state_in" in batch else tree

        action, found = without_time(result.get("actions")), {}
        if "action_dist_inputs" in result:
            kind = module.get_exploration_action_dist_cls if sample else module.get_inference_action_dist_cls
            distribution = kind().from_logits(without_time(result["action_dist_inputs"]))
            if self.squashes_mean and not sample:
                action = distribution._squash(distribution.loc)
            elif action is None:
                action = (distribution if sample else distribution.to_deterministic()).sample()
            found = self.outputs(distribution, action)
        elif self.epsilon is not None:
            found["q_values"] = without_time(module.compute_q_values(dict(batch))["qf_preds"])
        if action is None:
            raise InputError(f"{self.name} must return `actions` or `action_dist_inputs`. Make it do so.")
        if "value" in self.wanted and hasattr(module, "compute_values") and not module.inference_only:
            found["value"] = without_time(module.compute_values(dict(batch)))
        return StepOutput(action, result.get("state_out", {}), **found)
