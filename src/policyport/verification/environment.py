"""What real episodes show beyond agreement: precision that float32 loses, and actions out of bounds."""

from dataclasses import replace

import numpy as np

from policyport.contract.findings import left_to_user, not_checked, warning
from policyport.contract.manifest import Manifest
from policyport.contract.reference import Witness
from policyport.contract.signature import Role
from policyport.contract.spaces import describe, has_range, leaves
from policyport.contract.trace import Trace
from policyport.environments import Environment
from policyport.verification.closed_loop import Rollouts
from policyport.verification.judge import Judge
from policyport.verification.oracle import Oracle
from policyport.verification.report import Report

_GROSS_ERROR, _GROSS_SHARE = 0.01, 0.02  # of an action's scale, and of the steps
_USE_A_HEAD = " If training clipped, squashed or rescaled it, add that with --head clip, tanh or rescale."
_ROUNDED = (
    "the environment gives float64 observations, and rounding them to the signature's float32 changes the "
    "original's own action. Subtract an origin from large values, such as map coordinates, in the "
    "environment and from the normaliser's mean."
)


def check_precision(oracle: Oracle, rollouts: Rollouts, report: Report) -> None:
    """Ask the original with the observations as the environment gave them, where float32 rounds those."""
    rounded = rollouts.trace
    if all(np.array_equal(values, rounded.inputs[name]) for name, values in rollouts.unrounded.items()):
        return
    answers = oracle.answer(Trace(rounded.inputs | rollouts.unrounded, rounded.episode_start))
    if not answers.kept:
        report.add(not_checked("float64", "The observations in float64, which the original does not take."))
        return
    judge, actual = Judge(oracle.manifest, report.tolerance), rounded.take(np.array(answers.kept)).outputs
    check = judge.check("onnx", "float64 observations", Trace.join(answers.steps), actual)
    if check.mismatch is None:
        return
    if (
        check.differing > _GROSS_SHARE * check.steps
        if check.max_error is None
        else check.max_error > _GROSS_ERROR
    ):
        report.checks.append(replace(check, mismatch=replace(check.mismatch, cause=_ROUNDED)))
        return
    size = f", by up to {check.max_error:.1e} of its scale" if check.max_error else ""
    report.add(warning("float64-rounded", f"At {check.differing} of {check.steps} steps{size}, {_ROUNDED}"))
    report.add(left_to_user("float64-rounded", "the precision that float64 observations lose in float32"))


def check_bounds(manifest: Manifest, env: Environment, trace: Trace, report: Report) -> None:
    """Warn where a policy that states no bounds leaves those of the environment."""
    ours, theirs = leaves(manifest.action_space), leaves(env.action_space)
    advice = _USE_A_HEAD if Witness.OWN in report.witness else ""
    for spec in manifest.signature.having(Role.ACTION):
        space, actions = theirs[spec.path], trace.outputs[spec.name]
        slack = report.tolerance * np.maximum(np.abs(actions), 1)
        is_outside = (actions < space.low - slack) | (actions > space.high + slack)
        if is_outside.any() and not has_range(ours[spec.path]).all():
            report.add(
                warning(
                    "outside-bounds",
                    f"{spec.name} runs from {actions.min():.3g} to {actions.max():.3g}, outside the "
                    f"bounds of {env.name}, {describe(space)}.{advice}",
                )
            )
            report.add(left_to_user("outside-bounds", f"keeping {spec.name} within its bounds"))
