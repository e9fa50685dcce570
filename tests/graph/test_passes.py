"""Each pass keeps a program's meaning, and does the job that it is there for."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from policyport.graph import ops
from policyport.graph.legalize import limit_rank
from policyport.graph.lower import optimize
from policyport.graph.primitives import FLOAT
from policyport.graph.program import Program, Value
from policyport.graph.rows import repeat_rows
from policyport.graph.to_onnx import to_onnx
from tests.graph.programs import assert_agree, random_feeds, random_program, row_by_row

X = Value((1, 2), FLOAT)
WEIGHTS = np.array([[1, 2], [3, 4]], FLOAT)


@pytest.fixture(scope="module", params=range(4))
def program(request):
    return random_program(request.param, chains=100)


def optimized(y):
    return optimize(Program({"x": X}, {"y": y}))


def names(program):
    return [node.op for node in program.nodes]


def test_optimize_keeps_the_meaning(program):
    feeds = random_feeds(program)
    assert_agree(optimize(program).run(feeds), program.run(feeds))


def test_limit_rank_keeps_the_meaning(program):
    feeds, limited = random_feeds(program), limit_rank(program)
    assert_agree(limited.run(feeds), program.run(feeds))
    deep = {node.op for node in limited.nodes for x in (*node.inputs, node.output) if x.rank > 4}
    assert deep == {"reshape"}


def test_repeated_rows_do_not_affect_each_other(program):
    feeds = random_feeds(program, rows=3)
    assert_agree(repeat_rows(program, 3).run(feeds), row_by_row(program, feeds))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.slow
def test_a_program_goes_back_to_onnx(program, rows):
    proto = ir.to_proto(to_onnx(program, dynamic_batch=rows > 1))
    onnx.checker.check_model(proto, full_check=True)
    feeds = random_feeds(program, rows)
    results = onnxruntime.InferenceSession(proto.SerializeToString()).run(list(program.outputs), feeds)
    assert_agree(dict(zip(program.outputs, results, strict=True)), row_by_row(program, feeds))


def test_batch_norm_folds_into_the_layer_in_front():
    program = optimized((X @ WEIGHTS + [1, 2] - [3, 1]) * [2, -1] + [5, 6])
    assert names(program) == ["matmul", "add"]
    assert program.run({"x": [1, 1]})["y"].tolist() == [[9, -1]]


def test_a_normaliser_stays_out_of_the_weights():
    assert names(optimized(((X - [1000, 2000]) / [1e-3, 2e-3]) @ WEIGHTS)) == ["sub", "div", "matmul"]


def test_an_epsilon_is_neither_dropped_nor_merged_into_a_bias():
    program = optimized(X @ WEIGHTS + [-4, -6] + 1e-8)
    assert program.run({"x": [1, 1]})["y"].tolist() == [[np.float32(1e-8)] * 2]


def test_a_result_that_is_also_read_elsewhere_is_not_computed_twice():
    product = X @ WEIGHTS
    assert names(optimized(product * [2, 3] + ops.tanh(product))).count("matmul") == 1


def test_idle_and_repeated_nodes_go():
    assert names(optimized((ops.tanh(X * 1 + 0) + ops.tanh(ops.minimum(X, np.inf))) / 1)) == ["tanh", "add"]
