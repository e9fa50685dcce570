"""Dependency-free C, written from the primitives.

`fusion` groups the nodes, `functions` turns each group into statements and connects them to the caller's
structs, `checks` refuses bad readings, and `unit` adds the kernels that they use.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from policyport._version import __version__
from policyport.contract.controller import Controller
from policyport.contract.manifest import Manifest, TargetInfo
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.spaces import describe
from policyport.contract.targets import C
from policyport.graph.limits import no_action_flag
from policyport.graph.program import PRODUCTS, Program, Value, multiplications
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.targets.c import authorship, text
from policyport.targets.c.checks import Checks
from policyport.targets.c.controller import controller_constants
from policyport.targets.c.functions import Interface, for_one_row, for_tile
from policyport.targets.c.structs import Member, declarations, members, members_of
from policyport.targets.c.unit import Unit

_TILES = (64, 24, 12, 6)  # 64 divides the usual batch sizes; pp_gemm is fastest on blocks of 6
_MAX_WORKSPACE_BYTES = 4 * 2**20


def write(policy: PolicyGraph, folder: Path, options: TargetOptions) -> TargetInfo:
    unit, manifest, program = Unit(options.prefix), policy.manifest, policy.one_row()
    checks = Checks.of_policy(manifest)
    interface = _interface(manifest, unit.prefix, checks)
    fields = _step_fields(program, unit, interface, "act", ("in", "state", "out"))
    workspace_bytes = fields["workspace_bytes"]
    tile = _tile_rows(program, workspace_bytes)
    if noise := [member for member in interface.inputs if member.noise]:
        unit.kernels.add("noise.h")
    fields |= {
        "id": manifest.id and text.string(manifest.id),
        "noise": noise,
        "title": _title(f"A {manifest.source.framework} {manifest.source.algorithm} policy"),
        "state": declarations(interface.state.values()),
        "batch_workspace_bytes": workspace_bytes,
        "tile": tile,
        "checks_suspects": bool(checks.scores(program) or checks.lookups(program)),
        "controller": controller_constants(manifest.controller, unit.prefix),
    }
    if tile:
        lines, tile_bytes = for_tile(policy.rows(tile), interface, unit, tile).finish()
        fields["tile_step"] = unit.statements(lines)
        fields["batch_workspace_bytes"] = max(tile_bytes, workspace_bytes)
    unit.write(folder / C.path / "policy", "policy", fields)
    return TargetInfo(settings={"prefix": unit.prefix})


def size(folder: Path) -> int:
    """Return the bytes of flash that the weights take. The source that spells them is several times that."""
    stated = re.search(r"_WEIGHT_BYTES (\d+)", (folder / C.path / "policy.h").read_text("ascii"))
    assert stated is not None
    return int(stated[1])


def write_program(
    program: Program, folder: Path, name: str, prefix: str | None = None, checks: Checks | None = None
) -> None:
    """Write `name`.h and `name`.c, which define `prefix`_run, and `name`.json, which lists their structs."""
    unit = Unit(prefix or name)
    inputs, outputs = _whole(program.inputs, unit.prefix), _whole(program.outputs, unit.prefix)
    fields = _step_fields(program, unit, Interface(inputs, outputs, checks=checks), "run", ("in", "out"))
    unit.write(folder / name, "program", fields | {"title": _title(f"The program {name}")})
    layout = {
        side: [[member.tensor, member.dtype.name, member.shape] for member in struct]
        for side, struct in (("inputs", inputs), ("outputs", outputs))
    }
    (folder / f"{name}.json").write_text(json.dumps({"prefix": unit.prefix, **layout}) + "\n", newline="\n")
    authorship.record(folder / f"{name}.json")


def _title(subject: str) -> str:
    return text.comment(f"{subject}, written by policyport {__version__}. C99 or C++; needs only libm.")


def _step_fields(
    program: Program, unit: Unit, interface: Interface, verb: str, arguments: Sequence[str]
) -> dict[str, Any]:
    """Write the step for one row, and return the templates' fields for it and for its entry point `verb`."""
    step = for_one_row(program, interface, unit)
    lines, workspace_bytes = step.finish()
    types = {"in": "const {}_inputs", "state": "{}_state", "out": "{}_outputs"}
    if interface.checks:
        unit.kernels.add("checks.h")
    return {
        "inputs": declarations(interface.inputs),
        "outputs": declarations(interface.outputs),
        "weight_bytes": step.weight_bytes,
        "workspace_bytes": workspace_bytes,
        "most_tasks": step.most_tasks,
        "thread_bytes": step.thread_bytes,
        "step": unit.statements(lines),
        "entry": f"{unit.prefix}_{verb}",
        "arguments": ", ".join(arguments),
        "parameters": ", ".join(f"{types[name].format(unit.prefix)} *{name}" for name in arguments),
        "returns": "int" if interface.checks else "void",
        "checks": unit.statements(interface.checks.statements(interface.inputs)) if interface.checks else "",
    }


def _interface(manifest: Manifest, prefix: str, checks: Checks) -> Interface:
    def rows(specs: Sequence[TensorSpec]) -> list[Member]:
        pairs = zip(members_of(specs, prefix), specs, strict=True)
        return [replace(member, meaning=_meaning(manifest, spec)) for member, spec in pairs]

    signature = manifest.signature
    replacements = [spec.name for spec in signature.having(Role.NEXT_STATE)]
    state = dict(zip(replacements, rows(signature.having(Role.STATE)), strict=True))
    return Interface(
        rows(signature.step_inputs), rows(signature.step_outputs), state, checks, has_threads=True
    )


def _meaning(manifest: Manifest, spec: TensorSpec) -> str:
    if (sensor := manifest.sensor_of(spec)) is not None:
        return Controller.meaning(sensor)
    space = manifest.spaces_by_name().get(spec.name)
    verb = "gives" if spec.role is Role.OBSERVATION else "takes"
    return f"as the environment {verb} it, {describe(space)}" if space else ""


def _whole(values: Mapping[str, Value], prefix: str) -> list[Member]:
    return members({name: (value.dtype, value.shape) for name, value in values.items()}, prefix)


def _tile_rows(one_row: Program, workspace_bytes: int) -> int | None:
    """Choose the rows of a batch's tile, or None if one row fills the matrix kernel, as in a convolution."""
    if one_row.has_bodies or no_action_flag(one_row):  # each row takes its own way
        return None
    products = [node for node in one_row.nodes if node.op in PRODUCTS]
    lone = [node for node in products if node.output.size == node.output.shape[-1]]
    if 4 * sum(map(multiplications, lone)) <= sum(map(multiplications, products)):
        return None
    row_bytes = workspace_bytes + sum(x.size * x.dtype.itemsize for x in one_row.inputs.values())
    return next((tile for tile in _TILES if tile * row_bytes <= _MAX_WORKSPACE_BYTES), None)
