"""Runs a model for inference.gd, in the onnxruntime that the plug-in uses."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime

assert onnxruntime.__version__ == "1.15.1"
session = onnxruntime.InferenceSession(Path(sys.argv[1]).read_bytes(), providers=["CPUExecutionProvider"])
print(next(output.shape[1] for output in session.get_outputs() if output.name == "output"), flush=True)
for line in sys.stdin:
    observations, state = json.loads(line)
    feed = {name: np.float32([values]) for name, values in (observations | {"state_ins": state}).items()}
    output, state = session.run(["output", "state_outs"], feed)
    assert output.dtype == state.dtype == np.float32
    print(json.dumps({"output": output.ravel().tolist(), "state_outs": state.tolist()}), flush=True)
