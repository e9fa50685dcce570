"""policyport bench"""

from dataclasses import asdict
from typing import Annotated

from typer import Option

import policyport
from policyport.cli.options import Bundle, Json, Provider, Threads, TrustC, Verbose
from policyport.cli.terminal import print_json, print_lines, print_table, working


def bench(
    bundle: Bundle,
    target: Annotated[list[str] | None, Option(metavar="NAME", help="Time only this target.")] = None,
    batch: Annotated[int, Option(metavar="N", min=1, help="The rows in a batch.")] = 256,
    seconds: Annotated[float, Option(metavar="S", help="How long to take each measurement for.")] = 0.5,
    trust: TrustC = False,
    threads: Threads = 1,
    provider: Provider = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show each target's time for one step, batch throughput, size and load time."""
    with working(as_json, verbose):
        result = policyport.bench(
            bundle,
            target=target,
            batch=batch,
            seconds=seconds,
            trust=trust,
            threads=threads,
            provider=provider,
        )
    if as_json:
        print_json(asdict(result))
        return
    headings = ("target", "step p50", "step p99", f"rows/s at batch {batch}", "size", "load", "first load")
    rows = []
    for timing in result.timings:
        speed = (f"{timing.p50_us:,.1f} µs", f"{timing.p99_us:,.1f} µs", f"{timing.rows_per_second:,.0f}")
        loads = (f"{timing.load_ms:,.1f} ms", f"{timing.first_load_ms:,.0f} ms")
        rows.append((timing.target, *speed, f"{timing.size_bytes / 1000:,.1f} kB", *loads))
    print_table(headings, rows)
    if queued := [f"{x.target} {x.queued_us:,.1f} µs" for x in result.timings if x.queued_us is not None]:
        print_lines("", [f"Those steps plan a chunk. One that takes from the queue: {', '.join(queued)}."])
    print_lines("", (str(x.provider_share) for x in result.timings if x.provider_share))
    print_lines("Not run: ", (f"{name}: {reason}" for name, reason in result.not_run.items()))
    print_lines("", ["Timed from Python, with its input checks. The first load also imports or compiles."])
