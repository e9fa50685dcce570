"""policyport package"""

from typing import Annotated

from typer import Option

import policyport
from policyport.cli.options import Bundle, Json, TrustC, Verbose, pairs
from policyport.cli.terminal import print_json, print_lines, working


def package(
    bundle: Bundle,
    kind: Annotated[
        str, Option("--for", metavar="KIND", help="triton, tf-serving, android, embedded, godot or unity.")
    ],
    out: Annotated[
        str, Option("-o", "--out", metavar="OUT", help="The model repository, or the package's folder.")
    ],
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The model's name. [default: that of DIR]")
    ] = None,
    backend: Annotated[
        str | None, Option(metavar="NAME", help="Android: litert or jni. [default: each that DIR has]")
    ] = None,
    java_package: Annotated[
        str | None, Option(metavar="NAME", help="Android: the Java package. [default: policyport.NAME]")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Game engines: a fact that DIR lacks. Repeatable."),
    ] = None,
    trust: TrustC = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Package a bundle for a model server, Android, a microcontroller or a game engine."""
    with working(as_json, verbose):
        written = policyport.package(
            bundle,
            kind,
            out,
            name=name,
            backend=backend,
            java_package=java_package,
            settings=pairs(settings or [], "--set", "a value", "name=value"),
            trust=trust,
        )
    if as_json:
        print_json(
            {"kind": kind, "name": written.name, "folder": str(written.folder), "notes": written.notes}
        )
    else:
        print_lines("", [f"Wrote {written.folder}", *written.notes])
