"""Comparing a rebuilt policy with the TorchScript or ONNX file that its run exported."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from policyport.contract import spaces
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.facts import Facts
from policyport.contract.findings import note
from policyport.contract.reference import DEFAULT_TOLERANCE, InputStatistics, ReferenceInput
from policyport.contract.settings import ACTIVATION, STOCK_CLASS
from policyport.files.reading import check_file
from policyport.frontends import trees
from policyport.sources.base import LoadedPolicy, Options, Source
from policyport.sources.onnx_file import OnnxFile
from policyport.sources.rebuilding.actor import Actor
from policyport.sources.rebuilding.layers import linear_layers
from policyport.sources.rebuilding.run import COMMON_ACTIVATIONS, Run, run_folder
from policyport.sources.torchscript import TorchScript
from policyport.steps.observations import Normalize

# Where Isaac Lab, mjlab and legged_gym put it.
_PLACES = ("exported/*.pt", "exported/*.onnx", "*.onnx", "../exported/policies/*.pt")
_STEPS = 32


@dataclass(frozen=True)
class _Recording:
    name: str
    observations: list[Any]  # of one episode, as the network meets them after its normaliser
    actions: np.ndarray

    def error_of(self, actor: Actor) -> float:
        """Measure the relative error, before or after the action steps, since the file may hold either."""
        raw, state = [], None
        for observation in self.observations:
            output = actor.act(ReferenceInput(observation, state))
            raw.append(trees.as_numpy(output.action))
            state = output.next_state
        actions = np.concatenate(raw)
        ours = (x.reshape(_STEPS, -1) for x in (actions, actor.actions.apply(actions)))
        errors = [np.abs(x - self.actions).max() for x in ours if x.shape == self.actions.shape]
        return float(min(errors, default=math.inf) / max(1, np.abs(self.actions).max()))


def compare_with_exported(
    actor: Actor, normalizer: Normalize | None, run: Run, rebuild: Callable[[Run], Actor]
) -> tuple[Actor, list[str]]:
    """Compare `actor` with the run's own files of the same weights, which are evidence for its open facts.

    Returns:
        The actor that acts like them, and their names.

    Raises:
        InputError: No reading of the checkpoint does.
    """
    files = [path for pattern in _PLACES for path in sorted(run_folder(run.checkpoint).glob(pattern))]
    recordings = [found for path in files if (found := _record(path, actor, normalizer, run))]
    for recording in recordings:
        agrees = partial(_agrees, recording, run, rebuild)
        # Exporters leave the code of a class out too, so their files cannot show what it computes.
        if run.facts.try_against(recording.name, agrees, but=[STOCK_CLASS.name]):
            actor = rebuild(run)
        if not (error := recording.error_of(actor)) <= DEFAULT_TOLERANCE:
            raise InputError(
                f"The run's own {recording.name} has the weights of {run.checkpoint.name}, but acts "
                f"differently from policyport's reading of it, by {error:.2g}. {_suggest_fix(run, agrees)}"
            )
        text = (
            f"The run's own {recording.name} has the same weights. On {_STEPS} steps it acts as the "
            f"checkpoint was read, to within {error:.0e}."
        )
        run.findings.append(note("own-export-agrees", text))
    return actor, [recording.name for recording in recordings]


def _agrees(recording: _Recording, run: Run, rebuild: Callable[[Run], Actor], facts: Facts) -> bool:
    try:
        actor = rebuild(run.assuming(facts))
        with run.checking_sizes(actor.observation_space):
            return recording.error_of(actor) <= DEFAULT_TOLERANCE
    except InputError:  # these facts do not fit the tensors
        return False


def _suggest_fix(run: Run, agrees: Callable[[Facts], bool]) -> str:
    for name in COMMON_ACTIVATIONS:
        if agrees(run.facts.assuming({ACTIVATION.name: name})):
            return f"It agrees with another activation: pass --set activation={name}, and check the config."
    return (
        "If that file does more than the checkpoint holds, export it instead. If it is wrong, move it away."
    )


def _record(path: Path, actor: Actor, normalizer: Normalize | None, run: Run) -> _Recording | None:
    name = Path(os.path.relpath(path, run_folder(run.checkpoint))).as_posix()
    leaves = spaces.leaves(actor.observation_space)
    try:
        check_file(path)
        if not any(_contains(path, layer.weight.detach().numpy()) for layer in _acting_layers(actor)):
            raise InputError("It has other weights, as from another iteration.")
        if any(len(leaf.shape) != 1 for leaf in leaves.values()):
            raise InputError("Files that take images are not compared.")
        raw = _observations(actor, normalizer)
        seen = [normalizer.original(x) for x in raw] if normalizer else raw
        given = raw
        if normalizer and not _contains(path, np.hstack([x.mean for x in normalizer.statistics.values()])):
            given = seen
            text = f"{name} lacks the checkpoint's normaliser, so do not deploy that file."
            run.findings.append(note("own-export-lacks-normalizer", text))
        joined = [np.hstack(list(spaces.flatten(actor.observation_space, x).values())) for x in given]
        return _Recording(name, seen, _actions_of(path, joined))
    except InputError as error:
        run.findings.append(note("own-export-not-used", f"Did not use the run's own {name}. {error}"))
        return None


def _acting_layers(actor: Actor) -> list[torch.nn.Linear]:
    """Return each part's last layer. An earlier one may have been frozen, and so be in every iteration."""
    return [layers[-1] for layers in map(linear_layers, actor.layers.children()) if layers]


def _contains(path: Path, values: np.ndarray) -> bool:
    """Search the file for the raw bytes of `values`. ONNX may transpose them, or keep them beside it."""
    files = [file for file in (path, path.with_name(f"{path.name}.data")) if file.is_file()]
    stored = b"".join(file.read_bytes() for file in files)
    return any(x.astype("<f4").tobytes() in stored for x in (values, values.T))


def _observations(actor: Actor, normalizer: Normalize | None) -> list[Any]:
    rng, rows = np.random.default_rng(0), {}
    for path, leaf in spaces.leaves(actor.observation_space).items():
        spread = normalizer.usual_observations[path] if normalizer else InputStatistics.of(0, 1)
        draws = rng.standard_normal((_STEPS, 1, *leaf.shape)) * rng.uniform(0.2, 3, (_STEPS, 1, 1))
        rows[path] = (spread.mean + spread.std * draws).astype(np.float32)
    return [spaces.nest(actor.observation_space, {at: x[i] for at, x in rows.items()}) for i in range(_STEPS)]


def _actions_of(path: Path, observations: list[np.ndarray]) -> np.ndarray:
    source: Source = OnnxFile() if path.suffix == ".onnx" else TorchScript()
    policy = source.load(path, Options(obs_shape=observations[0].shape[1:]))
    if not isinstance(policy, LoadedPolicy):
        raise InputError("policyport wrote it.")
    actions, state = [], None
    with as_input_error("It does not act on the policy's observations", ""):
        for observation in observations:
            output = policy.reference(ReferenceInput(observation, state))
            actions.append(trees.as_numpy(spaces.pick(output.action, policy.action_at or ())).ravel())
            state = output.next_state
        return np.stack(actions)
