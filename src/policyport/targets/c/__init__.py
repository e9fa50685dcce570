"""Dependency-free C, written from the primitives.

`fusion` groups the nodes, `compute` has the table that turns each group into statements, `functions` connects
them to the caller's structs, and `files` adds the kernels that they use.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from policyport._version import __version__
from policyport.graph.program import Program, Value
from policyport.spec.bundle import TARGET_PATHS
from policyport.spec.manifest import TargetInfo
from policyport.spec.signature import Role, Signature, TensorSpec
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.targets.c import text
from policyport.targets.c.constants import Constants
from policyport.targets.c.files import statements, write_files
from policyport.targets.c.functions import Interface, for_one_row, for_tile
from policyport.targets.c.structs import Member, declarations, members
from policyport.targets.c.tiling import tile_rows


def write(policy: PolicyGraph, folder: Path, options: TargetOptions) -> TargetInfo:
    prefix, source = text.check_prefix(options.prefix), policy.manifest.source
    interface, constants = _interface(policy.manifest.signature, prefix), Constants()
    program = policy.program(1)
    step = for_one_row(program, interface, constants)
    lines, workspace_bytes = step.finish()
    fields = {
        "title": _title(f"A {source.framework} {source.algorithm} policy"),
        "inputs": declarations(interface.inputs),
        "state": declarations(interface.state.values()),
        "outputs": declarations(interface.outputs),
        "weight_bytes": step.weight_bytes,
        "workspace_bytes": workspace_bytes,
        "batch_workspace_bytes": workspace_bytes,
        "step": statements(lines, prefix),
    }
    kernels = step.kernels
    if tile := None if policy.fixed_batch else tile_rows(program, workspace_bytes):
        tile_step = for_tile(policy.program(tile), interface, constants, tile)
        lines, tile_bytes = tile_step.finish()
        fields |= {"tile": tile, "tile_step": statements(lines, prefix)}
        fields["batch_workspace_bytes"] = max(tile_bytes, workspace_bytes)
        kernels |= tile_step.kernels
    templates = ["policy.h", "policy.c", "tiles.c" if tile else "rows.c"]
    write_files(folder / TARGET_PATHS["c"] / "policy", prefix, templates, fields, kernels, constants)
    return TargetInfo(settings={"prefix": prefix})


def write_program(program: Program, folder: Path, name: str, prefix: str | None = None) -> None:
    """Write `name`.h and `name`.c, which define `prefix`_run, and `name`.json, which lists their structs."""
    prefix, constants = text.check_prefix(prefix or name), Constants()
    interface = Interface(_whole(program.inputs, prefix), _whole(program.outputs, prefix))
    step = for_one_row(program, interface, constants)
    lines, workspace_bytes = step.finish()
    fields = {
        "title": _title(f"The program {name}"),
        "inputs": declarations(interface.inputs),
        "outputs": declarations(interface.outputs),
        "weight_bytes": step.weight_bytes,
        "workspace_bytes": workspace_bytes,
        "step": statements(lines, prefix),
    }
    write_files(folder / name, prefix, ["program.h", "program.c"], fields, step.kernels, constants)
    layout = {
        side: [[member.tensor, member.dtype.name, member.shape] for member in struct]
        for side, struct in (("inputs", interface.inputs), ("outputs", interface.outputs))
    }
    (folder / f"{name}.json").write_text(json.dumps({"prefix": prefix, **layout}) + "\n")


def _title(subject: str) -> str:
    return text.comment(f"{subject}, written by policyport {__version__}. C99 or C++; needs only libm.")


def _interface(signature: Signature, prefix: str) -> Interface:
    def rows(specs: Iterable[TensorSpec]) -> list[Member]:
        return members({spec.name: (np.dtype(spec.dtype), spec.shape) for spec in specs}, prefix)

    replacements = [spec.name for spec in signature.having(Role.NEXT_STATE)]
    state = dict(zip(replacements, rows(signature.having(Role.STATE)), strict=True))
    return Interface(rows(signature.step_inputs), rows(signature.step_outputs), state)


def _whole(values: Mapping[str, Value], prefix: str) -> list[Member]:
    return members({name: (value.dtype, value.shape) for name, value in values.items()}, prefix)
