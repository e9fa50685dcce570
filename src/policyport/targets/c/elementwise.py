"""A run of element-wise ops as one loop, whose intermediate results stay in registers."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from policyport.graph.primitives import BOOL, BYTE, FLOAT, INT, LONG, Shape
from policyport.graph.program import Node, Value
from policyport.targets.c import text
from policyport.targets.c.body import MOST_LANES, Body
from policyport.targets.c.fusion import Group, needs_integers, single_number
from policyport.targets.c.views import View, merge_axes

_ARITHMETIC = ("add", "sub", "mul", "div", "maximum", "minimum")

# Each op on vectors, and the kernel that it needs. `{lanes}` is how many of them matter.
_VECTOR_OPS = {
    "exp": ("pp_exp({0})", "exp.h"),
    "sigmoid": ("pp_sigmoid({0})", "exp.h"),
    "elu": ("pp_elu({0})", "exp.h"),
    "tanh": ("pp_tanh({0})", "tanh.h"),
    "log": ("pp_each(logf, {0}, {lanes})", "libm.h"),
    "sin": ("pp_each(sinf, {0}, {lanes})", "libm.h"),
    "cos": ("pp_each(cosf, {0}, {lanes})", "libm.h"),
    "pow": ("pp_power({0}, {1}, {lanes})", "libm.h"),
    **{op: (f"pp_{op}({{0}})", "vector.h") for op in ("sqrt", "floor", "round", "relu", "abs")},
    **{op: (f"pp_{op}({{0}}, {{1}})", "vector.h") for op in _ARITHMETIC},
    "neg": ("pp_sub(pp_splat(-0.0f), {0})", "vector.h"),
    "leaky_relu": ("pp_where({0}, {0}, pp_mul({0}, pp_splat({alpha})))", "flags.h"),
    "less": ("pp_flag(pp_lt({0}, {1}))", "flags.h"),
    "less_equal": ("pp_flag(pp_le({0}, {1}))", "flags.h"),
    "equal": ("pp_flag(pp_eq({0}, {1}))", "flags.h"),
    "logical_and": ("pp_below({0}, {1})", "vector.h"),
    "logical_or": ("pp_above({0}, {1})", "vector.h"),
    "logical_not": ("pp_not({0})", "flags.h"),
    "select": ("pp_where({0}, {1}, {2})", "flags.h"),
}
_VECTOR_CASTS = {FLOAT: ("{0}", "vector.h"), BOOL: ("pp_not(pp_not({0}))", "flags.h")}

# `{kind}` starts the names of the functions for the integers' width.
_INTEGER_OPS = {
    **{op: f"{{kind}}_{op}({{0}}, {{1}})" for op in (*_ARITHMETIC, "mod", "less", "less_equal", "equal")},
    "neg": "{kind}_sub(0, {0})",
    "abs": "{0} < 0 ? {kind}_sub(0, {0}) : {0}",
    "select": "{0} ? {1} : {2}",
}
_INTEGER_CASTS = {
    FLOAT: "(float){0}",
    INT: "(int32_t){0}",
    LONG: "{0}",
    BYTE: "(uint8_t){0}",
    BOOL: "{0} != 0",
}


def emit(body: Body, group: Group) -> View:
    shape, made = group.output.shape, {node.output for node in group.nodes}
    operands = dict.fromkeys(value for node in group.nodes for value in node.inputs if value not in made)
    numbers = {value: number for value in operands if (number := single_number(value)) is not None}
    arrays = [value for value in operands if value not in numbers]
    order, sources = _arrange(body, arrays, shape)
    result = body.new(tuple(shape[axis] for axis in order), group.output.dtype)
    to, *sources = merge_axes(result, *sources)
    add_loop = _add_scalar_loop if needs_integers(group.first) else _add_vector_loop
    add_loop(body, group, to, dict(zip(arrays, sources, strict=True)), numbers)
    return result.axes([order.index(axis) for axis in range(len(shape))])


def _arrange(body: Body, arrays: Sequence[Value], shape: Shape) -> tuple[list[int], list[View]]:
    """Order the axes, and view the operands so, such that each is consecutive or fixed along the last.

    Following a transposed operand through memory leaves the transposing to a reader, often for free.
    """
    natural = list(range(len(shape)))
    views = [body.view(value).broadcast(shape) for value in arrays]
    lead = next((view for value, view in zip(arrays, views, strict=True) if value.shape == shape), None)
    followed = sorted(natural, key=lambda axis: -lead.strides[axis]) if lead else natural
    for order in (natural, followed):
        if all(_can_load(view.axes(order)) for view in views):
            return order, [view.axes(order) for view in views]
    pairs = zip(arrays, views, strict=True)
    return natural, [view if _can_load(view) else body.dense(value).broadcast(shape) for value, view in pairs]


def _can_load(view: View) -> bool:
    return merge_axes(view)[0].strides[-1] in (0, 1)


def load(body: Body, view: View, counters: Sequence[str]) -> str:
    """Write the load of the vector at `counters`, inside `text.vector_loops`."""
    count = view.shape[-1]
    if view.strides[-1] == 0 or count == 1:
        return f"pp_splat({_element(body, view, counters)})"
    pointer = body.pointer(view, [*counters, "n"])
    if view.dtype != FLOAT:
        body.kernels.add("flags.h")
        return f"pp_load_{'flags' if view.dtype == BOOL else 'bytes'}_upto({pointer}, {count} - n)"
    return f"pp_load_upto({pointer}, {count} - n)" if count % MOST_LANES else f"pp_load({pointer})"


def store(body: Body, view: View, counters: Sequence[str], vector: str) -> str:
    pointer, count = body.pointer(view, [*counters, "n"]), view.shape[-1]
    if view.dtype == BOOL:
        body.kernels.add("flags.h")
        return f"pp_store_flags_upto({pointer}, {vector}, {count} - n);"
    if count % MOST_LANES:
        return f"pp_store_upto({pointer}, {vector}, {count} - n);"
    return f"pp_store({pointer}, {vector});"


def _element(body: Body, view: View, counters: Sequence[str]) -> str:
    element = body.element(view, counters)
    return f"{element} != 0" if view.dtype == BOOL else element


def _add_vector_loop(
    body: Body, group: Group, to: View, arrays: dict[Value, View], numbers: dict[Value, np.generic]
) -> None:
    *outer, count = to.shape
    at = text.counters(outer)

    def expression(node: Node, operands: Sequence[str]) -> str:
        template, kernel = _VECTOR_CASTS[node.output.dtype] if node.op == "cast" else _VECTOR_OPS[node.op]
        body.kernels.add(kernel)
        alpha = text.literal(node.attrs.get("alpha", 0))
        return template.format(*operands, lanes=f"{count} - n", alpha=alpha)

    loads = {value: load(body, view, at) for value, view in arrays.items()}
    literals = {value: f"pp_splat({text.literal(number)})" for value, number in numbers.items()}
    lines, result = _statements(group, loads, literals, expression, lambda _: "pp_vec")
    body.add_vector_loops(group.remark, to.shape, [*lines, store(body, to, at, result)])


def _add_scalar_loop(
    body: Body, group: Group, to: View, arrays: dict[Value, View], numbers: dict[Value, np.generic]
) -> None:
    at = text.counters(to.shape)
    loads = {value: _element(body, view, at) for value, view in arrays.items()}
    literals = {value: text.literal(number, value.dtype) for value, number in numbers.items()}
    lines, result = _statements(
        group, loads, literals, partial(_scalar_expression, body), text.C_TYPES.__getitem__
    )
    lines.append(f"{body.element(to, at)} = {result};")
    body.add(group.remark, text.loops(to.shape, lines) if to.size > 1 else text.block("", lines))


def _scalar_expression(body: Body, node: Node, operands: Sequence[str]) -> str:
    kind, kernel = text.integer_kernel((node.output if node.op == "cast" else node.inputs[-1]).dtype)
    body.kernels.add(kernel)
    if node.op != "cast":
        return _INTEGER_OPS[node.op].format(*operands, kind=kind)
    whole = f"{kind}_truncate({operands[0]})" if node.inputs[0].dtype == FLOAT else operands[0]
    return _INTEGER_CASTS[node.output.dtype].format(whole)


def _statements(
    group: Group,
    loads: dict[Value, str],
    literals: dict[Value, str],
    expression: Callable[[Node, Sequence[str]], str],
    c_type: Callable[[np.dtype], str],
) -> tuple[list[str], str]:
    """Define a variable for each load and each node. Return those lines, and the last one's name."""
    names, lines = dict(literals), list[str]()

    def define(value: Value, definition: str) -> None:
        names[value] = f"v{len(lines)}"
        lines.append(f"const {c_type(value.dtype)} {names[value]} = {definition};")

    for value, definition in loads.items():
        define(value, definition)
    for node in group.nodes:
        define(node.output, expression(node, [names[value] for value in node.inputs]))
    return lines, names[group.output]
