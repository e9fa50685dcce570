"""Comparing the scores behind discrete actions, which a bundle's files compute but do not return."""

import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from policyport.bundle.reading import Bundle
from policyport.capture.assemble import Captured
from policyport.contract.findings import note, warning
from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role, Signature, TensorSpec
from policyport.contract.spaces import Discrete, leaves
from policyport.contract.targets import ONNX
from policyport.contract.trace import Trace
from policyport.runtime.runners import Runner, open_policy
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.targets.onnx import read_graph
from policyport.verification.replay import one_by_one, play_back
from policyport.verification.report import Report
from policyport.verification.scores import check_scores
from policyport.workflows.publish import write_targets

_KEEP_THE_CHOICE = ("Cast", "Identity", "Reshape", "Squeeze")
_ONE_ACTION = (
    "The check was weak: the original took the same action on every input, as the files do, and has no "
    "scores to compare. An untrained policy is like that."
)
_SCORES_COMPARED = (
    "The original's actions say little, since they never vary or its scores often tie, so the scores were "
    "compared as well."
)


def compare_scores(
    captured: Captured, names: list[str], options: TargetOptions, trace: Trace, report: Report
) -> None:
    """Check each target's scores against the original's, for a policy whose actions alone prove little."""
    scores = {action: spec for action, spec in captured.scores.items() if action in trace.scores}
    if not scores:
        if trace.drawn is None and not captured.manifest.needs_noise:  # or else its draws have been compared
            way_on = "" if report.env else "With --env it is also checked on real observations."
            report.add(warning("one-action", _ONE_ACTION, way_on))
        return
    policy = PolicyGraph(captured.graph, captured.manifest, captured.fixed_batch)
    manifest, runners = _with_outputs(policy, captured.scores.values(), names, options)
    for name, runner in runners.items():
        report.checks.append(check_scores(name, runner, manifest, scores, trace, report.tolerance))
    report.add(note("scores-compared", _SCORES_COMPARED))


def with_exported_scores(bundle: Bundle, trace: Trace) -> Trace:
    """Give `trace` what policy.onnx takes the argmax of, to stand in for the original's scores.

    That is evidence only where the bundle also passes on its own trace, which the original wrote.
    """
    graph, signature = read_graph(bundle.folder / ONNX.path), bundle.manifest.signature
    found, space = {}, leaves(bundle.manifest.action_space)
    for spec, output in zip(signature.outputs, list(graph.graph.outputs), strict=True):
        leaf = space[spec.path] if spec.role is Role.ACTION else None
        if isinstance(leaf, Discrete) and (scores := _argmax_input(output)) is not None:
            found[spec.name] = TensorSpec(str(scores.name), Role.EXTRA, "float32", (leaf.n,))
            if not scores.is_graph_output():
                graph.graph.outputs.append(scores)
    if not found:
        return trace
    policy = PolicyGraph(graph, bundle.manifest, bundle.manifest.targets["onnx"].batch)
    manifest, runners = _with_outputs(policy, found.values(), ["onnx"], TargetOptions())
    outputs = play_back(runners["onnx"], manifest, trace, one_by_one(trace))
    return replace(trace, scores={action: outputs[spec.name] for action, spec in found.items()})


def _with_outputs(
    policy: PolicyGraph, more: Iterable[TensorSpec], names: list[str], options: TargetOptions
) -> tuple[Manifest, dict[str, Runner]]:
    """Write and load the targets again, with the outputs that follow the signature's in the graph."""
    signature = policy.manifest.signature
    manifest = replace(policy.manifest, signature=Signature(signature.inputs, (*signature.outputs, *more)))
    with tempfile.TemporaryDirectory() as folder:
        manifest = write_targets(replace(policy, manifest=manifest), names, Path(folder), options)
        return manifest, {name: open_policy(name, Path(folder), manifest) for name in names}


def _argmax_input(value: ir.Value | None) -> ir.Value | None:
    while value is not None and (node := value.producer()) is not None:
        value = node.inputs[0]
        if node.op_type == "ArgMax" and value is not None:
            is_matrix = value.shape is not None and len(value.shape) == 2
            return value if is_matrix and value.dtype == ir.DataType.FLOAT else None
        if node.op_type not in _KEEP_THE_CHOICE:
            break
    return None
