"""The recording that SelfTest.java replays."""

import math

import numpy as np

from policyport.bundle.reading import Bundle
from policyport.deploy.packaging.android.tensors import struct_dtype
from policyport.deploy.packaging.self_test import record

_MOST_BYTES = 2**19


def recorded_steps(bundle: Bundle) -> tuple[int, bytes]:
    """The number of steps, and for each: whether it starts an episode, its inputs, and its bounds."""
    signature = bundle.manifest.signature
    values = sum(math.prod(spec.shape) for spec in signature.step_outputs)
    layout = np.dtype(
        [("start", "u1"), ("inputs", struct_dtype(signature.step_inputs)), ("bounds", ">f8", (values, 2))]
    )
    recording = record(bundle, _MOST_BYTES // layout.itemsize)
    count = len(recording.steps)
    records = np.zeros(count, layout)
    records["start"] = recording.steps.episode_start
    for name, array in recording.steps.inputs.items():
        records["inputs"][name] = array
    records["bounds"] = np.concatenate([x.reshape(count, -1, 2) for x in recording.bounds.values()], axis=1)
    return count, records.tobytes()
