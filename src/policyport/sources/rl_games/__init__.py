"""rl_games, alone or under IsaacGymEnvs and Isaac Lab: a checkpoint or a player."""

import re
import sys
from pathlib import Path
from typing import Any

from policyport.contract.settings import (
    FOR_ROBOTS,
    STD_TYPE,
    STOCK_CLASS,
    UNUSED_OPTIONS,
    Setting,
    flag,
    text,
)
from policyport.environments.classes import comes_from, kinds
from policyport.files.torch_outline import torch_outline
from policyport.sources.rebuilding.run import LOG_STD_BOUNDS, RELEASE
from policyport.sources.rebuilding.source import RebuiltSource

MU_ACTIVATION = Setting("mu_activation", "tanh", text, "the function after the layer that gives the mean")
RESCALE = Setting(
    "rescale_actions", "true", flag, "whether SAC's actions are mapped from [-1, 1] to their bounds"
)


class RlGames(RebuiltSource):
    name, framework = "an rl_games policy", "rl_games"
    settings = (
        *FOR_ROBOTS,
        MU_ACTIVATION,
        STD_TYPE,
        STOCK_CLASS,
        UNUSED_OPTIONS,
        LOG_STD_BOUNDS,
        RELEASE,
        RESCALE,
    )
    checkpoints = ("nn/*.pth", "*.pth")
    configs = ("params/agent.yaml", "config.yaml", "agent.yaml", ".hydra/config.yaml")
    config_sections, config_signs = ("params", "train.params", "agent.params"), ("network",)

    def is_checkpoint(self, path: Path) -> bool:
        entries = torch_outline(path)
        is_sac = "critic_target" in entries and "trunk.0.weight" in entries.get("actor", ())
        return is_sac or any("a2c_network." in str(name) for name in entries.get("model", ()))

    def is_live(self, thing: Any) -> bool:
        return comes_from(thing, "rl_games") and "BasePlayer" in kinds(thing)

    def rank(self, checkpoint: Path) -> tuple[bool, int]:
        """Rank by name: the best has the run's plain name, and others add their epoch or frame."""
        if count := re.search(r"(?:ep|frame)_?(\d+)", checkpoint.stem):
            return False, int(count[1])
        number = re.search(r"_(\d+)$", checkpoint.stem)
        return not checkpoint.name.startswith("last_"), int(number[1]) if number else sys.maxsize
