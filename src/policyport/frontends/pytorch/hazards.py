"""Find how a traced program lets the batch affect a row: by branching on its size, or by mixing rows."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from policyport.frontends.patches import Patch, patched
from policyport.frontends.purity.watching import is_the_policys
from policyport.frontends.pytorch.formulas import op_name
from policyport.frontends.pytorch.recording import writes_in_place

_FILLS = ("zeros", "ones", "full", "empty")
_TAKE_ONLY_A_SHAPE = {"sym_size", "sym_numel", "sym_stride"}
_TAKE_ONLY_A_SHAPE |= {name for fill in _FILLS for name in (f"new_{fill}", f"{fill}_like")}
_SOFTMAXES = ("softmax", "_softmax", "log_softmax")
_WORK_ALONG_AN_AXIS = {*_SOFTMAXES, "cumsum", "cumprod", "flip", "roll", "sort", "argsort"}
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
    lengths = (length for node in inputs for x in _tensors(node) for length in x.shape[:1])
    batch = set().union(*map(_symbols, lengths))

    def batch_axes(x: torch.Tensor) -> list[int]:
        return [axis for axis, length in enumerate(x.shape) if _symbols(length) & batch]

    for node in _in_use(program):
        given = [x for source in node.all_input_nodes for x in _tensors(source) if batch_axes(x)]
        if node.op != "call_function" or not given or not hasattr(node.target, "_schema"):
            continue
        counts = [len(batch_axes(x)) for x in _tensors(node)]
        axes = _axes(node) if op_name(node.target) in _WORK_ALONG_AN_AXIS else []
        is_along_rows = any(axis % given[0].ndim in batch_axes(given[0]) for axis in axes)
        if is_along_rows or (counts and max(counts) != 1):
            return op_name(node.target)
    return None


def _in_use(program: Any) -> list[Any]:
    """List the nodes whose values reach an output, or are written in place."""
    used, needed = [], set()
    for node in reversed(program.graph.nodes):
        is_needed = node.op == "output" or writes_in_place(node) or node in needed
        if is_needed and op_name(node.target) not in _TAKE_ONLY_A_SHAPE:
            used.append(node)
            needed.update(node.all_input_nodes)
    return used[::-1]


def _axes(node: Any) -> list[int]:
    defaults = {formal.name: formal.default_value for formal in node.target._schema.arguments}
    given = defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)
    axes = given.get("dim", given.get("dims"))
    return [] if axes is None else axes if isinstance(axes, list) else [axes]


def _tensors(node: Any) -> list[torch.Tensor]:
    value = node.meta.get("val")
    return list(filter(torch.is_tensor, value if isinstance(value, (tuple, list)) else [value]))


def _symbols(length: Any) -> set[Any]:
    return set(length.node.expr.free_symbols) if isinstance(length, torch.SymInt) else set()
