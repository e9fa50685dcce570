"""Options that several commands share."""

from __future__ import annotations

from typing import Annotated

import typer

Bundle = Annotated[str, typer.Argument(metavar="DIR", help="The folder that export wrote.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]
Target = Annotated[
    str, typer.Option(metavar="NAME", help="Which file to run: onnx, tflite, savedmodel or c.")
]
Env = Annotated[
    str | None,
    typer.Option(metavar="ID", help="A Gymnasium id or file.py:factory, in which to play episodes."),
]
Episodes = Annotated[int, typer.Option(metavar="N", min=1, help="How many episodes to play.")]
TargetReturn = Annotated[
    float | None, typer.Option(metavar="R", help="The return that a return-conditioned policy aims for.")
]
Tolerance = Annotated[
    float, typer.Option(metavar="X", help="How far a continuous action may be off, as a share of its scale.")
]
