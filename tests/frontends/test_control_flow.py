"""The branches and loops of ONNX, JAX and TensorFlow, against each framework's own answers."""

import numpy as np
import onnx
import onnxruntime
import pytest

import policyport
from tests.frontends.test_ways import ops_in
from tests.support import assert_same_action, open_facts

rng = np.random.default_rng(0)
ROWS = rng.normal(size=(24, 4)).astype("f") * 1.5
WIDE, NARROW = (rng.normal(size=shape).astype("f") / 8 for shape in ((4, 1200), (1200, 4)))
SQUARE = rng.normal(size=(4, 4)).astype("f") / 3
LIMITED = {"settings": {"max_iterations": 30}}
slow = pytest.mark.slow


def assert_exports(source, act, folder, sides, real, to=("tflite",), **options):
    """`sides` has, for each branch of the report, how many of its sides were compared."""
    report = policyport.export(source, folder / "out", to=to, **options)
    for target in ("onnx", *to):
        actions = policyport.load(folder / "out", target).predict(ROWS)[0]
        assert_same_action(actions, np.stack([np.asarray(act(row)) for row in ROWS]))
    assert sorted(sum(x.steps + x.forced_steps > 0 for x in y.sides) for y in report.branches) == sides
    assert real is None or real in ops_in(folder / "out")
    return report


def onnx_file(folder, body):
    head = '<ir_version: 9, opset_import: ["" : 18]> g (float[1, 4] x) => (float[1, 4] y)'
    model = onnx.parser.parse_model(f"{head} {{ {body} }}")
    weights = {"wide": WIDE, "narrow": NARROW, "square": SQUARE}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(model, folder / "policy.onnx")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(folder / "policy.onnx", options)
    return folder / "policy.onnx", lambda row: session.run(None, {"x": row[None]})[0][0]


IF = """
    sum = ReduceSum<keepdims = 0>(x) level = {level}(sum) zero = Constant<value_float = {at}>()
    is_high = Greater(level, zero)
    y = If(is_high) <
        then_branch = a () => (float[1, 4] z) {{ h = MatMul(x, wide) g = Tanh(h) z = MatMul(g, narrow) }},
        else_branch = b () => (float[1, 4] z) {{ z = Neg(x) }}>
"""
LOOP = """
    count = Constant<value_int = 40>() yes = Constant<value = bool {{1}}>()
    small = Constant<value_float = 0.1>()
    y = Loop({count}, yes, x) <body = a (int64 i, bool on, float[1, 4] v) => (bool more, float[1, 4] w) {{
        h = MatMul(v, square) w = Tanh(h) size = ReduceL1<keepdims = 0>(w) more = Greater(size, small) }}>
"""
SCAN = """
    columns = Transpose(x) start = Constant<value = float[1] {0.5}>()
    last, all = Scan(start, columns) <num_scan_inputs = 1, scan_input_directions = [1],
        body = a (float[1] s, float[1] c) => (float[1] t, float[1] o) {
            m = Mul(s, c) t = Sigmoid(m) o = Add(t, c) }>
    row = Transpose(all) y = Mul(row, last)
"""


@pytest.mark.parametrize(
    ("body", "sides", "real", "options"),
    [
        pytest.param(IF.format(level="Identity", at=0.0), [2], "If", {}, id="if"),
        pytest.param(IF.format(level="Sin", at=2.0), [2], "If", {}, id="forced if"),
        pytest.param(LOOP.format(count="count"), [2], "Loop", {}, id="loop"),
        pytest.param(LOOP.format(count='""'), [2], "Loop", LIMITED, id="while"),
        pytest.param(SCAN, [], None, {}, id="scan"),
    ],
)
def test_onnx(body, sides, real, options, tmp_path):
    file, act = onnx_file(tmp_path, body)
    if options:
        assert open_facts(file, tmp_path / "out") == {"max_iterations": 64}
    assert_exports(file, act, tmp_path, sides, real, **options)


def test_an_onnx_draw_is_compared_on_the_same_noise(tmp_path):
    file, _ = onnx_file(tmp_path, "n = RandomNormalLike<scale = 0.5>(x) m = MatMul(x, square) y = Add(m, n)")
    report = policyport.export(file, tmp_path / "out", sample=True)
    assert "same noise as the original" in {check.name for check in report.checks}


def jax_functions():
    from jax import lax
    from jax import numpy as jnp

    def heavy(x):
        return jnp.tanh(x @ WIDE) @ NARROW

    def shrink(x):
        return jnp.tanh(x @ SQUARE)

    def counted(x):
        def goes_on(carry):
            return (carry[0] < 12) & (jnp.abs(carry[1]).sum() > 0.1)

        return lax.while_loop(goes_on, lambda carry: (carry[0] + 1, shrink(carry[1])), (0, x))[1]

    def scanned(x):
        def step(carry, gain):
            return lax.cond(carry[0] > 0, shrink, jnp.cos, carry) + gain * x, carry[1]

        last, seen = lax.scan(step, x, jnp.linspace(0, 0.1, 40))
        return last + seen.mean()

    return {
        "cond": lambda x: lax.cond(x.sum() > 0, heavy, jnp.negative, x),
        "forced": lambda x: lax.cond(jnp.sin(x[0]) > 2, heavy, jnp.negative, x),
        "switch": lambda x: lax.switch(x[:3].argmax(), [heavy, shrink, jnp.sin], x),
        "counted": counted,
        "while": lambda x: lax.while_loop(lambda x: jnp.abs(x).sum() > 0.1, shrink, x),
        "fori": lambda x: lax.fori_loop(0, 50, lambda i, y: shrink(y) + x / (i + 1), x),
        "scan": scanned,
    }


@slow
@pytest.mark.xdist_group("jax")
@pytest.mark.parametrize(
    ("name", "sides", "real", "options"),
    [
        ("cond", [2], "If", {}),
        ("forced", [2], "If", {}),
        ("switch", [3], "If", {}),
        ("counted", [2], "Loop", {}),
        ("while", [2], "Loop", LIMITED),
        ("fori", [], "Loop", {}),
        ("scan", [2], "Loop", {}),
    ],
)
def test_jax(name, sides, real, options, tmp_path):
    import jax

    act = jax_functions()[name]
    assert_exports(act, jax.jit(act), tmp_path, sides, real, obs_shape=4, **options)


def tensorflow_functions():
    import tensorflow as tf

    def heavy(x):
        return tf.tanh(x @ WIDE) @ NARROW

    def shrink(x):
        return [tf.tanh(x @ SQUARE)]

    def is_large(x):
        return tf.reduce_sum(tf.abs(x)) > 0.1

    return {
        "cond": lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: heavy(x), lambda: -x),
        "forced": lambda x: tf.cond(tf.sin(x[0, 0]) > 2, lambda: heavy(x), lambda: -x),
        "case": lambda x: tf.switch_case(
            tf.argmax(x[0, :3], output_type=tf.int32), [lambda: heavy(x), lambda: -x, lambda: tf.sin(x)]
        ),
        "counted": lambda x: tf.while_loop(is_large, shrink, [x], maximum_iterations=12)[0],
        "while": lambda x: tf.while_loop(is_large, shrink, [x])[0],
        "fixed": lambda x: tf.while_loop(
            lambda y: True, lambda y: [shrink(y)[0] + x], [x], maximum_iterations=50
        )[0],
    }


@slow
@pytest.mark.xdist_group("tensorflow")
@pytest.mark.parametrize(
    ("name", "sides", "real", "options"),
    [
        ("cond", [2], "If", {}),
        ("forced", [2], "If", {}),
        ("case", [2, 2], "If", {}),
        ("counted", [2], "Loop", {}),
        ("while", [2], "Loop", LIMITED),
        ("fixed", [], "Loop", {}),
    ],
)
def test_tensorflow(name, sides, real, options, tmp_path):
    import tensorflow as tf

    from tests.policies.tensorflow_models import save_function

    act = tensorflow_functions()[name]
    folder = save_function(tmp_path / "model", act, [tf.TensorSpec((None, 4), name="x")])
    assert_exports(folder, lambda row: act(tf.constant(row[None]))[0], tmp_path, sides, real, **options)
