"""Writing an engine's file, once the trace has been replayed through a model of that engine."""

import logging
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from policyport.bundle.reading import Bundle
from policyport.contract.errors import InputError
from policyport.contract.signature import Role, Signature, TensorSpec
from policyport.packaging.base import read_policy, require_passed, stored_tolerance, write_file
from policyport.packaging.folder import whole_folder
from policyport.packaging.made_up import made_up_steps
from policyport.runtime.onnx import open_program
from policyport.runtime.runners import Runner
from policyport.targets.base import PolicyGraph
from policyport.verification.judge import Judge
from policyport.verification.replay import replay
from policyport.verification.report import Report

_log = logging.getLogger(__name__)

# From a runner of the engine's file to one with the policy's own signature, less its extra outputs.
EngineModel = Callable[[Runner], Runner]


def read_for_an_engine(bundle: Bundle) -> PolicyGraph:
    """Read the bundle's policy. Raises InputError for a kind that no engine's plug-in can run."""
    if bundle.manifest.may_give_no_action:
        raise InputError(
            "This policy may reach the limit of a loop and give no action, which the engine would apply as "
            "one. Give the loop a bound of its own, as `for ... in range(n)` does."
        )
    if bundle.manifest.needs_noise:
        raise InputError(
            "This policy has no deterministic action, and the engine's plug-in takes one. Export with --to "
            "c, and call that from the game."
        )
    return read_policy(bundle)


def write_checked(
    bundle: Bundle, out: Path, name: str, model: ir.Model, readme: str, engines: Mapping[str, EngineModel]
) -> None:
    judge, trace = _judge(bundle), bundle.trace()
    with whole_folder(out) as folder:
        onnx.save(ir.to_proto(model), folder / f"{name}.onnx")
        write_file(folder / "README.md", readme)
        file, report = open_program(folder, name), Report(judge.tolerance)
        for engine, around in engines.items():
            _log.info(f"Replaying the trace as {engine} would")
            report.checks += replay(judge, engine, around(file), trace)
        require_passed(report)


def check_with_noise(bundle: Bundle, model: ir.Model, engine: str, around: EngineModel) -> None:
    """Hold `model`, which takes as inputs the noise that the engine will draw, to policy.onnx."""
    judge, steps = _judge(bundle), made_up_steps(bundle, count=64, episode_length=8)
    with tempfile.TemporaryDirectory(prefix="policyport-") as scratch:
        onnx.save(ir.to_proto(model), Path(scratch, "step.onnx"))
        runner = around(open_program(Path(scratch), "step"))
    require_passed(Report(judge.tolerance, replay(judge, engine, runner, steps)))


def _judge(bundle: Bundle) -> Judge:
    signature = bundle.manifest.signature
    acting = Signature(signature.inputs, signature.having(Role.NEXT_STATE, Role.ACTION))
    return Judge(replace(bundle.manifest, signature=acting), stored_tolerance(bundle))


def as_floats(arrays: Mapping[str, np.ndarray], specs: tuple[TensorSpec, ...]) -> np.ndarray:
    """Lay the arrays of `specs` end to end in each row."""
    parts = [arrays[spec.name] for spec in specs]
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1, dtype=np.float32)
