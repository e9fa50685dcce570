"""Computes only the rows, tokens, pixels and columns that reach an output, as where a policy reads one."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from policyport.graph import ops
from policyport.graph.primitives import ELEMENTWISE, NO_PADS, Shape
from policyport.graph.program import (
    PRODUCTS,
    Node,
    Program,
    Value,
    apply,
    in_layer,
    multiplications,
    rebuild,
    rebuild_control,
)

Box = tuple[range, ...]  # the part of a value that is needed, along each axis

_WINDOWED = ("conv2d", "max_pool", "avg_pool")
_WORTH_IT = 0.99  # of the multiplications. Cropping for less would only add slices.


def crop_to_needed(program: Program) -> Program:
    uses = Counter(x for node in program.all_nodes() for x in node.inputs if x.const is not None)
    return _cropped(program, {x for x, count in uses.items() if count > 1})


def _cropped(program: Program, shared: set[Value]) -> Program:
    program = program.with_bodies(lambda body: _cropped(body, shared))
    needed = {x: _whole(x.shape) for x in program.outputs.values()}
    boxes: dict[Node, tuple[Box, Sequence[Box]]] = {}
    for node in reversed(program.nodes):
        boxes[node] = _boxes(node, needed.get(node.output) or _whole(node.output.shape), shared)
        for x, box in zip(node.inputs, boxes[node][1], strict=True):
            needed[x] = tuple(map(_covering, box, needed.get(x, box)))
    products = [node for node in program.nodes if node.op in PRODUCTS]
    left = sum(multiplications(x) * math.prod(map(len, boxes[x][0])) / x.output.size for x in products)
    if left >= _WORTH_IT * sum(map(multiplications, products)):
        return program
    computed: dict[Value, tuple[Value, Box]] = {}

    def read(x: Value, box: Box) -> Value:
        value, held = computed.get(x, (x, _whole(x.shape)))
        return ops.crop(value, [_moved(part, -start.start) for part, start in zip(box, held, strict=True)])

    for node in program.nodes:
        box, of_inputs = boxes[node]
        with in_layer(node.layer):
            results = _rebuilt(node, [*map(read, node.inputs, of_inputs)], box)
        for old, new in zip(node.outputs, results, strict=True):
            computed[old] = new, _whole(old.shape) if node.bodies else box
    return Program(program.inputs, {name: read(x, _whole(x.shape)) for name, x in program.outputs.items()})


def _boxes(node: Node, box: Box, shared: set[Value]) -> tuple[Box, Sequence[Box]]:
    """Give the least part of the result that can be computed and covers `box`, and what that reads."""
    wholes, attrs = [_whole(x.shape) for x in node.inputs], node.attrs
    if node.op in (*ELEMENTWISE, "broadcast_to"):
        return box, [_broadcast_from(x.shape, box) for x in node.inputs]
    if node.op == "slice":
        axes = zip(box, attrs["starts"], attrs["steps"], strict=True)
        return box, [tuple(range(at + x[0] * step, at + x[-1] * step + 1) for x, at, step in axes)]
    if node.op == "transpose":
        return box, [tuple(box[attrs["perm"].index(axis)] for axis in range(len(box)))]
    if node.op == "reshape":
        return _reshaped(node.inputs[0].shape, node.output.shape, box)
    if node.op == "matmul":
        a, b = node.inputs
        # A part of weights that others read too would be stored a second time.
        columns = wholes[1][-1] if b in shared else box[-1]
        of_b = (*_broadcast_from(b.shape[:-2], box[:-2]), wholes[1][-2], columns)
        return (*box[:-1], columns), [(*_broadcast_from(a.shape[:-1], box[:-1]), wholes[0][-1]), of_b]
    if node.op in ("reduce_sum", "reduce_max", "softmax", "concat"):
        across = attrs.get("axes", [attrs.get("axis", len(box) - 1)])
        result, *read = (
            tuple(range(size) if axis in across else box[axis] for axis, size in enumerate(x.shape))
            for x in (node.output, *node.inputs)
        )
        return result, read
    if node.op in (*_WINDOWED, "pad") and (parts := _windowed(node, box)):
        return parts[0], [parts[1], *wholes[1:]]
    return _whole(node.output.shape), wholes


def _windowed(node: Node, box: Box) -> tuple[Box, Box] | None:
    """Give the part of the result to compute and of the image to read, or None to leave the node whole."""
    whole = _whole(node.output.shape)
    box = box if node.op == "pad" else (*box[:-1], whole[-1])
    axes = zip(_reach(node, box), node.inputs[0].shape, strict=True)
    read = tuple(range(max(span.start, 0), min(span.stop, size)) for span, size in axes)
    reads_only_padding = not all(read)
    return None if box == whole or reads_only_padding else (box, read)


def _reach(node: Node, box: Box) -> Box:
    """Give what the windows of `box` cover, in the input's positions. Padding lies outside the input."""
    attrs = node.attrs
    if node.op == "pad":
        return tuple(_moved(part, -before) for part, (before, _) in zip(box, attrs["pads"], strict=True))
    window = node.inputs[1].shape[1:3] if node.op == "conv2d" else attrs["window"]
    axes = zip(
        box[1:3],
        window,
        attrs["strides"],
        attrs.get("dilations", (1, 1)),
        attrs.get("pads", NO_PADS),
        strict=True,
    )
    spans = (
        range(part[0] * stride - before, part[-1] * stride - before + (size - 1) * dilation + 1)
        for part, size, stride, dilation, (before, _) in axes
    )
    return box[0], *spans, range(node.inputs[0].shape[3])


def _rebuilt(node: Node, inputs: Sequence[Value], box: Box) -> Sequence[Value]:
    if node.bodies:
        return rebuild_control(node, inputs)
    if node.op == "slice":
        steps = zip(inputs[0].shape, node.attrs["steps"], strict=True)
        return [ops.crop(inputs[0], [range(0, size, step) for size, step in steps])]
    if node.op in ("reshape", "broadcast_to"):
        return [getattr(ops, node.op)(inputs[0], tuple(map(len, box)))]
    if "pads" in node.attrs and box != _whole(node.output.shape):
        axes = zip(_reach(node, box), node.inputs[0].shape, strict=True)
        pads = tuple((max(-span.start, 0), max(span.stop - size, 0)) for span, size in axes)
        return [apply(node.op, *inputs, **{**node.attrs, "pads": pads if node.op == "pad" else pads[1:3]})]
    return [rebuild(node, inputs)]


def _reshaped(before: Shape, after: Shape, box: Box) -> tuple[Box, Sequence[Box]]:
    """Crop each run of axes that the reshape merges or splits along its first, as far as both sides can."""
    read, result = list(_whole(before)), list(_whole(after))
    for old, new in _runs(before, after):
        old_unit, new_unit = math.prod(before[at] for at in old[1:]), math.prod(after[at] for at in new[1:])
        unit = math.lcm(old_unit, new_unit)
        start = box[new[0]].start * new_unit // unit * unit
        stop = -(-box[new[0]].stop * new_unit // unit) * unit
        read[old[0]] = range(start // old_unit, stop // old_unit)
        result[new[0]] = range(start // new_unit, stop // new_unit)
    return tuple(result), [tuple(read)]


def _runs(before: Shape, after: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Pair the shortest runs of axes that hold equally many elements. Axes of size 1 are in none."""
    old_axes, new_axes = ([at for at, size in enumerate(shape) if size > 1] for shape in (before, after))
    while old_axes:
        old, new = [old_axes.pop(0)], [new_axes.pop(0)]
        while surplus := math.prod(before[at] for at in old) - math.prod(after[at] for at in new):
            run, axes = (new, new_axes) if surplus > 0 else (old, old_axes)
            run.append(axes.pop(0))
        yield old, new


def _broadcast_from(shape: Shape, box: Box) -> Box:
    parts = box[len(box) - len(shape) :]
    return tuple(range(1) if size == 1 else part for size, part in zip(shape, parts, strict=True))


def _whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def _covering(a: range, b: range) -> range:
    return range(min(a.start, b.start), max(a.stop, b.stop))


def _moved(part: range, by: int) -> range:
    return range(part.start + by, part.stop + by)
