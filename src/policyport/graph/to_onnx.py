"""From a program back to ONNX, at opset 18: for a training step, or to free a batch size that was fixed."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir

from policyport.graph import markers, ops
from policyport.graph.builder import BATCH, IR_VERSION, OPSET, add_initializer, name_inputs_and_outputs
from policyport.graph.legalize import guard_operands
from policyport.graph.primitives import LONG, NO_PADS, Pads, Shape, nhwc_pads
from policyport.graph.program import Node, Program, Value, in_every_body, rebuild
from policyport.graph.ranges import Ranges, holds
from policyport.graph.rows import ROW, stack_rows

_TO_THE_END = np.iinfo(np.int64).max


class _Writer:
    """A graph being written, to which each call appends a node. Plain integers become int64 constants."""

    def __init__(self, dynamic_batch: bool) -> None:
        self.root = self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="program")
        self.dynamic_batch = dynamic_batch
        self.layer = ""
        self._constants: dict[Value, ir.Value] = {}  # all in the root, so that bodies share their weights
        self._numbers, self._taken = itertools.count(), set[str]()  # weights keep names such as val_7

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [x if isinstance(x, ir.Value) else self.constant(np.asarray(x, np.int64)) for x in inputs]
        return self.append(ir.node(op_type, values, attributes))[0]

    def append(self, node: ir.Node) -> Sequence[ir.Value]:
        if self.layer:
            node.metadata_props["namespace"] = self.layer
        for value in node.outputs:
            value.name = self.new_name()
        self.graph.append(node)
        return node.outputs

    def new_name(self) -> str:
        name = next(x for number in self._numbers if (x := f"val_{number}") not in self._taken)
        self._taken.add(name)
        return name

    def constant(self, array: np.ndarray, name: str = "") -> ir.Value:
        while not name or name in self._taken:
            name = f"{name or 'constant'}/{len(self.root.initializers)}"
        self._taken.add(name)
        return add_initializer(self.root, array, name)

    def typed(self, value: ir.Value, like: Value) -> ir.Value:
        rows = BATCH if like.shape[:1] == (1,) else None
        value.shape = ir.Shape([rows, *like.shape[1:]] if self.dynamic_batch and like.rank else like.shape)
        value.dtype = ir.DataType.from_numpy(like.dtype)
        return value

    def first_size(self, shape: Shape, free: int) -> list[int]:
        """Return `shape`, starting with `free` if the batch is dynamic."""
        return [free, *shape[1:]] if self.dynamic_batch else list(shape)

    def write(self, program: Program, known: dict[Value, ir.Value]) -> list[ir.Value]:
        """Append the nodes of `program`, whose inputs are `known`. Each output gets a node of its own."""

        def read(x: Value) -> ir.Value:
            if x.const is not None and x not in self._constants:
                self._constants[x] = self.constant(x.const, x.name)
            return known[x] if x.const is None else self._constants[x]

        for node in program.nodes:
            self.layer, inputs = node.layer, list(map(read, node.inputs))
            if node.bodies:
                results = (_if if node.op == "cond" else _loop)(self, node, inputs)
            else:
                results = [(KERNELS.get(node.op) or _MARKERS[node.op])(self, *inputs, **node.attrs)]
            known.update((x, self.typed(y, x)) for x, y in zip(node.outputs, results, strict=True))
        self.layer = ""
        return [self.typed(self("Identity", read(x)), x) for x in program.outputs.values()]

    @contextmanager
    def subgraph(self, inputs: Sequence[ir.Value] = ()) -> Iterator[ir.Graph]:
        outer, layer = self.graph, self.layer
        self.graph = ir.Graph(inputs, [], nodes=[], name=f"body_{next(self._numbers)}")
        yield self.graph
        self.graph, self.layer = outer, layer

    def any_row(self, condition: ir.Value) -> ir.Value:
        flags = self("Cast", condition, to=ir.DataType.FLOAT)
        return _scalar(
            self("Cast", self("ReduceMax", flags, keepdims=0), to=ir.DataType.BOOL), ir.DataType.BOOL
        )


def _scalar(value: ir.Value, dtype: ir.DataType) -> ir.Value:
    value.shape, value.dtype = ir.Shape([]), dtype
    return value


def _if(op: _Writer, node: Node, inputs: Sequence[ir.Value]) -> Sequence[ir.Value]:
    condition, branches = op.any_row(inputs[0]), {}
    for name, body in zip(("then_branch", "else_branch"), node.bodies, strict=True):
        with op.subgraph() as branches[name]:
            op.graph.outputs.extend(op.write(body, dict(zip(body.inputs.values(), inputs, strict=True))))
    return op.append(ir.node("If", [condition], branches, num_outputs=len(node.outputs)))


def _loop(op: _Writer, node: Node, inputs: Sequence[ir.Value]) -> Sequence[ir.Value]:
    (body,), bound, stops_early = node.bodies, node.attrs["bound"], node.attrs["stops_early"]
    initial, captured = inputs[: len(node.outputs)], inputs[len(node.outputs) :]
    index, going = (_scalar(ir.Value(name=op.new_name()), x) for x in (ir.DataType.INT64, ir.DataType.BOOL))
    carried = [op.typed(ir.Value(name=op.new_name()), x) for x in node.outputs]
    with op.subgraph([index, going, *carried]) as graph:
        given = [*carried, *captured, _scalar(op("Cast", index, to=ir.DataType.INT32), ir.DataType.INT32)]
        results = op.write(body, dict(zip(body.inputs.values(), given, strict=True)))
        again = op.any_row(results[0]) if stops_early else _scalar(op("Identity", going), ir.DataType.BOOL)
        graph.outputs.extend([again, *results])
    count = None if bound is None else op.constant(np.array(bound, np.int64))
    first = op.any_row(initial[0]) if stops_early else op.constant(np.array(True))
    return op.append(ir.node("Loop", [count, first, *initial], {"body": graph}, num_outputs=len(initial)))


def _flat(pads: Pads) -> list[int]:
    return list(itertools.chain(*zip(*pads, strict=True)))


def _slice(op: _Writer, x: ir.Value, starts: Shape, steps: Shape, shape: Shape) -> ir.Value:
    ends = tuple(start + step * count for start, step, count in zip(starts, steps, shape, strict=True))
    return op("Slice", x, starts, op.first_size(ends, _TO_THE_END), range(len(shape)), steps)


def _pad(op: _Writer, x: ir.Value, pads: Pads, value: float) -> ir.Value:
    assert x.dtype is not None
    return op("Pad", x, _flat(pads), op.constant(np.array(value, x.dtype.numpy())))


def _in_nchw(op: _Writer, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
    """Apply an image op between two transposes, which onnxruntime cancels between such layers."""
    y = op(op_type, *(op("Transpose", x, perm=[0, 3, 1, 2]) for x in inputs), **attributes)
    return op("Transpose", y, perm=[0, 2, 3, 1])


def _max_pool(op: _Writer, x: ir.Value, window: Shape, strides: Shape, pads: Pads) -> ir.Value:
    if any(max(pair) >= size for pair, size in zip(pads, window, strict=True)):  # more than ONNX allows
        x, pads = _pad(op, x, nhwc_pads(pads), -np.inf), NO_PADS
    return _in_nchw(op, "MaxPool", x, kernel_shape=window, strides=strides, pads=_flat(pads))


def _direct(op_type: str) -> Callable[..., ir.Value]:
    return lambda op, *inputs, **attributes: op(op_type, *inputs, **attributes)


_SAME_NAME = (
    *("exp", "log", "sqrt", "tanh", "sigmoid", "sin", "cos", "floor", "round", "relu", "elu", "pow", "neg"),
    *("abs", "add", "sub", "mul", "div", "less", "equal", "transpose", "concat", "gather", "softmax"),
)
KERNELS: dict[str, Callable[..., ir.Value]] = {
    **{name: _direct(name.title()) for name in _SAME_NAME},
    "leaky_relu": lambda op, x, alpha: op("LeakyRelu", x, alpha=float(alpha)),
    "mod": _direct("Mod"),
    "maximum": _direct("Max"),
    "minimum": _direct("Min"),
    "less_equal": _direct("LessOrEqual"),
    "logical_and": _direct("And"),
    "logical_or": _direct("Or"),
    "logical_not": _direct("Not"),
    "select": _direct("Where"),
    "cast": lambda op, x, dtype: op("Cast", x, to=ir.DataType.from_numpy(dtype)),
    "reshape": lambda op, x, shape: op("Reshape", x, op.first_size(shape, -1)),
    "broadcast_to": lambda op, x, shape: op("Expand", x, op.first_size(shape, 1)),
    "slice": _slice,
    "pad": _pad,
    "reduce_sum": lambda op, x, axes: op("ReduceSum", x, axes),
    "reduce_max": lambda op, x, axes: op("ReduceMax", x, axes),
    "argmax": lambda op, x, axis: op(
        "Cast", op("Squeeze", op("ArgMax", x, axis=axis), [axis]), to=ir.DataType.INT32
    ),
    "matmul": _direct("MatMul"),
    "conv2d": lambda op, x, filters, pads, groups, **geometry: _in_nchw(
        op, "Conv", x, filters, pads=_flat(pads), group=groups, **geometry
    ),
    "max_pool": _max_pool,
    "avg_pool": lambda op, x, window, strides: _in_nchw(
        op, "AveragePool", x, kernel_shape=window, strides=strides
    ),
}


_MARKERS: dict[str, Callable[..., ir.Value]] = {
    "choose": lambda op, condition, a, b: op.append(markers.choose_node(condition, [a], [b], op.layer))[0],
    "decision": lambda op, x, name, sides: op.append(markers.decision_node(x, name, sides))[0],
}


@in_every_body
def _with_exact_sums(program: Program) -> Program:
    """Add large int64 in pairs, since onnxruntime's ReduceSum rounds them as float64 does."""
    sums = [node for node in program.nodes if node.op == "reduce_sum" and node.output.dtype == LONG]
    if not sums:
        return program
    ranges = Ranges(program.nodes, {})
    large = {node for node in sums if not holds((-(2**53), 2**53), ranges[node.output])}

    def rule(node: Node, inputs: Sequence[Value]) -> Value:
        if node in large:
            return ops.reduce_by_halves(inputs[0], node.attrs["axes"], operator.add)
        return rebuild(node, inputs)

    return program.rewrite(rule)


def to_onnx(program: Program, dynamic_batch: bool = False) -> ir.Model:
    """Convert `program`. With `dynamic_batch`, it is for one row and the model takes any number of them."""
    program = (stack_rows if dynamic_batch else guard_operands)(_with_exact_sums(program))
    op = _Writer(dynamic_batch)
    known = {x: op.typed(ir.Value(name=f"input/{name}"), x) for name, x in program.inputs.items()}
    op.graph.inputs.extend(known.values())
    if program.readers[ROW]:
        rows = op("Range", 0, op("Gather", op("Shape", op.graph.inputs[0]), 0), 1)
        known[ROW] = op("Cast", rows, to=ir.DataType.INT32)

    op.graph.outputs.extend(op.write(program, known))
    if any(node.op == "decision" for node in program.all_nodes()):
        op.graph.opset_imports[markers.DOMAIN] = 1
    model = ir.Model(op.graph, ir_version=IR_VERSION, producer_name="policyport")
    name_inputs_and_outputs(model, [*program.inputs, *program.outputs])
    return model
