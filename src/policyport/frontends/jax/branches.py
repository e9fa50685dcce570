"""Carrying JAX's branches through jax2onnx, and forcing them in the reference.

jax2onnx takes no custom op and no `switch`. So each branch becomes plain `cond`s, and its index passes
through a maximum with a number so low that it changes nothing. That number finds the branch in the ONNX.
"""

import linecache
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import onnx_ir as ir
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun

from policyport.contract.branches import YES_OR_NO, Forced
from policyport.graph import markers
from policyport.graph.origins import Line

_OURS = str(Path(__file__).parents[2])
_LIBRARIES = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib"))
_FIRST_TAG = -1_234_567_000
_Index = Callable[[str, Any], Any]  # from a branch's name and its own index, to the index to use


class Branches:
    """The branches of a traced function, by name."""

    def __init__(self, program: ClosedJaxpr) -> None:
        self._program = program
        self.sides = {_name(x): len(x.params["branches"]) for x in _conds_in(program)}

    def tagged(self) -> ClosedJaxpr:
        tags = {name: _FIRST_TAG - number for number, name in enumerate(self.sides)}
        return _with_indices(self._program, lambda name, index: jnp.maximum(index, tags[name]))

    def forced(self, forced: Forced) -> ClosedJaxpr:
        return _with_indices(
            self._program, lambda name, index: jnp.int32(forced[name]) if name in forced else index
        )

    def mark(self, model: ir.Model) -> dict[str, ir.Node]:
        """Put markers in the place of the tags, in the graph that was converted from `tagged`."""
        names = {_FIRST_TAG - number: name for number, name in enumerate(self.sides)}
        marked = markers.mark_decisions(model, lambda node: "while_loop", ("Loop",))
        for node in [node for node in model.graph.all_nodes() if node.op_type == "Max"]:
            tag = ir.convenience.get_const_tensor(node.inputs[1]) if node.inputs[1] else None
            if tag is None or tag.size != 1 or (name := names.get(tag.numpy().item())) is None:
                continue
            is_flag, index = self.sides[name] == 2, node.inputs[0]
            cast = ir.node("Cast", [index], {"to": ir.DataType.BOOL if is_flag else ir.DataType.INT32})
            marked[name] = markers.decision_node(
                cast.outputs[0], name, YES_OR_NO if is_flag else range(self.sides[name])
            )
            node.prepend([cast, marked[name]])
            node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", ir.DataType.INT32)
            node.resize_inputs(1)
            node.replace_input_with(0, marked[name].outputs[0])
        return marked


def users_line(equation: Any) -> Line | None:
    """Find the innermost line of the user's own, among those beneath our call of the function."""
    for frame in getattr(equation.source_info.traceback, "frames", ()):
        if frame.file_name.startswith(_OURS):
            return None
        if not frame.file_name.startswith(_LIBRARIES):
            code = linecache.getline(frame.file_name, frame.line_num).strip()
            return Line(f"{frame.file_name}:{frame.line_num}", code)
    return None


def _name(cond: Any) -> str:
    kind = "cond" if len(cond.params["branches"]) == 2 else f"switch of {len(cond.params['branches'])}"
    return f"{kind} at {Path(line.place).name}" if (line := users_line(cond)) else kind


def _conds_in(program: ClosedJaxpr) -> Iterator[Any]:
    for equation in program.jaxpr.eqns:
        if equation.primitive.name == "cond":
            yield equation
        for inner in jax.tree.leaves(list(equation.params.values())):
            if isinstance(inner, ClosedJaxpr):
                yield from _conds_in(inner)


def _with_indices(program: Any, index_for: _Index) -> Any:
    """Trace `program` again, with each branch on the index that `index_for` gives. Anything else stays."""
    if isinstance(program, tuple) and all(isinstance(x, ClosedJaxpr) for x in program):
        return tuple(_with_indices(x, index_for) for x in program) if program else program
    if not isinstance(program, ClosedJaxpr) or not next(_conds_in(program), None):
        return program
    equations = []
    for equation in program.jaxpr.eqns:
        params = {key: _with_indices(value, index_for) for key, value in equation.params.items()}
        primitive = (
            _Branch(partial(index_for, _name(equation)))
            if equation.primitive.name == "cond"
            else equation.primitive
        )
        equations.append(equation.replace(primitive=primitive, params=params))
    edited = program.replace(jaxpr=program.jaxpr.replace(eqns=equations))
    return jax.make_jaxpr(jaxpr_as_fun(edited))(*program.in_avals)


class _Branch(Primitive):
    """Stands where a `cond` stood, while the program around it is traced again."""

    multiple_results = True

    def __init__(self, index_for: Callable[[Any], Any]) -> None:
        super().__init__("branch")
        self._index_for = index_for

    def bind(self, index: Any, *operands: Any, branches: Sequence[ClosedJaxpr], **_: Any) -> Any:
        index = self._index_for(index)

        def among(first: int, stop: int, *operands: Any) -> Any:
            if stop - first == 1:
                return jaxpr_as_fun(branches[first])(*operands)
            middle = (first + stop) // 2
            return jax.lax.cond(
                index.astype(bool) if len(branches) == 2 else index >= middle,
                partial(among, middle, stop),
                partial(among, first, middle),
                *operands,
            )

        return among(0, len(branches), *operands)
