"""A robot run's own ONNX or TorchScript file, with what the config beside it does around that file."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from policyport.contract import settings, spaces
from policyport.contract.errors import InputError
from policyport.contract.findings import note
from policyport.contract.reference import ReferenceInput
from policyport.contract.spaces import KeyPath, Leaf
from policyport.frontends import trees
from policyport.frontends.step import StepOutput
from policyport.sources.base import LoadedGraph, LoadedPolicy, Options, Source
from policyport.sources.onnx_file import OnnxFile
from policyport.sources.rebuilding.config import Config
from policyport.sources.rebuilding.environment import before_normalizer, unscaled_action
from policyport.sources.torchscript import TorchScript
from policyport.steps.actions import Clip
from policyport.steps.observations import ClipObservation

_CONFIGS = ("params/agent.yaml", "agent.yaml")
_TASKS = ("params/env.yaml", "params/deploy.yaml", "*env.yaml")
_PATTERNS = ("policy.onnx", "policy.pt", "*.onnx", "*.pt")  # the likeliest first


def exported_file(folder: Path) -> Path | None:
    """Find the file that a run exported: in `exported/`, or beside its settings, as in a deployment."""
    is_inside = _absolute(folder).name == "exported"
    places = [folder if is_inside else folder / "exported"]
    if (folder / "params").is_dir() or any(folder.glob("*.yaml")):
        places.append(folder)
    found = (sorted(place.glob(pattern)) for place in places for pattern in _PATTERNS)
    files = next(filter(None, found), [])
    if len(files) > 1:
        raise InputError(f"{folder} holds several exported files. Pass one: {', '.join(map(str, files))}")
    return files[0] if files else None


def load_within_run(source: Source, thing: Any, options: Options) -> LoadedPolicy | LoadedGraph:
    """Load `thing`. If it is a run's exported file, add the clips of that run's environment."""
    is_file = isinstance(thing, Path) and isinstance(source, (OnnxFile, TorchScript))
    if not is_file or (folder := _run_folder(thing)) is None:
        return source.load(thing, options)
    if isinstance(source, TorchScript) and not (
        options.env or options.obs_shape or options.example is not None
    ):
        options = replace(options, obs_shape=source.only_shape(thing))
    if not isinstance(policy := source.load(thing, options), LoadedPolicy):
        return policy
    policy = replace(policy, provenance=replace(policy.provenance, file=thing.name))
    if path := next((folder / name for name in _CONFIGS if (folder / name).is_file()), None):
        policy = _with_clips(policy, Config.read(path), options)
    return replace(policy, findings=[*policy.findings, *unscaled_action(folder, options)])


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


def _run_folder(file: Path) -> Path | None:
    """Find the run that `file` lies in, or else that it links into."""
    for parent in (_absolute(file).parent, file.resolve().parent):
        folder = parent.parent if parent.name == "exported" else parent
        if any(any(folder.glob(name)) for name in (*_CONFIGS, *_TASKS)):
            return folder
    return None


def _with_clips(policy: LoadedPolicy, config: Config, options: Options) -> LoadedPolicy:
    """Add the clips of Isaac Lab's and mjlab's wrappers, which no exporter puts into its file."""
    name = Path(config.origin).name
    if math.isfinite(limit := config["params.env.clip_observations"].get(settings.positive, math.inf)):
        options.facts.found(settings.CLIP_OBSERVATIONS, limit, name)
        policy = replace(
            policy, preprocessing=before_normalizer(policy.preprocessing, ClipObservation(limit))
        )
    stated = config.first("clip_actions", "params.env.clip_actions")  # rsl_rl's, or rl_games'
    if math.isinf(limit := stated.get(settings.positive, math.inf)):
        return policy
    if (head := options.request.head) not in (None, "clip"):
        raise InputError(
            f"{stated} clips this file's output as the action, so no --head {head} comes between them. Leave "
            "that out. If the file is not that run's policy, move it out of the run's folder."
        )
    options.facts.found(settings.ACTION_BOUNDS, (-limit, limit), name)
    text = f"Built in the clip of actions to ±{limit:g}, which is `clip_actions` in the run's {name}."
    clipped = _clipped(policy, _action_path(policy, options), limit)
    return replace(clipped, findings=[*policy.findings, note("run-clip-built-in", text)])


def _action_path(policy: LoadedPolicy, options: Options) -> KeyPath:
    """Find which of the file's outputs the environment takes, and so clips."""
    paths = {".".join(map(str, path)): path for path in spaces.leaves(policy.action_space)}
    if policy.action_at is not None or len(paths) == 1:
        return policy.action_at or ()
    if "action" in paths and settings.ACTION.name not in options.settings:
        return paths["action"]
    where = f"It returns {spaces.describe(policy.action_space)}: see its forward pass."
    return paths.get(options.facts.choose(settings.ACTION, [*paths, "all"], where), ())


def _clipped(policy: LoadedPolicy, root: KeyPath, limit: float) -> LoadedPolicy:
    """Clip each continuous part of what the network returns at `root`."""
    leaves = spaces.leaves(policy.action_space)
    paths = [path for path, leaf in leaves.items() if path[: len(root)] == root and leaf.dtype == "float32"]

    def bounded(path: KeyPath, leaf: Leaf) -> Leaf:
        return spaces.box(leaf.shape, low=-limit, high=limit) if path in paths else leaf

    def reference(query: ReferenceInput) -> StepOutput:
        output = policy.reference(query)
        parts = {path: trees.as_numpy(spaces.pick(output.action, path)) for path in paths}
        clipped = {path: np.clip(x, -limit, limit) for path, x in parts.items()}
        return replace(output, action=trees.filled(output.action, clipped))

    whole = spaces.map_leaves(policy.action_space, bounded)
    action: Any = whole
    for key in root:
        action = action.spaces[key]
    # As the policy's own step, the clip comes before a controller's last action and scale.
    steps = [*policy.steps, Clip(action)]
    return replace(policy, reference=reference, action_space=whole, steps=steps, action_at=root or None)
