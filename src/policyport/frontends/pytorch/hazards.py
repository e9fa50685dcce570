"""How a traced program lets the batch affect a row: by branching on its size, or by mixing rows."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from policyport.frontends.patches import Patch, patched
from policyport.frontends.purity.watching import is_the_policys

_TAKE_ONLY_A_SHAPE = (
    "sym_size",
    "sym_numel",
    "sym_stride",
    "new_zeros",
    "new_ones",
    "new_full",
    "new_empty",
    "zeros_like",
    "ones_like",
    "full_like",
    "empty_like",
)
_WORK_ALONG_AN_AXIS = {
    "softmax",
    "_softmax",
    "log_softmax",
    "cumsum",
    "cumprod",
    "flip",
    "roll",
    "sort",
    "argsort",
}
_BATCH_SIZES = (1, 2, 3, 5, 2**20)


@contextmanager
def noting_size_branches() -> Iterator[list[str]]:
    """Collect the places where the policy's code takes another branch for another number of rows."""
    places, decide = [], torch.SymBool.__bool__

    def noting(condition: Any) -> bool:
        expression, frame = condition.node.expr, sys._getframe(1)
        if is_the_policys(frame) and len(symbols := list(expression.free_symbols)) == 1:
            outcomes = {str(expression.subs(symbols[0], size)) for size in _BATCH_SIZES}
            if len(outcomes) > 1:
                # A note goes into the bundle, which names no folder of this machine.
                places.append(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
        return bool(decide(condition))

    with patched(Patch(torch.SymBool, "__bool__", noting)):
        yield places


def row_mixing_op(program: Any) -> str | None:
    """Name an op through which the values of one row reach the results of another."""
    inputs = (node for node in program.graph.nodes if node.op == "placeholder")
    batch = set().union(
        *(_symbols(length) for node in inputs for x in _tensors(node) for length in x.shape[:1])
    )

    def batch_axes(x: torch.Tensor) -> list[int]:
        return [axis for axis, length in enumerate(x.shape) if _symbols(length) & batch]

    for node in _in_use(program):
        given = [x for source in node.all_input_nodes for x in _tensors(source) if batch_axes(x)]
        if node.op != "call_function" or not given or not hasattr(node.target, "_schema"):
            continue
        counts = [len(batch_axes(x)) for x in _tensors(node)]
        axes = _argument(node, "dim", "dims") if _name(node) in _WORK_ALONG_AN_AXIS else None
        axes = [] if axes is None else axes if isinstance(axes, list) else [axes]
        is_along_rows = any(axis % given[0].ndim in batch_axes(given[0]) for axis in axes)
        if is_along_rows or (counts and max(counts) != 1):
            return _name(node)
    return None


def _in_use(program: Any) -> list[Any]:
    """List the nodes whose values reach an output, or are written in place."""
    used, needed = [], set()
    for node in reversed(program.graph.nodes):
        writes = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
        if (node.op == "output" or writes or node in needed) and _name(node) not in _TAKE_ONLY_A_SHAPE:
            used.append(node)
            needed.update(node.all_input_nodes)
    return used[::-1]


def _name(node: Any) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def _argument(node: Any, *names: str) -> Any:
    for index, formal in enumerate(node.target._schema.arguments):
        if formal.name in names:
            return (
                node.args[index]
                if index < len(node.args)
                else node.kwargs.get(formal.name, formal.default_value)
            )
    return None


def _tensors(node: Any) -> list[torch.Tensor]:
    value = node.meta.get("val")
    return [
        x for x in (value if isinstance(value, (tuple, list)) else [value]) if isinstance(x, torch.Tensor)
    ]


def _symbols(length: Any) -> set[Any]:
    return set(length.node.expr.free_symbols) if isinstance(length, torch.SymInt) else set()
