"""Packaging a bundle for a consumer that runs its files itself."""

import importlib

from policyport.bundle.reading import bundle_folder, check_model_name, open_bundle
from policyport.contract.errors import InputError
from policyport.contract.settings import Settings
from policyport.files.reading import PathLike, as_path
from policyport.packaging.base import Package, PackageOptions
from policyport.runtime.policy import require_policy
from policyport.workflows.trust import require_trusted

KINDS = {
    "triton": "triton",
    "tf-serving": "tf_serving",
    "android": "android",
    "embedded": "embedded",
    "godot": "games.godot",
    "unity": "games.unity",
}


def package(
    bundle: PathLike,
    kind: str,
    out: PathLike,
    *,
    name: str | None = None,
    backend: str | None = None,
    java_package: str | None = None,
    settings: Settings | None = None,
    trust: bool = False,
) -> Package:
    """Write a bundle's files as a server, an app, a board or a game engine expects them.

    Args:
        bundle: The folder that `export` wrote.
        kind: "triton", "tf-serving", "android", "embedded", "godot" or "unity".
        out: The model repository, or the folder of any other kind of package.
        name: The model's name, instead of that of the bundle's folder.
        backend: For Android, "litert" or "jni", instead of each that the bundle has.
        java_package: For Android, instead of policyport.NAME.
        settings: For a game engine, facts that the bundle lacks, by the names of `--set`.
        trust: Compile, run and ship the bundle's C even if this machine did not write it.

    Returns:
        The model's name, the folder that was written, and notes on using it.

    Raises:
        InputError: The bundle lacks the target that `kind` needs, a game engine would change the policy's
            actions, its C needs `trust`, or `out` holds someone else's files.
        VerificationError: The package does not take the trace's actions. Nothing is written.
    """
    if kind not in KINDS:
        raise InputError(f"Cannot package for {kind!r}. Choose from: {', '.join(KINDS)}.")
    if kind != "android" and (backend or java_package):
        raise InputError("--backend and --java-package are only for --for android. Leave them out.")
    if settings and kind not in ("godot", "unity"):
        raise InputError("--set is only for a game engine's package. Leave it out.")
    with open_bundle(bundle) as stored:
        require_policy(stored.manifest)
        name = bundle_folder(bundle).name if name is None else name
        check_model_name(name, "Choose one with --name.")
        if kind == "embedded":
            require_trusted(stored, ["c"], trust, instead="")
        elif kind == "android" and backend != "litert":
            require_trusted(stored, ["c"], trust, instead="Or leave C out with --backend litert.")
        options = PackageOptions(name, backend, java_package, settings or {})
        writer = importlib.import_module(f"policyport.packaging.{KINDS[kind]}")
        return writer.write(stored, as_path(out), options)
