"""What every command does with the terminal: progress while it works, then one result or one error."""

import json
import logging
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import IO, Any

import typer

from policyport.contract.errors import MissingFacts, PolicyportError, VerificationError, first_line
from policyport.contract.names import printable
from policyport.runtime.silence import dropped

VERIFICATION_FAILED, BAD_INPUT, OUR_BUG = 1, 2, 3
_BUG = (
    "This is a bug in policyport, not a mistake of yours ({}). Please report it, with what the same command "
    "prints when POLICYPORT_DEBUG=1 is set."
)


@contextmanager
def working(as_json: bool, verbose: bool, will_ask: bool = False) -> Iterator[None]:
    """Show progress, hold back what frameworks print, and end a failure with one message and its status.

    A caller that `will_ask` for open facts gets MissingFacts instead.
    """
    is_debugging = os.environ.get("POLICYPORT_DEBUG", "") not in ("", "0")
    try:
        with _held_back(is_debugging) as terminal, _progress(terminal, verbose), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the result shows ours
            yield
    except Exception as error:
        if will_ask and isinstance(error, MissingFacts):
            raise
        if is_debugging:
            typer.echo(printable(traceback.format_exc()), err=True)
        is_bug = not isinstance(error, PolicyportError)
        message = _BUG.format(first_line(error)) if is_bug else str(error)
        report = error.report.to_json() if isinstance(error, VerificationError) else None
        if as_json:
            missing = {"missing": error.facts} if isinstance(error, MissingFacts) else {}
            print_json({**(report or {}), "error": message, **missing})
        typer.echo(f"Error: {printable(message)}", err=True)
        raise typer.Exit(OUR_BUG if is_bug else VERIFICATION_FAILED if report else BAD_INPUT) from None


@contextmanager
def _held_back(is_debugging: bool) -> Iterator[IO[str]]:
    """Drop both output streams, also native code's, unless debugging. Yield the real standard error."""
    with ExitStack() as undo:
        terminal = sys.stderr
        if not is_debugging:
            terminal = undo.enter_context(os.fdopen(os.dup(2), "w", errors="replace"))
            undo.enter_context(dropped(1, 2))
            undo.callback(sys.stdout.flush)
        undo.enter_context(redirect_stdout(sys.stderr))
        yield terminal


class _Stages(logging.Handler):
    """Shows each stage, and then the share of it that is done."""

    def __init__(self, show: Callable[[str, float | None], None]) -> None:
        super().__init__()
        self._show, self._stage = show, ""

    def emit(self, record: logging.LogRecord) -> None:
        if (done := getattr(record, "progress", None)) is None:
            self._stage = printable(record.getMessage())
        self._show(self._stage, done)


@contextmanager
def _progress(terminal: IO[str], verbose: bool) -> Iterator[None]:
    """Show the stages that policyport logs: a line for each, or on a terminal only the latest."""
    logger, start = logging.getLogger("policyport"), time.monotonic()

    def print_line(stage: str, done: float | None) -> None:
        line = f"{time.monotonic() - start:7.2f} s  {stage}" if verbose else f"{stage}..."
        if done is None:
            print(line, file=terminal, flush=True)

    with ExitStack() as undo:
        is_live = terminal.isatty() and not verbose
        handler = _Stages(undo.enter_context(_spinner(terminal)) if is_live else print_line)
        undo.callback(logger.setLevel, logger.level)
        undo.callback(setattr, logger, "propagate", logger.propagate)
        undo.callback(logger.removeHandler, handler)
        logger.setLevel(logging.DEBUG if verbose else logging.INFO)
        logger.propagate = False
        logger.addHandler(handler)
        yield


@contextmanager
def _spinner(terminal: IO[str]) -> Iterator[Callable[[str, float | None], None]]:
    from rich.columns import Columns
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.spinner import Spinner
    from rich.text import Text

    def show(stage: str, done: float | None) -> None:
        spinner.update(text=Text(stage))
        live.update(spinner if done is None else Columns([spinner, ProgressBar(1, done, 30), f"{done:.0%}"]))

    spinner, console = Spinner("dots", "Starting"), Console(file=terminal)
    with Live(spinner, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as live:
        yield show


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
