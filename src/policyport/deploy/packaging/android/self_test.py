"""The steps of the trace that SelfTest.java replays, with the bounds within which each output must lie."""

import math

import numpy as np

from policyport.bundle.reading import Bundle
from policyport.contract.errors import as_input_error
from policyport.contract.manifest import REPORT_FILE
from policyport.contract.signature import TensorSpec
from policyport.contract.spaces import Leaf
from policyport.contract.trace import Trace
from policyport.deploy.names import spaces_by_name
from policyport.deploy.packaging.android.tensors import struct_dtype
from policyport.verification.compare import has_near_ties, scale

_MOST_STEPS, _FEWEST_STEPS, _MOST_BYTES = 256, 8, 2**19
_EPISODES = 4  # each gives its first steps, so that resets are tested too


def recorded_steps(bundle: Bundle) -> tuple[int, bytes]:
    """The number of steps, and for each: whether it starts an episode, its inputs, and its bounds."""
    trace, signature, tolerance = bundle.trace(), bundle.manifest.signature, _tolerance(bundle)
    spaces = spaces_by_name(bundle.manifest)
    values = sum(math.prod(spec.shape) for spec in signature.step_outputs)
    layout = np.dtype(
        [("start", "u1"), ("inputs", struct_dtype(signature.step_inputs)), ("bounds", ">f8", (values, 2))]
    )
    steps = _chosen_steps(trace, min(max(_MOST_BYTES // layout.itemsize, _FEWEST_STEPS), _MOST_STEPS))
    records = np.zeros(len(steps), layout)
    records["start"] = trace.episode_start[steps]
    for name, array in trace.inputs.items():
        records["inputs"][name] = array[steps]
    bounds = (
        _bounds(spec, trace, steps, spaces.get(spec.name), tolerance) for spec in signature.step_outputs
    )
    records["bounds"] = np.concatenate([pair.reshape(len(steps), -1, 2) for pair in bounds], axis=1)
    return len(steps), records.tobytes()


def _tolerance(bundle: Bundle) -> float:
    with as_input_error(f"{REPORT_FILE} in {bundle.folder} has no tolerance", "Export the policy again."):
        return float(bundle.report()["tolerance"])


def _chosen_steps(trace: Trace, count: int) -> np.ndarray:
    episodes = trace.episodes()
    each = count // min(len(episodes), _EPISODES)
    return np.concatenate([episode[:each] for episode in episodes])[:count]


def _bounds(
    spec: TensorSpec, trace: Trace, steps: np.ndarray, leaf: Leaf | None, tolerance: float
) -> np.ndarray:
    """The lowest and highest value that verification would accept, along a last axis."""
    if spec.name not in trace.outputs:
        return np.broadcast_to([-np.inf, np.inf], (len(steps), *spec.shape, 2))
    expected = trace.outputs[spec.name].astype(float)
    slack = np.zeros(expected.shape)
    if spec.dtype == "float32":
        slack += tolerance * scale(expected, leaf)
    elif spec.name in trace.scores:  # another processor may round a near-tie the other way
        slack[[step for step in steps if has_near_ties(trace.scores[spec.name][step], tolerance)]] = np.inf
    return np.stack([expected - slack, expected + slack], axis=-1)[steps]
