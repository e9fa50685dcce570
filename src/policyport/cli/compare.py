"""policyport compare"""

from typing import Annotated

from typer import Argument, Exit, Option

import policyport
from policyport.cli.options import Columns, Env, Json, TargetReturn, TrustC, Verbose, column_map
from policyport.cli.terminal import VERIFICATION_FAILED, print_json, print_lines, print_table, working


def compare(
    old: Annotated[str, Argument(metavar="OLD", help="The bundle that runs now.")],
    new: Annotated[str, Argument(metavar="NEW", help="The bundle that is to replace it.")],
    env: Env = None,
    trace: Annotated[
        str | None, Option(metavar="FILE", help="A trace or a log to compare actions on.")
    ] = None,
    column: Columns = None,
    target: Annotated[
        str | None,
        Option(metavar="NAME", help="Only this target, instead of onnx and each in lower precision."),
    ] = None,
    max_loss: Annotated[
        float, Option(metavar="X", help="The share of the return's gain that may be lost.")
    ] = 0.03,
    target_return: TargetReturn = None,
    trust: TrustC = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check a new bundle against the old. Exits with 1 unless it is the same, no worse or better."""
    with working(as_json, verbose):
        found = policyport.compare(
            old,
            new,
            env=env,
            trace=trace,
            columns=column_map(column),
            target=target,
            max_loss=max_loss,
            target_return=target_return,
            trust=trust,
        )
    if as_json:
        print_json(found.to_json())
    else:
        if found.changes:
            print_table(
                ("changed", "", "old", "new"), ((x.part, x.name, x.old, x.new) for x in found.changes)
            )
        if found.actions and found.verdict != "same":
            rows = ((x.element, f"{x.mean:.3g}", f"{x.largest:.3g}") for x in found.actions)
            print_table((f"action in {found.target}", "mean difference", "largest"), rows)
        print_lines("", [f"Verdict: {found.verdict}. {found.reason}"])
    if not found.passed:
        raise Exit(VERIFICATION_FAILED)
