"""LeRobot's ACT, Diffusion Policy and VQ-BeT: a folder from save_pretrained, a run, or a live policy."""

import sys
from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError
from policyport.contract.settings import CHUNK_STEPS, ENSEMBLE, OBSERVATION_GROUPS, UNUSED_OPTIONS
from policyport.environments.classes import comes_from, kinds
from policyport.extras import require
from policyport.sources.base import LoadedPolicy, Options, Source
from policyport.sources.lerobot import folder
from policyport.sources.lerobot.options import CHANGED_DEFAULTS, IMAGENET_STATISTICS, ITERATIONS

_SHOWN = ("type", "n_obs_steps", "chunk_size", "horizon", "n_action_steps", "noise_scheduler_type")


class LeRobot(Source):
    name = "a LeRobot policy"
    takes = ("config",)
    settings = (
        *(CHUNK_STEPS, ENSEMBLE, ITERATIONS, IMAGENET_STATISTICS, OBSERVATION_GROUPS, UNUSED_OPTIONS),
        *(field.setting for field in CHANGED_DEFAULTS),
    )

    def match(self, thing: Any) -> bool:
        # LeRobot's other policies match too, so that they are refused by name.
        if isinstance(thing, Path):
            return folder.find(thing) is not None
        policy = thing[0] if isinstance(thing, (tuple, list)) and thing else thing
        policy = getattr(policy, "_orig_mod", policy)  # beneath torch.compile
        return comes_from(policy, "lerobot") and "PreTrainedPolicy" in kinds(policy)

    def describe(self, path: Path) -> dict[str, str]:
        config = folder.read_config(folder.find(path) or path)
        observed = ", ".join(config["input_features"] or ())
        return {key: str(config[key]) for key in _SHOWN if key in config} | {"observes": observed}

    def load(self, thing: Any, options: Options) -> LoadedPolicy:
        if isinstance(thing, Path):
            folder.read_config(folder.find(thing) or thing)  # refuses another type before the slow imports
        if sys.version_info < (3, 12):
            raise InputError(
                "LeRobot needs Python 3.12 or later. In an environment of that, and in your clone of "
                'policyport, run: pip install ".[lerobot]"'
            )
        require("lerobot.policies.chunk", "lerobot")  # which older releases lack
        from policyport.sources.lerobot.loading import load_policy
        from policyport.sources.lerobot.policy import describe_policy

        return describe_policy(load_policy(thing, options), options)
