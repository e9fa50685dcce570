"""The old API stack: a Policy, built anew from its state."""

import copy
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.registry import ALGORITHMS, POLICIES, get_policy_class
from ray.rllib.models.catalog import MODEL_DEFAULTS
from ray.rllib.models.preprocessors import get_preprocessor
from ray.rllib.utils.serialization import space_from_dict
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.settings import AGENT
from policyport.environments.classes import kinds
from policyport.files.unpickling import NotAllowed, revive
from policyport.frontends import trees
from policyport.frontends.step import StepOutput
from policyport.sources.base import LoadedPolicy, Options
from policyport.sources.rllib import CLIP_ACTIONS, NORMALIZE_ACTIONS, checkpoint, refuse_settings
from policyport.sources.rllib.acting import Actor, describe_actor, load_weights
from policyport.sources.rllib.checkpoint import POLICY_STATE, reading
from policyport.sources.rllib.connectors import Connectors, Filter, Flattening, unknown_connector

_MODELS = ("model", "policy_model_config", "q_model_config")
_REFUSED = ("use_attention", "lstm_use_prev_action", "lstm_use_prev_reward", "custom_preprocessor", "noisy")
_FILTERS = ("MeanStdObservationFilterAgentConnector", "ConcurrentMeanStdObservationFilterAgentConnector")
_UNDERSTOOD = {
    *("ObsPreprocessorConnector", "StateBufferConnector", "ViewRequirementAgentConnector", *_FILTERS),
    *("ClipRewardAgentConnector", "ConvertToNumpyConnector", "ImmutableActionsConnector"),
    *("NormalizeActionsConnector", "ClipActionsConnector"),
}


def load(folder: Path, options: Options) -> LoadedPolicy:
    file = folder / POLICY_STATE
    with reading(file):
        try:
            state = _as_data(checkpoint.read(file), str(file), options.trust)
        except NotAllowed:
            if not options.trust:
                raise
            state = checkpoint.read_trusted(file)
    return _described(state, str(file), options)


def load_live(policy: Any, options: Options) -> LoadedPolicy:
    _check_framework(policy.framework)
    return _described(policy.get_state(), f"The {type(policy).__name__}", options)


def _check_framework(framework: Any) -> None:
    if framework != "torch":
        raise InputError(
            "This policy of RLlib is not PyTorch's. Save it as a SavedModel with its export_model, and pass "
            "that folder. Its filter and its unsquashing then remain your job."
        )


def _as_data(saved: Any, origin: str, trust: bool) -> dict[str, Any]:
    """Keep what acting needs. A config also has functions, and some connectors hold further pickles."""
    spec, config = dict(saved["policy_spec"]), dict[str, Any]()
    given = checkpoint.fields(spec.pop("config"))
    _check_framework(given.get("framework", given.get("framework_str")))
    for key, value in given.items():
        with nullcontext() if key in ("observation_filter", "exploration_config") else suppress(Exception):
            config[key] = revive(value, origin) if key not in _MODELS else None
    for key in given.keys() & _MODELS:
        config[key] = checkpoint.model_config(given[key], origin)
        # RLlib imports what these name.
        named = config[key].get("custom_model") or config[key].get("custom_action_dist")
        if named and not trust:
            fix = "If you trust where it came from, pass --trust."
            raise InputError(f"{origin} needs your own {named}. {fix}")
    connectors = {
        side: (name, [(kind, revive(x, origin) if kind in _FILTERS else None) for kind, x in parts])
        for side, (name, parts) in (saved.get("connector_configs") or {}).items()
    }
    state = revive({key: saved.get(key) for key in ("weights", "_exploration_state")}, origin)
    _check_arrays(spec := revive(spec, origin))
    return {**state, "policy_spec": {**spec, "config": config}, "connector_configs": connectors}


def _check_arrays(spec: dict[str, Any]) -> None:
    """Decode each array of the spaces first, so that RLlib's decoder meets no pickle."""
    for path, value in trees.leaves(spec).items():
        if path[-1] in ("low", "high", "nvec"):
            checkpoint.array(str(value))


def _described(state: dict[str, Any], origin: str, options: Options) -> LoadedPolicy:
    refuse_settings(options, AGENT.name, NORMALIZE_ACTIONS.name, CLIP_ACTIONS.name)
    with reading(origin):
        spec = state["policy_spec"]
        config, epsilon = _config(spec, state.get("_exploration_state") or {}, options)
        observations, actions = (space_from_dict(spec[key]) for key in ("observation_space", "action_space"))
        connectors = _connectors(state.get("connector_configs") or {}, config, observations, actions)
        kind = spec["policy_class"]
        if isinstance(kind, str) and kind not in POLICIES:
            raise InputError(
                f"{origin} is a {kind}, which the installed RLlib lacks. Use the one that saved it."
            )
    fix = "If it has a custom model, register that, load the policy in RLlib, and pass the live object."
    with as_input_error(f"{origin} cannot be built by the installed RLlib", fix):
        policy = (get_policy_class(kind) if isinstance(kind, str) else kind)(observations, actions, config)
    with reading(origin):
        load_weights(policy.model, state["weights"], origin)
    name, start = type(policy).__name__, dict(enumerate(policy.get_initial_state()))
    actor = _Policy(policy.model.eval(), name, start, options.request.wanted, epsilon, policy)
    return describe_actor(actor, connectors, options)


def _config(spec: Any, exploration: Any, options: Options) -> tuple[dict[str, Any], float | None]:
    """Set a config up for acting on the CPU, and return it with the epsilon of Q-learning."""
    algorithm = POLICIES.get(spec["policy_class"], "").partition(".")[0].upper()
    defaults = ALGORITHMS[algorithm]()[1] if algorithm else AlgorithmConfig()  # for what later releases added
    config = defaults.to_dict() | dict(spec["config"])
    config |= {key: copy.deepcopy(config[key]) for key in config.keys() & _MODELS}
    config["model"] = MODEL_DEFAULTS | config["model"]
    parts = (config, config["model"], config.get("policy_model_config") or {})
    if name := next((name for name in _REFUSED for part in parts if part.get(name)), None):
        raise InputError(f"A policy of the old API stack with {name} cannot be exported. Train without it.")
    kind = config["exploration_config"].get("type", "StochasticSampling")
    kind = str(getattr(kind, "__name__", kind)).rpartition(".")[2]
    if options.request.sample and kind not in ("StochasticSampling", "EpsilonGreedy"):
        raise InputError(f"Exploring by {kind} is not built in. Leave out --sample.")
    epsilon = float(exploration["cur_epsilon"]) if kind == "EpsilonGreedy" else None
    explores = {"type": "EpsilonGreedy", "initial_epsilon": epsilon, "final_epsilon": epsilon}
    config["exploration_config"] = {"type": "StochasticSampling"} if epsilon is None else explores
    config.update(callbacks=None, num_gpus=0, worker_index=0, _fake_gpus=False)
    config.update(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    return config, epsilon


def _connectors(saved: Any, config: dict[str, Any], observations: Any, actions: Any) -> Connectors:
    """Read the saved connectors. A policy that no worker holds has none, and then its config decides."""
    found = {kind: state for _, parts in saved.values() for kind, state in parts}
    if unknown := sorted(found.keys() - _UNDERSTOOD):
        raise unknown_connector(unknown[0])
    observing: list[Flattening | Filter] = []
    if hasattr(observations, "original_space"):
        observations, observing = observations.original_space, [Flattening()]
    if observing or "ObsPreprocessorConnector" in found:
        _check_preprocessors(observations)
    if filters := [found[name] for name in _FILTERS if name in found]:
        observing += [Filter(x["running_stats"], x["demean"], x["destd"], x["clip"]) for x in filters]
    elif config["observation_filter"] != "NoFilter":
        observing.append(Filter())
    fitting = {"normalize_actions": "NormalizeActionsConnector", "clip_actions": "ClipActionsConnector"}
    normalizes, clips = (x in found if "action" in saved else bool(config[key]) for key, x in fitting.items())
    return Connectors(observations, actions, observing, normalizes, clips)


def _check_preprocessors(space: Any) -> None:
    if "Dict" in kinds(space) and list(space.spaces) != sorted(space.spaces):
        raise InputError(
            "The keys of this Dict space are not sorted, so the order in which the old API stack joined them "
            "depended on the environment. Train with sorted keys."
        )
    if (name := get_preprocessor(space).__name__) in ("AtariRamPreprocessor", "GenericPixelPreprocessor"):
        raise unknown_connector(f"ObsPreprocessorConnector with {name}")
    for part in (trees.children(getattr(space, "spaces", ())) or {}).values():
        _check_preprocessors(part)


@dataclass(frozen=True)
class _Policy(Actor):
    policy: Any

    def step(self, network: Any, observation: Any, state: Any, sample: bool) -> StepOutput:
        scores, kind, next_state = self._forward(network, observation, list(state.values()))
        distribution = kind(scores, network)
        action = distribution.sample() if sample else distribution.deterministic_sample()
        return self._output(network, distribution, action, next_state)

    def act(self, observation: Any, state: Any, sample: bool) -> StepOutput:
        held = list(state.values())
        _, kind, _ = self._forward(self.network, *convert_to_torch_tensor((observation, held)))
        row, held = trees.map_arrays(lambda x: x[0], (observation, held))
        action, after, extra = self.policy.compute_single_action(row, held or None, explore=sample)
        results = trees.map_arrays(lambda x: np.array(x)[None], (action, after, extra["action_dist_inputs"]))
        action, next_state, scores = convert_to_torch_tensor(results)
        return self._output(self.network, kind(scores, self.network), action, next_state)

    def _forward(self, model: Any, observation: Any, state: list[Any]) -> tuple[Any, Any, list[Any]]:
        policy, batch = self.policy, {"obs": observation}
        lengths = torch.ones(state[0].shape[0], dtype=torch.long) if state else None
        given = {"state_batches": state, "seq_lens": lengths, "explore": False, "is_training": False}
        if "TorchPolicy" in kinds(policy) and policy.action_distribution_fn:  # DQN and SAC
            return policy.action_distribution_fn(policy, model, input_dict=batch, **given)
        scores, next_state = model(batch, state, lengths)
        return scores, policy.dist_class, next_state

    def _output(self, model: Any, distribution: Any, action: Any, state: list[Any]) -> StepOutput:
        if "DQNTorchPolicy" in kinds(self.policy) and self.epsilon is not None:
            temperature = self.policy.config["categorical_distribution_temperature"]
            found = {"q_values": distribution.inputs * temperature}
        else:
            found = self.outputs(distribution, action)
        if "value" in self.wanted and "ValueNetworkMixin" in kinds(self.policy):
            found["value"] = model.value_function()
        return StepOutput(action, dict(enumerate(state)), **found)
