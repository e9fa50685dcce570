"""RLlib: checkpoints and live objects of both API stacks. No Ray cluster is started."""

import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from policyport.contract.errors import calling_user_code
from policyport.contract.settings import ADD_ACTION_START, AGENT
from policyport.environments.classes import comes_from, kinds
from policyport.extras import require
from policyport.sources.base import LoadedPolicy, Options, Source
from policyport.sources.rllib import checkpoint
from policyport.sources.rllib.checkpoint import CLIP_ACTIONS, MODULE, NORMALIZE_ACTIONS, choose


class RLlib(Source):
    name = "an RLlib policy"
    settings = (MODULE, AGENT, NORMALIZE_ACTIONS, CLIP_ACTIONS, ADD_ACTION_START)

    def match(self, thing: Any) -> bool:
        if isinstance(thing, Path):
            return checkpoint.match(thing)
        return comes_from(thing, "ray") and bool(
            kinds(thing) & {"Algorithm", "EnvRunner", "RLModule", "Policy"}
        )

    def describe(self, path: Path) -> dict[str, str]:
        return checkpoint.describe(path)

    def load(self, thing: Any, options: Options) -> LoadedPolicy:
        if find_spec("tensorflow"):  # were RLlib the first to import it, eager execution would end for good
            require("tensorflow", "tf")
        require("ray.rllib", "rllib")
        require("torch", "rllib")
        from policyport.sources.rllib import modules, policies

        if isinstance(thing, Path):
            folder = choose(checkpoint.members(thing), options)
            return (policies if checkpoint.is_policy(folder) else modules).load(folder, options)
        if "RLModule" in kinds(thing):
            return modules.load_live(thing, options)
        if "Policy" in kinds(thing):
            return policies.load_live(choose({"default_policy": thing}, options), options)
        if held := getattr(getattr(thing, "env_runner", thing), "policy_map", None):
            return policies.load_live(choose({name: held[name] for name in held.keys()}, options), options)  # noqa: SIM118
        # Its parts may be in other processes, and saving is how RLlib gathers them.
        with tempfile.TemporaryDirectory() as temporary:
            with calling_user_code(f"The {type(thing).__name__} cannot be saved", "Pass its RLModule."):
                thing.save_to_path(temporary)
            return self.load(Path(temporary), replace(options, trust=True))
