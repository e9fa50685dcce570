"""policyport inspect"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from policyport.cli.options import Json
from policyport.cli.terminal import print_json, print_lines, print_table, working

if TYPE_CHECKING:
    from policyport.spec.manifest import Manifest


def inspect(
    path: Annotated[str, typer.Argument(metavar="DIR-OR-CHECKPOINT", help="A bundle, or a checkpoint.")],
    as_json: Json = False,
) -> None:
    """Show what a bundle or a checkpoint holds."""
    with working(as_json):
        from policyport.workflows.inspect import inspect as look

        found = look(path)
    if as_json:
        print_json(found if isinstance(found, dict) else found.to_json())
    elif isinstance(found, dict):
        print_table(("", ""), found.items())
    else:
        _print_manifest(found)


def _print_manifest(manifest: Manifest) -> None:
    from policyport.spec.spaces import describe

    source, signature = manifest.source, manifest.signature
    facts = {
        manifest.kind: f"{source.algorithm} from {source.framework} {source.file}",
        "observation": describe(manifest.observation_space),
        "action": describe(manifest.action_space),
        "targets": ", ".join(manifest.targets),
    }
    if manifest.kind == "model":
        del facts["observation"], facts["action"]
    print_table(("", ""), facts.items())
    sides = (("in", signature.inputs), ("out", signature.outputs))
    print_table(
        ("", "name", "type", "shape"),
        ((side, spec.name, spec.dtype, spec.shape_text) for side, specs in sides for spec in specs),
    )
    print_table(("built in", ""), ((stage.name, stage.detail) for stage in manifest.built_in))
    print_lines("Note: ", manifest.notes)
