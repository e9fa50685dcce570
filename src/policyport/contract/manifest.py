"""policy.json: everything that a caller needs to know about an exported policy."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from policyport.contract import space_json
from policyport.contract.controller import Controller
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.facts import KnownFact
from policyport.contract.findings import Finding, Level, lines, read_findings
from policyport.contract.precision import Precision
from policyport.contract.records import Length, from_plain, to_plain
from policyport.contract.settings import ADD_ACTION_START, flag
from policyport.contract.signature import Role, Signature, TensorSpec, index_ranges
from policyport.contract.spaces import KeyPath, Leaf, Space, leaves
from policyport.contract.targets import WEIGHTS_SUFFIX

if not TYPE_CHECKING:  # msgspec reads no union of dataclasses, so `space_json` reads these two fields first
    Space = Any

FORMAT_VERSION = 3
MANIFEST_FILE, REPORT_FILE = "policy.json", "report.json"
METADATA_KEY = "policyport"  # under which a model file carries its manifest


@dataclass(frozen=True)
class Provenance:
    """Where the policy came from."""

    framework: str
    algorithm: str
    file: str = ""
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    """One step on the way from observation to action that is built into the files."""

    name: str
    detail: str = ""


@dataclass(frozen=True)
class LeftWrapper:
    """A wrapper of training whose work is the caller's, so that an episode without it shows nothing."""

    name: str
    repeats: Length = 1  # of each action, where that is all of its work, so that policyport can do it too
    pools: bool = False  # whether it then returns the maximum of the last two observations


@dataclass(frozen=True)
class TargetInfo:
    """What a caller must know about one written format."""

    batch: Length | None = None  # None where the caller chooses the number of rows
    settings: dict[str, str] = field(default_factory=dict)
    precision: Precision | None = None  # None for float32

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in to_plain(self).items() if value or key != "precision"}


@dataclass(frozen=True)
class _Versioned:
    format_version: Length


@dataclass(frozen=True)
class Manifest:
    source: Provenance
    signature: Signature
    observation_space: Space
    action_space: Space
    kind: Literal["policy", "model"] = "policy"  # a model is a network to call directly, which does not act
    id: str = ""  # the same in every file of one policy, and another once a weight or a gain changes
    checkpoint_sha256: str = ""  # where the source was a file or a folder
    built_in: tuple[Stage, ...] = ()
    facts: tuple[KnownFact, ...] = ()
    findings: tuple[Finding, ...] = ()  # of reading and tracing the policy
    constant_outputs: dict[str, Any] = field(default_factory=dict)  # beside the action, and not tensors
    metadata: dict[str, str] = field(default_factory=dict)  # what an ONNX source said about itself
    controller: Controller | None = None  # of a robot, where the policy is built into one
    wrappers: tuple[str, ...] = ()  # the classes that are built in, but for those of the preprocessing
    wrappers_left: tuple[LeftWrapper, ...] = ()
    may_give_no_action: bool = False  # then a float of the action is NaN, and an integer the lowest int32
    needs_noise: bool = False  # it has no deterministic action, so its trace has real noise throughout
    steps_per_plan: Length = 1  # the network runs in one of so many steps
    work: Annotated[int, Meta(ge=0)] = 0  # about as many multiplications as such a step costs
    training: dict[str, Any] | None = None  # describes train/, where the bundle has one
    tuned_from: dict[str, Any] | None = None
    targets: dict[str, TargetInfo] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # sha256 by path within the bundle

    @property
    def notes(self) -> list[str]:
        return lines(self.findings, Level.NOTE, Level.WARNING)

    @property
    def ignores_action_start(self) -> bool:
        """Whether choices count from zero, as in training, though the environment's space does not."""
        return any(x.name == ADD_ACTION_START.name and not flag(x.value) for x in self.facts)

    @property
    def reduced(self) -> dict[str, Precision]:
        """The targets that are in lower precision."""
        return {name: info.precision for name, info in self.targets.items() if info.precision}

    @property
    def has_action_wrappers(self) -> bool:
        """Say whether a wrapper has the last word on the action."""
        return bool(self.built_in) and self.built_in[-1].name == "wrapper"

    @property
    def format_version(self) -> int:
        """Give the oldest version whose readers understand all of this bundle."""
        has_repeats = any(wrapper.repeats > 1 for wrapper in self.wrappers_left)
        has_legs = self.controller and any(term.has_legs for term in self.controller.observation)
        has_weights_file = any(name.endswith(WEIGHTS_SUFFIX) for name in self.files)
        if (
            has_repeats
            or has_legs
            or (self.controller and self.controller.action.max_target_change)
            or (self.wrappers and self.training)
            or self.may_give_no_action
            or self.needs_noise
            or has_weights_file
        ):
            return 3
        return 2 if self.reduced else 1

    def spaces_by_name(self) -> dict[str, Leaf]:
        """Give the space of each observation and action tensor."""
        parts = {Role.OBSERVATION: leaves(self.observation_space), Role.ACTION: leaves(self.action_space)}
        return {spec.name: parts[spec.role][spec.path] for spec in self.signature.having(*parts)}

    @property
    def own_controller(self) -> Controller | None:
        """Give the controller, unless wrappers stand between it and the signature."""
        return None if self.wrappers else self.controller

    def sensor_of(self, spec: TensorSpec) -> str | None:
        """Say which sensor of a controller the tensor is, or "" for its action."""
        is_its_own = self.own_controller and spec.role in (Role.OBSERVATION, Role.ACTION)
        return "".join(map(str, spec.path)) if is_its_own else None

    def element_names(self, spec: TensorSpec) -> tuple[str, ...]:
        sensor = self.sensor_of(spec)
        return self.controller.element_names(sensor) if self.controller and sensor is not None else ()

    @property
    def index_ranges(self) -> dict[str, tuple[int, int]]:
        return index_ranges(self.signature, self.observation_space)

    def to_json(self) -> dict[str, Any]:
        optional = {
            "id": self.id or None,
            "checkpoint_sha256": self.checkpoint_sha256 or None,
            "metadata": self.metadata or None,
            "wrappers": list(self.wrappers) or None,
            "wrappers_left": to_plain(self.wrappers_left) or None,
            "controller": self.controller and self.controller.to_json(),
            "may_give_no_action": self.may_give_no_action or None,
            "needs_noise": self.needs_noise or None,
            "steps_per_plan": self.steps_per_plan if self.steps_per_plan > 1 else None,
            "work": self.work or None,
            "training": self.training,
            "tuned_from": self.tuned_from,
        }
        return {
            "format_version": self.format_version,
            "kind": self.kind,
            "source": to_plain(self.source),
            "observation_space": space_json.to_json(self.observation_space),
            "action_space": space_json.to_json(self.action_space),
            "signature": self.signature.to_json(),
            "built_in": to_plain(self.built_in),
            "facts": to_plain(self.facts),
            "notes": self.notes,
            "findings": to_plain(self.findings),
            "constant_outputs": self.constant_outputs,
            **{key: value for key, value in optional.items() if value is not None},
            "targets": {name: info.to_json() for name, info in self.targets.items()},
            "files": self.files,
        }

    def dumps(self) -> str:
        return json.dumps(self.to_json(), indent=2, allow_nan=False) + "\n"

    def embedded(self, target: str, info: TargetInfo) -> str:
        """The copy that one target's file carries, which cannot hold that file's own hash."""
        return replace(self, targets={target: info}, files={}, training=None).dumps()

    @classmethod
    def from_json(cls, data: Any, origin: str = MANIFEST_FILE) -> Manifest:
        with as_input_error(f"{origin} is not a valid policyport manifest", "Export the policy again."):
            version = from_plain(data, _Versioned).format_version
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{origin} has format_version {version}, and this policyport reads up to "
                    f"{FORMAT_VERSION}. Upgrade policyport."
                )
            parts = {
                **{key: space_json.from_json(data[key]) for key in ("observation_space", "action_space")},
                "findings": read_findings(data, {"notes": Level.NOTE}),
                "controller": Controller.from_json(data["controller"]) if "controller" in data else None,
            }
            manifest = from_plain(data | parts, cls)
            _check_consistent(manifest)
        return manifest


def _check_consistent(manifest: Manifest) -> None:
    manifest.signature.check()
    for name in manifest.files:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not path.parts or any(c in name for c in "\\:\0"):
            raise ValueError(f"the file {name!r} is not inside the bundle")
    if manifest.kind == "model":
        return
    for role, space in ((Role.OBSERVATION, manifest.observation_space), (Role.ACTION, manifest.action_space)):
        in_signature = [(spec.path, spec.shape, spec.dtype) for spec in manifest.signature.having(role)]
        if in_signature != [(path, leaf.shape, leaf.dtype) for path, leaf in leaves(space).items()]:
            raise ValueError(f"the {role.value} space and the signature disagree")
    if (
        (controller := manifest.controller)
        and not manifest.wrappers
        and _shapes(controller) != _shapes(manifest)
    ):
        raise ValueError("the controller and the signature disagree")
    if any(min(spec.shape, default=1) < 1 for spec in manifest.signature.having(*Role)):
        raise ValueError("a policy's tensors have fixed shapes")


def _shapes(owner: Controller | Manifest) -> list[dict[KeyPath, tuple[int, ...]]]:
    return [
        {at: x.shape for at, x in leaves(space).items()}
        for space in (owner.observation_space, owner.action_space)
    ]
