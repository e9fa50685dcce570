"""The made-up steps that a self-test replays on a device, and the bounds on each output."""

import math
from dataclasses import dataclass, replace

import numpy as np

from policyport.bundle.reading import Bundle
from policyport.contract.manifest import Manifest
from policyport.contract.precision import steps_file
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.targets import TARGETS
from policyport.contract.trace import Arrays, Trace
from policyport.packaging.base import require_passed, stored_tolerance
from policyport.packaging.made_up import made_up_steps
from policyport.runtime.runners import open_policy
from policyport.verification.acceptance import BoundedJudge
from policyport.verification.compare import saturation_slack, scale
from policyport.verification.replay import one_by_one, play_back, replay_alone
from policyport.verification.report import Report

_MOST_STEPS, _FEWEST_STEPS = 256, 8
_EPISODES = 4  # so that resets are tested too
_CANDIDATES = 256  # of a policy without memory, among which even a rare choice should be


@dataclass(frozen=True)
class Recording:
    steps: Trace
    bounds: Arrays  # by output: the lowest and highest value that verification accepts, along a last axis
    tolerance: float
    spare_choices: int = 0  # how many discrete values may be out of their bounds


def record(bundle: Bundle, target: str, capacity: int) -> Recording:
    """Make up the steps for a self-test of `target` that has room for about `capacity` of them."""
    manifest, count = bundle.manifest, min(max(capacity, _FEWEST_STEPS), _MOST_STEPS)
    if manifest.signature.state_pairs:
        trace = made_up_steps(bundle, count, count // _EPISODES)
        steps = np.arange(min(count, len(trace)))
    else:
        trace = made_up_steps(bundle, _CANDIDATES)
        steps = _varied_steps(manifest, trace, count)
    if rule := manifest.reduced.get(target):
        return _within_rule(bundle, target, trace.take(steps), rule.max_error)
    tolerance = stored_tolerance(bundle)
    bounds = {x.name: _bounds(x, manifest, trace, tolerance)[steps] for x in manifest.signature.step_outputs}
    return Recording(trace.take(steps), bounds, tolerance)


def _within_rule(bundle: Bundle, target: str, steps: Trace, max_error: float) -> Recording:
    """Bound the actions of a file in lower precision, of which a share of the choices may differ.

    Its rule holds on real steps, and made-up ones may stray further from float32. So the file is held to the
    rule here, on the steps that the bundle stores for it, and the device is held to the file.
    """
    manifest, actions = bundle.manifest, bundle.manifest.signature.having(Role.ACTION)
    bundle.check(TARGETS[target].path)
    runner, stored = open_policy(target, bundle.folder, manifest), bundle.trace(steps_file(target))
    check = replay_alone(BoundedJudge(manifest, max_error), target, runner, stored)
    require_passed(Report(max_error, [check]))
    own = play_back(runner, manifest, steps, one_by_one(steps))
    steps = replace(steps, outputs={x.name: own[x.name] for x in actions})
    bounds = {x.name: _bounds(x, manifest, steps, max_error) for x in manifest.signature.step_outputs}
    choices = sum(own[x.name].size for x in actions if x.dtype != "float32")
    return Recording(steps, bounds, max_error, math.ceil(max_error * choices))


def _varied_steps(manifest: Manifest, trace: Trace, count: int) -> np.ndarray:
    """Take one step for each choice first, so that a stuck policy fails, and then the earliest."""
    discrete = (array for array in trace.outputs.values() if array.dtype.kind != "f")
    firsts = [step for array in discrete for step in np.unique(array, axis=0, return_index=True)[1]]
    is_neutral = np.ones(len(trace), bool)
    for spec in manifest.signature.having(Role.NOISE):
        noise = trace.inputs[spec.name].reshape(len(trace), -1)
        is_neutral &= (noise == np.float32(spec.neutral)).all(axis=1)
    both_noises = [is_neutral.argmax(), is_neutral.argmin()]
    return np.sort(list(dict.fromkeys([*both_noises, *firsts, *range(len(trace))]))[:count])


def _bounds(spec: TensorSpec, manifest: Manifest, trace: Trace, tolerance: float) -> np.ndarray:
    if spec.name not in trace.outputs:
        return np.broadcast_to([-np.inf, np.inf], (len(trace), *spec.shape, 2))
    expected = trace.outputs[spec.name].astype(float)
    slack = np.zeros(expected.shape)
    if spec.dtype == "float32":
        slack += tolerance * scale(expected, manifest.spaces_by_name().get(spec.name))
        if (spec.role, spec.path, spec.shape) == (Role.EXTRA, ("log_prob",), ()):
            slack += saturation_slack(manifest, trace)
    return np.stack([expected - slack, expected + slack], axis=-1)
