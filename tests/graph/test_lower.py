"""The lowering, on graphs written by hand. onnxruntime gives the expected values."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from policyport.contract.errors import InputError
from policyport.graph.lower import lower
from tests.graph.programs import assert_agree

RNG = np.random.default_rng(0)


def parse(text, **weights):
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18, "local": 1]> {text}')
    for name, shape in weights.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(RNG.normal(size=shape).astype("f"), name))
    return proto


def check(proto, batch, **feeds):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    model = ir.from_proto(proto)
    before = ir.to_proto(model).SerializeToString()
    program = lower(model, batch)
    assert ir.to_proto(model).SerializeToString() == before
    assert_agree(program.run(feeds), dict(zip(program.outputs, session.run(None, feeds), strict=True)))
    return program


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def test_shape_arithmetic_and_a_constant_branch_leave_nothing_behind():
    proto = parse("""g (float[batch, 2, 3] x) => (float[batch, 4] y)
        <int64[1] rest = {-1}, int64[1] one = {1}, int64[1] two = {2}, int64[1] end = {9223372036854775807}> {
        rows = Shape<end = 1>(x)
        shape = Concat<axis = 0>(rows, rest)
        many = Greater(rows, one)
        flat = If(many) <then_branch = a () => (float[] p) { p = Reshape(x, shape) },
                         else_branch = b () => (float[] q) { q = RandomNormal<shape = [1, 6]>() }>
        y = Slice(flat, two, end, one) }""")
    assert [node.op for node in check(proto, 5, x=normal(5, 2, 3)).nodes] == ["reshape", "slice"]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_branch_on_the_data(sign):
    proto = parse("""g (float[1, 1] x) => (float[1, 1] y) <float zero = {0}> {
        positive = Greater(x, zero)
        y = If(positive) <then_branch = a () => (float[] p) { p = Sqrt(x) },
                          else_branch = b () => (float[] q) { q = Exp(x) }> }""")
    check(proto, 1, x=np.float32([[4 * sign]]))


def test_a_loop_over_a_sequence_is_unrolled_and_shares_its_weights():
    text = """g (float[batch, 3, 40] x) => (float[batch, 3, 40] y) <bool yes = {1}> {
        parts = SplitToSequence<axis = 1, keepdims = 0>(x)
        count = SequenceLength(parts)
        empty = SequenceEmpty()
        done = Loop(count, yes, empty)
            <body = b (int64 i, bool go, seq(float[]) old) => (bool on, seq(float[]) new) {
            on = Identity(go)
            part = SequenceAt(parts, i)
            product = Gemm<transB = 1>(part, w)
            new = SequenceInsert(old, product) }>
        y = ConcatFromSequence<axis = 1, new_axis = 1>(done) }"""
    program = check(parse(text, w=(40, 40)), 2, x=normal(2, 3, 40))
    weights = [node.inputs[1] for node in program.nodes if node.op == "matmul"]
    assert (len(weights), len(set(weights))) == (3, 1)


def test_local_functions_are_inlined():
    proto = parse("""g (float[batch, 2] x) => (float[batch, 2] y) { y = local.twice(x) }
        <domain: "local", opset_import: ["" : 18]> twice (a) => (b) { b = Add(a, a) }""")
    check(proto, 2, x=normal(2, 2))


@pytest.mark.parametrize(
    ("op", "gates", "options", "extra"),
    [
        ("LSTM", 4, "clip = 0.7", ", c, p"),
        ("LSTM", 4, 'activations = ["Sigmoid", "Relu", "Tanh", "Tanh", "Sigmoid", "Relu"]', ""),
        ("GRU", 3, "linear_before_reset = 0", ""),
        ("GRU", 3, "linear_before_reset = 1", ""),
        ("RNN", 1, "clip = 0.7", ""),
    ],
)
def test_recurrent_options_with_weights_that_tell_the_gates_apart(op, gates, options, extra):
    text = f"""g (float[3, 2, 4] x, int32[2] n) => (float[] y, float[] last) {{
        y, last = {op}<hidden_size = 5, direction = "bidirectional", {options}>(x, w, r, b, n, h{extra}) }}"""
    shapes = {"w": (2, gates * 5, 4), "r": (2, gates * 5, 5), "b": (2, gates * 10), "h": (2, 2, 5)}
    proto = parse(text, **shapes, **({"c": (2, 2, 5), "p": (2, 15)} if extra else {}))
    check(proto, None, x=normal(3, 2, 4), n=np.int32([3, 2]))


def test_a_long_cumulative_sum():
    text = (
        "g (int32[batch, 700] x) => (int32[batch, 700] y) <int64 a = {1}> { y = CumSum<exclusive = 1>(x, a) }"
    )
    check(parse(text), 2, x=RNG.integers(9, size=(2, 700), dtype=np.int32))


def test_a_fixed_batch_is_repeated_for_more_rows():
    text = "g (float[2, 3] x) => (float[2, 3] y) <int64[2] shape = {2, 3}> { y = Reshape(x, shape) }"
    model, x = ir.from_proto(parse(text)), normal(6, 3)
    assert (lower(model, 6).run({"x": x})["y"] == x).all()
    with pytest.raises(InputError, match=r"fixed at 2, not 3\. Pass --batch 2"):
        lower(model, 3)


def test_weights_can_become_inputs():
    model = ir.from_proto(
        parse("g (float[batch, 2] x) => (float[batch, 1] y) { y = MatMul(x, w) }", w=(2, 1))
    )
    program = lower(model, 1, variables=["w"])
    assert list(program.inputs) == ["x", "w"]
    assert program.run({"x": [1, 2], "w": [3, 4]})["y"] == 11


def test_every_unsupported_op_is_reported_at_once_with_its_layer():
    text = """g (float[batch, 1, 3, 3, 3] x) => (float[batch, 1] y) <float[batch, 1, 2, 2, 2] a> {
        [first] a = Conv(x, w)
        [second] b = Conv(a, w)
        [unused] c = NonZero(b)
        [spectrum] d = DFT(b)
        y = Det(d) }"""
    model = ir.from_proto(parse(text, w=(1, 1, 2, 2, 2)))
    model.graph[-1].metadata_props["pkg.torch.onnx.name_scopes"] = "['', 'actor', 'actor.head', 'linalg_det']"
    with pytest.raises(InputError) as caught:
        lower(model, 1)
    assert str(caught.value).splitlines()[1:] == [
        "  Conv in layers 'first', 'second' (it is 3-D); supported by: onnx",
        "  DFT in layer 'spectrum'; supported by: onnx",
        "  Det in layer 'actor.head'; supported by: onnx",
        "Export with --to onnx alone, or replace these layers.",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "g (float[batch, time] x) => (float[] y) { y = Relu(x) }",
            "Axis 1 of the input 'x' has no fixed size",
        ),
        ("g (int64[1] x) => (float[] y) { y = ConstantOfShape(x) }", "depends on the input's values"),
        ("g (float[1] x) => (float[] y) { y = Softmax<unheard_of = 1>(x) }", "unheard_of"),
        ("g (float[1] x) => (float[] y) { y = local.Relu(x) }", "local.Relu in layer"),
    ],
)
def test_what_cannot_be_static_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        lower(ir.from_proto(parse(text)), 1)
