"""policyport run"""

from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import policyport
from policyport.cli.options import Bundle, Episodes, Json, Provider, Target, TargetReturn, Threads, Verbose
from policyport.cli.results import print_findings, print_walks
from policyport.cli.terminal import VERIFICATION_FAILED, print_json, print_lines, print_table, working
from policyport.contract.findings import Level
from policyport.contract.walks import summary
from policyport.verification.display import loads_text

if TYPE_CHECKING:
    from policyport.workflows.run import Rollouts


def run(
    bundle: Bundle,
    env: Annotated[str, Option(metavar="ID", help="A Gymnasium id, file.py:factory, or a MuJoCo scene.")],
    episodes: Episodes = 10,
    target: Target = "onnx",
    seed: Annotated[int, Option(metavar="S", min=0, help="The first episode's seed.")] = 0,
    max_steps: Annotated[
        int, Option(metavar="N", min=1, help="Cut an episode off after this many.")
    ] = 100_000,
    target_return: TargetReturn = None,
    command: Annotated[
        str | None, Option(metavar="X,Y,TURN", help="In a scene: the speeds to follow, 0.5,0,0.")
    ] = None,
    seconds: Annotated[float | None, Option(metavar="S", help="In a scene: an episode's length, 10.")] = None,
    latency: Annotated[
        float | None, Option(metavar="S", help="In a scene: the seconds until targets take effect.")
    ] = None,
    noise: Annotated[
        float | None, Option(metavar="X", help="In a scene: the sensors' noise, where 1 is training's usual.")
    ] = None,
    push: Annotated[
        float | None, Option(metavar="M/S", help="In a scene: push the base this hard every 2 s.")
    ] = None,
    min_return: Annotated[
        float | None, Option(metavar="X", help="Exit with 1 if the mean return is lower.")
    ] = None,
    video: Annotated[str | None, Option(metavar="FILE", help="Record the first episode.")] = None,
    threads: Threads = 1,
    provider: Provider = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Play episodes with an exported policy, and show their returns. Exits with 1 if a robot falls."""
    with working(as_json, verbose):
        played = policyport.run(
            bundle,
            env,
            episodes=episodes,
            target=target,
            seed=seed,
            max_steps=max_steps,
            target_return=target_return,
            command=command,
            seconds=seconds,
            latency=latency,
            noise=noise,
            push=push,
            min_return=min_return,
            video=video,
            threads=threads,
            provider=provider,
        )
    if as_json:
        result = {
            "passed": played.passed,
            "failures": played.failures,
            "env": env,
            "target": target,
            "mean_return": played.mean_return,
            "returns": played.returns,
            "lengths": [episode.steps for episode in played.episodes],
            **played.walk,
            "warnings": list(played.warnings),
            "findings": [finding.to_json() for finding in played.findings],
        }
        print_json(result)
    else:
        _print_episodes(played)
    if not played.passed:
        raise Exit(VERIFICATION_FAILED)


def _print_episodes(played: "Rollouts") -> None:
    if played.walk:
        print_walks({str(x.seed): summary([x.walk]) for x in played.episodes if x.walk}, "seed")
        print_lines("", loads_text(played.walk))
    else:
        rows = [
            (x.seed, x.steps if x.finished else f"{x.steps} (cut off)", f"{x.total_reward:.1f}")
            for x in played.episodes
        ]
        print_table(("seed", "steps", "return"), rows)
        print_lines("", [f"Mean return: {played.mean_return:.1f}"])
    print_findings(played.findings, Level)
    print_lines("Failed: ", played.failures)
