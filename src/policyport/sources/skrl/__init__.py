"""skrl 1.x and 2.x, on PyTorch: a checkpoint or an agent."""

import re
from pathlib import Path
from typing import Any

from policyport.contract import settings as known
from policyport.environments.classes import comes_from
from policyport.files.torch_outline import torch_outline
from policyport.sources.rebuilding.run import LOG_STD_BOUNDS, RELEASE
from policyport.sources.rebuilding.source import RebuiltSource

ROLES = ("policy", "q_network")
_SIGNS = re.compile(r"best_agent|agent_\d|_preprocessor|_container|log_std_parameter")
_MIXINS = ("gaussian", "multivariategaussian", "deterministic", "categorical", "multicategorical")
DISTRIBUTION = known.Setting(
    "distribution", "categorical", known.one_of(*_MIXINS, suffix="Mixin"), "the mixin of the policy's model"
)
OUTPUT = known.Setting(
    "output",
    "'tanh(ACTIONS)'",
    lambda text: text.replace("Shape.", ""),
    "what the model makes of its last layer",
)
CLIP_DRAWS = known.Setting("clip_actions", "true", known.flag, "whether draws are clipped to their bounds")
CLIP_MEAN = known.Setting(
    "clip_mean_actions", "true", known.flag, "whether the mean is clipped to the action's bounds"
)
CLIP_THRESHOLD = known.Setting(
    "clip_threshold", "5", known.positive, "the limit to which the preprocessor clips observations"
)


class Skrl(RebuiltSource):
    name, framework = "a skrl agent", "skrl"
    settings = (
        *known.FOR_ROBOTS,
        known.ACTION_BRANCHES,
        known.AGENT,
        known.OBSERVATION_GROUPS,
        known.UNUSED_OPTIONS,
        CLIP_DRAWS,
        CLIP_MEAN,
        CLIP_THRESHOLD,
        LOG_STD_BOUNDS,
        DISTRIBUTION,
        RELEASE,
        OUTPUT,
    )
    checkpoints = (
        "checkpoints/*agent*.pt",
        "*agent*.pt",
        "checkpoints/best_policy.pt",
        "checkpoints/policy_[0-9]*.pt",
    )
    configs = ("params/agent.yaml", "agent.yaml", "config.yaml")
    config_sections, config_signs = ("agent",), ("models",)

    def is_checkpoint(self, path: Path) -> bool:
        saved = torch_outline(path)
        agents = [agent for agent in (saved, *saved.values()) if agent.keys() & set(ROLES)]  # one, or several
        names = str([path.stem, *map(list, agents), *(list(saved.get(role, ())) for role in ROLES)])
        if re.search(r"'(\w+_container\.0\.weight|log_std_parameter)'", str(list(saved))):
            return True  # one model alone, as store_separately saves it
        return bool(agents and _SIGNS.search(names))

    def is_live(self, thing: Any) -> bool:
        return comes_from(thing, "skrl") and hasattr(thing, "checkpoint_modules")
