"""Telling near-ties from faults in a trace that came without the original's scores."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from policyport.runtime.runners import open_policy
from policyport.spec.bundle import TARGET_PATHS, Bundle
from policyport.spec.signature import Role, Signature, TensorSpec
from policyport.spec.spaces import Discrete, leaves
from policyport.spec.trace import Trace
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.targets.onnx import read_graph
from policyport.verify.replay import play_back
from policyport.workflows.publish import write_targets

_KEEP_THE_CHOICE = ("Cast", "Identity", "Reshape", "Squeeze")


def with_exported_scores(bundle: Bundle, trace: Trace) -> Trace:
    """`trace`, with what policy.onnx takes the argmax of standing in for the original's scores.

    That is evidence only where the bundle also passes on its own trace, which the original wrote.
    """
    graph, signature = read_graph(bundle.folder / TARGET_PATHS["onnx"]), bundle.manifest.signature
    found, space = {}, leaves(bundle.manifest.action_space)
    for spec, output in zip(signature.outputs, list(graph.graph.outputs), strict=True):
        leaf = space[spec.path] if spec.role is Role.ACTION else None
        if isinstance(leaf, Discrete) and (scores := _argmax_input(output)) is not None:
            found[spec.name] = TensorSpec(str(scores.name), Role.EXTRA, "float32", (leaf.n,))
            if not scores.is_graph_output():
                graph.graph.outputs.append(scores)
    if not found:
        return trace
    extended = Signature(signature.inputs, (*signature.outputs, *found.values()))
    policy = PolicyGraph(
        graph, replace(bundle.manifest, signature=extended), bundle.manifest.targets["onnx"].batch
    )
    with tempfile.TemporaryDirectory() as folder:
        manifest = write_targets(policy, ["onnx"], Path(folder), TargetOptions())
        runner = open_policy("onnx", Path(folder), manifest)
    outputs = play_back(runner, extended, trace, np.arange(len(trace))[:, np.newaxis])
    return replace(trace, scores={action: outputs[spec.name] for action, spec in found.items()})


def _argmax_input(value: ir.Value | None) -> ir.Value | None:
    while value is not None and (node := value.producer()) is not None:
        value = node.inputs[0]
        if node.op_type == "ArgMax":
            is_matrix = value is not None and value.shape is not None and len(value.shape) == 2
            return value if value is not None and is_matrix and value.dtype == ir.DataType.FLOAT else None
        if node.op_type not in _KEEP_THE_CHOICE:
            break
    return None
