"""Options that several commands share."""

from typing import Annotated

from typer import Argument, Option

from policyport.contract.errors import InputError
from policyport.contract.targets import TARGETS

TARGET_LIST = ", ".join(TARGETS)

Bundle = Annotated[str, Argument(metavar="DIR", help="The folder that export wrote.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show each stage, with its time.")]
Target = Annotated[str, Option(metavar="NAME", help=f"Which file to run: {TARGET_LIST}.")]
Env = Annotated[
    str | None,
    Option(metavar="ID", help="A Gymnasium id, file.py:factory or MuJoCo scene, in which to play episodes."),
]
Episodes = Annotated[int, Option(metavar="N", min=1, help="How many episodes to play.")]
TargetReturn = Annotated[
    float | None, Option(metavar="R", help="The return that a return-conditioned policy aims for.")
]
Tolerance = Annotated[
    float | None,
    Option(
        metavar="X",
        help="How far a continuous action may be off, as a share of its scale: 1e-4, or a bundle's own.",
    ),
]
Threads = Annotated[int, Option(metavar="N", min=1, help="How many threads share one step.")]
Provider = Annotated[
    str | None,
    Option(metavar="NAME", help="Run the ONNX file on this provider of onnxruntime, such as cuda."),
]
Columns = Annotated[
    list[str] | None,
    Option(
        metavar="TENSOR=COLUMNS",
        help="A log's own names for a tensor: a list, or a pattern such as q_{}. Repeatable.",
    ),
]
TrustC = Annotated[bool, Option("--trust", help="Run C that this machine did not write.")]


def pairs(texts: list[str], flag: str, second: str, example: str) -> dict[str, str]:
    """Read the values of a repeatable option such as --set NAME=VALUE."""
    for text in texts:
        if "=" not in text:
            raise InputError(f"{flag} {text} lacks {second}. Write it like {example}.")
    return {name.strip(): value for name, _, value in (text.partition("=") for text in texts)}


def column_map(texts: list[str] | None) -> dict[str, str]:
    return pairs(texts or [], "--column", "its columns", "obs_command=vx,vy,wz")
