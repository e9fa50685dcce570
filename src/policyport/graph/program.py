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
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from policyport.graph.primitives import BOOL, BYTE, FLOAT, INT, PRIMITIVES, Shape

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
    output: Value = field(init=False)


def multiplications(product: Node) -> int:
    b = product.inputs[1]
    return product.output.size * (b.shape[-2] if product.op == "matmul" else b.size // b.shape[0])


def narrow(dtype: DTypeLike) -> np.dtype:
    """Return the one of our four dtypes that stands in for `dtype`."""
    dtype = np.dtype(dtype)
    if dtype in (BOOL, BYTE):
        return dtype
    if dtype.kind in "OSUc":
        raise ValueError(f"cannot hold {'complex numbers' if dtype.kind == 'c' else 'strings'}")
    return INT if dtype.kind in "iu" else FLOAT


def constant(data: ArrayLike, dtype: DTypeLike | None = None, name: str = "") -> Value:
    """Make a constant. Wide numbers saturate: INT64_MAX stays "the end", and a finite mask fill finite."""
    array = np.asarray(data)
    dtype = narrow(array.dtype if dtype is None else dtype)
    if dtype == INT and array.dtype.kind in "iu" and not np.can_cast(array.dtype, INT):
        array = np.clip(array, max(np.iinfo(INT).min, np.iinfo(array.dtype).min), np.iinfo(INT).max)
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
        shape, dtype = PRIMITIVES[op].infer(*inputs, **attrs)
    except ValueError as error:
        raise ValueError(f"{op}: {error}") from None
    if 0 in shape:  # so no target meets a node with an empty result
        return constant(np.zeros(shape, dtype))
    arrays = [x.const for x in inputs if x.const is not None]
    if len(arrays) == len(inputs):
        # Weights that many steps share are rearranged once, and so are stored once.
        earlier = _rearranged.setdefault(inputs[0], {}) if op in ("transpose", "reshape") else {}
        key = op, repr(attrs)
        if key not in earlier:
            name = max((x.name for x in inputs), key=bool)
            earlier[key] = constant(_evaluate(op, arrays, attrs, dtype), name=name)
        return earlier[key]
    return record(op, inputs, attrs, shape, dtype)


def record(
    op: str, inputs: tuple[Value, ...], attrs: Mapping[str, Any], shape: Shape, dtype: np.dtype
) -> Value:
    """Add a node without checking it. This is how a target holds its own ops in a program."""
    node = Node(op, inputs, attrs, _layer.get(), next(_serials))
    node.output = Value(shape, dtype, node=node)
    return node.output


def _evaluate(op: str, arrays: Sequence[np.ndarray], attrs: Mapping[str, Any], dtype: np.dtype) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(PRIMITIVES[op].evaluate(*arrays, **attrs), dtype)


@contextmanager
def in_layer(layer: str) -> Iterator[None]:
    """Credit the nodes made inside to `layer`."""
    token = _layer.set(layer)
    try:
        yield
    finally:
        _layer.reset(token)


Rule = Callable[[Node, Sequence[Value]], Value]


def rebuild(node: Node, inputs: Sequence[Value]) -> Value:
    """Apply `node` again to new inputs. This is the rule that changes nothing."""
    return apply(node.op, *inputs, **node.attrs)


@dataclass(frozen=True, eq=False)
class Program:
    """A computation from named inputs to named outputs, both in order.

    An input may be unused. An output may be an input, a constant, or the same value as another output.
    """

    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]

    @cached_property
    def nodes(self) -> list[Node]:
        """Return the nodes that the outputs need, each after those that it reads."""
        found: set[Node] = set()
        pending = list(self.outputs.values())
        while pending:
            node = pending.pop().node
            if node is not None and node not in found:
                found.add(node)
                pending += node.inputs
        return sorted(found, key=lambda node: node.serial)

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

    def call(self, replaced: Mapping[Value, Value], rule: Rule = rebuild) -> dict[str, Value]:
        """Build the outputs anew by `rule`, with some values (inputs, constants, any) replaced."""
        new = dict(replaced)
        for node in self.nodes:
            if node.output not in new:
                with in_layer(node.layer):
                    new[node.output] = rule(node, [new.get(x, x) for x in node.inputs])
        return {name: new.get(value, value) for name, value in self.outputs.items()}

    def rewrite(self, rule: Rule) -> Program:
        """Return the program in which `rule(node, its new inputs)` stands for each node."""
        return Program(self.inputs, self.call({}, rule))

    def run(self, feeds: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        """Evaluate in numpy."""
        arrays = {x: np.asarray(feeds[name], x.dtype).reshape(x.shape) for name, x in self.inputs.items()}

        def read(value: Value) -> np.ndarray:
            return arrays[value] if value.const is None else value.const

        for node in self.nodes:
            arrays[node.output] = _evaluate(node.op, [*map(read, node.inputs)], node.attrs, node.output.dtype)
        return {name: read(value) for name, value in self.outputs.items()}
