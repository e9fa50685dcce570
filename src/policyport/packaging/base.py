"""What every kind of package takes and gives, and the helpers with which it is written and checked."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from policyport.bundle.folders import folders_in, overwrite_folders
from policyport.bundle.reading import Bundle
from policyport.contract.errors import VerificationError, as_input_error
from policyport.contract.findings import LABELS, Finding, Level
from policyport.contract.manifest import REPORT_FILE
from policyport.contract.settings import Settings
from policyport.contract.targets import ONNX, WEIGHTS_SUFFIX
from policyport.targets.base import PolicyGraph
from policyport.targets.onnx import read_graph
from policyport.verification.report import Report


@dataclass(frozen=True)
class PackageOptions:
    name: str
    backend: str | None = None
    java_package: str | None = None
    settings: Settings = field(default_factory=dict)  # what `--set` gives


@dataclass(frozen=True)
class Package:
    name: str
    folder: Path
    findings: list[Finding]  # how to use it, and what remains the caller's job

    @property
    def notes(self) -> list[str]:
        """Spell out each finding as a line of text."""
        return spelled_out(self.findings)


def spelled_out(findings: list[Finding]) -> list[str]:
    return [f"{LABELS[x.level]}{x}." if x.level is Level.LEFT_TO_USER else str(x) for x in findings]


def read_policy(bundle: Bundle) -> PolicyGraph:
    bundle.require_target("onnx")
    graph = read_graph(bundle.folder / ONNX.path)
    manifest = replace(bundle.manifest, training=None)  # so no weight needs its name
    return PolicyGraph(graph, manifest, manifest.targets["onnx"].batch)


def write_file(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def c_suffixes(bundle: Bundle, stem: str) -> list[str]:
    """List the endings of the files that the bundle's C source `stem` is compiled from."""
    return [".h", ".c", *([WEIGHTS_SUFFIX] if f"{stem}{WEIGHTS_SUFFIX}" in bundle.manifest.files else [])]


def copy_file(bundle: Bundle, name: str, path: Path) -> None:
    """Copy a file of the bundle that has been checked against its hash, less any folders in it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(bundle.folder / name, path)
    overwrite_folders(path, folders_in(bundle))


def stored_tolerance(bundle: Bundle) -> float:
    with as_input_error(f"{REPORT_FILE} in {bundle.folder} has no tolerance", "Export the policy again."):
        return float(bundle.report()["tolerance"])


def require_passed(report: Report) -> None:
    if not report.passed:
        raise VerificationError(f"The package was not written, because {report.failure()}", report)
