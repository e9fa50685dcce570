"""The command line: arguments in, tables out. Commands import their work only when they run."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from policyport._version import __version__
from policyport.cli import bench, compare, diagnose, export, finetune, inspect, package, run, serve, verify

app = typer.Typer(
    help="Export a whole reinforcement-learning policy, and prove that each file acts like the original.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # plain help starts several times faster
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command(cls=export.ExportCommand)(export.export)
for command in (
    verify.verify,
    diagnose.diagnose,
    compare.compare,
    inspect.inspect,
    run.run,
    bench.bench,
    finetune.finetune,
    serve.serve,
    package.package,
):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"policyport {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if sys.argv[1:2] == ["export"]:
        # Importing a framework makes millions of objects that last. Scanning them costs a second or more.
        gc.set_threshold(200_000, 50, 50)
        atexit.register(gc.freeze)
    app(prog_name="policyport")
