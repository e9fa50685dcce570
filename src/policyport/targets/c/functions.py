"""Whole function bodies: a program's statements, between reading the caller's structs and filling them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from policyport.graph.limits import no_action_flag
from policyport.graph.primitives import ELEMENTWISE, FLOAT
from policyport.graph.program import PRODUCTS, Program
from policyport.graph.weights import Int8Weights
from policyport.targets.c import (
    control,
    convolutions,
    elementwise,
    int8_products,
    layout,
    products,
    reductions,
    text,
)
from policyport.targets.c.attention import Attention
from policyport.targets.c.body import Body
from policyport.targets.c.checks import Checks
from policyport.targets.c.fusion import Group, Pattern, fuse
from policyport.targets.c.normalization import Normalization
from policyport.targets.c.structs import Member
from policyport.targets.c.unit import Unit
from policyport.targets.c.views import Buffer, View

_FIRST_CACHE_BYTES = 32 * 1024
_EMITTERS: dict[str, Callable[[Body, Group], View]] = {
    **dict.fromkeys(ELEMENTWISE, elementwise.emit),
    "reshape": layout.reshape,
    "transpose": layout.transpose,
    "broadcast_to": layout.broadcast_to,
    "slice": layout.slice_,
    "concat": layout.concat,
    "pad": layout.pad,
    "gather": layout.gather,
    "reduce_sum": reductions.reduce,
    "reduce_max": reductions.reduce,
    "argmax": reductions.argmax,
    "softmax": reductions.softmax,
    "max_pool": reductions.pool,
    "avg_pool": reductions.pool,
    "matmul": products.matmul,
    "conv2d": convolutions.conv2d,
}
_INT8_EMITTERS = {"matmul": int8_products.matmul, "conv2d": int8_products.conv2d}


@dataclass(frozen=True)
class Interface:
    inputs: Sequence[Member]
    outputs: Sequence[Member]
    state: Mapping[str, Member] = field(default_factory=dict)  # by the output that replaces it
    checks: Checks | None = None  # with them, a step returns a status
    has_threads: bool = False

    def must_be_finite(self, output: str, view: View) -> bool:
        is_named = self.checks is not None and (output in self.checks.actions or output in self.state)
        return is_named and view.dtype == FLOAT


def for_one_row(program: Program, interface: Interface, unit: Unit) -> Body:
    """Write a step that reads `in` and `state` in place. With checks, it stores only results that pass."""
    body = Body(unit, interface.has_threads)
    state = {name: _buffer("state", member) for name, member in interface.state.items()}
    given = {member.tensor: _buffer("in", member) for member in interface.inputs}
    given |= {interface.state[name].tensor: buffer for name, buffer in state.items()}
    for name, value in program.inputs.items():
        body.views[value] = View.whole(given[name], value.shape)
    results = _compute_all(body, program, interface.checks)

    places = {member.tensor: _buffer("out", member) for member in interface.outputs} | state
    for name, view in list(results.items()):
        if view.buffer is places[name] and view.is_contiguous:  # a state that stays as it is
            del results[name]
        elif view.buffer in state.values():  # a part of the old state, which is about to be overwritten
            results[name] = body.copied(view)
    for name, view in results.items():
        if interface.must_be_finite(name, view):
            results[name] = body.contiguous(view)
            scan = f"pp_scan({body.pointer(results[name])}, {view.size})"
            body.add(f"check {name}", [f"if ({scan}) return PP_STATUS_NOT_FINITE;"])
    for name, view in results.items():
        if interface.checks or not body.move(view, places[name]):
            body.add(name, body.copy(View.whole(places[name], view.shape), view))
    return body


def for_tile(program: Program, interface: Interface, unit: Unit, tile: int) -> Body:
    """Write a step for arrays of `rows` structs, up to `tile` of them. The last one fills a short tile.

    Every row is computed, but only those whose entry in `statuses` is and stays zero are written.
    """
    body = Body(unit)
    state = [("state", member) for member in interface.state.values()]
    for struct, member in [("in", member) for member in interface.inputs] + state:
        value = program.inputs[member.tensor]
        if program.readers[value] or value in program.outputs.values():
            view = body.views[value] = body.new(value.shape, value.dtype)
            source = f"{struct}[pp_least(i0, rows - 1)].{member.name}"
            line = f"memcpy({body.pointer(view, ['i0'])}, {source}, sizeof {struct}->{member.name});"
            body.add(member.tensor, text.loops([tile], [line]))
    results = {name: body.contiguous(view) for name, view in _compute_all(body, program).items()}

    each_row = "for (int i0 = 0; i0 < rows; i0++)"
    for name, view in results.items():
        if interface.must_be_finite(name, view):
            scan = f"pp_scan({body.pointer(view, ['i0'])}, {view.size // tile})"
            refusal = f"if (!statuses[i0] && {scan}) statuses[i0] = PP_STATUS_NOT_FINITE;"
            # One scan of the whole tile is much quicker than one of each short row.
            is_any = f"if (pp_scan({body.pointer(view)}, {view.size}))"
            body.add(f"check {name}", text.block(is_any, text.block(each_row, [refusal])))
    places = {member.tensor: ("out", member) for member in interface.outputs}
    places |= {name: ("state", member) for name, member in interface.state.items()}
    for name, (struct, member) in places.items():
        source = body.pointer(results[name], ["i0"])
        line = f"memcpy({struct}[i0].{member.name}, {source}, sizeof {struct}->{member.name});"
        body.add(name, text.block(each_row, [f"if (!statuses[i0]) {line}"]))
    return body


def _buffer(struct: str, member: Member) -> Buffer:
    return Buffer(f"{struct}->{member.name}", member.dtype, member.size)


def _compute_all(body: Body, program: Program, checks: Checks | None = None) -> dict[str, View]:
    weights = sum(node.inputs[1].size for node in program.all_nodes() if node.op in PRODUCTS)
    body.streams_weights = weights * FLOAT.itemsize > _FIRST_CACHE_BYTES
    return dict(zip(program.outputs, _compute(body, checks, program), strict=True))


def _compute(body: Body, checks: Checks | None, program: Program) -> list[View]:
    """Write the statements of `program`, whose inputs `body` has views of, and say where its outputs lie."""
    scores, lookups = (checks.scores(program), checks.lookups(program)) if checks else ([], [])
    gave_up = no_action_flag(program) if checks else None
    # What is checked might otherwise live only in registers.
    kept = [*scores, *(indices for indices, _ in lookups), *(gave_up or ())[:1]]
    for group in fuse(program, (Attention, Normalization), kept):
        if isinstance(group, Pattern):
            body.views[group.output] = group.emit(body)
        elif (node := group.first).bodies:
            results = (control.cond if node.op == "cond" else control.loop)(
                body, node, partial(_compute, body, checks)
            )
            body.views.update(zip(node.outputs, results, strict=True))
        else:
            emitters = _INT8_EMITTERS if isinstance(node.inputs[-1], Int8Weights) else _EMITTERS
            body.views[group.output] = emitters[node.op](body, group)
    for indices, count in lookups:
        view = body.dense(indices)
        index = body.element(view.flat(), ["i"])
        refusal = f"if ({index} < 0 || {index} >= {count}) return PP_STATUS_OUTSIDE_SPACE;"
        each = f"for (int i = 0; is_suspect && i < {view.size}; i++)"
        body.add("check the indices", text.block(each, [refusal]))
    for view in map(body.dense, scores):
        is_lost = f"is_suspect && pp_scan({body.pointer(view)}, {view.size}) & PP_HAS_NAN"
        body.add("check the scores", [f"if ({is_lost}) return PP_STATUS_NOT_FINITE;"])
    if gave_up:
        flag = f"{'' if gave_up[1] else '!'}{body.element(body.view(gave_up[0]))}"
        body.add("check the limits", [f"if ({flag}) return PP_STATUS_NO_ACTION;"])
    return list(map(body.view, program.outputs.values()))
