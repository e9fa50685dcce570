"""How wide a program's integers must be. An int64 becomes an int32 only where that changes no result."""

from collections.abc import Iterable, Mapping, Sequence

from policyport.graph import ops
from policyport.graph.primitives import BOOL, BYTE, FLOAT, INT, INTEGERS, LONG
from policyport.graph.program import Node, Program, Value, rebuild, record_control
from policyport.graph.ranges import ALWAYS, NEVER, Range, Ranges, holds, hull, whole_range

_INT32 = whole_range(INT)
# The low 32 bits of their results follow from the low 32 bits of their operands.
_KEEP_LOW_BITS = (
    *("add", "sub", "mul", "neg", "reduce_sum", "select", "choose", "no_action"),
    *("reshape", "transpose", "broadcast_to", "slice", "concat", "gather"),
)
_HALFWAY = 2**30
# A state that moves by one in a step takes two billion steps to leave this range.
_COUNTER = (_INT32[0] + 2**16, _INT32[1] - 2**16)


def narrow_integers(program: Program, spaces: Mapping[str, Range]) -> Program:
    """Compute in int32 wherever the ranges allow. `spaces` bounds some of the inputs, by name."""
    given = {program.inputs[name]: bounds for name, bounds in spaces.items() if name in program.inputs}
    return _narrowed(program, given | state_ranges(program, given))


def state_ranges(program: Program, given: Mapping[Value, Range]) -> dict[Value, Range]:
    """Bound what each integer state can hold in an episode, which starts from zeros."""
    states = _integer_states(program)
    if not states:
        return {}
    anywhere = Ranges(program.nodes, given)
    found = {state: hull(NEVER, anywhere[following]) for state, following in states.items()}
    for state, following in states.items():
        if found[state] == _INT32 and _moves_by_one(program, given, state, following):
            from_zero = Ranges(program.nodes, {**given, state: (0, _HALFWAY)})[following]
            found[state] = (0 if from_zero[0] >= 0 else _COUNTER[0], _COUNTER[1])
    return found


def overflowing_states(program: Program, spaces: Mapping[str, Range]) -> list[str]:
    """Name the states that are computed in int64, and can outgrow the int32 in which they are stored.

    A counter that moves by one is left alone, and so is a float that is stored as a whole number.
    """
    given = {program.inputs[name]: bounds for name, bounds in spaces.items()}
    ranges = Ranges(program.nodes, given)
    from_floats = (
        node.output for node in program.nodes if node.op == "cast" and node.inputs[0].dtype == FLOAT
    )
    given |= {x: _INT32 for x in from_floats if x.dtype == LONG and not holds(_INT32, ranges[x])}
    ranges, found = Ranges(program.nodes, given), []
    for state, following in _integer_states(program).items():
        computed = ops.made_by(ops.made_by(following, "reshape") or following, "cast")
        may_overflow = computed and computed.dtype == LONG and not holds(_INT32, ranges[computed])
        if may_overflow and not _moves_by_one(program, given, state, following):
            found.append(state.name)
    return found


def _moves_by_one(program: Program, given: Mapping[Value, Range], state: Value, following: Value) -> bool:
    moved = Ranges(program.nodes, {**given, state: (-_HALFWAY, _HALFWAY)})[following]
    return holds((-_HALFWAY - 1, _HALFWAY + 1), moved)


def _integer_states(program: Program) -> dict[Value, Value]:
    pairs = ((x, program.outputs.get(f"next_{name}")) for name, x in program.inputs.items() if x.dtype == INT)
    return {state: following for state, following in pairs if following}


def _narrowed(program: Program, given: Mapping[Value, Range]) -> Program:
    ranges, only_low_bits = Ranges(program.nodes, given), _read_only_in_low_bits(program)

    def rule(node: Node, inputs: Sequence[Value]) -> Value:
        is_of_integers = node.output.dtype == BOOL and node.inputs[0].dtype in INTEGERS
        if is_of_integers and ranges[node.output] in (NEVER, ALWAYS):
            return ops.full(node.output.shape, ranges[node.output][0], BOOL)
        wide = [x for x in (*node.inputs, node.output) if x.dtype == LONG]
        fits = node in only_low_bits or all(holds(_INT32, ranges[x]) for x in wide)
        dtype = INT if fits else LONG
        inputs = [
            ops.cast(x, dtype) if old.dtype == LONG else x for x, old in zip(inputs, node.inputs, strict=True)
        ]
        if node.op == "cast":
            return ops.cast(inputs[0], dtype if node.output.dtype == LONG else node.output.dtype)
        return rebuild(node, inputs)

    def control(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        known = [ranges[x] for x in node.inputs]
        if node.op == "loop":
            known[: len(node.outputs)] = [whole_range(x.dtype) for x in node.outputs]
            known.append((0, (node.attrs["bound"] or _INT32[1]) - 1))
        bodies = [
            _narrowed(body, dict(zip(body.inputs.values(), known, strict=True))) for body in node.bodies
        ]
        return record_control(node.op, _typed_like(inputs, node.inputs), node.attrs, bodies)

    outputs = _typed_like(program.call({}, rule, control).values(), program.outputs.values())
    return Program(program.inputs, dict(zip(program.outputs, outputs, strict=True)))


def _typed_like(values: Iterable[Value], originals: Iterable[Value]) -> list[Value]:
    return [ops.cast(x, original.dtype) for x, original in zip(values, originals, strict=True)]


def _read_only_in_low_bits(program: Program) -> set[Node]:
    """Find the int64 nodes whose results end in a cast to 32 bits, as indices and discrete actions do."""
    found: set[Node] = set()
    for node in reversed(program.nodes):
        is_cut = node.op == "cast" and node.inputs[0].dtype == LONG and node.output.dtype in (INT, BYTE)
        keeps_low_bits = node.op in (*_KEEP_LOW_BITS, "cast") and node.output.dtype == LONG
        is_inner = node.output not in program.outputs.values()
        if is_cut or (keeps_low_bits and is_inner and found.issuperset(program.readers[node.output])):
            found.add(node)
    return found
