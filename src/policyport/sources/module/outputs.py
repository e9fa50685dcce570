"""What a forward pass returns besides tensors: distributions, and fixed configuration."""

from __future__ import annotations

from typing import Any

from torch.distributions import ComposeTransform, Distribution, Independent, TransformedDistribution

from policyport.sources.module import trees
from policyport.spec import spaces
from policyport.spec.errors import InputError
from policyport.spec.spaces import Constant, Space


def resolved(output: Any, sample: bool) -> Any:
    """`output`, with the mode or a draw in the place of each distribution."""
    if isinstance(output, tuple) and len(output) == 2 and output[1] is None:  # (output, no state)
        output = output[0]
    chosen = {
        path: leaf.sample() if sample else _mode(leaf)
        for path, leaf in trees.leaves(output).items()
        if isinstance(leaf, Distribution)
    }
    return trees.filled(output, chosen) if chosen else output


def _mode(distribution: Distribution) -> Any:
    """A squashed Gaussian states no mode. Its deterministic action is the squashed mean."""
    if isinstance(distribution, Independent):
        return _mode(distribution.base_dist)
    if isinstance(distribution, TransformedDistribution) and type(distribution).mode is Distribution.mode:
        return ComposeTransform(distribution.transforms)(_mode(distribution.base_dist))
    return distribution.mode


def check_constants(output: Any, recorded: Space) -> None:
    """What is no tensor is recorded once, so it must not depend on the observation."""
    fixed = {path: leaf for path, leaf in spaces.walk(recorded) if isinstance(leaf, Constant)}
    for path, leaf in trees.leaves(output).items() if fixed else ():
        if path in fixed and trees.space_of(leaf) != fixed[path]:
            raise InputError(
                f"The module's output{''.join(f'[{key!r}]' for key in path)} is a {type(leaf).__name__} that "
                "changes from call to call, and an export would freeze it. Return it as a tensor, without "
                ".item() or .tolist(), inside dicts, tuples or dataclasses."
            )
