"""Stable-Baselines3 and sb3-contrib: a live model, or what its `save` wrote."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from policyport.contract.settings import ADD_ACTION_START
from policyport.environments.classes import comes_from
from policyport.extras import require
from policyport.sources.base import LoadedPolicy, Options, Source, TrainedIn
from policyport.sources.sb3.checkpoint import Checkpoint, find_checkpoint
from policyport.sources.sb3.policy_file import is_policy_file, policy_file_agent
from policyport.sources.sb3.run_folder import normalizer_candidates, read_zoo_run


class StableBaselines3(Source):
    name = "a Stable-Baselines3 model"
    settings = (ADD_ACTION_START,)

    def match(self, thing: Any) -> bool:
        if isinstance(thing, Path):
            return find_checkpoint(thing) is not None or is_policy_file(thing)
        return comes_from(thing, "stable_baselines3") and hasattr(thing, "predict")

    def describe(self, path: Path) -> dict[str, str]:
        if is_policy_file(path):
            return {"holds": "a policy from model.policy.save, with its spaces and settings"}
        checkpoint = Checkpoint.open(path)
        found = ", ".join(map(str, normalizer_candidates(checkpoint.path))) or "none found"
        if found == "none found" and checkpoint.record.was_normalized:
            found += ", but it was trained under VecNormalize"
        return {**checkpoint.facts(), "normaliser": found}

    def trained_in(self, thing: Any, trust: bool) -> TrainedIn:
        if not isinstance(thing, Path):
            return TrainedIn(thing.get_env() if hasattr(thing, "get_env") else None)
        path, _ = find_checkpoint(thing) or (thing, "")
        run = read_zoo_run(path)

        def wrap(env: Any, classes: Mapping[str, type]) -> Any:
            require("stable_baselines3", "sb3")
            from policyport.sources.sb3.zoo_wrappers import zoo_environment

            return zoo_environment(run, env, trust, classes)

        return TrainedIn(wrappers=run.wrappers, wrap=wrap if run.wrappers or run.frames > 1 else None)

    def load(self, thing: Any, options: Options) -> LoadedPolicy:
        is_zip = isinstance(thing, Path) and not is_policy_file(thing)
        checkpoint = Checkpoint.open(thing) if is_zip else None
        require("torch", "sb3")
        require("stable_baselines3", "sb3")
        from policyport.sources.sb3.agent import live_agent
        from policyport.sources.sb3.policy import describe_agent
        from policyport.sources.sb3.rebuild import rebuilt_agent

        if checkpoint:
            return describe_agent(rebuilt_agent(checkpoint, options), options)
        return describe_agent(
            policy_file_agent(thing, options) if isinstance(thing, Path) else live_agent(thing), options
        )
