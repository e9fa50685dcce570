"""Reading the connectors of the new API stack, which are saved apart from the modules."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.settings import AGENT, YES_OR_NO
from policyport.contract.spaces import Box, leaves
from policyport.environments.spaces import read_space
from policyport.files.pickles import Inert
from policyport.files.unpickling import revive
from policyport.sources.base import Options
from policyport.sources.rllib import CLIP_ACTIONS, NORMALIZE_ACTIONS, refuse_settings
from policyport.sources.rllib.checkpoint import CONSTRUCTOR, fields, read, reading
from policyport.sources.rllib.connectors import Connectors, Filter, Flattening, unknown_connector
from policyport.steps.normalizer_choice import Evidence

_INWARD, _OUTWARD = "env_to_module_connector", "module_to_env_connector"
_BATCHING = "AddObservationsFromEpisodesToBatch"  # what changes an episode after this is not seen
_ONLY_MOVE_DATA = {
    *(_BATCHING, "AddTimeDimToBatchAndZeroPad", "AddStatesFromEpisodesToBatch", "AgentToModuleMapping"),
    *("BatchIndividualItems", "NumpyToTensor", "GetActions", "TensorToNumpy", "UnBatchToIndividualItems"),
    *("ModuleToAgentUnmapping", "RemoveSingleTsTimeRankFromBatch", "ListifyDataForVectorEnv"),
}
_ALONE = (
    "This RLModule comes without its connectors. See whether the config's `env_to_module_connector` had a "
    "MeanStdFilter, or pass the Algorithm or its whole checkpoint."
)


def read_connectors(top: Path | None, module: Any, module_id: str, options: Options) -> Connectors:
    """Read a module's connectors from `top`, the checkpoint that it was found in."""
    places = [top / name for name in ("env_runner", "", "eval_env_runner")] if top else []
    runner = next((x for x in places if (x / _INWARD).exists() or (x / _OUTWARD).exists()), None)
    with reading(runner or top or "The config"):
        config = {} if runner or not top else _algorithm_config(top)
        if runner or config:
            refuse_settings(options, NORMALIZE_ACTIONS.name, CLIP_ACTIONS.name)
        if runner:
            return _from_pipelines(runner, module, module_id, options)
        refuse_settings(options, AGENT.name)
        if config.get("_env_to_module_connector") or config.get("_module_to_env_connector"):
            raise InputError(
                f"{top} was trained with connectors of its own, but they were not saved. Pass a checkpoint "
                "with its env_runner folder. To do their work yourself, pass the live RLModule."
            )
    spaces = module.observation_space, module.action_space
    if config:
        normalizes = config["normalize_actions"]
        return Connectors(*spaces, (), normalizes, config["clip_actions"] and not normalizes)
    evidence = Evidence(is_live=not module_id, where=_ALONE)
    return Connectors(*spaces, (), *_action_fitting(module, options), evidence)


def _action_fitting(module: Any, options: Options) -> tuple[bool, bool]:
    """Settle whether a lone module's actions are mapped to their bounds, and whether they are clipped."""
    boxes = (x for x in leaves(read_space(module.action_space)).values() if isinstance(x, Box))
    if not any(np.isfinite([box.low, box.high]).any() for box in boxes):
        return False, False
    facts = options.facts
    where = "It is an argument of the config's `environment()`, which a module does not keep."
    normalizes = facts.settle(NORMALIZE_ACTIONS, where, "true", YES_OR_NO)
    if normalizes and NORMALIZE_ACTIONS.name not in facts.open:
        return True, False
    return normalizes, facts.settle(CLIP_ACTIONS, where, "false", YES_OR_NO) and not normalizes


def _algorithm_config(top: Path) -> dict[str, Any]:
    if not (top / "learner_group").is_dir() or not (top / CONSTRUCTOR).is_file():
        return {}
    arguments, keywords = read(top / CONSTRUCTOR)["ctor_args_and_kwargs"]
    return fields(arguments[0] if arguments else keywords["config"])


def _pipeline(folder: Path) -> tuple[Any, list[tuple[str, dict[str, Any]]]]:
    """Give a pipeline's two spaces, and the name and keywords of each connector."""
    spaces, keywords = read(folder / CONSTRUCTOR)["ctor_args_and_kwargs"]
    return spaces, [(_name(kind), given) for kind, _, given in keywords["connectors"]]


def _name(kind: Inert) -> str:
    if kind.arguments:  # a class from the training script, stored by its code
        return f"{kind.arguments[1]} of your own"
    return kind.name.rpartition(".")[2] if kind.name.startswith("ray.rllib.connectors.") else kind.name


def _from_pipelines(runner: Path, module: Any, module_id: str, options: Options) -> Connectors:
    (spaces, inward), (_, outward) = _pipeline(runner / _INWARD), _pipeline(runner / _OUTWARD)
    observations, actions = revive(spaces, str(runner / _INWARD))
    names, agent = [name for name, _ in inward], None
    if "AgentToModuleMapping" in names:
        agent = _agent(observations, actions, module, module_id, names, options)
        observations, actions = observations[agent], actions[agent]
    else:
        refuse_settings(options, AGENT.name)
    normalizes, clips = False, False
    for name, given in outward:
        if name == "NormalizeAndClipActions":
            # Each of these starts again from the module's own action, and so the last that acts counts.
            if given["normalize_actions"] or given["clip_actions"]:
                normalizes, clips = bool(given["normalize_actions"]), not given["normalize_actions"]
        elif name not in _ONLY_MOVE_DATA:
            raise unknown_connector(name)
    observing = list(_observing(runner / _INWARD, inward, agent))
    return Connectors(observations, actions, observing, normalizes, clips)


def _observing(folder: Path, connectors: list[Any], agent: Any) -> Iterator[Flattening | Filter]:
    seen: set[str] = set()
    for name, given in connectors:
        is_in_time = not seen & {_BATCHING, name}
        if name == "FlattenObservations" and is_in_time:
            if agent is None or given.get("agent_ids") is None or agent in given["agent_ids"]:
                yield Flattening(given.get("keys_to_remove") or ())
        elif name == "MeanStdFilter" and is_in_time:
            saved = revive(read(folder / name / "state.pkl"), str(folder / name))[agent]
            keys = ("running_stats", "de_mean_to_zero", "de_std_to_one", "clip_by_value")
            yield Filter(*(saved[key] for key in keys))
        elif name not in _ONLY_MOVE_DATA:
            raise unknown_connector(f"{name}, at its place in the pipeline," if not is_in_time else name)
        seen.add(name)


def _agent(
    observations: Any, actions: Any, module: Any, module_id: str, names: list[str], options: Options
) -> Any:
    """Choose the agent whose connectors apply. Only code, which is not run, says which a module serves."""
    agents = {str(agent): agent for agent in observations.spaces}
    fitting = {name: x for name, x in agents.items() if actions[x] == module.action_space} or agents
    has_filter = "MeanStdFilter" in names
    if not has_filter and "FlattenObservations" not in names:
        same = {name: x for name, x in fitting.items() if observations[x] == module.observation_space}
        fitting = same or fitting
    first = next(iter(fitting.values()))
    are_alike = all(space[x] == space[first] for x in fitting.values() for space in (observations, actions))
    if AGENT.name not in options.settings and (len(fitting) == 1 or (are_alike and not has_filter)):
        return first
    where = (
        f"Each agent has its own {'MeanStdFilter' if has_filter else 'spaces'}, and your `policy_mapping_fn` "
        f"says which one the module {module_id} acts for."
    )
    names = list(fitting | agents)  # the first stands in while the fact is open
    return agents[options.facts.choose(AGENT, names, where, module_id if module_id in fitting else None)]
