"""Writing and checking train/: at export, when a target is added, and at any time after."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from policyport import targets
from policyport.graph.lower import lower
from policyport.graph.program import Program
from policyport.graph.tidy import first_outputs
from policyport.learn.lessons import NUMERICAL, make_lessons
from policyport.learn.network import Network
from policyport.learn.programs import Programs, build_programs
from policyport.sources.captured import Captured
from policyport.sources.learning import Learnable
from policyport.spec.errors import InputError
from policyport.spec.manifest import Manifest
from policyport.spec.trace import Trace
from policyport.spec.training import ACT, CHECKS_FILE, STEP, TEMPLATE_FILE, TRAIN_FOLDER, write_weights
from policyport.targets.base import TargetOptions
from policyport.targets.onnx import read_graph
from policyport.verify.report import Report
from policyport.workflows.progress import announce
from policyport.workflows.training_checks import check_training


@dataclass(frozen=True)
class Teaching:
    """A captured policy's training programs, before they are written."""

    learnable: Learnable
    network: Network
    programs: Programs
    template: ir.Model | None  # where the policy's graph no longer holds the parameters as they are

    @staticmethod
    def of(captured: Captured, objective: str) -> Teaching:
        announce("Differentiating the network")
        learnable = captured.learnable
        if learnable is None:
            raise InputError(
                f"A {captured.manifest.source.framework} policy cannot learn. Leave out --train."
            )
        network = Network(
            learnable.graph, captured.manifest, learnable.parameters, learnable.heads, learnable.one_row_only
        )
        judge = f"the autodiff of {learnable.framework}" if learnable.autodiff else NUMERICAL
        is_rewritten = learnable.one_row_only and captured.fixed_batch is None
        count = len(captured.manifest.signature.outputs)
        template = first_outputs(learnable.graph, count) if is_rewritten else None
        return Teaching(learnable, network, build_programs(network, objective, judge), template)

    def write(self, manifest: Manifest, folder: Path, trace: Trace, report: Report) -> Manifest:
        """Write train/ for each of the manifest's targets, and check it. Returns the manifest with it."""
        programs, training = self.programs, self.programs.training
        weights = training.join(self.network.initial)
        (folder / TRAIN_FOLDER).mkdir()
        write_weights(folder, weights)
        if self.template is not None:
            ir.save(self.template, folder / TEMPLATE_FILE)
        announce("Asking the original for its gradients")
        make_lessons(programs, manifest, weights, trace, self.learnable.autodiff).save(folder / CHECKS_FILE)
        for target in manifest.targets:
            announce(f"Writing the training step for {target}")
            _write_program(manifest, target, programs.act, folder, ACT)
            _write_program(manifest, target, programs.step, folder, STEP)
        manifest = replace(manifest, training=training.to_json())
        check_training(manifest, folder, manifest.targets, trace, report)
        report.notes += [
            f"{TRAIN_FOLDER}/ trains {training.size:,} weights by {training.objective}. Its step was checked "
            f"against {training.checked_against}.",
            *self.learnable.notes,
        ]
        return manifest


def add_training(manifest: Manifest, folder: Path, added: Iterable[str]) -> None:
    """Give new targets the programs that train/ holds as ONNX."""
    for name in (ACT, STEP):
        program = lower(read_graph(folder / TRAIN_FOLDER / f"{name}.onnx"), None)
        for target in added:
            _write_program(manifest, target, program, folder, name)


def _write_program(manifest: Manifest, target: str, program: Program, folder: Path, name: str) -> None:
    prefix = manifest.targets[target].settings.get("prefix", TargetOptions.prefix)
    settings = {} if prefix == TargetOptions.prefix else {"prefix": f"{prefix}_{name}"}
    targets.write_program(target, program, folder / TRAIN_FOLDER, name, **settings)
