"""Telling the user where a policy's actions leave the bounds of its environment."""

import numpy as np

from policyport.contract.findings import left_to_user, note
from policyport.contract.manifest import Manifest
from policyport.contract.reference import Witness
from policyport.contract.signature import Role
from policyport.contract.spaces import describe, has_range, leaves
from policyport.contract.trace import Trace
from policyport.environments import Environment
from policyport.verification.report import Report

_USE_A_HEAD = "To build the bounds in, pass --head clip, tanh or rescale."


def check_bounds(manifest: Manifest, env: Environment, trace: Trace, report: Report) -> None:
    """Leave the bounds to the user where the original states none, and leaves the environment's itself."""
    ours, theirs = leaves(manifest.action_space), leaves(env.action_space)
    advice = _USE_A_HEAD if Witness.OWN in report.witness else ""
    for spec in manifest.signature.having(Role.ACTION):
        space, actions = theirs[spec.path], trace.outputs[spec.name]
        slack = report.tolerance * np.maximum(np.abs(actions), 1)
        is_outside = (actions < space.low - slack) | (actions > space.high + slack)
        if is_outside.any() and not has_range(ours[spec.path]).all():
            text = (
                f"The original's own {spec.name} runs from {actions.min():.3g} to {actions.max():.3g}, "
                f"outside the bounds of {env.name}, {describe(space)}."
            )
            report.add(note("outside-bounds", text, advice))
            report.add(left_to_user("outside-bounds", f"keeping {spec.name} within its bounds"))
