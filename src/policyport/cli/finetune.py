"""policyport finetune"""

from typing import Annotated

from typer import Option

import policyport
from policyport.cli.options import TARGET_LIST, Bundle, Json, TrustC, Verbose
from policyport.cli.results import print_report
from policyport.cli.terminal import print_json, working


def finetune(
    bundle: Bundle,
    out: Annotated[str, Option("--out", "-o", metavar="NEW", help="The tuned bundle's folder.")],
    env: Annotated[
        str | None, Option(metavar="ID", help="A Gymnasium id or file.py:factory to learn in.")
    ] = None,
    trace: Annotated[str | None, Option(metavar="FILE", help="For imitation: the actions to fit.")] = None,
    steps: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Environment steps, 100,000. For imitation, updates: 5,000."),
    ] = None,
    target: Annotated[str, Option(metavar="NAME", help=f"The engine that learns: {TARGET_LIST}.")] = "onnx",
    seed: Annotated[int, Option(metavar="S", min=0, help="For episodes, exploration and batches.")] = 0,
    learning_rate: Annotated[
        float | None, Option(metavar="X", help="At the start, instead of the objective's own.")
    ] = None,
    discount: Annotated[float, Option(metavar="X", help="Of future rewards, per step.")] = 0.99,
    trust: TrustC = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Keep training a bundle that was exported with --train. Run it again to resume."""
    with working(as_json, verbose):
        tuned = policyport.finetune(
            bundle,
            out,
            env=env,
            trace=trace,
            steps=steps,
            target=target,
            seed=seed,
            learning_rate=learning_rate,
            discount=discount,
            trust=trust,
        )
    if as_json:
        print_json({**tuned.report.to_json(), "tuned_from": tuned.tuned_from, "resumed_at": tuned.resumed_at})
        return
    score, best_step = tuned.tuned_from["score"], tuned.tuned_from["best_step"]
    before, after = ("unknown" if x is None else f"{x:.4g}" for x in (score["before"], score["after"]))
    verdict = f"The {score['kind']} went from {before} to {after}, at step {best_step:,}."
    print_report(tuned.report, as_json, f"{verdict} Verified, and written to {out}")
