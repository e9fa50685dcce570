"""Saying what a bundle or a checkpoint holds."""

from __future__ import annotations

from pathlib import Path

from policyport.spec.bundle import is_bundle, open_bundle
from policyport.spec.errors import InputError
from policyport.spec.manifest import Manifest
from policyport.spec.user_code import names_code
from policyport.workflows.isolation import quiet


def inspect(path: str) -> Manifest | dict[str, str]:
    """A bundle's manifest, or facts about a checkpoint, none of whose code is run."""
    if is_bundle(path):
        with open_bundle(path) as bundle:
            bundle.check()
            return bundle.manifest
    if names_code(path):
        raise InputError(f"{path} is code, and inspect reads files. Export it, then inspect the bundle.")
    from policyport import sources

    with quiet():
        found = Path(sources.locate(path))
        adapter = sources.adapter_for(found)
        return {"kind": adapter.NAME, **adapter.describe(found)}
