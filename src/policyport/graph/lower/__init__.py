"""From ONNX to a static program of primitives.

Every shape is known once the batch size is, so shape arithmetic folds as the graph is walked.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from policyport.contract.errors import InputError
from policyport.graph import ops
from policyport.graph.branching import form_branches
from policyport.graph.control import flatten, flatten_tiny
from policyport.graph.cropping import crop_to_needed
from policyport.graph.hoisting import split_steady_inputs
from policyport.graph.integers import narrow_integers
from policyport.graph.layout import cancel_transposes
from policyport.graph.limits import find_bounds
from policyport.graph.lower import (  # noqa: F401  (importing a module registers its rules)
    arithmetic,
    control,
    dense,
    functions,
    images,
    indexing,
    recurrent,
    reductions,
    shapes,
)
from policyport.graph.lower.masked_writes import replace_masked_writes
from policyport.graph.lower.registry import RULES, Problem, Unsupported
from policyport.graph.lower.walker import Walker
from policyport.graph.markers import without_decisions
from policyport.graph.program import Program, Value, held_as
from policyport.graph.quantised import QUANTISED, is_quantised_op
from policyport.graph.ranges import Range
from policyport.graph.rows import repeat_rows
from policyport.graph.scales import fold_scales
from policyport.graph.simplify import simplify

__all__ = ["RULES", "UnsupportedOps", "finish", "lower", "optimize", "translate", "without_control_flow"]

_LAYERS_SHOWN = 8


class UnsupportedOps(InputError):
    """A graph has ops that no rule lowers. `lines` names each, with its layers and the user's code."""

    def __init__(self, message: str, lines: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.lines = lines


def lower(
    model: ir.Model, batch: int | None, variables: Collection[str] = (), spaces: Mapping[str, Range] = {}
) -> Program:
    """Lower `model` for `batch` rows, or with None at the shapes that it declares. It is not changed.

    The initializers named in `variables` become further inputs, in that order. `spaces` bounds the integer
    inputs that cannot leave their range, by name.
    """
    program = finish(translate(model, batch, variables), spaces)
    rows = {x.shape[0] for x in program.inputs.values() if x.rank}
    if batch is None or len(rows) != 1 or batch in rows or variables:
        return program
    (fixed,) = rows
    if batch % fixed:
        raise InputError(f"The graph's batch size is fixed at {fixed}, not {batch}. Pass --batch {fixed}.")
    return simplify(repeat_rows(program, batch // fixed))


def translate(model: ir.Model, batch: int | None, variables: Collection[str] = ()) -> Program:
    """Do the first half of `lower`. The program still has its markers, and its integers are as declared."""
    if model.functions:
        model = InlinePass()(model.clone()).model
    if any(node.op_type == "NonZero" for node in model.graph):
        model = model.clone()
        replace_masked_writes(model)
    graph = model.graph
    declared = [value for value in graph.inputs if value.const_value is None]
    inputs = {value: _input(value, batch) for value in declared}
    inputs |= {graph.initializers[name]: _input(graph.initializers[name], None) for name in variables}
    given = {value: x if x.size else ops.full(x.shape, 0, x.dtype) for value, x in inputs.items()}
    try:
        outputs = Walker(model.opset_imports.get("", 18)).evaluate(graph, given)
    except Unsupported as error:
        raise _explain(error.problems) from None
    if not all(isinstance(x, Value) for x in outputs):
        raise InputError("The graph returns a sequence, which only the onnx target can. Return tensors.")
    named = {value.name or "": x for value, x in zip(graph.outputs, outputs, strict=True)}
    return find_bounds(optimize(Program({x.name: x for x in inputs.values()}, named)))


def finish(program: Program, spaces: Mapping[str, Range] = {}) -> Program:
    """Do the second half of `lower`, after which only primitives are left."""
    program = _with_narrow_integers(without_decisions(program), spaces)
    if not program.has_bodies and not any(node.op == "choose" for node in program.nodes):
        return program
    if unbounded := [x.layer for x in program.all_nodes() if x.op == "loop" and x.attrs["bound"] is None]:
        raise UnsupportedOps(f"The loop {unbounded[0]} has no bound, which only the onnx target allows.")
    return _with_narrow_integers(flatten_tiny(form_branches(program)), spaces)


def without_control_flow(program: Program, spaces: Mapping[str, Range] = {}) -> Program:
    """Unroll every loop, and compute both sides of every branch."""
    return _with_narrow_integers(optimize(flatten(program)), spaces) if program.has_bodies else program


def _with_narrow_integers(program: Program, spaces: Mapping[str, Range]) -> Program:
    return simplify(narrow_integers(program, spaces))


def optimize(program: Program) -> Program:
    """Return the same function in fewer nodes and multiplications."""
    program = fold_scales(simplify(cancel_transposes(simplify(program))))
    return simplify(crop_to_needed(split_steady_inputs(program)))


def _input(value: ir.Value, batch: int | None) -> Value:
    described = value if value.const_value is None else value.const_value
    is_container = isinstance(value.type, ir.SequenceType | ir.OptionalType)
    if is_container or described.shape is None or described.dtype is None:
        raise InputError(
            f"The input {value.name!r} is not a tensor of a known shape, which only the onnx target allows. "
            "Give it a shape, or export with --to onnx alone."
        )
    shape = []
    for axis, size in enumerate(described.shape):
        fixed = size if isinstance(size, int) else batch if axis == 0 else None
        if fixed is None:
            raise InputError(
                f"Axis {axis} of the input {value.name!r} has no fixed size, which only the onnx target "
                "allows. Give it one, or export with --to onnx alone."
            )
        shape.append(fixed)
    try:
        return Value(tuple(shape), held_as(described.dtype.numpy()), name=value.name or "")
    except ValueError as error:
        raise InputError(f"The input {value.name!r} can go only to onnx: other targets {error}.") from None


def _explain(problems: Sequence[Problem]) -> UnsupportedOps:
    by_kind = defaultdict(list)
    for problem in problems:
        by_kind[problem.op, problem.reason].append(problem)
    lines = []
    for (op, reason), found in by_kind.items():
        names = list(dict.fromkeys(repr(problem.layer or "(unnamed)") for problem in found))
        more = f" and {len(names) - _LAYERS_SHOWN} more" if len(names) > _LAYERS_SHOWN else ""
        where = f"{'layers' if len(names) > 1 else 'layer'} {', '.join(names[:_LAYERS_SHOWN])}{more}"
        lines.append(f"  {op} in {where}{f' ({reason})' if reason else ''}; supported by: onnx")
        places = dict.fromkeys(f"    {problem.line}" for problem in found if problem.line)
        lines += list(places)[:_LAYERS_SHOWN]
    cause = "The tflite, savedmodel, c and wasm targets lack these ops:"
    fix = "Export with --to onnx alone, or replace these layers."
    if any(is_quantised_op(problem.op) for problem in problems):
        fix = f"{QUANTISED} Or export it as it is, with --to onnx alone."
    return UnsupportedOps("\n".join([cause, *lines, fix]), lines)
