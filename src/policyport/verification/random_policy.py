"""The policy that knows nothing, against which an original's return is a gain."""

from collections.abc import Mapping

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role
from policyport.contract.spaces import Leaf, has_range, leaves
from policyport.contract.trace import Arrays
from policyport.runtime.runners import Runner


def random_runner(manifest: Manifest, rng: np.random.Generator) -> Runner:
    """Act uniformly within the bounds and the mask, and by a standard normal where there is no bound."""
    signature, spaces = manifest.signature, leaves(manifest.action_space)
    masks = [spec for spec in signature.inputs if spec.mask_groups]

    def run(inputs: Mapping[str, np.ndarray]) -> Arrays:
        outputs = {after.name: inputs[before.name] for before, after in signature.state_pairs}
        allowed = [
            np.flatnonzero(group)
            for mask in masks
            for group in np.split(inputs[mask.name].ravel(), np.cumsum(mask.mask_groups)[:-1])
        ]
        for spec in signature.having(Role.ACTION):
            leaf = spaces[spec.path]
            if spec.dtype != "float32" and len(allowed) >= leaf.low.size:
                action = leaf.low.ravel() + [rng.choice(allowed.pop(0)) for _ in leaf.low.flat]
            else:
                action = _draw(leaf, rng)
            outputs[spec.name] = np.asarray(action, spec.dtype).reshape(1, *spec.shape)
        return outputs

    return run


def _draw(leaf: Leaf, rng: np.random.Generator) -> np.ndarray:
    bounded = has_range(leaf)
    low, high = np.where(bounded, leaf.low, 0), np.where(bounded, leaf.high, 0)
    within = rng.uniform(low, high) if leaf.dtype == "float32" else np.floor(rng.uniform(low, high + 1))
    return np.where(bounded, within, rng.standard_normal(leaf.shape).clip(leaf.low, leaf.high))
