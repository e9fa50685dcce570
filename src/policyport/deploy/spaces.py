"""Servers and apps deal in named tensors, while a manifest's spaces are trees."""

from __future__ import annotations

from policyport.spec.manifest import Manifest
from policyport.spec.signature import Role
from policyport.spec.spaces import Leaf, leaves


def spaces_by_name(manifest: Manifest) -> dict[str, Leaf]:
    """The space of each observation and action tensor."""
    spaces = {
        Role.OBSERVATION: leaves(manifest.observation_space),
        Role.ACTION: leaves(manifest.action_space),
    }
    return {spec.name: spaces[spec.role][spec.path] for spec in manifest.signature.having(*spaces)}
