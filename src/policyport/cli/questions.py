"""Asking for open facts at a terminal."""

import sys
from collections.abc import Sequence
from typing import Any

import typer

from policyport.contract.errors import InputError
from policyport.contract.facts import Question, as_typed
from policyport.contract.names import printable
from policyport.contract.settings import NORMALIZER
from policyport.files.reading import as_path, check_file


def can_ask() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def ask(questions: Sequence[Question]) -> dict[str, Any]:
    """Ask each question until its answer can be read. Raises typer.Abort if the user gives up."""
    typer.echo("The action depends on facts that the files do not give.", err=True)
    return {question.setting.name: _answer(question) for question in questions}


def _answer(question: Question) -> Any:
    setting = question.setting
    usual = None if question.usual is None else as_typed(question.usual, setting.name)
    typer.echo(f"\n{printable(str(question))}", err=True)
    while True:
        answer = typer.prompt(f"{setting.name} (like {setting.example})", usual, err=True).strip()
        try:
            value = setting.read({setting.name: answer})
            if setting is NORMALIZER and value:
                check_file(as_path(value))
        except InputError as error:
            typer.echo(printable(str(error)), err=True)
        else:
            return False if value is False and answer.lower() == "none" else answer
