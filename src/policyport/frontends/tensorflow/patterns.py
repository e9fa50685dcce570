"""Recognise what a traced policy does: its scores, its masks and its normaliser."""

import math
from collections.abc import Iterable

import numpy as np

from policyport.contract.reference import InputStatistics
from policyport.frontends.tensorflow.values import SELECTS, Value, ancestors, substitute, users_within

REARRANGING = ("Reshape", "Transpose", "ExpandDims", "Squeeze", "BroadcastTo", "Cast")
AFFINE = ("Add", "AddV2", "BiasAdd", "Sub", "Mul", "RealDiv", "Neg")
FORBIDDEN = -1e7  # a mask gives an action a score below this


def varying_input(value: Value, kinds: Iterable[str]) -> Value | None:
    """Return the one input of `value` that is no constant, if its op is one of `kinds`."""
    varying = [used for used in value.inputs if used.origins]
    return varying[0] if value.op in kinds and len(varying) == 1 else None


def scores_of(action: Value) -> Value | None:
    """Find what `action` is the argmax of, give or take a constant."""
    value = action
    while earlier := varying_input(value, (*REARRANGING, "Add", "AddV2", "Maximum", "Minimum")):
        value = earlier
    if value.op != "ArgMax":
        return None
    scores, axis = value.inputs
    if not (scores.node and scores.node.site) or (axis.sample + 1) % scores.sample.ndim:
        return None
    best = scores.sample.argmax(axis=-1)
    if best.size != action.sample.size:
        return None
    start = action.sample - best.reshape(action.sample.shape)
    return scores if (start == start[0]).all() else None


def q_values_of(scores: Value) -> Value:
    """Follow `scores` back to before any mask or temperature."""
    while True:
        divisor = scores.inputs[1] if scores.op == "RealDiv" else None
        is_scaled = divisor is not None and divisor.is_constant and divisor.sample.ndim == 0
        if is_masking(scores):
            earlier = next(branch for branch in scores.inputs[1:] if branch.origins)
        elif is_scaled or (scores.op == "Reshape" and scores.inputs[0].shapes == scores.shapes):
            earlier = scores.inputs[0]
        else:
            return scores
        if not (earlier.node and earlier.node.site):
            return scores
        scores = earlier


def is_masking(value: Value) -> bool:
    if value.op not in SELECTS:
        return False
    _, kept, forbidden = value.inputs
    return bool(kept.origins) and not forbidden.origins and bool((forbidden.sample < FORBIDDEN).all())


def masks_among(outputs: Iterable[Value]) -> dict[Value, list[int]]:
    """Find the inputs that say which actions are allowed, with the lengths of their groups."""
    masks: dict[Value, list[int]] = {}
    for condition in (value.inputs[0] for value in ancestors(outputs) if is_masking(value)):
        if len(condition.origins) == 1:
            (mask,) = condition.origins
            if mask.sample.size == condition.sample.size and mask.sample.ndim > 1 and not mask.is_draw:
                *groups, choices = mask.sample.shape[1:]
                if substitute({0: condition}, {mask: mask.filled(1)})[0].sample.all():  # so one allows
                    masks[mask] = [choices] * math.prod(groups)
    return masks


def statistics_of(observation: Value, outputs: Iterable[Value]) -> InputStatistics | None:
    """Read the statistics of `observation` off a normaliser that shifts and scales it by constants."""
    users = users_within(outputs)

    def next_in(value: Value, kinds: Iterable[str]) -> Value | None:
        found = (user for user in users.get(value, ()) if varying_input(user, kinds))
        return next((user for user in found if user.shapes == value.shapes), None)

    normalised = observation
    while later := next_in(normalised, (*AFFINE, "Cast", "Reshape")):
        normalised = later
    at_zero, at_step = (
        substitute({0: normalised}, {observation: observation.filled(x)})[0].sample[0].astype(float)
        for x in (0, 100)
    )
    if not at_zero.any() or (at_step == at_zero).any():
        return None
    scale = (at_step - at_zero) / 100
    clipped = next_in(normalised, ("Minimum", "Maximum", "ClipByValue"))
    limits = [float(np.abs(x.sample).max()) for x in clipped.inputs if not x.origins] if clipped else []
    return InputStatistics(-at_zero / scale, 1 / np.abs(scale), max(limits, default=0) or None)
