"""Packages for consumers that run a bundle's files themselves. Each kind is one module with `write`."""

from __future__ import annotations

import importlib
from pathlib import Path

from policyport.deploy.names import bundle_folder, check_model_name
from policyport.deploy.packaging.base import Package, PackageOptions
from policyport.runtime.policy import require_policy
from policyport.spec.bundle import PathLike, open_bundle
from policyport.spec.errors import InputError

KINDS = {"triton": "triton", "tf-serving": "tf_serving", "android": "android"}


def package(
    path: PathLike,
    kind: str,
    out: PathLike,
    *,
    name: str | None = None,
    backend: str | None = None,
    java_package: str | None = None,
) -> Package:
    if kind not in KINDS:
        raise InputError(f"Cannot package for {kind!r}. Choose from: {', '.join(KINDS)}.")
    if kind != "android" and (backend or java_package):
        raise InputError("--backend and --java-package are only for --for android. Leave them out.")
    with open_bundle(path) as bundle:
        require_policy(bundle.manifest)
        name = check_model_name(bundle_folder(path).name if name is None else name, "Choose one with --name.")
        writer = importlib.import_module(f"{__name__}.{KINDS[kind]}")
        return writer.write(bundle, Path(out), PackageOptions(name, backend, java_package))
