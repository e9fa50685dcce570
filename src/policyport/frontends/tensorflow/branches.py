"""Carrying TensorFlow's branches through tf2onnx, and forcing them in the reference.

A branch is traced as selects, whose names say which branch they belong to. They become markers afterwards.
"""

import copy
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from policyport.frontends.tensorflow import kernels
from policyport.frontends.tensorflow.values import Node, Value, ancestors, apply
from policyport.graph import markers

IFS = ("If", "StatelessIf")
_NAME = re.compile(r"policyport/(if|case|while|limit)/(.*)/choose")


def choose(kind: str, name: str, condition: Value, then: Value, otherwise: Value) -> Value:
    """Select for an "if", a "case" or a "while". At a loop's "limit", the first side gives no action."""
    inputs = (condition, then, otherwise)
    attributes = kernels.attributes_for("SelectV2", [x.dtype for x in inputs], {})
    return apply(Node("SelectV2", f"policyport/{kind}/{name}/choose", inputs, attributes))[0]


def forceable(outputs: Iterable[Value]) -> set[str]:
    found = (_NAME.match(x.node.name) for x in ancestors(outputs) if x.node)
    return {match[2] for match in found if match and match[1] == "if"}


def is_branch(node_name: str) -> bool:
    return _NAME.match(node_name) is not None


def mark(model: ir.Model) -> None:
    """Turn the selects of branches, as tf2onnx has written them, into markers."""
    for node in list(model.graph):
        if node.op_type == "Where" and (match := _NAME.match(node.name or "")):
            condition, then, otherwise = filter(None, node.inputs)
            added = [markers.decision_node(condition, match[2])]
            if match[1] == "limit":
                added.append(markers.no_action_node(then))
                then = added[-1].outputs[0]
            added.append(markers.choose_node(added[0].outputs[0], [then], [otherwise], match[2]))
            node.prepend(added)
            node.outputs[0].replace_all_uses_with(added[-1].outputs[0])
            model.graph.remove(node, safe=True)
            model.opset_imports[markers.DOMAIN] = 1


def with_sides(graph: Any, forced: Sequence[tuple[str, int]]) -> Any:
    """Copy a GraphDef, with a constant for the condition of each forced branch."""
    if not forced:
        return graph
    edited, sides = copy.deepcopy(graph), dict(forced)
    bodies = [(edited.node, ":0"), *((x.node_def, ":output:0") for x in edited.library.function)]
    for body, suffix in bodies:
        for node in [node for node in body if node.op in IFS and node.name in sides]:
            constant = body.add(name=f"{node.name}/forced", op="Const")
            constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(np.array(bool(sides[node.name]))))
            constant.attr["dtype"].type = node.attr["Tcond"].type = tf.bool.as_datatype_enum
            node.input[0] = constant.name + suffix
    return edited
