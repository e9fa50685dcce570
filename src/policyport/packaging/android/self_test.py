"""The recording that SelfTest.java replays."""

import math

import numpy as np

from policyport.bundle.reading import Bundle
from policyport.contract.manifest import Manifest
from policyport.packaging.android.tensors import struct_dtype
from policyport.packaging.self_test import record

_MOST_BYTES = 2**19


def file_for(manifest: Manifest, target: str) -> str:
    """Targets in float32 share a recording. One in lower precision has its own steps and bounds."""
    return f"self_test_{target}.bin" if target in manifest.reduced else "self_test.bin"


def recorded_steps(bundle: Bundle, target: str) -> tuple[int, bytes]:
    """Give the number of steps, and the file.

    That starts with the number, and with how many choices may differ. Then for each step it says whether that
    starts an episode, and gives its inputs and its bounds.
    """
    signature = bundle.manifest.signature
    values = sum(math.prod(spec.shape) for spec in signature.step_outputs)
    layout = np.dtype(
        [("start", "u1"), ("inputs", struct_dtype(signature.step_inputs)), ("bounds", ">f8", (values, 2))]
    )
    recording = record(bundle, target, _MOST_BYTES // layout.itemsize)
    count = len(recording.steps)
    records = np.zeros(count, layout)
    records["start"] = recording.steps.episode_start
    for name, array in recording.steps.inputs.items():
        records["inputs"][name] = array
    records["bounds"] = np.concatenate([x.reshape(count, -1, 2) for x in recording.bounds.values()], axis=1)
    return count, np.array([count, recording.spare_choices], ">i4").tobytes() + records.tobytes()
