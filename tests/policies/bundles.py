"""The policies that are served and packaged. Each trace holds what the original did."""

import json
import os
import shutil

import numpy as np

import policyport
from tests.policies import all_policies
from tests.support import AVAILABLE

# Each would end a string, a comment or a line in Java, C, pbtxt or a Prometheus label.
AWKWARD = 'Q "ü" \\u000a #? {$x}, 50%'
RENAMED = {
    "obs_pair_0": "class",
    "obs_pair_1": 'eye "left" \\u0022 */ é😀',
    "obs_leg_position": "inputs",
    "value": "Q(s_t, a) [[",
}
CORPUS = {
    "torchscript-unitree-g1": {"obs_shape": (47,)},  # recurrent
    "sb3-tqc-fetchreach-v1": {},  # a dict observation
}
_WITH_C = [target for target in AVAILABLE if target in ("onnx", "c")]
# A row of tests/policies, and more options for its export.
_FROM_THE_TABLE = {
    "lstm": ("module-lstm", {"to": AVAILABLE}),
    AWKWARD: ("module-nested", {"to": AVAILABLE, "rename": RENAMED}),
    "sampling": ("module-sampling", {"to": _WITH_C}),
    "masked": ("sb3-maskable", {"to": _WITH_C, "train": "ppo"}),
    "q-learning": ("module-argmax-normalised", {"to": [*_WITH_C, "tflite"], "train": "dqn", "episodes": 1}),
    "transformer": ("decision-transformer-past-its-context", {}),
    "mlp": ("module-mlp", {}),
    "fixed-batch": ("onnx-lstm-fixed-at-8-rows", {}),
}
_FACTORS = {"doubling": 2, "tripling": 3}
PLAYED = ["lstm", AWKWARD, "sampling", "masked", *CORPUS]


def served():
    played = [name for name in PLAYED if name not in CORPUS or os.environ.get("POLICYPORT_CORPUS")]
    return ["doubling", "counting", "mlp", *played]


def export_scaling(factor, out):
    """A policy whose action is its observation times `factor`."""
    import torch

    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, factor)
    policyport.export(layer, out, obs_shape=(1,))


def _export_counting(out, by=1):
    """Its state is one number per row."""
    import torch

    class Counting(torch.nn.Module):
        def forward(self, obs, count):
            return obs * count[:, None], count + by

    policyport.export(Counting(), out, obs_shape=(2,), example_state=torch.zeros(()))


def _export_chunks(out):
    from torch import nn

    planner = nn.Sequential(nn.Linear(3, 8), nn.Unflatten(1, (4, 2)))
    policyport.export(planner, out, to=_WITH_C, obs_shape=3, settings={"chunk_steps": 3}, outputs=["chunk"])


def export(name, out, corpus=None):
    if name == "counting":
        _export_counting(out)
    elif name == "counting-tens":
        _export_counting(out, 10)
    elif name == "chunks":
        _export_chunks(out)
    elif name == "int8":
        export("masked", out)
        recording = shutil.copy(out / "trace.npz", out.with_name("int8.npz"))
        policyport.export(out, out, precision="int8", trace=recording, max_error=0.1)
    elif name in _FACTORS:
        export_scaling(_FACTORS[name], out)
    elif name in CORPUS:
        checkpoint = corpus / name / json.loads((corpus / name / "case.json").read_text())["checkpoint"]
        policyport.export(checkpoint, out, **CORPUS[name])
        shutil.copy(corpus / name / "trace.npz", out.with_name(f"{name}.npz"))
    else:
        row, options = _FROM_THE_TABLE[name]
        subject = all_policies()[row](out.parent)
        policyport.export(subject.source, out, **subject.options | options)


def trace_of(bundle, episodes=2):
    """Whole episodes: for a corpus policy, of the trace that came with it."""
    own = bundle.with_name(f"{bundle.name}.npz")
    trace = dict(np.load(own if own.exists() else bundle / "trace.npz"))
    ends = [*np.flatnonzero(trace["episode_start"])[1:], len(trace["episode_start"])]
    end = next((end for end in ends[episodes - 1 :] if end >= 20), ends[-1])
    return {name: array[:end] for name, array in trace.items()}
