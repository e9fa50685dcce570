"""ONNX files, as other exporters write them."""

import numpy as np
import onnx
import onnxruntime

from tests.policies import Subject, policy


def write(folder, graph, opset=13, extra_imports="", **weights):
    """A file of `graph`, in ONNX's text form. A weight that is given as a shape is drawn at random."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}{extra_imports}]> g {graph}')
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", max(opset, 9))])
    rng = np.random.default_rng(0)
    for name, given in weights.items():
        array = rng.normal(0, 0.4, given).astype("f4") if isinstance(given, tuple) else np.asarray(given)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, folder / "actor.onnx")
    return folder / "actor.onnx"


def first_output(file, **inputs):
    return onnxruntime.InferenceSession(file).run(None, inputs)[0]


def mlp_file(folder, rows="1", opset=13):
    graph = (
        f"(float[{rows}, 5] x) => (float[{rows}, 3] y) {{ h = Gemm(x, w, b) a = Elu(h) y = MatMul(a, v) }}"
    )
    return write(folder, graph, opset, w=(5, 8), b=(8,), v=(8, 3))


@policy("onnx-opset-7-normalised-argmax")
def _(folder):
    file = write(
        folder,
        """(float[1, 2, 6, 6] image) => (float[1, 4] scores) {
            padded = Pad<pads = [0, 0, 1, 1, 0, 0, 1, 1]>(image)
            features = Conv(padded, filters)
            clipped = Clip<min = 0.0, max = 6.0>(features)
            shares = Softmax<axis = 1>(clipped)
            flat = Reshape(shares, one_row)
            scores = MatMul(flat, w)
        }""",
        opset=7,
        filters=(3, 2, 3, 3),
        one_row=[1, -1],
        w=(108, 4),
    )
    np.savez(folder / "stats.npz", mean=0.5, std=2.0)
    episode = lambda steps: [first_output(file, image=(s["obs"][None] - 0.5) / 2).argmax() for s in steps]  # noqa: E731
    return Subject(file, {"head": "argmax", "normalizer": folder / "stats.npz"}, episode)


LSTM = """(float[{rows}, 5] obs, float[1, {rows}, 8] h_in, float[1, {rows}, 8] c_in)
    => (float[1, {rows}, 8] c_out, float[{rows}, 3] actions, float[1, {rows}, 8] h_out) {{
    sequence = Unsqueeze<axes = [0]>(obs)
    all, h_out, c_out = LSTM<hidden_size = 8>(sequence, w, r, b, , h_in, c_in)
    features = Squeeze<axes = [0]>(h_out)
    actions = MatMul(features, out)
}}"""


def lstm_file(folder, rows="1", graph=LSTM):
    return write(folder, graph.format(rows=rows), 11, w=(1, 32, 5), r=(1, 32, 8), b=(1, 64), out=(8, 3))


def lstm_episode(file, rows=1):
    session = onnxruntime.InferenceSession(file)

    def episode(steps):
        h = c = np.zeros((1, rows, 8), "f4")
        for step in steps:
            given = [np.tile(step["obs"], (rows, 1)), h, c]
            c, action, h = session.run(
                None, {x.name: y for x, y in zip(session.get_inputs(), given, strict=True)}
            )
            yield action[0]

    return episode


@policy("onnx-lstm-with-external-data")
def _(folder):
    file = lstm_file(folder)
    episode = lstm_episode(file)
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="actor.data", size_threshold=0)
    return Subject(file, {}, episode)


@policy("onnx-lstm-fixed-at-8-rows")
def _(folder):
    file = lstm_file(folder, rows=8)
    return Subject(file, {}, lstm_episode(file, rows=8))


@policy("onnx-float64-and-int64-ends")
def _(folder):
    rng = np.random.default_rng(1)
    file = write(
        folder,
        """(double[n, 4] joints, int64[n] gait) => (double[n] value, int64[n] action, double[n, 3] target) {
            h = MatMul(joints, w)
            style = Gather(table, gait)
            sum = Add(h, style)
            target = Tanh(sum)
            action = ArgMax<axis = 1, keepdims = 0>(sum)
            value = ReduceMax<keepdims = 0>(sum, last)
        }""",
        opset=21,
        w=rng.normal(size=(4, 3)),
        table=rng.normal(size=(2, 3)),
        last=[1],
    )
    session = onnxruntime.InferenceSession(file)

    def act(obs):
        inputs = {"joints": obs["joints"][None].astype("f8"), "gait": np.array([obs["gait"]], "i8")}
        return session.run(["action"], inputs)[0][0]

    return Subject(file, {"outputs": ["value"]}, lambda steps: [act(step["obs"]) for step in steps])


@policy("onnx-sampling-gaussian")
def _(folder):
    graph = """(float[n, 5] x) => (float[n, 3] mean, float[n, 3] drawn) {
        mean = MatMul(x, w)  noise = RandomNormalLike<scale = 0.5>(mean)
        sum = Add(mean, noise)  drawn = Tanh(sum)
    }"""
    return Subject(write(folder, graph, w=(5, 3)), {"sample": True})


@policy("onnx-sampling-categorical")
def _(folder):
    graph = "(float[1, 5] x) => (int64[1, 1] y) { logits = MatMul(x, w)  y = Multinomial<dtype = 7>(logits) }"
    return Subject(write(folder, graph, w=(5, 4)), {"sample": True})
