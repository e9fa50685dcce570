"""Replays bundles' traces in another engine for ONNX, and prints how each went.

    python onnx_engines.py ENGINE BUNDLE

It runs in a process of its own, with that engine's release on the path, since some crash on what they lack.
"""

import json
import sys
from pathlib import Path

import numpy as np

STEPS = 60


def openvino(file, shapes, outputs):
    import openvino

    core = openvino.Core()
    model = core.read_model(file)
    model.reshape({name: list(shape) for name, (shape, _) in shapes.items()})
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda inputs: list(compiled(inputs).values())


def tract(file, shapes, outputs):
    import tract

    runnable = tract.onnx().load(file).into_model().into_runnable()
    return lambda inputs: [x.to_numpy() for x in runnable.run([inputs[name] for name in shapes])]


def mnn(file, shapes, outputs):
    import _tools  # the converter itself, without the command around it, which reports each use
    import MNN

    converted = str(file.with_suffix(".mnn"))
    _tools.mnnconvert(["convert", "-f", "ONNX", "--modelFile", str(file), "--MNNModel", converted])
    runtime = MNN.nn.create_runtime_manager(({"backend": 0, "precision": "high", "numThread": 1},))
    module = MNN.nn.load_module_from_file(converted, list(shapes), outputs, runtime_manager=runtime)

    def variable(x):
        x, kind = (
            (x, MNN.expr.float)
            if x.dtype == "f4"
            else (x, MNN.expr.uint8)
            if x.dtype == "u1"
            else (x.astype("i4"), MNN.expr.int)
        )
        return MNN.expr.const(x, list(x.shape), MNN.expr.NCHW, kind)

    return lambda inputs: [
        x.read().copy() for x in module.forward([variable(inputs[name]) for name in shapes])
    ]


def opencv(file, shapes, outputs):
    import cv2

    network = cv2.dnn.readNetFromONNX(str(file))

    def run(inputs):
        for name, x in inputs.items():
            network.setInput(x, name)
        return network.forward(outputs)

    return run


def outcome(engine, bundle):
    signature, trace = (
        json.loads((bundle / "policy.json").read_text())["signature"],
        np.load(bundle / "trace.npz"),
    )
    shapes = {x["name"]: ((1, *x["shape"]), x["dtype"]) for x in signature["inputs"]}
    outputs = [x["name"] for x in signature["outputs"]]
    run, inputs = engine(bundle / "policy.onnx", shapes, outputs), {}
    for step in np.arange(len(trace["action"]))[:STEPS]:
        if trace["episode_start"][step]:
            inputs = {name: np.zeros(*kind) for name, kind in shapes.items()}
        inputs |= {name: trace[name][step : step + 1] for name in shapes if name in trace}
        given = dict(zip(outputs, run(inputs), strict=True))
        inputs |= {
            x: np.array(given[f"next_{x}"], dtype).reshape(shape)
            for x, (shape, dtype) in shapes.items()
            if x not in trace
        }
        action, expected = np.ravel(given["action"]), np.ravel(trace["action"][step])
        if action.shape != expected.shape or not np.allclose(action, expected, 1e-3, 1e-3):
            return "wrong"
    return "yes"


if __name__ == "__main__":
    print(f"\n{outcome(globals()[sys.argv[1]], Path(sys.argv[2]))}")
