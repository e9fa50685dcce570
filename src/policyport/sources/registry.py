"""Finding the source that a user's checkpoint or object belongs to."""

import inspect
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError
from policyport.contract.settings import FOR_CONTROLLERS, FOR_EVERY_POLICY, KEYWORD_FACTS, refuse_unknown
from policyport.environments.torchrl import transforms_of
from policyport.files.reading import PathLike, as_path, check_file
from policyport.sources import hub, torch_file
from policyport.sources.base import LoadedGraph, LoadedPolicy, Options, Source
from policyport.sources.cleanrl import CleanRL
from policyport.sources.d3rlpy import D3rlpy
from policyport.sources.decision_transformer import DecisionTransformer
from policyport.sources.exported_program import ExportedProgram
from policyport.sources.exported_run import exported_file, load_within_run
from policyport.sources.foreign import refuse_by_suffix, refuse_foreign, refuse_other_jax
from policyport.sources.jax_function import JaxFunction
from policyport.sources.lerobot import LeRobot
from policyport.sources.module import Module
from policyport.sources.onnx_file import OnnxFile
from policyport.sources.rllib import RLlib
from policyport.sources.robot_checkpoints import FOR_SAVED_NORMALIZERS, ROBOT_SOURCES, saved_normalizer
from policyport.sources.sb3 import StableBaselines3
from policyport.sources.tensorflow import TensorFlow
from policyport.sources.tf_agents import TfAgents
from policyport.sources.tianshou import Tianshou
from policyport.sources.torch_function import TorchFunction
from policyport.sources.torchrl import TorchRL
from policyport.sources.torchscript import TorchScript
from policyport.sources.user_code import load_object, names_code

# The first that matches takes a thing, so the general ones come last.
SOURCES: list[Source] = [
    StableBaselines3(),
    Tianshou(),
    RLlib(),
    D3rlpy(),
    TorchRL(),
    ExportedProgram(),
    TorchScript(),
    LeRobot(),
    DecisionTransformer(),
    TfAgents(),
    TensorFlow(),
    *ROBOT_SOURCES,
    CleanRL(),
    Module(),
    OnnxFile(),
    JaxFunction(),
]
_PARTICULAR = {"weights", "config", "example", "example_state", "task", *KEYWORD_FACTS}  # to some sources
_log = logging.getLogger(__name__)


def load(thing: Any, options: Options) -> LoadedPolicy | LoadedGraph:
    """Load a live object, or a path that `locate` gave."""
    if (source := source_for(thing)) is None:
        return load(*torch_file.unpickle(thing, options))
    # A module that the user tells how to call, or gives a head, is taken as the plain module that it is.
    if {"head", "example", "example_state"} & {*options.given} and source in ROBOT_SOURCES:
        source = Module() if Module().match(thing) else source
    settings = [*FOR_EVERY_POLICY, *source.settings, *(FOR_CONTROLLERS if options.controller else ())]
    if isinstance(options.normalizer, Path) and (saved := saved_normalizer(options.normalizer, options)):
        options, settings = replace(options, normalizer=saved), [*settings, *FOR_SAVED_NORMALIZERS]
    if options.env and transforms_of(options.env.torchrl) and not isinstance(source, TorchRL):
        raise InputError(
            f"A TransformedEnv's transforms are built in only for a TensorDictModule, not {source.name}. "
            "Wrap the network in one, or pass another environment."
        )
    _log.debug("The source is %s", source.name)
    # An option that would be ignored in silence is a mistake.
    does_not_apply = f"does not apply to {source.name}. Leave it out."
    options.refuse(_PARTICULAR - {*source.takes, *(setting.name for setting in settings)}, does_not_apply)
    refuse_unknown(options.settings, settings, source.name)
    loaded = load_within_run(source, thing, options)
    if isinstance(loaded, LoadedPolicy) and not loaded.is_bare:
        options.refuse(["head"], does_not_apply)
    return loaded


def all_settings() -> dict[tuple[str, str], list[str]]:
    """List what --set takes: the sources of each fact, by its name and meaning."""
    subjects = {"every policy": FOR_EVERY_POLICY, "a controller": FOR_CONTROLLERS}
    found: dict[tuple[str, str], list[str]] = {}
    for subject, settings in (*subjects.items(), *((source.name, source.settings) for source in SOURCES)):
        for setting in settings:
            found.setdefault((setting.name, setting.meaning), []).append(subject)
    return dict(sorted(found.items()))


def describe_checkpoint(given: PathLike) -> dict[str, Any]:
    path = locate(given)
    source = source_for(path)
    return {"kind": source.name, **source.describe(path)} if source else torch_file.describe(path)


def source_for(thing: Any) -> Source | None:
    """Find the source of `thing`. A file from torch.save, which may hold anything, gives None."""
    if isinstance(thing, Path):
        refuse_foreign(thing)
    source = next((source for source in SOURCES if source.match(thing)), None)
    if source is None or isinstance(source, JaxFunction):
        _refuse_method(thing)
        source = TorchFunction() if TorchFunction().match(thing) else source
    if source is None and isinstance(thing, Path):
        refuse_other_jax(thing)
    if source is None and not torch_file.match(thing):
        if isinstance(thing, Path):
            refuse_by_suffix(thing)
        raise _unrecognised(thing)
    return source


def _refuse_method(thing: Any) -> None:
    """Refuse a method such as `model.predict`, which goes through numpy where its object need not."""
    if inspect.ismethod(thing):
        for source in SOURCES:
            if isinstance(source, (StableBaselines3, Tianshou, RLlib, D3rlpy)) and source.match(
                thing.__self__
            ):
                raise InputError(f"{thing.__name__} is a method of {source.name}. Pass that object itself.")


def locate(source: Any) -> Any:
    """Turn what a user passed into a live object, or the Path of a file or folder that exists."""
    if not isinstance(source, (str, os.PathLike)):
        return source
    text = os.fspath(source)
    if names_code(text):
        return load_object(text, may_act=True)
    path = as_path(text)
    if not path.exists() and Path(f"{path}.zip").is_file():  # Stable-Baselines3 leaves the extension out
        path = Path(f"{path}.zip")
    if not path.exists() and hub.is_hub_id(source):
        return _checkpoint_in(hub.download(text), text)
    if path.suffix == ".py" and path.is_file():
        raise InputError(f"Name the policy in {path}, or a function that returns it: {path}:make_policy")
    if path.is_dir() and not any(known.match(path) for known in SOURCES):
        path = exported_file(path) or path
    if not path.is_dir():
        check_file(path)
    return path


def _checkpoint_in(folder: Path, hub_id: str) -> Path:
    """Take a downloaded repository itself, or else the one checkpoint in it."""
    files = sorted(path for path in folder.rglob("*") if path.suffix in hub.CHECKPOINT_SUFFIXES)
    for match in (*(source.match for source in SOURCES), torch_file.match):
        if match(folder):
            return folder
        if len(found := list(filter(match, files))) > 1:
            raise InputError(f"{hub_id} holds several checkpoints. Pass one: {', '.join(map(str, found))}")
        if found:
            return found[0]
    raise InputError(f"{hub_id} holds no checkpoint of a kind that policyport knows. Check the id.")


def _unrecognised(source: Any) -> InputError:
    if isinstance(source, Mapping):
        return InputError(f"The source {torch_file.BARE_WEIGHTS} FILE")
    what = (
        f"{source} is not a checkpoint"
        if isinstance(source, Path)
        else f"A {type(source).__name__} is no policy"
    )
    return InputError(
        f"{what} of a kind that policyport knows. Pass a Stable-Baselines3 model, "
        "a Tianshou policy, a torch.nn.Module, a TF-Agents policy folder, a SavedModel or Keras model, "
        "a checkpoint of RLlib, d3rlpy or CleanRL, a TorchRL module, "
        "a checkpoint or run folder of rsl_rl, skrl, rl_games or Brax, a function of PyTorch or JAX, "
        "a LeRobot policy, a Decision Transformer, a TorchScript, torch.export or ONNX file, or a bundle."
    )
