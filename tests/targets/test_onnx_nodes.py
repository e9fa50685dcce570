"""ONNX's own node test cases, at their own tolerances, through every target that starts from the lowering."""

import re
import warnings
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.backend.test.case.node import collect_testcases

from policyport.contract.errors import InputError
from policyport.graph.lower import RULES, lower
from policyport.graph.program import Program
from tests.targets.engines import run_in, side_by_side

pytestmark = pytest.mark.xdist_group("onnx-nodes")  # one worker builds the cached cases, once

CASES_THAT_RUN = {"1.24": 788}  # by release of onnx; those with empty results never reach an engine

# Sizes and settings have to be constants, as they are in any policy. These are their positions.
SETTINGS = {
    **dict.fromkeys(("ConstantOfShape", "Range"), (0, 1, 2)),
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Expand", "Tile", "Split", "SplitToSequence"), (1,)),
    **dict.fromkeys(("OneHot", "CumSum", "TopK", *(op for op in RULES if op.startswith("Reduce"))), (1,)),
    "Slice": (1, 2, 3, 4),
    "Pad": (1, 3),
    "Resize": (1, 2, 3),
    "Dropout": (1, 2),
    "Loop": (0, 1),
}

# Cases that must end in a clear refusal, by a pattern for their names.
REFUSED = {
    r"batchnorm_.*training_mode": "training mode mixes the rows of a batch",
    r"training_dropout(_default)?(_mask)?$": "training mode is random",
    r"convtranspose_3d": "convolutions are 1-D or 2-D",
    r"maxpool_with_argmax": "no indices",
    r"resize_.*(cubic|antialias|crop|not_larger|not_smaller|_symmetric)": "only plain nearest and linear",
    r"equal_string": "no strings",
    r"identity_(sequence|opt)|if_seq|loop1._seq|sequence_insert|split_to_sequence": "the ends are tensors",
    r"scan_sum$": "it is of opset 8, with a batch axis of its own",
    r"gemm_high_rank|scatter(nd|_elements)_mean": "added after opset 18",
}

# Cases that are not run.
EXCLUDED = {
    r".*_expanded": "the same data again, through the op's function body",
    r"cast(like)?_.*(FLOAT\d[A-Z]|INT[24]|BFLOAT16)|.*_bfloat16": "it tests the rounding of a narrow type",
    r"averagepool_3d_dilations_large.*is_1_ceil_mode_is_True": "onnxruntime disagrees with it as we do",
    r"logsoftmax_small_log_probability": "it wants log(1 + 3e-8) to differ from 0, as PyTorch's does not",
}


def _matches(table, case):
    return any(re.match(pattern, case.name.removeprefix("test_")) for pattern in table)


def _ops(case):
    return {node.op_type for node in ir.from_proto(case.model).graph.all_nodes()}


@cache
def claimed_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if _ops(case) <= RULES.keys()]


def _array(data):
    return onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)


def _lowered(case):
    model, (given, wanted) = ir.from_proto(case.model), case.data_sets[0]
    arrays = dict(zip(model.graph.inputs, given, strict=True))
    for node in model.graph:
        for position, value in enumerate(node.inputs):
            if position in SETTINGS.get(node.op_type, ()) and value in arrays:
                value.const_value = ir.tensor(_array(arrays[value]))
    program = lower(model, None)
    given = {value.name: data for value, data in arrays.items()}
    expected = dict(zip(program.outputs, map(_array, wanted), strict=True))
    assert [x.shape for x in program.outputs.values()] == [x.shape for x in expected.values()], case.name
    # An empty tensor has only its shape to check, and no engine is asked to carry one.
    inputs, outputs = (
        {k: x for k, x in side.items() if x.size} for side in (program.inputs, program.outputs)
    )
    feeds = {name: np.array(_array(given[name]), x.dtype, order="C") for name, x in inputs.items()}
    return Program(inputs, outputs), feeds, {name: expected[name] for name in outputs}


@cache
def running_cases():
    chosen = (case for case in claimed_cases() if not _matches(REFUSED | EXCLUDED, case))
    return {case.name: case for case in chosen}


@cache
def all_in_one():
    return side_by_side({name: _lowered(case) for name, case in running_cases().items()})


@pytest.mark.parametrize("target", ["tflite", "savedmodel", "c"])
def test_every_case_gives_onnxs_answer(target, tmp_path):
    program, feeds, expected = all_in_one()
    actual = run_in(target, program, feeds, tmp_path)
    wrong, ran = {}, set()
    for name, wanted in expected.items():
        case, found = running_cases()[name.partition("/")[0]], actual[name]
        ran.add(case.name)
        same = found.shape == wanted.shape and np.allclose(
            found, wanted, case.rtol, case.atol, equal_nan=True
        )
        if not same:
            wrong[name] = (found.ravel()[:6], wanted.ravel()[:6])
    assert not wrong
    assert len(ran) == CASES_THAT_RUN.get(onnx.__version__.rpartition(".")[0], max(len(ran), 600))


def test_refused_cases_are_refused():
    for case in claimed_cases():
        if _matches(REFUSED, case) and not _matches(EXCLUDED, case):
            with pytest.raises(InputError, match="onnx"):
                _lowered(case)


def test_every_exception_is_still_needed():
    assert [x for x in REFUSED | EXCLUDED if not any(_matches([x], case) for case in claimed_cases())] == []


def test_every_claimed_op_has_a_case():
    """But for the sequence ops, whose cases all start or end in a sequence: tests/graph has those."""
    covered = set().union(*map(_ops, running_cases().values()))
    assert {op for op in RULES.keys() - covered if "Sequence" not in op} == set()
