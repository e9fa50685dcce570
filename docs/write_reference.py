"""Writes docs/reference/ from the code: options, facts, the Python API and the findings' codes."""

import ast
import inspect
import re
import textwrap
from collections import defaultdict
from pathlib import Path

import typer

import policyport
from policyport.cli import app
from policyport.sources.registry import all_settings

FOLDER = Path(__file__).parent / "reference"
LEVELS = ("note", "left_to_user", "warning", "not_checked")
NOTICE = "<!-- Written by `make reference`. Change the code, not this page. -->"


def cell(text):
    return " ".join(text.split()).replace("|", "\\|").replace("<", "&lt;").replace("[", "\\[")


def commands():
    lines = ["# Commands", "", "[Using the commands](../usage.md) has their exit statuses and output."]
    for name, command in typer.main.get_command(app).commands.items():
        lines += ["", f"## policyport {name}", "", command.help, "", "| Option | Means |", "|---|---|"]
        for parameter in command.params:
            flags = [x for x in (*parameter.opts, *parameter.secondary_opts) if x.startswith("-")]
            is_plain = parameter.default is None or isinstance(parameter.default, (bool, list, tuple))
            default = "" if is_plain else f" Default: {parameter.default}."
            spelled = f"{', '.join(flags)} {parameter.metavar or ''}".strip()
            lines.append(f"| `{spelled}` | {cell(parameter.help or '')}{default} |")
    return lines


def facts():
    groups, shared = defaultdict(list, {"every policy": []}), []
    for (name, meaning), subjects in all_settings().items():
        if len(subjects) == 1:
            groups[subjects[0]].append(f"- `{name}`: {cell(meaning)}.")
        else:
            names = ", ".join(re.sub("^an? ", "", subject) for subject in subjects)
            shared.append(f"- `{name}`: {cell(meaning)} ({names}).")
    lines = ["# Facts", "", "[`--set NAME=VALUE`](../facts.md) takes these."]
    for subject, items in (groups | {"several sources": shared}).items():
        lines += ["", f"## For {subject}", "", *items]
    return lines


def signature(name, function):
    parameters = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature([x for x in parameters if x.name != 'self'])}"


def described(name, function, depth):
    summary, _, rest = inspect.getdoc(function).partition("\n\n")
    call = textwrap.fill(signature(name, function), 100, subsequent_indent="    ")
    return [
        "",
        f"{'#' * depth} {name}",
        "",
        summary,
        "",
        "```text",
        call,
        *(["", rest] if rest else []),
        "```",
    ]


def api():
    lines = ["# Python API", "", "Every name here is in the package `policyport`."]
    public = {name: getattr(policyport, name) for name in policyport.__all__}
    for name, function in public.items():
        lines += described(name, function, 2) if inspect.isfunction(function) else []
    for name, kind in ((name, x) for name, x in public.items() if inspect.isclass(x)):
        lines += ["", f"## {name}", "", inspect.getdoc(kind).partition("\n\n")[0]]
        for member, method in vars(kind).items() if name in ("Policy", "Trainer") else ():
            if inspect.isfunction(method) and method.__doc__ and not member.startswith("_"):
                lines += described(f"{name}.{member}", method, 3)
    return lines


def template(node, tree):
    """Spell the text that `node` gives, with an ellipsis for each part that varies."""
    if isinstance(node, ast.Name):
        assignments = (x for x in ast.walk(tree) if isinstance(x, ast.Assign) and x.lineno < node.lineno)
        earlier = [x for x in assignments if ast.unparse(x.targets[0]) == node.id]
        return template(max(earlier, key=lambda x: x.lineno).value, tree) if earlier else "…"
    if isinstance(node, ast.JoinedStr):
        return "".join(x.value if isinstance(x, ast.Constant) else "…" for x in node.values)
    return node.value if isinstance(node, ast.Constant) else "…"


def findings():
    found = {}
    for path in sorted(Path(policyport.__file__).parent.rglob("*.py")):
        tree = ast.parse(path.read_text("utf-8"))
        for call in (x for x in ast.walk(tree) if isinstance(x, ast.Call) and len(x.args) > 1):
            if ast.unparse(call.func) in LEVELS and isinstance(call.args[0], ast.Constant):
                found.setdefault((call.args[0].value, ast.unparse(call.func)), template(call.args[1], tree))
    lines = [
        "# Codes of findings",
        "",
        "A [finding](../usage.md#findings) keeps its code when its text is reworded.",
    ]
    rows = (
        f"| `{code}` | {level} | {cell(re.sub('…+', '…', text))} |"
        for (code, level), text in sorted(found.items())
    )
    return [*lines, "", "| Code | Level | Text |", "|---|---|---|", *rows]


def pages():
    writers = commands, facts, api, findings
    return {FOLDER / f"{write.__name__}.md": "\n".join([NOTICE, *write(), ""]) for write in writers}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for page, text in pages().items():
        page.write_text(text, "utf-8", newline="\n")
