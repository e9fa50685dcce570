"""RLlib: checkpoints and live objects of both API stacks. No Ray cluster is started."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from policyport.contract.errors import InputError, calling_user_code
from policyport.contract.settings import ADD_ACTION_START, AGENT, Setting, flag, text
from policyport.environments.classes import comes_from, kinds
from policyport.extras import require
from policyport.sources.base import LoadedPolicy, Options, Source
from policyport.sources.rllib import checkpoint

T = TypeVar("T")
MODULE = Setting("module", "default_policy", text, "the module to export")
NORMALIZE_ACTIONS = Setting(
    "normalize_actions", "false", flag, "whether actions are mapped from [-1, 1] to their bounds"
)
CLIP_ACTIONS = Setting(
    "clip_actions", "true", flag, "whether actions that are not mapped so are clipped to their bounds"
)


class RLlib(Source):
    name = "an RLlib policy"
    settings = (MODULE, AGENT, NORMALIZE_ACTIONS, CLIP_ACTIONS, ADD_ACTION_START)

    def match(self, thing: Any) -> bool:
        if isinstance(thing, Path):
            return checkpoint.match(thing)
        acts = bool(kinds(thing) & {"Algorithm", "EnvRunner", "RLModule", "Policy"})
        return acts and comes_from(thing, "ray")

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


def choose(found: Mapping[str, T], options: Options) -> T:
    where = "The run holds one for each policy that it trained."
    return found[options.facts.choose(MODULE, list(found), where)]


def refuse_settings(options: Options, *names: str) -> None:
    if given := [name for name in names if name in options.settings]:
        raise InputError(f"--set {given[0]} does not apply: this policy's own data settles it. Leave it out.")
