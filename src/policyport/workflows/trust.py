"""A bundle's C is a program. It runs only if this machine wrote it, or the user trusts it."""

import filecmp
import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path

from policyport.bundle.reading import Bundle, command_to_add
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.targets import ONNX, WEIGHTS_SUFFIX, C
from policyport.contract.training import ACT, STEP, TRAIN_FOLDER
from policyport.targets import c
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.targets.c.authorship import is_recorded
from policyport.targets.onnx import read_graph

_log = logging.getLogger(__name__)
_OTHER_TARGETS = "Or choose other targets with --target."
_POLICY_FILES = tuple(f"{C.path}/policy{end}" for end in (".c", ".h", WEIGHTS_SUFFIX))


def require_trusted(
    bundle: Bundle, targets: Iterable[str], trust: bool, *, instead: str = _OTHER_TARGETS
) -> None:
    """Raise InputError if running `targets` would compile C that this machine did not write.

    The manifest's hashes prove nothing here, since whoever changes a file can change its hash. A file is ours
    if this user's record has it, or if writing it again from policy.onnx gives the same bytes.
    `instead` is a sentence on how the command does without C.
    """
    if trust or C.name not in set(targets) or C.name not in bundle.manifest.targets:
        return
    bundle.require_target(C.name)
    unknown = [name for name in _compiled_files(bundle) if not is_recorded(bundle.folder / name)]
    same = _same_when_rewritten(bundle) if set(unknown) & set(_POLICY_FILES) else []
    if foreign := [name for name in unknown if name not in same]:
        sentences = (
            f"This machine did not write {', '.join(foreign)} in {bundle.folder}, and compiled C can do "
            "anything that you can. If you trust whoever made the bundle, pass --trust.",
            instead,
            f"To replace its C with your own, in float32, run: {command_to_add(C.name, bundle.folder)}",
        )
        raise InputError(" ".join(filter(None, sentences)))


def _compiled_files(bundle: Bundle) -> list[str]:
    """List them by the names that runners and packages open, as the manifest may leave one out."""
    programs = () if bundle.manifest.training is None else (ACT, STEP)
    names = [*_POLICY_FILES, *(f"{TRAIN_FOLDER}/{x}{end}" for x in programs for end in C.program_suffixes)]
    names = [x for x in names if not x.endswith(WEIGHTS_SUFFIX) or (bundle.folder / x).exists()]
    if missing := [name for name in names if not (bundle.folder / name).is_file()]:
        raise InputError(f"{bundle.folder} lacks {', '.join(missing)}. Copy the bundle or export it again.")
    return names


def _same_when_rewritten(bundle: Bundle) -> list[str]:
    """Write the policy's C again, as an export from the bundle does. List the files that are alike."""
    _log.info("Writing the bundle's C again, to compare it")
    bundle.require_target(ONNX.name)
    manifest = bundle.manifest
    with (
        tempfile.TemporaryDirectory(prefix="policyport-") as scratch,
        as_input_error(f"The C of {bundle.folder} cannot be written again", "If you trust it, pass --trust."),
    ):
        policy = PolicyGraph(read_graph(bundle.folder / ONNX.path), manifest, manifest.targets["onnx"].batch)
        c.write(policy, Path(scratch), TargetOptions.of(manifest))
        return filecmp.cmpfiles(bundle.folder, scratch, _POLICY_FILES, shallow=False)[0]
