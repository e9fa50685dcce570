"""What a source is given, and how it describes a policy."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from policyport._version import __version__
from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.findings import Finding
from policyport.contract.manifest import Manifest, Provenance, Stage
from policyport.contract.reference import InputStatistics, Original, ReferenceInput, Witness
from policyport.contract.settings import Setting
from policyport.contract.signature import Role
from policyport.contract.spaces import KeyPath, Space
from policyport.frontends import trees
from policyport.frontends.step import Network, StepOutput
from policyport.steps.base import Step, Tree, inner_space
from policyport.steps.chunks import ActionQueue
from policyport.steps.normalizer_choice import ObservationOptions
from policyport.steps.preprocessing import Preprocessing, row_within


@dataclass(frozen=True)
class Request:
    """What the export should give."""

    outputs: tuple[str, ...] = ()
    sample: bool = False
    head: str | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    train: str | None = None

    @property
    def given(self) -> list[str]:
        """Name the keywords of `export` that make this differ from a plain request."""
        values = {
            "outputs": self.outputs,
            "sample": self.sample,
            "head": self.head,
            "rename": self.rename,
            "train": self.train,
        }
        return [name for name, value in values.items() if value]

    @property
    def wanted(self) -> tuple[str, ...]:
        """The standard outputs that a step should compute, for the signature or for training."""
        return (*self.outputs, "value") if self.train == "ppo" else self.outputs


@dataclass(frozen=True)
class Options(ObservationOptions):
    """What a source is told."""

    request: Request = field(default_factory=Request)
    given: Sequence[str] = ()  # the keywords of `export` that the user set, among those that shape a policy

    # Only a source that `takes` one of these is given it.
    weights: Path | None = None
    config: Path | None = None
    example: Any = None
    example_state: Any = None
    task: str | None = None

    is_normalizer: bool = False  # the checkpoint was passed as --normalizer, so its statistics are wanted

    def refuse(self, names: Collection[str], problem: str) -> None:
        """Raise InputError with `problem` if the user set any of the keywords `names`."""
        if given := [name for name in self.given if name in names]:
            raise InputError(f"{flags(given)} {problem}")

    def allow_only(self, names: Collection[str], problem: str) -> None:
        self.refuse({*self.given} - {*names}, problem)


@dataclass(frozen=True)
class TrainedIn:
    """What a source can tell about the environment of training, before it loads the policy."""

    env: Any = None  # the one that a live model holds, which is never played
    wrappers: Sequence[str] = ()  # else the classes that a config names
    # Puts them around an environment, or for None the run's own. It takes the user's classes, by name, too.
    wrap: Callable[[Any, Mapping[str, type]], Any] | None = None


@dataclass(frozen=True)
class LoadedPolicy:
    """A policy as its source describes it. `capture.assemble` builds the export from this alone."""

    provenance: Provenance
    preprocessing: Preprocessing  # the observation space, and the steps ahead of the network
    network: Network
    # Acts as the framework does, on one row that has passed the observation steps. Its action is final.
    reference: Callable[[ReferenceInput], StepOutput]
    action_space: Space
    steps: Sequence[Step] = ()  # from the network outwards: what `reference` does around it by itself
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

    needs_noise: bool = False  # it has no deterministic action: it always draws, from the noise of its query
    exploration_rate: float | None = None  # with --sample, of an epsilon-greedy policy
    is_distributional: bool = False  # its Q-values are the means of return distributions

    # What helps to verify it, such as where its inputs lie.
    statistics: Mapping[KeyPath | Role, InputStatistics] = field(default_factory=dict)
    rounds_observations: bool = False  # `reference` makes float32 of them first of all
    may_sort: bool = True  # so that the order of equal values could change its action
    witness: Witness | None = None  # of `reference`; by default the framework, or a bare network itself
    recordings: Sequence[str] = ()  # the run's own exported files, with which `reference` agreed

    metadata: Mapping[str, str] = field(default_factory=dict)  # what its file says about itself, to keep
    findings: Sequence[Finding] = ()

    def network_row(self) -> Tree:
        """Give one observation as it reaches the network, with a batch axis."""
        if not any(step.stages_in for step in self.steps):
            return self.preprocessing.network_row()
        return row_within(inner_space(self.steps[::-1], self.preprocessing.network_space))

    def shaped(self, action: Tree) -> Tree:
        """Give the parts of the network's action the shapes of `action_space`, as a framework does."""
        is_chunk = any(isinstance(step, ActionQueue) for step in self.steps)
        leaves = {} if self.is_bare or is_chunk else spaces.leaves(self.action_space)
        parts = trees.arrays(action).items()
        return trees.filled(action, {at: x.reshape(leaves[at].shape) for at, x in parts if at in leaves})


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
    takes: Sequence[str] = ()  # of the keywords weights, config, example, example_state and task
    settings: Sequence[Setting[Any]] = ()  # what --set can tell it, besides those for every policy

    def match(self, thing: Any) -> bool:
        """Whether `thing`, a live object or the Path of a file or folder, is of this kind."""

    def describe(self, path: Path) -> dict[str, str]:
        """Give a few facts about a checkpoint for `inspect`, without running any of it."""
        return {}

    def trained_in(self, thing: Any, trust: bool) -> TrainedIn:
        return TrainedIn()

    def load(self, thing: Any, options: Options) -> LoadedPolicy | LoadedGraph:
        """Load `thing` safely and describe it.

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
