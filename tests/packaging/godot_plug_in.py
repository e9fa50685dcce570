"""Plays recorded observations as the Godot RL Agents plug-in does. It imports no policyport.

Arguments: the model, the observations (.npy), and the action space (JSON). Prints each step's action.
"""

import json
import sys

import numpy as np
import onnxruntime

assert onnxruntime.__version__ == "1.15.1"
with open(sys.argv[1], "rb") as file:  # noqa: PTH123
    session = onnxruntime.InferenceSession(file.read(), providers=["CPUExecutionProvider"])
space = json.loads(sys.argv[3])
width = next(output.shape[1] for output in session.get_outputs() if output.name == "output")
is_means_only = all(entry["action_type"] == "continuous" for entry in space.values()) and width == sum(
    entry["size"] for entry in space.values()
)

steps = []
for obs in np.load(sys.argv[2]):
    output, state = session.run(["output", "state_outs"], {"obs": obs[None], "state_ins": np.ones(1, "f4")})
    assert output.dtype == state.dtype == np.float32
    index, action = 0, {}
    for key, entry in space.items():
        values = output.ravel()[index : index + entry["size"]].astype(float)
        if entry["action_type"] == "discrete":
            weights = np.exp(values - values.max())
            best = int(values.argmax()) if values.max() > 0 else 0  # older copies start from a score of 0
            action[key] = {"value": [best], "odds": (weights / weights.sum()).tolist()}
            index += entry["size"]
        else:
            action[key] = {"value": values.clip(-1, 1).tolist()}
            index += entry["size"] * (1 if is_means_only else 2)
    assert index == width
    steps.append(action)
print(json.dumps(steps))
