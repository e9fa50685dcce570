"""rsl_rl 1.0 to 6.x, as legged_gym, Isaac Lab and mjlab use it: a checkpoint, a runner or a policy."""

import inspect
from pathlib import Path
from typing import Any

from policyport.contract import settings as known
from policyport.environments.classes import comes_from
from policyport.files.torch_outline import torch_outline
from policyport.sources.rebuilding.source import RebuiltSource

_HEADS = ("gaussian", "heteroscedasticgaussian", "squashedgaussian", "beta", "none")
DISTRIBUTION = known.Setting(
    "distribution", "Beta", known.one_of(*_HEADS, suffix="Distribution"), "what the last layer gives"
)
STD_RANGE = known.Setting("std_range", "0.05,0.5", known.bounds, "the limits within which the std is kept")


class RslRl(RebuiltSource):
    name, framework = "an rsl_rl policy", "rsl_rl"
    settings = (
        *known.FOR_ROBOTS,
        known.OBSERVATION_GROUPS,
        known.STD_TYPE,
        known.STOCK_CLASS,
        known.UNUSED_OPTIONS,
        DISTRIBUTION,
        STD_RANGE,
    )
    checkpoints = ("*model*.pt", "checkpoints/*model*.pt")
    configs = ("params/agent.yaml", "agent.yaml", "train_cfg.yaml", "config.yaml", "config.json", "cfgs.pkl")
    config_sections = ("agent", "4")  # Hydra's, and the last of the five that Genesis pickles
    config_signs = ("policy", "actor", "student")

    def is_checkpoint(self, path: Path) -> bool:
        saved = torch_outline(path)
        names = saved.get("model_state_dict", {})  # a name that many other programs use
        is_old = names and ({"iter", "infos"} <= saved.keys() or {"std", "actor.0.bias"} <= names.keys())
        models = (*saved.get("actor_state_dict", ()), *saved.get("student_state_dict", ()))
        return bool(is_old) or any("mlp." in str(name) for name in models)

    def is_live(self, thing: Any) -> bool:
        policy = thing.__self__ if getattr(thing, "__name__", "") == "act_inference" else thing
        is_model = comes_from(policy, "rsl_rl") and hasattr(policy, "get_latent")
        return is_model or hasattr(policy, "act_inference") or runner_of(thing) is not None


def runner_of(thing: Any) -> Any:
    """Find the runner that `thing` is, or whose normalising inference function it is."""
    owner = inspect.getclosurevars(thing).nonlocals.get("self") if inspect.isfunction(thing) else thing
    return owner if hasattr(owner, "get_inference_policy") and hasattr(owner, "alg") else None
