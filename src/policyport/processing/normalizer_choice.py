"""The one rule that chooses a policy's normaliser."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.settings import Settings
from policyport.environments import Environment, Layers
from policyport.frontends import trees
from policyport.processing.controller_fit import ControllerFile
from policyport.processing.normalizer_files import read_normalizer
from policyport.processing.observations import Normalize, ObservationStep
from policyport.processing.stack.reading import Stack
from policyport.processing.wrappers import NORMALIZERS, wrapper_steps

_DRIFT = 0.25  # how far later statistics of the same run may move an observation, as a share of its size


@dataclass(frozen=True)
class ObservationOptions:
    """What the user says about the observation."""

    env: Environment | None = None
    normalizer: Path | Normalize | Literal[False] | None = None
    obs_shape: tuple[int, ...] | None = None
    trust: bool = False
    trace: Path | None = None  # a recording, which holds real observations
    settings: Settings = field(default_factory=dict)
    controller: ControllerFile | None = None  # whose terms are the observation
    wrappers: Stack | None = None  # with --wrappers all, those beneath `env`


@dataclass(frozen=True)
class Evidence:
    """What a checkpoint shows about how its observations were prepared."""

    wrapper: str = ""  # what its framework normalises with
    saved: Normalize | None = None  # statistics inside the checkpoint
    files: Mapping[str, Path] = field(default_factory=dict)  # statistics near it, by what to call them
    was_normalized: bool | None = None  # None where it does not show
    last_observation: tuple[Any, Any] | None = None  # raw and as the network saw it, if it was normalised
    trained_in: Layers | None = None  # the environment that a live model holds
    if_missing: str = ""  # a note for when no normaliser is found


def choose_steps(options: ObservationOptions, evidence: Evidence) -> tuple[list[ObservationStep], list[str]]:
    """Decide on the steps ahead of the network. Returns them, and notes on the decision.

    The user's choice counts first. Statistics that came with the checkpoint count before those of an
    environment, which may have been made anew.

    Raises:
        InputError: The policy needs statistics, and there are none or several.
    """
    given = options.env.layers if options.env else None
    layers = [part for part in (evidence.trained_in, given) if part]
    steps = wrapper_steps(evidence.trained_in) or wrapper_steps(given)
    if options.normalizer is False:
        return _with(steps, None), ["No normaliser is built in, as asked. Any normalising remains your job."]
    left_out = [name for part in layers for name in part.left_out if name in NORMALIZERS]
    beneath = evidence.wrapper if evidence.wrapper in left_out else next(iter(left_out), None)
    is_twice = beneath and evidence.wrapper in (beneath, "")  # a framework's own may stand above another's
    if options.normalizer and is_twice:
        raise InputError(
            f"The environment's {beneath} lies beneath a wrapper that cannot be built in, so with "
            f"another one observations would be normalised twice. Leave out --normalizer, "
            f"or pass the environment without {beneath}."
        )
    if chosen := options.normalizer:
        return _with(
            steps, read_normalizer(chosen, options.trust) if isinstance(chosen, Path) else chosen
        ), []
    if is_twice:  # it remains the caller's job
        is_stacked = all(beneath in part.left_out for part in layers if wrapper_steps(part))
        return steps if is_stacked else _with(steps, None), []
    if evidence.was_normalized is False and any(
        isinstance(step, Normalize) and not step.is_blank for step in steps
    ):
        doubt = f"The environment normalises, but this model was trained without {evidence.wrapper}."
        return [replace(x, warnings=[doubt]) if isinstance(x, Normalize) else x for x in steps], []
    if evidence.was_normalized is False and evidence.files:
        note = (
            f"Did not use {', '.join(evidence.files)}: this model shows that it was trained without "
            f"{evidence.wrapper}. To build it in regardless, pass it as --normalizer."
        )
        return steps, [note]
    if evidence.saved:
        return _with(steps, evidence.saved), []
    if len(evidence.files) == 1:
        ((name, path),) = evidence.files.items()
        if found := read_normalizer(path, options.trust):
            return _with(steps, _checked(replace(found, origin=name), evidence)), []
        return _with(steps, None), [f"Found {name}, which normalises only rewards."]
    return _from_wrappers(steps, layers, evidence)


def _checked(found: Normalize, evidence: Evidence) -> Normalize:
    """Hold statistics that only lay nearby against the checkpoint's last observation."""
    if evidence.last_observation is None:
        return found
    raw, seen = map(trees.arrays, evidence.last_observation)
    paths = [
        at for at, part in found.statistics.items() if at in raw and raw[at].shape[1:] == part.mean.shape
    ]
    if not paths or any(raw[at].shape != np.shape(seen.get(at, ())) for at in paths):
        return found
    normalized = trees.arrays(found.original(copy.deepcopy(evidence.last_observation[0])))
    with_them, without, size = (
        np.linalg.norm(np.concatenate([np.ravel(seen[at] - side[at].astype(float)) for at in paths]))
        for side in (normalized, raw, {at: np.zeros(()) for at in paths})
    )
    doubt = f"{found.origin} does not fit the last observation in the checkpoint, and may be another run's."
    if with_them > max(2 * without, _DRIFT * size) and not evidence.was_normalized:
        raise InputError(f"{doubt} Pass it as --normalizer if it is this model's, or else --no-normalizer.")
    return replace(found, warnings=[*found.warnings, doubt]) if with_them > _DRIFT * size + 0.1 else found


def _from_wrappers(
    steps: list[ObservationStep], layers: list[Layers], evidence: Evidence
) -> tuple[list[ObservationStep], list[str]]:
    if any(isinstance(step, Normalize) and not step.is_blank for step in steps):
        return steps, []
    found = [step for part in layers for step in wrapper_steps(part) if isinstance(step, Normalize)]
    if trained := next((step for step in found if not step.is_blank), None):
        return _with(steps, trained), []
    if evidence.files:
        raise InputError(
            f"Several files could be this model's {evidence.wrapper}: {', '.join(evidence.files)}. "
            "Choose one with --normalizer FILE, or none with --no-normalizer."
        )
    names = [type(wrapper).__name__ for part in layers for wrapper in part.built_in]
    normalizes_only_rewards = evidence.wrapper in names and not found
    if evidence.was_normalized and not normalizes_only_rewards:
        raise InputError(
            f"This model was trained under {evidence.wrapper}, but its statistics were not found, and it "
            "would act wrongly without them. Pass them with --normalizer FILE. If only rewards were "
            "normalised, or you normalise observations yourself, pass --no-normalizer."
        )
    if found:
        return _with(steps, found[0]), []
    return steps, [evidence.if_missing] if evidence.if_missing else []


def _with(steps: Sequence[ObservationStep], chosen: Normalize | None) -> list[ObservationStep]:
    """Put `chosen` in the place of the normaliser among `steps`, or else first."""
    place = next((index for index, step in enumerate(steps) if isinstance(step, Normalize)), 0)
    others = [step for step in steps if not isinstance(step, Normalize)]
    return others if chosen is None else [*others[:place], chosen, *others[place:]]
