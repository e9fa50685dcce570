"""policyport diagnose"""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

import policyport
from policyport.cli.options import Bundle, Columns, Json, Tolerance, Verbose, column_map
from policyport.cli.terminal import VERIFICATION_FAILED, print_json, print_lines, working


def diagnose(
    bundle: Bundle,
    log: Annotated[str, typer.Argument(metavar="LOG", help="An .npz, CSV or Parquet file of steps.")],
    column: Columns = None,
    tolerance: Tolerance = None,
    html: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Where to write the plots, instead of a temporary file."),
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Name what is wrong in a log from the field. Exits with 1 if anything is."""
    with working(as_json, verbose), tempfile.TemporaryDirectory() as scratch:
        page = Path(html or Path(scratch, "page.html"))
        found = policyport.diagnose(bundle, log, columns=column_map(column), tolerance=tolerance, html=page)
        if found.findings and not html:
            html = str(page.rename(Path(tempfile.mkdtemp(prefix="policyport-"), "diagnosis.html")))
    if as_json:
        print_json(found.to_json() | {"html": html})
    else:
        for number, finding in enumerate(found.findings, 1):
            first, last = finding.steps
            print_lines("", [f"{number}. {finding.input}: {finding.cause}, in steps {first} to {last}"])
            print_lines("   ", [finding.text])
        print_lines("", found.notes)
        verdict = f"The plots are in {html}" if found.findings else "Nothing was found."
        print_lines(
            "", [f"Read {found.steps:,} steps, and compared the actions of {found.compared:,}. {verdict}"]
        )
    if found.findings:
        raise typer.Exit(VERIFICATION_FAILED)
