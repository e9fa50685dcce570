"""Dependency-free C, written from the primitives.

`fusion` groups the nodes, `compute` has the table that turns each group into statements, `functions` connects
them to the caller's structs, `checks` refuses bad readings, and `unit` adds the kernels that they use.
"""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from policyport._version import __version__
from policyport.contract.manifest import TargetInfo
from policyport.contract.signature import Role, Signature, TensorSpec
from policyport.contract.targets import C
from policyport.graph.program import Program, Value
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.targets.c import authorship, text
from policyport.targets.c.checks import Checks
from policyport.targets.c.controller import controller_constants
from policyport.targets.c.functions import Interface, for_one_row, for_tile
from policyport.targets.c.structs import Member, declarations, members
from policyport.targets.c.tiling import tile_rows
from policyport.targets.c.unit import Unit


def write(policy: PolicyGraph, folder: Path, options: TargetOptions) -> TargetInfo:
    unit, source = Unit(options.prefix), policy.manifest.source
    checks = Checks.of_policy(policy.manifest)
    interface = _interface(policy.manifest.signature, unit.prefix, checks)
    program = policy.one_row()
    step = for_one_row(program, interface, unit)
    lines, workspace_bytes = step.finish()
    fields = {
        "title": _title(f"A {source.framework} {source.algorithm} policy"),
        "inputs": declarations(interface.inputs),
        "state": declarations(interface.state.values()),
        "outputs": declarations(interface.outputs),
        "weight_bytes": step.weight_bytes,
        "workspace_bytes": workspace_bytes,
        "batch_workspace_bytes": workspace_bytes,
        "step": unit.statements(lines),
        **_entry(unit, interface, "act", "in", "state", "out"),
        "tile": None,
        "checks_suspects": bool(checks.scores(program) or checks.lookups(program)),
        "controller": controller_constants(policy.manifest.controller, unit.prefix),
    }
    if tile := tile_rows(program, workspace_bytes):
        tile_step = for_tile(policy.rows(tile), interface, unit, tile)
        lines, tile_bytes = tile_step.finish()
        fields |= {"tile": tile, "tile_step": unit.statements(lines)}
        fields["batch_workspace_bytes"] = max(tile_bytes, workspace_bytes)
    unit.write(folder / C.path / "policy", "policy", fields)
    return TargetInfo(settings={"prefix": unit.prefix})


def size(folder: Path) -> int:
    """The flash that the weights take. The source that spells them is several times as long."""
    stated = re.search(r"_WEIGHT_BYTES (\d+)", (folder / C.path / "policy.h").read_text("ascii"))
    assert stated is not None
    return int(stated[1])


def write_program(
    program: Program, folder: Path, name: str, prefix: str | None = None, checks: Checks | None = None
) -> None:
    """Write `name`.h and `name`.c, which define `prefix`_run, and `name`.json, which lists their structs."""
    unit = Unit(prefix or name)
    interface = Interface(
        _whole(program.inputs, unit.prefix), _whole(program.outputs, unit.prefix), checks=checks
    )
    step = for_one_row(program, interface, unit)
    lines, workspace_bytes = step.finish()
    fields = {
        "title": _title(f"The program {name}"),
        "inputs": declarations(interface.inputs),
        "outputs": declarations(interface.outputs),
        "weight_bytes": step.weight_bytes,
        "workspace_bytes": workspace_bytes,
        "step": unit.statements(lines),
        **_entry(unit, interface, "run", "in", "out"),
    }
    unit.write(folder / name, "program", fields)
    layout = {
        side: [[member.tensor, member.dtype.name, member.shape] for member in struct]
        for side, struct in (("inputs", interface.inputs), ("outputs", interface.outputs))
    }
    (folder / f"{name}.json").write_text(json.dumps({"prefix": unit.prefix, **layout}) + "\n", newline="\n")
    authorship.record(folder / f"{name}.json")


def _title(subject: str) -> str:
    return text.comment(f"{subject}, written by policyport {__version__}. C99 or C++; needs only libm.")


def _entry(unit: Unit, interface: Interface, verb: str, *arguments: str) -> dict[str, str]:
    """Give the templates' fields for the entry point `verb`, and for the checks that it makes."""
    types = {"in": "const {}_inputs", "state": "{}_state", "out": "{}_outputs"}
    if interface.checks:
        unit.kernels.add("checks.h")
    return {
        "entry": f"{unit.prefix}_{verb}",
        "arguments": ", ".join(arguments),
        "parameters": ", ".join(f"{types[name].format(unit.prefix)} *{name}" for name in arguments),
        "returns": "int" if interface.checks else "void",
        "checks": unit.statements(interface.checks.statements(interface.inputs)) if interface.checks else "",
    }


def _interface(signature: Signature, prefix: str, checks: Checks) -> Interface:
    def rows(specs: Iterable[TensorSpec]) -> list[Member]:
        return members({spec.name: (np.dtype(spec.dtype), spec.shape) for spec in specs}, prefix)

    replacements = [spec.name for spec in signature.having(Role.NEXT_STATE)]
    state = dict(zip(replacements, rows(signature.having(Role.STATE)), strict=True))
    return Interface(rows(signature.step_inputs), rows(signature.step_outputs), state, checks)


def _whole(values: Mapping[str, Value], prefix: str) -> list[Member]:
    return members({name: (value.dtype, value.shape) for name, value in values.items()}, prefix)
