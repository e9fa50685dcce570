"""policyport inspect"""

from typing import Annotated, Any

import typer

import policyport
from policyport.cli.options import Json, Verbose, pairs
from policyport.cli.terminal import print_json, print_lines, print_table, working


def inspect(
    path: Annotated[str, typer.Argument(metavar="DIR-OR-CHECKPOINT", help="A bundle, or a checkpoint.")],
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="NAME=VALUE", help="A fact that a controller's file lacks. Repeatable."
        ),
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show what a bundle or a checkpoint holds."""
    with working(as_json, verbose):
        found = policyport.inspect(path, settings=pairs(settings or [], "--set", "a value", "period=0.02"))
    if as_json:
        print_json(found)
    elif "format_version" in found:
        _print_manifest(found)
    elif "controller" in found:
        _print_controller(found["controller"], [found["kind"], *found["notes"]])
    else:
        print_table(("", ""), found.items())


def _print_manifest(data: dict[str, Any]) -> None:
    from policyport.contract.manifest import Manifest
    from policyport.contract.spaces import describe

    manifest = Manifest.from_json(data)
    source, signature = manifest.source, manifest.signature
    facts: dict[str, str] = {manifest.kind: f"{source.algorithm} from {source.framework} {source.file}"}
    if manifest.id:
        facts["id"] = manifest.id
    if manifest.kind != "model":
        facts["observation"] = describe(manifest.observation_space)
        facts["action"] = describe(manifest.action_space)
    facts["targets"] = ", ".join(
        f"{name} in {info.precision.name}" if info.precision else name
        for name, info in manifest.targets.items()
    )
    print_table(("", ""), facts.items())
    sides = (("in", signature.inputs), ("out", signature.outputs))
    tensors = ((side, spec.name, spec.dtype, spec.shape_text) for side, specs in sides for spec in specs)
    print_table(("", "name", "type", "shape"), tensors)
    print_table(("built in", ""), ((stage.name, stage.detail) for stage in manifest.built_in))
    if manifest.metadata:
        print_table(("metadata", ""), manifest.metadata.items())
    print_lines("Note: ", manifest.notes)
    if manifest.controller:
        _print_controller(data["controller"], ["its controller"])


def _print_controller(controller: dict[str, Any], comments: list[str]) -> None:
    """Print a file that --controller takes. YAML's escapes keep any name from acting on the terminal."""
    import yaml

    given = {key: value for key, value in controller.items() if value not in (None, [])}
    heading = "".join(f"# {comment.encode('unicode_escape').decode()}\n" for comment in comments)
    typer.echo(heading + yaml.safe_dump(given, default_flow_style=None, sort_keys=False, width=100), nl=False)
