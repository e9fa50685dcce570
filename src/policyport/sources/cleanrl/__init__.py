"""CleanRL: what --save-model writes, and its live agents that have no forward pass."""

import inspect
from pathlib import Path
from typing import Any

from policyport.contract import settings
from policyport.contract.errors import InputError
from policyport.contract.settings import Setting
from policyport.environments.classes import comes_from
from policyport.extras import require
from policyport.files.torch_outline import torch_outline
from policyport.sources.base import LoadedPolicy, Options, Source

SUFFIX = ".cleanrl_model"
STRIDES = Setting("strides", "4,2,1", settings.lengths, "the stride of each convolution")
PIXEL_RANGE = Setting("pixel_range", "255", settings.positive, "what the network divides pixels by")
EPSILON = Setting("epsilon", "0.05", settings.positive, "the share of actions that are drawn at random")


class CleanRL(Source):
    name = "a CleanRL agent"
    takes = ("example", "weights")
    settings = (*settings.FOR_ROBOTS, STRIDES, PIXEL_RANGE, EPSILON)

    def match(self, thing: Any) -> bool:
        # Anyone's state dict may have CleanRL's names, so those are no sign.
        if not isinstance(thing, Path):
            return _is_agent(thing)
        outline = torch_outline(thing)
        has_arguments = "model_weights" in outline and {"exp_name", "env_id"} <= {*outline.get("args", ())}
        return has_arguments or bool(_models_at(thing))

    def describe(self, path: Path) -> dict[str, str]:
        require("torch", "torch")
        from policyport.sources.cleanrl.checkpoint import read

        return {name: str(tuple(x.shape)) for name, x in read(_only_model(path), False).by_name.items()}

    def load(self, thing: Any, options: Options) -> LoadedPolicy:
        require("torch", "torch")
        from policyport.sources.cleanrl.policy import describe_agent

        if options.example is not None or (options.weights and isinstance(thing, Path)):
            raise InputError("CleanRL takes no example=, and --weights only for a live agent. Leave it out.")
        return describe_agent(_only_model(thing) if isinstance(thing, Path) else thing, options)


def _is_agent(thing: Any) -> bool:
    """Recognise an agent. One with a forward pass, or a state, is left to the source for modules."""
    forward = getattr(thing, "forward", None) if comes_from(thing, "torch") else None
    if getattr(forward, "__name__", "") != "_forward_unimplemented":
        return False
    method = getattr(thing, "get_action" if hasattr(thing, "atoms") else "get_action_and_value", None)
    return callable(method) and list(inspect.signature(method).parameters)[1:] == ["action"]


def _models_at(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(path.glob(f"*{SUFFIX}"))
    return [path] if path.suffix == SUFFIX else []


def _only_model(path: Path) -> Path:
    if len(found := _models_at(path) or [path]) > 1:
        raise InputError(f"{path} holds several models. Pass one: {', '.join(x.name for x in found)}.")
    return found[0]
