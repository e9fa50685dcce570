import numpy as np
import pytest

from policyport.graph import ops, to_onnx
from policyport.graph.primitives import FLOAT, INT, PRIMITIVES
from policyport.graph.program import Program, Value, constant, in_layer
from tests.graph.programs import random_program

X = Value((1, 3), FLOAT)


def test_a_program_holds_only_the_nodes_that_its_outputs_need():
    with in_layer("head"):
        y = ops.relu(2 * X - 3)
    ops.exp(y)
    program = Program({"x": X}, {"y": y})
    assert [(node.op, node.layer) for node in program.nodes] == [
        (op, "head") for op in ("mul", "sub", "relu")
    ]
    assert program.run({"x": [1, 2, 3]})["y"].tolist() == [[0, 1, 3]]


def test_constants_fold_and_keep_their_origin():
    folded = ops.transpose(constant([[1.0, 2.0]], name="fc.weight"), (1, 0)) * 2
    assert (folded.node, folded.name, folded.const.tolist()) == (None, "fc.weight", [[2], [4]])


def test_wide_constants_saturate():
    assert constant([2**63 - 1, -(2**63)]).const.tolist() == [2**31 - 1, -(2**31)]
    assert constant([-1e300, -np.inf]).const.tolist() == [np.finfo(FLOAT).min, -np.inf]


def test_the_corners_of_the_table():
    assert (constant([7, -7]) / 2).const.tolist() == [3, -3]
    assert ops.gather(constant([4, 5, 6]), [-1, 9]).const.tolist() == [4, 6]
    assert ops.argmax(constant([1.0, 2.0, 2.0])).const == 1
    assert ops.rint(constant([0.5, 1.5])).const.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: X + Value((3,), INT), "add: cannot take float32 with int32"),
        (lambda: X @ np.ones((4, 2)), r"matmul: cannot multiply \(1, 3\) by \(4, 2\)"),
        (lambda: ops.reshape(X, (2, 2)), "cannot reshape"),
        (lambda: ops.argmax(X, 2), "no axis 2"),
    ],
)
def test_a_mistake_is_caught_where_it_is_made(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_the_random_programs_use_every_primitive():
    assert (
        {node.op for node in random_program(0, chains=200).nodes} == set(PRIMITIVES) == set(to_onnx.KERNELS)
    )
