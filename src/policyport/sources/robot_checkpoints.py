"""The robot frameworks, whose checkpoints also serve as --normalizer and --weights for a user's module."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from policyport.contract.errors import InputError
from policyport.contract.settings import Setting
from policyport.extras import require
from policyport.files.torch_outline import torch_outline
from policyport.sources.base import Options
from policyport.sources.brax import OBSERVATION_KEY, Brax
from policyport.sources.rl_games import RlGames
from policyport.sources.rsl_rl import RslRl
from policyport.sources.skrl import CLIP_THRESHOLD, Skrl
from policyport.steps.normalizer_files import by_formula
from policyport.steps.observations import Normalize

if TYPE_CHECKING:
    from policyport.sources.rebuilding.saved import SavedPolicy

ROBOT_SOURCES = (RslRl(), Skrl(), RlGames(), Brax())
FOR_SAVED_NORMALIZERS: tuple[Setting[Any], ...] = (CLIP_THRESHOLD, OBSERVATION_KEY)


def saved_policy(path: Path, options: Options) -> SavedPolicy | None:
    """Read `path`, if it is a checkpoint or a run folder of one of these frameworks."""
    source = next((source for source in ROBOT_SOURCES if source.match(path)), None)
    return source.read(source.open(path, options)) if source else None


def saved_normalizer(path: Path, options: Options) -> Normalize | None:
    """Read the normaliser in such a checkpoint, or its state dict by itself. Other files give None."""
    if not (torch_outline(path) or Brax().match(path) or path.is_dir()):
        return None
    require("torch", "torch")
    from policyport.sources.rebuilding.normalizers import read_statistics
    from policyport.sources.rebuilding.tensors import SavedTensors

    if saved := saved_policy(path, Options(trust=options.trust, facts=options.facts, is_normalizer=True)):
        statistics = saved.statistics
    else:
        statistics = read_statistics(SavedTensors.load(path, options.trust))
    if statistics is None:
        raise InputError(
            f"{path} holds no normaliser that rsl_rl, skrl, rl_games or Brax uses. If the policy was "
            "trained without one, leave out --normalizer. Else pass its statistics as .npz or .json."
        )
    return by_formula({(): statistics}, path.name)
