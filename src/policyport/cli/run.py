"""policyport run"""

from __future__ import annotations

from typing import Annotated

from typer import Option

from policyport.cli.options import Bundle, Episodes, Json, Target, TargetReturn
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
) -> None:
    """Play episodes with an exported policy, and show their returns."""
    with working(as_json):
        from policyport.workflows.run import run as play

        played = play(
            bundle,
            env,
            episodes=episodes,
            target=target,
            seed=seed,
            max_steps=max_steps,
            target_return=target_return,
        )
    returns = [episode.total_reward for episode in played]
    mean = sum(returns) / len(returns)
    if as_json:
        lengths = [episode.steps for episode in played]
        print_json(
            {"env": env, "target": target, "mean_return": mean, "returns": returns, "lengths": lengths}
        )
        return
    print_table(
        ("seed", "steps", "return"),
        ((e.seed, f"{e.steps}{'' if e.finished else ' (cut off)'}", f"{e.total_reward:.1f}") for e in played),
    )
    print_lines("", [f"Mean return: {mean:.1f}"])
