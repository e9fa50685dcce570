"""A static program over the primitives: what TFLite, SavedModel, C and the gradient rules start from.

`primitives.py` defines the ops, and `ops.py` is the pleasant way to apply them:

    x = Value((1, 4), FLOAT, name="obs")
    program = Program({"obs": x}, {"action": ops.tanh(x @ weights + bias)})

Values are immutable and know the node that made them, so a program is just its inputs and outputs.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from policyport.graph.primitives import DTYPES, FLOAT, INT, INTEGERS, LONG, OPS, Shape

PRODUCTS = ("matmul", "conv2d")

_layer: ContextVar[str] = ContextVar("layer", default="")
_serials = itertools.count()
_rearranged: WeakKeyDictionary[Value, dict[Any, Value]] = WeakKeyDictionary()


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    return lambda self, other: apply(op, *alike(*((other, self) if reflected else (self, other))))


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor: a constant (`const`), the result of a `node`, or else an input. Equal only to itself."""

    shape: Shape
    dtype: np.dtype
    const: np.ndarray | None = field(default=None, repr=False)  # C-contiguous; never written to
    name: str = ""  # a hint, not unique: the input's name, or the initializer that a constant came from
    node: Node | None = field(default=None, repr=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    __array_ufunc__ = None  # so that `array * value` comes here
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")
    __matmul__ = _operator("matmul")

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __invert__(self) -> Value:
        return apply("logical_not", self)


@dataclass(eq=False)
class Node:
    """One use of a primitive. Make it with `apply`."""

    op: str
    inputs: tuple[Value, ...]
    attrs: Mapping[str, Any]
    layer: str  # the source's layer that it came from, for messages and comments; may be empty
    serial: int  # creation order, which is a topological order
    bodies: tuple[Program, ...] = ()  # of a `cond` or a `loop`, which alone may have several outputs
    outputs: tuple[Value, ...] = field(init=False)

    @property
    def output(self) -> Value:
        return self.outputs[0]


def multiplications(product: Node) -> int:
    b = product.inputs[1]
    return product.output.size * (b.shape[-2] if product.op == "matmul" else b.size // b.shape[0])


def work(node: Node) -> int:
    """Estimate the most operations that `node` can take, with those in its bodies."""
    if node.bodies:
        return (node.attrs.get("bound") or 1) * max(sum(map(work, body.nodes)) for body in node.bodies)
    return multiplications(node) if node.op in PRODUCTS else node.output.size


def held_as(dtype: DTypeLike) -> np.dtype:
    """Return the one of our five dtypes that stands in for `dtype`."""
    dtype = np.dtype(dtype)
    if dtype in DTYPES:
        return dtype
    if dtype.kind in "OSUc":
        raise ValueError(f"cannot hold {'complex numbers' if dtype.kind == 'c' else 'strings'}")
    if dtype.kind in "iu":
        return INT if np.can_cast(dtype, INT) else LONG
    return FLOAT


def constant(data: ArrayLike, dtype: DTypeLike | None = None, name: str = "") -> Value:
    """Make a constant. Integers are int32 unless `dtype` says otherwise. Numbers that do not fit saturate."""
    array = np.asarray(data)
    if dtype is None:
        dtype = INT if array.dtype == LONG else array.dtype
    dtype = held_as(dtype)
    if dtype in INTEGERS and array.dtype.kind in "iu" and not np.can_cast(array.dtype, dtype):
        array = np.clip(array, max(np.iinfo(dtype).min, np.iinfo(array.dtype).min), np.iinfo(dtype).max)
    elif dtype == FLOAT and array.dtype == np.float64:
        array = np.where(np.isinf(array), array, np.clip(array, np.finfo(FLOAT).min, np.finfo(FLOAT).max))
    array = np.asarray(array, dtype, order="C")
    return Value(array.shape, dtype, array, name)


def alike(*operands: Value | ArrayLike) -> list[Value]:
    """Turn the operands into values. Plain numbers and arrays take the dtype of the first value."""
    dtype = next((x.dtype for x in operands if isinstance(x, Value)), None)
    return [x if isinstance(x, Value) else constant(x, dtype) for x in operands]


def apply(op: str, *inputs: Value, **attrs: Any) -> Value:
    """Apply a primitive, at once if all inputs are constants. Attributes are hashable and in normal form."""
    try:
        shape, dtype = OPS[op].infer(*inputs, **attrs)
    except ValueError as error:
        raise ValueError(f"{op}: {error}") from None
    if 0 in shape:  # so no target meets a node with an empty result
        return constant(np.zeros(shape, dtype), dtype)
    arrays = [x.const for x in inputs if x.const is not None]
    if len(arrays) == len(inputs):
        # Weights that many steps share are rearranged once, and so are stored once.
        earlier = _rearranged.setdefault(inputs[0], {}) if op in ("transpose", "reshape") else {}
        key = op, repr(attrs)
        if key not in earlier:
            name = max((x.name for x in inputs), key=bool)
            array = _evaluate(op, arrays, attrs, dtype)
            is_view = op == "transpose"  # so that large weights are held once
            earlier[key] = Value(shape, dtype, array, name) if is_view else constant(array, dtype, name)
        return earlier[key]
    return record(op, inputs, attrs, shape, dtype)


def record(
    op: str, inputs: tuple[Value, ...], attrs: Mapping[str, Any], shape: Shape, dtype: np.dtype
) -> Value:
    """Add a node without checking it. This is how a target holds its own ops in a program."""
    node = Node(op, inputs, attrs, _layer.get(), next_serial())
    node.outputs = (Value(shape, dtype, node=node),)
    return node.output


def record_control(
    op: str, inputs: Sequence[Value], attrs: Mapping[str, Any], bodies: Sequence[Program]
) -> tuple[Value, ...]:
    """Add a `cond` or a `loop` whose bodies are ready. Its results have the types of theirs."""
    node = Node(op, tuple(inputs), attrs, _layer.get(), next_serial(), tuple(bodies))
    node.outputs = tuple(Value(x.shape, x.dtype, node=node) for x in bodies[0].outputs.values())
    return node.outputs


def next_serial() -> int:
    return next(_serials)


def _evaluate(op: str, arrays: Sequence[np.ndarray], attrs: Mapping[str, Any], dtype: np.dtype) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(OPS[op].evaluate(*arrays, **attrs), dtype)


@contextmanager
def in_layer(layer: str) -> Iterator[None]:
    """Credit the nodes made inside to `layer`."""
    token = _layer.set(layer)
    try:
        yield
    finally:
        _layer.reset(token)


Rule = Callable[[Node, Sequence[Value]], Value]
ControlRule = Callable[[Node, Sequence[Value]], Sequence[Value]]  # for a `cond` or a `loop`
# Is shown each node that runs, with a function that gives the array of any value computed so far in its body.
Observer = Callable[[Node, Callable[[Value], np.ndarray]], None]


def rebuild(node: Node, inputs: Sequence[Value]) -> Value:
    """Apply `node` again to new inputs. This is the rule that changes nothing."""
    return apply(node.op, *inputs, **node.attrs)


def copy(node: Node, inputs: Sequence[Value]) -> Value:
    """Repeat `node` on inputs of the same types, with no check or folding. It may be a target's own op."""
    return record(node.op, tuple(inputs), node.attrs, node.output.shape, node.output.dtype)


def rebuild_control(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    return record_control(node.op, inputs, node.attrs, node.bodies)


def needed_by(values: Iterable[Value], follows: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """List the nodes that `values` need, each after those that it reads, as far back as `follows` allows."""
    found: set[Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().node
        if node is not None and node not in found and follows(node):
            found.add(node)
            pending += node.inputs
    return sorted(found, key=lambda node: node.serial)


def replay(
    nodes: Iterable[Node],
    new: dict[Value, Value],
    rule: Rule = rebuild,
    control: ControlRule = rebuild_control,
) -> None:
    """Build `nodes` anew on the values in `new`, and add their results to it. Values in it already stay."""
    for node in nodes:
        if not all(x in new for x in node.outputs):
            inputs = [new.get(x, x) for x in node.inputs]
            with in_layer(node.layer):
                results = control(node, inputs) if node.bodies else [rule(node, inputs)]
            for old, result in zip(node.outputs, results, strict=True):
                new.setdefault(old, result)


def spliced(values: Sequence[Value], replaced: Mapping[Value, Value]) -> list[Value]:
    """Build anew only what depends on the replaced values, whose replacements share the rest."""
    new = dict(replaced)
    for node in needed_by(values):
        if not new.keys().isdisjoint(node.inputs):
            replay([node], new)
    return [new.get(x, x) for x in values]


@dataclass(frozen=True, eq=False)
class Program:
    """A computation from named inputs to named outputs, both in order.

    An input may be unused. An output may be an input, a constant, or the same value as another output.
    """

    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]

    @staticmethod
    def of(inputs: Iterable[Value], outputs: Iterable[Value]) -> Program:
        """Make a program whose inputs and outputs go by position, as those of a body do."""
        return Program(
            {f"in{at}": x for at, x in enumerate(inputs)}, {f"out{at}": y for at, y in enumerate(outputs)}
        )

    @cached_property
    def nodes(self) -> list[Node]:
        """Return the nodes that the outputs need, each after those that it reads."""
        return needed_by(self.outputs.values())

    def all_nodes(self) -> Iterator[Node]:
        """Yield the nodes, and those in their bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.all_nodes()

    @property
    def has_bodies(self) -> bool:
        return any(node.bodies for node in self.nodes)

    def is_used(self, value: Value) -> bool:
        return bool(self.readers[value]) or value in self.outputs.values()

    @cached_property
    def readers(self) -> Mapping[Value, list[Node]]:
        """Return the nodes that read each value, once per operand. Being an output does not count."""
        readers = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                readers[value].append(node)
        return readers

    def only_reader(self, value: Value) -> Node | None:
        """Return the node that may swallow `value`, because nothing else needs it."""
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 and value not in self.outputs.values() else None

    def call(
        self, replaced: Mapping[Value, Value], rule: Rule = rebuild, control: ControlRule = rebuild_control
    ) -> dict[str, Value]:
        """Build the outputs anew by the rules, with some values (inputs, constants, any) replaced."""
        new = dict(replaced)
        replay(self.nodes, new, rule, control)
        return {name: new.get(value, value) for name, value in self.outputs.items()}

    def inline(
        self, inputs: Sequence[Value], rule: Rule = rebuild, control: ControlRule = rebuild_control
    ) -> list[Value]:
        """Build the outputs from these inputs, both by position."""
        return list(self.call(dict(zip(self.inputs.values(), inputs, strict=True)), rule, control).values())

    def rewrite(self, rule: Rule = rebuild, control: ControlRule = rebuild_control) -> Program:
        """Return the program in which `rule(node, its new inputs)` stands for each node. Bodies stay."""
        return Program(self.inputs, self.call({}, rule, control))

    def with_bodies(self, change: Callable[[Program], Program]) -> Program:
        def control(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
            return record_control(node.op, inputs, node.attrs, [change(body) for body in node.bodies])

        return self.rewrite(copy, control) if self.has_bodies else self

    def run(self, feeds: Mapping[str, ArrayLike], observe: Observer | None = None) -> dict[str, np.ndarray]:
        """Evaluate in numpy."""
        given = [np.asarray(feeds[name], x.dtype).reshape(x.shape) for name, x in self.inputs.items()]
        return dict(zip(self.outputs, self._run(given, observe), strict=True))

    def _run(self, given: Sequence[np.ndarray], observe: Observer | None) -> list[np.ndarray]:
        arrays = dict(zip(self.inputs.values(), given, strict=True))

        def read(value: Value) -> np.ndarray:
            return arrays[value] if value.const is None else value.const

        for node in self.nodes:
            operands = [*map(read, node.inputs)]
            if node.bodies:
                results = run_control(node, operands, lambda body, given: body._run(given, observe))
            else:
                results = [_evaluate(node.op, operands, node.attrs, node.output.dtype)]
            arrays.update(zip(node.outputs, results, strict=True))
            if observe:
                observe(node, read)
        return [*map(read, self.outputs.values())]


def run_control(
    node: Node, operands: list[np.ndarray], run_body: Callable[[Program, list[np.ndarray]], list[np.ndarray]]
) -> list[np.ndarray]:
    """Evaluate a `cond` or a `loop`."""
    if node.op == "cond":
        return run_body(node.bodies[0 if operands[0] else 1], operands)
    carried, captured = operands[: len(node.outputs)], operands[len(node.outputs) :]
    for iteration in range(node.attrs["bound"]):
        if node.attrs["stops_early"] and not carried[0]:
            break
        carried = run_body(node.bodies[0], [*carried, *captured, np.array(iteration, INT)])
    return carried


def in_every_body(transform: Callable[[Program], Program]) -> Callable[[Program], Program]:
    """Make a pass that looks at one program's nodes reach the bodies of its branches and loops too."""

    @wraps(transform)
    def everywhere(program: Program) -> Program:
        return transform(program.with_bodies(everywhere))

    return everywhere
