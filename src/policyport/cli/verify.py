"""policyport verify"""

from typing import Annotated

from typer import Option

import policyport
from policyport.cli.options import (
    Bundle,
    Columns,
    Env,
    Episodes,
    Json,
    Provider,
    TargetReturn,
    Tolerance,
    TrustC,
    Verbose,
    column_map,
)
from policyport.cli.results import print_report
from policyport.cli.terminal import working


def verify(
    bundle: Bundle,
    trace: Annotated[
        str | None, Option(metavar="FILE", help="A trace or a log to replay, instead of the bundle's.")
    ] = None,
    column: Columns = None,
    env: Env = None,
    target: Annotated[
        list[str] | None, Option(metavar="NAME", help="Run only this target, instead of all.")
    ] = None,
    tolerance: Tolerance = None,
    episodes: Episodes = 3,
    target_return: TargetReturn = None,
    trust: TrustC = False,
    provider: Provider = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check a bundle's hashes, and replay its trace in every target."""
    with working(as_json, verbose):
        report = policyport.verify(
            bundle,
            trace=trace,
            columns=column_map(column),
            env=env,
            target=target,
            tolerance=tolerance,
            episodes=episodes,
            target_return=target_return,
            trust=trust,
            provider=provider,
        )
    targets = dict.fromkeys(check.target for check in report.checks)
    print_report(report, as_json, f"Verified {bundle} in {', '.join(targets)}")
