"""Writing a bundle again with learned weights, and checking it against the program that learned them."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import onnx_ir as ir

from policyport.environments import Environment
from policyport.graph.free_batch import free_batch
from policyport.learn.trainer import Engine
from policyport.runtime.runners import Runner, open_policy
from policyport.spec.bundle import TARGET_PATHS, Bundle
from policyport.spec.errors import InputError
from policyport.spec.manifest import Manifest
from policyport.spec.signature import Role
from policyport.spec.staging import Staging
from policyport.spec.trace import TRACE_FILE, Trace
from policyport.spec.training import (
    FORBIDDEN,
    TEMPLATE_FILE,
    TRAIN_FOLDER,
    observed,
    scores_name,
    write_weights,
)
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.targets.onnx import read_graph
from policyport.verify.report import Report
from policyport.verify.training import act_on
from policyport.workflows.checking import CheckOptions
from policyport.workflows.publish import publish, write_targets
from policyport.workflows.training_checks import check_training

# Which target a program in train/ belongs to, by the suffix of its file or folder.
_OWNERS = {".onnx": "onnx", ".tflite": "tflite", "": "savedmodel", ".c": "c", ".h": "c", ".json": "c"}


@dataclass(frozen=True)
class Base:
    """What the new bundle takes over from the old, which may then be replaced."""

    staging: Staging
    manifest: Manifest  # with the targets that this machine can run
    graph: ir.Model
    is_template: bool
    trace: Trace
    left_out: dict[str, str]  # why, for each of the others

    @staticmethod
    def copied(bundle: Bundle, staging: Staging) -> Base:
        bundle.check()
        bundle.check(TARGET_PATHS["onnx"], TRACE_FILE)
        manifest, left_out = bundle.manifest, {}
        for target in manifest.targets.keys() - {"onnx"}:
            try:
                open_policy(target, bundle.folder, manifest)
            except InputError as error:
                left_out[target] = str(error)
        for name in bundle.files_under(TRAIN_FOLDER):
            if _OWNERS.get(PurePosixPath(*PurePosixPath(name).parts[:2]).suffix) not in left_out:
                (staging.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(bundle.folder / name, staging.folder / name)
        is_template = TEMPLATE_FILE in manifest.files
        return Base(
            staging,
            replace(
                manifest, targets={name: x for name, x in manifest.targets.items() if name not in left_out}
            ),
            read_graph(bundle.folder / (TEMPLATE_FILE if is_template else TARGET_PATHS["onnx"])),
            is_template,
            Trace.load(bundle.folder / TRACE_FILE, manifest.signature),
            left_out,
        )

    def publish(
        self,
        engine: Engine,
        weights: np.ndarray,
        tuned_from: dict[str, Any],
        warnings: list[str],
        env: Environment | None = None,
    ) -> Report:
        folder, names = self.staging.folder, list(self.manifest.targets)
        write_weights(folder, weights)
        for name, array in engine.training.split(weights).items():
            if name in self.graph.graph.initializers:  # a critic is there only if `value` is an output
                self.graph.graph.initializers[name].const_value = ir.tensor(array, name=name)
        manifest = replace(self.manifest, tuned_from=tuned_from)
        graph = free_batch(self.graph) if self.is_template else self.graph
        assert graph is not None  # it was freed at export, with other weights
        policy = PolicyGraph(graph, manifest, manifest.targets["onnx"].batch)
        manifest = write_targets(policy, names, folder, _options(manifest))

        verifier = CheckOptions(env).verifier(manifest, folder, names)
        report, trace = verifier.report, self._retraced(engine, weights, verifier.runners["onnx"])
        verifier.against_trace(trace)
        check_training(manifest, folder, names, trace, report)
        report.notes.append(f"This policy was tuned, so its original is {tuned_from['checked_against']}.")
        if extras := [spec.name for spec in manifest.signature.having(Role.EXTRA)]:
            report.not_checked.append(
                f"{', '.join(extras)} in onnx, which the other targets were compared with."
            )
        out = self.staging.destination.name
        report.warnings += warnings + [
            f"{target} was left out, as it cannot be checked here. {reason} Add it later with: "
            f"policyport export {out} -o {out} --to {target}"
            for target, reason in self.left_out.items()
        ]
        publish(self.staging, manifest, trace, report)
        return report

    def _retraced(self, engine: Engine, weights: np.ndarray, onnx: Runner) -> Trace:
        """The old trace's inputs, with what the learned weights do on them."""
        signature, inputs = self.manifest.signature, self.trace.inputs
        acted = act_on(
            engine.act, engine.training, weights, {x.name: inputs[x.name] for x in observed(signature)}
        )
        actions = signature.having(Role.ACTION)
        extras = onnx(inputs) if signature.having(Role.EXTRA) else {}
        outputs = {x.name: (acted if x in actions else extras)[x.name] for x in signature.step_outputs}
        found = {x.name: acted.get(scores_name(engine.training.objective, x)) for x in actions}
        scores = {name: np.where(x > FORBIDDEN / 2, x, -np.inf) for name, x in found.items() if x is not None}
        return Trace(inputs, self.trace.episode_start, outputs, scores)


def _options(manifest: Manifest) -> TargetOptions:
    """Those that the bundle was exported with."""
    settings = {key: value for info in manifest.targets.values() for key, value in info.settings.items()}
    batch = manifest.targets["tflite"].batch if "tflite" in manifest.targets else None
    opset = settings.get("opset", "")
    return TargetOptions(
        int(opset) if opset.isdecimal() else TargetOptions.opset,
        batch or TargetOptions.batch,
        settings.get("prefix", TargetOptions.prefix),
    )
