"""Writing a bundle again with learned weights, and checking it against the program that learned them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from policyport.bundle.reading import Bundle, command_to_add, write_weights
from policyport.bundle.staging import Staging
from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, Level, not_checked, note, warning
from policyport.contract.manifest import Manifest
from policyport.contract.reference import Witness
from policyport.contract.signature import Role
from policyport.contract.targets import ONNX
from policyport.contract.trace import Trace
from policyport.contract.training import FORBIDDEN, TEMPLATE_FILE, TRAIN_FOLDER, observed, scores_name
from policyport.environments import Environment
from policyport.graph.free_batch import free_batch
from policyport.learn.trainer import Engine
from policyport.runtime.runners import Runner, open_policy
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.targets.onnx import read_graph
from policyport.verification.report import Report
from policyport.verification.training import act_on
from policyport.verification.verifier import Verifier
from policyport.workflows.checking import CheckOptions, stored_report
from policyport.workflows.publish import Draft, publish


@dataclass(frozen=True)
class Base:
    """What the new bundle takes over from the old, which may then be replaced."""

    staging: Staging
    manifest: Manifest  # with the targets that this machine can run
    graph: ir.Model
    is_template: bool
    trace: Trace
    earlier: Report
    left_out: dict[str, str]  # why, for each of the others

    @staticmethod
    def copied(bundle: Bundle, staging: Staging) -> Base:
        bundle.check()
        bundle.require_target("onnx")
        manifest, left_out = bundle.manifest, {}
        for target in manifest.targets.keys() - {"onnx"}:
            try:
                open_policy(target, bundle.folder, manifest)
            except InputError as error:
                left_out[target] = str(error)
        lacking = {file for target in left_out for file in bundle.files_of(target)}
        bundle.copy(set(bundle.files_under(TRAIN_FOLDER)) - lacking, staging.folder)
        is_template = TEMPLATE_FILE in manifest.files
        graph = read_graph(bundle.folder / (TEMPLATE_FILE if is_template else ONNX.path))
        runnable = {name: info for name, info in manifest.targets.items() if name not in left_out}
        manifest = replace(manifest, targets=runnable)
        return Base(staging, manifest, graph, is_template, bundle.trace(), stored_report(bundle), left_out)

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
        policy = PolicyGraph(graph, manifest, manifest.targets["onnx"].batch)

        def compare(verifier: Verifier) -> Trace:
            report, trace = verifier.report, self._retraced(engine, weights, verifier.runners["onnx"])
            verifier.against_trace(trace)
            report.witness, report.readings = [Witness.TUNING.value], self.earlier.readings
            # Which infinities a network takes depends on its layers, and not on their weights.
            report.infinity = {name: x for name, x in self.earlier.infinity.items() if name == "onnx"}
            report.add(*self._findings(tuned_from), *(warning("tuning", text) for text in warnings))
            return trace

        draft = Draft(policy, TargetOptions.of(manifest), names, names, compare)
        report = publish(draft, self.staging, CheckOptions(env, self.earlier.tolerance))
        # These may name this machine's folders, so the bundle does not keep them.
        report.add(*(warning("target-cannot-run", why, target=name) for name, why in self.left_out.items()))
        return report

    def _findings(self, tuned_from: dict[str, Any]) -> Iterator[Finding]:
        yield from self.earlier.having(Level.LEFT_TO_USER)
        yield note("tuned", f"This policy was tuned, so its original is {tuned_from['checked_against']}.")
        if extras := ", ".join(spec.name for spec in self.manifest.signature.having(Role.EXTRA)):
            text = f"{extras} in onnx, which the other targets were compared with."
            yield not_checked("tuned-extras", text)
        for target in self.left_out:
            way_on = f"Add it later with: {command_to_add(target, self.staging.destination.name)}"
            yield warning("target-left-out", f"{target} was left out, as it cannot be checked here.", way_on)

    def _retraced(self, engine: Engine, weights: np.ndarray, onnx: Runner) -> Trace:
        """Pair the old trace's inputs with what the learned weights do on them."""
        signature, inputs = self.manifest.signature, self.trace.inputs
        rows = {spec.name: inputs[spec.name] for spec in observed(signature)}
        acted = act_on(engine.act, engine.training, weights, rows)
        actions = signature.having(Role.ACTION)
        extras = onnx(inputs) if signature.having(Role.EXTRA) else {}
        outputs = {x.name: (acted if x in actions else extras)[x.name] for x in signature.step_outputs}
        found = {x.name: acted.get(scores_name(engine.training.objective, x)) for x in actions}
        scores = {name: np.where(x > FORBIDDEN / 2, x, -np.inf) for name, x in found.items() if x is not None}
        if engine.training.choices:  # they are the scores of choices that a wrapper turns into other actions
            scores = {}
        return Trace(inputs, self.trace.episode_start, outputs, scores)
