"""The steps of the trace that a self-test replays on a device, and the bounds on each output."""

import math
from dataclasses import dataclass, replace

import numpy as np

from policyport.bundle.reading import Bundle
from policyport.contract.manifest import Manifest
from policyport.contract.precision import steps_file
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.targets import TARGETS
from policyport.contract.trace import Arrays, Trace
from policyport.deploy.names import spaces_by_name
from policyport.deploy.packaging.checking import stored_tolerance
from policyport.runtime.runners import open_policy
from policyport.verification.compare import has_near_ties, saturation_slack, scale
from policyport.verification.replay import one_by_one, play_back

_MOST_STEPS, _FEWEST_STEPS = 256, 8
_EPISODES = 4  # each gives its first steps, so that resets are tested too


@dataclass(frozen=True)
class Recording:
    steps: Trace
    bounds: Arrays  # by output: the lowest and highest value that verification accepts, along a last axis
    tolerance: float
    spare_choices: int = 0  # how many discrete values may be out of their bounds


def record(bundle: Bundle, target: str, room: int) -> Recording:
    """Choose the steps for a self-test of `target` that has room for about `room` of them."""
    manifest, rule = bundle.manifest, bundle.manifest.reduced.get(target)
    trace = bundle.trace(steps_file(target)) if rule else bundle.trace()
    choose = _episode_starts if manifest.signature.state_pairs else _varied_steps
    steps = choose(trace, min(max(room, _FEWEST_STEPS), _MOST_STEPS))
    if rule:
        return _within_rule(bundle, target, trace, steps, rule.max_error)
    tolerance = stored_tolerance(bundle)
    bounds = {x.name: _bounds(x, manifest, trace, steps, tolerance) for x in manifest.signature.step_outputs}
    return Recording(trace.take(steps), bounds, tolerance)


def _within_rule(bundle: Bundle, target: str, trace: Trace, steps: np.ndarray, max_error: float) -> Recording:
    """A file in lower precision is bounded only in its actions, and a share of its choices may differ."""
    manifest, taken = bundle.manifest, trace.take(steps)
    actions = manifest.signature.having(Role.ACTION)
    judged = replace(trace, outputs={x.name: trace.outputs[x.name] for x in actions})
    bounds = {x.name: _bounds(x, manifest, judged, steps, max_error) for x in manifest.signature.step_outputs}
    discrete = [spec for spec in actions if spec.dtype != "float32"]
    differing = 0
    if discrete:  # these few steps may hold more than their share of the choices that differ
        bundle.check(TARGETS[target].path)
        own = play_back(open_policy(target, bundle.folder, manifest), manifest, taken, one_by_one(taken))
        differing = sum(int((own[x.name] != taken.outputs[x.name]).sum()) for x in discrete)
    share = math.ceil(max_error * sum(taken.outputs[x.name].size for x in discrete))
    return Recording(taken, bounds, max_error, share + differing)


def _varied_steps(trace: Trace, count: int) -> np.ndarray:
    """Spread steps over the trace, but take one for each choice first, so that a stuck policy fails."""
    discrete = (array for array in trace.outputs.values() if array.dtype.kind != "f")
    firsts = [step for array in discrete for step in np.unique(array, axis=0, return_index=True)[1]]
    spread = np.linspace(0, len(trace) - 1, count).astype(int)
    return np.sort(list(dict.fromkeys([*firsts, *spread]))[:count])


def _episode_starts(trace: Trace, count: int) -> np.ndarray:
    episodes = trace.episodes()
    each = count // min(len(episodes), _EPISODES)
    return np.concatenate([episode[:each] for episode in episodes])[:count]


def _bounds(
    spec: TensorSpec, manifest: Manifest, trace: Trace, steps: np.ndarray, tolerance: float
) -> np.ndarray:
    if spec.name not in trace.outputs:
        return np.broadcast_to([-np.inf, np.inf], (len(steps), *spec.shape, 2))
    expected = trace.outputs[spec.name].astype(float)
    slack = np.zeros(expected.shape)
    if spec.dtype == "float32":
        slack += tolerance * scale(expected, spaces_by_name(manifest).get(spec.name))
        if (spec.role, spec.path, spec.shape) == (Role.EXTRA, ("log_prob",), ()):
            slack += saturation_slack(manifest, trace)
    elif spec.name in trace.scores:  # another processor may round a near-tie the other way
        slack[[step for step in steps if has_near_ties(trace.scores[spec.name][step], tolerance)]] = np.inf
    return np.stack([expected - slack, expected + slack], axis=-1)[steps]
