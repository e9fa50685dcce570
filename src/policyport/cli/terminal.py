"""What every command does with the terminal: progress while it works, then one result or one error."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import IO, Any

import typer

from policyport.spec.errors import PolicyportError, VerificationError
from policyport.spec.names import printable
from policyport.workflows.progress import listening

VERIFICATION_FAILED, BAD_INPUT = 1, 2


@contextmanager
def working(as_json: bool) -> Iterator[None]:
    """Show progress, hold back what frameworks print, and end an expected failure with its exit status."""
    try:
        with _held_back() as terminal, _progress(terminal), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the result shows ours
            yield
    except PolicyportError as error:
        report = error.report.to_json() if isinstance(error, VerificationError) else None
        if as_json:
            print_json({**(report or {}), "error": str(error)})
        typer.echo(f"Error: {printable(str(error))}", err=True)
        raise typer.Exit(VERIFICATION_FAILED if report else BAD_INPUT) from None


@contextmanager
def _held_back() -> Iterator[IO[str]]:
    """Divert both output streams, also those of native code. Gives the real standard error.

    What was diverted is shown only after an unexpected failure, or with POLICYPORT_DEBUG set.
    """
    if os.environ.get("POLICYPORT_DEBUG"):
        with redirect_stdout(sys.stderr):
            yield sys.stderr
        return
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            with ExitStack() as undo:
                terminal = undo.enter_context(os.fdopen(os.dup(2), "w", errors="replace"))
                for descriptor in (1, 2):
                    saved = os.dup(descriptor)
                    undo.callback(os.close, saved)
                    undo.callback(os.dup2, saved, descriptor)
                    os.dup2(log.fileno(), descriptor)
                undo.callback(sys.stdout.flush)
                undo.enter_context(redirect_stdout(sys.stderr))
                yield terminal
        except PolicyportError:
            raise
        except Exception:
            log.seek(0)
            typer.echo(log.read(), err=True, nl=False)
            raise


@contextmanager
def _progress(terminal: IO[str]) -> Iterator[None]:
    if not terminal.isatty():
        with listening(lambda step: print(f"{printable(step)}...", file=terminal, flush=True)):
            yield
        return
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner = Spinner("dots", "Starting")
    live = Live(
        spinner, console=Console(file=terminal), transient=True, redirect_stdout=False, redirect_stderr=False
    )
    with live, listening(lambda step: spinner.update(text=Text(printable(step)))):
        yield


def print_json(result: Any) -> None:
    typer.echo(json.dumps(result, indent=2))


def print_lines(label: str, lines: Iterable[str]) -> None:
    for line in lines:
        typer.echo(f"{label}{printable(line)}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_header=any(headings))
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 160).print(table)
