"""policyport run"""

from typing import Annotated

from typer import Option

import policyport
from policyport.cli.options import Bundle, Episodes, Json, Target, TargetReturn, Verbose
from policyport.cli.terminal import print_json, print_lines, print_table, working


def run(
    bundle: Bundle,
    env: Annotated[str, Option(metavar="ID", help="A Gymnasium id, or file.py:factory.")],
    episodes: Episodes = 10,
    target: Target = "onnx",
    seed: Annotated[int, Option(metavar="S", min=0, help="The first episode's seed.")] = 0,
    max_steps: Annotated[
        int, Option(metavar="N", min=1, help="Cut an episode off after this many.")
    ] = 100_000,
    target_return: TargetReturn = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Play episodes with an exported policy, and show their returns."""
    with working(as_json, verbose):
        played = policyport.run(
            bundle,
            env,
            episodes=episodes,
            target=target,
            seed=seed,
            max_steps=max_steps,
            target_return=target_return,
        )
    mean = played.mean_return
    if as_json:
        lengths = [episode.steps for episode in played.episodes]
        print_json(
            {"env": env, "target": target, "mean_return": mean, "returns": played.returns, "lengths": lengths}
        )
        return
    print_table(
        ("seed", "steps", "return"),
        (
            (e.seed, f"{e.steps}{'' if e.finished else ' (cut off)'}", f"{e.total_reward:.1f}")
            for e in played.episodes
        ),
    )
    print_lines("", [f"Mean return: {mean:.1f}"])
