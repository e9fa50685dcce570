"""How a frontend's ONNX tells of the original's branches, until the policy's graph is finished.

    Decision    passes on a value on which the original's code branches, under the report's name for it
    NoAction    passes on a value from a way through the policy that gives no action
    Enter       passes on a loop's first carried values. What follows from them, up to a Leave, is its body.
    Leave       takes a loop's first and next condition and carried values, and gives the last values
    Repeat      in a Leave's place, for a fixed count. The first carried value is then the iteration.
    Choose      takes a condition in such a body and the results of both its sides, and gives those of one

No file keeps any of them.
"""

import itertools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from policyport.contract.branches import YES_OR_NO
from policyport.graph.builder import Tensor
from policyport.graph.origins import layer_of, set_layer
from policyport.graph.program import Program, in_every_body, rebuild

DOMAIN = "policyport"
CONTROL_OPS = ("If", "Loop", "Scan", "Leave", "Repeat")
_names = itertools.count()


def decision(x: Tensor, name: str, sides: Sequence[int] = YES_OR_NO) -> Tensor:
    return _appended(x, decision_node(x.value, name, sides))


def no_action(x: Tensor) -> Tensor:
    return _appended(x, no_action_node(x.value))


def choose(condition: Tensor, then: Sequence[Tensor], otherwise: Sequence[Tensor], name: str) -> list[Tensor]:
    """Choose between two lists of tensors, on a condition of one element."""
    node = choose_node(condition.value, [x.value for x in then], [x.value for x in otherwise], name)
    condition.builder.graph.append(node)
    return [Tensor(condition.builder, value) for value in node.outputs]


def decision_node(x: ir.Value, name: str, sides: Sequence[int] = YES_OR_NO) -> ir.Node:
    return _marker("Decision", x, name=name, sides=list(sides))


def no_action_node(x: ir.Value) -> ir.Node:
    return _marker("NoAction", x)


def choose_node(
    condition: ir.Value, then: Sequence[ir.Value], otherwise: Sequence[ir.Value], name: str
) -> ir.Node:
    """Make an If whose branches only pass values on. Lowering moves into them what each alone needs."""
    branches = {"then_branch": _passing_on(then), "else_branch": _passing_on(otherwise)}
    node = ir.node("If", [condition], branches, num_outputs=len(then), metadata_props={"namespace": name})
    for result, like in zip(node.outputs, then, strict=True):
        _describe(result, like)
    return node


def mark_decisions(
    model: ir.Model, name_of: Callable[[ir.Node], str] = layer_of, ops: Sequence[str] = ("If", "Loop")
) -> dict[str, ir.Node]:
    """Mark the condition of each If, and of each Loop that has one. Gives the marker of each If, by name."""
    marked, taken = {}, set[str]()
    for node in [node for node in model.graph.all_nodes() if node.op_type in ops]:
        plain = name_of(node) or node.op_type
        others = (f"{plain} ({number})" for number in itertools.count(2))
        name = next(x for x in itertools.chain([plain], others) if x not in taken)
        set_layer(node, name)
        taken.add(name)
        if node.op_type == "If" and node.inputs[0]:
            marked[name] = decision_node(node.inputs[0], name)
            node.prepend(marked[name])
            node.replace_input_with(0, marked[name].outputs[0])
        elif node.inputs[1]:
            body = node.attributes["body"].as_graph()
            body.append(marker := decision_node(body.outputs[0], name))
            body.outputs[0] = marker.outputs[0]
    model.opset_imports[DOMAIN] = 1
    return marked


def remove_markers(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if node.domain == DOMAIN:
            node.domain, node.op_type = "", "Identity"
            node.attributes.clear()
    model.opset_imports.pop(DOMAIN, None)


@in_every_body
def without_decisions(program: Program) -> Program:
    if not any(node.op == "decision" for node in program.nodes):
        return program
    return program.rewrite(lambda node, inputs: inputs[0] if node.op == "decision" else rebuild(node, inputs))


def _marker(op_type: str, x: ir.Value, **attributes: object) -> ir.Node:
    node = ir.node(op_type, [x], attributes, domain=DOMAIN)  # type: ignore[arg-type]
    _describe(node.outputs[0], x)
    return node


def _appended(x: Tensor, node: ir.Node) -> Tensor:
    x.builder.graph.append(node)
    x.builder.graph.opset_imports[DOMAIN] = 1
    return Tensor(x.builder, node.outputs[0])


def _passing_on(values: Sequence[ir.Value]) -> ir.Graph:
    nodes = [ir.node("Identity", [x]) for x in values]
    for node, x in zip(nodes, values, strict=True):
        _describe(node.outputs[0], x)
    return ir.Graph([], [node.outputs[0] for node in nodes], nodes=nodes, name="side")


def _describe(value: ir.Value, like: ir.Value) -> None:
    value.name, value.type, value.shape = f"marked/{next(_names)}", like.type, like.shape
