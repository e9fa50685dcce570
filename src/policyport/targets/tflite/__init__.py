"""Writes TFLite flatbuffers of builtin ops, with LiteRT's schema classes and no TensorFlow."""

from pathlib import Path

from policyport.contract.manifest import METADATA_KEY, TargetInfo
from policyport.contract.targets import TFLITE
from policyport.graph.lower import without_control_flow
from policyport.graph.program import Program
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.targets.tflite.flatbuffer import serialize
from policyport.targets.tflite.kernels import to_builtins


def write(policy: PolicyGraph, folder: Path, options: TargetOptions) -> TargetInfo:
    batch = options.batch if policy.fixed_batch in (None, 1) else policy.fixed_batch
    program, info = policy.rows(batch), TargetInfo(batch, {"unroll": "true"} if options.unroll else {})
    if options.unroll:
        program = without_control_flow(program, policy.manifest.index_ranges)
    metadata = {METADATA_KEY: policy.manifest.embedded("tflite", info).encode()}
    (folder / TFLITE.path).write_bytes(serialize(to_builtins(program), metadata))
    return info


def size(folder: Path) -> int:
    return (folder / TFLITE.path).stat().st_size


def write_program(program: Program, folder: Path, name: str) -> None:
    (folder / f"{name}.tflite").write_bytes(serialize(to_builtins(program), {}))
