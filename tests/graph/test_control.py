"""Branches and loops keep their meaning through every pass and in every target. numpy gives the answers."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from policyport import targets
from policyport.graph import control, ops
from policyport.graph.branching import form_branches
from policyport.graph.integers import narrow_integers
from policyport.graph.joining import join_ways
from policyport.graph.lower import lower, optimize, without_control_flow
from policyport.graph.primitives import FLOAT, INT, LONG
from policyport.graph.program import Program, Value, constant, in_layer
from policyport.graph.ranges import Ranges
from policyport.graph.rolling import roll_loops
from policyport.graph.rows import repeat_rows
from policyport.graph.to_onnx import to_onnx
from policyport.runtime import runners
from tests.graph.programs import assert_agree, random_control_flow, random_feeds, random_program, row_by_row

ROWS = 9
X = Value((1, 6), FLOAT)
W = constant(np.random.default_rng(0).normal(size=(6, 6)))


@pytest.fixture(scope="module", params=range(3))
def program(request):
    return random_control_flow(request.param)


def assert_same(changed, program):
    feeds = random_feeds(program, ROWS)
    assert_agree(row_by_row(changed, feeds), row_by_row(program, feeds), atol=1e-4)


def count(program, op):
    return sum(node.op == op for node in program.all_nodes())


@pytest.mark.parametrize("change", [optimize, without_control_flow, lambda x: narrow_integers(x, {})])
def test_a_pass_keeps_the_meaning(program, change):
    assert_same(change(program), program)


def test_rows_of_a_batch_take_their_own_ways(program):
    feeds = random_feeds(program, ROWS)
    assert_agree(repeat_rows(program, ROWS).run(feeds), row_by_row(program, feeds), atol=1e-4)


def test_onnx_for_any_rows_and_back(program):
    model, feeds = to_onnx(program, dynamic_batch=True), random_feeds(program, ROWS)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    results = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString()).run(None, feeds)
    assert_agree(dict(zip(program.outputs, results, strict=True)), row_by_row(program, feeds), atol=1e-4)
    assert_same(lower(model, 1), program)


@pytest.mark.parametrize(
    "target", ["tflite", "c", *(pytest.param(x, marks=pytest.mark.slow) for x in ("savedmodel", "wasm"))]
)
def test_every_target_has_them(target, tmp_path):
    program = random_control_flow(3)
    targets.write_program(target, program, tmp_path, "program")
    run, feeds = runners.open_program(target, tmp_path, "program"), random_feeds(program, ROWS)
    for row in feeds["x"][:, None]:
        assert_agree(run({"x": row}), program.run({"x": row}), atol=1e-4)


@pytest.mark.parametrize("target", ["tflite", "c"])
def test_int64_division_is_exact(target, tmp_path):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-(2**63) + 1, 2**63, 4000) >> rng.integers(63, size=4000) for _ in range(2))
    b[b == 0] = 1
    a[::4] = a[::4] // b[::4] * b[::4] - rng.integers(2, size=1000) * np.sign(a[::4])
    x, y = Value(a.shape, LONG), Value(b.shape, LONG)
    targets.write_program(target, Program({"a": x, "b": y}, {"q": x / y, "r": ops.mod(x, y)}), tmp_path, "p")
    results, pairs = (
        runners.open_program(target, tmp_path, "p")({"a": a, "b": b}),
        list(zip(a.tolist(), b.tolist(), strict=True)),
    )
    assert results["q"].tolist() == [abs(p) // abs(q) * (1 if p * q > 0 else -1) for p, q in pairs]
    assert results["r"].tolist() == [p % q for p, q in pairs]


@pytest.mark.parametrize("seed", range(2))
def test_ranges_hold_and_narrowing_changes_nothing(seed):
    program = random_program(seed, chains=100)
    feeds, ranges, outside = random_feeds(program), Ranges(program.nodes, {}), []

    def observe(node, read):
        (low, high), values = ranges[node.output], read(node.output)
        if node.output.dtype != FLOAT and not low <= values.min() <= values.max() <= high:
            outside.append(node.op)

    assert_agree(narrow_integers(program, {}).run(feeds), program.run(feeds, observe), 0, 0)
    assert outside == []


def test_only_what_can_overflow_stays_in_64_bits():
    count_in, index = Value((1,), INT, name="count"), Value((1,), INT)
    steps = ops.cast(count_in, LONG) + 1
    outputs = {
        "next_count": ops.cast(steps, INT),
        "late": steps > 300,
        "choice": ops.cast(ops.cast(ops.argmax(X), LONG) * 3 - 1, FLOAT),
        "shifted": ops.cast(ops.cast(index, LONG) - 2, FLOAT),
    }

    def wide_ops(outputs):
        program = Program({"count": count_in, "x": X, "index": index}, outputs)
        return [x.op for x in narrow_integers(program, {"index": (0, 9)}).nodes if x.output.dtype == LONG]

    assert wide_ops(outputs) == []
    assert wide_ops(outputs | {"phase": ops.cast(ops.mod(steps * 10**7, 8 * 10**8), FLOAT)}) == [
        "cast",
        "mul",
        "mod",
    ]


def test_a_side_holds_just_what_only_it_needs():
    shared = ops.tanh(X @ W)
    y = ops.choose(ops.reduce_max(X) > 1, ops.sin(shared @ W), ops.cos(shared))
    formed = form_branches(Program({"x": X}, {"y": y}))
    assert [[node.op for node in body.nodes] for body in formed.nodes[-1].bodies] == [
        ["matmul", "sin"],
        ["cos"],
    ]
    assert count(formed, "tanh") == 1


def test_a_choice_that_needs_an_earlier_one_on_the_same_condition():
    condition = ops.reduce_max(X) > 1
    first = ops.choose(condition, X @ W, -X)
    program = Program(
        {"x": X}, {"a": first, "b": ops.choose(condition, ops.tanh(first + 1), ops.sin(first + 1))}
    )
    assert_same(form_branches(program), program)


def test_ways_are_joined_where_they_meet_again():
    def ways(x, depth):
        if depth == 4:
            return ops.tanh(x @ W)
        with in_layer(f"line {depth}"):
            return ops.choose(
                ops.gather(x, depth, 1) > 0, ways(ops.sin(x), depth + 1), ways(ops.cos(x), depth + 1)
            )

    program = optimize(Program({"x": X}, {"y": ways(X, 0)}))
    joined = join_ways(program)
    assert (count(joined, "choose"), count(joined, "matmul")) == (4, 1)
    assert_same(joined, program)


@pytest.mark.parametrize("calls", [1, 2])
def test_a_long_loop_is_rolled_up_with_a_table(calls):
    x, total = X, ops.full((1, 6), 0)
    for step in range(200):
        change = ops.tanh(x @ W)
        x = 0.5 * x + (ops.sin(change @ W) if calls == 2 else change) / (step + 2)
        total = total + x
    program = optimize(Program({"x": X}, {"x": x, "total": total}))
    rolled = roll_loops(program)
    assert count(rolled, "loop") == 1
    assert count(rolled, "matmul") <= 3 * calls
    assert_same(rolled, program)


def test_values_of_every_iteration_keep_a_loop_unrolled():
    parts = [X]
    for _ in range(40):
        parts.append(ops.tanh(parts[-1] @ W * 0.3))
    program = Program({"x": X}, {"y": ops.concat(parts, 1)})
    assert roll_loops(program) is program


def test_a_loop_with_two_exits_stops_at_the_first():
    def rest(x, step):
        if step == 30:
            return -x
        x = ops.tanh(x @ W * 0.2 + step / 20)
        later = rest(x, step + 1)
        with in_layer("return"):
            later = ops.choose(ops.gather(x, 1, 1) < -0.5, x * 2, later)
        with in_layer("break"):
            return ops.choose(ops.gather(x, 0, 1) > 0.7, x + step, later)

    program = optimize(Program({"x": X}, {"y": rest(X, 0)}))
    rolled, ran = form_branches(roll_loops(program)), []
    assert count(rolled, "matmul") <= 2
    assert_same(rolled, program)
    rolled.run({"x": np.zeros(6)}, lambda node, _: ran.append(node.op))
    assert 3 < ran.count("matmul") < 30


def test_unrolling_past_the_limit_is_refused():
    (y,) = control.loop(10**6, [X], lambda _, old: [ops.tanh(old[0])], stops_early=False)
    with pytest.raises(Exception, match="1,000,000 iterations would unroll"):
        without_control_flow(Program({"x": X}, {"y": y}))
