"""A private LeRobot policy with its two processors, built by LeRobot's own classes."""

import copy
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from lerobot.policies.factory import get_policy_class

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.findings import Finding, note
from policyport.extras import require
from policyport.frontends.pytorch.copies import check_finite, private_copy, require_within_limit
from policyport.sources import torch_weights
from policyport.sources.base import Options
from policyport.sources.lerobot import folder
from policyport.sources.lerobot.config import read_config
from policyport.sources.lerobot.options import CHANGED_DEFAULTS
from policyport.sources.lerobot.processors import Processors, from_files, from_live
from policyport.sources.lerobot.statistics import OLD_STATISTICS, complete

_WITH_PROCESSORS = (
    "Pass the tuple (policy, preprocessor, postprocessor), or as config= the folder that holds those two."
)


@dataclass(frozen=True)
class Whole:
    policy: Any
    processors: Processors
    findings: list[Finding] = field(default_factory=list)


def load_policy(thing: Any, options: Options) -> Whole:
    if isinstance(thing, Path):
        options.refuse(["config"], "is for a live LeRobot policy, since a folder has its own. Leave it out.")
        return _from_folder(thing, options)
    live, *pipelines = thing if isinstance(thing, (tuple, list)) else (thing,)
    folder.require_known_type(live.config.type, "The source")
    for changed in CHANGED_DEFAULTS:
        changed.refuse_if_given(options.settings)
    policy = private_copy(live).float().requires_grad_(False)
    policy.config.device = "cpu"
    check_finite(policy)
    weights: torch_weights.Weights
    if pipelines:
        options.refuse(["config"], "does not go with processors that are passed as well. Leave it out.")
        if len(pipelines) != 2:
            raise InputError(f"The source holds {len(pipelines) + 1} objects. {_WITH_PROCESSORS}")
        processors, saved, weights = from_live(*copy.deepcopy(pipelines, {id(live): policy})), None, {}
    else:
        saved, weights = _saved_with(policy, options.config)
        processors = from_files(saved, policy.config, options.trust)
    return Whole(policy, processors, complete(processors, policy.config, saved, weights, options))


def _from_folder(path: Path, options: Options) -> Whole:
    saved = folder.find(path) or path
    config, weights = read_config(saved, options.facts), _read_weights(saved)
    if config.type == "diffusion":
        require("diffusers", "lerobot")
    processors = from_files(saved, config, options.trust)
    findings = [*complete(processors, config, saved, weights, options), *_which_weights(path, saved)]
    build, origin = get_policy_class(config.type), str(folder.weight_files(saved)[0])
    with as_input_error(f"LeRobot cannot build the policy of {saved / folder.CONFIG_FILE}", "Correct that."):
        with torch.device("meta"):  # so that sizes which the weights do not bear out take no memory
            _assign(build(copy.deepcopy(config)), weights, origin)
        policy = build(config).eval().requires_grad_(False)
    _assign(policy, weights, origin)
    check_finite(policy)
    return Whole(policy, processors, findings)


def _which_weights(given: Path, saved: Path) -> list[Finding]:
    if saved not in (given, given.parent):
        return [note("checkpoint-chosen", f"Took the checkpoint {saved.resolve().parent.name}/{saved.name}.")]
    if saved.name == folder.SAVED and folder.is_saved_policy(saved.with_name(folder.AVERAGED)):
        text = f"These are the last weights of training. LeRobot evaluated those in {folder.AVERAGED}."
        return [note("averaged-weights-beside", text)]
    return []


def _read_weights(saved: Path) -> torch_weights.Weights:
    shards = (torch_weights.load_file(file, trust=False) for file in folder.weight_files(saved))
    return {torch_weights.without_wrappers(name): x for shard in shards for name, x in shard.items()}


def _assign(policy: Any, weights: torch_weights.Weights, origin: str) -> None:
    """Fill every weight. LeRobot's own loader only logs those that are missing, and leaves them random."""
    require_within_limit(policy)
    unused = torch_weights.assign(policy.state_dict(), [weights], origin)
    torch_weights.refuse_unused([name for name in unused if not name.startswith(OLD_STATISTICS)], origin)


def _saved_with(policy: Any, given: Path | None) -> tuple[Path, torch_weights.Weights]:
    """Find the folder that holds the processors of a live policy, and read its weights."""
    lacks = "A LeRobot policy does not hold its normalisation, which is in its processors"
    loaded_from = policy.config.pretrained_path
    place = given or (loaded_from and _local(str(loaded_from), policy.config.pretrained_revision))
    if not (place and (saved := folder.find(place))):
        raise InputError(
            f"{lacks}{f', and {given} holds no saved policy' if given else ''}. {_WITH_PROCESSORS}"
        )
    weights = _read_weights(saved)
    own = {torch_weights.without_wrappers(name): x for name, x in policy.state_dict().items()}
    if not (
        given or all(name in weights and torch.equal(x, weights[name].to(x.dtype)) for name, x in own.items())
    ):
        raise InputError(
            f"{lacks}. It has changed since it was loaded from {saved}, and may have learned with other "
            f"statistics than those. {_WITH_PROCESSORS}"
        )
    return saved, weights


def _local(name: str, revision: str | None) -> Path:
    """Give the folder that a policy was loaded from. That of a hub id is in Hugging Face's cache."""
    with suppress(Exception):  # the caller says what is missing
        if not Path(name).exists():
            return Path(
                snapshot_download(
                    name, revision=revision, allow_patterns=list(folder.FILES), local_files_only=True
                )
            )
    return Path(name)
