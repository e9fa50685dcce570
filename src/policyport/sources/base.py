"""What a source is given, and how it describes a policy."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from policyport._version import __version__
from policyport.contract.errors import InputError
from policyport.contract.findings import Finding
from policyport.contract.manifest import Manifest, Provenance, Stage
from policyport.contract.reference import InputStatistics, Original, ReferenceInput, Witness
from policyport.contract.settings import KEYWORD_FACTS, Setting
from policyport.contract.signature import Role
from policyport.contract.spaces import KeyPath, Space
from policyport.frontends.step import Network, StepOutput
from policyport.steps.actions import ActionStep
from policyport.steps.normalizer_choice import ObservationOptions
from policyport.steps.preprocessing import Preprocessing


@dataclass(frozen=True)
class Request:
    """What the export should give."""

    outputs: tuple[str, ...] = ()
    sample: bool = False
    head: str | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    train: str | None = None

    @property
    def wanted(self) -> tuple[str, ...]:
        """The standard outputs that a step should compute, for the signature or for training."""
        return (*self.outputs, "value") if self.train == "ppo" else self.outputs


@dataclass(frozen=True)
class Options(ObservationOptions):
    """What every source is told. One that takes more keywords of `export` adds them in a subclass."""

    request: Request = field(default_factory=Request)

    def refuse(self, problem: str, allowed: Collection[str] = (), also: Iterable[str] = ()) -> None:
        """Raise InputError with `problem` for each option that was given, but those `allowed` or for all."""
        values = {**vars(self.request), **vars(self)}
        defaults = {**vars(Request()), **vars(type(self)())}
        names = [name for name in values if name != "facts" and _differs(values[name], defaults[name])]
        names += [name if name in KEYWORD_FACTS else "settings" for name in self.settings]
        for_all = ("request", "trust", "wrappers")
        if given := [*also, *(name for name in dict.fromkeys(names) if name not in (*for_all, *allowed))]:
            raise InputError(f"{flags(given)} {problem}")


@dataclass(frozen=True)
class ExampleOptions(Options):
    """For a network that may not say what it observes."""

    example: Any = None


@dataclass(frozen=True)
class WeightsOptions(ExampleOptions):
    """For a live policy whose weights may come from a file."""

    weights: Path | None = None


@dataclass(frozen=True)
class StateOptions(ExampleOptions):
    """For a network that may take its state as an argument."""

    example_state: Any = None


@dataclass(frozen=True)
class ModuleOptions(WeightsOptions, StateOptions):
    pass


def _differs(value: Any, default: Any) -> bool:
    return value is not None if default is None else bool(value)


@dataclass(frozen=True)
class LoadedPolicy:
    """A policy as its source describes it. `capture.assemble` builds the export from this alone."""

    provenance: Provenance
    preprocessing: Preprocessing  # the observation space, and the steps ahead of the network
    network: Network
    # Acts as the framework does, on one row that has passed the observation steps. Its action is final.
    reference: Callable[[ReferenceInput], StepOutput]
    action_space: Space
    action_steps: Sequence[ActionStep] = ()
    counts_from_zero: bool = False  # its choices, whatever start `action_space` has
    is_bare: bool = False  # only a network: `action_space` describes all that it returns, and --head applies
    action_at: KeyPath | None = None  # where in that the action is, if the source has settled it
    stages: Sequence[Stage] = ()  # what the network itself does, for the manifest

    # What the step reads besides the observation.
    initial_state: Mapping[str, np.ndarray] = field(default_factory=dict)  # each without a batch axis
    reads_started: bool = False
    scalars: Sequence[Role] = ()  # the reward, the target return, or both
    action_mask: Sequence[int] = ()  # the lengths of the runs of choices that each need a legal action
    observation_masks: Mapping[KeyPath, Sequence[int]] = field(default_factory=dict)  # likewise, by path

    exploration_rate: float | None = None  # with --sample, of an epsilon-greedy policy
    is_distributional: bool = False  # its Q-values are the means of return distributions

    # What helps to verify it: where inputs lie, and how long an episode must be to meet all its behaviour.
    statistics: Mapping[KeyPath | Role, InputStatistics] = field(default_factory=dict)
    episode_length: int = 0
    witness: Witness | None = None  # of `reference`; by default the framework, or a bare network itself
    recordings: Sequence[str] = ()  # the run's own exported files, with which `reference` agreed

    metadata: Mapping[str, str] = field(default_factory=dict)  # what its file says about itself, to keep
    findings: Sequence[Finding] = ()


@dataclass(frozen=True)
class LoadedGraph:
    """A graph that is whole as it is: a model of sequences, or a file that policyport wrote."""

    graph: Any  # as a frontend gives it
    manifest: Manifest
    original: Original
    fixed_batch: int | None = None


class Source(Protocol):
    """One kind of checkpoint or live object. It imports its framework only when it needs to."""

    name: str  # for messages, with its article
    options: type[Options] = Options
    settings: Sequence[Setting[Any]] = ()  # what --set can tell it, besides those for every policy

    def match(self, thing: Any) -> bool:
        """Whether `thing`, a live object or the Path of a file or folder, is of this kind."""

    def describe(self, path: Path) -> dict[str, str]:
        """Give a few facts about a checkpoint for `inspect`, without running any of it."""
        return {}

    def environment(self, thing: Any, given: Any, trust: bool) -> tuple[Any, bool] | None:
        """For --wrappers all, find the wrapped environment that `thing` was trained in, if it tells.

        `given` is the user's environment, which has no wrappers that matter, or None. Returns the wrapped
        one or a factory for it, and whether it may be played.
        """
        return None

    def load(self, thing: Any, options: Any) -> LoadedPolicy | LoadedGraph:
        """Load `thing` safely and describe it. `options` is an instance of this source's own class.

        Raises:
            InputError: It is damaged, needs --trust, or cannot be exported.
        """


def flags(options: Iterable[str]) -> str:
    """Spell keywords of `export` as a user of the command line knows them."""
    unusual = {"example": "example=", "example_state": "example_state=", "settings": "--set"}
    return ", ".join(unusual.get(name, f"--{name.replace('_', '-')}") for name in options)


def versions(*packages: str) -> dict[str, str]:
    """Look up the installed releases of `packages` and of policyport, for the manifest."""
    found = {name: release.version for name in packages for release in metadata.distributions(name=name)}
    return {"policyport": __version__, **found}
